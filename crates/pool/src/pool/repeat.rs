//! Serving a request from the placement cache.

use super::Pool;
use crate::device::{Device, DriverError};
use crate::extents::Id;
use crate::request::{AllocError, Effort};
use crate::units::Class;

impl<D: Device> Pool<D> {
    /// The cache fills only once pages have had to move.
    #[inline]
    pub(super) fn uses_placement_cache(&self, class: Class) -> bool {
        class == Class::Large && self.stats.pages_moved > 0 && self.placements.is_ready()
    }

    /// For a caller that arranges the layout itself.
    pub fn disable_placement_cache(&mut self) {
        self.placements.disable();
    }

    #[inline(never)]
    pub(super) fn take_cached_or_new(
        &mut self,
        len: u64,
        effort: Effort,
    ) -> Result<Id, AllocError> {
        if let Some(id) = self.take_cached(len)? {
            return Ok(id);
        }
        let id = self.take_new(Class::Large, len, effort)?;
        self.placements.note_place(self.extents[id].start);
        Ok(id)
    }

    /// Takes the place that this request had last time, if that needs no driver call.
    fn take_cached(&mut self, len: u64) -> Result<Option<Id>, DriverError> {
        let Some(start) = self.placements.place() else {
            return Ok(None);
        };
        let Some(first) = self.extents.containing(Class::Large, start) else { return Ok(None) };
        let (extent, list) = (self.extents[first], self.current.1);
        if extent.is_open_to(list) && !extent.is_hole() && start + len <= extent.end {
            return Ok(Some(self.extents.take(first, start..start + len)));
        }
        let began = self.device.now();
        let window = self.search(Class::Large, len).at(first, start);
        let Some(window) = window.filter(|window| window.vacant.is_empty()) else {
            return Ok(None);
        };
        let filled = self.fill(&window, self.device.now() - began);
        self.count_held();
        filled.map(Some)
    }
}
