//! The data of the C interface.

use vramp_pool::{Block, Gauge, Measure, Stats};

use crate::pools::VrampPool;

/// Statistics have a row for each of these: allocated blocks, allocated bytes, active blocks,
/// active bytes, requested bytes, held bytes, and the driver's allocations.
pub const VRAMP_MEASURES: usize = 7;

/// The size of the handle by which another process opens a block.
pub const VRAMP_HANDLE_BYTES: usize = 48;

/// How many of a thread's last allocations are taken to include a convolution's operands.
pub const VRAMP_RECENT_BLOCKS: usize = 8;

/// After anything but `Ok`, `vramp_message` says what went wrong.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VrampStatus {
    Ok,
    OutOfMemory,
    UnknownAddress,
    Failed,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct VrampBlock {
    pub address: u64,
    pub size: u64,
    pub requested: u64,
    pub stream: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct VrampGauge {
    pub current: u64,
    pub peak: u64,
    pub added: u64,
    pub removed: u64,
}

#[repr(C)]
pub struct VrampStats {
    /// For each measure: all blocks, small ones, large ones. PyTorch's allocator is counted in.
    pub gauges: [[VrampGauge; 3]; VRAMP_MEASURES],
    pub pages_created: u64,
    pub pages_released: u64,
    pub pages_moved: u64,
    pub retries: u64,
    pub synchronizations: u64,
    pub failures: u64,
    pub capacity: u64,
}

/// What PyTorch's allocator has on a GPU now. For each measure: small blocks, large ones.
#[repr(C)]
pub struct VrampOutside {
    pub current: [[u64; 2]; VRAMP_MEASURES],
}

/// Where a tensor's data is.
#[repr(C)]
#[derive(Default)]
pub struct VrampTensor {
    /// Null unless its storage owns one of that pool's blocks.
    pub pool: Option<&'static VrampPool>,
    pub storage: u64,
    pub address: u64,
}

/// What paging needs from c10. None of these throws, takes a lock or the GIL, or calls the runtime.
#[repr(C)]
pub struct VrampStorages {
    /// Takes the address of a live `TensorImpl`.
    pub describe: extern "C" fn(tensor: u64) -> VrampTensor,
    /// The address of the storage's block if exactly `holders` tensors refer to it, and else 0.
    pub block_if_held_by: extern "C" fn(storage: u64, holders: u32) -> u64,
    /// Makes the storage own another block, without freeing the one that it has.
    pub repoint: extern "C" fn(storage: u64, address: u64),
    /// The calling thread's.
    pub current_stream: extern "C" fn(gpu: u16) -> u64,
}

/// What a visitor is being shown.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum VrampItem {
    // Notes: what the pool did on its own.
    Backed,
    Unbacked,
    Reusable,
    // The layout: each segment, followed by its blocks.
    SmallSegment,
    LargeSegment,
    Allocated,
    Lent,
    Free,
}

impl From<Block> for VrampBlock {
    #[inline]
    fn from(Block { address, size, requested, stream }: Block) -> Self {
        VrampBlock { address, size, requested, stream }
    }
}

impl From<std::ops::Range<u64>> for VrampBlock {
    fn from(range: std::ops::Range<u64>) -> Self {
        VrampBlock { address: range.start, size: range.end - range.start, ..Default::default() }
    }
}

impl From<Gauge> for VrampGauge {
    fn from(Gauge { current, peak, added, removed }: Gauge) -> Self {
        VrampGauge { current, peak, added, removed }
    }
}

impl VrampStats {
    pub(crate) fn new(stats: &Stats, failures: u64, capacity: u64) -> Self {
        VrampStats {
            gauges: Measure::ALL.map(|measure| {
                let [small, large] = stats[measure].by_class;
                [stats[measure].all, small, large].map(VrampGauge::from)
            }),
            pages_created: stats.pages_created,
            pages_released: stats.pages_released,
            pages_moved: stats.pages_moved,
            retries: stats.retries,
            synchronizations: stats.synchronizations,
            failures,
            capacity,
        }
    }
}
