//! Putting a block where it was in the last step.
//!
//! Each placement is the cheapest at its moment, and a program whose steps are all alike can still
//! wander from one layout to the next, mapping pages for ever. But whatever one step did can be done
//! again for nothing, since every page is still mapped where that step put it.

use rustc_hash::FxHashMap;

use super::Pool;
use crate::Class;
use crate::device::{Device, DriverError};
use crate::extents::Id;

/// Beyond this many, the program is not repeating itself, and all are forgotten.
const MOST_PLACES: usize = 1 << 15;

/// Steps are taken to be alike once their peak has recurred this often.
const RECURRENCES: u32 = 2;

/// See [`Habits::wants_fresh_place`].
const PATIENCE: u32 = 3;

/// A request's size and the bytes of live large blocks, and the same for the request before. That is
/// nearly unique within a step.
type Moment = [(u64, u64); 2];

#[derive(Default)]
struct Place {
    start: u64,
    /// How often the request has had to find a place.
    searches: u32,
}

#[derive(Default)]
pub(super) struct Habits {
    places: FxHashMap<Moment, Place>,
    now: Moment,
    /// The most that large blocks have taken up, and how often they have come back to just that.
    peak: u64,
    recurrences: u32,
    are_off: bool,
}

impl Habits {
    /// Call before each large allocation, with the bytes of the large blocks that are live.
    #[inline]
    pub fn note_request(&mut self, len: u64, live: u64) {
        self.now = [(len, live), self.now[0]];
        if live + len >= self.peak {
            let is_again = std::mem::replace(&mut self.peak, live + len) == live + len;
            self.recurrences = if is_again { self.recurrences.saturating_add(1) } else { 0 };
        }
    }

    /// Two blocks that drop each other's mappings would do so in every step. So one that keeps
    /// losing its place gets one where nothing is mapped, once.
    pub fn wants_fresh_place(&self) -> bool {
        self.places.get(&self.now).is_some_and(|place| place.searches == PATIENCE)
    }

    /// A higher peak in the past, such as a trial workspace's, would never recur.
    pub fn forget_peak(&mut self) {
        (self.peak, self.recurrences) = (0, 0);
    }

    pub fn note_place(&mut self, start: u64) {
        if self.places.len() >= MOST_PLACES {
            self.places.clear();
        }
        let place = self.places.entry(self.now).or_default();
        *place = Place { start, searches: place.searches.saturating_add(1) };
    }
}

impl<D: Device> Pool<D> {
    /// Habits form only once pages have had to move, and slack replaces them if they don't help.
    #[inline]
    pub(super) fn has_habits(&self, class: Class) -> bool {
        class == Class::Large
            && self.habits.recurrences >= RECURRENCES
            && self.stats.pages_moved > 0
            && !self.budget.has_churned()
            && !self.habits.are_off
            // Which pages those have finished with differs from step to step.
            && !self.other_streams_have_free()
    }

    /// For a caller that arranges the layout itself.
    pub(crate) fn give_up_habits(&mut self) {
        self.habits.are_off = true;
    }

    /// Takes the place that this request had last time, if that needs no driver call.
    pub(super) fn take_usual(&mut self, len: u64) -> Result<Option<Id>, DriverError> {
        let Some(&Place { start, .. }) = self.habits.places.get(&self.habits.now) else {
            return Ok(None);
        };
        let Some(first) = self.extents.containing(Class::Large, start) else { return Ok(None) };
        let (extent, lane) = (self.extents[first], self.current.1);
        if extent.is_open_to(lane) && !extent.is_hole() && start + len <= extent.end {
            return Ok(Some(self.extents.take(first, start..start + len)));
        }
        let began = self.device.now();
        let window = self.search(Class::Large, len, false).at(first, start);
        let Some(window) = window.filter(|window| window.vacant.is_empty()) else {
            return Ok(None);
        };
        let filled = self.fill(&window, self.device.now() - began);
        self.count_held();
        filled.map(Some)
    }
}
