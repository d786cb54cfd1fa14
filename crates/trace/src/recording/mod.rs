//! vramp's own recordings. `docs/formats.md` specifies them.

#[cfg(target_os = "linux")]
pub mod folder;
mod format;
mod reader;
mod writer;

pub use format::{MAGIC, StepSource, VERSION};
pub(crate) use reader::read;
pub use writer::Writer;
