//! Spilling, under a model of autograd. The simulated device checks the order of all work, and the
//! model checks that every tensor reads back what was last written to it.

mod mirror;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use mirror::Mirror;
use rustc_hash::FxHashSet;
use vramp_pool::sim::{Call, Tier};
use vramp_pool::spill::{Spill, Storage, Storages};
use vramp_pool::{AllocError, DriverError, Measure, PAGE, Pool, Stream};

const MIB: u64 = 1 << 20;
const MAIN: Stream = Stream { gpu: 0, id: 0 };
const SIDE: Stream = Stream { gpu: 0, id: 1 };

struct Tensor {
    address: u64,
    bytes: u64,
    /// References held by the program, and by autograd.
    users: u32,
    savers: u32,
    value: u64,
    is_pinned: bool,
    /// `record_stream` was called for the side stream.
    is_lent: bool,
}

#[derive(Default)]
struct Tensors(BTreeMap<u64, Tensor>);

impl Storages for Tensors {
    fn block_if_held_by(&self, storage: Storage, holders: u32) -> Option<u64> {
        let tensor = &self.0[&storage.0];
        (tensor.users + tensor.savers == holders).then_some(tensor.address)
    }

    fn repoint(&mut self, storage: Storage, from: u64, to: u64) {
        let tensor = self.0.get_mut(&storage.0).unwrap();
        assert!(!tensor.is_pinned && tensor.users <= 1 && tensor.address == from);
        tensor.address = to;
    }
}

struct Job {
    card: Pool<Tier>,
    spill: Spill<Tier, Tensors>,
    /// What was last written or copied to each address.
    memory: HashMap<u64, u64>,
    last_id: u64,
    /// Bytes that were copied within the card, and from the host to it.
    moved: u64,
    fetched: u64,
}

impl Job {
    fn new(card: u64, host: u64) -> Self {
        let (card, host) = Tier::pair(card, host);
        let (card, spill) =
            (Pool::new(card).unwrap(), Spill::new(host, Tensors::default()).unwrap());
        Job { card, spill, memory: HashMap::new(), last_id: 0, moved: 0, fetched: 0 }
    }

    fn tensor(&mut self, id: u64) -> &mut Tensor {
        self.spill.storages_mut().0.get_mut(&id).unwrap()
    }

    fn carry_out_copies(&mut self) {
        for (to, from, bytes) in std::mem::take(&mut self.card.device_mut().copies) {
            match [to, from].map(|address| self.spill.is_on_host(address)) {
                [false, false] => self.moved += bytes,
                [false, true] => self.fetched += bytes,
                _ => {}
            }
            self.memory.insert(to, self.memory.get(&from).copied().unwrap_or(0));
        }
    }

    fn create(&mut self, bytes: u64) -> Result<u64, AllocError> {
        let block = match self.spill.allocate(&mut self.card, bytes, MAIN.id) {
            Err(AllocError::OutOfMemory) => self.spill.allocate_on_host(&mut self.card, bytes, 0),
            block => block,
        };
        self.carry_out_copies();
        let address = block?.address;
        self.last_id += 1;
        let (value, is_pinned, is_lent) = (self.last_id << 20, false, false);
        let tensor = Tensor { address, bytes, users: 1, savers: 0, value, is_pinned, is_lent };
        self.spill.storages_mut().0.insert(self.last_id, tensor);
        self.memory.insert(address, value);
        self.update(self.last_id, MAIN);
        Ok(self.last_id)
    }

    /// A kernel that checks the tensor, and writes a new value.
    fn update(&mut self, id: u64, stream: Stream) {
        self.carry_out_copies();
        let tensor = self.tensor(id);
        tensor.value += 1;
        let (address, bytes, value) = (tensor.address, tensor.bytes, tensor.value);
        assert_eq!(self.memory.insert(address, value), Some(value - 1), "tensor {id} is wrong");
        self.card.device().sim().launch(stream, address..address + bytes);
    }

