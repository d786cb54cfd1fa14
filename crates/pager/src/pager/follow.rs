//! Making a plan, and carrying it out while the program does what was expected.

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Duration;

use vramp_pool::{Device, DriverError, Link};

use super::Pager;
use super::recompute::Recomputing;
use super::room::Urgency;
use crate::plan::{Action, Forecast, Id, Index, Planner, Present, State, Target, Verb};
use crate::storages::Storages;
use crate::table::Table;

/// A plan leaves one part in this many of the card free, for the gaps between blocks.
const MARGIN: u64 = 33;
/// A plan is made again when the input's size has changed by this much. The second figure is for
/// one that is less than an eighth carried out.
const DRIFT: f32 = 0.04;
const EARLY_DRIFT: f32 = 0.2;
/// Plans are made on the program's thread. Those that correct another may take one part in this many
/// of its time, and those that search for a better price the second part.
const CORRECTING_SHARE: u32 = 24;
const SEARCHING_SHARE: u32 = 64;
/// Each may run this far ahead of its share.
const CREDIT: Duration = Duration::from_secs(2);
/// Measurements are taken in once in this many operators.
const COLLECTED_EVERY: u64 = 64;

struct Plan {
    actions: VecDeque<Action>,
    /// The position of its step 0, and how many of its steps count.
    origin: Index,
    steps: u32,
    jumps: u64,
    growth: f32,
}

#[derive(Default)]
pub(super) struct Follower {
    planner: Planner,
    plan: Option<Plan>,
    /// When the time spent on each of those will be within its share again.
    corrections_paid_at: Duration,
    searches_paid_at: Duration,
    /// Storages whose blocks are freed once their copies are whole, in the order of those.
    leaving: VecDeque<Id>,
    /// Fetches that have found no room yet, with the position at which each is needed.
    wanted: Vec<(Index, Id)>,
}

