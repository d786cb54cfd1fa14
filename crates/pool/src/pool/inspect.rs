//! Reading the pool's state, and checking it by recounting.

use std::ops::Range;

use super::Pool;
use crate::blocks::{Block, BlockState, Segment};
use crate::device::{Device, Gpu, Handle};
use crate::extents::{Extent, FreeList};
use crate::request::UnknownAddress;
use crate::stats::{Measure, Stats};
use crate::units::{Class, PAGE};

impl<D: Device> Pool<D> {
    pub fn device(&self) -> &D {
        &self.device
    }

    pub fn device_mut(&mut self) -> &mut D {
        &mut self.device
    }

    /// Every block lies in this range, which never changes.
    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// This GPU, then the peers that may reach its memory.
    pub fn gpus(&self) -> &[Gpu] {
        self.pages.gpus()
    }

    /// The cap, if it is below the card's capacity.
    pub fn cap(&self) -> Option<u64> {
        (self.cap < self.device.capacity()).then_some(self.cap)
    }

    /// How many more bytes the cap allows.
    pub fn room_under_cap(&self) -> u64 {
        let held = self.pages.held_bytes() + self.stats.native(Measure::HeldBytes);
        self.cap.saturating_sub(held)
    }

    /// The most that was live since the pool last gave memory back.
    pub fn recent_peak(&self) -> u64 {
        self.budget.peak_live()
    }

    /// Bytes of the pages on which no block lies. Linear in the number of free extents.
    pub fn idle_bytes(&self) -> u64 {
        let lists = || self.extents.pending_lists().chain([FreeList::SETTLED]);
        let is_free = |extent: &Extent| !extent.taken && !extent.is_hole();
        let mut idle = self.pages.spare_count() as u64 * PAGE;
        for class in Class::ALL {
            for id in lists().flat_map(|list| self.extents.descending(list, class)) {
                // Neighbours in different lists can share a page, so whole runs are measured.
                let mut run = self.extents[id];
                if run.prev.is_some_and(|prev| is_free(&self.extents[prev])) {
                    continue;
                }
                while let Some(next) =
                    run.next.map(|next| &self.extents[next]).filter(|e| is_free(e))
                {
                    (run.end, run.next) = (next.end, next.next);
                }
                idle += run.whole_pages().end - run.whole_pages().start;
            }
        }
        idle
    }

    /// Host memory that grows with the number of blocks and streams. Each page costs more on top.
    pub fn bookkeeping_bytes(&self) -> usize {
        self.extents.table_bytes() + self.blocks.table_bytes()
    }

    /// The allocated block that starts at `address`.
    pub fn lookup(&self, address: u64) -> Result<Block, UnknownAddress> {
        self.find(address).map(|id| self.block(id))
    }

    /// The pages under a block, in order. They stay there for as long as it is allocated.
    pub fn pages_of(&self, address: u64) -> Result<Vec<Handle>, UnknownAddress> {
        let extent = self.extents[self.find(address)?];
        let offsets = (extent.start / PAGE * PAGE..extent.end).step_by(PAGE as usize);
        Ok(offsets.map(|offset| self.pages.at(offset).expect("a block is backed")).collect())
    }

    pub fn segments(&self) -> Vec<Segment> {
        let mut segments: Vec<Segment> = Vec::new();
        for class in Class::ALL {
            for id in self.extents.in_order(class).filter(|&id| !self.extents[id].is_hole()) {
                let extent = &self.extents[id];
                let (address, size) = (self.addresses.start + extent.start, extent.len());
                let block = if !extent.taken {
                    (Block { address, size, requested: 0, stream: 0 }, BlockState::Free)
                } else if self.blocks.find(&self.extents, extent.start).is_some() {
                    (self.block(id), BlockState::Allocated)
                } else {
                    (self.block(id), BlockState::Deferred)
                };
                match segments.last_mut() {
                    Some(last) if last.addresses.end == address && last.class == class => {
                        last.addresses.end += size;
                        last.blocks.push(block);
                    }
                    _ => segments.push(Segment {
                        addresses: address..address + size,
                        class,
                        blocks: vec![block],
                    }),
                }
            }
        }
        segments
    }

    /// Recounts everything from scratch.
    ///
    /// # Panics
    /// If any invariant is broken, or any counter differs from the recount.
    pub fn validate(&mut self) {
        self.extents.validate();
        let mut backed = Vec::new();
        let mut counts = [0; Measure::ALL.len()];
        let mut count = |measure: Measure, amount| counts[measure as usize] += amount;
        count(Measure::HeldBytes, self.pages.spare_count() as u64 * PAGE);
        let mut small_bytes = 0;
        for Segment { addresses, class, blocks } in self.segments() {
            let len = addresses.end - addresses.start;
            assert!(addresses.start.is_multiple_of(PAGE) && len.is_multiple_of(PAGE));
            backed.extend(addresses.step_by(PAGE as usize).map(|at| at - self.addresses.start));
            count(Measure::HeldBytes, len);
            small_bytes += if class == Class::Small { len } else { 0 };
            for (block, state) in blocks {
                if state == BlockState::Allocated {
                    count(Measure::AllocatedBlocks, 1);
                    count(Measure::AllocatedBytes, block.size);
                }
                if state != BlockState::Free {
                    assert_eq!(Class::of(block.size), class);
                    count(Measure::ActiveBlocks, 1);
                    count(Measure::ActiveBytes, block.size);
                    count(Measure::RequestedBytes, block.requested);
                }
            }
        }
        count(Measure::HeldPieces, (backed.len() + self.pages.spare_count()) as u64);
        self.pages.validate(&backed);
        assert_eq!(counts, Measure::ALL.map(|measure| self.stats.own(measure)));
        assert_eq!(self.blocks.iter().len() as u64, counts[Measure::AllocatedBlocks as usize]);
        assert_eq!(self.small_bytes, small_bytes);
    }
}
