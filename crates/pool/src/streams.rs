//! Which free list each stream's freed memory goes to.
//!
//! A program may use any number of streams, and the pool never learns when one is destroyed. So
//! there is a fixed number of lists, and a stream keeps one only while it has free memory there.

use crate::extents::{Extents, FreeList};

/// PyTorch hands out 32 streams of each priority in turn. A list takes 10 KiB.
const MOST_LISTS: usize = 64;

pub(crate) struct Streams {
    /// The id of each list's stream, from [`FreeList::FIRST_STREAM`] on.
    owners: Vec<u64>,
    /// The index of the list that was last taken from a stream that still had memory in it.
    evicted: usize,
}

impl Streams {
    /// Returns the default stream's list too.
    pub fn new(extents: &mut Extents) -> (Self, FreeList) {
        (Streams { owners: vec![0], evicted: 0 }, extents.add_list())
    }

    pub fn find(&self, stream: u64) -> Option<FreeList> {
        self.owners.iter().position(|&owner| owner == stream).map(list_at)
    }

    /// Gives a list other than `kept` to a stream that has none.
    #[cold]
    pub fn assign(&mut self, extents: &mut Extents, stream: u64, kept: FreeList) -> FreeList {
        let is_unused =
            |&index: &usize| list_at(index) != kept && !extents.has_free(list_at(index));
        let index = match (0..self.owners.len()).find(is_unused) {
            Some(index) => index,
            None if self.owners.len() < MOST_LISTS => {
                self.owners.push(stream);
                return extents.add_list();
            }
            None => {
                let step = if list_at((self.evicted + 1) % MOST_LISTS) == kept { 2 } else { 1 };
                self.evicted = (self.evicted + step) % MOST_LISTS;
                extents.transfer(list_at(self.evicted), FreeList::UNOWNED, u64::MAX);
                self.evicted
            }
        };
        self.owners[index] = stream;
        list_at(index)
    }
}

fn list_at(index: usize) -> FreeList {
    FreeList(FreeList::FIRST_STREAM.0 + index as u32)
}
