//! The storages that autograd has saved, by where their data is and by age.

use std::collections::BTreeMap;
use std::ops::RangeTo;

use rustc_hash::FxHashMap;

use super::Storage;
use super::transfer::Ticket;
use crate::blocks::Block;

/// Counts saves. The backward pass wants the youngest first.
pub(super) type Age = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Card,
    Host,
    /// It has a spare. That is on the other side, except while it moves within the card.
    Both,
}

/// A second copy of a storage's data, whole once its copy is done.
pub(super) struct Spare {
    pub block: Block,
    pub ticket: Ticket,
}

pub(super) struct Saved {
    pub storage: Storage,
    pub age: Age,
    /// How many of autograd's tensors refer to it.
    pub holders: u32,
    /// The block that it was last seen to own. The program may have resized it since.
    pub block: Block,
    pub on_host: bool,
    pub spare: Option<Spare>,
}

impl Saved {
    fn place(&self) -> Place {
        match (&self.spare, self.on_host) {
            (Some(_), _) => Place::Both,
            (None, true) => Place::Host,
            (None, false) => Place::Card,
        }
    }
}

/// An entry changes only between `remove` and `insert`, so that the totals can't drift.
#[derive(Default)]
pub(super) struct SavedTensors {
    by_place: [BTreeMap<Age, Saved>; 3],
    bytes: [u64; 3],
    index: FxHashMap<Storage, (Place, Age)>,
    saves: Age,
}

impl SavedTensors {
    pub fn next_age(&mut self) -> Age {
        self.saves += 1;
        self.saves
    }

    pub fn saves_since(&self, age: Age) -> u64 {
        self.saves - age
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    pub fn insert(&mut self, saved: Saved) {
        let place = saved.place();
        self.bytes[place as usize] += saved.block.size;
        self.index.insert(saved.storage, (place, saved.age));
        self.by_place[place as usize].insert(saved.age, saved);
    }

    pub fn remove(&mut self, storage: Storage) -> Option<Saved> {
        let (place, age) = self.index.remove(&storage)?;
        let saved = self.by_place[place as usize].remove(&age)?;
        self.bytes[place as usize] -= saved.block.size;
        Some(saved)
    }

    pub fn get(&self, storage: Storage) -> Option<&Saved> {
        let (place, age) = self.index.get(&storage)?;
        self.by_place[*place as usize].get(age)
    }

    pub fn oldest(&self, place: Place) -> Option<Storage> {
        self.oldest_first(place).next().map(|saved| saved.storage)
    }

    pub fn oldest_first(&self, place: Place) -> impl Iterator<Item = &Saved> {
        self.by_place[place as usize].values()
    }

    pub fn youngest_first(&self, place: Place, ages: RangeTo<Age>) -> impl Iterator<Item = &Saved> {
        self.by_place[place as usize].range(ages).rev().map(|(_, saved)| saved)
    }

    pub fn bytes(&self, place: Place) -> u64 {
        self.bytes[place as usize]
    }

    pub fn spare_bytes(&self) -> u64 {
        self.bytes(Place::Both)
    }
}
