//! The message of an out-of-memory error.

use std::fmt;

use crate::Size;

/// The state of one GPU when an allocation failed. All figures are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shortage {
    pub gpu: u16,
    pub requested: u64,
    pub capacity: u64,
    pub free: u64,
    pub cap: Option<u64>,
    /// Held by the pool and by private pools together.
    pub held: u64,
    /// The part of `held` that tensors use.
    pub allocated: u64,
    /// The part of `held` that is whole idle pages, which the request could have used.
    pub idle: u64,
}

impl fmt::Display for Shortage {
    /// Opens with PyTorch's own sentences, which batch-size finders and log parsers look for.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "CUDA out of memory. Tried to allocate {}. GPU {} has a total capacity of {} of which \
             {} is free. ",
            Size(self.requested),
            self.gpu,
            Size(self.capacity),
            Size(self.free),
        )?;
        if let Some(cap) = self.cap {
            write!(f, "{} allowed; ", Size(cap))?;
        }
        let room = self.cap.map_or(self.free, |cap| self.free.min(cap.saturating_sub(self.held)));
        write!(
            f,
            "Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but \
             unallocated. vramp could offer this request {} in all.",
            Size(self.allocated),
            Size(self.held.saturating_sub(self.allocated)),
            Size(self.idle + room),
        )
    }
}
