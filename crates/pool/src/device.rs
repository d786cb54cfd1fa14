//! What the pool needs from a GPU.

use std::time::Duration;

/// A device's ordinal within the process.
pub type Gpu = u16;

/// One physical page of [`PAGE`](crate::PAGE) bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

/// A queue of GPU work. Every GPU's default stream has id 0, so the id alone is ambiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Stream {
    pub gpu: Gpu,
    pub id: u64,
}

/// A point in submitted work. Not `Copy`: it goes back through [`Device::recycle`] exactly once.
#[derive(Debug, PartialEq, Eq)]
pub struct Event {
    pub gpu: Gpu,
    pub id: u64,
}

/// A driver call that failed, and so changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DriverError {
    #[error("out of memory")]
    OutOfMemory,
    #[error("{message} (from {call})")]
    Failed { call: &'static str, message: String },
}

/// The driver's primitives. No call but `synchronize` waits for GPU work, and none protects work
/// in flight: the preconditions below are the caller's to keep.
pub trait Device {
    fn gpu(&self) -> Gpu;

    /// The card's total memory, in bytes.
    fn capacity(&self) -> u64;

    /// An upper bound on the bytes that `create` could supply now.
    fn available(&mut self) -> Result<u64, DriverError>;

    /// Reserves page-aligned addresses for the life of the device, and returns the first.
    fn reserve_addresses(&mut self, bytes: u64) -> Result<u64, DriverError>;

    fn create(&mut self) -> Result<Handle, DriverError>;

    /// Requires that the page is mapped nowhere.
    fn release(&mut self, page: Handle) -> Result<(), DriverError>;

    /// Requires a reserved, page-aligned, unmapped address. A page may be mapped at several.
    fn map(&mut self, address: u64, page: Handle) -> Result<(), DriverError>;

    /// Lets `gpu` read and write through one mapping. A new mapping admits nobody.
    fn grant(&mut self, address: u64, gpu: Gpu) -> Result<(), DriverError>;

    /// Requires that no unfinished work uses the address.
    fn unmap(&mut self, address: u64) -> Result<(), DriverError>;

    /// Whether the stream is being captured into a graph. While any stream is, `record`,
    /// `record_all`, `is_done` and `synchronize` are illegal: they would ruin the capture.
    fn is_capturing(&mut self, stream: Stream) -> Result<bool, DriverError>;

    /// An event that is done once the work submitted to `stream` so far has finished.
    fn record(&mut self, stream: Stream) -> Result<Event, DriverError>;

    /// The same for every stream of `gpu`, or `None` if the driver is too old to offer it.
    fn record_all(&mut self, gpu: Gpu) -> Result<Option<Event>, DriverError>;

    fn is_done(&mut self, event: &Event) -> Result<bool, DriverError>;

    fn recycle(&mut self, event: Event);

    /// Waits for all work submitted to `gpu` so far.
    fn synchronize(&mut self, gpu: Gpu) -> Result<(), DriverError>;

    /// A monotonic clock, for weighing what driver calls cost the program.
    fn now(&self) -> Duration;

    /// Lets a few microseconds pass between polls.
    fn pause(&mut self, time: Duration);
}
