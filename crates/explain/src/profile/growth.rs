//! What outlives its step: tensors that linger into the next one, and leaks.

use std::cmp::Reverse;

use serde::Serialize;

use super::lives::Lives;
use super::sites::{Site, Sites};
use super::{Share, largest};

/// A line leaks if blocks from this many different steps are still live. Fewer may be a prefetched
/// batch, or last step's loss.
const LEAKING_STEPS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Leak {
    #[serde(flatten)]
    pub site: Site,
    /// All that it has leaked by the end of the last step.
    pub bytes: u64,
    pub blocks: u64,
    pub bytes_per_step: u64,
}

/// The blocks of one stack that were still live at the end of the last step.
#[derive(Clone, Copy, Default)]
struct Survivors {
    bytes: u64,
    blocks: u64,
    steps: usize,
    first_step: usize,
    last_step: usize,
    first_step_bytes: u64,
    /// The most steps that any freed block lasted. A bounded queue frees its oldest.
    longest_finished: usize,
}

/// Returns the leaks, and the bytes per step that linger from each line, largest first.
pub(super) fn find(lives: &Lives, sites: &Sites) -> (Vec<Leak>, Vec<Share>) {
    let Some(&end) = lives.step_ends.last() else { return Default::default() };
    let steps = lives.step_ends.len();
    let mut survivors = vec![Survivors::default(); sites.of_stack.len()];
    let mut lingering = vec![(0, 0); sites.all.len()];
    for block in lives.blocks().skip(lives.trace.earlier_blocks).take_while(|b| b.life.born < end) {
        let (born, of_stack) =
            (lives.step_of(block.life.born), &mut survivors[block.stack as usize]);
        if block.life.covers(end) {
            of_stack.add(born, block.bytes);
        } else if block.life.freed > lives.step_ends[born] {
            let lasted = lives.step_of(block.life.freed) - born;
            of_stack.longest_finished = of_stack.longest_finished.max(lasted);
            if lasted == 1 && block.life.covers(lives.peaks[born + 1].position) {
                let (bytes, blocks) = &mut lingering[sites.of_stack[block.stack as usize] as usize];
                (*bytes, *blocks) = (block.bytes.saturating_add(*bytes), *blocks + 1);
            }
        }
    }

    let mut leaks: Vec<Option<Leak>> = vec![None; sites.all.len()];
    for (stack, found) in survivors.iter().enumerate().filter(|(_, found)| found.is_leak(steps)) {
        let site = sites.of_stack[stack] as usize;
        let empty =
            || Leak { site: sites.all[site].clone(), bytes: 0, blocks: 0, bytes_per_step: 0 };
        let leak = leaks[site].get_or_insert_with(empty);
        leak.bytes += found.bytes;
        leak.blocks += found.blocks;
        leak.bytes_per_step +=
            (found.bytes - found.first_step_bytes) / (found.last_step - found.first_step) as u64;
    }
    let mut leaks: Vec<Leak> = leaks.into_iter().flatten().collect();
    leaks.sort_by_key(|leak| Reverse(leak.bytes));

    let crossings = steps.saturating_sub(1).max(1) as u64;
    let per_step = lingering
        .into_iter()
        .map(|(bytes, blocks): (u64, u64)| (bytes / crossings, blocks.div_ceil(crossings)));
    (leaks, largest(sites, per_step))
}

impl Survivors {
    fn add(&mut self, step: usize, bytes: u64) {
        if self.blocks == 0 {
            self.first_step = step;
        }
        self.steps += usize::from(self.blocks == 0 || step != self.last_step);
        self.first_step_bytes += if step == self.first_step { bytes } else { 0 };
        (self.bytes, self.blocks, self.last_step) = (self.bytes + bytes, self.blocks + 1, step);
    }

    fn is_leak(&self, steps: usize) -> bool {
        // State that is made lazily, such as an optimizer's for each expert, stops growing.
        let usual_gap = (self.last_step - self.first_step) / self.steps.saturating_sub(1).max(1);
        let still_growing = steps - self.last_step <= 2 * usual_gap;
        // Its oldest block must also have outlasted, by far, any that was freed in the end.
        let outlasts = steps - self.first_step > 2 * self.longest_finished;
        self.steps >= LEAKING_STEPS && still_growing && outlasts
    }
}