    /// Only `record_stream`, called the first time, keeps the block from being reused too soon.
    fn update_on_side_stream(&mut self, id: u64) {
        self.card.device().sim().wait_stream(SIDE, MAIN);
        self.update(id, SIDE);
        if !std::mem::replace(&mut self.tensor(id).is_lent, true) {
            let address = self.tensor(id).address;
            self.spill.record_stream(&mut self.card, address, SIDE).unwrap();
        }
    }

    fn save(&mut self, id: u64) -> bool {
        let address = self.tensor(id).address;
        self.tensor(id).savers += 1;
        let is_tracked = self.spill.save(&mut self.card, Storage(id), address);
        _ = self.spill.prepare(&mut self.card, MAIN.id);
        is_tracked
    }

    fn unpack(&mut self, id: u64) {
        self.tensor(id).users += 1;
        _ = self.spill.unpack(&mut self.card, Storage(id), MAIN.id);
    }

    fn unsave(&mut self, id: u64) {
        self.spill.forget(&mut self.card, Storage(id));
        self.tensor(id).savers -= 1;
        self.collect(id);
    }

    fn let_go(&mut self, id: u64) {
        self.tensor(id).users -= 1;
        self.collect(id);
    }

    fn collect(&mut self, id: u64) {
        self.carry_out_copies();
        if let &mut Tensor { users: 0, savers: 0, address, .. } = self.tensor(id) {
            self.spill.storages_mut().0.remove(&id);
            self.spill.free(&mut self.card, address).unwrap();
        }
    }

    fn forward(&mut self, layers: usize, bytes: u64) -> Vec<u64> {
        let layer = |_| {
            let id = self.create(bytes).unwrap();
            self.save(id);
            self.let_go(id);
            id
        };
        (0..layers).map(layer).collect()
    }

    /// Returns how many tensors were used from the host.
    fn backward(&mut self, saved: &[u64]) -> usize {
        let mut on_host = 0;
        for &id in saved.iter().rev() {
            self.unpack(id);
            self.update(id, MAIN);
            let address = self.tensor(id).address;
            on_host += usize::from(self.spill.is_on_host(address));
            self.let_go(id);
            self.unsave(id);
        }
        self.spill.end_pass(&mut self.card).unwrap();
        on_host
    }

    fn rescue(&mut self, hot: &[u64]) {
        let hot: FxHashSet<u64> = hot.iter().map(|&id| self.tensor(id).address).collect();
        self.spill.rescue(&mut self.card, &hot, &[], MAIN.id).unwrap();
        // Those copies are of whole pages, which keep their addresses.
        self.card.device_mut().copies.clear();
    }

    fn host_held(&self) -> u64 {
        self.spill.host().device().held_bytes()
    }

    fn copies(&self) -> u64 {
        self.card.device().sim().calls(Call::Copy)
    }

    /// With every tensor gone, nothing may be left behind.
    fn wind_up(mut self) {
        self.card.device().sim().stop_failing();
        self.spill.empty_cache(&mut self.card).unwrap();
        self.card.empty_cache().unwrap();
        self.card.validate();
        self.spill.host_mut().validate();
        assert_eq!(self.card.device().sim().held_bytes(), 0);
        assert_eq!(self.card.device().sim().mapping_count(), 0);
    }
}

#[test]
fn with_room_to_spare_nothing_is_copied() {
    let mut job = Job::new(400 * MIB, 400 * MIB);
    for _ in 0..3 {
        let saved = job.forward(39, 10 * MIB);
        job.backward(&saved);
    }
    assert_eq!((job.copies(), job.host_held()), (0, 0));
}

#[test]
fn the_oldest_are_paged_out_and_are_back_before_their_use() {
    let mut job = Job::new(300 * MIB, 400 * MIB);
    let saved = job.forward(50, 10 * MIB);
    let addresses: Vec<u64> = saved.iter().map(|&id| job.tensor(id).address).collect();
    let on_host: Vec<bool> = addresses.iter().map(|&at| job.spill.is_on_host(at)).collect();
    assert_eq!(on_host, (0..50).map(|layer| layer < 20).collect::<Vec<_>>());
    assert_eq!(job.backward(&saved), 0);
    assert_eq!(job.spill.totals(&job.card).host_blocks, 0);
    job.wind_up();
}

