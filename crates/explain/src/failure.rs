//! A memory failure, and the arithmetic that finds its cause.

use serde::Serialize;

use crate::ledger::{Ledger, Part};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    CudaOom,
    HipOom,
    XpuOom,
    MpsOom,
    /// The driver refused something other than PyTorch's allocator.
    CudaRuntimeOom,
    LibraryAllocFailed,
    HostOom,
    ShmExhausted,
    WindowsCommitLimit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    LiveTensors,
    Fragmentation,
    /// Other processes, or memory that the figures can't attribute.
    OutsideProcess,
    NonTorchMemory,
    MemoryCap,
    TooBigForDevice,
    HostMemory,
    Unknown,
}

/// What the wording of a message shows, which is finer than its [`Kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    Allocator,
    Mps,
    /// An assertion that fails while PyTorch is writing its out-of-memory message.
    HiddenByNvml,
    Runtime,
    Pinned,
    Library,
    /// A library's error that lack of memory causes, among other things.
    LibraryPerhaps,
    HostRefused,
    OomKiller,
    /// SIGKILL, from nobody knows whom.
    Killed,
    SharedMemory,
    CommitLimit,
}

impl Sign {
    /// How much of a message may hold figures, in reduced text.
    pub(crate) fn reach(self) -> usize {
        match self {
            Sign::Allocator => usize::MAX,
            Sign::Mps => 200,
            Sign::Library | Sign::HostRefused => 90,
            _ => 0,
        }
    }
}

/// The figures that a message states, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Figures {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocated: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_unallocated: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_total: Option<u64>,
    /// Part of `allocated`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub private_pools: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed: Option<u64>,
    /// The one figure that is derived: capacity, less free and reserved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outside_allocator: Option<u64>,
    #[serde(skip)]
    pub(crate) other_allocations: Option<u64>,
    /// What each process that is listed by its id has. In a container, one of them is this one.
    #[serde(skip)]
    pub(crate) processes: Vec<u64>,
    #[serde(skip)]
    pub(crate) beyond_any_device: bool,
    #[serde(skip)]
    pub(crate) under_vramp: bool,
}

/// PyTorch takes this much from the driver for any request from 1 to 10 MiB.
const SEGMENT: u64 = 20 << 20;
/// A context and the usual libraries, which no program can do without.
pub(crate) const USUAL_CONTEXT: u64 = 1 << 30;
/// With no capacity stated, a request this large is taken to be too large for the card.
const BEYOND_MOST_DEVICES: u64 = 200 << 30;

/// Memory outside the allocator, as far as a message attributes it.
pub(crate) struct Outside {
    pub own: Option<u64>,
    pub others: u64,
    pub other_count: usize,
    pub unattributed: u64,
}

impl Figures {
    pub(crate) fn held(&self) -> Option<u64> {
        self.reserved.or_else(|| Some(self.allocated? + self.reserved_unallocated.unwrap_or(0)))
    }

    pub(crate) fn unallocated(&self) -> u64 {
        self.held()
            .zip(self.allocated)
            .map_or(0, |(held, allocated)| held.saturating_sub(allocated))
    }

    /// `None` if a figure is missing, or they add up to more than the card.
    pub(crate) fn outside(&self) -> Option<Outside> {
        let (capacity, held) = (self.capacity?, self.held()?);
        // Each figure is rounded to a hundredth of its unit.
        let rounding = capacity / 500;
        let total = (capacity + rounding).checked_sub(held + self.free?)?.saturating_sub(rounding);
        let mut others = self.processes.clone();
        let this = self.process_total.or_else(|| {
            let could_be =
                others.iter().enumerate().filter(|&(_, &bytes)| bytes + rounding >= held);
            let (at, _) = could_be.min_by_key(|&(_, &bytes)| bytes)?;
            Some(others.swap_remove(at))
        });
        let own = this
            .filter(|this| this + rounding >= held)
            .map(|this| this.saturating_sub(held).min(total));
        let rest = total - own.unwrap_or(0);
        let listed = others.iter().fold(0u64, |sum, &bytes| sum.saturating_add(bytes)).min(rest);
        Some(Outside {
            own,
            others: listed,
            other_count: others.len(),
            unattributed: rest - listed,
        })
    }

