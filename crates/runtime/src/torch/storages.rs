//! PyTorch's storages, through the functions that the shim provides.
#![allow(unsafe_code)] // To send a handle between threads.

use std::ptr::NonNull;
use std::sync::Arc;

use vramp_pager::{Pointer, Rebound, Storages};

use super::foreign;
use super::replays::{Replay, VrampReplays};
use crate::recording::Recorder;

/// A `c10::StorageImpl`.
pub struct VrampStorage {
    _opaque: (),
}

/// Names a storage that is alive, or watched. Only the shim dereferences it.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct VrampHandle(pub(crate) NonNull<VrampStorage>);

// SAFETY: c10 lets any thread use a storage.
unsafe impl Send for VrampHandle {}
// SAFETY: as above.
unsafe impl Sync for VrampHandle {}

#[repr(C)]
#[expect(dead_code, reason = "the shim makes these")]
pub enum VrampRebound {
    Done,
    Busy,
    Escaped,
}

/// None of the functions throws, takes a lock or the GIL, or calls the runtime.
#[repr(C)]
pub struct VrampStorages {
    /// Where a live storage points, and on which GPU. 0 unless it is large enough to be paged.
    pub address_of: extern "C" fn(storage: VrampHandle, gpu: &mut u16) -> u64,
    /// The same, but 0 unless it owns a block of vramp's, and has no guard.
    pub block_of: extern "C" fn(storage: VrampHandle) -> u64,
    pub watch: extern "C" fn(storage: VrampHandle),
    pub unwatch: extern "C" fn(storage: VrampHandle),
    pub rebind: extern "C" fn(
        storage: VrampHandle,
        from: u64,
        was_guarded: bool,
        to: u64,
        is_guarded: bool,
    ) -> VrampRebound,
    /// The calling thread's.
    pub current_stream: extern "C" fn(gpu: u16) -> u64,
    pub replays: &'static VrampReplays,
}

pub(crate) struct TorchStorages {
    shim: &'static VrampStorages,
    recorder: &'static Recorder,
}

impl TorchStorages {
    pub fn new(shim: &'static VrampStorages, recorder: &'static Recorder) -> Self {
        TorchStorages { shim, recorder }
    }
}

impl Storages for TorchStorages {
    type Handle = VrampHandle;
    type Replay = Arc<Replay>;

    fn block_of(&self, storage: VrampHandle) -> Option<u64> {
        Some((self.shim.block_of)(storage)).filter(|&address| address != 0)
    }

    fn watch(&mut self, storage: VrampHandle) {
        (self.shim.watch)(storage);
    }

    fn unwatch(&mut self, storage: VrampHandle) {
        (self.shim.unwatch)(storage);
    }

    fn rebind(&mut self, storage: VrampHandle, from: Pointer, to: Pointer) -> Rebound {
        match (self.shim.rebind)(storage, from.address, from.is_guarded, to.address, to.is_guarded)
        {
            VrampRebound::Done => {
                if from.address != to.address {
                    self.recorder.moved(from.address, to.address);
                }
                Rebound::Done
            }
            VrampRebound::Busy => Rebound::Busy,
            VrampRebound::Escaped => Rebound::Escaped,
        }
    }

    fn is_in_foreign_code(&mut self) -> bool {
        foreign::is_on_stack(self.shim.rebind as usize)
    }

    fn has_foreign_code(&mut self) -> bool {
        foreign::is_loaded(self.shim.rebind as usize)
    }
}