#[test]
fn later_passes_start_their_copies_before_memory_runs_out() {
    let mut job = Job::new(300 * MIB, 600 * MIB);
    for (bytes, copies_ahead) in [(10, 0), (10, 19), (12, 19), (4, 0)] {
        let before = job.copies();
        let mut saved = job.forward(20, bytes * MIB);
        assert_eq!(job.copies() - before, copies_ahead, "with layers of {bytes} MiB");
        saved.extend(job.forward(30, bytes * MIB));
        job.backward(&saved);
    }
}

#[test]
fn steady_paging_maps_no_pages() {
    let mut job = Job::new(400 * MIB, 600 * MIB);
    let mut maps = Vec::new();
    for _ in 0..6 {
        let sizes = [7, 23, 12].into_iter().cycle().take(42);
        let saved: Vec<u64> = sizes.flat_map(|mib| job.forward(1, mib * MIB)).collect();
        job.backward(&saved);
        maps.push(job.card.device().sim().calls(Call::Map));
    }
    assert!(job.spill.totals(&job.card).paged_bytes > 6 * 180 * MIB);
    assert_eq!(maps[3], maps[5]);
}

/// Like a language model's: each layer has a cast weight, and the loss needs much the largest blocks.
/// Returns the pages that it mapped.
fn language_model_step(job: &mut Job, tokens: u64) -> u64 {
    let before = job.card.device().sim().calls(Call::Map);
    let (mut saved, mut casts) = (Vec::new(), Vec::new());
    for _ in 0..20 {
        casts.push(job.create(5 * MIB).unwrap());
        job.save(casts[casts.len() - 1]);
        saved.push(casts[casts.len() - 1]);
        saved.extend(job.forward(3, tokens << 14));
    }
    let logits = job.create(tokens << 18).unwrap();
    let loss = job.forward(1, tokens << 18)[0];
    casts.into_iter().chain([logits]).for_each(|id| job.let_go(id));
    job.unpack(loss);
    let gradients = [(); 2].map(|()| job.create(tokens << 18).unwrap());
    gradients.into_iter().chain([loss]).for_each(|id| job.let_go(id));
    job.unsave(loss);
    assert_eq!(job.backward(&saved), 0);
    job.card.device().sim().finish_all();
    job.card.device().sim().calls(Call::Map) - before
}

#[test]
fn saved_tensors_make_way_for_a_large_block_and_the_pages_stay() {
    let mut job = Job::new(1000 * MIB, 2000 * MIB);
    job.spill.set_alone(true);
    let mut random = fastrand::Rng::with_seed(1);
    let sizes = [800].into_iter().chain(std::iter::repeat_with(|| random.u64(600..800)));
    let maps: Vec<u64> = sizes.take(30).map(|n| language_model_step(&mut job, n)).collect();
    assert!(job.moved > 0 && job.spill.totals(&job.card).host_blocks == 0);
    // Gathering pages for a single one of the largest blocks would map 75 or more.
    assert!(maps[10..].iter().sum::<u64>() < 75, "{maps:?}");
    job.wind_up();
}

#[test]
fn nothing_comes_back_early_only_to_leave_again() {
    let mut job = Job::new(1000 * MIB, 2000 * MIB);
    job.spill.set_alone(true);
    language_model_step(&mut job, 800);
    let (paged, fetched) = (job.spill.totals(&job.card).paged_bytes, job.fetched);
    language_model_step(&mut job, 700);
    let paged = job.spill.totals(&job.card).paged_bytes - paged;
    assert!(paged > 200 * MIB);
    assert_eq!(job.fetched - fetched, paged);
}

