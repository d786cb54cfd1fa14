//! Serving a request from the placement cache.

use super::Pool;
use crate::device::{Device, DriverError};
use crate::extents::Id;
use crate::units::Class;

impl<D: Device> Pool<D> {
    /// The cache fills only once pages have had to move, and slack replaces it if it doesn't help.
    #[inline]
    pub(super) fn uses_placement_cache(&self, class: Class) -> bool {
        class == Class::Large
            && self.placements.is_ready()
            && self.stats.pages_moved > 0
            && !self.budget.has_churned()
            // Which pages those have finished with differs from step to step.
            && !self.other_streams_have_free()
    }

    /// For a caller that arranges the layout itself.
    pub fn disable_placement_cache(&mut self) {
        self.placements.disable();
    }

    /// Takes the place that this request had last time, if that needs no driver call.
    pub(super) fn take_cached(&mut self, len: u64) -> Result<Option<Id>, DriverError> {
        let Some(start) = self.placements.place() else {
            return Ok(None);
        };
        let Some(first) = self.extents.containing(Class::Large, start) else { return Ok(None) };
        let (extent, list) = (self.extents[first], self.current.1);
        if extent.is_open_to(list) && !extent.is_hole() && start + len <= extent.end {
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
