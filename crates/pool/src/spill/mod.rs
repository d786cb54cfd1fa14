//! Running in less than live memory, with a second pool whose pages are the host's.
//!
//! When the card is full, in order:
//!
//! 1. tensors that only autograd holds are paged out, oldest first (`outward`, `inward`),
//! 2. the new block goes on host pages, which kernels read directly, and
//! 3. the allocation fails.
//!
//! Such tensors also move within the card, out of a large block's way (`packing`, `clearing`).
//! Long-lived blocks that step 2 left on the host get the card's pages later (`stranded`).
//!
//! Note [Paging]
//!
//! A storage always points at a whole copy of its data that kernels can use, on the card or on the
//! host. Everything else is an optimisation that may be given up at any moment. Three rules keep
//! that true:
//!
//! - A copy starts only while nothing but autograd holds the storage, so every later access begins
//!   with [`Spill::unpack`], which ends the copy one way or the other.
//! - A copy runs after all work submitted before it, on every stream.
//! - The storage is repointed only once all later work is sure to run after the copy.
//!
//! For the last, every stream is made to wait, which lets the host run ahead. But in a job with
//! peers, a collective ahead of the copy may be waiting for that later work. There the host waits
//! instead, and gives up in time.

mod clearing;
mod forecast;
mod inward;
mod outward;
mod packing;
mod paging;
mod saved;
mod stranded;
mod transfer;

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::blocks::Block;
use crate::device::{Device, DriverError, Event, Gpu, Stream};
use crate::pool::Pool;
use crate::request::AllocError;
use crate::request::UnknownAddress;
use crate::stats::Measure;
use forecast::Forecast;
use saved::SavedTensors;
use stranded::Stranded;
use transfer::Transfers;

/// Host pages are slow to map and not scarce, so that pool grows by this much rather than move them.
const HOST_SLACK_PER_MILLE: u64 = 250;

/// Host pages go back when they have not been needed for this long, or for the second figure for
/// each GiB. Creating one takes 0.3 s, so a rare long batch then costs at most 3% for it.
const KEEP_HOST_PAGES: Duration = Duration::from_secs(5);
const KEEP_EACH_GIB: Duration = Duration::from_secs(10);

/// The clock is read once in this many allocations.
const ALLOCATIONS_PER_LOOK: u32 = 256;

/// A card that can copy to and from host pages.
pub trait Link: Device {
    /// The stream on which copies run. Nothing else uses it.
    fn copy_stream(&mut self) -> Result<Stream, DriverError>;

    /// Makes later copies wait for `event`.
    fn copy_after(&mut self, event: &Event) -> Result<(), DriverError>;

    fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<(), DriverError>;

    /// Makes all later work on this GPU wait for `event`, or returns false if the driver can't. The
    /// time that `waiter` loses by it is added to [`Link::stalled`].
    fn hold_all_work(&mut self, event: &Event, waiter: Stream) -> Result<bool, DriverError>;

    /// It lags behind by the waits that the GPU has not got through.
    fn stalled(&self) -> Duration;
}

/// What a tensor's data belongs to, in the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Storage(pub u64);

/// The program's storages. Neither call may take the GIL, or allocate or free on a GPU.
pub trait Storages {
    /// The block that the storage owns, if exactly `holders` tensors and nothing else refer to it.
    fn block_if_held_by(&self, storage: Storage, holders: u32) -> Option<u64>;

    /// Makes the storage own `to` in place of `from`, which the caller then frees.
    fn repoint(&mut self, storage: Storage, from: u64, to: u64);
}

/// What spilling has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub paged_tensors: u64,
    pub paged_bytes: u64,
    /// Allocations that went on host pages.
    pub host_blocks: u64,
    pub host_bytes: u64,
    /// Bytes of those that have since been given the card's pages.
    pub rescued_bytes: u64,
    /// Backward passes: all of them, and those for which the card was too small.
    pub passes: u64,
    pub short_passes: u64,
    /// The time for which the GPU stood idle behind a copy, or the program waited for pages.
    pub lost: Duration,
}

