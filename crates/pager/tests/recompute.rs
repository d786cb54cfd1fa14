//! Seeded programs like training, which do something unusual once storages are being dropped.
//! `PROPTEST_CASES` tries more of them.

mod model;

use std::panic::catch_unwind;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use model::{GRAIN, Handle, Kernel, MIB, Model, Running, call};
use vramp_pager::{Call, Conduct};
use vramp_pool::DriverError;

const CARD: u64 = 64 * MIB;
const LAYERS: usize = 40;
const LEARNING: usize = 5;
const UNUSUAL: usize = 3;

/// How a layer makes its output.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    /// It makes a second result too.
    Pair,
    Overwrite,
    InPlace,
    Unrepeatable,
    /// It also writes one of its arguments, as to a running statistic.
    Counting,
    /// A library's operator has PyTorch make the output, and its own kernel then writes that.
    Library,
}
use Form::*;

#[derive(Clone, Copy)]
enum Surprise {
    Read,
    Write,
    Update,
    Free,
    Keep,
    Restart,
    SwitchStream,
    /// Nothing can rebind a storage for a while.
    Busy,
    FreeMeanwhile,
    FailReplay,
    FailDriver,
}
use Surprise::*;

struct Program {
    model: Model,
    /// The weights, and then the input and the layers' outputs.
    slots: Vec<Option<Handle>>,
    stream: u64,
    kernels: Vec<Rc<Kernel>>,
}

const WEIGHTS: usize = 2;

impl Program {
    /// Begins an operator that can be replayed. Many share a signature, as in PyTorch.
    fn begin(&mut self, key: u64, arguments: &[(Handle, bool)], form: Form) -> Option<Running> {
        let call = Call { is_replayable: true, ..call(key, self.stream, Conduct::Launches, false) };
        let mut running = self.model.begin(call, arguments)?;
        let kernel = Rc::new(Kernel {
            signature: if form == Unrepeatable { 9 } else { key % 3 },
            sizes: arguments.iter().map(|&(handle, _)| self.model.storage(handle).bytes).collect(),
            written: (0..).zip(arguments).filter(|(_, it)| it.1).map(|(at, _)| at).collect(),
            overwrites: form == Overwrite,
            is_repeatable: form != Unrepeatable,
        });
        self.kernels.push(kernel.clone());
        running.kernel = Some(kernel);
        Some(running)
    }

    fn make(
        &mut self,
        key: u64,
        inputs: &[(Handle, bool)],
        form: Form,
        bytes: u64,
    ) -> Option<Handle> {
        let mut running = self.begin(key, inputs, form)?;
        let first = (form == Pair).then(|| self.model.make(&mut running, bytes)).flatten();
        let output = self.model.make(&mut running, bytes);
        self.model.end(running, None);
        first.into_iter().for_each(|first| self.model.free(first));
        output
    }

    fn update(
        &mut self,
        key: u64,
        target: Handle,
        inputs: &[(Handle, bool)],
        form: Form,
    ) -> Option<()> {
        let others = inputs.iter().filter(|&&(input, _)| input != target);
        let arguments: Vec<_> = [(target, true)].into_iter().chain(others.copied()).collect();
        self.begin(key, &arguments, form).map(|running| self.model.end(running, None))
    }

    /// An operator that is never replayed.
    fn touch(&mut self, key: u64, conduct: Conduct, argument: (Handle, bool)) -> Option<()> {
        let running = self.model.begin(call(key, self.stream, conduct, false), &[argument])?;
        self.model.end(running, None);
        Some(())
    }

