//! The pool's operations. Hits and frees are here. They call the driver only to record or query
//! events, and only in a program that uses several streams.

mod fill;
mod inspect;
mod layout;
mod miss;
mod reclaim;
mod repeat;

use std::ops::Range;

use crate::blocks::{Block, Blocks};
use crate::budget::Budget;
use crate::deferred::DeferredFrees;
use crate::device::{Device, DriverError, Gpu, Stream};
use crate::extents::{Extent, Extents, FreeList, Id};
use crate::fences::{Epoch, Fences};
use crate::journal::{self, Note};
use crate::pages::Pages;
use crate::placement_cache::PlacementCache;
use crate::request::{AllocError, Effort, UnknownAddress};
use crate::stats::{Measure, NativeStats, Stats};
use crate::streams::Streams;
use crate::units::{ALIGNMENT, Class, PAGE};
use crate::zones::Zones;

pub use layout::Use;

/// A stream that the program leaves is fenced if this much was freed since the last fence. A fence
/// made only when the memory is wanted would queue behind the next stream's work. Without this, the
/// trace `streams` holds 1.70 of live.
const FENCE_ON_SWITCH: u64 = 64 << 20;

/// The memory of one GPU, for all its streams. Every method leaves the pool consistent, whichever
/// driver call fails. Dropping a pool makes no driver call, since that may be after the driver has
/// shut down.
pub struct Pool<D> {
    device: D,
    addresses: Range<u64>,
    zones: Zones,
    extents: Extents,
    pages: Pages,
    fences: Fences,
    deferred: DeferredFrees,
    budget: Budget,
    placements: PlacementCache,
    stats: Stats,
    blocks: Blocks,
    streams: Streams,
    /// The stream of the last allocation, which may have been destroyed since, and its list.
    current: (u64, FreeList),
    /// Bytes of the pages that are at home among small blocks.
    small_bytes: u64,
    /// The fence at which idle streams' extents were last moved to the settled list.
    swept: Option<(Epoch, FreeList)>,
    cap: u64,
    capturing: bool,
    journal: Option<Vec<Note>>,
}

impl<D: Device> Pool<D> {
    /// Reserves addresses, and no memory yet.
    pub fn new(mut device: D) -> Result<Self, DriverError> {
        let card = device.capacity().next_multiple_of(PAGE);
        let [wide, narrow, narrowest] = Zones::choices(card);
        let mut reserve = |zones: Zones| Ok((zones, device.reserve_addresses(zones.end())?));
        let (zones, base) = (reserve(wide).or_else(|_: DriverError| reserve(narrow)))
            .or_else(|_| reserve(narrowest))?;
        let mut extents = Extents::new(zones.boundary(), zones.end());
        let (streams, default_list) = Streams::new(&mut extents);
        Ok(Pool {
            addresses: base..base + zones.end(),
            zones,
            extents,
            pages: Pages::new(base, device.gpu()),
            fences: Fences::new(device.gpu()),
            deferred: DeferredFrees::default(),
            budget: Budget::default(),
            placements: PlacementCache::default(),
            stats: Stats::default(),
            blocks: Blocks::default(),
            streams,
            current: (0, default_list),
            small_bytes: 0,
            swept: None,
            cap: card,
            capturing: false,
            journal: None,
            device,
        })
    }

    /// Allocates for use on the stream with this id. A request for no bytes gets the least block.
    ///
    /// Fails for lack of memory only when, with all GPU work finished, too few whole pages are idle
    /// and no more can be had. During a capture it can't wait, and so may fail sooner.
    #[inline]
    pub fn allocate(&mut self, bytes: u64, stream: u64) -> Result<Block, AllocError> {
        self.place(bytes, stream, Effort::Wait)
    }

    /// Like [`Pool::allocate`], but gives up beyond `effort`.
    pub fn try_allocate(
        &mut self,
        bytes: u64,
        stream: u64,
        effort: Effort,
    ) -> Result<Option<Block>, DriverError> {
        match self.place(bytes, stream, effort) {
            Ok(block) => Ok(Some(block)),
            Err(AllocError::OutOfMemory | AllocError::OutOfAddresses) => Ok(None),
            Err(AllocError::Driver(error)) => Err(error),
        }
    }

    #[inline]
    fn place(&mut self, bytes: u64, stream: u64, effort: Effort) -> Result<Block, AllocError> {
        if bytes > self.device.capacity() {
            return Err(AllocError::OutOfMemory);
        }
        let len = bytes.max(1).next_multiple_of(ALIGNMENT);
        let class = Class::of(len);
        self.catch_up(stream)?;
        if class == Class::Large {
            let live = self.stats[Measure::ActiveBytes].by_class[class as usize].current;
            self.placements.note_request(len, live);
        }
        let id = match self.uses_placement_cache(class) {
            true => self.take_cached_or_new(len, effort)?,
            false => self.take_new(class, len, effort)?,
        };
        Ok(self.admit(id, bytes, stream))
    }

