//! Large blocks' addresses, for a caller that can move blocks and so arranges the layout itself.

use super::Pool;
use crate::blocks::Block;
use crate::device::{Device, Stream};
use crate::extents::FreeList;
use crate::request::UnknownAddress;
use crate::units::{ALIGNMENT, Class};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Free,
    /// By a block, whose free may have been deferred.
    Taken,
    /// Unbacked, or freed by a stream that may not have finished with it.
    Unusable,
}

impl<D: Device> Pool<D> {
    /// The first address, length and use of each stretch, in order, as one stream sees them.
    pub fn large_layout(&self, stream: u64) -> impl Iterator<Item = (u64, u64, Use)> {
        let list = self.streams.find(stream).unwrap_or(FreeList::SETTLED);
        self.extents.in_order(Class::Large).map(move |id| {
            let extent = &self.extents[id];
            let used = match extent {
                _ if extent.taken => Use::Taken,
                _ if extent.is_open_to(list) && !extent.is_hole() => Use::Free,
                _ => Use::Unusable,
            };
            (self.addresses.start + extent.start, extent.len(), used)
        })
    }

    /// Allocates a large block at addresses that the layout shows as free, with no driver call.
    pub fn allocate_at(&mut self, address: u64, bytes: u64, stream: u64) -> Option<Block> {
        let (start, list) = (self.offset(address)?, self.list_of(stream));
        let span = start..start + bytes.next_multiple_of(ALIGNMENT);
        let near = self.extents.containing(Class::Large, start);
        let anywhere =
            || self.extents.in_order(Class::Large).find(|&id| start < self.extents[id].end);
        let first = near.or_else(anywhere)?;
        let extents = std::iter::successors(Some(first), |&id| self.extents[id].next);
        let mut inside =
            extents.map(|id| &self.extents[id]).take_while(|extent| extent.start < span.end);
        if !inside.all(|extent| extent.is_open_to(list) && !extent.is_hole()) {
            return None;
        }
        let id = self.take_span(first, &span);
        Some(self.admit(id, bytes, stream))
    }

    /// Replaces the stream that a block was allocated on, and those that were recorded on it, and
    /// returns the old ones. Their work on the block must be ordered before that of the new.
    pub fn replace_streams(
        &mut self,
        address: u64,
        (own, recorded): (u64, Vec<Stream>),
    ) -> Result<(u64, Vec<Stream>), UnknownAddress> {
        let id = self.find(address)?;
        let (old, padding) = (self.extents[id].stream(), self.extents[id].padding);
        self.extents[id].set_owner(own, padding);
        let old_recorded = self.deferred.take_streams(id);
        recorded.into_iter().for_each(|stream| self.deferred.record_stream(id, stream));
        Ok((old, old_recorded))
    }
}
