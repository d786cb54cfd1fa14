//! Choosing storages to drop and make again, and the forecast as it is once they are.

use std::cmp::Reverse;

use super::forecast::{Forecast, Life, State, Touch};
use super::gaps::{Gap, gaps_and_demand};
use super::schedule::{Action, Speeds, Verb};

/// In microseconds: what a replay costs beyond its kernel, mostly on the host.
const REPLAY: f32 = 12.0;
/// A gap of fewer steps is not worth a drop.
const SHORTEST_GAP: u32 = 12;
/// Through more ghosts than this, a recipe is never cheap.
const DEEPEST: u32 = 6;
/// One restoration may bring back one part in this many of the card, beside its own storage.
const SPAN_SHARE: u64 = 8;
/// The share of the link's time that is counted on, since not every storage can leave at once.
const LINK_SHARE: f32 = 0.7;

#[derive(Clone, Default)]
struct Recipe {
    micros: f32,
    /// Each with the step after the one that read it.
    inputs: Vec<(u32, u32)>,
    /// Those that are still to come, and must be recorded.
    steps: Vec<u32>,
}

/// All that does not depend on how much is dropped.
pub struct Candidates<'a> {
    forecast: &'a Forecast,
    /// For each life, as it is after its last write.
    recipes: Vec<Option<Recipe>>,
    writes: Vec<Vec<u32>>,
    /// Each life's longest gap after its last write, in the order of the lives' births.
    gaps: Vec<Gap>,
    demand: Vec<u64>,
}

impl<'a> Candidates<'a> {
    pub fn new(forecast: &'a Forecast) -> Self {
        let mut recipes: Vec<Option<Recipe>> = vec![None; forecast.lives.len()];
        let mut writes = vec![Vec::new(); forecast.lives.len()];
        for (life, micros, inputs) in &forecast.recipes {
            let inputs = inputs.iter().map(|&input| (input, 0)).collect();
            recipes[*life as usize] =
                Some(Recipe { micros: micros + REPLAY, inputs, steps: Vec::new() });
        }
        for touches in forecast.touches.chunk_by(|a, b| a.step == b.step) {
            for &Touch { step, life, .. } in touches.iter().filter(|touch| touch.writes) {
                let is_new = forecast.lives[life as usize].state == State::Unborn
                    && writes[life as usize].is_empty();
                writes[life as usize].push(step);
                let so_far =
                    if is_new { Some(Recipe::default()) } else { recipes[life as usize].take() };
                let so_far = so_far.filter(|_| forecast.steps[step as usize].is_replayable);
                recipes[life as usize] = so_far.map(|mut recipe| {
                    let read = touches.iter().filter(|other| !other.writes);
                    recipe.inputs.extend(read.map(|other| (other.life, step + 1)));
                    recipe.micros += forecast.steps[step as usize].micros + REPLAY;
                    recipe.steps.push(step);
                    recipe
                });
            }
        }
        let (all, demand) = gaps_and_demand(forecast);
        let mut longest: Vec<Option<Gap>> = vec![None; forecast.lives.len()];
        for gap in all.into_iter().filter(|gap| gap.returns && gap.end - gap.start >= SHORTEST_GAP)
        {
            let life = gap.life as usize;
            let is_final = writes[life].last().is_none_or(|&last| last < gap.start);
            let is_longer =
                longest[life].is_none_or(|other| gap.end - gap.start > other.end - other.start);
            if is_final
                && is_longer
                && recipes[life].is_some()
                && forecast.lives[life].state != State::Away
            {
                longest[life] = Some(gap);
            }
        }
        let mut gaps: Vec<Gap> = longest.into_iter().flatten().collect();
        gaps.sort_by_key(|gap| {
            (writes[gap.life as usize].first().copied(), forecast.lives[gap.life as usize].target)
        });
        Candidates { forecast, recipes, writes, gaps, demand }
    }

    fn life(&self, life: u32) -> &Life {
        &self.forecast.lives[life as usize]
    }

    /// The time that making a life at `step` takes, and the bytes that this brings back. `spans` has
    /// the latter for the lives that are dropped.
    fn cost(&self, life: u32, step: u32, spans: &[u64], depth: u32) -> Option<(f32, u64)> {
        let recipe = self.recipes[life as usize].as_ref().filter(|_| depth <= DEEPEST)?;
        let (mut micros, mut span) = (recipe.micros, 0);
        for &(input, since) in &recipe.inputs {
            if self.writes[input as usize].iter().any(|write| (since..=step).contains(write)) {
                return None;
            } else if self.life(input).end <= step {
                let (more, bytes) = self.cost(input, step, spans, depth + 1)?;
                (micros, span) = (micros + more, span + bytes + self.life(input).bytes);
            } else {
                span += spans[input as usize];
            }
        }
        Some((micros, span))
    }

