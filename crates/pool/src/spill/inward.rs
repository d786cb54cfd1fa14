//! Paging in. A tensor that is brought back early keeps its block on the host until it is used, so
//! it can leave again for nothing.

use super::saved::{Age, Place};
use super::{Link, Spill, Storage, Storages};
use crate::device::{Device, DriverError};
use crate::pool::Pool;

/// Tensors are brought back early only while one part in this many of the card stays free, beyond
/// what the rest of the pass is expected to need.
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
        let Some(saved) = self.saved.get(storage) else { return Ok(()) };
        let (age, size) = (saved.age, saved.block.size);
        let is_away = saved.on_host && self.is_held_by(card, saved, saved.holders + 1);
        self.forecast.note_unpack(size, self.demand(card));
        let mut result = if is_away { self.fetch(card, storage, stream) } else { Ok(()) };
        // Queued now, the next copies follow this one without a gap.
        result = result.and_then(|()| self.copy_back(card, age, stream));
        let mut saved = self.saved.remove(storage).expect("fetching forgets no storage");
        if is_away && result.is_ok() {
            match self.finish_copy(card, &saved, stream) {
                Ok(true) => self.switch(card, &mut saved),
                unfinished => result = unfinished.map(drop),
            }
        }
        self.discard(card, saved.spare.take());
        self.saved.insert(saved);
        result
    }

    /// Starts a storage's copy to the card, unless that is under way.
    fn fetch(
        &mut self,
        card: &mut Pool<impl Link>,
        storage: Storage,
        stream: u64,
    ) -> Result<(), DriverError> {
        if self.saved.get(storage).is_some_and(|saved| saved.spare.is_some())
            || !self.transfers.are_possible(card, stream)?
        {
            return Ok(());
        }
        self.double(card, &[storage], |this, card, block| {
            this.allocate_by_paging(card, block.requested, block.stream)
        })
    }

    /// Starts bringing back the tensors that are needed next, as far as there is room to spare.
    fn copy_back(
        &mut self,
        card: &mut Pool<impl Link>,
        after: Age,
        stream: u64,
    ) -> Result<(), DriverError> {
        if self.saved.bytes(Place::Host) == 0 {
            return Ok(());
        }
        // A quarter more than the need, since the free memory is in pieces.
        let kept_free = self.forecast.rise() / 4 * 5 + self.ceiling / KEPT_FREE;
        let mut room = self.unallocated(card).saturating_sub(kept_free);
        let next = (self.saved.youngest_first(Place::Host, ..after).take(LOOK_AHEAD))
            .filter(|saved| self.is_held_by(card, saved, saved.holders))
            .map_while(|saved| {
                room = room.checked_sub(saved.block.size)?;
                Some(saved.storage)
            });
        let next: Vec<Storage> = next.collect();
        if next.is_empty() || !self.transfers.are_possible(card, stream)? {
            return Ok(());
        }
        self.double(card, &next, |this, card, block| {
            this.allocate_in_place(card, block.requested, block.stream)
        })
    }
}
