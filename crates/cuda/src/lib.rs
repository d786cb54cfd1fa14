//! The CUDA driver, loaded at run time, so that building needs no toolkit.
//!
//! Every `unsafe` block here is one driver call. Unless its comment says more, it is sound because
//! [`Driver`] proves that the library is loaded, and each pointer passed is to a live local.
//! Handles and device addresses are numbers that the driver checks for itself.
#![allow(unsafe_code)]

mod device;
mod driver;
mod memory;
mod nvml;
mod ring;
mod stalls;
mod strip;

pub use device::CudaDevice;
pub use driver::{Driver, Unavailable};
pub use nvml::Usage;
pub use ring::{Ring, Slot};
pub use strip::Strip;