/// Every method takes the card's pool, which must be the same each time.
pub struct Spill<H, S> {
    host: Pool<H>,
    storages: S,
    saved: SavedTensors,
    transfers: Transfers,
    forecast: Forecast,
    /// Of the blocks that turned out not to be movable in a forward pass.
    stubborn_sizes: FxHashSet<u64>,
    stranded: Stranded,
    /// Addresses that the program may hold as bare numbers. Their blocks are never paged.
    pinned: BTreeSet<u64>,
    /// What the card's pool can hold at most, as last seen.
    ceiling: u64,
    last_shed: Duration,
    allocations: u32,
    totals: Totals,
}

impl<H: Device, S: Storages> Spill<H, S> {
    /// Uses at most `host`'s capacity, and takes none of it yet.
    pub fn new(host: H, storages: S) -> Result<Self, DriverError> {
        let mut host = Pool::new(host)?;
        host.set_cap(host.device().capacity());
        host.disable_placement_cache();
        host.loosen(HOST_SLACK_PER_MILLE);
        Ok(Spill {
            host,
            storages,
            saved: SavedTensors::default(),
            transfers: Transfers::default(),
            forecast: Forecast::default(),
            stubborn_sizes: FxHashSet::default(),
            stranded: Stranded::default(),
            pinned: BTreeSet::new(),
            ceiling: u64::MAX,
            last_shed: Duration::ZERO,
            allocations: 0,
            totals: Totals::default(),
        })
    }

    pub fn host(&self) -> &Pool<H> {
        &self.host
    }

    /// Allocating and freeing must go through [`Spill`], and not through this.
    pub fn host_mut(&mut self) -> &mut Pool<H> {
        &mut self.host
    }

    pub fn storages_mut(&mut self) -> &mut S {
        &mut self.storages
    }

    pub fn totals(&self, card: &Pool<impl Link>) -> Totals {
        let lost = self.totals.lost + self.transfers.stalled + card.device().stalled();
        Totals { lost, ..self.totals }
    }

    /// Says whether the job's queued work can finish without its later work. Until told, it can't.
    pub fn set_alone(&mut self, is_alone: bool) {
        self.transfers.is_alone = is_alone;
    }

    #[inline]
    pub fn is_on_host(&self, address: u64) -> bool {
        self.host.addresses().contains(&address)
    }

    /// Allocates on the card, paging out what it must.
    pub fn allocate(
        &mut self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        stream: u64,
    ) -> Result<Block, AllocError> {
        self.allocations = self.allocations.wrapping_add(1);
        if self.allocations.is_multiple_of(ALLOCATIONS_PER_LOOK) {
            self.shed_unneeded(card, stream)?;
        }
        let block = match self.allocate_by_paging(card, bytes, stream)? {
            Some(block) => block,
            None if card.may_gain_by_waiting() && bytes <= self.unallocated(card) => {
                card.allocate(bytes, stream)?
            }
            None => return Err(AllocError::OutOfMemory),
        };
        self.stranded.note_card(card.stats().own(Measure::AllocatedBytes));
        self.forecast.note_demand(self.demand(card));
        Ok(block)
    }

    /// For a request that [`Spill::allocate`] has refused.
    pub fn allocate_on_host(
        &mut self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        stream: u64,
    ) -> Result<Block, AllocError> {
        let began = card.device().now();
        let block = match self.host.allocate(bytes, stream) {
            Err(AllocError::OutOfMemory) => return card.allocate(bytes, stream),
            block => block?,
        };
        self.totals.lost += card.device().now() - began;
        self.totals.host_blocks += 1;
        self.totals.host_bytes += block.size;
        self.forecast.note_demand(self.demand(card));
        Ok(block)
    }

    pub fn free(
        &mut self,
        card: &mut Pool<impl Link>,
        address: u64,
    ) -> Result<Block, UnknownAddress> {
        let block = self.free_block(card, address)?;
        while let Some(&pin) = self.pinned.range(address..address + block.size).next() {
            self.pinned.remove(&pin);
        }
        Ok(block)
    }

