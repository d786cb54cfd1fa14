//! What the pool did on its own, for callers that keep a history.
//!
//! Pages come and go one at a time, and a history wants them in runs. Read in order, the notes must
//! still tell each page's story as it happened, and never show more backed than there was.

use std::ops::Range;

use crate::blocks::Block;
use crate::units::PAGE;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Backed(Range<u64>),
    Unbacked(Range<u64>),
    /// A freed block became reusable.
    Reusable(Block),
}

/// Notes that a page arrived at `address`.
pub(crate) fn arrival(notes: &mut Vec<Note>, address: u64) {
    let is_added = match &mut notes[..] {
        [.., Note::Backed(run)] => extend(run, address),
        _ => false,
    };
    if !is_added {
        notes.push(Note::Backed(address..address + PAGE));
    }
}

/// Notes that a page left `address`.
pub(crate) fn departure(notes: &mut Vec<Note>, address: u64) {
    let is_added = match &mut notes[..] {
        [.., Note::Unbacked(run)] => extend(run, address),
        // A move alternates between two runs. Dating a departure earlier can't raise the total.
        [.., Note::Unbacked(run), Note::Backed(since)] => {
            !since.contains(&address) && extend(run, address)
        }
        _ => false,
    };
    if !is_added {
        notes.push(Note::Unbacked(address..address + PAGE));
    }
}

/// Returns false if the page does not adjoin the run.
fn extend(run: &mut Range<u64>, address: u64) -> bool {
    let adjoins = address == run.end || address + PAGE == run.start;
    if adjoins {
        *run = run.start.min(address)..run.end.max(address + PAGE);
    }
    adjoins
}

#[cfg(test)]
mod tests {
    use super::Note::{Backed, Unbacked};
    use super::*;

    fn pages(range: Range<u64>) -> Range<u64> {
        range.start * PAGE..range.end * PAGE
    }

    fn notes_of(moves: &[(u64, u64)]) -> Vec<Note> {
        let mut notes = Vec::new();
        for (from, to) in moves {
            departure(&mut notes, from * PAGE);
            arrival(&mut notes, to * PAGE);
        }
        notes
    }

    #[test]
    fn each_moved_run_leaves_before_it_arrives() {
        let notes = notes_of(&[(0, 20), (1, 21), (5, 22), (6, 23)]);
        let (first, second) = (Backed(pages(20..22)), Backed(pages(22..24)));
        assert_eq!(notes, [Unbacked(pages(0..2)), first, Unbacked(pages(5..7)), second]);
    }

    #[test]
    fn a_page_that_moves_twice_arrives_before_it_leaves() {
        let notes = notes_of(&[(0, 1), (1, 9)]);
        let (first, second) = (Backed(pages(1..2)), Backed(pages(9..10)));
        assert_eq!(notes, [Unbacked(pages(0..1)), first, Unbacked(pages(1..2)), second]);
    }
}
