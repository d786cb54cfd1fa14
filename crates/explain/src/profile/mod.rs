//! What a snapshot or a recording says about one GPU.

mod charts;
mod growth;
mod lives;
mod sites;

use std::cmp::Reverse;

use serde::Serialize;
use vramp_trace::{History, Profile};

pub(crate) use charts::Charts;
pub use growth::Leak;
use lives::Lives;
pub use sites::{Share, Site};
use sites::{Sites, largest};

/// A step stands out if it peaks more than one part in this many above the typical one.
const STANDS_OUT: u64 = 50;

/// How the step with the highest peak differs from the one with the median peak.
#[derive(Debug, Serialize)]
pub struct Excess {
    pub typical_peak_bytes: u64,
    /// Where the excess is mostly the same tensors grown larger, as with a larger batch: how much.
    pub larger_by: Option<f64>,
    /// What each line had beyond the typical step's. `blocks` counts the additional ones.
    pub sites: Vec<Share>,
}

#[derive(Debug, Serialize)]
pub struct Device {
    pub file: String,
    pub rank: Option<u32>,
    pub index: u16,
    pub reserved_bytes: u64,
    pub allocated_bytes: u64,
    pub peak_live_bytes: u64,
    pub peak_reserved_bytes: Option<u64>,
    /// Zero if the file holds only the final state.
    pub events: usize,
    pub steps: usize,
    pub steps_inferred: bool,
    pub cut_off: bool,
    /// Counted from 0. It equals `steps` for a peak after the last completed one.
    pub peak_step: Option<usize>,
    pub at_peak: Vec<Share>,
    pub excess: Option<Excess>,
    /// Bytes from one step that are still live at the peak of the next, on average.
    pub lingering: Vec<Share>,
    pub leaks: Vec<Leak>,
    #[serde(skip)]
    pub(crate) charts: Charts,
}

pub(crate) fn analyse(file: &str, profile: &Profile) -> Vec<Device> {
    let sites = Sites::new(&profile.stacks);
    profile.histories.iter().map(|history| analyse_gpu(file, profile, history, &sites)).collect()
}

fn analyse_gpu(file: &str, profile: &Profile, history: &History, sites: &Sites) -> Device {
    let lives = Lives::new(&history.trace);
    let steps = lives.step_ends.len();
    let highest = (0..=steps).min_by_key(|&step| Reverse(lives.peaks[step].bytes)).unwrap_or(0);
    let peak = lives.peaks[highest].position;
    let at_peak = largest(sites, by_site(sites, by_stack(&lives, sites, peak)));
    let banded: Vec<usize> = at_peak.iter().take(charts::BANDS).map(|share| share.place).collect();
    let (leaks, mut lingering) = growth::find(&lives, sites);
    lingering.retain(|share| share.bytes >= history.trace.peak_live_bytes / 200);
    Device {
        file: file.into(),
        rank: profile.rank,
        index: history.gpu,
        reserved_bytes: history.reserved_bytes,
        allocated_bytes: history.allocated_bytes,
        peak_live_bytes: history.trace.peak_live_bytes,
        peak_reserved_bytes: history.peak_reserved_bytes,
        events: history.trace.events.len() - history.trace.earlier_blocks,
        steps,
        steps_inferred: history.inferred_steps,
        cut_off: profile.cut_off,
        peak_step: (steps > 0).then_some(highest),
        excess: excess(&lives, sites, highest),
        charts: charts::draw(&lives, sites, &profile.stacks, &banded, peak),
        at_peak,
        lingering,
        leaks,
    }
}

/// The bytes and blocks that each stack has live at a position.
fn by_stack(lives: &Lives, sites: &Sites, position: u32) -> Vec<(u64, u64)> {
    let mut totals = vec![(0, 0); sites.of_stack.len()];
    for block in lives.live_at(position) {
        let (bytes, blocks) = &mut totals[block.stack as usize];
        (*bytes, *blocks) = (*bytes + block.bytes, *blocks + 1);
    }
    totals
}

fn by_site(sites: &Sites, by_stack: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
    let mut totals = vec![(0, 0); sites.all.len()];
    for (&site, (bytes, blocks)) in sites.of_stack.iter().zip(by_stack) {
        let total = &mut totals[site as usize];
        *total = (total.0 + bytes, total.1 + blocks);
    }
    totals
}

fn excess(lives: &Lives, sites: &Sites, highest: usize) -> Option<Excess> {
    let mut others: Vec<_> = (0..lives.step_ends.len()).filter(|&step| step != highest).collect();
    others.sort_by_key(|&step| lives.peaks[step].bytes);
    let (typical, peak) = (lives.peaks[*others.get(others.len() / 2)?], lives.peaks[highest]);
    let extra = peak.bytes - typical.bytes;
    if extra <= typical.bytes / STANDS_OUT {
        return None;
    }
    let [then, usually] = [peak, typical].map(|peak| by_stack(lives, sites, peak.position));
    let grown = then
        .iter()
        .zip(&usually)
        .filter(|(then, usually)| then.1 == usually.1 && then.0 > usually.0);
    let (grown_to, grown_from) =
        grown.fold((0, 0), |sum, (then, usually)| (sum.0 + then.0, sum.1 + usually.0));
    let [then, usually] = [then, usually].map(|totals| by_site(sites, totals));
    let beyond =
        then.iter().zip(usually).map(|(a, b)| (a.0.saturating_sub(b.0), a.1.saturating_sub(b.1)));
    Some(Excess {
        typical_peak_bytes: typical.bytes,
        larger_by: (grown_from > 0 && 2 * (grown_to - grown_from) > extra)
            .then(|| grown_to as f64 / grown_from as f64),
        sites: largest(sites, beyond),
    })
}
