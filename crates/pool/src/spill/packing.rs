//! Placing a block on a full card, where the pages already are.
//!
//! Mapping a page takes longer than sending it over the link, and 30 times as long as copying it
//! within the card. So while saved tensors are being paged, they make way for a new block, and the
//! pages stay.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::clearing::{Backlog, Content, Stretch, cheapest};
use super::saved::Place;
use super::{Link, Spill, Storage, Storages};
use crate::blocks::Block;
use crate::device::{Device, DriverError};
use crate::pool::Pool;
use crate::pool::Use;
use crate::request::Effort;
use crate::stats::Measure;
use crate::{ALIGNMENT, Class, PAGE};

/// One part in this many of the card is kept free, since what is free is in pieces.
const GAPS: u64 = 200;

/// For a block below this size, the oldest tensors leave early in the hope that it fits there.
const SMALL_BLOCK: u64 = 64 << 20;

/// Surveying this many blocks takes about as long as mapping one page.
const BLOCKS_PER_PAGE: u64 = 2000;

/// A tensor is stubborn if the program still holds it this many saves later, as autocast does with
/// its copies of the weights.
const STUBBORN_AGE: u64 = 16;
const MOST_STUBBORN_SIZES: usize = 1024;

impl<H: Device, S: Storages> Spill<H, S> {
    /// Whether a block of this size should go through [`Spill::pack`].
    #[inline]
    pub(super) fn is_tight(&self, card: &Pool<impl Link>, bytes: u64) -> bool {
        self.totals.paged_tensors > 0
            && Class::of(bytes) == Class::Large
            && !self.saved.is_empty()
            && (!self.has_pages_for(card, bytes) || self.forecast.peak() > self.ceiling)
    }

    /// Allocates without moving a page or a tensor.
    pub(super) fn allocate_in_place(
        &self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        stream: u64,
    ) -> Result<Option<Block>, DriverError> {
        let effort = if self.has_pages_for(card, bytes) { Effort::Grow } else { Effort::Fit };
        card.try_allocate(bytes, stream, effort)
    }

    fn has_pages_for(&self, card: &Pool<impl Link>, bytes: u64) -> bool {
        card.stats().own(Measure::HeldBytes).saturating_add(bytes) <= self.ceiling
    }

    /// Returns the block if it found a place, and else `None` after clearing what it could.
    pub(super) fn pack(
        &mut self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        stream: u64,
    ) -> Result<Option<Block>, DriverError> {
        // Scattered among the others, stubborn tensors would leave no long run to clear.
        if self.forecast.is_forward()
            && self.stubborn_sizes.contains(&bytes)
            && let Some(block) = card.allocate_high(bytes, stream)?
        {
            return Ok(Some(block));
        }
        let gaps = self.ceiling / GAPS;
        loop {
            if let Some(block) = self.allocate_over_oldest(card, bytes, stream)? {
                return Ok(Some(block));
            }
            let has_room = bytes.saturating_add(gaps) <= self.unallocated(card);
            if has_room || !self.make_room(card, bytes, gaps, stream)? {
                break;
            }
        }
        let blocks = card.stats()[Measure::ActiveBlocks].by_class[Class::Large as usize].current;
        if bytes <= self.unallocated(card)
            && blocks <= bytes.div_ceil(PAGE) * BLOCKS_PER_PAGE
            && self.transfers.are_possible(card, stream)?
        {
            self.clear(card, bytes.next_multiple_of(ALIGNMENT), stream)?;
        }
        Ok(None)
    }

