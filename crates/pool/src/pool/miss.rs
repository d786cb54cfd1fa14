//! An allocation that no backed extent fits. In order, the pool
//!
//! 1. takes over what other streams have finished with,
//! 2. creates pages, while it holds less than its budget,
//! 3. moves idle pages to the block,
//! 4. gives other streams a moment to finish,
//! 5. creates pages beyond the budget, and
//! 6. waits for the GPU and tries again, as the last step before failing.

use std::time::Duration;

use super::{AllocError, Pool};
use crate::device::{Device, DriverError};
use crate::extents::{Id, Lane};
use crate::stats::Measure;
use crate::window::{Search, Window};
use crate::{Class, PAGE};

/// An allocation polls for other streams about as long as growing would take, within these bounds,
/// and then grows the pool instead. Being bounded, this can't deadlock behind a collective.
const PATIENCE_PER_PAGE: Duration = Duration::from_micros(50);
const LEAST_PATIENCE: Duration = Duration::from_millis(1);
const MOST_PATIENCE: Duration = Duration::from_millis(20);

/// Aliases cost the driver host memory and page tables, so beyond this many the pool drops old ones
/// as it makes new ones.
const MOST_ALIASES: usize = 16_384;

/// Aliases pile up to here only if they can't be dropped, as under a driver that has no fences.
/// The pool then grows instead of moving pages.
const MOST_UNSETTLED_ALIASES: usize = 4 * MOST_ALIASES;

/// Growth by more pages than this first asks how much is free. Otherwise a hopeless request would
/// take the whole card for a moment, and a neighbour could fail for it.
const UNCHECKED_PAGES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    /// Gives up rather than exceed the budget while other streams may soon release memory.
    Thrifty,
    Growing,
    /// All work has finished, or can't be waited for. Moves whatever it can.
    Last,
}

impl<D: Device> Pool<D> {
    #[cold]
    pub(super) fn miss(&mut self, class: Class, len: u64) -> Result<Id, AllocError> {
        let result = self.escalate(class, len);
        if result.is_err() {
            // The first error is the one to report. Pages that stay spare are still counted.
            let _ = self.pages.release_spare(&mut self.device);
        }
        self.count_held();
        result
    }

    fn escalate(&mut self, class: Class, len: u64) -> Result<Id, AllocError> {
        let needs_fence = self.pages.alias_count() > 0 || self.other_streams_have_free();
        if needs_fence && self.may_query()? {
            self.fences.record(&mut self.device, self.pages.gpus())?;
            self.poll()?;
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
        if self.may_query()? {
            self.stats.retries += 1;
            self.wait_for_gpu()?;
        }
        self.attempt(class, len, Attempt::Last)?.ok_or(AllocError::OutOfMemory)
    }

    fn worth_waiting(&mut self, deadline: Duration) -> Result<bool, DriverError> {
        let now = self.device.now();
        let hopeful = self.loans.any_outstanding()
            || self.fences.any_in_flight() && self.other_streams_have_free();
        Ok(hopeful
            && now < deadline
            && !self.budget.is_overspent(now)
            && self.may_query()?)
    }

    fn other_streams_have_free(&self) -> bool {
        let mut others = self.extents.stream_lanes().filter(|&lane| lane != self.current.1);
        others.any(|lane| self.extents.has_free(lane))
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
        let mut window = self.search(class, len);
        if window.is_none() && how == Attempt::Last && self.may_query()? {
            self.pages.drop_all_aliases(&mut self.device)?;
            window = self.search(class, len);
        }
        let Some(window) = window else { return Ok(None) };
        if !self.find_pages(&window, live, how)? {
            return Ok(None);
        }
        match self.fill(&window) {
            // Mapping needs memory too, for page tables.
            Err(DriverError::OutOfMemory) => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    fn search(&mut self, class: Class, len: u64) -> Option<Window> {
        let (settled, lane) = (self.fences.settled(), self.current.1);
        Search { extents: &mut self.extents, pages: &self.pages, settled, lane, class, len }.run()
    }

    /// Decides how many of the window's pages are new, and creates those. Returns false if the
    /// spare and the idle pages together still fall short.
    fn find_pages(&mut self, window: &Window, live: u64, how: Attempt) -> Result<bool, AllocError> {
        let wanted = window.vacant.len().saturating_sub(self.pages.spare_count());
        let headroom = self.budget.allowance(live).saturating_sub(self.pages.held_bytes());
        let within_budget = wanted.min((headroom / PAGE) as usize);
        let unavoidable = wanted - self.count_donors(window, wanted);
        if how == Attempt::Thrifty && unavoidable > within_budget {
            return Ok(false);
        }
        let mut new = within_budget.max(unavoidable);
        let crowded = self.pages.alias_count() >= MOST_UNSETTLED_ALIASES;
        let churning = self.budget.is_overspent(self.device.now());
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

    /// Free extents with a page that the current stream may take, in the order of taking.
    fn donors(&self) -> impl Iterator<Item = Id> {
        [Lane::SETTLED, self.current.1]
            .into_iter()
            .flat_map(|lane| Class::ALL.map(|class| (lane, class)))
            .flat_map(|(lane, class)| self.extents.ascending(lane, class, PAGE))
            .filter(|&id| !self.extents[id].whole_pages().is_empty())
    }

    /// How many idle pages, up to `wanted`, the window does not already count on.
    fn count_donors(&self, window: &Window, wanted: usize) -> usize {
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
    fn fill(&mut self, window: &Window) -> Result<Id, DriverError> {
        let mut id = self.take_span(window);
        let lane = self.current.1;
        if let Err(error) = self.back(window, self.extents[id].class) {
            self.put_span_back(id);
            return Err(error);
        }
        if window.span.start < window.block.start {
            let before = id;
            id = self.extents.split(before, window.block.start);
            self.extents.put(
                before,
                lane,
                self.fences.stamp(window.block.start - window.span.start),
            );
        }
        if window.block.end < window.span.end {
            let after = self.extents.split(id, window.block.end);
            self.extents.put(after, lane, self.fences.stamp(window.span.end - window.block.end));
        }
        Ok(id)
    }

    fn take_span(&mut self, window: &Window) -> Id {
        let (span, first) = (&window.span, window.first);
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
                None => self.extents.put(id, Lane::HOLE, 0),
            }
        }
    }

    fn back(&mut self, window: &Window, class: Class) -> Result<(), DriverError> {
        let began = self.device.now();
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
            let donor = self.donors().next().expect("the plan counted the idle pages");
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
        self.charge_since(began);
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
        self.pages.relocate(&mut self.device, (from, extent.freed), to)?;
        let vacated = self.extents.take(donor, from..from + PAGE);
        self.extents.put(vacated, Lane::HOLE, 0);
        self.note_page(extent.class, from, false);
        self.note_page(class, to, true);
        Ok(())
    }

    fn charge_since(&mut self, began: Duration) {
        let now = self.device.now();
        self.budget.charge(now, now - began);
    }
}
