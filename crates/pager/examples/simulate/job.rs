//! Running a recorded step through the pager, again and again.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::BuildHasher;
use std::rc::Rc;

use vramp_pager::{
    Access, Call, Conduct, Pager, Pointer, Rebound, Recorded, Replayer, Storages, is_replayable,
};
use vramp_pool::{DriverError, Pool};

use crate::gpu::{LINK, Machine, Memory};

/// Storages from this id on were made during the step.
const MADE: i64 = 1_000_000;
/// The host's own time for an operator, in microseconds.
const HOST_TIME: f64 = 8.0;

/// Its name, GPU microseconds, peak allocated bytes, what it reads, writes and makes, and what was
/// freed just before it.
type Op = (String, f64, u64, Vec<i64>, Vec<i64>, Vec<i64>, Vec<i64>);

/// One step, as `bench/operators/README.md` describes it.
#[derive(serde::Deserialize)]
pub struct Recording {
    bytes: HashMap<i64, u64>,
    alive: Vec<i64>,
    ops: Vec<Op>,
}

/// Each storage's address, by a number that is never used again.
#[derive(Default)]
pub struct Program(HashMap<u64, u64>);

impl Storages for Program {
    type Handle = u64;
    /// Its microseconds.
    type Replay = f64;

    fn block_of(&self, storage: u64) -> Option<u64> {
        self.0.get(&storage).copied()
    }

    fn watch(&mut self, _: u64) {}

    fn unwatch(&mut self, _: u64) {}

    fn rebind(&mut self, storage: u64, _: Pointer, to: Pointer) -> Rebound {
        self.0.insert(storage, to.address);
        Rebound::Done
    }

    fn is_in_foreign_code(&mut self) -> bool {
        false
    }

    fn has_foreign_code(&mut self) -> bool {
        false
    }
}

impl Replayer<Memory, Memory, Program> for Job<'_> {
    type Error = DriverError;

    fn with_pager<T>(
        &mut self,
        body: impl FnOnce(&mut Pager<Memory, Memory, Program>) -> T,
    ) -> Result<T, DriverError> {
        Ok(body(&mut self.pager))
    }

    fn replay(
        &mut self,
        micros: &f64,
        inputs: &[(u16, u64)],
        (output, bytes): (u16, u64),
    ) -> Result<u64, DriverError> {
        self.machine.borrow_mut().now += 2.0 * HOST_TIME;
        let in_place =
            inputs.iter().find(|&&(position, address)| position == output && address != 0);
        let block = in_place.map_or_else(|| self.allocate(bytes), |&(_, address)| address);
        self.machine.borrow_mut().launch(0, *micros);
        Ok(block)
    }

    fn are_equal(&mut self, _: [u64; 2], _: u64) -> Result<bool, DriverError> {
        self.machine.borrow_mut().finish_stream();
        Ok(true)
    }

    fn cannot_restore(&mut self) -> DriverError {
        unreachable!("every access is seen")
    }
}

pub struct Job<'a> {
    recording: &'a Recording,
    pub machine: Rc<RefCell<Machine>>,
    pub pager: Pager<Memory, Memory, Program>,
    /// The storage that stands for each of the recording's.
    live: BTreeMap<i64, u64>,
    storages: u64,
    /// The sizes of weights, and so of their gradients and casts, which don't follow the input's.
    fixed_sizes: HashSet<u64>,
    /// Each operator's workspace, in bytes.
    scratch: Vec<u64>,
}

impl<'a> Job<'a> {
    pub fn new(recording: &'a Recording, card: u64) -> Self {
        let machine = Rc::new(RefCell::new(Machine::default()));
        let pool = |capacity, is_host| {
            Pool::new(Memory { machine: machine.clone(), capacity, held: 0, is_host })
                .expect("it has addresses")
        };
        let pager = Pager::new(pool(card, false), pool(96 << 30, true), Program::default());
        let mut lasting: Vec<i64> =
            recording.alive.iter().copied().filter(|id| (0..MADE).contains(id)).collect();
        lasting.sort_unstable();
        let size = |id: &i64| recording.bytes[id];
        let mut live: u64 = lasting.iter().map(size).sum();
        let beyond_storages = recording.ops.iter().map(|(_, _, peak, _, _, makes, freed)| {
            live += makes.iter().map(size).sum::<u64>();
            live -= freed.iter().filter(|&&id| id >= MADE).map(size).sum::<u64>();
            peak.saturating_sub(live)
        });
        let beyond_storages: Vec<u64> = beyond_storages.collect();
        let mut sorted = beyond_storages.clone();
        sorted.sort_unstable();
        let small = sorted[sorted.len() / 2];
        let mut job = Job {
            recording,
            machine,
            pager,
            live: BTreeMap::new(),
            storages: 0,
            fixed_sizes: lasting.iter().flat_map(|id| [size(id), size(id) / 2]).collect(),
            scratch: beyond_storages.iter().map(|bytes| bytes.saturating_sub(small)).collect(),
        };
        (0..small >> 20).for_each(|_| _ = job.allocate(1 << 20));
        for id in lasting {
            job.make(id, 1.0);
            job.run(&("load".into(), 10.0, 0, vec![], vec![id], vec![], vec![]), 0, 1.0);
        }
        job
    }

