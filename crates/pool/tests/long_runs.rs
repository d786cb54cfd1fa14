//! Programs that run for 100,000 steps and keep a little from many of them. Kept blocks must never
//! use up the addresses.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use vramp_pool::sim::SimDevice;
use vramp_pool::{AllocError, PAGE, Pool, Stream};

const STEPS: u64 = 100_000;
const CARD: u64 = 1024 * PAGE;
const MIB: u64 = 1 << 20;

struct Program {
    pool: Pool<SimDevice>,
    /// Oldest first, as (address, size).
    kept: VecDeque<(u64, u64)>,
    random: Rng,
}

impl Program {
    fn new(device: SimDevice) -> Self {
        Program {
            pool: Pool::new(device).unwrap(),
            kept: VecDeque::new(),
            random: Rng::with_seed(1),
        }
    }

    fn allocate(&mut self, bytes: u64) -> u64 {
        let block = self.pool.allocate(bytes, 0).unwrap();
        self.pool.device_mut().launch_unchecked(Stream { gpu: 0, id: 0 });
        block.address
    }

    fn free(&mut self, address: u64) {
        self.pool.free(address).unwrap();
    }

    /// Keeps a result, and at most `most` in all.
    fn keep(&mut self, bytes: u64, most: usize) {
        if self.kept.len() == most {
            let (oldest, _) = self.kept.pop_front().unwrap();
            self.free(oldest);
        }
        let address = self.allocate(bytes);
        self.kept.push_back((address, bytes));
    }

    /// All the pages that the kept blocks leave idle must serve one request.
    fn check(&mut self) {
        let pages =
            |&(address, bytes): &(u64, u64)| address / PAGE..(address + bytes).div_ceil(PAGE);
        let occupied = self.kept.iter().flat_map(pages).collect::<BTreeSet<_>>().len() as u64;
        let rest = self.allocate(CARD - occupied * PAGE);
        self.free(rest);
        self.pool.validate();
    }

    /// The GPU lags by up to `lag` steps.
    fn run(mut self, lag: u64, mut step: impl FnMut(&mut Program, u64)) {
        for number in 1..=STEPS {
            step(&mut self, number);
            self.pool.device_mut().advance(Duration::from_secs(1));
            if number % lag == 0 {
                self.pool.device_mut().finish_all();
            }
            if number % 5_003 == 0 {
                self.check();
            }
        }
        self.check();
    }
}

fn program() -> Program {
    Program::new(SimDevice::new(CARD))
}

/// Rises from 300 to 800 MiB, and starts again every 220 steps.
fn growing(step: u64) -> u64 {
    300 * MIB + step % 220 * (23 * MIB / 10)
}

#[test]
fn a_growing_temporary_with_kept_results() {
    program().run(1, |program, step| {
        let temporary = program.allocate(growing(step));
        program.keep(2 * MIB, 300);
        program.free(temporary);
    });
}

#[test]
fn results_kept_in_the_place_of_a_freed_temporary() {
    program().run(8, |program, step| {
        let [first, second] = [(); 2].map(|()| program.allocate(growing(step) / 2));
        program.free(second);
        program.keep(3 * MIB / 2, 250);
        program.free(first);
    });
}

/// A step's tensors are in proportion to its length, and what it keeps grows with that too.
fn by_length(lengths: &[u64]) {
    program().run(4, |program, step| {
        let length = lengths[step as usize % lengths.len()];
        let [hidden, logits] = [40_000, 400_000].map(|width| program.allocate(length * width));
        program.keep(MIB + length * 500, 220);
        program.free(hidden);
        program.free(logits);
    });
}

fn lengths() -> Vec<u64> {
    let mut random = Rng::with_seed(2);
    (0..300).map(|_| random.u64(100..2048)).collect()
}

#[test]
fn sorted_lengths() {
    let mut lengths = lengths();
    lengths.sort_unstable();
    by_length(&lengths);
}

#[test]
fn shuffled_lengths() {
    by_length(&lengths());
}

#[test]
fn a_slow_leak() {
    program().run(2, |program, step| {
        let bytes = 300 * MIB + step * 5_000;
        let temporary = program.allocate(bytes);
        if program.random.u32(..400) == 0 {
            let bytes = program.random.u64(1..3 * MIB);
            program.keep(bytes, usize::MAX);
        }
        program.free(temporary);
    });
}

/// Keeps ever larger blocks between ever larger temporaries, up to the first error.
fn spread_thinly(program: &mut Program) -> Result<(), AllocError> {
    for (kept, gap) in [(1, 60), (2, 130), (4, 260), (8, 400)] {
        for extra in 0..200 / (kept * kept) {
            let temporary = program.pool.allocate((gap + kept * extra) * PAGE, 0)?.address;
            let address = program.pool.allocate(kept * PAGE, 0)?.address;
            program.kept.push_back((address, kept * PAGE));
            program.free(temporary);
        }
    }
    Ok(())
}

#[test]
fn kept_blocks_of_several_sizes() {
    let mut program = program();
    assert_eq!(spread_thinly(&mut program), Ok(()));
    program.check();
}

#[test]
fn a_process_that_is_short_of_addresses_gets_fewer() {
    let mut program = Program::new(SimDevice::new(CARD).with_address_limit(8 * CARD));
    assert_eq!(spread_thinly(&mut program), Ok(()));
    assert!(Pool::new(SimDevice::new(CARD).with_address_limit(CARD)).is_err());
}
