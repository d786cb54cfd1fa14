//! What a reader of the pool's notes, such as a snapshot's history, believes to be backed.

use std::collections::BTreeSet;
use std::ops::Range;

use vramp_pool::{Device, Note, PAGE, Pool};

/// The addresses of the backed pages.
#[derive(Default)]
pub struct Mirror(BTreeSet<u64>);

impl Mirror {
    /// Takes the pool's notes, which must make sense in their order and end at the truth. Returns
    /// the most bytes that they ever showed as backed.
    pub fn catch_up(&mut self, pool: &mut Pool<impl Device>) -> u64 {
        let pages = |range: Range<u64>| range.step_by(PAGE as usize);
        let mut most = self.0.len();
        for note in pool.take_notes() {
            let makes_sense = match note.clone() {
                Note::Backed(range) => pages(range).all(|at| self.0.insert(at)),
                Note::Unbacked(range) => pages(range).all(|at| self.0.remove(&at)),
                Note::Reusable(block) => self.0.contains(&(block.address / PAGE * PAGE)),
            };
            assert!(makes_sense, "{note:x?} is out of order");
            most = most.max(self.0.len());
        }
        let segments = pool.segments().into_iter();
        assert_eq!(self.0, segments.flat_map(|segment| pages(segment.addresses)).collect());
        most as u64 * PAGE
    }
}
