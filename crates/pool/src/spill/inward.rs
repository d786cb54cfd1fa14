//! Paging in. A tensor that is brought back early keeps its block on the host until it is used, so
//! it can leave again for nothing.

use super::saved::{Age, Place, Saved};
use super::{Link, Spill, Storage, Storages};
use crate::device::{Device, DriverError};
use crate::pool::{Block, Effort, Pool};

/// Tensors are brought back early only while one part in this many of the card stays free.
const KEPT_FREE: u64 = 16;

/// How many of the tensors on the host that are needed next are considered for a copy back.
const LOOK_AHEAD: usize = 64;

impl<H: Device, S: Storages> Spill<H, S> {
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
            // Nor may it break up the free extent that the pass's largest block will want.
            let wanted_whole = self.forecast.largest() / 2..self.forecast.largest() + block.size;
            if block.size + kept_free > self.unallocated(card)
                || card
                    .closest_fit(block.requested, block.stream)
                    .is_some_and(|free| wanted_whole.contains(&free))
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
}
