//! What vramp tells people about memory: plain data first, and text, JSON and HTML made from it.
#![forbid(unsafe_code)]

mod advice;
mod failure;
pub mod host;
mod html;
mod ledger;
mod log;
mod profile;
mod replay;
mod report;
mod shortage;
pub mod status;
mod text;

pub use failure::{Cause, Figures, Kind};
pub use ledger::{Entry, Ledger, Part};
pub use log::Failure;
pub use profile::{Device, Leak, Site};
pub use replay::{Replay, replay};
pub use report::{Report, Unreadable};
pub use shortage::{Card, HostMemory, Neighbour, Relation, Shortage};