#[test]
fn what_the_program_can_reach_stays_and_new_blocks_go_to_the_host() {
    let mut job = Job::new(100 * MIB, 40 * MIB);
    let held = job.create(40 * MIB).unwrap();
    job.save(held);
    let [pinned] = job.forward(1, 40 * MIB)[..] else { unreachable!() };
    let inside = job.tensor(pinned).address + 4096;
    job.spill.pin(&job.card, inside);
    let spilled = job.create(40 * MIB).unwrap();
    let address = job.tensor(spilled).address;
    assert!(job.spill.is_on_host(address) && job.copies() == 0);
    assert_eq!(job.create(40 * MIB), Err(AllocError::OutOfMemory));
}

#[test]
fn a_stuck_gpu_delays_paging_once_and_the_job_goes_on() {
    let mut job = Job::new(100 * MIB, 400 * MIB);
    job.card.device_mut().makes_progress = false;
    let saved = job.forward(30, 10 * MIB);
    job.backward(&saved);
    assert_eq!(job.spill.totals(&job.card).paged_tensors, 0);
    assert_eq!(job.card.device().sim().calls(Call::Synchronize), 0);
    assert!(vramp_pool::Device::now(job.card.device()) < Duration::from_secs(40));
    job.wind_up();
}

#[test]
fn a_job_with_no_peers_never_waits_for_a_copy() {
    let mut job = Job::new(100 * MIB, 400 * MIB);
    job.spill.set_alone(true);
    job.card.device_mut().makes_progress = false;
    let saved = job.forward(30, 10 * MIB);
    assert_eq!(job.backward(&saved), 0);
    assert!(vramp_pool::Device::now(job.card.device()) < Duration::from_secs(1));
    job.wind_up();
}

#[test]
fn host_pages_go_back_when_they_are_no_longer_needed() {
    let mut job = Job::new(100 * MIB, 400 * MIB);
    let spike = job.create(300 * MIB).unwrap();
    job.let_go(spike);
    for _ in 0..3 {
        assert_eq!(job.host_held(), 300 * MIB);
        job.card.device().sim().advance(Duration::from_secs(6));
        job.card.device().sim().finish_all();
        job.backward(&[]);
        if job.host_held() == 0 {
            return assert_eq!(job.card.device().sim().calls(Call::Synchronize), 0);
        }
    }
    panic!("the host's pages are still held");
}

#[test]
fn many_host_pages_are_kept_for_longer() {
    let mut job = Job::new(100 * MIB, 4096 * MIB);
    let spike = job.create(4096 * MIB).unwrap();
    job.let_go(spike);
    let mut held_after = |seconds| {
        for _ in 0..seconds {
            job.card.device().sim().advance(Duration::from_secs(1));
            job.card.device().sim().finish_all();
            job.backward(&[]);
        }
        job.host_held()
    };
    assert_eq!([held_after(40), held_after(90)], [4096 * MIB, 0]);
}

#[test]
fn stranded_blocks_get_the_cards_pages_and_keep_their_addresses() {
    let mut job = Job::new(1000 * MIB, 1000 * MIB);
    let old = job.create(900 * MIB).unwrap();
    let [state, other] = [300 * MIB + 512, 200 * MIB].map(|bytes| job.create(bytes).unwrap());
    job.let_go(old);
    job.rescue(&[state]);
    assert_eq!(job.host_held(), 200 * MIB);
    assert!(job.spill.has_stranded());
    job.rescue(&[state]);
    assert!(job.host_held() == 0 && !job.spill.has_stranded());
    assert!(job.card.stats().own(Measure::AllocatedBytes) < 515 * MIB);
    for id in [state, other] {
        job.update(id, MAIN);
        job.let_go(id);
    }
    // The card gets its pages back as soon as it needs them.
    let whole = job.create(990 * MIB).unwrap();
    let address = job.tensor(whole).address;
    assert!(!job.spill.is_on_host(address));
    job.let_go(whole);
    job.wind_up();
}

#[test]
fn a_block_that_another_process_maps_is_never_rescued() {
    let mut job = Job::new(100 * MIB, 100 * MIB);
    let old = job.create(100 * MIB).unwrap();
    let shared = job.create(20 * MIB).unwrap();
    job.let_go(old);
    let address = job.tensor(shared).address;
    job.spill.rescue(&mut job.card, &[address].into_iter().collect(), &[address], 0).unwrap();
    assert_eq!(job.spill.totals(&job.card).rescued_bytes, 0);
}

