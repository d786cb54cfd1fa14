//! An allocation that no backed extent fits. In order, the pool
//!
//! 1. takes over what other streams have finished with,
//! 2. creates pages, while it holds less than its budget,
//! 3. moves idle pages to the block,
//! 4. gives other streams a moment to finish,
//! 5. creates pages beyond the budget, and
//! 6. waits for the GPU and tries again, as the last step before failing.

use std::time::Duration;

use super::Pool;
use super::fill::MOST_ALIASES;
use crate::device::{Device, DriverError};
use crate::extents::Id;
use crate::request::{AllocError, Effort};
use crate::stats::Measure;
use crate::units::{Class, PAGE};
use crate::window::{Search, Window};

/// An allocation polls for other streams about as long as growing would take, within these bounds,
/// and then grows the pool instead. Being bounded, this can't deadlock behind a collective. Without it,
/// two streams that hand one block back and forth hold twice its size.
const PATIENCE_PER_PAGE: Duration = Duration::from_micros(50);
const LEAST_PATIENCE: Duration = Duration::from_millis(1);
const MOST_PATIENCE: Duration = Duration::from_millis(20);

/// Aliases pile up to here only if they can't be dropped, as under a driver that has no fences.
/// The pool then grows instead of moving pages.
const MOST_UNSETTLED_ALIASES: usize = 4 * MOST_ALIASES;

/// Growth by more pages than this first asks how much is free. Otherwise a hopeless request would
/// take the whole card for a moment, and a neighbour could fail for it.
const UNCHECKED_PAGES: usize = 16;

/// Growth that only buys speed leaves one part in this many of the card free. Libraries allocate
/// behind the pool's back, and can't ask it to give pages up.
const LEFT_FREE: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    /// Gives up rather than map an idle page anew.
    InPlace,
    /// Gives up rather than exceed the budget while other streams may soon release memory.
    Thrifty,
    Growing,
    /// All work has finished, or can't be waited for. Moves whatever it can.
    Last,
}

impl<D: Device> Pool<D> {
    #[cold]
    pub(super) fn miss(
        &mut self,
        class: Class,
        len: u64,
        effort: Effort,
    ) -> Result<Id, AllocError> {
        let result = self.escalate(class, len, effort);
        if result.is_err() {
            // The first error is the one to report. Pages that stay spare are still counted.
            let _ = self.pages.release_spare(&mut self.device);
        }
        self.count_held();
        result
    }

    fn escalate(&mut self, class: Class, len: u64, effort: Effort) -> Result<Id, AllocError> {
        if effort == Effort::Fit && !self.other_streams_have_free() {
            return Err(AllocError::OutOfMemory);
        }
        let needs_fence = self.pages.alias_count() > 0 || self.other_streams_have_free();
        if needs_fence && self.may_query()? {
            self.fences.record(&mut self.device)?;
            self.poll()?;
        }
        if matches!(effort, Effort::Fit | Effort::Grow) {
            return self.attempt(class, len, Attempt::InPlace)?.ok_or(AllocError::OutOfMemory);
        }
        let patience = PATIENCE_PER_PAGE * (len / PAGE) as u32;
        let deadline = self.device.now() + patience.clamp(LEAST_PATIENCE, MOST_PATIENCE);
        while self.worth_waiting(deadline)? {
            if let Some(id) = self.attempt(class, len, Attempt::Thrifty)? {
                return Ok(id);
            }
            let began = self.device.now();
            while !self.poll()? && self.device.now() < deadline {
                // Doubling the wait each time keeps the driver's lock free for other threads.
                self.device.pause((self.device.now() - began).min(LEAST_PATIENCE / 8));
            }
            self.charge_since(began);
        }
        if let Some(id) = self.attempt(class, len, Attempt::Growing)? {
            return Ok(id);
        }
        if effort != Effort::Wait {
            return Err(AllocError::OutOfMemory);
        }
        if self.may_query()? {
            self.stats.retries += 1;
            self.wait_for_gpu()?;
        }
        self.attempt(class, len, Attempt::Last)?.ok_or(AllocError::OutOfMemory)
    }

    fn worth_waiting(&mut self, deadline: Duration) -> Result<bool, DriverError> {
        let now = self.device.now();
        let hopeful = self.deferred.any_outstanding()
            || self.fences.any_in_flight() && self.other_streams_have_free();
        Ok(hopeful && now < deadline && !self.budget.is_overspent(now) && self.may_query()?)
    }

    /// Whether unfinished work is keeping memory from the current stream.
    pub fn may_gain_by_waiting(&self) -> bool {
        self.deferred.any_outstanding()
            || self.other_streams_have_free()
            || self.pages.alias_count() >= MOST_UNSETTLED_ALIASES
    }

