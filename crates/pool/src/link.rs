//! What paging needs from a GPU, beyond what a pool does.

use std::time::Duration;

use crate::device::{Device, DriverError, Event, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToCard,
    ToHost,
}

/// An event that keeps the time. It goes back through [`Link::recycle_timestamp`] exactly once.
#[derive(Debug)]
pub struct Timestamp(pub u64);

/// A GPU that can copy between any two of its pools' addresses. No call waits for GPU work.
pub trait Link: Device {
    /// The stream for copies in one direction. Nothing else uses it.
    fn copy_stream(&mut self, direction: Direction) -> Result<Stream, DriverError>;

    /// Makes later work on `stream` wait for `event`, which may then be recycled.
    fn wait(&mut self, stream: Stream, event: &Event) -> Result<(), DriverError>;

    /// Requires that the two ranges don't overlap.
    fn copy(&mut self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<(), DriverError>;

    fn timestamp(&mut self, stream: Stream) -> Result<Timestamp, DriverError>;

    /// `None` until the GPU has reached both.
    fn elapsed(
        &mut self,
        from: &Timestamp,
        to: &Timestamp,
    ) -> Result<Option<Duration>, DriverError>;

    fn recycle_timestamp(&mut self, timestamp: Timestamp);
}
