//! Finding a program's steps in a trace that does not mark them.

use rustc_hash::FxHashMap;

use crate::model::{Event, Trace};
use crate::stacks::NO_STACK;

/// Inserts a step before each of these ascending positions, in place.
pub(crate) fn insert(events: &mut Vec<Event>, positions: &[usize]) {
    let mut end = events.len();
    events.reserve_exact(positions.len());
    events.resize(end + positions.len(), Event::Step);
    for (before, &position) in positions.iter().enumerate().rev() {
        events.copy_within(position..end, position + before + 1);
        events[position + before] = Event::Step;
        end = position;
    }
}

/// The allocations made with one stack. Those in an inner loop come in bursts, so they are uneven.
#[derive(Clone, Copy, Default)]
struct Rhythm {
    count: usize,
    first: usize,
    last: usize,
    shortest_gap: usize,
}

/// Marks the steps of a loop, and returns whether there is one.
///
/// A stack that allocates once in each step recurs evenly through most of the trace. The count that
/// most such stacks share is the number of steps, and the first of them to occur starts each step.
pub(crate) fn infer(trace: &mut Trace, stack_count: usize) -> bool {
    let stacks = || {
        let events = trace.events.iter().enumerate().skip(trace.earlier_blocks);
        events.filter_map(|(at, event)| match *event {
            Event::Alloc { stack, .. } if stack != NO_STACK => Some((at, stack as usize)),
            _ => None,
        })
    };
    let mut rhythms = vec![Rhythm { shortest_gap: usize::MAX, ..Rhythm::default() }; stack_count];
    for (at, stack) in stacks() {
        let rhythm = &mut rhythms[stack];
        if rhythm.count == 0 {
            rhythm.first = at;
        } else {
            rhythm.shortest_gap = rhythm.shortest_gap.min(at - rhythm.last);
        }
        (rhythm.count, rhythm.last) = (rhythm.count + 1, at);
    }
    let length = trace.events.len() - trace.earlier_blocks;
    let is_steady = |rhythm: &Rhythm| {
        let span = rhythm.last - rhythm.first;
        rhythm.count >= 3
            && span >= length / 3
            && 4 * rhythm.shortest_gap * (rhythm.count - 1) >= span
    };
    let mut votes = FxHashMap::<usize, usize>::default();
    for rhythm in rhythms.iter().filter(|rhythm| is_steady(rhythm)) {
        *votes.entry(rhythm.count).or_default() += 1;
    }
    // Of counts with equal votes, the smaller is the outer loop.
    let elected = votes.into_iter().max_by_key(|&(count, votes)| (votes, usize::MAX - count));
    let Some((count, _)) = elected else { return false };
    let leaders = rhythms.iter().enumerate().filter(|(_, r)| r.count == count && is_steady(r));
    let leader = leaders.min_by_key(|(_, rhythm)| rhythm.first).map(|(stack, _)| stack);
    let starts = stacks().filter(|&(_, stack)| Some(stack) == leader).map(|(at, _)| at);
    let ends: Vec<usize> = starts.skip(1).chain([trace.events.len()]).collect();
    insert(&mut trace.events, &ends);
    true
}
