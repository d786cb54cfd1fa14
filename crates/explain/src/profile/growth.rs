//! What outlives its step: tensors that linger into the next one, and leaks.

use std::cmp::Reverse;

use serde::Serialize;

use super::lives::Lives;
use super::sites::{Share, Site, Sites, largest};

/// A line leaks if blocks from this many different steps are still live. Fewer may be a prefetched
/// batch, or last step's loss.
const LEAKING_STEPS: usize = 3;
/// A line that has been quiet for this many of its usual gaps has stopped growing.
const QUIET_GAPS: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Leak {
    #[serde(flatten)]
    pub site: Site,
    /// All that it has leaked by the end of the last step.
    pub bytes: u64,
    pub blocks: u64,
    pub bytes_per_step: u64,
}

/// The blocks of one stack that are live at the end of the last step, and are older than any of
/// its blocks that was freed. A bounded queue frees its oldest, and so has none.
#[derive(Clone, Copy, Default)]
struct Survivors {
    bytes: u64,
    blocks: u64,
    /// How many different steps they are from.
    steps: usize,
    first_step: usize,
    second_last_step: usize,
    last_step: usize,
    first_step_bytes: u64,
    /// The most step ends that a freed block lived through.
    longest_finished: usize,
}

/// Returns the leaks, and the bytes per step that linger from each line, largest first.
pub(super) fn find(lives: &Lives, sites: &Sites) -> (Vec<Leak>, Vec<Share>) {
    let Some(&end) = lives.step_ends.last() else { return Default::default() };
    let steps = lives.step_ends.len();
    let blocks =
        || lives.blocks().skip(lives.trace.earlier_blocks).take_while(|b| b.life.born < end);
    let mut survivors = vec![Survivors::default(); sites.of_stack.len()];
    let mut lingering = vec![(0, 0); sites.all.len()];
    for block in blocks().filter(|block| !block.life.covers(end)) {
        let born = lives.step_of(block.life.born);
        if block.life.freed > lives.step_ends[born] {
            let lasted = lives.step_of(block.life.freed) - born;
            let longest = &mut survivors[block.stack as usize].longest_finished;
            *longest = lasted.max(*longest);
            if lasted == 1 && block.life.covers(lives.peaks[born + 1].position) {
                let (bytes, blocks) = &mut lingering[sites.of_stack[block.stack as usize] as usize];
                (*bytes, *blocks) = (block.bytes.saturating_add(*bytes), *blocks + 1);
            }
        }
    }
    for block in blocks().filter(|block| block.life.covers(end)) {
        let (born, of_stack) =
            (lives.step_of(block.life.born), &mut survivors[block.stack as usize]);
        if steps - born > of_stack.longest_finished {
            of_stack.add(born, block.bytes);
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
        if self.blocks == 0 || step != self.last_step {
            (self.steps, self.second_last_step) = (self.steps + 1, self.last_step);
        }
        self.first_step_bytes += if step == self.first_step { bytes } else { 0 };
        (self.bytes, self.blocks, self.last_step) = (self.bytes + bytes, self.blocks + 1, step);
    }

    /// State that is made lazily, such as a workspace for each stream, stops growing. The last
    /// survivor says nothing about that, since it may belong to a step that is still under way.
    fn is_leak(&self, steps: usize) -> bool {
        self.steps >= LEAKING_STEPS && {
            let usual_gap = (self.second_last_step - self.first_step).div_ceil(self.steps - 2);
            steps - self.second_last_step <= self.longest_finished + QUIET_GAPS * usual_gap
        }
    }
}
