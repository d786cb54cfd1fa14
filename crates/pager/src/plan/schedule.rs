//! Choosing which storages leave the card, and when each is copied.
//!
//! A *gap* is the time between two uses of a storage. The schedule sweeps through the forecast, and
//! wherever the card would overflow, it spends one more gap on the host. As in Belady's rule, that
//! is the gap that lasts longest. But a gap ends when its fetch must start, and the link's time is
//! booked as gaps are chosen. So the fetches spread out, and the link is never asked for more than
//! it can carry while another choice remains. A second pass starts each fetch as early as there is
//! room.

use std::collections::BinaryHeap;

use super::bookings::{Bookings, Slot};
use super::forecast::{Forecast, State, Target, WIDEST_SLACK};
use super::gaps::{Gap, gaps_and_demand};

/// How many of the longest clean gaps, and of the longest dirty ones, are compared.
const CANDIDATES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verb {
    /// Keep this step's call, since the storage's recipe needs it.
    Record,
    /// Free its blocks. It is made again at its next use.
    Drop,
    /// Start copying it to the host.
    WriteBack,
    /// Free its block on the card, once the host's copy is whole.
    Evict,
    /// Start copying it to the card. It is needed at this step.
    Fetch(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Action {
    /// It is carried out before this step.
    pub step: u32,
    pub verb: Verb,
    pub target: Target,
}

/// In bytes a microsecond.
#[derive(Clone, Copy)]
pub struct Speeds {
    pub to_card: f32,
    pub to_host: f32,
}

struct Chosen {
    gap: Gap,
    /// The step from which it is off the card.
    leaves: u32,
    write_back: Option<u32>,
}

struct Sweep<'a> {
    forecast: &'a Forecast,
    speeds: Speeds,
    /// The time at which each step begins, in microseconds.
    clock: Vec<f32>,
    to_card: Bookings,
    to_host: Bookings,
    /// Bytes that come back to the card at each step, or are freed on the host.
    returning: Vec<u64>,
    /// For each life, the step up to which the host's copy has its writes.
    copied: Vec<Option<u32>>,
    chosen: Vec<Chosen>,
    waits: f32,
}

/// The actions that keep the card within `capacity` bytes, and for how many microseconds the GPU
/// should wait for them.
pub fn schedule(forecast: &Forecast, capacity: u64, speeds: Speeds) -> (Vec<Action>, f32) {
    let (gaps, mut held) = gaps_and_demand(forecast);
    let room = |speed: f32| forecast.steps.iter().map(|step| step.micros * speed).collect();
    let ends = forecast.steps.iter().scan(0.0, |time, step| {
        *time += step.micros;
        Some(*time)
    });
    let mut sweep = Sweep {
        forecast,
        speeds,
        clock: std::iter::once(0.0).chain(ends).collect(),
        to_card: Bookings::new(room(speeds.to_card)),
        to_host: Bookings::new(room(speeds.to_host)),
        returning: vec![0; held.len() + 1],
        copied: vec![None; forecast.lives.len()],
        chosen: Vec::new(),
        waits: 0.0,
    };
    sweep.run(&gaps, &held, capacity);
    let mut chosen = sweep.chosen;

    let bytes = |chosen: &Chosen| forecast.lives[chosen.gap.life as usize].bytes;
    let mut change = vec![0i64; held.len() + 1];
    for chosen in &chosen {
        change[chosen.leaves as usize] += bytes(chosen) as i64;
        change[chosen.gap.end as usize] -= bytes(chosen) as i64;
    }
    let mut away = 0;
    for (held, change) in held.iter_mut().zip(change) {
        away += change;
        *held -= away as u64;
    }

    let mut actions = Vec::new();
    chosen.sort_by_key(|chosen| chosen.gap.end);
    for chosen @ &Chosen { gap, leaves, write_back } in &chosen {
        let life = &forecast.lives[gap.life as usize];
        let mut act = |step, verb| actions.push(Action { step, verb, target: life.target });
        let is_away = life.state == State::Away && gap.start == 0;
        if gap.returns {
            let fits = |held: &&mut u64| **held + bytes(chosen) <= capacity;
            let stretch = held[leaves as usize..gap.end as usize].iter_mut().rev().take_while(fits);
            let fetch = gap.end - stretch.map(|held| *held += bytes(chosen)).count() as u32;
            // Later choices may have made this one needless.
            if fetch == leaves && !is_away {
                continue;
            }
            act(fetch, Verb::Fetch(gap.end));
        }
        if !is_away {
            write_back.into_iter().for_each(|step| act(step, Verb::WriteBack));
            act(gap.start.max(write_back.unwrap_or(0)), Verb::Evict);
        }
    }
    // What overflows even the slack runs on host pages, at many times the link's cost.
    let overflow: u64 = held
        .iter()
        .map(|held| held.saturating_sub(capacity + capacity / WIDEST_SLACK))
        .max()
        .unwrap_or(0);
    (actions, sweep.waits + 8.0 * overflow as f32 / speeds.to_card)
}

impl Sweep<'_> {
    fn bytes(&self, gap: &Gap) -> u64 {
        self.forecast.lives[gap.life as usize].bytes
    }

    /// The step from which it could be copied to the host, if it must be.
    fn dirty_from(&self, gap: &Gap) -> Option<u32> {
        gap.written.filter(|&written| Some(written) > self.copied[gap.life as usize])
    }

    fn run(&mut self, gaps: &[Gap], demand: &[u64], capacity: u64) {
        let is_away = |gap: &&Gap| {
            gap.start == 0 && self.forecast.lives[gap.life as usize].state == State::Away
        };
        let (mut already, rest): (Vec<&Gap>, Vec<&Gap>) = gaps.iter().partition(is_away);
        already.sort_by_key(|gap| gap.end);
        let mut away: u64 = already.into_iter().map(|gap| self.choose(gap, 0)).sum();
        // Clean gaps and dirty ones, by their ends. Among equals, the one that began first.
        let mut heaps = [BinaryHeap::new(), BinaryHeap::new()];
        let mut waiting = rest.iter().enumerate().peekable();
        let mut compared = Vec::new();
        for (step, &demand) in (0..).zip(demand) {
            while let Some((number, gap)) = waiting.next_if(|(_, gap)| gap.start <= step) {
                let kind = usize::from(self.dirty_from(gap).is_some());
                heaps[kind].push((gap.end, std::cmp::Reverse(number)));
            }
            away -= self.returning[step as usize];
            while demand - away > capacity {
                for (kind, heap) in heaps.iter_mut().enumerate() {
                    let longest = std::iter::from_fn(|| heap.pop()).take(CANDIDATES);
                    compared.extend(longest.filter(|&(end, _)| end > step).map(|gap| (kind, gap)));
                }
                let prices =
                    compared.iter().map(|&(_, (_, number))| self.price(rest[number.0], step));
                let Some((best, _)) = prices.enumerate().min_by_key(|&(_, price)| price) else {
                    break;
                };
                let (_, (_, number)) = compared.swap_remove(best);
                away += self.choose(rest[number.0], step);
                compared.drain(..).for_each(|(kind, gap)| heaps[kind].push(gap));
            }
        }
    }

    /// The gap's two transfers, if it is to be off the card at `step`.
    fn transfers(&mut self, gap: &Gap, step: u32, books: bool) -> (Option<Slot>, Option<Slot>) {
        let bytes = self.bytes(gap);
        let out =
            self.dirty_from(gap).map(|from| self.to_host.find(from..step, bytes, false, books));
        (out, gap.returns.then(|| self.to_card.find(step + 1..gap.end, bytes, true, books)))
    }

    /// Lower is better: first the eighths of a transfer that the GPU would wait, and then how soon
    /// the room would be taken again.
    fn price(&mut self, gap: &Gap, step: u32) -> (u32, std::cmp::Reverse<u32>) {
        let (bytes, (out, back)) = (self.bytes(gap) as f32, self.transfers(gap, step, false));
        let until = back.map_or(gap.end, |slot| slot.start);
        let short: f32 = [out, back].into_iter().flatten().map(|slot| slot.short).sum();
        // Room that is gone again at once only puts the choice off.
        let away = self.clock[until as usize] - self.clock[step as usize];
        let brevity = (1.0 - away * self.speeds.to_card / bytes).max(0.0);
        // A storage that has never been copied needs new host pages, which are slow to create.
        let novelty = if out.is_some() && gap.written == Some(0) { 0.25 } else { 0.0 };
        let eighths = (short / bytes + 2.0 * brevity + novelty) * 8.0;
        (eighths.round() as u32, std::cmp::Reverse(until))
    }

    /// Returns the bytes that this takes off the card.
    fn choose(&mut self, gap: &Gap, step: u32) -> u64 {
        let (bytes, (out, back)) = (self.bytes(gap), self.transfers(gap, step, true));
        if let Some(back) = back.filter(|back| back.short > 0.0) {
            self.to_host.widen(gap.end - 1, back.short);
        }
        self.waits += out.map_or(0.0, |out| out.short) / self.speeds.to_host;
        self.waits += back.map_or(0.0, |back| back.short) / self.speeds.to_card;
        if out.is_some() {
            self.copied[gap.life as usize] = gap.written;
        }
        self.returning[back.map_or(gap.end, |slot| slot.start) as usize] += bytes;
        let whole = out.map_or(0, |out| if out.short > 0.0 { step } else { out.end });
        let write_back = out.map(|out| out.start.min(step));
        self.chosen.push(Chosen { gap: *gap, leaves: gap.start.max(whole), write_back });
        bytes
    }
}