    fn layer(&mut self, key: u64, form: Form, rng: &mut Rng) -> Option<Handle> {
        let (last, bytes) = (self.slots.len() - 1, rng.u64(8..20) * GRAIN);
        let other = [rng.usize(..WEIGHTS), last - rng.usize(..3), last, last][rng.usize(..4)];
        let inputs = [self.slots[last], self.slots[other].filter(|_| other != last)];
        let inputs: Vec<_> = inputs.into_iter().flatten().map(|input| (input, false)).collect();
        match form {
            Plain | Pair | Unrepeatable => self.make(key, &inputs, form, bytes),
            InPlace => {
                let output = self.make(key, &inputs, Plain, bytes)?;
                self.update(key + 100, output, &inputs[inputs.len().min(1)..], InPlace);
                Some(output)
            }
            Overwrite => {
                let output = self.model.allocate(bytes, self.stream)?;
                if self.update(key, output, &inputs, Overwrite).is_none() {
                    self.model.launch(output, self.stream, true);
                }
                Some(output)
            }
            Counting => {
                let count = self.make(key + 100, &inputs, Plain, bytes)?;
                let output = self.make(key, &[(count, true)], Plain, bytes);
                self.slots.push(Some(count));
                output
            }
            Library => {
                let call = call(key + 100, self.stream, Conduct::Launches, false);
                let mut outer = self.model.begin(call, &inputs)?;
                let output = self.begin(key, &[], Plain).and_then(|mut inner| {
                    let output = self.model.make(&mut inner, bytes);
                    self.model.end(inner, Some(&mut outer));
                    output
                });
                output.into_iter().for_each(|output| self.model.launch(output, self.stream, true));
                self.model.end(outer, None);
                output
            }
        }
    }

    fn free(&mut self, slot: usize) {
        self.slots[slot].take().into_iter().for_each(|handle| self.model.free(handle));
    }

    fn surprise(&mut self, surprise: Surprise, rng: &mut Rng) -> Option<()> {
        let slot = rng.usize(..self.slots.len());
        let (handle, other) = (self.slots[slot]?, (*rng.choice(&self.slots)?)?);
        let read_all = |program: &mut Program, skipped: Handle| {
            for handle in program.slots.clone().into_iter().flatten().rev() {
                if handle != skipped {
                    program.touch(300, Conduct::Launches, (handle, false));
                }
            }
        };
        match surprise {
            Read => self.touch(300, Conduct::Launches, (handle, false))?,
            Write => self.touch(301, Conduct::Launches, (handle, true))?,
            Update => {
                self.update(302, handle, &[(other, false)], *rng.choice(&[InPlace, Overwrite])?)?
            }
            Free => self.free(slot),
            Keep => {
                self.touch(303, Conduct::Keeps, (handle, false))?;
                self.model.launch(handle, self.stream, true);
            }
            Restart => _ = self.model.pager.forget_recipes(rng.u8(..4) == 0),
            SwitchStream => self.stream = rng.u64(..3),
            Busy => {
                self.model.storage(handle).is_dying = true;
                match rng.u8(..3) {
                    0 => _ = self.model.pager.forget_recipes(false),
                    1 if other != handle => _ = self.touch(301, Conduct::Launches, (other, true)),
                    _ => {}
                }
                read_all(self, handle);
                self.model.storage(handle).is_dying = false;
                if rng.bool() {
                    self.free(slot);
                }
            }
            FreeMeanwhile => {
                self.slots[slot] = None;
                self.model.freed_meanwhile = Some((handle, rng.u32(..200)));
                self.model.busy_meanwhile = rng.bool().then_some(self.stream);
                self.stream = if rng.bool() { self.stream } else { rng.u64(..3) };
                read_all(self, handle);
                self.model.busy_meanwhile = None;
                self.model.freed_meanwhile.take().into_iter().for_each(|_| self.model.free(handle));
            }
            FailReplay | FailDriver => {
                self.model.may_fail = true;
                if let FailReplay = surprise {
                    self.model.replays_until_failure = Some(rng.u32(..6));
                } else {
                    self.model.sim().fail(rng.u64(..200), 1, DriverError::OutOfMemory);
                }
                read_all(self, 0);
                self.model.sim().stop_failing();
                (self.model.replays_until_failure, self.model.may_fail) = (None, false);
            }
        }
        Some(())
    }

