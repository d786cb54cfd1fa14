//! Dividing the shortfall between recomputation and the link.

use std::cell::LazyCell;

use super::drops::Candidates;
use super::forecast::{Forecast, State};
use super::gaps::gaps_and_demand;
use super::schedule::{Action, Speeds, schedule};

/// The most that recomputing a byte may cost, as a share of its time on the link. Casts and
/// activations cost 0.05 to 0.15, and many convolutions and matrix products 0.15 to 0.75.
const PRICES: [f32; 7] = [0.0, 0.1, 0.18, 0.3, 0.5, 0.8, 1.3];

/// Waits come out longer than planned, since blocks do not pack perfectly. Replays do not.
const WAIT_WEIGHT: f32 = 1.5;

/// A plan that loses less than this share of the time is not worth improving.
const GOOD_ENOUGH: f32 = 0.01;
/// This many plans try every price, while the times are being measured.
const THOROUGH_PLANS: usize = 4;
/// Another price must lose at most this share of what the present one does.
const WORTH_A_CHANGE: f32 = 0.95;

#[derive(Default)]
pub struct Planner {
    /// The index of the price that was best last time.
    best: usize,
    /// How many plans have been made for a period of about this many steps.
    plans: usize,
    steps: usize,
}

impl Planner {
    /// The actions of the forecast's first period, in order. Only with `may_search` are other prices
    /// tried than the last.
    pub fn plan(
        &mut self,
        forecast: &Forecast,
        capacity: u64,
        speeds: Speeds,
        (may_drop, may_search): (bool, bool),
    ) -> Vec<Action> {
        let candidates = LazyCell::new(|| Candidates::new(forecast));
        let fits = gaps_and_demand(forecast).1.iter().all(|&bytes| bytes <= capacity);
        let attempt = |index: usize| {
            if (index == 0 || fits)
                && forecast.lives.iter().all(|life| life.state != State::Dropped)
            {
                let (actions, waits) = schedule(forecast, capacity, speeds);
                return (WAIT_WEIGHT * waits, index, actions);
            }
            let dropped = if index > 0 {
                candidates.choose(PRICES[index], capacity, speeds)
            } else {
                Vec::new()
            };
            let (rewritten, mut actions, replays) = candidates.apply(&dropped);
            let (transfers, waits) = schedule(&rewritten, capacity, speeds);
            actions.extend(transfers);
            (replays + WAIT_WEIGHT * waits, index, actions)
        };
        let mut best = attempt(if may_drop { self.best } else { 0 });
        let time: f32 = forecast.steps.iter().map(|step| step.micros).sum();
        if forecast.steps.len().abs_diff(self.steps) > self.steps / 2 {
            (self.plans, self.steps) = (0, forecast.steps.len());
        }
        if may_drop && may_search && !fits && (best.0 > GOOD_ENOUGH * time || best.1 > 0) {
            self.plans += 1;
            // Planning costs time too, so after the first few plans only one neighbour is tried.
            let neighbour =
                if self.plans.is_multiple_of(2) { best.1 + 1 } else { best.1.wrapping_sub(1) };
            let (first, is_thorough) =
                (best.1, self.plans <= THOROUGH_PLANS || self.plans.is_power_of_two());
            for index in
                (0..PRICES.len()).filter(|&at| at != first && (is_thorough || at == neighbour))
            {
                let other = attempt(index);
                if other.0 < best.0 * WORTH_A_CHANGE {
                    best = other;
                }
            }
            self.best = best.1;
        }
        let mut actions = best.2;
        actions.retain(|action| action.step < forecast.reliable);
        actions.sort_by_key(|action| (action.step, action.verb));
        actions
    }
}