    #[inline(always)]
    fn take_new(&mut self, class: Class, len: u64, effort: Effort) -> Result<Id, AllocError> {
        match self.take_backed(class, len) {
            Some(id) => Ok(id),
            None => self.miss(class, len, effort),
        }
    }

    /// Readies the pool for an allocation on `stream`.
    #[inline(always)]
    fn catch_up(&mut self, stream: u64) -> Result<(), DriverError> {
        if stream != self.current.0 {
            self.switch_to(stream)?;
        }
        if self.deferred.any_outstanding() && self.may_query()? {
            self.collect_deferred()?;
        }
        Ok(())
    }

    /// Makes a block of an extent that has just been taken.
    #[inline(always)]
    fn admit(&mut self, id: Id, bytes: u64, stream: u64) -> Block {
        let extent = &mut self.extents[id];
        let (len, class) = (extent.len(), extent.class);
        extent.set_owner(stream, (len - bytes) as u16);
        let offset = extent.start;
        self.blocks.insert(&self.extents, id);
        self.stats[Measure::AllocatedBlocks].add(class, 1);
        self.stats[Measure::AllocatedBytes].add(class, len);
        self.stats[Measure::ActiveBlocks].add(class, 1);
        self.stats[Measure::ActiveBytes].add(class, len);
        self.stats[Measure::RequestedBytes].add(class, bytes);
        self.budget.note_live(self.stats.own(Measure::ActiveBytes));
        Block { address: self.addresses.start + offset, size: len, requested: bytes, stream }
    }

    /// Frees a block. Work that uses it may still be queued.
    #[inline]
    pub fn free(&mut self, address: u64) -> Result<Block, UnknownAddress> {
        let id = self.offset(address).and_then(|offset| self.blocks.remove(&self.extents, offset));
        let id = id.ok_or(UnknownAddress(address))?;
        let (block, class) = (self.block(id), self.extents[id].class);
        self.stats[Measure::AllocatedBlocks].remove(class, 1);
        self.stats[Measure::AllocatedBytes].remove(class, block.size);
        let freed = self.fences.stamp(block.size);
        if self.deferred.has_streams(id) {
            self.defer(id, freed);
        } else {
            let list = self.list_of(block.stream);
            self.retire(id, list, freed);
        }
        Ok(block)
    }

    #[inline(never)]
    fn defer(&mut self, id: Id, freed: Epoch) {
        let streams = self.deferred.take_streams(id);
        if self.capturing || !self.deferred.defer(&mut self.device, (id, freed), &streams) {
            // A free can't fail, and the streams may be gone by the next call. A fence covers their
            // work without naming them.
            streams.iter().for_each(|stream| self.fences.cover(stream.gpu));
            self.retire(id, FreeList::UNOWNED, freed);
        }
    }

    /// Keeps the block from being reused until `stream` has finished the work queued at its free.
    pub fn record_stream(&mut self, address: u64, stream: Stream) -> Result<(), UnknownAddress> {
        let id = self.find(address)?;
        if stream != (Stream { gpu: self.device.gpu(), id: self.block(id).stream }) {
            self.deferred.record_stream(id, stream);
        }
        Ok(())
    }

    /// Lets another GPU's kernels and copies reach this pool's memory.
    pub fn add_peer(&mut self, peer: Gpu) -> Result<(), DriverError> {
        self.fences.cover(peer);
        self.pages.add_peer(&mut self.device, peer)
    }

    /// Limits held memory, the native allocator's included. What is held already stays.
    pub fn set_cap(&mut self, bytes: u64) {
        self.cap = bytes;
    }

    /// Says whether any stream of the process may be capturing a graph. While one is, the pool
    /// neither records, queries nor waits for events.
    pub fn set_capturing(&mut self, capturing: bool) {
        self.capturing = capturing;
        self.pages.note_capture();
    }

    pub fn set_native_stats(&mut self, native: NativeStats) {
        self.stats.set_native_stats(native);
    }