    fn other_streams_have_free(&self) -> bool {
        let mut others = self.extents.pending_lists().filter(|&list| list != self.current.1);
        others.any(|list| self.extents.has_free(list))
    }

    fn attempt(&mut self, class: Class, len: u64, how: Attempt) -> Result<Option<Id>, AllocError> {
        self.sweep_other_streams();
        if let Some(id) = self.take_backed(class, len) {
            return Ok(Some(id));
        }
        let live = self.stats.own(Measure::ActiveBytes) + len;
        if live > self.pages.held_bytes() + self.room_under_cap() {
            return Ok(None);
        }
        let began = self.device.now();
        let churning = self.budget.is_overspent(began) && self.may_grow(len)?;
        let window = match self.search(class, len).run() {
            Some(window) => window,
            None if how == Attempt::Last => self.any_window(class, len)?,
            None => return Ok(None),
        };
        let searching = self.device.now() - began;
        if !self.find_pages(&window, live, how, churning)? {
            return Ok(None);
        }
        match self.fill(&window, searching) {
            // Mapping needs memory too, for page tables.
            Err(DriverError::OutOfMemory) => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    /// The last resort. Aliases that a graph may use are dropped only if nothing else will do.
    fn any_window(&mut self, class: Class, len: u64) -> Result<Window, AllocError> {
        if let Some(window) = self.search(class, len).anywhere() {
            return Ok(window);
        }
        if !self.may_query()? {
            return Err(AllocError::OutOfMemory);
        }
        self.pages.drop_all_aliases(&mut self.device)?;
        self.search(class, len).anywhere().ok_or(AllocError::OutOfAddresses)
    }

    /// Whether the pool could grow for speed alone, and still leave the card room for others.
    fn may_grow(&mut self, len: u64) -> Result<bool, DriverError> {
        let needed = len + PAGE;
        let left_alone = self.device.capacity() / LEFT_FREE;
        Ok(self.room_under_cap() >= needed && self.device.available()? >= needed + left_alone)
    }

    pub(super) fn search(&mut self, class: Class, len: u64) -> Search<'_> {
        let (settled, list) = (self.fences.settled(), self.current.1);
        let (extents, pages) = (&mut self.extents, &self.pages);
        let ceiling = self.zones.ceiling(len);
        Search { extents, pages, settled, list, class, len, ceiling }
    }

    /// Decides how many of the window's pages are new, and creates those. Returns false if the
    /// spare and the idle pages together still fall short.
    fn find_pages(
        &mut self,
        window: &Window,
        live: u64,
        how: Attempt,
        churning: bool,
    ) -> Result<bool, AllocError> {
        let wanted = window.vacant.len().saturating_sub(self.pages.spare_count());
        let headroom = self.budget.allowance(live).saturating_sub(self.pages.held_bytes());
        let within_budget = wanted.min((headroom / PAGE) as usize);
        let donors = if how == Attempt::InPlace { 0 } else { self.count_donors(window, wanted) };
        let unavoidable = wanted - donors;
        if how == Attempt::Thrifty && unavoidable > within_budget {
            return Ok(false);
        }
        let mut new = within_budget.max(unavoidable);
        let crowded = self.pages.alias_count() >= MOST_UNSETTLED_ALIASES;
        if crowded || churning {
            new = wanted;
        }
        let least = if crowded && how != Attempt::Last { wanted } else { unavoidable };
        let mut room = self.room_under_cap();
        if new > UNCHECKED_PAGES {
            room = room.min(self.device.available()?);
        }
        new = new.min((room / PAGE) as usize);
        if new < least {
            return Ok(false);
        }
        let mut created = 0;
        while created < new {
            match self.pages.create(&mut self.device) {
                Err(DriverError::OutOfMemory) => break,
                result => result?,
            }
            created += 1;
        }
        if churning {
            self.budget.widen(created.saturating_sub(within_budget) as u64 * PAGE);
        }
        Ok(created >= least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::SimDevice;

    #[test]
    fn a_lack_of_addresses_is_not_taken_for_a_lack_of_memory() {
        let mut pool = Pool::new(SimDevice::new(64 * PAGE)).unwrap();
        // No program gets this far, so every eighth page's addresses are taken directly.
        for at in (pool.zones.boundary()..pool.zones.end()).step_by(8 * PAGE as usize) {
            let hole = pool.extents.in_order(Class::Large).last().unwrap();
            pool.extents.take(hole, at..at + PAGE);
        }
        assert_eq!(pool.allocate(8 * PAGE, 0), Err(AllocError::OutOfAddresses));
        assert_eq!(pool.allocate(7 * PAGE, 0).unwrap().size, 7 * PAGE);
    }
}
