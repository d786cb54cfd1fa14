//! Choosing where a block goes when no backed extent fits it: the free window that is cheapest to
//! back. The search starts from a fixed number of extents, so its time does not grow with the pool.

use std::ops::Range;

use crate::extents::{Extents, FreeList, Id};
use crate::fences::Epoch;
use crate::pages::{Alias, Pages};
use crate::units::{Class, PAGE};

/// How many of the largest free extents, and of the closest-fitting holes, are tried. With one of
/// each, the traces make 4% more driver calls.
const SEEDS: usize = 16;
/// How many extents on each side of a seed are looked at. With none, the traces make 19% more calls.
const REACH: usize = 64;

// Relative cost of readying one page of a window, in the proportions of the driver's calls.
const BACKED: u64 = 0;
/// If no page ever returned, 118 of 400 jobs whose steps are all alike would still map pages after
/// twelve steps. None does.
const RETURNS: u64 = 1;
const VACANT: u64 = 30;
/// At the price of `VACANT`, random churn of blocks up to 200 MiB makes 15% more calls.
const DROPS_ALIAS: u64 = 50;

/// Added once for a window that may start a new island. Without it, T5 wastes 0.93%, and not 0.79%.
const ADJOINS_NO_BLOCK: u64 = 400;

/// A place for a block, and the work needed to back it.
pub(crate) struct Window {
    /// The block's offsets.
    pub block: Range<u64>,
    /// The block, widened to whole pages where it ends in a hole.
    pub span: Range<u64>,
    /// The extent in which the span starts.
    pub first: Id,
    /// Idle pages that are still mapped inside the span: (their home, that alias).
    pub returns: Vec<(u64, u64)>,
    /// Aliases of other pages, which must be dropped.
    pub drops: Vec<u64>,
    /// Pages of the span that need a page mapped, those in `drops` included.
    pub vacant: Vec<u64>,
}

/// A stretch of offsets with one cost a page.
struct Piece {
    range: Range<u64>,
    extent: Id,
    cost: u64,
    /// The whole cost of the pieces before it in its run.
    before: u64,
}

struct Candidate {
    cost: u64,
    start: u64,
    first: Id,
}

pub(crate) struct Search<'a> {
    pub extents: &'a mut Extents,
    pub pages: &'a Pages,
    pub settled: Epoch,
    pub list: FreeList,
    pub class: Class,
    pub len: u64,
    /// The block starts below this offset.
    pub ceiling: u64,
}

