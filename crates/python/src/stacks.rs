//! Python call stacks, for recordings.
//!
//! Building a stack through Python's interface takes microseconds, and the GIL, which PyTorch has
//! usually released. So that is done once for each distinct stack. To recognise one again, the
//! thread hashes the instruction pointers of its own frames. Those can't change while it is in
//! native code, so it needs no GIL to read them.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::Mutex;

use pyo3::prelude::*;
use vramp_runtime::record::StackSource;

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

pub(crate) struct PythonStacks {
    /// `None` for a version whose layout is not known. Every stack is then built in full.
    layout: Option<Layout>,
    /// The addresses of the code objects in known stacks. They are never freed, since new code at
    /// the same address would be taken for them.
    kept: Mutex<HashSet<usize>>,
}

impl PythonStacks {
    pub fn new(py: Python<'_>) -> Self {
        let version = py.version_info();
        let modern = |innermost, caller| Some(Layout { innermost, caller, place: 56, index: None });
        let layout = match (version.major, version.minor, usize::BITS) {
            (3, 10, 64) => {
                Some(Layout { innermost: &[24], caller: 24, place: 32, index: Some(96) })
            }
            (3, 11, 64) => modern(&[56, 8], 48),
            (3, 12, 64) => modern(&[56, 0], 8),
            (3, 13 | 14, 64) => modern(&[72], 8),
            _ => None,
        };
        PythonStacks { layout, kept: Mutex::default() }
    }

    fn walk(&self, py: Python<'_>) -> PyResult<Vec<(String, u32, String)>> {
        let mut frames = Vec::new();
        let mut frame = py.import("sys")?.call_method1("_getframe", (0,))?;
        while !frame.is_none() {
            let code = frame.getattr("f_code")?;
            let text =
                |name| PyResult::Ok(code.getattr(name)?.str()?.to_string_lossy().into_owned());
            let line = frame.getattr("f_lineno")?.extract().unwrap_or(0);
            frames.push((text("co_filename")?, line, text("co_name")?));
            if self.kept.lock().is_ok_and(|mut kept| kept.insert(code.as_ptr() as usize)) {
                std::mem::forget(code);
            }
            frame = frame.getattr("f_back")?;
        }
        Ok(frames)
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
        // by the layout of the running version. Only this thread writes them.
        let read = |address: usize| unsafe { (address as *const usize).read() };
        let layout = self.layout?;
        let follow = |from: usize, offset: &usize| if from == 0 { 0 } else { read(from + offset) };
        let (mut frame, mut key) = (layout.innermost.iter().fold(thread_state(), follow), EMPTY);
        while frame != 0 {
            let index = layout.index.map_or(0, |offset| read(frame + offset) as u32);
            let place = read(frame + layout.place) as u64 ^ u64::from(index).rotate_right(16);
            let product = u128::from(key ^ place) * 0x9e37_79b9_7f4a_7c15;
            key = product as u64 ^ (product >> 64) as u64;
            frame = read(frame + layout.caller);
        }
        Some(key)
    }

    fn frames(&self) -> Vec<(String, u32, String)> {
        if thread_state() == 0 || self.key() == Some(EMPTY) {
            return Vec::new();
        }
        Python::try_attach(|py| self.walk(py).ok()).flatten().unwrap_or_default()
    }
}
