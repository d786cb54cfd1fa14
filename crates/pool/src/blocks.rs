//! Blocks as callers see them, and finding an allocated one by its offset.
//!
//! Every free looks here, so the table is kept small enough to stay in cache. It holds ids alone,
//! and the keys are the extents' starts, which can't change while their blocks are allocated.

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use crate::extents::{Extents, Id};
use crate::units::{ALIGNMENT, Class};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub address: u64,
    /// `requested`, rounded up to [`ALIGNMENT`].
    pub size: u64,
    pub requested: u64,
    /// The id of the stream that allocated it.
    pub stream: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockState {
    Allocated,
    /// Freed, but another stream has not finished with it.
    Deferred,
    Free,
}

/// A run of backed addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub addresses: Range<u64>,
    pub class: Class,
    /// In order, and covering the segment. A free block has no request and no stream.
    pub blocks: Vec<(Block, BlockState)>,
}

#[derive(Default)]
pub(crate) struct Blocks(HashTable<Id>);

#[inline]
fn hash(offset: u64) -> u64 {
    FxBuildHasher.hash_one(offset / ALIGNMENT)
}

impl Blocks {
    #[inline]
    pub fn insert(&mut self, extents: &Extents, id: Id) {
        let hash_of = |&id: &Id| hash(extents[id].start);
        self.0.insert_unique(hash_of(&id), id, hash_of);
    }

    pub fn find(&self, extents: &Extents, offset: u64) -> Option<Id> {
        self.0.find(hash(offset), |&id| extents[id].start == offset).copied()
    }

    #[inline]
    pub fn remove(&mut self, extents: &Extents, offset: u64) -> Option<Id> {
        let entry = self.0.find_entry(hash(offset), |&id| extents[id].start == offset);
        Some(entry.ok()?.remove().0)
    }

    /// In no order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Id> {
        self.0.iter().copied()
    }

    pub fn table_bytes(&self) -> usize {
        self.0.allocation_size()
    }
}