    /// The gaps to spend dropped. `price` is the most that a byte may cost, as a share of its time
    /// on the link. The cheapest go first, and only as many as the link can't make room for.
    pub fn choose(&self, price: f32, capacity: u64, speeds: Speeds) -> Vec<Gap> {
        let mut spans = vec![0; self.forecast.lives.len()];
        let mut eligible = Vec::new();
        for gap in &self.gaps {
            let bytes = self.life(gap.life).bytes;
            let Some((micros, span)) = self.cost(gap.life, gap.end, &spans, 0) else { continue };
            let own_price = micros * speeds.to_card / bytes as f32;
            if own_price <= price && span <= capacity / SPAN_SHARE {
                spans[gap.life as usize] = span + bytes;
                // Prices within a factor of 1.4 count as equal, since times are noisy.
                eligible.push((
                    (own_price.log2() * 2.0).round() as i32,
                    Reverse(gap.end - gap.start),
                    *gap,
                ));
            }
        }
        eligible.sort_by_key(|&(price, length, _)| (price, length));
        let (mut demand, level) = (self.demand.clone(), capacity + self.link_credit(speeds));
        let is_needed = |gap: &Gap| {
            let during = &mut demand[gap.start as usize..gap.end as usize];
            let is_needed = during.iter().any(|&bytes| bytes > level);
            during
                .iter_mut()
                .filter(|_| is_needed)
                .for_each(|bytes| *bytes -= self.life(gap.life).bytes);
            is_needed
        };
        eligible.into_iter().map(|(.., gap)| gap).filter(is_needed).collect()
    }

    /// The bytes that the link can take off the card for nothing, while demand climbs to its peak.
    fn link_credit(&self, speeds: Speeds) -> u64 {
        let (mut longest, mut climb, mut lowest) = ((0, 0.0), 0.0, u64::MAX);
        let floor = self.demand.iter().min().map_or(0, |least| least + least / 8);
        for (&demand, step) in self.demand.iter().zip(&self.forecast.steps) {
            if demand <= floor.max(lowest.min(demand)) {
                (climb, lowest) = (0.0, demand);
            }
            climb += step.micros;
            if demand - lowest > longest.0 {
                longest = (demand - lowest, climb);
            }
        }
        (longest.1 * speeds.to_host * LINK_SHARE) as u64
    }

    /// The forecast with these gaps dropped, the actions for that, and the microseconds that it adds.
    /// A storage that is made again gets a new life.
    pub fn apply(&self, dropped: &[Gap]) -> (Forecast, Vec<Action>, f32) {
        let Forecast { steps, lives, touches, reliable, .. } = self.forecast;
        let forecast = Forecast {
            steps: steps.clone(),
            lives: lives.clone(),
            touches: Vec::with_capacity(touches.len()),
            recipes: Vec::new(),
            reliable: *reliable,
        };
        let present =
            (0..).zip(lives).map(|(index, life)| (life.state != State::Dropped).then_some(index));
        let mut rewrite =
            Rewrite { forecast, present: present.collect(), actions: Vec::new(), micros: 0.0 };
        let mut leaving: Vec<&Gap> = dropped.iter().collect();
        leaving.sort_by_key(|gap| Reverse(gap.start));
        for touch in touches {
            while let Some(gap) = leaving.pop_if(|gap| gap.start <= touch.step) {
                if let Some(life) = rewrite.present[gap.life as usize].take() {
                    rewrite.forecast.lives[life as usize].end = gap.start;
                    let target = self.life(gap.life).target;
                    rewrite.actions.push(Action { step: gap.start, verb: Verb::Drop, target });
                }
            }
            self.touch(&mut rewrite, *touch, 0);
        }
        (rewrite.forecast, rewrite.actions, rewrite.micros)
    }

    /// Adds a use, after the replays that it needs. Returns the bytes of the ghosts that those make.
    fn touch(&self, rewrite: &mut Rewrite, touch: Touch, depth: u32) -> u64 {
        let (Touch { step, life, .. }, own) = (touch, self.life(touch.life));
        let is_ghost = own.end <= step;
        if let (Some(life), false) = (rewrite.present[life as usize], is_ghost) {
            rewrite.forecast.touches.push(Touch { life, ..touch });
            return 0;
        }
        let mut ghosts = 0;
        if let Some(recipe) = self.recipes[life as usize].as_ref().filter(|_| depth < 8 * DEEPEST) {
            for &(input, _) in &recipe.inputs {
                ghosts +=
                    self.touch(rewrite, Touch { step, life: input, writes: false }, depth + 1);
            }
            let records = recipe.steps.iter().map(|&step| Action {
                step,
                verb: Verb::Record,
                target: own.target,
            });
            rewrite.actions.extend(records);
            rewrite.forecast.steps[step as usize].micros += recipe.micros;
            rewrite.micros += recipe.micros;
        }
        if is_ghost {
            return ghosts + own.bytes;
        }
        let (life_now, usual) =
            (rewrite.forecast.lives.len() as u32, self.forecast.steps[step as usize].other);
        let other = &mut rewrite.forecast.steps[step as usize].other;
        *other = (usual + ghosts).max(*other);
        rewrite.present[life as usize] = Some(life_now);
        rewrite.forecast.lives.push(Life { state: State::Unborn, ..own.clone() });
        rewrite.forecast.touches.push(Touch { step, life: life_now, writes: true });
        0
    }
}

struct Rewrite {
    forecast: Forecast,
    /// The life that stands for each of the original ones, unless that is dropped.
    present: Vec<Option<u32>>,
    actions: Vec<Action>,
    micros: f32,
}
