//! When each block lived, and when each step peaked.

use vramp_trace::{Event, Trace};

/// Positions are indices into the trace's events.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub born: u32,
    /// `u32::MAX` if it was never freed.
    pub freed: u32,
}

impl Life {
    pub fn covers(self, position: u32) -> bool {
        self.born <= position && position < self.freed
    }
}

/// The highest point of live memory in some stretch of the trace.
#[derive(Clone, Copy, Default)]
pub(super) struct Peak {
    pub position: u32,
    pub bytes: u64,
}

pub(super) struct Block {
    pub life: Life,
    pub bytes: u64,
    pub stack: u32,
}

pub(super) struct Lives<'a> {
    pub trace: &'a Trace,
    lives: Vec<Life>,
    /// The position of the end of each completed step.
    pub step_ends: Vec<u32>,
    /// One for each completed step, and one for whatever follows the last.
    pub peaks: Vec<Peak>,
}

impl<'a> Lives<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let mut this = Lives { trace, lives: Vec::new(), step_ends: Vec::new(), peaks: Vec::new() };
        let (mut live, mut peak) = (0, Peak::default());
        for (position, event) in (0..).zip(&trace.events) {
            match *event {
                Event::Alloc { bytes, .. } => {
                    this.lives.push(Life { born: position, freed: u32::MAX });
                    live += bytes;
                    if live > peak.bytes {
                        peak = Peak { position, bytes: live };
                    }
                }
                Event::Free { block } => {
                    this.lives[block as usize].freed = position;
                    live -= this.block(block).bytes;
                }
                Event::Step => {
                    this.step_ends.push(position);
                    // What the step before left behind is not this one's peak until it adds to it.
                    this.peaks.push(std::mem::replace(&mut peak, Peak { position, bytes: 0 }));
                }
            }
        }
        this.peaks.push(peak);
        this
    }

    pub fn block(&self, number: u32) -> Block {
        let life = self.lives[number as usize];
        let Event::Alloc { bytes, stack, .. } = self.trace.events[life.born as usize] else {
            unreachable!("a life starts at an allocation");
        };
        Block { life, bytes, stack }
    }

    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        (0..self.lives.len() as u32).map(|number| self.block(number))
    }

    pub fn live_at(&self, position: u32) -> impl Iterator<Item = Block> {
        let numbers = (0..).zip(&self.lives).filter(move |(_, life)| life.covers(position));
        numbers.map(|(number, _)| self.block(number))
    }

    pub fn step_of(&self, position: u32) -> usize {
        self.step_ends.partition_point(|&end| end < position)
    }
}
