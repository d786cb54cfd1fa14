//! Paging out. A copy to the host starts well ahead, but the card's block is freed only when an
//! allocation needs it. So a wrong guess costs the link's time, and not the program's.

use super::saved::{Place, Saved, Spare};
use super::{Link, Spill, Storage, Storages};
use crate::PAGE;
use crate::device::{Device, DriverError};
use crate::pool::{Block, Effort, Pool};
use crate::stats::Measure;

/// Copies run ahead of the forecast by one part in this many of the card.
const MARGIN: u64 = 20;

/// How many of the oldest tensors on both sides are considered for making room.
const CANDIDATES: usize = 128;

/// A block is small if this many would fit in the pass's largest.
const SMALL_BLOCK: u64 = 8;

impl<H: Device, S: Storages> Spill<H, S> {
    /// Starts copying out what this pass is expected to have no room for. Call after a save.
    pub fn prepare(&mut self, card: &mut Pool<impl Link>, stream: u64) -> Result<(), DriverError> {
        if self.ceiling == u64::MAX {
            self.measure_ceiling(card)?;
        }
        let excess = (self.forecast.peak() + self.ceiling / MARGIN).saturating_sub(self.ceiling);
        let wanted = excess.saturating_sub(self.saved.bytes(Place::Host));
        // Until the card has been too small once, host memory is not taken on a guess.
        let has_spilled = self.totals.paged_tensors + self.totals.host_blocks > 0;
        if has_spilled
            && wanted > self.saved.spare_bytes()
            && self.transfers.are_possible(card, stream)?
        {
            self.copy_out(card, wanted)?;
        }
        Ok(())
    }

    /// The bytes that paging could free on the card now.
    pub fn pageable_bytes(&self, card: &Pool<impl Link>) -> u64 {
        self.saved.spare_bytes() + self.cold_on_card(card).map(|s| s.block.size).sum::<u64>()
    }

    #[inline]
    pub(super) fn allocate_by_paging(
        &mut self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        stream: u64,
    ) -> Result<Option<Block>, DriverError> {
        if self.saved.spare_bytes() > 0
            && self.forecast.peak() > self.ceiling
            && let Some(block) = self.allocate_over_spares(card, bytes, stream)?
        {
            return Ok(Some(block));
        }
        // Partly used pages make the real shortfall larger than the counters show.
        let mut beyond = 2 * PAGE;
        loop {
            let began = self.forecast.was_short().then(|| card.device().now());
            let block = card.try_allocate(bytes, stream, Effort::Move)?;
            if let Some(began) = began {
                self.totals.lost += card.device().now() - began;
            }
            if block.is_some() {
                return Ok(block);
            }
            if !self.make_room(card, bytes, beyond, stream)? {
                return Ok(None);
            }
            beyond = beyond.saturating_mul(2);
        }
    }

    /// Mapping a page costs more than copying it. So while some tensors are on both sides anyway, a
    /// block takes the very addresses of those, where the pages are in place already. Returns the
    /// block if it needed no such room, and else `None` after making what room it could.
    fn allocate_over_spares(
        &mut self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        stream: u64,
    ) -> Result<Option<Block>, DriverError> {
        // The pass's largest block will want one free extent, so small ones leave that whole.
        let largest = self.forecast.largest();
        let would_break_it = bytes <= largest / SMALL_BLOCK
            && self.forecast.is_forward()
            && card.closest_fit(bytes, stream).is_some_and(|free| free >= largest / 2);
        if !would_break_it && let Some(block) = card.try_allocate(bytes, stream, Effort::Grow)? {
            return Ok(Some(block));
        }
        let leaving = self.saved.oldest_first(Place::Both).filter(|saved| !saved.on_host);
        let (storages, addresses): (Vec<_>, Vec<_>) =
            leaving.take(CANDIDATES).map(|saved| (saved.storage, saved.block.address)).unzip();
        let victims = card.cheapest_clearing(bytes, stream, &addresses);
        if victims.is_empty() || !self.transfers.are_possible(card, stream)? {
            return Ok(None);
        }
        self.forecast.note_shortage();
        for victim in victims {
            self.page_out(card, storages[victim], stream)?;
        }
        Ok(None)
    }