    /// Moves no page, and starts no copy.
    fn allocate_over_oldest(
        &mut self,
        card: &mut Pool<impl Link>,
        bytes: u64,
        stream: u64,
    ) -> Result<Option<Block>, DriverError> {
        let mut freed = 0;
        loop {
            if let Some(block) = self.allocate_in_place(card, bytes, stream)? {
                return Ok(Some(block));
            }
            let oldest = self.saved.oldest_first(Place::Both).next().filter(|saved| !saved.on_host);
            let Some((storage, size)) = oldest.map(|saved| (saved.storage, saved.block.size))
            else {
                return Ok(None);
            };
            if bytes >= SMALL_BLOCK
                || freed >= 2 * bytes
                || !self.transfers.are_possible(card, stream)?
            {
                return Ok(None);
            }
            self.forecast.note_shortage();
            self.vacate(card, storage, stream)?;
            freed += size;
        }
    }

    fn clear(
        &mut self,
        card: &mut Pool<impl Link>,
        len: u64,
        stream: u64,
    ) -> Result<(), DriverError> {
        let layout = self.survey(card, stream)?;
        let backlog =
            Backlog { bytes: self.transfers.backlog(), is_outward: self.forecast.is_forward() };
        let Some(window) = cheapest(&layout, len, backlog) else { return Ok(()) };
        let mut cold = Vec::new();
        for stretch in window {
            match stretch.content {
                Content::Doubled { storage, .. } => _ = self.vacate(card, storage, stream)?,
                Content::Cold(storage) => cold.push((Reverse(stretch.len), storage)),
                _ => {}
            }
        }
        if cold.is_empty() {
            return Ok(());
        }
        // The largest choose their new places first.
        cold.sort_by_key(|&(len, _)| len);
        let cold: Vec<Storage> = cold.into_iter().map(|(_, storage)| storage).collect();
        let closed = card.close(window[0].address, len);
        let doubled = self.double(card, &cold, |this, card, block| {
            match this.allocate_over_oldest(card, block.requested, stream)? {
                None => card.try_allocate(block.requested, stream, Effort::Move),
                place => Ok(place),
            }
        });
        card.reopen(closed);
        doubled?;
        // One wait, for the last copy, covers them all.
        cold.iter().rev().try_for_each(|&storage| self.vacate(card, storage, stream).map(drop))
    }

    /// What each stretch of large blocks' addresses holds. Learns the stubborn sizes on the way.
    fn survey(
        &mut self,
        card: &mut Pool<impl Link>,
        stream: u64,
    ) -> Result<Vec<Stretch>, DriverError> {
        for spare in self.saved.oldest_first(Place::Both).filter_map(|saved| saved.spare.as_ref()) {
            self.transfers.look_at(card, &spare.ticket)?;
        }
        let is_forward = self.forecast.is_forward();
        let mut due =
            self.forecast.peak().saturating_sub(self.ceiling + self.saved.bytes(Place::Host));
        let mut contents = FxHashMap::default();
        for saved in self.saved.oldest_first(Place::Both) {
            let Some(spare) = &saved.spare else { continue };
            let here = if saved.on_host { spare.block } else { saved.block };
            let (storage, behind) = (saved.storage, self.transfers.behind(&spare.ticket));
            let is_due = is_forward && due > 0;
            contents.insert(here.address, Content::Doubled { storage, behind, is_due });
            due = due.saturating_sub(here.size);
        }
        if self.stubborn_sizes.len() > MOST_STUBBORN_SIZES {
            self.stubborn_sizes.clear();
        }
        for saved in self.saved.oldest_first(Place::Card) {
            if self.is_held_by(card, saved, saved.holders) {
                contents.insert(saved.block.address, Content::Cold(saved.storage));
            } else if is_forward && self.saved.saves_since(saved.age) > STUBBORN_AGE {
                self.stubborn_sizes.insert(saved.block.requested);
            }
        }
        let stretch = |(address, len, used)| {
            let content = match used {
                Use::Free => Content::Free,
                Use::Hole => Content::Hole,
                Use::Taken => contents.remove(&address).unwrap_or(Content::Fixed),
                Use::OtherStream => Content::Fixed,
            };
            Stretch { address, len, content }
        };
        Ok(card.large_layout(stream).map(stretch).collect())
    }
}
