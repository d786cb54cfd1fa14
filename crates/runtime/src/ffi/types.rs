//! The data of the C interface.

use vramp_pool::{Block, Gauge, Measure, Stats};

/// Statistics have a row for each of these: allocated blocks, allocated bytes, active blocks,
/// active bytes, requested bytes, held bytes, and the driver's allocations.
pub const VRAMP_MEASURES: usize = 7;

/// A block of up to this many bytes is never paged.
pub const VRAMP_LARGEST_SMALL: u64 = 1 << 20;
const _: () = assert!(VRAMP_LARGEST_SMALL == vramp_pool::LARGEST_SMALL);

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
pub struct VrampNativeStats {
    pub current: [[u64; 2]; VRAMP_MEASURES],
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
    Deferred,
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
