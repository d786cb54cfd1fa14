//! The operators that are running on each thread, and the storages that they hold on each GPU.
#![allow(unsafe_code)] // To take a storage from Python.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::Arc;

use vramp_base::message;
use vramp_pager::{Access, Call, Conduct, Lease, Recorded};
use vramp_pool::{Device, Gpu, Stream};

use crate::error::Error;
use crate::gpu::{State, VrampGpu};
use crate::process::PROCESS;
use crate::torch::foreign::WATCHED_CALLS;
use crate::torch::operators::VrampKind;
use crate::torch::replays::Replay;
use crate::torch::storages::VrampHandle;
use crate::{restoring, summary};

/// A list operator takes at most one part in this many of the card at once, and at most this much.
/// Several calls' storages can then be on their way in and out meanwhile.
const LIST_SHARE: u64 = 16;
const MOST_LIST_BYTES: u64 = 512 << 20;

/// One tensor of an operator, whose storage is large enough to be paged.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct VrampTensor {
    pub storage: VrampHandle,
    pub gpu: u16,
    pub position: u16,
    pub writes: bool,
}

struct Scope {
    key: u64,
    /// An operator inside one that may keep addresses is no better than that.
    conduct: Conduct,
    /// Whether it may use the tensors of the operators that it calls.
    is_opaque: bool,
    is_watched: bool,
    is_replayable: bool,
    leases: Vec<(&'static VrampGpu, Call, Lease)>,
}

thread_local! {
    static SCOPES: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

fn accesses(tensors: &[VrampTensor], gpu: Gpu) -> Vec<Access<VrampHandle>> {
    let here = tensors.iter().filter(|tensor| tensor.gpu == gpu);
    here.map(|&VrampTensor { storage, position, writes, .. }| Access { storage, position, writes })
        .collect()
}

impl Scope {
    /// Begins the operator on one GPU, unless it has already.
    fn begin_on(&mut self, gpu: &'static VrampGpu, arguments: &[VrampTensor]) -> Result<(), Error> {
        let Some(shim) = PROCESS.storages.get() else { return Ok(()) };
        if self.leases.iter().any(|(other, ..)| other.index == gpu.index) {
            return Ok(());
        }
        let (stream, arguments) =
            ((shim.current_stream)(gpu.index), accesses(arguments, gpu.index));
        let mut guard = gpu.lock()?;
        let State { memory, margin, .. } = &mut *guard;
        let Some(mut pager) = memory.pager() else { return Ok(()) };
        // The default stream can't be captured.
        let is_captured = stream != 0
            && pager.host_mut().device_mut().is_capturing(Stream { gpu: gpu.index, id: stream })?;
        let Scope { key, conduct, is_replayable, .. } = *self;
        let call = Call { key, stream, conduct, is_captured, is_replayable };
        if !is_captured {
            margin.keep(pager, key, stream)?;
        }
        // Another thread may drop a storage again before the lock is taken back.
        while pager.needs_restoring(call, &arguments) {
            drop(guard);
            restoring::restore((gpu, shim.replays), call, &arguments)?;
            guard = gpu.lock()?;
            pager = guard.memory.pager().expect("a GPU never stops paging");
        }
        self.leases.push((gpu, call, pager.begin(call, &arguments)?));
        let (has_begun, verdict) = (pager.take_first_shortage(), pager.take_verdict());
        drop(guard);
        if has_begun {
            message::print_once("the GPU is full, so the job is spilling to host memory");
        }
        if let Some((line, is_warning)) = verdict.as_ref().map(summary::settled) {
            let say = if is_warning { message::print } else { message::note };
            say(&format!("{}: {line}", PROCESS.label(gpu)));
        }
        Ok(())
    }

    /// Begins it on the GPUs of `tensors`.
    fn cover(&mut self, tensors: &[VrampTensor], arguments: &[VrampTensor]) -> Result<(), Error> {
        let mut gpus = tensors.iter().filter_map(|tensor| PROCESS.gpu(tensor.gpu));
        gpus.try_for_each(|gpu| self.begin_on(gpu, arguments))
    }

    fn end(
        mut self,
        results: &[VrampTensor],
        mut recorded: Option<Recorded<Arc<Replay>>>,
        mut outer: Option<&mut Scope>,
    ) -> Result<(), Error> {
        let mut result = self.cover(results, &[]);
        for (gpu, call, lease) in self.leases {
            let end = || {
                outer.iter_mut().try_for_each(|outer| outer.begin_on(gpu, &[]))?;
                let leases = outer.iter_mut().flat_map(|outer| &mut outer.leases);
                let outer = leases.into_iter().find(|(other, ..)| other.index == gpu.index);
                let mut state = gpu.lock()?;
                let pager = state.memory.pager().expect("a GPU never stops paging");
                Ok(pager.end(
                    lease,
                    call,
                    &accesses(results, gpu.index),
                    recorded.take(),
                    outer.map(|(.., lease)| lease),
                )?)
            };
            result = result.and(end());
        }
        result
    }
}

/// Returns the GPU, if the pager of one wants the call kept.
pub(crate) fn begin(
    key: u64,
    kind: VrampKind,
    is_watched: bool,
    arguments: &[VrampTensor],
) -> Result<Option<Gpu>, Error> {
    SCOPES.with_borrow_mut(|scopes| {
        let own = match kind {
            VrampKind::Unknown => Conduct::Keeps,
            VrampKind::Collective => Conduct::Communicates,
            _ => Conduct::Launches,
        };
        let is_in_trusted = scopes
            .last()
            .is_some_and(|outer| outer.is_opaque && outer.conduct == Conduct::Launches);
        let conduct = match scopes.last() {
            // A trusted library's operator answers for the extension that it calls.
            Some(_) if is_in_trusted && own == Conduct::Keeps => Conduct::Launches,
            outer => own.max(outer.map_or(own, |outer| outer.conduct.min(Conduct::Keeps))),
        };
        let mut scope = Scope {
            key,
            conduct,
            is_opaque: !matches!(kind, VrampKind::Builtin | VrampKind::Replayable),
            is_replayable: kind == VrampKind::Replayable,
            is_watched,
            leases: Vec::new(),
        };
        let mut begun = scope.cover(arguments, arguments);
        if conduct == Conduct::Communicates {
            // Its work may wait for a peer however small its tensors are.
            begun =
                begun.and_then(|()| PROCESS.gpus().try_for_each(|gpu| scope.begin_on(gpu, &[])));
        }
        if begun.is_err() {
            return begun.and(scope.end(&[], None, None)).map(|()| None);
        }
        WATCHED_CALLS.set(WATCHED_CALLS.get() + u32::from(is_watched));
        let keeper = match &scope.leases[..] {
            [(gpu, _, lease)] if lease.wants_recording() => Some(gpu.index),
            _ => None,
        };
        scopes.push(scope);
        Ok(keeper)
    })
}

pub(crate) fn end(
    results: &[VrampTensor],
    recorded: Option<Recorded<Arc<Replay>>>,
) -> Result<(), Error> {
    SCOPES.with_borrow_mut(|scopes| {
        let scope = scopes.pop().expect("an operator ends on the thread that began it");
        WATCHED_CALLS.set(WATCHED_CALLS.get() - u32::from(scope.is_watched));
        scope.end(results, recorded, scopes.last_mut().filter(|outer| outer.is_opaque))
    })
}

/// Restores every dropped storage. Call before something changes that replays depend on, or with
/// `for_good` before code runs that may reach any storage unseen.
pub fn forget_recipes(for_good: bool) -> Result<(), Error> {
    for gpu in PROCESS.gpus() {
        if !gpu.lock()?.memory.pager().is_some_and(|pager| pager.forget_recipes(for_good)) {
            continue;
        }
        let (conduct, leases) = (Conduct::Launches, Vec::new());
        let [is_opaque, is_watched, is_replayable] = [false; 3];
        let mut scope = Scope { key: 0, conduct, is_opaque, is_watched, is_replayable, leases };
        scope.begin_on(gpu, &[]).and(scope.end(&[], None, None))?;
    }
    Ok(())
}

/// How many bytes of storages a list operator should take at once. `None` while the card has room.
pub fn list_bytes(gpu: Gpu) -> Option<u64> {
    let mut state = PROCESS.gpu(gpu)?.lock().ok()?;
    let pager = state.memory.pager().filter(|pager| pager.is_short())?;
    Some((pager.ceiling() / LIST_SHARE).min(MOST_LIST_BYTES))
}

/// A storage that is large enough to be paged.
#[derive(Clone, Copy)]
pub struct Pageable {
    tensor: VrampTensor,
    /// Where it points for now.
    pub address: u64,
}

impl Pageable {
    /// # Safety
    /// `storage` is the address of a `c10::StorageImpl` that outlives the result.
    pub unsafe fn new(storage: usize, position: u16, writes: bool) -> Option<Self> {
        let (storage, mut gpu) = (VrampHandle(NonNull::new(storage as *mut _)?), 0);
        let address = (PROCESS.storages.get()?.address_of)(storage, &mut gpu);
        (address != 0)
            .then_some(Pageable { tensor: VrampTensor { storage, gpu, position, writes }, address })
    }

    /// Call before Python is given its address. That pins it, unless a trusted operator is running,
    /// which then holds it.
    pub fn expose(self) -> Result<(), Error> {
        let is_held = SCOPES.with_borrow(|scopes| {
            let mut leases = scopes.last().into_iter().flat_map(|scope| &scope.leases);
            leases.any(|(gpu, _, lease)| {
                let holds = |pager: &mut _| {
                    crate::memory::Pager::is_held_by(pager, lease, self.tensor.storage)
                };
                gpu.lock().is_ok_and(|mut state| state.memory.pager().is_some_and(holds))
            })
        });
        if !is_held {
            begin(0, VrampKind::Unknown, false, &[VrampTensor { writes: true, ..self.tensor }])?;
            end(&[], None)?;
        }
        Ok(())
    }
}

/// Treats a call from Python as an operator, until [`end_python_scope`].
/// Unless `has_all` its tensors among the arguments, nothing moves under an extension's frame.
pub fn begin_python_scope(
    key: u64,
    kind: VrampKind,
    arguments: &[Pageable],
    has_all: bool,
) -> Result<(), Error> {
    begin(key, kind, has_all, &arguments.iter().map(|argument| argument.tensor).collect::<Vec<_>>())
        .map(drop)
}

pub fn end_python_scope(results: &[Pageable]) -> Result<(), Error> {
    end(&results.iter().map(|result| result.tensor).collect::<Vec<_>>(), None)
}