    /// Starts or stops collecting [`Note`]s.
    pub fn set_journal(&mut self, enabled: bool) {
        if enabled != self.journal.is_some() {
            self.journal = enabled.then(Vec::new);
        }
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        self.journal.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn reset_peaks(&mut self) {
        self.stats.reset_peaks();
    }

    pub fn reset_totals(&mut self) {
        self.stats.reset_totals();
    }

    /// Takes a block from the extents that the current stream can use as they are.
    #[inline(always)]
    fn take_backed(&mut self, class: Class, len: u64) -> Option<Id> {
        // Choosing with care takes longer, which a program that churns would feel.
        if class == Class::Large && !self.budget.has_churned() {
            return self.take_best(len);
        }
        let ceiling = self.zones.ceiling(len);
        let own = self.extents.fit(self.current.1, class, len, ceiling, false);
        let id =
            self.shorter(own, self.extents.fit(FreeList::SETTLED, class, len, ceiling, false))?;
        let start = self.extents[id].start;
        Some(self.extents.take(id, start..start + len))
    }

    /// Puts the block against a neighbour if it can, so that what is left adjoins the hole. Always
    /// taking the low end raises the waste of the worst trace from 0.82% to 1.15%.
    #[inline(always)]
    fn take_best(&mut self, len: u64) -> Option<Id> {
        let (extents, ceiling) = (&self.extents, self.zones.ceiling(len));
        let own = extents.fit(self.current.1, Class::Large, len, ceiling, true);
        let id =
            self.shorter(own, extents.fit(FreeList::SETTLED, Class::Large, len, ceiling, true))?;
        let Extent { start, end, prev, next, .. } = extents[id];
        let at_end = start + len < end
            && extents.is_taken(next)
            && !extents.is_taken(prev)
            && end - len < ceiling;
        let start = if at_end { end - len } else { start };
        Some(self.extents.take(id, start..start + len))
    }

    #[inline(always)]
    fn shorter(&self, own: Option<Id>, settled: Option<Id>) -> Option<Id> {
        match (own, settled) {
            (Some(a), Some(b)) if self.extents[b].len() < self.extents[a].len() => settled,
            _ => own.or(settled),
        }
    }

    /// Makes a freed block reusable by those who may use `list`.
    #[inline(always)]
    fn retire(&mut self, id: Id, list: FreeList, freed: Epoch) {
        let (block, extent) = (self.block(id), self.extents[id]);
        self.stats[Measure::ActiveBlocks].remove(extent.class, 1);
        self.stats[Measure::ActiveBytes].remove(extent.class, block.size);
        self.stats[Measure::RequestedBytes].remove(extent.class, block.requested);
        self.extents.put(id, list, freed);
        if let Some(notes) = &mut self.journal {
            notes.push(Note::Reusable(block));
        }
    }

    #[inline(always)]
    fn list_of(&mut self, stream: u64) -> FreeList {
        if stream == self.current.0 { self.current.1 } else { self.other_list_of(stream) }
    }

    #[inline(never)]
    fn other_list_of(&mut self, stream: u64) -> FreeList {
        self.streams.find(stream).unwrap_or_else(|| {
            self.swept = None;
            self.streams.assign(&mut self.extents, stream, self.current.1)
        })
    }

    fn switch_to(&mut self, stream: u64) -> Result<(), DriverError> {
        self.current = (stream, self.other_list_of(stream));
        if self.fences.unfenced_bytes() >= FENCE_ON_SWITCH && self.may_query()? {
            self.fences.poll(&mut self.device)?;
            self.fences.record(&mut self.device)?;
        }
        Ok(())
    }

    /// Whether events may be used for the allocation in hand. The stream itself is asked too,
    /// since libraries other than PyTorch begin captures without telling the allocator.
    ///
    /// Only an allocation may call this, since only then is `current` sure to exist.
    fn may_query(&mut self) -> Result<bool, DriverError> {
        self.may_query_for(self.current.0)
    }

    fn may_query_for(&mut self, stream: u64) -> Result<bool, DriverError> {
        let stream = Stream { gpu: self.device.gpu(), id: stream };
        Ok(!self.capturing && !self.device.is_capturing(stream)?)
    }

    #[inline]
    fn offset(&self, address: u64) -> Option<u64> {
        address.checked_sub(self.addresses.start)
    }

    fn find(&self, address: u64) -> Result<Id, UnknownAddress> {
        let id = self.offset(address).and_then(|offset| self.blocks.find(&self.extents, offset));
        id.ok_or(UnknownAddress(address))
    }

    #[inline]
    fn block(&self, id: Id) -> Block {
        let extent = &self.extents[id];
        Block {
            address: self.addresses.start + extent.start,
            size: extent.len(),
            requested: extent.len() - u64::from(extent.padding),
            stream: extent.stream(),
        }
    }

    /// Accounts for a page that arrived at `offset`, or left it.
    fn note_page(&mut self, class: Class, offset: u64, arrived: bool) {
        if class == Class::Small {
            self.small_bytes =
                if arrived { self.small_bytes + PAGE } else { self.small_bytes - PAGE };
        }
        if let Some(notes) = &mut self.journal {
            let note = if arrived { journal::arrival } else { journal::departure };
            note(notes, self.addresses.start + offset);
        }
    }

    /// Brings the counters of held memory up to date, after any operation on pages.
    fn count_held(&mut self) {
        let (before, now) = (self.stats.own(Measure::HeldBytes), self.pages.held_bytes());
        self.stats.pages_created += now.saturating_sub(before) / PAGE;
        self.stats.pages_released += before.saturating_sub(now) / PAGE;
        self.stats.set_held([self.small_bytes, now - self.small_bytes]);
    }
}