    /// `between` runs after each layer of each pass.
    fn step(&mut self, forms: &[Form], rng: &mut Rng, mut between: impl FnMut(&mut Program)) {
        let input = self.make(200, &[], Plain, 2 * MIB);
        self.slots.push(input);
        for key in 0..LAYERS as u64 {
            let form = if rng.bool() { Plain } else { *rng.choice(forms).unwrap() };
            let (before, output) = (self.slots.len() - 1, self.layer(key, form, rng));
            self.slots.push(output);
            // The backward pass has no use for this one.
            if rng.u8(..3) == 0 {
                self.free(before);
            }
            between(self);
        }
        while self.slots.len() > WEIGHTS {
            let last = self.slots.len() - 1;
            if let Some(saved) = self.slots[last] {
                self.touch(400 + last as u64, Conduct::Launches, (saved, false));
            }
            between(self);
            self.free(last);
            self.slots.pop();
        }
        for slot in 0..WEIGHTS {
            let weight = self.slots[slot].or_else(|| self.model.allocate(2 * MIB, self.stream));
            self.slots[slot] = weight;
            self.touch(500, Conduct::Launches, (weight.unwrap(), true));
        }
    }
}

/// Returns the bytes that were recomputed once the surprises had begun.
fn run(forms: &[Form], surprises: &[Surprise], seed: u64) -> u64 {
    let mut model = Model::new(CARD, 400 * MIB);
    model.pager.host_mut().device_mut().copy_time = Duration::from_millis(20);
    let slots = (0..WEIGHTS).map(|_| model.run(500, &[], 2 * MIB)).collect();
    let mut program = Program { model, slots, stream: 0, kernels: Vec::new() };
    let (rng, mut before) = (&mut Rng::with_seed(!seed), 0);
    let rarity = rng.usize(8..60);
    for step in 0..LEARNING + UNUSUAL {
        if step == LEARNING {
            before = program.model.pager.totals().recomputed;
        }
        program.step(forms, &mut Rng::with_seed(seed), |program| {
            if step >= LEARNING && rng.usize(..rarity) == 0 {
                rng.choice(surprises).and_then(|&surprise| program.surprise(surprise, rng));
            }
            program.model.validate();
        });
        program.model.sim().finish_all();
    }
    let recomputed = program.model.pager.totals().recomputed - before;
    (0..WEIGHTS).for_each(|slot| program.free(slot));
    assert!(program.kernels.iter().all(|kernel| Rc::strong_count(kernel) == 1), "a call is kept");
    program.model.finish();
    recomputed
}

fn check(forms: &[Form], surprises: &[Surprise]) {
    let cases = std::env::var("PROPTEST_CASES").map_or(12, |cases| cases.parse().unwrap());
    let run = |seed| {
        catch_unwind(|| run(forms, surprises, seed)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let recomputed: u64 = (0..cases).map(run).sum();
    assert!(recomputed > cases * CARD / 8, "{recomputed} bytes were recomputed");
}

const USUAL: &[Form] = &[Plain, Pair, Overwrite, InPlace];

#[test]
fn dropped_storages_come_back_the_same() {
    check(USUAL, &[]);
}

#[test]
fn an_operator_that_does_not_repeat_is_found_out() {
    check(&[Plain, InPlace, Unrepeatable], &[Read, Free]);
}

#[test]
fn a_replay_writes_nothing_but_its_output() {
    check(&[Plain, InPlace, Counting], &[Read]);
}

#[test]
fn a_librarys_kernel_may_write_what_pytorch_made_for_it() {
    check(&[Plain, InPlace, Library], &[Read]);
}

#[test]
fn inputs_may_be_written_freed_and_pinned() {
    check(USUAL, &[Read, Write, Update, Free, Keep]);
}

#[test]
fn settings_may_change() {
    check(USUAL, &[Read, Write, Free, Restart]);
}

#[test]
fn any_stream_may_restore() {
    check(USUAL, &[Read, Write, Free, SwitchStream, FreeMeanwhile]);
}

#[test]
fn a_storage_may_be_busy() {
    check(USUAL, &[Busy]);
}

#[test]
fn another_thread_may_free_a_storage_during_a_replay() {
    check(USUAL, &[FreeMeanwhile]);
    // Here the freed block goes to another stream while the replay is still reading it.
    run(USUAL, &[FreeMeanwhile], 91);
}

#[test]
fn all_of_that_may_happen_at_once() {
    let forms = [Pair, Overwrite, InPlace, Unrepeatable, Counting, Library];
    check(
        &forms,
        &[Write, Update, Free, Keep, SwitchStream, Busy, FreeMeanwhile, FailReplay, FailDriver],
    );
}

#[test]
fn a_failed_restoration_can_be_tried_again() {
    check(USUAL, &[FailReplay, FailDriver, Free]);
}
