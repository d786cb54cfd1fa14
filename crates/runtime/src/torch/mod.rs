//! What paging knows of PyTorch: its storages, its operators, and its extensions.

pub(crate) mod foreign;
pub(crate) mod operators;
pub(crate) mod replays;
pub(crate) mod storages;
