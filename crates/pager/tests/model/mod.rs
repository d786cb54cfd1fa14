//! A program on the simulated GPU, which knows what each of its storages should contain.
//!
//! The device panics on any race. So it is enough to carry out copies and kernels in the order in
//! which they were queued, and to compare what a storage then points at.
#![allow(dead_code, reason = "each test file uses a part")]

mod replays;

use std::cell::RefMut;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

pub use replays::Kernel;
use rustc_hash::FxHashMap;
use vramp_pager::{Access, Call, Conduct, Lease, Pager, Pointer, Rebound, Recorded, Storages};
use vramp_pool::sim::{Mark, SimDevice, Tier};
use vramp_pool::{AllocError, LARGEST_SMALL, Measure, Pool, Stream};

pub const MIB: u64 = 1 << 20;
/// Sizes are multiples of this, and contents are followed in pieces of it.
pub const GRAIN: u64 = MIB / 4;

pub type Handle = u64;

pub fn stream(id: u64) -> Stream {
    Stream { gpu: 0, id }
}

pub fn call(key: u64, stream: u64, conduct: Conduct, is_captured: bool) -> Call {
    Call { key, stream, conduct, is_captured, is_replayable: false }
}

pub struct Storage {
    pub pointer: Pointer,
    pub bytes: u64,
    /// Names the last write. None before the first.
    version: Option<u64>,
    /// The last kernel that used it, which is all that the program makes the next one wait for.
    last_use: Option<Mark>,
    /// The one that it was allocated on, and those that were recorded. A program says each once.
    streams: BTreeSet<u64>,
    /// Whether the program may have its address.
    pub is_kept: bool,
    /// Whether it can't be rebound, as when another thread is destroying it.
    pub is_dying: bool,
    holders: u32,
}

#[derive(Default)]
pub struct Heap {
    pub storages: BTreeMap<Handle, Storage>,
    watched: BTreeSet<Handle>,
    pub is_foreign: bool,
}

impl Storages for Heap {
    type Handle = Handle;
    type Replay = Rc<Kernel>;

    fn block_of(&self, storage: Handle) -> Option<u64> {
        let pointer = self.storages[&storage].pointer;
        (!pointer.is_guarded).then_some(pointer.address)
    }

    fn watch(&mut self, storage: Handle) {
        assert!(self.watched.insert(storage));
    }

    fn unwatch(&mut self, storage: Handle) {
        assert!(self.watched.remove(&storage));
    }

    fn rebind(&mut self, handle: Handle, from: Pointer, to: Pointer) -> Rebound {
        assert!(self.watched.contains(&handle));
        let storage = self.storages.get_mut(&handle).expect("it was freed");
        if storage.is_dying {
            return Rebound::Busy;
        } else if storage.pointer != from {
            return Rebound::Escaped;
        }
        let must_stay = storage.is_kept || storage.holders > 0 || self.is_foreign;
        assert!(from.address == to.address || !must_stay, "moved while its address was in use");
        storage.pointer = to;
        Rebound::Done
    }

    fn is_in_foreign_code(&mut self) -> bool {
        self.is_foreign
    }

    fn has_foreign_code(&mut self) -> bool {
        self.is_foreign
    }
}

/// An operator that has begun.
pub struct Running {
    call: Call,
    lease: Lease,
    accesses: Vec<Access<Handle>>,
    arguments: usize,
    /// Its own, and those of the operators that it called.
    held: Vec<Handle>,
    /// Without one, what it writes has nothing to do with what it reads.
    pub kernel: Option<Rc<Kernel>>,
}

pub struct Model {
    pub pager: Pager<Tier, Tier, Heap>,
    /// For the grain at each address: the write that it has, and its offset in its storage.
    memory: FxHashMap<u64, (u64, u64)>,
    serial: u64,
    /// Whether driver calls are being made to fail.
    pub may_fail: bool,
    /// The bytes whose fetch was started only by the operator that needed them.
    pub fetched_late: u64,
    /// The stream of the restoration in hand.
    restoring_on: u64,
    /// Counts down the replays until one fails.
    pub replays_until_failure: Option<u32>,
    /// Another thread frees this storage when a restoration has let go of the lock this often, or
    /// once a replay has read it.
    pub freed_meanwhile: Option<(Handle, u32)>,
    /// Another thread then uses a block of its own each time, on this stream.
    pub busy_meanwhile: Option<u64>,
}

impl Model {
    pub fn new(card: u64, host: u64) -> Self {
        let (card, host) = Tier::pair(card, host);
        let [card, host] = [card, host].map(|tier| Pool::new(tier).expect("it has addresses"));
        let pager = Pager::new(card, host, Heap::default());
        Model {
            pager,
            memory: FxHashMap::default(),
            serial: 0,
            may_fail: false,
            fetched_late: 0,
            restoring_on: 0,
            replays_until_failure: None,
            freed_meanwhile: None,
            busy_meanwhile: None,
        }
    }

