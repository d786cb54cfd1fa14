//! Large blocks' addresses, for a caller that can move blocks and so arranges the layout itself.

use super::Pool;
use crate::blocks::Block;
use crate::device::{Device, DriverError};
use crate::extents::{Extent, FreeList, Id};
use crate::units::{ALIGNMENT, Class};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Free,
    Hole,
    /// By a block of this stream, which may have been freed with its free deferred.
    Taken,
    OtherStream,
}

/// Free addresses that no block may take, until [`Pool::reopen`].
#[must_use]
pub(crate) struct Closed(Vec<Id>);

impl<D: Device> Pool<D> {
    /// The first address, length and use of each stretch, in order.
    pub(crate) fn large_layout(&self, stream: u64) -> impl Iterator<Item = (u64, u64, Use)> {
        let list = self.streams.find(stream).unwrap_or(FreeList::SETTLED);
        self.extents.in_order(Class::Large).map(move |id| {
            let extent = &self.extents[id];
            let used = match extent {
                _ if extent.is_hole() => Use::Hole,
                _ if extent.is_open_to(list) => Use::Free,
                Extent { taken: true, .. } if extent.stream() == stream => Use::Taken,
                _ => Use::OtherStream,
            };
            (self.addresses.start + extent.start, extent.len(), used)
        })
    }

    /// Closes the free part of the `bytes` addresses from `first`.
    pub(crate) fn close(&mut self, first: u64, bytes: u64) -> Closed {
        let (start, end) = (first - self.addresses.start, first - self.addresses.start + bytes);
        let is_inside = |extent: &Extent| start < extent.end && extent.start < end;
        let free: Vec<Id> = (self.extents.in_order(Class::Large))
            .filter(|&id| is_inside(&self.extents[id]))
            .filter(|&id| !self.extents[id].taken && !self.extents[id].is_hole())
            .collect();
        let take = |id: Id| {
            let extent = self.extents[id];
            self.extents.take(id, start.max(extent.start)..end.min(extent.end))
        };
        Closed(free.into_iter().map(take).collect())
    }

    pub(crate) fn reopen(&mut self, closed: Closed) {
        for id in closed.0 {
            let (list, freed) = (self.extents[id].list, self.extents[id].freed());
            self.extents.put(id, list, freed);
        }
        self.swept = None;
    }

    /// Allocates at the highest backed addresses that are free.
    pub(crate) fn allocate_high(
        &mut self,
        bytes: u64,
        stream: u64,
    ) -> Result<Option<Block>, DriverError> {
        let len = bytes.next_multiple_of(ALIGNMENT);
        self.catch_up(stream)?;
        let lists = [self.current.1, FreeList::SETTLED].into_iter();
        let free = lists.flat_map(|list| self.extents.ascending(list, Class::Large, len));
        let fits = free.filter(|&id| self.extents[id].len() >= len);
        let Some(id) = fits.max_by_key(|&id| self.extents[id].end) else { return Ok(None) };
        let end = self.extents[id].end;
        let id = self.extents.take(id, end - len..end);
        Ok(Some(self.admit(id, bytes, stream)))
    }
}
