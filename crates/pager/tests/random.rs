//! Seeded programs that repeat a random step, with small changes. `PROPTEST_CASES` lengthens them.

mod model;

use std::panic::catch_unwind;
use std::time::Duration;

use fastrand::Rng;
use model::{GRAIN, Handle, MIB, Model, Running, call, stream};
use vramp_pager::{Conduct, Totals};
use vramp_pool::DriverError;

const SLOTS: usize = 24;

#[derive(Clone, Copy)]
enum Act {
    Operate,
    Free,
    Finish,
    SwitchStream,
    Nest,
    /// Two threads' operators overlap, on two streams.
    Interleave,
    Keep,
    Communicate,
    LoseGuard,
    Send,
    Die,
    Foreign,
    Capture,
    GetStuck,
    Vacate,
    Idle,
}
use Act::*;

const ONE_STREAM: &[Act] = &[Free, Finish, Nest, Keep, LoseGuard, Send, Die, Foreign, Vacate, Idle];
const STREAMS: &[Act] = &[Free, Finish, SwitchStream, Nest, Interleave, Keep, Communicate, Send];

#[derive(Clone, Copy)]
struct Shape {
    card: u64,
    host: u64,
    acts: &'static [Act],
    steps: usize,
    length: usize,
}

/// The slots average 100 MiB in all.
const USUAL: Shape = Shape { card: 48 * MIB, host: 400 * MIB, acts: &[], steps: 8, length: 40 };

struct Program {
    model: Model,
    slots: [Option<Handle>; SLOTS],
    stream: u64,
    /// Added to each size, in grains.
    growth: u64,
}

impl Program {
    fn arguments(&self, rng: &mut Rng) -> Vec<(Handle, bool)> {
        let choices = (0..rng.usize(1..4)).map(|_| (rng.usize(..SLOTS), rng.u8(..4) == 0));
        choices.filter_map(|(slot, writes)| Some((self.slots[slot]?, writes))).collect()
    }

    /// One of a few slots, so that most storages can still be paged if this one is pinned.
    fn scapegoat(&self, rng: &mut Rng) -> Option<Handle> {
        self.slots[rng.usize(..4)]
    }

    fn begin(&mut self, rng: &mut Rng) -> Option<Running> {
        let call = call(rng.u64(..6), self.stream, Conduct::Launches, false);
        let arguments = self.arguments(rng);
        self.model.begin(call, &arguments)
    }

    fn replace(&mut self, slot: usize, new: Option<Handle>) {
        std::mem::replace(&mut self.slots[slot], new).into_iter().for_each(|h| self.model.free(h));
    }

    fn operate(&mut self, rng: &mut Rng) {
        let (slot, bytes, makes) = (rng.usize(..SLOTS), rng.u64(2..32) + self.growth, rng.bool());
        let Some(mut running) = self.begin(rng) else { return };
        let result = makes.then(|| self.model.make(&mut running, bytes * GRAIN));
        self.model.end(running, None);
        result.into_iter().for_each(|result| self.replace(slot, result));
    }

    /// Returns `None` if it had nothing to act on, or the driver failed.
    fn act(&mut self, act: Act, rng: &mut Rng) -> Option<()> {
        match act {
            Operate => self.operate(rng),
            Free => self.replace(rng.usize(..SLOTS), None),
            Finish => self.model.sim().finish(stream(self.stream)),
            SwitchStream => self.stream = rng.u64(..3),
            Nest => {
                let mut outer = self.begin(rng)?;
                for _ in 0..2 {
                    self.begin(rng).into_iter().for_each(|it| self.model.end(it, Some(&mut outer)));
                }
                self.model.end(outer, None);
            }
            Interleave => {
                let (first, own) = (self.begin(rng)?, self.stream);
                self.stream = rng.u64(..3);
                let second = self.begin(rng);
                self.model.end(first, None);
                self.begin(rng).into_iter().for_each(|third| self.model.end(third, None));
                second.into_iter().for_each(|second| self.model.end(second, None));
                self.stream = own;
            }
            Keep | Communicate => {
                let conduct = if let Keep = act { Conduct::Keeps } else { Conduct::Communicates };
                let handle = self.scapegoat(rng)?;
                let call = call(7, self.stream, conduct, false);
                let running = self.model.begin(call, &[(handle, false)])?;
                // The address may go to any stream, which waits only for the program's own work.
                self.model.launch(handle, 9, true);
                self.model.end(running, None);
            }
            LoseGuard => {
                let handle = self.scapegoat(rng)?;
                let storage = self.model.storage(handle);
                storage.is_kept |= std::mem::take(&mut storage.pointer.is_guarded);
                self.model.launch(handle, self.stream, true);
            }
            Send => {
                let handle = self.scapegoat(rng)?;
                let address = self.model.storage(handle).pointer.address;
                let pinned = self.model.pager.pin_block(address);
                self.model.after(pinned)?;
                self.model.storage(handle).is_kept = true;
                self.model.launch(handle, 9, true);
            }
            Die => {
                let handle = self.slots[rng.usize(..SLOTS)].take()?;
                self.model.storage(handle).is_dying = true;
                (0..3).for_each(|_| self.operate(rng));
                self.model.free(handle);
            }
            Foreign => {
                self.model.heap().is_foreign = true;
                self.operate(rng);
                self.model.heap().is_foreign = false;
            }
            Capture => {
                let arguments = [(self.scapegoat(rng)?, true)];
                let begun = self.model.pager.set_capturing(true);
                self.model.after(begun)?;
                self.model.sim().set_capturing(Some(stream(5)));
                let running = self.model.begin(call(8, 5, Conduct::Launches, true), &arguments);
                running.into_iter().for_each(|running| self.model.end(running, None));
                // Another thread goes on meanwhile.
                (0..2).for_each(|_| self.operate(rng));
                self.model.sim().set_capturing(None);
                self.model.pager.set_capturing(false).unwrap();
            }
            GetStuck => {
                let call = call(9, self.stream, Conduct::Communicates, false);
                let collective = self.model.begin(call, &[])?;
                self.model.set_stuck(true);
                self.model.sim().launch_unchecked(stream(9));
                self.model.sim().wait_stream(stream(self.stream), stream(9));
                self.model.end(collective, None);
                let began = self.now();
                (0..12).for_each(|_| self.operate(rng));
                assert!(self.now() < began + Duration::from_secs(12));
                self.model.set_stuck(false);
            }
            Vacate => {
                let vacated = self.model.pager.vacate(rng.u64(1..20) * MIB, self.stream);
                self.model.after(vacated)?;
            }
            Idle => self.model.sim().advance(Duration::from_secs(6)),
        }
        Some(())
    }

