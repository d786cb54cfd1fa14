//! Python call stacks, for recordings.
//!
//! Building a stack through Python's interface takes microseconds, and the GIL, which PyTorch has
//! usually released. So that is done once for each distinct stack. To recognise one again, the
//! thread hashes the instruction pointers of its own frames. Those can't change while it is in
//! native code, so it needs no GIL to read them.
//!
//! Those pointers are in CPython's private structures, so at start-up they are checked against
//! what the public interface says. On any mismatch, only the public interface is used.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use pyo3::prelude::*;
use vramp_base::message;
use vramp_runtime::StackSource;

/// Offsets in CPython's private structures, in bytes, for 64-bit builds.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers to follow from the thread's state to its innermost frame.
    innermost: &'static [usize],
    caller: usize,
    /// The instruction pointer, or in 3.10 the code object.
    place: usize,
    /// In 3.10, the index of the instruction.
    index: Option<usize>,
}

/// What tells a frame from another: the values at a layout's `place` and `index`.
type Position = (usize, u32);

impl Layout {
    fn of(hexversion: u32) -> Option<Layout> {
        let modern = |innermost, caller| Some(Layout { innermost, caller, place: 56, index: None });
        match (hexversion >> 24, hexversion >> 16 & 0xff, usize::BITS) {
            (3, 10, 64) => {
                Some(Layout { innermost: &[24], caller: 24, place: 32, index: Some(96) })
            }
            (3, 11, 64) => modern(&[56, 8], 48),
            (3, 12, 64) => modern(&[56, 0], 8),
            (3, 13 | 14, 64) => modern(&[72], 8),
            _ => None,
        }
    }

    /// This thread's frames, from the innermost outwards. `read` gives the word at an address.
    fn positions(self, read: impl Fn(usize) -> usize + Copy) -> impl Iterator<Item = Position> {
        let field = move |base: usize, offset| read(base.wrapping_add(offset));
        let follow = move |from, offset| Some(field(from, offset)).filter(|&to| to != 0);
        let state = Some(thread_state()).filter(|&state| state != 0);
        let innermost = self.innermost.iter().fold(state, |from, &offset| follow(from?, offset));
        std::iter::successors(innermost, move |&frame| follow(frame, self.caller)).map(
            move |frame| {
                (
                    field(frame, self.place),
                    self.index.map_or(0, |offset| field(frame, offset) as u32),
                )
            },
        )
    }

    /// Whether this layout finds the frames that `sys._getframe` does. It reads through the kernel,
    /// so that a wrong address is an error and not a crash.
    fn is_right(self, py: Python<'_>) -> PyResult<bool> {
        let position = |frame: &Bound<'_, PyAny>| {
            let (code, offset) = (frame.getattr("f_code")?, frame.getattr("f_lasti")?);
            let (address, offset) = (code.as_ptr() as usize, offset.extract::<usize>()?);
            // A code object's instructions follow its fixed part, and take two bytes each.
            let fixed: usize = code.get_type().getattr("__basicsize__")?.extract()?;
            PyResult::Ok(match self.index {
                Some(_) => (address, offset as u32 / 2),
                None => (address + fixed + offset, 0),
            })
        };
        let expected = public_frames(py)?.iter().map(position).collect::<PyResult<Vec<_>>>()?;

        let (memory, faulted) = (File::open("/proc/self/mem")?, Cell::new(false));
        let read = |address| {
            let mut word = [0; size_of::<usize>()];
            faulted.set(memory.read_exact_at(&mut word, address as u64).is_err() || faulted.get());
            usize::from_ne_bytes(word)
        };
        // From 3.12, each call from C adds a frame that the public interface hides.
        let most = 2 * expected.len() + 8;
        let found: Vec<_> = self.positions(read).take(most).collect();
        let mut rest = found.iter();
        let has_all = expected.iter().all(|position| rest.any(|found| found == position));
        // One frame alone would say nothing about `caller`.
        Ok(has_all && expected.len() > 1 && found.len() < most && !faulted.get())
    }
}

/// From the innermost outwards.
fn public_frames(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let mut frames = Vec::new();
    let mut frame = py.import("sys")?.call_method1("_getframe", (0,))?;
    while !frame.is_none() {
        let caller = frame.getattr("f_back")?;
        frames.push(std::mem::replace(&mut frame, caller));
    }
    Ok(frames)
}

pub(crate) struct PythonStacks {
    /// `None` unless it passed its check. Every stack is then built in full.
    layout: Option<Layout>,
    /// The addresses of the code objects in known stacks. They are never freed, since new code at
    /// the same address would be taken for them.
    kept: Mutex<HashSet<usize>>,
}

impl PythonStacks {
    pub fn new(py: Python<'_>) -> Self {
        let version = py.import("sys").and_then(|sys| sys.getattr("hexversion")?.extract());
        let layout = version.ok().and_then(Layout::of);
        let layout = layout.filter(|layout| layout.is_right(py).unwrap_or(false));
        if layout.is_none() {
            message::note(
                "recording will be slower, since vramp can't read this Python's frames directly",
            );
        }
        PythonStacks { layout, kept: Mutex::default() }
    }

    fn walk(&self, py: Python<'_>) -> PyResult<Vec<(String, u32, String)>> {
        let describe = |frame: Bound<'_, PyAny>| {
            let code = frame.getattr("f_code")?;
            let text =
                |name| PyResult::Ok(code.getattr(name)?.str()?.to_string_lossy().into_owned());
            let line = frame.getattr("f_lineno")?.extract().unwrap_or(0);
            let described = (text("co_filename")?, line, text("co_name")?);
            let is_new =
                || self.kept.lock().is_ok_and(|mut kept| kept.insert(code.as_ptr() as usize));
            if self.layout.is_some() && is_new() {
                std::mem::forget(code);
            }
            Ok(described)
        };
        public_frames(py)?.into_iter().map(describe).collect()
    }
}

/// Null for a thread that has never run Python, such as autograd's.
fn thread_state() -> usize {
    // SAFETY: this reads a thread-local, and is documented not to need the GIL.
    unsafe { pyo3::ffi::PyGILState_GetThisThreadState() as usize }
}

/// The key of the stack with no frames.
const EMPTY: u64 = 0x243f_6a88_85a3_08d3;

impl StackSource for PythonStacks {
    fn key(&self) -> Option<u64> {
        // SAFETY: each address is a field of this thread's own state or of one of its live frames,
        // by a layout that has been checked. Only this thread writes them.
        let read = |address: usize| unsafe { (address as *const usize).read() };
        Some(self.layout?.positions(read).fold(EMPTY, |key, (place, index)| {
            let position = place as u64 ^ u64::from(index).rotate_right(16);
            let product = u128::from(key ^ position) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        }))
    }

    fn frames(&self) -> Vec<(String, u32, String)> {
        if thread_state() == 0 || self.key() == Some(EMPTY) {
            return Vec::new();
        }
        Python::try_attach(|py| self.walk(py).ok()).flatten().unwrap_or_default()
    }
}
