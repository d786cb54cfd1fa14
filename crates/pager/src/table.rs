//! Where each storage is.

use std::hash::Hash;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use vramp_pool::{ALIGNMENT, Gpu, Stream};

use crate::plan::{Id, State};
use crate::storages::Pointer;
use crate::transfers::Ticket;

/// Dropped storages point here and above, where no memory can be. Each GPU has a range, in which
/// each storage has a slot that is wider than any card.
const DROPPED: u64 = 1 << 62;
const GPU_SHIFT: u32 = 55;
const SLOT_SHIFT: u32 = 38;

/// Whether an address is that of a dropped storage of this GPU.
pub fn is_dropped_address(address: u64, gpu: Gpu) -> bool {
    address >> GPU_SHIFT == DROPPED >> GPU_SHIFT | u64::from(gpu)
}

/// The stream that the program allocated a block on, and those that it recorded.
pub type Users = (u64, Vec<Stream>);

pub struct Entry<H> {
    /// A ghost has none. See Note [Recomputation].
    pub storage: Option<H>,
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
    /// How many operators hold it, and how many of those are replays. A replay uses only its block,
    /// so it has its guard exactly when no other holds it.
    pub holders: u32,
    pub replays: u32,
    /// Whether the plan wants it off the card until its next use.
    pub is_leaving: bool,
    pub has_moved: bool,
    /// Whether it is to be recomputed as well at its next use, and the two compared.
    pub is_on_trial: bool,
    /// While it is dropped: where it points, and who uses it. If it was busy when it was restored,
    /// it still points there until it is next rebound.
    pub dropped: Option<(u64, Users)>,
    /// The call of the pager during which it was last found busy.
    pub busy_at: Option<u64>,
}

impl<H> Entry<H> {
    pub fn size(&self) -> u64 {
        self.bytes.next_multiple_of(ALIGNMENT)
    }

    /// How many of the program's own operators hold it.
    pub fn operators(&self) -> u32 {
        self.holders - self.replays
    }

    /// Where it still points, if that is at none of its blocks.
    pub fn dropped_address(&self) -> Option<u64> {
        self.dropped.as_ref().map(|&(address, _)| address)
    }

    pub fn card(&self) -> Option<u64> {
        self.card
    }

    pub fn is_dropped(&self) -> bool {
        self.state == State::Dropped
    }

    pub fn is_away(&self) -> bool {
        self.state == State::Away
    }

    pub fn pointer(&self) -> Pointer {
        let block = match self.state {
            State::Away => self.host,
            State::Dropped => self.dropped_address(),
            _ => self.card,
        };
        Pointer {
            address: block.expect("a storage has a block"),
            is_guarded: self.operators() == 0,
        }
    }
}

pub struct Table<H> {
    entries: FxHashMap<Id, Entry<H>>,
    by_storage: FxHashMap<H, Id>,
    /// By every block on the card, and by any other address that a storage points at.
    by_address: FxHashMap<u64, Id>,
    /// Of all storages but ghosts, and of all blocks on the card.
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
            storage: Some(storage),
            bytes,
            state: if is_away { State::Away } else { State::Dirty },
            card: (!is_away).then_some(address),
            host: is_away.then_some(address),
            ticket: None,
            holders: 1,
            replays: 0,
            is_leaving: false,
            has_moved: false,
            is_on_trial: false,
            dropped: None,
            busy_at: None,
        };
        self.bytes += entry.size();
        self.card_bytes += if is_away { 0 } else { entry.size() };
        self.by_storage.insert(storage, id);
        self.by_address.insert(address, id);
        self.entries.insert(id, entry);
    }

    /// Makes a ghost of it, and returns the storage that it had.
    pub fn disembody(&mut self, id: Id) -> Option<H> {
        let storage = self[id].storage.take()?;
        self.by_storage.remove(&storage);
        self.bytes -= self[id].size();
        self.set_rebound(id);
        Some(storage)
    }

    /// Requires a ghost.
    pub fn remove(&mut self, id: Id) -> Entry<H> {
        let entry = self.entries.remove(&id).expect("the storage is in the table");
        for address in [entry.card, entry.host, entry.dropped_address()].into_iter().flatten() {
            self.by_address.remove(&address);
        }
        self.card_bytes -= entry.card.map_or(0, |_| entry.size());
        entry
    }

    /// An address for a storage that is to be dropped, unless too many are.
    pub fn address_to_drop_to(&self, id: Id, gpu: Gpu) -> Option<u64> {
        let slots = (id.0..id.0 + 64).map(|slot| slot % (1 << (GPU_SHIFT - SLOT_SHIFT)));
        let mut addresses =
            slots.map(|slot| DROPPED | u64::from(gpu) << GPU_SHIFT | slot << SLOT_SHIFT);
        addresses.find(|address| !self.by_address.contains_key(address))
    }

    /// Call when a storage with no spare block has been pointed at such an address.
    pub fn set_dropped(&mut self, id: Id, address: u64, users: Users) {
        self.by_address.remove(&self[id].pointer().address);
        self.set_card(id, None);
        let entry = &mut self[id];
        (entry.state, entry.host, entry.dropped) = (State::Dropped, None, Some((address, users)));
        (entry.is_leaving, entry.is_on_trial) = (false, false);
        self.by_address.insert(address, id);
    }

    /// Call when a dropped storage has a new block. Returns its users.
    pub fn set_restored(&mut self, id: Id, block: u64, is_away: bool) -> Users {
        let (_, users) = self[id].dropped.clone().expect("it was dropped");
        self[id].state = State::Dirty;
        if is_away {
            self[id].host = Some(block);
            self.set_away(id, true);
        } else {
            self.set_card(id, Some(block));
        }
        users
    }

    /// Call when a storage points where [`Entry::pointer`] says.
    pub fn set_rebound(&mut self, id: Id) {
        if !self[id].is_dropped()
            && let Some((address, _)) = self[id].dropped.take()
        {
            self.by_address.remove(&address);
        }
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
