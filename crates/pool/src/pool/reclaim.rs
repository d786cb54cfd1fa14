//! Getting memory back: from streams that have finished with it, and from the pool to the driver.

use super::Pool;
use crate::device::{Device, DriverError, Handle};
use crate::extents::{Id, Lane};
use crate::fences::Epoch;
use crate::stats::Measure;
use crate::{Class, PAGE};

impl<D: Device> Pool<D> {
    /// Waits for the GPU, then gives every idle page back to the driver. During a capture, it gives
    /// back only the pages already known to be unused.
    pub fn empty_cache(&mut self) -> Result<(), DriverError> {
        self.trim(0)
    }

    /// Like [`Pool::empty_cache`], but keeps `keep` bytes beyond those in use.
    pub fn trim(&mut self, keep: u64) -> Result<(), DriverError> {
        self.give_back(keep, true)
    }

    /// Like [`Pool::trim`], but never waits. What has not settled yet can go at the next call.
    pub(crate) fn shed(&mut self, keep: u64) -> Result<(), DriverError> {
        self.give_back(keep, false)
    }

    /// Puts another pool's page, with the same contents, under a live block. No work may be using
    /// the page at `address`, and none may start meanwhile.
    pub(crate) fn replace_page(&mut self, address: u64, page: Handle) -> Result<(), DriverError> {
        let result = self.pages.replace(&mut self.device, address - self.addresses.start, page);
        self.count_held();
        result
    }

    /// Whether the page at `address` came from [`Pool::replace_page`].
    pub(crate) fn is_foreign(&self, address: u64) -> bool {
        self.pages.is_foreign(address - self.addresses.start)
    }

    /// The other pool's pages that this one has finished with, and no longer maps.
    pub(crate) fn take_returned(&mut self) -> Vec<Handle> {
        self.pages.take_returned()
    }

    fn give_back(&mut self, keep: u64, may_wait: bool) -> Result<(), DriverError> {
        let result = self.release_down_to(keep, may_wait);
        self.count_held();
        self.habits.forget_peak();
        self.budget.restart(self.stats.own(Measure::ActiveBytes));
        result
    }

    fn release_down_to(&mut self, keep: u64, may_wait: bool) -> Result<(), DriverError> {
        let excess = |this: &Self| {
            let unused = this.pages.held_bytes() - this.stats.own(Measure::ActiveBytes);
            unused.saturating_sub(keep) / PAGE * PAGE
        };
        // Programs call this in every step, and with nothing to give back it must not stall them.
        let has_work = excess(self) > 0 && self.idle_bytes() > 0;
        if !has_work && !self.loans.any_outstanding() {
            return Ok(());
        }
        if may_wait && !self.capturing {
            self.wait_for_gpu()?;
        } else if !may_wait && self.may_query()? {
            self.fences.record(&mut self.device, self.pages.gpus())?;
            self.poll()?;
            self.extents.stream_lanes().for_each(|lane| self.sweep(lane));
        }
        self.pages.release_spare(&mut self.device)?;
        for class in [Class::Large, Class::Small] {
            let idle: Vec<_> = self.extents.ascending(Lane::SETTLED, class, PAGE).collect();
            for id in idle {
                let mut pages = self.extents[id].whole_pages();
                pages.start = pages.start.max(pages.end.saturating_sub(excess(self)));
                if pages.is_empty() {
                    continue;
                }
                let vacated = self.extents.take(id, pages.clone());
                self.extents.put(vacated, Lane::HOLE, 0);
                for offset in pages.step_by(PAGE as usize) {
                    self.pages.evict(offset);
                    self.note_page(class, offset, false);
                }
                self.pages.release_spare(&mut self.device)?;
            }
        }
        Ok(())
    }

    /// Waits until all freed memory has settled.
    pub(super) fn wait_for_gpu(&mut self) -> Result<(), DriverError> {
        self.stats.synchronizations += 1;
        self.loans.wait(&mut self.device)?;
        self.collect_loans()?;
        self.fences.wait(&mut self.device, self.pages.gpus())?;
        self.extents.stream_lanes().for_each(|lane| self.sweep(lane));
        Ok(())
    }

    /// Checks on the GPU without waiting. Returns true if it has finished with anything.
    pub(super) fn poll(&mut self) -> Result<bool, DriverError> {
        let before = self.fences.settled();
        self.fences.poll(&mut self.device)?;
        Ok(self.collect_loans()? || self.fences.settled() != before)
    }

    /// Retires the lent blocks that have come back. Returns true if there were any.
    pub(super) fn collect_loans(&mut self) -> Result<bool, DriverError> {
        let mut returned = Vec::new();
        let result = self.loans.poll(&mut self.device, &mut returned);
        for &id in &returned {
            self.retire(id);
            self.swept = None;
        }
        result.map(|()| !returned.is_empty())
    }

    /// Opens the other streams' settled extents to everyone. A stream's own stay in its lane, where
    /// they merge with what it frees next.
    pub(super) fn sweep_other_streams(&mut self) {
        let now = Some((self.fences.settled(), self.current.1));
        if std::mem::replace(&mut self.swept, now) != now {
            for lane in self.extents.stream_lanes() {
                if lane != self.current.1 {
                    self.sweep(lane);
                }
            }
        }
    }

    fn sweep(&mut self, lane: Lane) {
        let free = Class::ALL.into_iter().flat_map(|class| self.extents.descending(lane, class));
        let fence = if cfg!(feature = "unordered") { Epoch::MAX } else { self.fences.settled() };
        let settled: Vec<Id> = free.filter(|&id| self.extents[id].freed <= fence).collect();
        for id in settled {
            let extent = self.extents[id];
            let id = self.extents.take(id, extent.start..extent.end);
            self.extents.put(id, Lane::SETTLED, 0);
        }
    }
}
