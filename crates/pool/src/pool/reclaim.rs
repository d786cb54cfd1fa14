//! Getting memory back: from streams that have finished with it, and from the pool to the driver.

use super::Pool;
use crate::device::{Device, DriverError};
use crate::extents::FreeList;
use crate::fences::Epoch;
use crate::stats::Measure;
use crate::units::{Class, PAGE};

impl<D: Device> Pool<D> {
    /// Waits for the GPU, then gives every idle page back to the driver. During a capture, it gives
    /// back only the pages already known to be unused.
    pub fn empty_cache(&mut self) -> Result<(), DriverError> {
        self.trim(0)
    }

    /// Like [`Pool::empty_cache`], but keeps `keep` bytes beyond those in use.
    pub fn trim(&mut self, keep: u64) -> Result<(), DriverError> {
        self.give_back(keep, None)
    }

    /// Like [`Pool::trim`], but never waits. What has not settled yet can go at the next call.
    /// `stream` is the caller's, and is asked whether it is being captured.
    pub fn shed(&mut self, keep: u64, stream: u64) -> Result<(), DriverError> {
        self.give_back(keep, Some(stream))
    }

    /// Waits for the GPU, unless there is a stream to poll from.
    fn give_back(&mut self, keep: u64, polling: Option<u64>) -> Result<(), DriverError> {
        let result = self.release_down_to(keep, polling);
        self.count_held();
        self.placements.forget_peak();
        self.budget.restart(self.stats.own(Measure::ActiveBytes));
        result
    }

    fn release_down_to(&mut self, keep: u64, polling: Option<u64>) -> Result<(), DriverError> {
        let excess = |this: &Self| {
            let unused = this.pages.held_bytes() - this.stats.own(Measure::ActiveBytes);
            unused.saturating_sub(keep) / PAGE * PAGE
        };
        // Programs call this in every step, and with nothing to give back it must not stall them.
        let has_work = excess(self) > 0 && self.idle_bytes() > 0;
        if !has_work && !self.deferred.any_outstanding() {
            return Ok(());
        }
        if polling.is_none() && !self.capturing {
            self.wait_for_gpu()?;
        } else if let Some(stream) = polling
            && self.may_query_for(stream)?
        {
            self.fences.record(&mut self.device)?;
            self.poll()?;
            self.extents.pending_lists().for_each(|list| self.sweep(list));
        }
        self.pages.release_spare(&mut self.device)?;
        for class in [Class::Large, Class::Small] {
            let idle: Vec<_> = self.extents.ascending(FreeList::SETTLED, class, PAGE).collect();
            for id in idle {
                let mut pages = self.extents[id].whole_pages();
                pages.start = pages.start.max(pages.end.saturating_sub(excess(self)));
                if pages.is_empty() {
                    continue;
                }
                let vacated = self.extents.take(id, pages.clone());
                self.extents.put(vacated, FreeList::HOLES, 0);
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
        self.deferred.wait(&mut self.device)?;
        self.collect_deferred()?;
        self.fences.wait(&mut self.device)?;
        self.extents.pending_lists().for_each(|list| self.sweep(list));
        Ok(())
    }

    /// Checks on the GPU without waiting. Returns true if it has finished with anything.
    pub(super) fn poll(&mut self) -> Result<bool, DriverError> {
        let before = self.fences.settled();
        self.fences.poll(&mut self.device)?;
        Ok(self.collect_deferred()? || self.fences.settled() != before)
    }

    /// Retires the deferred frees whose streams have finished. Returns true if there were any.
    pub(super) fn collect_deferred(&mut self) -> Result<bool, DriverError> {
        let mut finished = Vec::new();
        let result = self.deferred.poll(&mut self.device, &mut finished);
        for &(id, freed) in &finished {
            let list = self.list_of(self.extents[id].stream());
            self.retire(id, list, freed);
            self.swept = None;
        }
        result.map(|()| !finished.is_empty())
    }

    /// Opens the other streams' settled extents to everyone. A stream's own stay in its list, where
    /// they merge with what it frees next.
    pub(super) fn sweep_other_streams(&mut self) {
        let now = Some((self.fences.settled(), self.current.1));
        if std::mem::replace(&mut self.swept, now) != now {
            for list in self.extents.pending_lists() {
                if list != self.current.1 {
                    self.sweep(list);
                }
            }
        }
    }

    fn sweep(&mut self, list: FreeList) {
        let fence = if cfg!(feature = "unordered") { Epoch::MAX } else { self.fences.settled() };
        self.extents.transfer(list, FreeList::SETTLED, fence);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Stream;
    use crate::sim::SimDevice;

    #[test]
    fn shedding_does_not_name_the_stream_of_the_last_allocation() {
        let mut pool = Pool::new(SimDevice::new(8 * PAGE)).unwrap();
        let block = pool.allocate(4 * PAGE, 7).unwrap();
        pool.free(block.address).unwrap();
        pool.device_mut().destroy_stream(Stream { gpu: 0, id: 7 });
        pool.shed(0, 0).unwrap();
        assert_eq!(pool.device().held_bytes(), 0);
    }
}