/// Returns the bytes that were paged, moved within the card, and rescued.
fn random_program(seed: u64) -> [u64; 3] {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut job = Job::new(60 * PAGE, 120 * PAGE);
    job.spill.set_alone(random.bool());
    let (mut used, mut saved, mut capturing) = (Vec::<u64>::new(), Vec::<u64>::new(), false);
    let mut mirrors = [Mirror::default(), Mirror::default()];
    job.card.set_journal(true);
    job.spill.host_mut().set_journal(true);
    for _ in 0..400 {
        for (mirror, pool) in mirrors.iter_mut().zip([&mut job.card, job.spill.host_mut()]) {
            assert!(mirror.catch_up(pool) <= pool.stats()[Measure::HeldBytes].all.peak);
        }
        let pick = random.choice(used.iter().copied());
        match (random.u8(..100), pick) {
            (0..30, _) => {
                let bytes = if random.bool() { random.u64(1..12 * PAGE) } else { 2 * PAGE };
                let Ok(id) = job.create(bytes) else { continue };
                used.push(id);
                if random.u8(..4) > 0 {
                    job.save(id);
                    saved.push(id);
                }
            }
            (30..64, Some(_)) => job.let_go(used.swap_remove(random.usize(..used.len()))),
            (64..67, Some(id)) => {
                job.save(id);
                saved.push(id);
            }
            (67..80, _) if !saved.is_empty() => {
                let at = if random.bool() { saved.len() - 1 } else { random.usize(..saved.len()) };
                let id = saved[at];
                job.unpack(id);
                job.update_on_side_stream(id);
                used.push(id);
                if random.u8(..4) > 0 {
                    job.unsave(saved.remove(at));
                }
            }
            (80..86, _) if !saved.is_empty() => {
                job.unsave(saved.remove(random.usize(..saved.len())))
            }
            (86..89, Some(id)) => job.update_on_side_stream(id),
            (89, Some(id)) => {
                job.tensor(id).is_pinned = true;
                let address = job.tensor(id).address;
                job.spill.pin(&job.card, address);
            }
            (90..92, _) => _ = job.spill.end_pass(&mut job.card),
            (92, _) => job.card.device_mut().makes_progress = random.u8(..4) > 0,
            (93, _) if capturing || random.u8(..4) == 0 => {
                capturing = !capturing;
                job.card.set_capturing(capturing);
                job.spill.set_capturing(&mut job.card, capturing);
                job.card.device().sim().set_capturing(capturing.then_some(SIDE));
            }
            (94..96, _) => {
                let error = DriverError::Failed { call: "test", message: String::new() };
                job.card.device().sim().fail(random.u64(..60), 1, error);
            }
            (96..98, _) => {
                job.carry_out_copies();
                let hot = used.iter().map(|&id| job.tensor(id).address).collect();
                _ = job.spill.rescue(&mut job.card, &hot, &[], MAIN.id);
                job.card.device_mut().copies.clear();
            }
            _ => job.card.device().sim().advance(Duration::from_secs(3)),
        }
    }
    job.card.device().sim().set_capturing(None);
    job.card.set_capturing(false);
    job.spill.set_capturing(&mut job.card, false);
    used.into_iter().for_each(|id| job.let_go(id));
    for id in saved {
        job.unpack(id);
        job.update_on_side_stream(id);
        job.let_go(id);
        job.unsave(id);
    }
    let (totals, moved) = (job.spill.totals(&job.card), job.moved);
    job.wind_up();
    [totals.paged_bytes, moved, totals.rescued_bytes]
}

#[test]
fn random_programs_with_a_failing_driver_read_what_they_wrote() {
    let programs: Vec<_> = (0..1000).map(random_program).collect();
    let counts = [0, 1, 2].map(|kind| programs.iter().filter(|bytes| bytes[kind] > 0).count());
    assert!(counts[0] > 500 && counts[1] > 100 && counts[2] > 50, "{counts:?}");
}