    fn gpu_cause(&self) -> Cause {
        let Some(requested) = self.requested else {
            return if self.beyond_any_device { Cause::TooBigForDevice } else { Cause::Unknown };
        };
        if requested > self.capacity.unwrap_or(BEYOND_MOST_DEVICES) {
            return Cause::TooBigForDevice;
        }
        let (Some(capacity), Some(allocated)) = (self.capacity, self.allocated) else {
            return Cause::Unknown;
        };
        let needed = if self.under_vramp { requested } else { requested.max(SEGMENT) };
        let card_has_room = self.free.is_some_and(|free| free >= needed + capacity / 1000);
        let over_cap = |cap: u64| self.held().unwrap_or(0) + needed + cap / 200 > cap;
        if self.allowed.is_some_and(over_cap) && self.free.is_none_or(|free| free >= requested) {
            return Cause::MemoryCap;
        }
        if allocated + requested > capacity {
            return Cause::LiveTensors;
        }
        if card_has_room {
            return Cause::Unknown;
        }
        // Something else is the cause if it is a real share of the card, and would cover the
        // shortfall. A few idle MiB nearly always would, and would only delay the failure.
        let shortfall = requested.saturating_sub(self.free.unwrap_or(0));
        let mut suspects = vec![(self.unallocated(), 20, Cause::Fragmentation)];
        if let Some(outside) = self.outside() {
            let beyond_usual = |bytes: u64| bytes.saturating_sub(USUAL_CONTEXT);
            suspects.extend([
                (outside.others, 10, Cause::OutsideProcess),
                (beyond_usual(outside.own.unwrap_or(0)), 10, Cause::NonTorchMemory),
                match outside.own {
                    Some(_) => (outside.others + outside.unattributed, 10, Cause::OutsideProcess),
                    None => (
                        beyond_usual(outside.others + outside.unattributed),
                        5,
                        Cause::OutsideProcess,
                    ),
                },
            ]);
        }
        let guilty = |&(bytes, share, _): &(u64, u64, Cause)| {
            bytes >= shortfall && bytes >= capacity / share
        };
        match suspects.into_iter().filter(guilty).max_by_key(|&(bytes, ..)| bytes) {
            Some((.., cause)) => cause,
            None if 2 * (allocated + requested) >= capacity => Cause::LiveTensors,
            // Tensors are the lesser part, so whatever else is largest is to blame, if known.
            None => match self.outside().map(|outside| outside.others + outside.unattributed) {
                Some(bytes) if bytes > allocated.max(self.unallocated()) => Cause::OutsideProcess,
                _ => Cause::Unknown,
            },
        }
    }

    fn mps_cause(&self) -> Cause {
        match (self.requested, self.allocated, self.allowed) {
            (Some(_), None, None) => Cause::TooBigForDevice,
            (Some(requested), _, Some(allowed)) if requested > allowed => Cause::TooBigForDevice,
            (_, Some(allocated), _) if self.other_allocations > Some(allocated) => {
                Cause::NonTorchMemory
            }
            (_, Some(_), Some(_)) => Cause::LiveTensors,
            _ => Cause::Unknown,
        }
    }

    pub(crate) fn cause(&self, sign: Sign) -> Cause {
        match sign {
            Sign::Allocator => self.gpu_cause(),
            Sign::Mps => self.mps_cause(),
            Sign::HiddenByNvml | Sign::Runtime | Sign::Library | Sign::LibraryPerhaps => {
                Cause::Unknown
            }
            _ => Cause::HostMemory,
        }
    }

    pub(crate) fn ledger(&self) -> Option<Ledger> {
        let (outside, mut ledger) = (self.outside()?, Ledger::new(self.capacity?));
        let private = self.private_pools.unwrap_or(0).min(self.allocated?);
        ledger.add(Part::Tensors, "tensors", self.allocated? - private);
        ledger.add(Part::PrivatePools, "private pools (CUDA graphs)", private);
        ledger.add(Part::Idle, "reserved by PyTorch, but unallocated", self.unallocated());
        ledger.add(Part::Context, "this process's context and libraries", outside.own.unwrap_or(0));
        let plural = if outside.other_count == 1 { "process" } else { "processes" };
        ledger.add(
            Part::Process,
            format!("{} other {plural}", outside.other_count),
            outside.others,
        );
        ledger.add(Part::Free, "free", self.free?);
        Some(ledger.close(match outside.own {
            Some(_) => "the driver, and processes that the message omits",
            None => "outside the allocator: context, driver, display, other programs",
        }))
    }
}
