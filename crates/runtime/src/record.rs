//! `--record`: streaming this process's allocations to a file. If the file can't be written, the
//! recording stops, and the job goes on.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use vramp_base::message;
use vramp_pool::{Device, Gpu, Measure};
use vramp_trace::Frame;
use vramp_trace::recording::folder as recordings;
use vramp_trace::recording::{StepSource, Writer};

use crate::failure::Failure;
use crate::{fork, pools};

/// Stands innermost in the stack of a trial workspace, so that reports blame it and no line.
const TRIAL: Frame = Frame { file: "<cudnn.benchmark>", line: 1, function: "trial workspace" };

/// The calling thread's call stack.
pub trait StackSource: Send + Sync {
    /// A number that differs for different stacks, if one can be had cheaply and with no lock.
    fn key(&self) -> Option<u64>;

    /// Each frame's file, line and function, from the innermost outwards. This may take the GIL.
    fn frames(&self) -> Vec<(String, u32, String)>;
}

struct Settings {
    folder: PathBuf,
    stacks: Box<dyn StackSource>,
}

struct Recording {
    path: PathBuf,
    writer: Writer<File>,
    /// The id of each stack that has been written, by its key.
    known: FxHashMap<u64, u32>,
    names: Names,
}

/// A recording names a block by the address at which it began. Paging moves it, and another block
/// may then begin there. That one takes the next free number, which no block's address can be.
#[derive(Default)]
struct Names {
    by_address: FxHashMap<u64, u64>,
    in_use: FxHashSet<u64>,
}

impl Names {
    fn allocate(&mut self, address: u64) -> u64 {
        let name = (address..).find(|name| !self.in_use.contains(name)).unwrap_or(address);
        if name != address {
            self.assign(address, name);
        }
        name
    }

    fn assign(&mut self, address: u64, name: u64) {
        self.by_address.insert(address, name);
        self.in_use.insert(name);
    }

    fn free(&mut self, address: u64) -> u64 {
        let name = self.by_address.remove(&address);
        name.inspect(|name| _ = self.in_use.remove(name)).unwrap_or(address)
    }
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static ON: AtomicBool = AtomicBool::new(false);
/// Opened at the first allocation, so that helper processes leave no empty files.
static RECORDING: Mutex<Option<Recording>> = Mutex::new(None);

/// A process has one recording, so only the first call has any effect.
pub fn start(folder: PathBuf, stacks: Box<dyn StackSource>) {
    if SETTINGS.set(Settings { folder, stacks }).is_ok() {
        ON.store(true, Ordering::Release);
    }
}

#[inline]
pub(crate) fn is_on() -> bool {
    ON.load(Ordering::Acquire) && !fork::is_child()
}

pub(crate) fn allocation(
    gpu: Gpu,
    stream: u64,
    address: u64,
    bytes: u64,
    is_trial: bool,
) -> Result<(), Failure> {
    let Some(Settings { folder, stacks }) = SETTINGS.get() else { return Ok(()) };
    let key = stacks.key().filter(|_| !is_trial);
    let written = write(|recording| {
        let Some(&stack) = key.and_then(|key| recording.known.get(&key)) else { return Ok(false) };
        recording
            .writer
            .alloc(gpu, stream, recording.names.allocate(address), bytes, stack)
            .map(|()| true)
    })?;
    if written == Some(true) {
        return Ok(());
    }
    // See Note [Locks].
    let frames = stacks.frames();
    open(folder)?;
    write(|recording| {
        let frames =
            frames.iter().map(|(file, line, function)| Frame { file, line: *line, function });
        let stack = recording.writer.stack(is_trial.then_some(TRIAL).into_iter().chain(frames))?;
        recording.known.extend(key.map(|key| (key, stack)));
        recording.writer.alloc(gpu, stream, recording.names.allocate(address), bytes, stack)
    })
    .map(drop)
}

pub(crate) fn free(address: u64) -> Result<(), Failure> {
    write(|recording| recording.writer.free(recording.names.free(address))).map(drop)
}

/// Notes that paging has moved a block. The recording goes on showing it as one allocation.
pub(crate) fn moved(from: u64, to: u64) {
    if is_on() {
        let _ = write(|Recording { names, .. }| {
            let name = names.free(from);
            names.assign(to, name);
            Ok(())
        });
    }
}

pub fn step(source: StepSource) {
    mark(|writer| writer.step(source));
}

pub(crate) fn out_of_memory(message: &str) {
    // The very first allocation may be the one that fails.
    if let Some(settings) = SETTINGS.get().filter(|_| is_on()) {
        let _ = open(&settings.folder);
    }
    mark(|writer| writer.out_of_memory(message));
}

/// Call before the interpreter shuts down, since taking a stack is not safe after that.
pub fn finish() {
    mark(|writer| writer.end());
    if is_on() {
        ON.store(false, Ordering::Release);
        if let Ok(Some(recording)) = RECORDING.lock().map(|mut recording| recording.take()) {
            message::note(&format!("recorded {:?}; read it with `vramp explain`", recording.path));
        }
    }
}

/// Writes each GPU's totals, and then a record that flushes them.
fn mark(record: impl FnOnce(&mut Writer<File>) -> io::Result<()>) {
    if !is_on() {
        return;
    }
    let states =
        pools::all().unwrap_or_default().into_iter().filter_map(|pool| pool.lock_briefly());
    let usage = states.map(|state| {
        let stats = state.pool.stats();
        let [held, allocated] =
            [Measure::HeldBytes, Measure::AllocatedBytes].map(|m| stats[m].all.current);
        (state.pool.device().gpu(), held, allocated, stats.lifetime_peak(Measure::HeldBytes))
    });
    let usage: Vec<_> = usage.collect();
    let _ = write(|Recording { writer, .. }| {
        usage.into_iter().try_for_each(|(gpu, held, allocated, peak)| {
            writer.usage(gpu, held, allocated, peak)
        })?;
        record(writer)
    });
}

/// Returns `None` if no recording is open, or if this write ended it.
#[inline]
fn write<T>(body: impl FnOnce(&mut Recording) -> io::Result<T>) -> Result<Option<T>, Failure> {
    let mut guard = RECORDING.lock()?;
    let Some(recording) = guard.as_mut() else { return Ok(None) };
    let result = body(recording).inspect_err(|error| stop(&recording.path, error));
    if result.is_err() {
        *guard = None;
    }
    Ok(result.ok())
}

fn open(folder: &Path) -> Result<(), Failure> {
    let mut guard = RECORDING.lock()?;
    if guard.is_none() && is_on() {
        *guard = create(folder).inspect_err(|error| stop(folder, error)).ok();
    }
    Ok(())
}

fn stop(path: &Path, error: &io::Error) {
    ON.store(false, Ordering::Release);
    message::print(&format!("stopped recording to {path:?}: {error}. The job goes on."));
}

fn create(folder: &Path) -> io::Result<Recording> {
    let rank = pools::rank();
    let prefix = rank.map(|rank| format!("rank{rank}-")).unwrap_or_default();
    let (path, writer) = recordings::create(folder, &prefix, rank)?;
    Ok(Recording { path, writer, known: FxHashMap::default(), names: Names::default() })
}
