//! Where a card's memory is, in entries that add up to its capacity.

use std::fmt;

use serde::Serialize;
use vramp_base::{Size, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Tensors,
    PrivatePools,
    PartlyUsed,
    Idle,
    /// Held for the job by its launcher, and not yet in any pool.
    Reserved,
    Context,
    Process,
    Driver,
    Unattributed,
    Free,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Entry {
    pub part: Part,
    pub label: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Ledger {
    pub capacity_bytes: u64,
    pub entries: Vec<Entry>,
}

impl Ledger {
    pub(crate) fn new(capacity_bytes: u64) -> Self {
        Ledger { capacity_bytes, entries: Vec::new() }
    }

    /// Figures are rounded, or read at different moments, so an entry gets at most what is left.
    pub(crate) fn add(&mut self, part: Part, label: impl Into<String>, bytes: u64) {
        let left = self.capacity_bytes - self.entries.iter().map(|entry| entry.bytes).sum::<u64>();
        let bytes = bytes.min(left);
        if bytes > 0 || matches!(part, Part::Tensors | Part::Free) {
            self.entries.push(Entry { part, label: label.into(), bytes });
        }
    }

    /// Gives whatever is left this label.
    pub(crate) fn close(mut self, label: &str) -> Self {
        self.add(Part::Unattributed, label, u64::MAX);
        self.entries.sort_by_key(|entry| entry.part);
        self
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Entry { label, bytes, .. } in &self.entries {
            let share = 100.0 * *bytes as f64 / self.capacity_bytes.max(1) as f64;
            writeln!(f, "{:>13} {share:>5.1}%  {}", Size(*bytes), printable(label))?;
        }
        write!(f, "{:>13} 100.0%  the card", Size(self.capacity_bytes))
    }
}
