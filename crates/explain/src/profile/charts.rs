//! The data behind the page's timeline and flame graph. Both are bounded, whatever the trace.

use std::collections::BTreeMap;

use serde::Serialize;
use vramp_trace::{Event, Stacks};

use super::lives::Lives;
use super::sites::{Sites, is_python};

const SAMPLES: usize = 8000;
pub(super) const BANDS: usize = 7;
/// A frame with less than one part in this many of the peak is too thin to see.
const THINNEST: u64 = 1000;
const DEEPEST: usize = 200;

#[derive(Debug, Default, Serialize)]
pub struct Charts {
    /// The lines that have a band of their own. One more band holds the rest.
    bands: Vec<String>,
    /// For each stretch of events, at its highest point: its step, and each band's bytes.
    samples: Vec<(usize, Vec<u64>)>,
    /// The peak's call tree in preorder: depth, bytes, and the frame.
    flame: Vec<(usize, u64, String)>,
}

/// `banded` are the places in `sites.all` of the lines that get a band.
pub(super) fn draw(
    lives: &Lives,
    sites: &Sites,
    stacks: &Stacks,
    banded: &[usize],
    peak: u32,
) -> Charts {
    let mut band_of_site = vec![banded.len(); sites.all.len()];
    banded.iter().enumerate().for_each(|(band, &site)| band_of_site[site] = band);
    let band = |stack: u32| band_of_site[sites.of_stack[stack as usize] as usize];

    let mut charts = Charts::default();
    charts.bands.extend(banded.iter().map(|&site| sites.all[site].to_string()));
    let (mut levels, mut live, mut step) = ([0; BANDS + 1], 0, 0);
    let (earlier, events) = lives.trace.events.split_at(lives.trace.earlier_blocks);
    for stretch in [earlier].into_iter().chain(events.chunks(events.len().div_ceil(SAMPLES).max(1)))
    {
        let mut highest: Option<(u64, usize, [u64; BANDS + 1])> = None;
        for event in stretch {
            match *event {
                Event::Alloc { bytes, stack, .. } => {
                    (levels[band(stack)], live) = (levels[band(stack)] + bytes, live + bytes)
                }
                Event::Free { block } => {
                    let block = lives.block(block);
                    levels[band(block.stack)] -= block.bytes;
                    live -= block.bytes;
                }
                Event::Step => step += 1,
            }
            if highest.is_none_or(|(most, ..)| live > most) {
                highest = Some((live, step, levels));
            }
        }
        charts
            .samples
            .extend(highest.map(|(_, step, levels)| (step, levels[..=banded.len()].to_vec())));
    }

    let mut by_stack = BTreeMap::<u32, u64>::new();
    lives.live_at(peak).for_each(|block| *by_stack.entry(block.stack).or_default() += block.bytes);
    let path =
        |stack| stacks.stack(stack).iter().rev().copied().filter(|&id| is_python(stacks.frame(id)));
    let mut paths: Vec<(Vec<u32>, u64)> = by_stack
        .into_iter()
        .map(|(stack, bytes)| (path(stack).take(DEEPEST).collect(), bytes))
        .collect();
    paths.sort_unstable();
    branch(&mut charts.flame, stacks, &paths, 0, lives.trace.peak_live_bytes / THINNEST);
    charts
}

/// `paths` are sorted, and agree up to `depth`.
fn branch(
    flame: &mut Vec<(usize, u64, String)>,
    stacks: &Stacks,
    paths: &[(Vec<u32>, u64)],
    depth: usize,
    least: u64,
) {
    for group in paths.chunk_by(|a, b| a.0.get(depth) == b.0.get(depth)) {
        let bytes = group.iter().map(|(_, bytes)| bytes).sum();
        match group[0].0.get(depth).map(|&id| stacks.frame(id)) {
            Some(frame) if bytes > least => {
                flame.push((
                    depth,
                    bytes,
                    format!("{} ({}:{})", frame.function, frame.file, frame.line),
                ));
                branch(flame, stacks, group, depth + 1, least);
            }
            None if depth == 0 => flame.push((0, bytes, "no Python stack".into())),
            _ => {}
        }
    }
}
