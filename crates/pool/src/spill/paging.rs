//! Paging saved tensors out, and back. See Note [Paging].
//!
//! A copy to the host is started well ahead, but the card's block is freed only when an allocation
//! needs it. A copy to the card keeps the host's block until the tensor is used. So a wrong guess in
//! either direction costs the link's time, and not the program's.

use super::saved::{Age, Place, Saved, Spare};
use super::{Link, Spill, Storage, Storages};
use crate::PAGE;
use crate::device::{Device, DriverError};
use crate::pool::{Block, Effort, Pool};
use crate::stats::Measure;

/// Smaller blocks share their pages, so paging one would free nothing.
pub(super) const LEAST_PAGED: u64 = (1 << 20) + 1;

/// Copies run ahead of the forecast by one part in this many of the card.
const MARGIN: u64 = 32;

/// Tensors are brought back early only while one part in this many of the card stays free.
const KEPT_FREE: u64 = 16;

/// How many of the oldest tensors on both sides are considered for making room.
const CANDIDATES: usize = 128;

/// How many of the tensors on the host that are needed next are considered for a copy back.
const LOOK_AHEAD: usize = 64;

impl<H: Device, S: Storages> Spill<H, S> {
    /// Notes that autograd has saved one more tensor of the storage that owns the block at
    /// `address`. If this returns true, [`Spill::forget`] must follow before that tensor goes.
    pub fn save(&mut self, card: &mut Pool<impl Link>, storage: Storage, address: u64) -> bool {
        let Ok(block) = self.lookup(card, address) else { return false };
        if self.forecast.is_between_passes() {
            self.ceiling = u64::MAX;
        }
        self.forecast.note_save(block.size, self.demand(card));
        if block.size < LEAST_PAGED {
            return false;
        }
        let earlier = self.saved.remove(storage);
        let holders = earlier.as_ref().map_or(0, |saved| saved.holders) + 1;
        self.discard(card, earlier.and_then(|saved| saved.spare));
        let (age, on_host) = (self.saved.next_age(), self.is_on_host(address));
        self.saved.insert(Saved { storage, age, holders, block, on_host, spare: None });
        true
    }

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

    pub fn forget(&mut self, card: &mut Pool<impl Link>, storage: Storage) {
        let Some(mut saved) = self.saved.remove(storage) else { return };
        saved.holders -= 1;
        if saved.holders > 0 {
            self.saved.insert(saved);
        } else {
            self.discard(card, saved.spare);
        }
    }

    /// Readies a saved storage for use, by bringing it to the card if there is a way. The caller must
    /// already hold one more tensor of it, which keeps it from being paged out again.
    pub fn unpack(
        &mut self,
        card: &mut Pool<impl Link>,
        storage: Storage,
        stream: u64,
    ) -> Result<(), DriverError> {
        let Some(mut saved) = self.saved.remove(storage) else { return Ok(()) };
        let age = saved.age;
        let fetched = self.fetch(card, &mut saved, stream);
        self.discard(card, saved.spare.take());
        self.saved.insert(saved);
        fetched?;
        self.forecast.note_unpack(self.demand(card));
        self.copy_back(card, age, stream)
    }

