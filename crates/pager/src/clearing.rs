//! Clearing a range of backed addresses, for a request that no gap fits.
//!
//! The pool would map idle pages to the request. Under pressure that would happen in every step,
//! and copying a page within the card takes a fortieth of the time. So blocks make way instead: they
//! hop into gaps elsewhere, slide together, or leave the card. Costs are in microseconds.

use crate::costs::Costs;
use crate::plan::Id;

/// How many of the most promising ranges are worked out in full.
const CANDIDATES: usize = 8;

#[derive(Clone, Copy)]
pub enum Occupant {
    Nobody,
    /// Unbacked addresses, or a block that must stay.
    Barrier,
    Storage {
        id: Id,
        /// For how long its transfer would hold up a move.
        delay: f32,
        /// Infinite if it may not leave.
        eviction: f32,
    },
}

#[derive(Clone, Copy)]
pub struct Stretch {
    pub address: u64,
    pub len: u64,
    pub occupant: Occupant,
}

#[derive(Clone, Copy)]
pub enum Way {
    Evict,
    MoveTo(u64),
}

pub struct Clearing {
    pub cost: f32,
    /// Where the request goes, once the steps have been taken in order.
    pub address: u64,
    pub steps: Vec<(Id, Way)>,
}

/// The cheapest way to free `len` bytes in a row. `layout` covers the addresses in order.
pub fn cheapest(layout: &[Stretch], len: u64, costs: &Costs) -> Option<Clearing> {
    let ways = by_emptying(layout, len, costs).chain(by_sliding(layout, len, costs));
    ways.filter(|way| way.cost.is_finite()).min_by(|a, b| a.cost.total_cmp(&b.cost))
}

/// Each shortest run with no barrier in which `weight` adds up to `len`, and its sum of `cost`.
fn runs(
    layout: &[Stretch],
    len: u64,
    weight: impl Fn(&Stretch) -> u64,
    cost: impl Fn(&Stretch) -> f32,
) -> Vec<(f64, &[Stretch])> {
    let (mut found, mut first, mut bytes, mut sum) = (Vec::new(), 0, 0, 0.0);
    for (last, stretch) in layout.iter().enumerate() {
        if !cost(stretch).is_finite() {
            (first, bytes, sum) = (last + 1, 0, 0.0);
            continue;
        }
        (bytes, sum) = (bytes + weight(stretch), sum + f64::from(cost(stretch)));
        while bytes >= len {
            let (weight, cost) = (weight(&layout[first]), f64::from(cost(&layout[first])));
            if bytes - weight < len {
                found.push((sum, &layout[first..=last]));
            }
            (first, bytes, sum) = (first + 1, bytes - weight, sum - cost);
        }
    }
    found
}

fn gap(stretch: &Stretch) -> u64 {
    if let Occupant::Nobody = stretch.occupant { stretch.len } else { 0 }
}

/// Every storage in a range hops into a gap outside it, or leaves the card.
fn by_emptying<'a>(
    layout: &'a [Stretch],
    len: u64,
    costs: &'a Costs,
) -> impl Iterator<Item = Clearing> + 'a {
    let widest = layout.iter().map(gap).max().unwrap_or(0);
    let at_best = |stretch: &Stretch| match stretch.occupant {
        Occupant::Nobody => 0.0,
        Occupant::Barrier => f32::INFINITY,
        Occupant::Storage { eviction, .. } if stretch.len > widest => eviction,
        Occupant::Storage { delay, eviction, .. } => {
            eviction.min(delay + costs.copy_on_card(stretch.len, 1))
        }
    };
    let mut ranges = runs(layout, len, |stretch| stretch.len, at_best);
    ranges.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    ranges.into_iter().take(CANDIDATES).map(move |(_, range)| {
        let inside = range[0].address..=range[range.len() - 1].address;
        let outside =
            layout.iter().filter(|other| gap(other) > 0 && !inside.contains(&other.address));
        let mut gaps: Vec<Stretch> = outside.copied().collect();
        let mut largest_first = range.to_vec();
        largest_first.sort_by_key(|stretch| std::cmp::Reverse(stretch.len));
        let mut clearing = Clearing { cost: 0.0, address: range[0].address, steps: Vec::new() };
        for Stretch { len, occupant, .. } in largest_first {
            let Occupant::Storage { id, delay, eviction } = occupant else { continue };
            let hop = delay + costs.copy_on_card(len, 1);
            let fitting = gaps.iter_mut().filter(|gap| gap.len >= len && hop < eviction);
            let (cost, way) = match fitting.min_by_key(|gap| gap.len) {
                Some(gap) => {
                    (gap.address, gap.len) = (gap.address + len, gap.len - len);
                    (hop, Way::MoveTo(gap.address - len))
                }
                None => (eviction, Way::Evict),
            };
            clearing.cost += cost;
            clearing.steps.push((id, way));
        }
        clearing
    })
}

/// The storages between some gaps slide down, so that the gaps become one.
fn by_sliding(layout: &[Stretch], len: u64, costs: &Costs) -> Option<Clearing> {
    let cost = |stretch: &Stretch, pieces| match stretch.occupant {
        Occupant::Nobody => 0.0,
        Occupant::Barrier => f32::INFINITY,
        Occupant::Storage { delay, .. } => delay + costs.copy_on_card(stretch.len, pieces),
    };
    let mut ranges = runs(layout, len, gap, |stretch| cost(stretch, 1));
    ranges.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let slide = |(_, range): (f64, &[Stretch])| {
        let mut clearing = Clearing { cost: 0.0, address: range[0].address, steps: Vec::new() };
        for stretch in range {
            if let Occupant::Storage { id, .. } = stretch.occupant {
                // A range starts with a gap, so the distance is never 0.
                clearing.cost +=
                    cost(stretch, stretch.len.div_ceil(stretch.address - clearing.address));
                clearing.steps.push((id, Way::MoveTo(clearing.address)));
                clearing.address += stretch.len;
            }
        }
        clearing
    };
    ranges.into_iter().take(CANDIDATES).map(slide).min_by(|a, b| a.cost.total_cmp(&b.cost))
}