impl Search<'_> {
    /// The cheapest window near a few likely extents.
    pub fn run(mut self) -> Option<Window> {
        let (extents, class) = (&*self.extents, self.class);
        let is_low = |&id: &Id| extents[id].start < self.ceiling;
        let seeds: Vec<Id> = [self.list, FreeList::SETTLED]
            .into_iter()
            .flat_map(|list| extents.descending(list, class).filter(is_low).take(SEEDS))
            .chain(extents.ascending(FreeList::HOLES, class, self.len).filter(is_low).take(SEEDS))
            .collect();
        let mut candidates = Vec::new();
        let mut run = Vec::new();
        for seed in seeds {
            self.scan(seed, &mut run, &mut candidates);
        }
        candidates.extend(self.past_all_aliases());
        candidates.sort_unstable_by_key(|candidate| (candidate.cost, candidate.start));
        candidates.iter().find_map(|candidate| self.plan(candidate))
    }

    /// A window in the lowest gap that fits, even if that is above the ceiling.
    pub fn anywhere(mut self) -> Option<Window> {
        self.lowest_gap().or_else(|| Search { ceiling: u64::MAX, ..self }.lowest_gap())
    }

    /// Linear in the number of extents and aliases.
    fn lowest_gap(&mut self) -> Option<Window> {
        let (mut run, mut candidates) = (Vec::new(), Vec::new());
        for id in self.extents.in_order(self.class).collect::<Vec<_>>() {
            if self.extents[id].is_open_to(self.list) {
                self.price(id, 0..u64::MAX, &mut run, &mut candidates);
            } else {
                self.end_run(&mut run, &mut candidates);
            }
        }
        self.end_run(&mut run, &mut candidates);
        candidates.iter().find_map(|candidate| self.plan(candidate))
    }

    /// The window that starts at `start`, in the extent `first`, unless something is in its way.
    pub fn at(mut self, first: Id, start: u64) -> Option<Window> {
        let mut last = first;
        while self.extents[last].is_open_to(self.list) {
            if self.extents[last].end >= start + self.len {
                return self.plan(&Candidate { cost: 0, start, first });
            }
            last = self.extents[last].next?;
        }
        None
    }

    /// The part of the largest hole above its last alias, which nothing can obstruct. Without this
    /// candidate, T5 wastes 1.40%, and not 0.79%.
    fn past_all_aliases(&self) -> Option<Candidate> {
        let mut holes = self.extents.descending(FreeList::HOLES, self.class);
        let first = holes.find(|&id| self.extents[id].start < self.ceiling)?;
        let hole = self.extents[first];
        let last_alias = self.pages.aliases_in(hole.start..hole.end).next_back();
        let start = last_alias.map_or(hole.start, |(offset, _)| offset + PAGE);
        let cost = self.len.div_ceil(PAGE) * VACANT + ADJOINS_NO_BLOCK;
        (start < self.ceiling && start + self.len <= hole.end).then_some(Candidate {
            cost,
            start,
            first,
        })
    }

    /// Prices the windows near `seed`, and keeps the best of each unobstructed run.
    fn scan(&mut self, seed: Id, run: &mut Vec<Piece>, candidates: &mut Vec<Candidate>) {
        let start = self.extents[seed].start;
        let low = start.saturating_sub(self.len) / PAGE * PAGE;
        let high = (self.extents[seed].end.min(start + self.len) + self.len).next_multiple_of(PAGE);
        let mut first = seed;
        for _ in 0..REACH {
            match self.extents[first].prev.filter(|&id| self.is_open(id, low..high)) {
                Some(prev) => first = prev,
                None => break,
            }
        }
        let mut next = Some(first);
        for _ in 0..=2 * REACH {
            let Some(id) = next.filter(|&id| self.is_open(id, low..high)) else { break };
            next = self.extents[id].next;
            self.price(id, low..high, run, candidates);
        }
        self.end_run(run, candidates);
    }

    /// Adds an open extent to the run. Of a hole, only the part `within` counts.
    fn price(
        &mut self,
        id: Id,
        within: Range<u64>,
        run: &mut Vec<Piece>,
        candidates: &mut Vec<Candidate>,
    ) {
        let extent = self.extents[id];
        if !extent.is_hole() {
            return extend(run, id, extent.start..extent.end, BACKED);
        }
        let (mut at, end) = (extent.start.max(within.start), extent.end.min(within.end));
        for (offset, alias) in self.pages.aliases_in(at..end) {
            extend(run, id, at..offset, VACANT);
            at = offset + PAGE;
            if self.idle_home(alias).is_some() {
                extend(run, id, offset..at, RETURNS);
            } else if self.pages.is_droppable(alias, self.settled) {
                extend(run, id, offset..at, DROPS_ALIAS);
            } else {
                self.end_run(run, candidates);
            }
        }
        extend(run, id, at..end, VACANT);
    }

    fn end_run(&self, run: &mut Vec<Piece>, candidates: &mut Vec<Candidate>) {
        candidates.extend(self.cheapest(run));
        run.clear();
    }

    /// The cheapest window of a run starts or ends where a piece does.
    fn cheapest(&self, run: &[Piece]) -> Option<Candidate> {
        let (len, bounds) = (self.len, run.first()?.range.start..run.last()?.range.end);
        let piece_at = |offset| &run[run.partition_point(|piece| piece.range.end <= offset)];
        run.iter()
            .flat_map(|piece| [Some(piece.range.start), piece.range.end.checked_sub(len)])
            .flatten()
            .filter(|&start| {
                (bounds.start..self.ceiling).contains(&start) && start + len <= bounds.end
            })
            .map(|start| {
                let (first, last) = (piece_at(start), piece_at(start + len - 1));
                let (low, high) = (&self.extents[first.extent], &self.extents[last.extent]);
                let adjoins = start == low.start && self.extents.is_taken(low.prev)
                    || start + len == high.end && self.extents.is_taken(high.next);
                let cost = last.cost_up_to((start + len).next_multiple_of(PAGE))
                    - first.cost_up_to(start / PAGE * PAGE)
                    + if adjoins { 0 } else { ADJOINS_NO_BLOCK };
                Candidate { cost, start, first: first.extent }
            })
            .min_by_key(|candidate| (candidate.cost, candidate.start))
    }

    fn is_open(&self, id: Id, range: Range<u64>) -> bool {
        let extent = &self.extents[id];
        extent.is_open_to(self.list) && extent.start < range.end && range.start < extent.end
    }

    /// Where the aliased page is, if this stream may take it from there.
    fn idle_home(&mut self, alias: Alias) -> Option<u64> {
        let home = self.pages.home_of(alias)?;
        let extent = self.extents.idle_extent(home)?;
        self.extents[extent].is_open_to(self.list).then_some(home)
    }

    /// Works a candidate out in full. The price ignored that one page can serve only one place in
    /// the window, so this may find it obstructed after all.
    fn plan(&mut self, candidate: &Candidate) -> Option<Window> {
        let block = candidate.start..candidate.start + self.len;
        let pages = block.start / PAGE * PAGE..block.end.next_multiple_of(PAGE);
        let mut window = Window {
            span: block.clone(),
            block,
            first: candidate.first,
            returns: Vec::new(),
            drops: Vec::new(),
            vacant: Vec::new(),
        };
        let mut returning = rustc_hash::FxHashSet::default();
        let mut next = Some(candidate.first);
        while let Some(extent) = next.map(|id| self.extents[id])
            && extent.start < window.block.end
        {
            next = extent.next;
            if !extent.is_hole() {
                continue;
            }
            let hole = extent.start.max(pages.start)..extent.end.min(pages.end);
            window.span = window.span.start.min(hole.start)..window.span.end.max(hole.end);
            let mut aliases = self.pages.aliases_in(hole.clone()).peekable();
            for offset in hole.step_by(PAGE as usize) {
                if let Some((_, alias)) = aliases.next_if(|&(at, _)| at == offset) {
                    let home = self.idle_home(alias).filter(|home| !pages.contains(home));
                    if let Some(home) = home.filter(|&home| returning.insert(home)) {
                        window.returns.push((home, offset));
                        continue;
                    }
                    if !self.pages.is_droppable(alias, self.settled) {
                        return None;
                    }
                    window.drops.push(offset);
                }
                window.vacant.push(offset);
            }
        }
        Some(window)
    }
}

fn extend(run: &mut Vec<Piece>, extent: Id, range: Range<u64>, cost: u64) {
    match run.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if (last.extent, last.cost) == (extent, cost) => last.range.end = range.end,
        last => {
            let before = last.map_or(0, |last| last.cost_up_to(last.range.end));
            run.push(Piece { range, extent, cost, before });
        }
    }
}

impl Piece {
    /// The cost of the run up to `offset`. Only holes cost anything, and they are whole pages.
    fn cost_up_to(&self, offset: u64) -> u64 {
        self.before + offset.saturating_sub(self.range.start) / PAGE * self.cost
    }
}
