//! The operators that the program has run, and the storages that each one used.

use std::collections::VecDeque;

/// Names one storage for its whole life. Ids rise with time, and are never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub u64);

/// An operator's number, counted from the first that was seen.
pub type Index = u64;

/// Older operators are forgotten. That is 32 batches of a large model, and about 40 MB.
const MOST_OPS: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Reads,
    Writes,
    Makes,
    /// The storage was freed after this operator, and before the next.
    Frees,
}

#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub id: Id,
    pub bytes: u64,
    pub effect: Effect,
    /// Which of the operator's tensors it is, counting its results after its arguments.
    pub position: u16,
    /// Above 0 if the storages that had this role in the last few periods differed in size.
    pub variation: u8,
    /// How many operators earlier and later the storage's other uses are, or 0.
    pub previous: u32,
    pub next: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Op {
    /// The same for every call of one operator.
    pub key: u64,
    /// Of GPU time. It is a guess until `samples` is above 0.
    pub micros: f32,
    pub samples: u8,
    /// Whether it is of a kind that can be called again, and how often recording it has failed.
    pub is_replayable: bool,
    pub refusals: u8,
    /// Bytes on the card that can't be paged: those that stay after it, and those that don't.
    pub fixed: u64,
    pub scratch: u64,
    /// The least id that had not been given out before it.
    pub next_id: Id,
    pub(super) first_use: u64,
}

#[derive(Default)]
pub struct History {
    ops: VecDeque<Op>,
    uses: VecDeque<Use>,
    forgotten_ops: u64,
    forgotten_uses: u64,
}

impl History {
    /// The index that the next operator will get.
    pub fn end(&self) -> Index {
        self.forgotten_ops + self.ops.len() as u64
    }

    pub fn op(&self, index: Index) -> Option<&Op> {
        self.ops.get(index.checked_sub(self.forgotten_ops)? as usize)
    }

    pub fn op_mut(&mut self, index: Index) -> Option<&mut Op> {
        self.ops.get_mut(index.checked_sub(self.forgotten_ops)? as usize)
    }

    fn span(&self, index: Index) -> std::ops::Range<usize> {
        let first = |index| Some((self.op(index)?.first_use - self.forgotten_uses) as usize);
        first(index).map_or(0..0, |start| start..first(index + 1).unwrap_or(self.uses.len()))
    }

    pub fn uses(&self, index: Index) -> impl Iterator<Item = &Use> + Clone {
        self.uses.range(self.span(index))
    }

    pub fn use_at(&self, index: Index, position: u16) -> Option<&Use> {
        self.uses(index).find(|used| used.position == position && used.effect != Effect::Frees)
    }

    pub fn push_op(&mut self, op: Op) {
        if self.ops.len() == MOST_OPS {
            let count = self.span(self.forgotten_ops).len();
            self.uses.drain(..count);
            self.ops.pop_front();
            self.forgotten_ops += 1;
            self.forgotten_uses += count as u64;
        }
        self.ops.push_back(Op { first_use: self.forgotten_uses + self.uses.len() as u64, ..op });
    }

    /// Adds a use to the last operator. `previous` is the one that used the storage before.
    pub fn push_use(&mut self, mut used: Use, previous: Option<Index>) {
        let Some(last) = self.end().checked_sub(1) else { return };
        if let Some(previous) = previous.filter(|&previous| previous < last) {
            used.previous = u32::try_from(last - previous).unwrap_or(0);
            let span = self.span(previous);
            for earlier in self.uses.range_mut(span).filter(|earlier| earlier.id == used.id) {
                earlier.next = used.previous;
            }
        }
        self.uses.push_back(used);
    }
}
