//! What both a job and its launcher need from Linux. It knows no GPU.

pub mod channel;
pub mod memory;
pub mod process;
pub mod spare;