    pub fn lookup(&self, card: &Pool<impl Link>, address: u64) -> Result<Block, UnknownAddress> {
        if self.is_on_host(address) { self.host.lookup(address) } else { card.lookup(address) }
    }

    pub fn record_stream(
        &mut self,
        card: &mut Pool<impl Link>,
        address: u64,
        stream: Stream,
    ) -> Result<(), UnknownAddress> {
        if self.is_on_host(address) {
            self.host.record_stream(address, stream)
        } else {
            card.record_stream(address, stream)
        }
    }

    /// Keeps the block in which `address` lies where it is, until it is freed.
    pub fn pin(&mut self, card: &Pool<impl Link>, address: u64) {
        if card.addresses().contains(&address) || self.is_on_host(address) {
            self.pinned.insert(address);
        }
    }

    /// Pins every block that exists now.
    pub fn pin_all(&mut self, card: &Pool<impl Link>) {
        let blocks = card.allocated().chain(self.host.allocated());
        let pageable = blocks.filter(|block| block.size >= paging::LEAST_PAGED);
        self.pinned.extend(pageable.map(|block| block.address));
    }

    pub fn add_peer(&mut self, peer: Gpu) -> Result<(), DriverError> {
        self.host.add_peer(peer)
    }

    /// Call along with the card's. A graph may refer to any block that exists during its capture.
    pub fn set_capturing(&mut self, card: &mut Pool<impl Link>, capturing: bool) {
        self.host.set_capturing(capturing);
        self.drop_spares(card);
        self.pin_all(card);
    }

    /// Gives every idle host page back, after waiting for the GPU.
    pub fn empty_cache(&mut self, card: &mut Pool<impl Link>) -> Result<(), DriverError> {
        let result = self.host.empty_cache();
        self.stranded.settle(card, &mut self.host);
        result
    }

    /// Notes the end of a backward pass. Returns whether the next one's tensors should be paged.
    pub fn end_pass(&mut self, card: &mut Pool<impl Link>) -> Result<bool, DriverError> {
        self.totals.passes += 1;
        self.totals.short_passes += u64::from(self.forecast.was_short());
        self.shed_unneeded(card, 0)?;
        Ok(self.forecast.end_pass())
    }

    fn shed_unneeded(
        &mut self,
        card: &mut Pool<impl Link>,
        stream: u64,
    ) -> Result<(), DriverError> {
        let (now, held) = (card.device().now(), self.host.stats().own(Measure::HeldBytes));
        let kept = KEEP_HOST_PAGES.max(KEEP_EACH_GIB * (held >> 30) as u32);
        if held == 0 || now < self.last_shed + kept {
            return Ok(());
        }
        self.last_shed = now;
        let needed = self.host.recent_peak() - self.host.stats().own(Measure::ActiveBytes);
        let result = self.host.shed(needed + needed / 1000 * HOST_SLACK_PER_MILLE, stream);
        self.stranded.settle(card, &mut self.host);
        result
    }

    fn free_block(
        &mut self,
        card: &mut Pool<impl Link>,
        address: u64,
    ) -> Result<Block, UnknownAddress> {
        if !self.is_on_host(address) {
            return card.free(address);
        }
        self.stranded.note_free(address);
        self.host.free(address)
    }

    fn measure_ceiling(&mut self, card: &mut Pool<impl Link>) -> Result<(), DriverError> {
        let room = card.device_mut().available()?.min(card.room_under_cap());
        self.ceiling = card.stats().own(Measure::HeldBytes) + room;
        Ok(())
    }

    fn unallocated(&self, card: &Pool<impl Link>) -> u64 {
        self.ceiling.saturating_sub(card.stats().own(Measure::AllocatedBytes))
    }

    /// What the card would hold now, if it were large enough.
    fn demand(&self, card: &Pool<impl Link>) -> u64 {
        let both = [card.stats(), self.host.stats()].map(|s| s.own(Measure::AllocatedBytes));
        let twice = self.saved.spare_bytes() + self.stranded.shadow_bytes();
        (both[0] + both[1]).saturating_sub(twice)
    }
}
