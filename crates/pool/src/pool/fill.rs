//! Carrying out a miss: taking the chosen window, and bringing pages to it.

use std::time::Duration;

use super::Pool;
use crate::device::{Device, DriverError};
use crate::extents::{FreeList, Id};
use crate::units::{Class, PAGE};
use crate::window::Window;

/// Aliases cost the driver host memory and page tables, so beyond this many the pool drops old ones
/// as it makes new ones.
pub(super) const MOST_ALIASES: usize = 16_384;

/// Of this many donors, the one with most holes beside it goes first, so that whole islands vanish
/// and no new ones are cut. Taking the shortest raises the waste of T5 from 0.79% to 0.95%.
const DONOR_CANDIDATES: usize = 64;

impl<D: Device> Pool<D> {
    /// Free extents with a page that the current stream may take, shortest first.
    fn donors(&self) -> impl Iterator<Item = Id> {
        [FreeList::SETTLED, self.current.1]
            .into_iter()
            .flat_map(|list| Class::ALL.map(|class| (list, class)))
            .flat_map(|(list, class)| self.extents.ascending(list, class, PAGE))
            .filter(|&id| !self.extents[id].whole_pages().is_empty())
    }

    fn next_donor(&self) -> Option<Id> {
        self.donors().take(DONOR_CANDIDATES).min_by_key(|&id| 2 - self.extents.holes_beside(id))
    }

    /// How many idle pages, up to `wanted`, the window does not already count on.
    pub(super) fn count_donors(&self, window: &Window, wanted: usize) -> usize {
        let kept = window.span.start / PAGE * PAGE..window.span.end.next_multiple_of(PAGE);
        let mut count = 0;
        for pages in self.donors().map(|id| self.extents[id].whole_pages()) {
            let overlap = pages.end.min(kept.end).saturating_sub(pages.start.max(kept.start));
            count += ((pages.end - pages.start - overlap) / PAGE) as usize;
            if count >= wanted + window.returns.len() {
                break;
            }
        }
        (count - window.returns.len()).min(wanted)
    }

    /// Takes the window and backs it. On failure it goes back, with the pages that it got so far.
    /// `searching` is the time that choosing it took.
    pub(super) fn fill(&mut self, window: &Window, searching: Duration) -> Result<Id, DriverError> {
        let mut id = self.take_span(window.first, &window.span);
        let list = self.current.1;
        if let Err(error) = self.back(window, self.extents[id].class, searching) {
            self.put_span_back(id);
            return Err(error);
        }
        if window.span.start < window.block.start {
            let before = id;
            id = self.extents.split(before, window.block.start);
            self.extents.put(
                before,
                list,
                self.fences.stamp(window.block.start - window.span.start),
            );
        }
        if window.block.end < window.span.end {
            let after = self.extents.split(id, window.block.end);
            self.extents.put(after, list, self.fences.stamp(window.span.end - window.block.end));
        }
        Ok(id)
    }

    pub(super) fn take_span(&mut self, first: Id, span: &std::ops::Range<u64>) -> Id {
        let id = self.extents.take(first, span.start..span.end.min(self.extents[first].end));
        while self.extents[id].end < span.end {
            let next = self.extents[id].next.expect("a window lies within its class");
            let range = self.extents[next].start..span.end.min(self.extents[next].end);
            let taken = self.extents.take(next, range);
            self.extents.join(id, taken);
        }
        id
    }

    fn put_span_back(&mut self, id: Id) {
        let mut next = Some(id);
        while let Some(id) = next {
            let extent = self.extents[id];
            let page = extent.start / PAGE * PAGE;
            next = (page + PAGE < extent.end).then(|| self.extents.split(id, page + PAGE));
            match self.pages.at(page) {
                Some(_) => self.extents.put(id, self.current.1, self.fences.stamp(PAGE)),
                None => self.extents.put(id, FreeList::HOLES, 0),
            }
        }
    }

    fn back(
        &mut self,
        window: &Window,
        class: Class,
        searching: Duration,
    ) -> Result<(), DriverError> {
        let began = self.device.now() - searching;
        for &(home, alias) in &window.returns {
            let donor = self.extents.idle_extent(home).expect("the plan found this page idle");
            self.move_page(donor, home, class, alias)?;
        }
        for &alias in &window.drops {
            self.pages.drop_alias(&mut self.device, alias)?;
        }
        let moves = window.vacant.len().saturating_sub(self.pages.spare_count());
        let (moved, placed) = window.vacant.split_at(moves);
        let mut left = moved;
        while !left.is_empty() {
            let donor = self.next_donor().expect("the plan counted the idle pages");
            let pages = self.extents[donor].whole_pages();
            let count = left.len().min(((pages.end - pages.start) / PAGE) as usize);
            // In ascending order, so that the pages can later return as one run.
            let homes = (pages.end - count as u64 * PAGE..pages.end).step_by(PAGE as usize);
            for (home, &to) in homes.zip(left) {
                let donor = self.extents.idle_extent(home).expect("the donor's pages are idle");
                self.move_page(donor, home, class, to)?;
                self.stats.pages_moved += 1;
            }
            left = &left[count..];
        }
        if self.pages.alias_count() > MOST_ALIASES {
            self.pages.shed_aliases(&mut self.device, self.fences.settled(), moves + 1)?;
        }
        if moves + window.returns.len() > 0 && !self.gpu_is_still_busy()? {
            self.charge_since(began);
        }
        for &offset in placed {
            self.pages.place_spare(&mut self.device, offset)?;
            self.note_page(class, offset, true);
        }
        Ok(())
    }

    fn move_page(
        &mut self,
        donor: Id,
        from: u64,
        class: Class,
        to: u64,
    ) -> Result<(), DriverError> {
        let extent = self.extents[donor];
        self.pages.relocate(&mut self.device, (from, extent.freed()), to)?;
        let vacated = self.extents.take(donor, from..from + PAGE);
        self.extents.put(vacated, FreeList::HOLES, 0);
        self.note_page(extent.class, from, false);
        self.note_page(class, to, true);
        Ok(())
    }

    /// If work from before this miss is still running, the miss has cost the program nothing.
    fn gpu_is_still_busy(&mut self) -> Result<bool, DriverError> {
        if !self.fences.any_in_flight() || !self.may_query()? {
            return Ok(false);
        }
        self.fences.poll(&mut self.device)?;
        Ok(self.fences.any_in_flight())
    }

    pub(super) fn charge_since(&mut self, began: Duration) {
        let now = self.device.now();
        self.budget.charge(now, now - began);
    }
}
