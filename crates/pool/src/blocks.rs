//! Finding an allocated block by its offset.
//!
//! Every free looks here, so the table is kept small enough to stay in cache. It holds ids alone,
//! and the keys are the extents' starts, which can't change while their blocks are allocated.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use crate::ALIGNMENT;
use crate::extents::{Extents, Id};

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
