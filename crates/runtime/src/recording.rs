//! `--record`: streaming this process's allocations to a file. If the file can't be written, the
//! recording stops, and the job goes on.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use vramp_base::message;
use vramp_pool::Gpu;
use vramp_trace::Frame;
use vramp_trace::recording::{Writer, folder};

use crate::error::Error;
use crate::fork;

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
    rank: Option<u32>,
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

/// One GPU's held and allocated bytes, and the most that it has held.
pub(crate) type Usage = (Gpu, u64, u64, u64);

pub(crate) struct Recorder {
    settings: OnceLock<Settings>,
    is_on: AtomicBool,
    /// Opened at the first allocation, so that helper processes leave no empty files.
    recording: Mutex<Option<Recording>>,
}

impl Recorder {
    pub const fn new() -> Self {
        Recorder {
            settings: OnceLock::new(),
            is_on: AtomicBool::new(false),
            recording: Mutex::new(None),
        }
    }

    /// A process has one recording, so only the first call has any effect.
    pub fn start(&self, folder: PathBuf, rank: Option<u32>, stacks: Box<dyn StackSource>) {
        if self.settings.set(Settings { folder, rank, stacks }).is_ok() {
            self.is_on.store(true, Ordering::Release);
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Acquire) && !fork::is_child()
    }

    pub fn allocation(
        &self,
        (gpu, stream): (Gpu, u64),
        address: u64,
        bytes: u64,
        is_trial: bool,
    ) -> Result<(), Error> {
        let Some(Settings { stacks, .. }) = self.settings.get() else { return Ok(()) };
        let key = stacks.key().filter(|_| !is_trial);
        let add = |recording: &mut Recording, stack| {
            recording.writer.alloc(gpu, stream, recording.names.allocate(address), bytes, stack)
        };
        let written = self.write(|recording| {
            let stack = key.and_then(|key| recording.known.get(&key).copied());
            stack.map(|stack| add(recording, stack)).transpose()
        })?;
        if written.flatten().is_some() {
            return Ok(());
        }
        // See Note [Locks].
        let frames = stacks.frames();
        self.open()?;
        let written = self.write(|recording| {
            let frames =
                frames.iter().map(|(file, line, function)| Frame { file, line: *line, function });
            let stack =
                recording.writer.stack(is_trial.then_some(TRIAL).into_iter().chain(frames))?;
            recording.known.extend(key.map(|key| (key, stack)));
            add(recording, stack)
        });
        written.map(drop)
    }

    pub fn free(&self, address: u64) -> Result<(), Error> {
        self.write(|recording| recording.writer.free(recording.names.free(address))).map(drop)
    }

    /// Notes that paging has moved a block. The recording goes on showing it as one allocation.
    pub fn moved(&self, from: u64, to: u64) {
        if self.is_on() {
            let _ = self.write(|Recording { names, .. }| {
                let name = names.free(from);
                names.assign(to, name);
                Ok(())
            });
        }
    }

    pub fn has_unwritten(&self) -> bool {
        self.write(|recording| Ok(recording.writer.has_unwritten()))
            .is_ok_and(|has| has == Some(true))
    }

    /// Writes each GPU's totals, and then whatever `record` does.
    pub fn mark(&self, usage: &[Usage], record: impl FnOnce(&mut Writer<File>) -> io::Result<()>) {
        let _ = self.write(|Recording { writer, .. }| {
            for &(gpu, held, allocated, peak) in usage {
                writer.usage(gpu, held, allocated, peak)?;
            }
            record(writer)
        });
    }

    pub fn close(&self) {
        self.is_on.store(false, Ordering::Release);
        if let Ok(Some(recording)) = self.recording.lock().map(|mut recording| recording.take()) {
            message::note(&format!("recorded {:?}; read it with `vramp explain`", recording.path));
        }
    }

    pub fn open(&self) -> Result<(), Error> {
        let mut guard = self.recording.lock()?;
        if let (None, Some(settings)) = (&*guard, self.settings.get().filter(|_| self.is_on())) {
            let prefix = settings.rank.map(|rank| format!("rank{rank}-")).unwrap_or_default();
            let created = folder::create(&settings.folder, &prefix, settings.rank);
            *guard = created.inspect_err(|error| self.stop(&settings.folder, error)).ok().map(
                |(path, writer)| Recording {
                    path,
                    writer,
                    known: FxHashMap::default(),
                    names: Names::default(),
                },
            );
        }
        Ok(())
    }

    /// Returns `None` if no recording is open, or if this write ended it.
    #[inline]
    fn write<T>(
        &self,
        body: impl FnOnce(&mut Recording) -> io::Result<T>,
    ) -> Result<Option<T>, Error> {
        let mut guard = self.recording.lock()?;
        let Some(recording) = guard.as_mut() else { return Ok(None) };
        let result = body(recording).inspect_err(|error| self.stop(&recording.path, error));
        if result.is_err() {
            *guard = None;
        }
        Ok(result.ok())
    }

    fn stop(&self, path: &Path, error: &io::Error) {
        self.is_on.store(false, Ordering::Release);
        message::print(&format!("stopped recording to {path:?}: {error}. The job goes on."));
    }
}
