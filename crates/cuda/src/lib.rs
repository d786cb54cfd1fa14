//! The CUDA driver, loaded at run time, so that building needs no toolkit.
//!
//! Every `unsafe` block here is one driver call. Unless its comment says more, it is sound because
//! [`Driver`] proves that the library is loaded, and each pointer passed is to a live local.
//! The driver checks pages and device addresses for itself. It dereferences streams and events, so
//! those arrive only as the pool's `Stream` and `Event`, which name live ones.
#![allow(unsafe_code)]

mod device;
mod driver;
mod host;
mod mapped_range;
mod memory;
mod nvml;
mod staging;
mod sys;

pub use device::CudaDevice;
pub use driver::{Driver, Unavailable};
pub use mapped_range::MappedRange;
pub use nvml::Usage;
pub use staging::{Slot, StagingBuffers};
