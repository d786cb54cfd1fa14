//! The pager's operations. Allocating and freeing are here.

mod follow;
mod moves;
mod operators;
mod pace;
mod recompute;
mod restore;
mod room;

use std::time::Duration;

use vramp_pool::{
    AllocError, Block, BlockState, Class, Device, DriverError, Link, Measure, Pool, Stream,
    UnknownAddress,
};

use crate::plan::{Id, Predictor};
use crate::recipes::Recipes;
use crate::storages::Storages;
use crate::table::{Table, is_dropped_address};
use crate::totals::Totals;
use crate::transfers::Transfers;
use follow::Follower;
pub use operators::Lease;
use pace::Pace;
use recompute::Recomputing;
pub use restore::{Replayer, restore};
use room::Urgency;

/// The memory of one GPU, on the card and on the host. Every method leaves each storage whole,
/// whichever driver call fails.
pub struct Pager<C, H, S: Storages> {
    card: Pool<C>,
    host: Pool<H>,
    storages: S,
    table: Table<S::Handle>,
    recipes: Recipes<S::Replay>,
    recomputing: Recomputing,
    /// How often the trials have had to begin again.
    restarts: u32,
    has_dropped: bool,
    transfers: Transfers,
    predictor: Predictor,
    follower: Follower,
    pace: Pace,
    /// What the card's pool could hold at most, as last seen.
    ceiling: u64,
    /// When the card was last too small. While this is set, the pager arranges the card's layout.
    short_at: Option<Duration>,
    has_told_of_shortage: bool,
    /// Whether the card has ever been half full. Until then, operators are not recorded.
    is_learning: bool,
    /// Whether any stream of the process is being captured, and whether the caller's is.
    is_capturing: bool,
    is_captured: bool,
    /// Counts the calls that may move storages.
    calls: u64,
    /// Whether the call in hand came from foreign code, once that has been asked.
    is_foreign: Option<bool>,
    /// The most that could not be paged, since the last operator began.
    peak_fixed: u64,
    /// Bytes of the blocks on the host that are in no storage of the table.
    fixed_on_host: u64,
    totals: Totals,
}

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Takes none of the host's memory yet. The blocks that exist already are pinned, since nobody
    /// saw who has their addresses.
    pub fn new(card: Pool<C>, mut host: Pool<H>, storages: S) -> Self {
        host.disable_placement_cache();
        let mut table = Table::default();
        let large = card.segments().into_iter().filter(|segment| segment.class == Class::Large);
        for (block, state) in large.flat_map(|segment| segment.blocks) {
            if state == BlockState::Allocated {
                table.pin(block.address, block.size);
            }
        }
        Pager {
            transfers: Transfers::new(host.device()),
            card,
            host,
            storages,
            table,
            recipes: Recipes::default(),
            recomputing: Recomputing::On,
            restarts: 0,
            has_dropped: false,
            predictor: Predictor::default(),
            follower: Follower::default(),
            pace: Pace::default(),
            ceiling: 0,
            short_at: None,
            has_told_of_shortage: false,
            is_learning: false,
            is_capturing: false,
            is_captured: false,
            calls: 0,
            is_foreign: None,
            peak_fixed: 0,
            fixed_on_host: 0,
            totals: Totals::default(),
        }
    }

    pub fn card(&self) -> &Pool<C> {
        &self.card
    }

    /// Blocks must be allocated and freed through the pager, and not through this.
    pub fn card_mut(&mut self) -> &mut Pool<C> {
        &mut self.card
    }

    pub fn host(&self) -> &Pool<H> {
        &self.host
    }

    /// Likewise.
    pub fn host_mut(&mut self) -> &mut Pool<H> {
        &mut self.host
    }

    pub fn storages_mut(&mut self) -> &mut S {
        &mut self.storages
    }

    pub fn is_on_host(&self, address: u64) -> bool {
        self.host.addresses().contains(&address)
    }

    /// Whether the card has lately been too small.
    pub fn is_short(&self) -> bool {
        self.short_at.is_some()
    }

    /// Returns true once, after the card was first too small.
    #[inline]
    pub fn take_first_shortage(&mut self) -> bool {
        self.is_short() && !std::mem::replace(&mut self.has_told_of_shortage, true)
    }

    /// Whether the card has ever been half full.
    pub fn is_learning(&self) -> bool {
        self.is_learning
    }

    /// What the card's pool could hold at most, as last seen.
    pub fn ceiling(&self) -> u64 {
        self.ceiling
    }

    /// The bytes that a large enough card would hold now.
    pub fn demand(&self) -> u64 {
        self.fixed() + self.fixed_on_host + self.table.bytes()
    }

    /// The bytes on the card that could make way.
    pub fn pageable_bytes(&self) -> u64 {
        let unheld = self.table.iter().filter(|(_, entry)| entry.holders == 0);
        unheld.filter(|(_, entry)| entry.card().is_some()).map(|(_, entry)| entry.size()).sum()
    }

    pub fn totals(&mut self) -> Totals {
        // A failure leaves the last stretches uncounted, and the program hears of it elsewhere.
        let _ = self.collect_costs();
        Totals { lost: self.transfers.costs.lost, ..self.totals }
    }

    /// Allocates on the card, paging out what it must.
    pub fn allocate(&mut self, bytes: u64, stream: u64) -> Result<Block, AllocError> {
        let block = self.on_stream(stream, false, |this| {
            this.shed_if_unneeded()?;
            this.place(bytes, Urgency::Needed)
        });
        let block = block?.ok_or(AllocError::OutOfMemory)?;
        self.note_allocation();
        Ok(block)
    }

    /// For a request that [`Pager::allocate`] has refused.
    pub fn allocate_on_host(&mut self, bytes: u64, stream: u64) -> Result<Block, AllocError> {
        let block = self.on_stream(stream, false, |this| this.place_on_host(bytes));
        let block = block?.ok_or(AllocError::OutOfMemory)?;
        self.fixed_on_host += block.size;
        self.note_allocation();
        Ok(block)
    }

    pub fn free(&mut self, address: u64) -> Result<Block, UnknownAddress> {
        let address =
            self.dropped_at(address).map_or(address, |id| self.table[id].pointer().address);
        if let Some(id) = self.table.at(address) {
            if self.table[id].pointer().address != address || self.table[id].storage.is_none() {
                return Err(UnknownAddress(address));
            }
            let block = self.lookup(address)?;
            if self.outlive(id) {
                return Ok(block);
            }
            self.forget(id);
        }
        self.table.unpin(address);
        if self.is_on_host(address) {
            self.host.free(address).inspect(|block| self.fixed_on_host -= block.size)
        } else {
            self.card.free(address)
        }
    }

    pub fn lookup(&self, address: u64) -> Result<Block, UnknownAddress> {
        if let Some(entry) = self.dropped_at(address).map(|id| &self.table[id]) {
            let stream = entry.dropped.as_ref().map_or(0, |(_, (stream, _))| *stream);
            Ok(Block { address, size: entry.size(), requested: entry.bytes, stream })
        } else if self.is_on_host(address) {
            self.host.lookup(address)
        } else {
            self.card.lookup(address)
        }
    }

    pub fn record_stream(&mut self, address: u64, stream: Stream) -> Result<(), UnknownAddress> {
        let address =
            self.dropped_at(address).map_or(address, |id| self.table[id].pointer().address);
        if let Some(id) = self.dropped_at(address) {
            let others =
                self.table[id].dropped.iter_mut().filter(|(_, (own, _))| *own != stream.id);
            others.for_each(|(_, (_, recorded))| recorded.push(stream));
            Ok(())
        } else if self.is_on_host(address) {
            self.host.record_stream(address, stream)
        } else {
            self.card.record_stream(address, stream)
        }
    }

    /// Call when the last operator's workspace was only a trial, and will not be needed again.
    pub fn forget_workspace(&mut self) {
        self.peak_fixed = 0;
    }

    /// Call before a capture begins, and after the last has ended. Meanwhile nothing moves.
    pub fn set_capturing(&mut self, is_capturing: bool) -> Result<(), DriverError> {
        if is_capturing && !self.is_capturing {
            self.transfers.publish(self.host.device_mut())?;
        }
        self.transfers.note_other_work(self.host.device_mut());
        self.is_capturing = is_capturing;
        self.card.set_capturing(is_capturing);
        self.host.set_capturing(is_capturing);
        Ok(())
    }

    fn dropped_at(&self, address: u64) -> Option<Id> {
        is_dropped_address(address, self.card.device().gpu()).then(|| self.table.at(address))?
    }

    /// Bytes on the card that are in no storage of the table.
    fn fixed(&self) -> u64 {
        self.card.stats().own(Measure::AllocatedBytes) - self.table.card_bytes()
    }

    #[inline]
    fn note_allocation(&mut self) {
        self.peak_fixed = self.peak_fixed.max(self.fixed());
        let demand = self.demand();
        // Neighbours come and go, so the ceiling is read again whenever the job has grown by much.
        if !self.is_learning && demand / (256 << 20) > self.totals.needed / (256 << 20) {
            // An error must not lose the new block, and a shortage reads the ceiling anyway.
            self.is_learning = self.measure_ceiling().is_ok() && demand > self.ceiling / 2;
        }
        self.totals.needed = self.totals.needed.max(demand);
    }

    fn measure_ceiling(&mut self) -> Result<(), DriverError> {
        let room = self.card.device_mut().available()?.min(self.card.room_under_cap());
        let held = self.card.stats().own(Measure::HeldBytes);
        self.ceiling = (held + room).min(self.card.cap().unwrap_or(u64::MAX));
        Ok(())
    }

    fn collect_costs(&mut self) -> Result<(), DriverError> {
        if self.is_capturing || self.is_captured {
            return Ok(());
        }
        self.transfers.costs.collect(self.host.device_mut(), |index, micros| {
            if let Some(op) = self.predictor.history.op_mut(index) {
                // A first call may load kernels or tune itself, so the least time is the true one.
                op.micros = if op.samples == 0 { micros } else { op.micros.min(micros) };
                op.samples += 1;
            }
        })
    }

    /// Runs one of the pager's operations for a caller whose stream this is.
    #[inline]
    fn on_stream<T>(
        &mut self,
        stream: u64,
        is_captured: bool,
        body: impl FnOnce(&mut Self) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        (self.is_captured, self.is_foreign, self.calls) = (is_captured, None, self.calls + 1);
        self.transfers.open(self.host.device_mut(), stream)?;
        let result = body(self);
        // Foreign code may use a storage on a stream that the pager is never called on.
        let closed = if self.transfers.has_stalled() && self.storages.has_foreign_code() {
            self.transfers.publish(self.host.device_mut())
        } else {
            self.transfers.close(self.host.device_mut())
        };
        // A block that the body returns must not be lost, and only a measurement can have failed.
        if result.is_err() { closed.and(result) } else { result }
    }

    /// Whether storages may move now.
    fn may_move(&mut self, urgency: Urgency) -> Result<bool, DriverError> {
        if self.is_capturing || self.is_captured {
            return Ok(false);
        }
        if self.is_foreign.is_none() {
            // Libraries other than PyTorch begin captures without telling the allocator.
            self.is_captured = self.host.device_mut().is_capturing(self.transfers.current())?;
            self.is_foreign = Some(self.is_captured || self.storages.is_in_foreign_code());
        }
        let may_wait = urgency == Urgency::Needed;
        Ok(self.is_foreign == Some(false)
            && self.transfers.is_alone(self.host.device_mut(), may_wait)?)
    }

    /// Recounts everything from scratch.
    ///
    /// # Panics
    /// If a block is lost, or any counter differs from the recount.
    pub fn validate(&mut self) {
        self.card.validate();
        self.host.validate();
        let (mut on_card, mut on_host) = (0, 0);
        for (id, entry) in self.table.iter() {
            assert_eq!(self.table.at(entry.pointer().address), Some(id));
            assert!(self.recipes.inputs(id).all(|input| self.table.get(input).is_some()));
            let is_needed = entry.holders > 0 || !self.recipes.dependants(id).is_empty();
            assert!(entry.storage.is_some() || is_needed, "a ghost was left behind");
            assert!(!self.table.is_pinned(entry.pointer().address));
            on_card += entry.card().map_or(0, |card| self.card.lookup(card).expect("lost").size);
            on_host += entry.host.map_or(0, |host| self.host.lookup(host).expect("lost").size);
        }
        assert_eq!(on_card, self.table.card_bytes());
        assert_eq!(on_host + self.fixed_on_host, self.host.stats().own(Measure::AllocatedBytes));
    }
}
