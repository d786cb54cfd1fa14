//! Paging out. A copy to the host starts well ahead, but the card's block is freed only when an
//! allocation needs it. So a wrong guess costs the link's time, and not the program's.

use super::saved::{Place, Saved, Spare};
use super::{Link, Spill, Storage, Storages};
use crate::PAGE;
use crate::blocks::Block;
use crate::device::{Device, DriverError};
use crate::pool::Pool;
use crate::request::Effort;
use crate::stats::Measure;

/// Copies run ahead of the forecast by one part in this many of the card.
const MARGIN: u64 = 40;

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
        if self.is_tight(card, bytes)
            && let Some(block) = self.pack(card, bytes, stream)?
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

    /// Returns false if it freed nothing. It doesn't try unless it could free enough.
    #[cold]
    pub(super) fn make_room(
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
            freed += self.vacate(card, oldest, stream)?;
        }
        Ok(freed > 0)
    }

    /// Gives up a storage's present place on the card, if its spare allows. Returns the bytes that
    /// have left the card.
    pub(super) fn vacate(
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

    /// Afterwards the spare may be discarded, whatever the outcome.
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
            if let Some(Spare { block, ticket }) = saved.spare.take() {
                card.device_mut().recycle(ticket.copied);
                self.free_own(card, block);
            }
        } else if self.is_held_by(card, saved, saved.holders) {
            self.switch(card, saved);
            if saved.on_host {
                card.disable_placement_cache();
                self.totals.paged_tensors += 1;
                self.totals.paged_bytes += saved.block.size;
            }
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
        let chosen: Vec<Storage> = chosen.map(|saved| saved.storage).collect();
        self.double(card, &chosen, |this, card, block| {
            let began = card.device().now();
            let spare = this.host.try_allocate(block.requested, block.stream, Effort::Move);
            this.totals.lost += card.device().now() - began;
            spare
        })
    }

    fn cold_on_card(&self, card: &Pool<impl Link>) -> impl Iterator<Item = &Saved> {
        self.saved.oldest_first(Place::Card).filter(|s| self.is_held_by(card, s, s.holders))
    }
}
