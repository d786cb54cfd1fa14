//! What paging has done and cost, for the user.

use std::time::Duration;

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub to_host: u64,
    pub to_card: u64,
    /// Copied from one place on the card to another.
    pub compacted: u64,
    pub recomputed: u64,
    /// Operators that had to use host pages, at the link's speed.
    pub slow_operators: u64,
    /// The most that a large enough card would have held.
    pub needed: u64,
    /// The most that was pinned at once.
    pub pinned: u64,
    /// For how long the program's stream stood behind transfers and the mapping of pages,
    /// recomputed, or ran those operators.
    pub lost: Duration,
}

/// How a job runs once it has settled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    /// What it needs of a card, and what it has, in bytes.
    pub needed: u64,
    pub available: u64,
    /// Its time, as a multiple of what it would take with enough memory.
    pub slowdown: f64,
    /// The bytes that it fetches each second.
    pub fetch_rate: f64,
    pub uses_host_pages: bool,
    pub pinned: u64,
}