    fn now(&self) -> Duration {
        vramp_pool::Device::now(&*self.model.sim())
    }
}

/// `failure` says which driver call fails, and how. Returns how many calls there were, too.
fn run(shape: Shape, seed: u64, failure: Option<(u64, DriverError)>) -> (Totals, u64) {
    let rng = &mut Rng::with_seed(seed);
    let mut model = Model::new(shape.card, shape.host);
    let before = model.sim().call_count();
    if let Some((after, error)) = failure {
        model.sim().fail(after, 1, error);
        model.may_fail = true;
    }
    // No operator has seen these yet.
    let slots = [(); SLOTS].map(|()| model.allocate(rng.u64(2..32) * GRAIN, 0));
    let mut program = Program { model, slots, stream: 0, growth: 0 };
    let (rarity, surprise) = (rng.usize(2..12), rng.choice([0.0, 0.02, 0.1]).unwrap());
    let choose = |rng: &mut Rng| {
        let act = rng.choice(shape.acts).filter(|_| rng.usize(..rarity) == 0);
        (act.copied().unwrap_or(Operate), rng.u64(..))
    };
    let step: Vec<_> = (0..shape.length).map(|_| choose(rng)).collect();
    for _ in 0..shape.steps {
        for &usual in &step {
            let (act, choices) = if rng.f32() < surprise { choose(rng) } else { usual };
            program.act(act, &mut Rng::with_seed(choices));
            program.model.validate();
        }
        program.growth = rng.u64(..=(surprise * 50.0) as u64);
    }
    let calls = program.model.sim().call_count() - before;
    let totals = program.model.pager.totals();
    program.model.finish();
    (totals, calls)
}

fn check(shape: Shape) {
    let cases = std::env::var("PROPTEST_CASES").map_or(24, |cases| cases.parse().unwrap());
    let (mut fetched, mut compacted) = (0, 0);
    for seed in 0..cases {
        let (totals, _) =
            catch_unwind(|| run(shape, seed, None)).unwrap_or_else(|_| panic!("seed {seed}"));
        (fetched, compacted) = (fetched + totals.to_card, compacted + totals.compacted);
    }
    assert!(fetched > cases * shape.card && compacted > 0, "{fetched} and {compacted} bytes moved");
}

#[test]
fn plain_programs_keep_their_contents() {
    check(Shape { acts: &[Free, Finish], ..USUAL });
}

#[test]
fn so_do_programs_that_take_addresses() {
    check(Shape { acts: ONE_STREAM, ..USUAL });
}

#[test]
fn so_do_programs_with_several_streams() {
    check(Shape { acts: STREAMS, ..USUAL });
}

#[test]
fn so_do_programs_that_capture_graphs() {
    check(Shape { acts: &[Free, Capture, SwitchStream, Idle], ..USUAL });
}

#[test]
fn so_do_programs_that_fill_the_host() {
    check(Shape { host: 64 * MIB, acts: ONE_STREAM, ..USUAL });
    check(Shape { host: 64 * MIB, acts: STREAMS, ..USUAL });
}

#[test]
fn a_stuck_gpu_is_given_up_on() {
    check(Shape { acts: &[Free, Free, Idle, SwitchStream, GetStuck], ..USUAL });
    check(Shape { host: 64 * MIB, acts: &[Free, Free, SwitchStream, GetStuck], ..USUAL });
}

#[test]
fn any_one_driver_call_may_fail() {
    let failed = DriverError::Failed { call: "the test", message: "it failed".into() };
    for (seed, acts) in [(1, ONE_STREAM), (2, STREAMS)] {
        let shape = Shape { host: 100 * MIB, acts, steps: 4, length: 10, ..USUAL };
        for after in 0..run(shape, seed, None).1 {
            let error = if after % 3 == 0 { DriverError::OutOfMemory } else { failed.clone() };
            catch_unwind(|| run(shape, seed, Some((after, error))))
                .unwrap_or_else(|_| panic!("seed {seed}, with call {after} failing"));
        }
    }
}
