//! Putting a block where it was in the last step.
//!
//! Each placement is the cheapest when it is made, and a program whose steps are all alike can still
//! wander from one layout to the next, mapping pages for ever. But whatever one step did can be done
//! again for nothing, since every page is still mapped where that step put it.

use rustc_hash::FxHashMap;

/// Beyond this many, the program is not repeating itself, and all are forgotten.
const MOST_PLACES: usize = 1 << 15;

/// Steps are taken to be alike once their peak has recurred this often.
const RECURRENCES: u32 = 2;

/// See [`PlacementCache::wants_fresh_place`].
const SEARCHES_BEFORE_FRESH: u32 = 3;

/// A request's size and the bytes of live large blocks, and the same for the request before. That is
/// nearly unique within a step.
type Key = [(u64, u64); 2];

#[derive(Default)]
struct Place {
    start: u64,
    /// How often the request has had to find a place.
    searches: u32,
}

#[derive(Default)]
pub(crate) struct PlacementCache {
    places: FxHashMap<Key, Place>,
    key: Key,
    /// The most that large blocks have taken up, and how often they have come back to just that.
    peak: u64,
    recurrences: u32,
    is_disabled: bool,
}

impl PlacementCache {
    /// Call before each large allocation, with the bytes of the large blocks that are live.
    #[inline]
    pub fn note_request(&mut self, len: u64, live: u64) {
        self.key = [(len, live), self.key[0]];
        if live + len >= self.peak {
            let is_again = std::mem::replace(&mut self.peak, live + len) == live + len;
            self.recurrences = if is_again { self.recurrences.saturating_add(1) } else { 0 };
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.recurrences >= RECURRENCES && !self.is_disabled
    }

    pub fn disable(&mut self) {
        self.is_disabled = true;
    }

    /// Where the request in hand went last time.
    pub fn place(&self) -> Option<u64> {
        self.places.get(&self.key).map(|place| place.start)
    }

    /// Two blocks that drop each other's mappings would do so in every step. So one that keeps
    /// losing its place gets one where nothing is mapped, once.
    pub fn wants_fresh_place(&self) -> bool {
        self.places.get(&self.key).is_some_and(|place| place.searches == SEARCHES_BEFORE_FRESH)
    }

    /// A higher peak in the past, such as a trial workspace's, would never recur.
    pub fn forget_peak(&mut self) {
        (self.peak, self.recurrences) = (0, 0);
    }

    pub fn note_place(&mut self, start: u64) {
        if self.places.len() >= MOST_PLACES {
            self.places.clear();
        }
        let place = self.places.entry(self.key).or_default();
        *place = Place { start, searches: place.searches.saturating_add(1) };
    }
}