    /// Returns false if it freed nothing. It doesn't try unless it could free enough.
    #[cold]
    fn make_room(
        &mut self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        beyond: u64,
        stream: u64,
    ) -> Result<bool, DriverError> {
        if self.stranded.take_freed() && card.may_query_for(stream)? {
            self.empty_cache(card)?;
            return Ok(true);
        }
        self.forecast.note_shortage();
        self.measure_ceiling(card)?;
        let live = card.stats().own(Measure::ActiveBytes);
        let short = live.saturating_add(bytes).saturating_sub(self.ceiling);
        let is_hopeless = short > self.saved.spare_bytes() && short > self.pageable_bytes(card);
        if is_hopeless || !self.transfers.are_possible(card, stream)? {
            return Ok(false);
        }
        let (wanted, mut freed) = (short.saturating_add(beyond), 0);
        // A tensor that the backward pass will want soon must not be written out on a guess.
        let ahead = if self.forecast.is_forward() { self.ceiling / MARGIN } else { 0 };
        self.copy_out(card, wanted.saturating_add(ahead))?;
        while freed < wanted
            && let Some(oldest) = self.saved.oldest(Place::Both)
        {
            freed += self.page_out(card, oldest, stream)?;
        }
        Ok(freed > 0)
    }

    /// Returns the bytes that it freed on the card.
    fn page_out(
        &mut self,
        card: &mut Pool<impl Link>,
        storage: Storage,
        stream: u64,
    ) -> Result<u64, DriverError> {
        let mut saved = self.saved.remove(storage).expect("the caller has just seen it");
        let evicted = self.evict(card, &mut saved, stream);
        self.discard(card, saved.spare.take());
        let freed = if saved.on_host { saved.block.size } else { 0 };
        self.saved.insert(saved);
        evicted.map(|()| freed)
    }

    /// Leaves the storage on the host, if it can. Either way the spare may then be discarded.
    fn evict(
        &mut self,
        card: &mut Pool<impl Link>,
        saved: &mut Saved,
        stream: u64,
    ) -> Result<(), DriverError> {
        if !self.finish_copy(card, saved, stream)? {
            return Ok(());
        }
        if saved.on_host {
            // It was brought back too early. As later work follows its copy, the block is free at once.
            if let Some(Spare { block, copied }) = saved.spare.take() {
                card.device_mut().recycle(copied);
                self.free_own(card, block);
            }
        } else if self.is_held_by(card, saved, saved.holders) {
            self.switch(card, saved);
            card.give_up_habits();
            self.totals.paged_tensors += 1;
            self.totals.paged_bytes += saved.block.size;
        }
        Ok(())
    }

    /// Starts copies of the oldest tensors, until `bytes` are on both sides.
    fn copy_out(&mut self, card: &mut Pool<impl Link>, bytes: u64) -> Result<(), DriverError> {
        let mut doubled = self.saved.spare_bytes();
        let chosen = self.cold_on_card(card).take_while(|saved| {
            let is_needed = doubled < bytes;
            doubled += saved.block.size;
            is_needed
        });
        for (storage, block) in chosen.map(|s| (s.storage, s.block)).collect::<Vec<_>>() {
            let began = card.device().now();
            let Some(spare) =
                self.host.try_allocate(block.requested, block.stream, Effort::Move)?
            else {
                break;
            };
            self.totals.lost += card.device().now() - began;
            self.double(card, storage, spare)?;
        }
        Ok(())
    }

    fn cold_on_card(&self, card: &Pool<impl Link>) -> impl Iterator<Item = &Saved> {
        self.saved.oldest_first(Place::Card).filter(|s| self.is_held_by(card, s, s.holders))
    }
}
