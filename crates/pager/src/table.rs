//! Where each storage is.

use std::hash::Hash;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use vramp_pool::ALIGNMENT;

use crate::plan::{Id, State};
use crate::storages::Pointer;
use crate::transfers::Ticket;

pub struct Entry<H> {
    pub storage: H,
    /// As the program asked for them.
    pub bytes: u64,
    /// It points at its block on the host if it is away, and else at its block on the card.
    pub state: State,
    /// While it is away, this is the block that a fetch is filling.
    card: Option<u64>,
    /// While it is dirty, this is a block that was kept for the next write-back.
    pub host: Option<u64>,
    /// The last copy to its other block, unless the program's stream has waited for that.
    pub ticket: Option<Ticket>,
    /// How many operators hold it. It has its guard exactly when none does.
    pub holders: u32,
    /// Whether the plan wants it off the card until its next use.
    pub is_leaving: bool,
    pub has_moved: bool,
    /// The call of the pager during which it was last found busy.
    pub busy_at: Option<u64>,
}

impl<H> Entry<H> {
    pub fn size(&self) -> u64 {
        self.bytes.next_multiple_of(ALIGNMENT)
    }

    pub fn card(&self) -> Option<u64> {
        self.card
    }

    pub fn is_away(&self) -> bool {
        self.state == State::Away
    }

    pub fn pointer(&self) -> Pointer {
        let block = if self.is_away() { self.host } else { self.card };
        Pointer { address: block.expect("a storage has a block"), is_guarded: self.holders == 0 }
    }
}

pub struct Table<H> {
    entries: FxHashMap<Id, Entry<H>>,
    by_storage: FxHashMap<H, Id>,
    /// By every block on the card, and by the blocks on the host that storages point at.
    by_address: FxHashMap<u64, Id>,
    /// Of all storages, and of their blocks on the card.
    bytes: u64,
    card_bytes: u64,
    /// The size of each pinned block, by its address.
    pinned: FxHashMap<u64, u64>,
    pinned_bytes: u64,
}

impl<H> Default for Table<H> {
    fn default() -> Self {
        let (entries, by_storage, by_address, pinned) = Default::default();
        Table { entries, by_storage, by_address, bytes: 0, card_bytes: 0, pinned, pinned_bytes: 0 }
    }
}

impl<H> Index<Id> for Table<H> {
    type Output = Entry<H>;

    fn index(&self, id: Id) -> &Entry<H> {
        &self.entries[&id]
    }
}

impl<H> IndexMut<Id> for Table<H> {
    fn index_mut(&mut self, id: Id) -> &mut Entry<H> {
        self.entries.get_mut(&id).expect("the storage is in the table")
    }
}

impl<H: Copy + Eq + Hash> Table<H> {
    pub fn get(&self, id: Id) -> Option<&Entry<H>> {
        self.entries.get(&id)
    }

    pub fn find(&self, storage: H) -> Option<Id> {
        self.by_storage.get(&storage).copied()
    }

    pub fn at(&self, address: u64) -> Option<Id> {
        self.by_address.get(&address).copied()
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &Entry<H>)> {
        self.entries.iter().map(|(&id, entry)| (id, entry))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn card_bytes(&self) -> u64 {
        self.card_bytes
    }

    /// Adds a storage that one operator holds.
    pub fn insert(&mut self, id: Id, storage: H, (address, bytes): (u64, u64), is_away: bool) {
        let entry = Entry {
            storage,
            bytes,
            state: if is_away { State::Away } else { State::Dirty },
            card: (!is_away).then_some(address),
            host: is_away.then_some(address),
            ticket: None,
            holders: 1,
            is_leaving: false,
            has_moved: false,
            busy_at: None,
        };
        self.bytes += entry.size();
        self.card_bytes += if is_away { 0 } else { entry.size() };
        self.by_storage.insert(storage, id);
        self.by_address.insert(address, id);
        self.entries.insert(id, entry);
    }

    pub fn remove(&mut self, id: Id) -> Entry<H> {
        let entry = self.entries.remove(&id).expect("the storage is in the table");
        self.by_storage.remove(&entry.storage);
        for address in [entry.card, entry.host].into_iter().flatten() {
            self.by_address.remove(&address);
        }
        self.bytes -= entry.size();
        self.card_bytes -= entry.card.map_or(0, |_| entry.size());
        entry
    }

    /// Returns the block that it had.
    pub fn set_card(&mut self, id: Id, card: Option<u64>) -> Option<u64> {
        let (old, size) = (std::mem::replace(&mut self[id].card, card), self[id].size());
        if let Some(old) = old {
            self.by_address.remove(&old);
            self.card_bytes -= size;
        }
        if let Some(card) = card {
            self.by_address.insert(card, id);
            self.card_bytes += size;
        }
        old
    }

    /// Call when the storage has been pointed at the host, or back at the card.
    pub fn set_away(&mut self, id: Id, is_away: bool) {
        let host = self[id].host.expect("it has a copy on the host");
        self[id].state = if is_away { State::Away } else { State::Clean };
        if is_away {
            self.by_address.insert(host, id);
        } else {
            self.by_address.remove(&host);
        }
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        self.pinned.contains_key(&address)
    }

    pub fn pin(&mut self, address: u64, size: u64) {
        self.pinned_bytes += size - self.pinned.insert(address, size).unwrap_or(0);
    }

    pub fn unpin(&mut self, address: u64) {
        self.pinned_bytes -= self.pinned.remove(&address).unwrap_or(0);
    }
}
