//! Following saved tensors, and the steps that paging in and out share. See Note [Paging].

use super::saved::{Place, Saved, Spare};
use super::{Link, Spill, Storage, Storages};
use crate::blocks::Block;
use crate::device::{Device, DriverError};
use crate::pool::Pool;

/// Smaller blocks share their pages, so paging one would free nothing.
pub(super) const LEAST_PAGED: u64 = (1 << 20) + 1;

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

    pub fn forget(&mut self, card: &mut Pool<impl Link>, storage: Storage) {
        let Some(mut saved) = self.saved.remove(storage) else { return };
        saved.holders -= 1;
        if saved.holders > 0 {
            self.saved.insert(saved);
        } else {
            self.discard(card, saved.spare);
        }
    }

    pub fn has_saved(&self) -> bool {
        !self.saved.is_empty()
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

    /// Starts copying storages that have no spare, each to the block that `place` finds for its
    /// present one. It stops at the first for which there is none.
    pub(super) fn double<L: Link>(
        &mut self,
        card: &mut Pool<L>,
        storages: &[Storage],
        mut place: impl FnMut(&mut Self, &mut Pool<L>, Block) -> Result<Option<Block>, DriverError>,
    ) -> Result<(), DriverError> {
        let (mut places, mut result) = (Vec::new(), Ok(true));
        for &storage in storages {
            let block = self.saved.get(storage).expect("the caller has just seen it").block;
            match place(self, card, block) {
                Ok(Some(to)) => places.push((storage, to)),
                Ok(None) => break,
                Err(error) => {
                    result = Err(error);
                    break;
                }
            }
        }
        if result.is_ok() && !places.is_empty() {
            result = self.transfers.follow_all_work(card);
        }
        for (storage, block) in places {
            let mut saved = self.saved.remove(storage).expect("placing forgets no storage");
            assert!(saved.spare.is_none(), "placing gave the storage another spare");
            if result == Ok(true) {
                let copy = (block.address, saved.block.address, block.requested);
                match self.transfers.start(card, copy) {
                    Ok(ticket) => saved.spare = Some(Spare { block, ticket }),
                    Err(error) => result = Err(error),
                }
            }
            if saved.spare.is_none() {
                self.free_behind_copy(card, block);
            }
            self.saved.insert(saved);
        }
        result.map(drop)
    }

    /// Returns whether the spare is whole, as far as any later work can tell.
    pub(super) fn finish_copy(
        &mut self,
        card: &mut Pool<impl Link>,
        saved: &Saved,
        stream: u64,
    ) -> Result<bool, DriverError> {
        let order = |spare: &Spare| self.transfers.order(card, &spare.ticket, stream);
        saved.spare.as_ref().map_or(Ok(false), order)
    }

    /// Points the storage at its spare, after [`Spill::finish_copy`], and frees the old block.
    pub(super) fn switch(&mut self, card: &mut Pool<impl Link>, saved: &mut Saved) {
        let Some(Spare { block, ticket }) = saved.spare.take() else { return };
        card.device_mut().recycle(ticket.copied);
        let old = std::mem::replace(&mut saved.block, block);
        self.storages.repoint(saved.storage, old.address, block.address);
        // The program said once which streams use the tensor, and will use them again.
        let borrowers = if saved.on_host {
            self.host.take_recorded_streams(old.address)
        } else {
            card.take_recorded_streams(old.address)
        };
        for stream in borrowers.expect("a storage's block is allocated") {
            self.record_stream(card, block.address, stream).expect("a spare is allocated");
        }
        saved.on_host = self.is_on_host(block.address);
        self.free_own(card, old);
    }

    pub(super) fn discard(&mut self, card: &mut Pool<impl Link>, spare: Option<Spare>) {
        if let Some(Spare { block, ticket }) = spare {
            card.device_mut().recycle(ticket.copied);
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

    pub(super) fn free_own(&mut self, card: &mut Pool<impl Link>, block: Block) {
        self.free(card, block.address).expect("paging frees only its own blocks");
    }

    /// Whether the storage still owns its block, and nothing but `holders` tensors can reach that.
    pub(super) fn is_held_by(&self, card: &Pool<impl Link>, saved: &Saved, holders: u32) -> bool {
        let Block { address, size, .. } = saved.block;
        self.storages.block_if_held_by(saved.storage, holders) == Some(address)
            && self.lookup(card, address) == Ok(saved.block)
            && self.pinned.range(address..address + size).next().is_none()
    }
}
