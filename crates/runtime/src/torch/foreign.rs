//! Noticing C++ extensions, which can read a tensor's address with no call that vramp sees.
//!
//! An extension may take a const pointer, and then allocate its output or call an operator. Nothing
//! may move then, unless the call into the extension was itself seen, and holds its tensors.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::path::{Path, PathBuf};

use nix::libc;

use super::operators::TRUSTED;

const DT_NEEDED: usize = 1;
const DT_STRTAB: usize = 5;

struct Library {
    addresses: Range<usize>,
    path: PathBuf,
    links_to_torch: bool,
}

impl Library {
    fn is_foreign(&self) -> bool {
        let folders = self.path.ancestors().skip(1).take(2).filter_map(Path::file_name);
        let mut folders = folders.filter_map(|name| name.to_str());
        self.links_to_torch
            && !folders
                .any(|name| ["torch", "functorch"].contains(&name) || TRUSTED.contains(&name))
    }
}

/// What the stack's frames mean, as of so many loads of libraries.
#[derive(Default)]
struct Map {
    loads: u64,
    foreign: Vec<Range<usize>>,
    hook: Range<usize>,
    python: Range<usize>,
}

thread_local! {
    static MAP: RefCell<Map> = RefCell::default();
    /// How many calls from Python into native code are being watched on this thread.
    pub(crate) static WATCHED_CALLS: Cell<u32> = const { Cell::new(0) };
}

/// Whether Python has loaded this file, and it is an extension that vramp knows nothing about.
pub fn is_foreign_library(path: &Path) -> bool {
    libraries().iter().any(|library| library.path == path && library.is_foreign())
}

/// Whether an extension is among the callers of the outermost hooked operator, or with none, of this
/// function. `hook` is the address of any function in the hook's library.
pub(super) fn is_on_stack(hook: usize) -> bool {
    let look = |map: &Map| {
        let mut is_foreign = false;
        if !map.foreign.is_empty() {
            backtrace::trace(|frame| {
                let address = frame.ip() as usize;
                is_foreign |= map.foreign.iter().any(|library| library.contains(&address));
                // The hook's library has no code that runs outside an operator.
                is_foreign &= !map.hook.contains(&address);
                !map.python.contains(&address)
            });
        }
        is_foreign
    };
    WATCHED_CALLS.get() == 0 && ask_map(hook, look)
}

/// Whether the process has any such extension.
pub(super) fn is_loaded(hook: usize) -> bool {
    ask_map(hook, |map| !map.foreign.is_empty())
}

fn ask_map(hook: usize, question: impl FnOnce(&Map) -> bool) -> bool {
    let ask = |map: &RefCell<Map>| {
        let map = &mut *map.borrow_mut();
        if map.loads != load_count() {
            *map = read_map(hook);
        }
        question(map)
    };
    // A thread that is ending has lost its map, and is in doubt.
    MAP.try_with(ask).unwrap_or(true)
}

fn read_map(hook: usize) -> Map {
    let (loads, all) = (load_count(), libraries());
    let around = |address: usize| {
        let library = all.iter().find(|library| library.addresses.contains(&address));
        library.map_or(0..0, |library| library.addresses.clone())
    };
    // SAFETY: the name ends in a zero, and the result is only compared.
    let python = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"PyEval_EvalCode".as_ptr()) } as usize;
    let is_shim = |library: &&Library| {
        library.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"vramp-"))
    };
    let foreign = all.iter().filter(|library| library.is_foreign() && !is_shim(library));
    let foreign = foreign.map(|library| library.addresses.clone()).collect();
    Map { loads, foreign, hook: around(hook), python: around(python) }
}

/// Calls `visit` for each loaded object, until it returns false.
fn each_object<F: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn call<F: FnMut(&libc::dl_phdr_info) -> bool>(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the closure from below.
        c_int::from(unsafe { !(*visit.cast::<F>())(&*info) })
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call::<F>), (&raw mut visit).cast()) };
}

fn load_count() -> u64 {
    let mut count = 0;
    each_object(|info| {
        count = info.dlpi_adds;
        false
    });
    count
}

fn libraries() -> Vec<Library> {
    let mut found = Vec::new();
    each_object(|info| {
        // SAFETY: the loader keeps the object, its name and its headers mapped during the call.
        let (name, headers) = unsafe {
            (
                CStr::from_ptr(info.dlpi_name),
                std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
            )
        };
        let base = info.dlpi_addr as usize;
        let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
        let starts = of_type(libc::PT_LOAD).map(|header| base + header.p_vaddr as usize);
        let ends =
            of_type(libc::PT_LOAD).map(|header| base + (header.p_vaddr + header.p_memsz) as usize);
        let dynamic = of_type(libc::PT_DYNAMIC).next().map(|header| base + header.p_vaddr as usize);
        found.push(Library {
            addresses: starts.min().unwrap_or(0)..ends.max().unwrap_or(0),
            path: name.to_string_lossy().into_owned().into(),
            // SAFETY: that is the object's dynamic section.
            links_to_torch: dynamic
                .is_some_and(|section| unsafe { links_to_torch(base, section as _) }),
        });
        true
    });
    found
}

/// # Safety
/// `section` is the dynamic section of the object that is loaded at `base`.
unsafe fn links_to_torch(base: usize, section: *const [usize; 2]) -> bool {
    // SAFETY: the section is a list of tags and values, which ends at the tag 0.
    let entries =
        || (0..).map(|index| unsafe { *section.add(index) }).take_while(|&[tag, _]| tag != 0);
    let Some([_, names]) = entries().find(|&[tag, _]| tag == DT_STRTAB) else { return false };
    // Some loaders relocate this entry, and some don't.
    let names = if names < base { base + names } else { names };
    entries().filter(|&[tag, _]| tag == DT_NEEDED).any(|[_, offset]| {
        // SAFETY: the value is the offset of a string in that table.
        let needed = unsafe { CStr::from_ptr((names + offset) as _) }.to_bytes();
        needed.starts_with(b"libc10") || needed.starts_with(b"libtorch")
    })
}