impl Follower {
    pub fn next_leaving<H: Copy + Eq + Hash>(&mut self, table: &Table<H>) -> Option<Id> {
        while let Some(&id) = self.leaving.front() {
            if table.get(id).is_some_and(|entry| entry.is_leaving) {
                return Some(id);
            }
            self.leaving.pop_front();
        }
        None
    }
}

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Does what is due before the operator in hand. Returns whether that is to be recorded.
    pub(super) fn follow_plan(&mut self) -> Result<bool, DriverError> {
        let mut records = false;
        if self.predictor.history.end().is_multiple_of(COLLECTED_EVERY) {
            self.collect_costs()?;
        }
        if let Some(position) = self.predictor.position() {
            self.renew_plan(position)?;
            while let Some((origin, action)) = self.next_action(position)? {
                records |=
                    action.verb == Verb::Record && origin + u64::from(action.step) == position;
                self.carry_out(origin, action)?;
            }
        }
        while let Some(id) = self.follower.next_leaving(&self.table)
            && self.transfers.delay(self.table[id].ticket.as_ref()) == 0.0
            && self.may_move(Urgency::Early)?
        {
            self.evict_or_pass_over(id)?;
        }
        Ok(records)
    }

    /// Starts the fetches that are due, in the order of need, as far as there is room.
    pub(super) fn prefetch(&mut self) -> Result<(), DriverError> {
        self.follower.wanted.sort_unstable_by_key(|&wanted| std::cmp::Reverse(wanted));
        while let Some(&(_, id)) = self.follower.wanted.last() {
            let entry = self
                .table
                .get(id)
                .filter(|entry| entry.is_away() && entry.card().is_none() && entry.holders == 0);
            if let Some(bytes) = entry.map(|entry| entry.bytes) {
                let may_move = self.may_move(Urgency::Early)?;
                let block = if may_move { self.place(bytes, Urgency::Early)? } else { None };
                let Some(block) = block else { break };
                self.fetch(id, block)?;
            }
            self.follower.wanted.pop();
        }
        Ok(())
    }

    /// Makes a plan if the last has run out, or is wrong and there is time for another.
    fn renew_plan(&mut self, position: Index) -> Result<(), DriverError> {
        self.follower.plan.take_if(|plan| plan.jumps != self.predictor.jumps());
        let (has_run_out, is_wrong) = self.follower.plan.as_ref().map_or((false, true), |plan| {
            let done = position.wrapping_sub(plan.origin);
            let drift = (self.predictor.growth() / plan.growth - 1.0).abs();
            let allowed = if done < u64::from(plan.steps / 8) { EARLY_DRIFT } else { DRIFT };
            (done >= plan.steps.into(), drift > allowed)
        });
        if !has_run_out && !is_wrong {
            return Ok(());
        }
        let began = self.host.device().now();
        if has_run_out || self.follower.corrections_paid_at <= began + CREDIT {
            let may_search = self.follower.searches_paid_at <= began + CREDIT;
            self.replan(position, may_search)?;
            let took = self.host.device().now() - began;
            let charge =
                |paid_at: &mut Duration, share| *paid_at = began.max(*paid_at) + took * share;
            if may_search {
                charge(&mut self.follower.searches_paid_at, SEARCHING_SHARE);
            } else if !has_run_out {
                charge(&mut self.follower.corrections_paid_at, CORRECTING_SHARE);
            }
        }
        Ok(())
    }

    #[cold]
    fn replan(&mut self, position: Index, may_search: bool) -> Result<(), DriverError> {
        self.collect_costs()?;
        self.measure_ceiling()?;
        while let Some(id) = self.follower.next_leaving(&self.table) {
            self.table[id].is_leaving = false;
        }
        self.follower.wanted.clear();
        let present = self.table.iter().map(|(id, entry)| {
            let is_arriving = entry.is_away() && entry.card().is_some();
            let (steps, inputs) = (self.recipes.steps(id), self.recipes.inputs(id));
            let is_usable = entry.is_dropped() || self.trial_outcome(id) != Some(false);
            Present {
                is_ghost: entry.storage.is_none(),
                recipe: is_usable
                    .then(|| (steps.iter().map(|step| step.micros).sum(), inputs.collect())),
                id,
                bytes: entry.size(),
                state: if is_arriving { State::Clean } else { entry.state },
            }
        });
        let mut present: Vec<_> = present.collect();
        // Of those that are not expected again, the longest unused leaves first.
        present.sort_by_cached_key(|present| {
            (std::cmp::Reverse(self.predictor.age(present.id)), present.id)
        });
        let mut forecast =
            Forecast::new(&self.predictor, position, present.into_iter(), self.fixed());
        let capacity = self.ceiling - self.ceiling / MARGIN;
        forecast.leave_slack(capacity);
        let may_drop = self.recomputing == Recomputing::On && !self.storages.has_foreign_code();
        let actions = self.follower.planner.plan(
            &forecast,
            capacity,
            self.transfers.costs.speeds(),
            (may_drop, may_search),
        );
        self.follower.plan = Some(Plan {
            actions: actions.into(),
            origin: position,
            steps: forecast.reliable,
            jumps: self.predictor.jumps(),
            growth: self.predictor.growth(),
        });
        self.judge_pace(self.predictor.history.end() - 1 - position);
        Ok(())
    }

    fn next_action(&mut self, position: Index) -> Result<Option<(Index, Action)>, DriverError> {
        let is_due = |plan: &Plan| {
            plan.actions
                .front()
                .is_some_and(|action| plan.origin + u64::from(action.step) <= position)
        };
        if !self.follower.plan.as_ref().is_some_and(is_due) || !self.may_move(Urgency::Early)? {
            return Ok(None);
        }
        Ok(self
            .follower
            .plan
            .as_mut()
            .and_then(|plan| Some((plan.origin, plan.actions.pop_front()?))))
    }

    fn carry_out(&mut self, origin: Index, action: Action) -> Result<(), DriverError> {
        let id = match action.target {
            Target::Live(id) => Some(id),
            Target::Role(role) => self.predictor.player(role).filter(|&id| id != role),
        };
        let Some(id) = id.filter(|&id| self.table.get(id).is_some()) else { return Ok(()) };
        let entry = &mut self.table[id];
        match action.verb {
            Verb::Fetch(step) => {
                entry.is_leaving = false;
                self.follower.wanted.push((origin + u64::from(step), id));
            }
            // The operator in hand may be about to write it.
            _ if entry.holders > 0 || entry.card().is_none() => {}
            Verb::Record => {}
            Verb::WriteBack => _ = self.write_back(id)?,
            Verb::Drop if self.drop_storage(id)? => {}
            _ if !self.write_back(id)? => {}
            _ if self.transfers.delay(self.table[id].ticket.as_ref()) == 0.0 => {
                self.evict_or_pass_over(id)?;
            }
            Verb::Drop | Verb::Evict => {
                self.table[id].is_leaving = true;
                self.follower.leaving.push_back(id);
            }
        }
        Ok(())
    }
}
