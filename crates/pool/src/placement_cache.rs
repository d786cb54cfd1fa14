//! Putting a block where it was in the last step.
//!
//! Each placement is the cheapest when it is made, and a program whose steps are all alike can still
//! wander from one layout to the next, mapping pages for ever. But whatever one step did can be done
//! again for nothing, since every page is still mapped where that step put it.
//!
//! Without the cache, 198 of 400 such jobs still map pages after twelve steps. With it, none does.

use rustc_hash::FxHashMap;

/// Beyond this many, the program is not repeating itself, and all are forgotten.
const MOST_PLACES: usize = 1 << 15;

/// Steps are taken to be alike once their peak has recurred this often. Caching from the start
/// makes 2% more driver calls on the traces, and adds a hash lookup to every large request.
const RECURRENCES: u32 = 2;

/// A request's size and the bytes of live large blocks, and the same for the request before. That is
/// nearly unique within a step.
type Key = [(u64, u64); 2];

#[derive(Default)]
pub(crate) struct PlacementCache {
    /// The offset at which each request last started.
    places: FxHashMap<Key, u64>,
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
        self.places.get(&self.key).copied()
    }

    /// A higher peak in the past, such as a trial workspace's, would never recur.
    pub fn forget_peak(&mut self) {
        (self.peak, self.recurrences) = (0, 0);
    }

    pub fn note_place(&mut self, start: u64) {
        if self.places.len() >= MOST_PLACES {
            self.places.clear();
        }
        self.places.insert(self.key, start);
    }
}
