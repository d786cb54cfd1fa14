//! From one message in a log to the failure that it shows.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::advice;
use crate::failure::{Cause, Figures, Kind, Sign};
use crate::ledger::Ledger;

/// One message in a log.
pub(crate) struct Sighting<'a> {
    pub sign: Sign,
    pub kind: Kind,
    pub figures: Figures,
    pub file: &'a str,
    pub line: u64,
    pub rank: Option<u32>,
}

impl Sighting<'_> {
    pub fn cause(&self) -> Cause {
        self.figures.cause(self.sign)
    }
}

/// A message and its repeats. The figures are the first one's.
#[derive(Debug, Serialize)]
pub struct Failure {
    pub kind: Kind,
    pub cause: Cause,
    pub bytes: Figures,
    pub summary: String,
    pub advice: Vec<String>,
    pub ledger: Option<Ledger>,
    pub file: String,
    pub line: u64,
    pub count: u64,
    pub ranks: BTreeSet<u32>,
}

impl Failure {
    const MOST_RANKS: usize = 100_000;

    pub(crate) fn new(sighting: Sighting) -> Self {
        let (cause, Sighting { sign, kind, mut figures, file, line, rank }) =
            (sighting.cause(), sighting);
        let has_whole_pool = figures.reserved.or(figures.reserved_unallocated).is_some();
        figures.outside_allocator = (figures.outside().filter(|_| has_whole_pool))
            .map(|outside| outside.own.unwrap_or(0) + outside.others + outside.unattributed);
        let (summary, advice) = advice::give(sign, kind, cause, &figures);
        let (ledger, ranks) = (figures.ledger(), rank.into_iter().collect());
        Failure {
            kind,
            cause,
            bytes: figures,
            summary,
            advice,
            ledger,
            file: file.into(),
            line,
            count: 1,
            ranks,
        }
    }

    /// Ranks rarely fail on the very same request, and a copy of a message is often cut short.
    pub(crate) fn is_repeated_by(&self, later: &Sighting, cause: Cause) -> bool {
        let (ours, theirs) = (self.bytes.requested, later.figures.requested);
        let same_request = ours == theirs || ours.is_none() || theirs.is_none();
        let other_rank =
            later.rank.is_some_and(|rank| !self.ranks.contains(&rank)) || later.file != self.file;
        let is_fragment = later.figures.capacity.is_none() && cause == Cause::Unknown;
        self.kind == later.kind
            && (self.cause == cause && (same_request || other_rank) || is_fragment && same_request)
    }

    pub(crate) fn repeat(&mut self, later: Sighting) {
        let mut ranks = std::mem::take(&mut self.ranks);
        ranks.extend(later.rank.filter(|_| ranks.len() < Self::MOST_RANKS));
        // NCCL names the failure on one line, and the size on the next.
        if self.bytes.requested.is_none() && later.figures.requested.is_some() {
            let file = std::mem::take(&mut self.file);
            *self = Failure { count: self.count, line: self.line, file, ..Failure::new(later) };
        }
        (self.count, self.ranks) = (self.count + 1, ranks);
    }
}