    /// Returns its microseconds. `scale` is the input's size, relative to the recorded one.
    pub fn step(&mut self, scale: f64) -> f64 {
        let (began, recording) = (self.machine.borrow().now, self.recording);
        for (index, op) in recording.ops.iter().enumerate() {
            op.6.iter().filter(|&&id| id >= MADE).for_each(|&id| self.free(id));
            self.run(op, (self.scratch[index] as f64 * scale) as u64, scale);
        }
        let made: Vec<i64> = self.live.range(MADE..).map(|(&id, _)| id).collect();
        made.into_iter().for_each(|id| self.free(id));
        self.machine.borrow_mut().finish_stream();
        self.machine.borrow().now - began
    }

    fn run(&mut self, (name, micros, _, reads, writes, makes, _): &Op, scratch: u64, scale: f64) {
        // Such an operator was the first to see what a factory had made.
        let (before, after) = makes.split_at(if name.ends_with('!') { makes.len() } else { 0 });
        before.iter().for_each(|&id| self.make(id, scale));
        let ids = reads.iter().chain(writes).chain(before);
        let arguments = self.accesses(ids, 0, reads.len());
        let key = rustc_hash::FxBuildHasher.hash_one(name);
        // Today's hook sees the `copy_` inside a cast.
        let is_replayable = is_replayable(name) || name == "aten::_to_copy";
        let call =
            Call { key, stream: 0, conduct: Conduct::Launches, is_captured: false, is_replayable };
        vramp_pager::restore(self, call, &arguments).expect("this GPU never fails");
        let lease = self.pager.begin(call, &arguments).expect("this GPU never fails");
        after.iter().for_each(|&id| self.make(id, scale));
        let workspace = (scratch > 1 << 20).then(|| self.allocate(scratch));
        let results = self.accesses(after.iter(), arguments.len(), 0);
        let blocks = arguments
            .iter()
            .chain(&results)
            .map(|access| self.pager.storages_mut().0[&access.storage]);
        let blocks: Vec<u64> = blocks.chain(workspace).collect();
        let on_host = blocks.iter().filter(|&&address| self.pager.is_on_host(address));
        let slow: u64 =
            on_host.map(|&at| self.pager.lookup(at).expect("it is allocated").size).sum();
        let mut ids = reads.iter().chain(writes).chain(makes);
        let varies = ids.any(|id| {
            self.recording.bytes.get(id).is_some_and(|bytes| !self.fixed_sizes.contains(bytes))
        });
        self.machine.borrow_mut().now += HOST_TIME;
        let micros = micros * if varies { scale } else { 1.0 };
        self.machine.borrow_mut().launch(0, micros + slow as f64 / LINK);
        workspace.into_iter().for_each(|address| _ = self.pager.free(address));
        let recorded = lease.wants_recording().then_some(Recorded {
            call: micros,
            signature: key,
            overwrites: true,
        });
        self.pager.end(lease, call, &results, recorded, None).expect("this GPU never fails");
    }

    /// The first `reads` are only read.
    fn accesses<'i>(
        &self,
        ids: impl Iterator<Item = &'i i64>,
        first: usize,
        reads: usize,
    ) -> Vec<Access<u64>> {
        let access = |(at, id)| {
            Some(Access {
                storage: *self.live.get(id)?,
                writes: at >= reads,
                position: (first + at) as u16,
            })
        };
        ids.enumerate().filter_map(access).collect()
    }

    fn allocate(&mut self, bytes: u64) -> u64 {
        let block =
            self.pager.allocate(bytes, 0).or_else(|_| self.pager.allocate_on_host(bytes, 0));
        block.expect("the host has room").address
    }

    fn make(&mut self, id: i64, scale: f64) {
        let bytes = self.recording.bytes[&id];
        let address = self.allocate(if self.fixed_sizes.contains(&bytes) {
            bytes
        } else {
            (bytes as f64 * scale) as u64
        });
        self.storages += 1;
        self.pager.storages_mut().0.insert(self.storages, address);
        self.live.insert(id, self.storages);
    }

    fn free(&mut self, id: i64) {
        if let Some(address) =
            self.live.remove(&id).and_then(|at| self.pager.storages_mut().0.remove(&at))
        {
            self.pager.free(address).expect("it is allocated");
        }
    }
}