    pub fn has_saved(&self) -> bool {
        !self.saved.is_empty()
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
            && let Some(block) = self.allocate_over_spares(card, bytes, stream)?
        {
            return Ok(Some(block));
        }
        // Partly used pages make the real shortfall larger than the counters show.
        let mut beyond = 2 * PAGE;
        loop {
            if let Some(block) = card.try_allocate(bytes, stream, Effort::Move)? {
                return Ok(Some(block));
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
        if let Some(block) = card.try_allocate(bytes, stream, Effort::Grow)? {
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

    /// Gives up every second copy, whole or not.
    pub(super) fn drop_spares(&mut self, card: &mut Pool<impl Link>) {
        while let Some(mut saved) =
            self.saved.oldest(Place::Both).and_then(|s| self.saved.remove(s))
        {
            self.discard(card, saved.spare.take());
            self.saved.insert(saved);
        }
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
        let ahead = if self.forecast.surge() == 0 { self.ceiling / MARGIN } else { 0 };
        self.copy_out(card, wanted.saturating_add(ahead))?;
        while freed < wanted
            && let Some(oldest) = self.saved.oldest(Place::Both)
        {
            freed += self.page_out(card, oldest, stream)?;
        }
        Ok(freed > 0)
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
            // It was brought back too early. As its copy is over, the block is free at once.
            if let Some(Spare { block, copied }) = saved.spare.take() {
                card.device_mut().recycle(copied);
                self.free_own(card, block);
            }
        } else if self.is_held_by(card, saved, saved.holders) {
            self.switch(card, saved);
            self.totals.paged_tensors += 1;
            self.totals.paged_bytes += saved.block.size;
        }
        Ok(())
    }

    fn fetch(
        &mut self,
        card: &mut Pool<impl Link>,
        saved: &mut Saved,
        stream: u64,
    ) -> Result<(), DriverError> {
        if !saved.on_host
            || !self.is_held_by(card, saved, saved.holders + 1)
            || !self.transfers.are_possible(card, stream)?
        {
            return Ok(());
        }
        if saved.spare.is_none() {
            let Block { requested, stream, .. } = saved.block;
            let block = self.allocate_by_paging(card, requested, stream)?;
            self.start_copy(card, saved, block)?;
        }
        // Queued now, the next copies follow this one without a gap.
        self.copy_back(card, saved.age, stream)?;
        if self.finish_copy(card, saved, stream)? {
            self.switch(card, saved);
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

    /// Starts bringing back the tensors that are needed next, as far as there is room to spare.
    fn copy_back(
        &mut self,
        card: &mut Pool<impl Link>,
        after: Age,
        stream: u64,
    ) -> Result<(), DriverError> {
        loop {
            let next = (self.saved.youngest_first(Place::Host, ..after).take(LOOK_AHEAD))
                .find(|saved| self.is_held_by(card, saved, saved.holders))
                .map(|saved| (saved.storage, saved.block));
            let Some((storage, block)) = next else { return Ok(()) };
            // Twice the need, since the free memory is in pieces.
            let kept_free = (2 * self.forecast.surge()).max(self.ceiling / KEPT_FREE);
            if block.size + kept_free > self.unallocated(card)
                || !self.transfers.are_possible(card, stream)?
            {
                return Ok(());
            }
            let Some(spare) = card.try_allocate(block.requested, block.stream, Effort::Grow)?
            else {
                return Ok(());
            };
            if !self.double(card, storage, spare)? {
                return Ok(());
            }
        }
    }

    /// Returns whether the copy has started.
    fn double(
        &mut self,
        card: &mut Pool<impl Link>,
        storage: Storage,
        spare: Block,
    ) -> Result<bool, DriverError> {
        let mut saved = self.saved.remove(storage).expect("the caller has just seen it");
        let started = self.start_copy(card, &mut saved, Some(spare));
        let has_spare = saved.spare.is_some();
        self.saved.insert(saved);
        started.map(|()| has_spare)
    }

    fn start_copy(
        &mut self,
        card: &mut Pool<impl Link>,
        saved: &mut Saved,
        to: Option<Block>,
    ) -> Result<(), DriverError> {
        let Some(block) = to else { return Ok(()) };
        match self.transfers.start(card, (block.address, saved.block.address, block.requested)) {
            Ok(Some(copied)) => saved.spare = Some(Spare { block, copied }),
            result => {
                self.free_behind_copy(card, block);
                result?;
            }
        }
        Ok(())
    }

    fn finish_copy(
        &mut self,
        card: &mut Pool<impl Link>,
        saved: &Saved,
        stream: u64,
    ) -> Result<bool, DriverError> {
        let wait = |spare: &Spare| self.transfers.wait(card, &spare.copied, stream);
        saved.spare.as_ref().map_or(Ok(false), wait)
    }

    /// Points the storage at its spare, whose copy has finished, and frees the old block.
    fn switch(&mut self, card: &mut Pool<impl Link>, saved: &mut Saved) {
        let Some(Spare { block, copied }) = saved.spare.take() else { return };
        card.device_mut().recycle(copied);
        let old = std::mem::replace(&mut saved.block, block);
        self.storages.repoint(saved.storage, old.address, block.address);
        // The program said once which streams use the tensor, and will use them again.
        let borrowers =
            if saved.on_host { self.host.recall(old.address) } else { card.recall(old.address) };
        for stream in borrowers.expect("a storage's block is allocated") {
            self.record_stream(card, block.address, stream).expect("a spare is allocated");
        }
        saved.on_host = !saved.on_host;
        self.free_own(card, old);
    }

    fn discard(&mut self, card: &mut Pool<impl Link>, spare: Option<Spare>) {
        if let Some(Spare { block, copied }) = spare {
            card.device_mut().recycle(copied);
            self.free_behind_copy(card, block);
        }
    }

    /// Frees a block that a copy may still be writing. Its source needs no such care: nobody will
    /// read the result, and a pool unmaps nothing under unfinished work.
    pub(super) fn free_behind_copy(&mut self, card: &mut Pool<impl Link>, block: Block) {
        if let Some(stream) = self.transfers.stream() {
            self.record_stream(card, block.address, stream).expect("a spare is allocated");
        }
        self.free_own(card, block);
    }

    fn free_own(&mut self, card: &mut Pool<impl Link>, block: Block) {
        self.free(card, block.address).expect("paging frees only its own blocks");
    }

    fn cold_on_card(&self, card: &Pool<impl Link>) -> impl Iterator<Item = &Saved> {
        self.saved.oldest_first(Place::Card).filter(|s| self.is_held_by(card, s, s.holders))
    }

    /// Whether the storage still owns its block, and nothing but `holders` tensors can reach that.
    fn is_held_by(&self, card: &Pool<impl Link>, saved: &Saved, holders: u32) -> bool {
        let Block { address, size, .. } = saved.block;
        self.storages.block_if_held_by(saved.storage, holders) == Some(address)
            && self.lookup(card, address) == Ok(saved.block)
            && self.pinned.range(address..address + size).next().is_none()
    }
}
