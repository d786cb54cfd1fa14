//! What can be done to one storage. Each step keeps the rules of Note [Paging], and the callers
//! have checked that storages may move.

use vramp_pool::{Block, Device, Direction, DriverError, Link, Stream};

use super::Pager;
use super::recompute::Recomputing;
use crate::plan::{Id, State};
use crate::storages::{Pointer, Rebound, Storages};
use crate::table::Users;

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Starts copying a dirty storage to the host. Returns false if the host has no room.
    pub(super) fn write_back(&mut self, id: Id) -> Result<bool, DriverError> {
        let (bytes, card) = (self.table[id].bytes, self.table[id].card());
        let (State::Dirty, Some(card)) = (self.table[id].state, card) else { return Ok(true) };
        if self.table[id].host.is_none() {
            self.table[id].host = self.place_on_host(bytes)?.map(|block| block.address);
        }
        let (entry, link) = (&mut self.table[id], self.host.device_mut());
        let Some(host) = entry.host else { return Ok(false) };
        match self.transfers.start(link, Direction::ToHost, (host, card, bytes)) {
            Ok(ticket) => _ = self.transfers.abandon(link, entry.ticket.replace(ticket)),
            Err(error) => {
                let writer = link.copy_stream(Direction::ToHost).ok();
                self.transfers.abandon(link, entry.ticket.take());
                entry.host = None;
                self.free_own(host, writer);
                return Err(error);
            }
        }
        entry.state = State::Clean;
        self.totals.to_host += bytes;
        Ok(true)
    }

    /// Frees a storage's block on the card. Returns false if it must stay.
    pub(super) fn evict(&mut self, id: Id) -> Result<bool, DriverError> {
        if !self.write_back(id)? {
            return Ok(false);
        }
        self.transfers.finish(self.host.device_mut(), &mut self.table[id].ticket)?;
        if !self.table[id].is_away() {
            let host = self.table[id].host.expect("it has been written back");
            if !self.switch(id, host) {
                return Ok(false);
            }
            self.table.set_away(id, true);
        }
        self.table[id].is_leaving = false;
        self.table.set_card(id, None).into_iter().for_each(|card| self.free_own(card, None));
        self.short_at = Some(self.host.device().now());
        Ok(true)
    }

    /// Starts copying a storage that is away into a new block.
    pub(super) fn fetch(&mut self, id: Id, block: Block) -> Result<(), DriverError> {
        let (entry, link) = (&mut self.table[id], self.host.device_mut());
        let copy = (block.address, entry.pointer().address, entry.bytes);
        match self.transfers.start(link, Direction::ToCard, copy) {
            Ok(ticket) => entry.ticket = Some(ticket),
            Err(error) => {
                let writer = link.copy_stream(Direction::ToCard).ok();
                self.free_own(block.address, writer);
                return Err(error);
            }
        }
        self.table.set_card(id, Some(block.address));
        self.totals.to_card += block.requested;
        Ok(())
    }

    /// Points a storage that is being fetched at the card. Returns false if it must stay as it is.
    pub(super) fn land(&mut self, id: Id) -> Result<bool, DriverError> {
        let (true, Some(card)) = (self.table[id].is_away(), self.table[id].card()) else {
            return Ok(true);
        };
        self.transfers.finish(self.host.device_mut(), &mut self.table[id].ticket)?;
        let has_switched = self.switch(id, card);
        if has_switched {
            self.table.set_away(id, false);
        }
        Ok(has_switched)
    }

    /// Moves a storage to free addresses on the card, which may overlap its own from below. Returns
    /// false if it must stay.
    ///
    /// # Panics
    /// If the driver fails partway, since the storage's data is then lost.
    pub(super) fn relocate(&mut self, id: Id, to: u64) -> Result<bool, DriverError> {
        if !self.land(id)? {
            return Ok(false);
        }
        // A write-back is still reading the old block.
        self.transfers.finish(self.host.device_mut(), &mut self.table[id].ticket)?;
        self.transfers.stall(self.host.device_mut())?;
        let (from, bytes) = (self.table[id].pointer().address, self.table[id].bytes);
        if !self.rebind(id, Pointer { address: to, is_guarded: true }) {
            return Ok(false);
        }
        let users = self.disown(from);
        self.free_own(from, None);
        let stream = self.transfers.current().id;
        self.card.allocate_at(to, bytes, stream).expect("the layout showed these addresses free");
        self.table.set_card(id, Some(to));
        self.own(to, users);
        let shifted = self.transfers.shift(self.host.device_mut(), (to, from, bytes));
        shifted.expect("a storage was left half moved");
        self.table[id].has_moved = true;
        self.totals.compacted += bytes;
        Ok(true)
    }

    /// Gives up the block that a storage does not point at.
    pub(super) fn drop_spare(&mut self, id: Id) {
        let entry = &mut self.table[id];
        let writer = self.transfers.abandon(self.host.device_mut(), entry.ticket.take());
        let spare = if entry.is_away() {
            self.table.set_card(id, None)
        } else {
            entry.state = if entry.is_dropped() { State::Dropped } else { State::Dirty };
            entry.host.take()
        };
        spare.into_iter().for_each(|spare| self.free_own(spare, writer));
    }

    /// Stops following a storage, which keeps the block that it points at. Returns that block.
    pub(super) fn forget(&mut self, id: Id) -> (u64, u64) {
        self.detach_dependants(id);
        self.forget_recipe(id);
        self.drop_spare(id);
        self.disembody(id);
        let entry = self.table.remove(id);
        self.fixed_on_host += if entry.is_away() { entry.size() } else { 0 };
        (entry.pointer().address, entry.size())
    }

    pub(super) fn disembody(&mut self, id: Id) {
        if let Some(storage) = self.table.disembody(id) {
            self.predictor.forget(id);
            self.storages.unwatch(storage);
        }
    }

    /// Leaves a storage where it is until it is freed.
    pub(super) fn pin(&mut self, id: Id) {
        let (address, size) = self.forget(id);
        self.table.pin(address, size);
        self.totals.pinned = self.totals.pinned.max(self.table.pinned_bytes());
    }

    /// Returns false if the storage could not be changed. It may have been pinned then.
    pub(super) fn rebind(&mut self, id: Id, to: Pointer) -> bool {
        let entry = &mut self.table[id];
        let from = entry.pointer();
        let from = Pointer { address: entry.dropped_address().unwrap_or(from.address), ..from };
        let outcome =
            entry.storage.map_or(Rebound::Done, |storage| self.storages.rebind(storage, from, to));
        match outcome {
            Rebound::Done => self.table.set_rebound(id),
            Rebound::Busy => entry.busy_at = Some(self.calls),
            Rebound::Escaped => {
                self.recomputing = Recomputing::Stopping;
                self.pin(id);
            }
        }
        outcome == Rebound::Done
    }

    /// Points a storage at its other block, which the current stream has waited for.
    fn switch(&mut self, id: Id, to: u64) -> bool {
        let from = self.table[id].pointer();
        if !self.rebind(id, Pointer { address: to, ..from }) {
            return false;
        }
        let users = self.disown(from.address);
        self.own(to, users);
        self.table[id].has_moved = true;
        true
    }

    /// Makes a block the current stream's, since that is the only one with work on it.
    pub(super) fn disown(&mut self, address: u64) -> Users {
        self.set_users(address, (self.transfers.current().id, Vec::new()))
    }

    /// The program said once which streams use a storage, and relies on that at its free.
    pub(super) fn own(&mut self, address: u64, users: Users) {
        self.set_users(address, users);
    }

    fn set_users(&mut self, address: u64, users: Users) -> Users {
        let replaced = if self.is_on_host(address) {
            self.host.replace_streams(address, users)
        } else {
            self.card.replace_streams(address, users)
        };
        replaced.expect("a storage's blocks are allocated")
    }

    /// Frees a block that no storage points at. `writer` may still be copying into it. A copy's
    /// source needs no such care, since nobody will read the result.
    pub(super) fn free_own(&mut self, address: u64, writer: Option<Stream>) {
        let recorded = writer.map_or(Ok(()), |stream| self.record_stream(address, stream));
        let freed = if self.is_on_host(address) {
            self.host.free(address)
        } else {
            self.card.free(address)
        };
        recorded.and(freed).expect("the pager frees only its own blocks");
    }
}