    pub fn sim(&self) -> RefMut<'_, SimDevice> {
        self.pager.card().device().sim()
    }

    pub fn heap(&mut self) -> &mut Heap {
        self.pager.storages_mut()
    }

    pub fn storage(&mut self, handle: Handle) -> &mut Storage {
        self.heap().storages.get_mut(&handle).expect("it is alive")
    }

    /// While it is stuck, no work finishes that was queued after this call.
    pub fn set_stuck(&mut self, is_stuck: bool) {
        self.sim().finish_all();
        self.pager.card_mut().device_mut().makes_progress = !is_stuck;
        self.pager.host_mut().device_mut().makes_progress = !is_stuck;
    }

    /// Carries out the copies that a call of the pager has queued.
    pub fn after<T, E: std::fmt::Debug>(&mut self, result: Result<T, E>) -> Option<T> {
        for (to, from, bytes) in std::mem::take(&mut self.pager.host_mut().device_mut().copies) {
            assert!(bytes.is_multiple_of(GRAIN));
            for offset in (0..bytes).step_by(GRAIN as usize) {
                let grain = self.memory.get(&(from + offset)).copied();
                self.memory.insert(to + offset, grain.unwrap_or_default());
            }
        }
        result.inspect_err(|error| assert!(self.may_fail, "{error:?}")).ok()
    }

    /// `None` if the card and the host are both full, or the driver failed.
    pub fn allocate(&mut self, bytes: u64, stream: u64) -> Option<Handle> {
        let address = self.allocate_block(bytes, stream)?;
        self.serial += 1;
        // A new block is ready only for the stream that it was allocated on.
        let last_use = Some(self.sim().mark(self::stream(stream)));
        let storage = Storage {
            pointer: Pointer { address, is_guarded: false },
            bytes,
            version: None,
            last_use,
            streams: [stream].into(),
            is_kept: false,
            is_dying: false,
            holders: 0,
        };
        let handle = self.serial;
        self.heap().storages.insert(handle, storage);
        Some(handle)
    }

    fn allocate_block(&mut self, bytes: u64, stream: u64) -> Option<u64> {
        let block = match self.pager.allocate(bytes, stream) {
            Err(AllocError::OutOfMemory) => self.pager.allocate_on_host(bytes, stream),
            result => result,
        };
        let block =
            if let Err(AllocError::OutOfMemory) = block { Ok(None) } else { block.map(Some) };
        Some(self.after(block)??.address)
    }

    pub fn free(&mut self, handle: Handle) {
        let storage = self.heap().storages.remove(&handle).expect("it is alive");
        self.pager.free(storage.pointer.address).expect("it points at a block");
        assert!(!self.heap().watched.contains(&handle));
    }

    /// Each argument comes with whether it is written.
    pub fn begin(&mut self, call: Call, arguments: &[(Handle, bool)]) -> Option<Running> {
        let mut accesses = Vec::new();
        arguments.iter().for_each(|&(handle, writes)| add(&mut accesses, handle, writes));
        let pageable = self.pageable(&accesses);
        self.restore(call, &pageable)?;
        let addresses: Vec<_> =
            arguments.iter().map(|&(handle, _)| self.storage(handle).pointer.address).collect();
        let lease = self.pager.begin(call, &pageable);
        let copies = self.pager.host().device().copies.iter();
        let late = copies
            .filter(|&&(_, from, _)| addresses.contains(&from) && self.pager.is_on_host(from));
        self.fetched_late += late.map(|&(.., bytes)| bytes).sum::<u64>();
        let lease = self.after(lease)?;
        let held: Vec<_> = arguments.iter().map(|&(handle, _)| handle).collect();
        held.iter().for_each(|&handle| self.storage(handle).holders += 1);
        Some(Running { call, lease, accesses, arguments: arguments.len(), held, kernel: None })
    }

    /// Allocates one of an operator's results.
    pub fn make(&mut self, running: &mut Running, bytes: u64) -> Option<Handle> {
        let handle = self.allocate(bytes, running.call.stream)?;
        add(&mut running.accesses, handle, true);
        running.held.push(handle);
        self.storage(handle).holders += 1;
        Some(handle)
    }

    /// Queues its kernel, and ends it.
    pub fn end(&mut self, running: Running, outer: Option<&mut Running>) {
        let Running { call, lease, accesses, arguments, mut held, kernel } = running;
        let version = kernel.as_ref().map(|kernel| {
            let read = accesses[..arguments].iter().skip(kernel.overwrites.into());
            kernel.result(read.map(|access| self.storage(access.storage).version).collect())
        });
        for access in &accesses {
            if !call.is_captured {
                self.launch(access.storage, call.stream, access.writes);
            }
            if let (Some(version), true) = (version, access.writes) {
                self.write(access.storage, version + u64::from(access.position));
            }
            let is_kept = call.conduct != Conduct::Launches || call.is_captured;
            self.storage(access.storage).is_kept |= is_kept;
        }
        let outer = outer.map(|outer| {
            outer.held.append(&mut held);
            &mut outer.lease
        });
        held.into_iter().for_each(|handle| self.storage(handle).holders -= 1);
        let results = self.pageable(&accesses[arguments..]);
        let recorded = kernel.filter(|_| lease.wants_recording()).map(|call| Recorded {
            signature: call.signature,
            overwrites: call.overwrites,
            call,
        });
        let ended = self.pager.end(lease, call, &results, recorded, outer);
        self.after(ended);
    }

    /// A whole operator on the default stream. Returns its result, if it has a size.
    pub fn run(&mut self, key: u64, arguments: &[(Handle, bool)], result: u64) -> Option<Handle> {
        let mut running = self.begin(call(key, 0, Conduct::Launches, false), arguments)?;
        let result = (result > 0).then(|| self.make(&mut running, result).expect("it has room"));
        self.end(running, None);
        result
    }

    /// A kernel that uses a storage where it is now.
    pub fn launch(&mut self, handle: Handle, on: u64, writes: bool) {
        self.check(handle);
        let Storage { pointer: Pointer { address, .. }, bytes, .. } = *self.storage(handle);
        if let Some(last_use) = self.storage(handle).last_use.take() {
            self.sim().wait_for(stream(on), &last_use);
        }
        if self.storage(handle).streams.insert(on) {
            self.pager.record_stream(address, stream(on)).expect("it points at a block");
        }
        self.sim().launch(stream(on), address..address + bytes);
        let last_use = self.sim().mark(stream(on));
        self.storage(handle).last_use = Some(last_use);
        if writes {
            self.serial += 1;
            self.write(handle, self.serial);
        }
    }

    fn write(&mut self, handle: Handle, version: u64) {
        self.storage(handle).version = Some(version);
        let Storage { pointer, bytes, .. } = *self.storage(handle);
        self.fill(pointer.address, bytes, version);
    }

    fn fill(&mut self, address: u64, bytes: u64, version: u64) {
        for offset in (0..bytes).step_by(GRAIN as usize) {
            self.memory.insert(address + offset, (version, offset));
        }
    }

    pub fn validate(&mut self) {
        self.pager.validate();
        let handles: Vec<_> = self.heap().storages.keys().copied().collect();
        for handle in handles {
            if !vramp_pager::is_dropped_address(self.storage(handle).pointer.address, 0) {
                self.check(handle);
            }
        }
        let live: u64 = self.heap().storages.values().map(|storage| storage.bytes).sum();
        assert_eq!(self.pager.demand(), live, "a block has leaked");
    }

    /// Frees everything, and checks that nothing is left.
    pub fn finish(mut self) {
        self.sim().stop_failing();
        self.set_stuck(false);
        self.validate();
        while let Some((&handle, _)) = self.heap().storages.first_key_value() {
            self.free(handle);
        }
        assert!(self.heap().watched.is_empty());
        self.pager.card_mut().empty_cache().unwrap();
        self.pager.host_mut().empty_cache().unwrap();
        // These take in the last measurements, and the last fence and handover.
        self.pager.allocate(u64::MAX, 0).unwrap_err();
        self.pager.totals();
        self.pager.set_capturing(true).unwrap();
        self.validate();
        for pool in [self.pager.card(), self.pager.host()] {
            assert_eq!(pool.stats().own(Measure::ActiveBytes), 0);
        }
        let sim = self.sim();
        assert_eq!((sim.held_bytes(), sim.mapping_count(), sim.event_count()), (0, 0, 0));
    }

    fn check(&mut self, handle: Handle) {
        let Storage { pointer, bytes, version, .. } = *self.storage(handle);
        let Some(version) = version else { return };
        for offset in (0..bytes).step_by(GRAIN as usize) {
            let found = self.memory.get(&(pointer.address + offset));
            assert_eq!(found, Some(&(version, offset)), "storage {handle} has the wrong contents");
        }
    }

    fn pageable(&mut self, accesses: &[Access<Handle>]) -> Vec<Access<Handle>> {
        let mut large = accesses.to_vec();
        large.retain(|access| self.storage(access.storage).bytes > LARGEST_SMALL);
        large
    }
}

fn add(accesses: &mut Vec<Access<Handle>>, storage: Handle, writes: bool) {
    accesses.push(Access { storage, writes, position: accesses.len() as u16 });
}
