//! Keeping recipes, and dropping storages. See Note [Recomputation].

use vramp_pool::{Device, DriverError, Link};

use super::Pager;
use crate::plan::{Effect, Id, Operand};
use crate::recipes::{Inputs, Step};
use crate::storages::{Access, Call, Conduct, Pointer, Recorded, Storages};

/// A program that keeps changing its settings would spend its time on trials.
const MOST_RESTARTS: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Recomputing {
    On,
    /// Whatever is dropped is to be restored, and every recipe forgotten. It then goes on, or ends.
    Restarting,
    Stopping,
    Off,
}

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Call before something that replays depend on changes. With `for_good`, no storage is dropped
    /// ever again. Returns whether [`super::restore`] must follow.
    pub fn forget_recipes(&mut self, for_good: bool) -> bool {
        self.restarts += u32::from(self.recipes.forget_passes());
        self.recomputing = match self.recomputing {
            Recomputing::On | Recomputing::Restarting
                if !for_good && self.restarts < MOST_RESTARTS =>
            {
                Recomputing::Restarting
            }
            _ => Recomputing::Stopping,
        };
        !self.recipes.is_empty()
    }

    /// Whether [`super::restore`] must run before this operator begins.
    #[inline]
    pub fn needs_restoring(&mut self, call: Call, arguments: &[Access<S::Handle>]) -> bool {
        self.next_to_restore(call, arguments).is_some()
    }

    pub(super) fn next_to_restore(
        &mut self,
        call: Call,
        arguments: &[Access<S::Handle>],
    ) -> Option<Id> {
        if self.recomputing == Recomputing::On
            && !self.recipes.is_empty()
            && self.storages.has_foreign_code()
        {
            self.recomputing = Recomputing::Stopping;
        }
        if let Recomputing::Restarting | Recomputing::Stopping = self.recomputing {
            let has_recipe = |id: &Id| !self.recipes.steps(*id).is_empty();
            let mut made: Vec<Id> =
                self.table.iter().map(|(id, _)| id).filter(has_recipe).collect();
            made.retain(|&id| self.table[id].storage.is_some());
            if let Some(&first) = made.iter().filter(|&&id| self.table[id].is_dropped()).min() {
                return Some(first);
            }
            made.into_iter().for_each(|id| self.forget_recipe(id));
            let goes_on = self.recomputing == Recomputing::Restarting;
            self.recomputing = if goes_on { Recomputing::On } else { Recomputing::Off };
        }
        if self.recipes.is_empty() && !self.has_dropped {
            return None;
        }
        arguments.iter().find_map(|argument| {
            let id = self.table.find(argument.storage)?;
            let may_change =
                argument.writes || call.conduct != Conduct::Launches || call.is_captured;
            if self.table[id].dropped.is_some() || self.table[id].is_on_trial && !call.is_captured {
                return Some(id);
            }
            may_change.then(|| self.dropped_dependant(id))?
        })
    }

    /// A storage that can't be restored without this one, and that the program or a replay needs.
    fn dropped_dependant(&self, id: Id) -> Option<Id> {
        let mut dropped =
            self.recipes.dependants(id).iter().filter(|&&other| self.table[other].is_dropped());
        dropped.find_map(|&other| {
            let is_needed = self.table[other].storage.is_some() || self.table[other].replays > 0;
            if is_needed { Some(other) } else { self.dropped_dependant(other) }
        })
    }

    /// Forgets every recipe that needs a storage's present contents.
    pub(super) fn detach_dependants(&mut self, id: Id) {
        while let Some(&dependant) = self.recipes.dependants(id).first() {
            let entry = &self.table[dependant];
            if entry.storage.is_none() && entry.is_dropped() {
                self.detach_dependants(dependant);
            }
            self.forget_recipe(dependant);
        }
    }

    pub(super) fn forget_recipe(&mut self, id: Id) {
        if !self.recipes.steps(id).is_empty() {
            self.table[id].is_on_trial = false;
            self.recipes.remove(id).into_iter().for_each(|input| self.bury_if_unneeded(input));
        }
    }

    /// Removes a ghost that nothing needs.
    pub(super) fn bury_if_unneeded(&mut self, id: Id) {
        let is_ghost =
            self.table.get(id).is_some_and(|entry| entry.storage.is_none() && entry.holders == 0);
        if is_ghost && self.recipes.dependants(id).is_empty() {
            let (is_dropped, is_away) = (self.table[id].is_dropped(), self.table[id].is_away());
            let (block, size) = self.forget(id);
            self.fixed_on_host -= if is_away { size } else { 0 };
            if !is_dropped {
                self.free_own(block, None);
            }
        }
    }

    /// Call when the program frees a storage. Returns false if its block is the caller's to free.
    pub(super) fn outlive(&mut self, id: Id) -> bool {
        let is_in_use = self.table[id].replays > 0;
        if self.recipes.dependants(id).is_empty() && !is_in_use && !self.table[id].is_dropped() {
            return false;
        }
        self.disembody(id);
        // An operator that resizes a storage frees a block that it holds.
        self.table[id].holders = self.table[id].replays;
        self.settle(id);
        true
    }

    /// A ghost keeps its data only while something that is dropped could not be restored otherwise.
    pub(super) fn settle(&mut self, id: Id) {
        let entry = &self.table[id];
        if entry.storage.is_none() && entry.holders == 0 && !entry.is_dropped() {
            match self.trial_outcome(id) {
                Some(true) => self.give_up_data(id),
                _ if self.dropped_dependant(id).is_some() => {}
                None => self.give_up_data(id),
                Some(false) => self.detach_dependants(id),
            }
        }
        self.bury_if_unneeded(id);
    }

    /// Frees a ghost's blocks as the program would have, with no regard to the current stream.
    fn give_up_data(&mut self, id: Id) {
        let Some(address) = self.table.address_to_drop_to(id, self.card.device().gpu()) else {
            return;
        };
        self.drop_spare(id);
        let block = self.table[id].pointer().address;
        self.table.set_dropped(id, address, (0, Vec::new()));
        self.free_own(block, None);
    }

    /// Whether every call that would restore a storage has passed its trial. `None` if some have had
    /// none, and none has failed. With no recipe, it has failed.
    pub(super) fn trial_outcome(&self, id: Id) -> Option<bool> {
        let steps = self.recipes.steps(id);
        let own = steps.iter().map(|step| self.recipes.has_passed(step.signature));
        let is_unmade =
            |input: &Id| self.table[*input].storage.is_none() && self.table[*input].is_dropped();
        let inputs =
            self.recipes.inputs(id).filter(is_unmade).map(|input| self.trial_outcome(input));
        let outcomes: Vec<_> = own.chain(inputs).collect();
        if steps.is_empty() || outcomes.contains(&Some(false)) {
            Some(false)
        } else {
            (!outcomes.contains(&None)).then_some(true)
        }
    }

    /// Frees a storage's blocks, if it can be made again. Otherwise returns false, and may have put
    /// it on trial.
    pub(super) fn drop_storage(&mut self, id: Id) -> Result<bool, DriverError> {
        let outcome = self.trial_outcome(id).filter(|_| self.recomputing == Recomputing::On);
        self.table[id].is_on_trial = outcome.is_none() && self.recomputing == Recomputing::On;
        let address = self.table.address_to_drop_to(id, self.card.device().gpu());
        let (Some(true), Some(address), false) = (outcome, address, self.table[id].is_away())
        else {
            return Ok(false);
        };
        // Another stream that restores it must follow the work that wrote its inputs.
        self.transfers.stall(self.host.device_mut())?;
        let block = self.table[id].pointer().address;
        if self.rebind(id, Pointer { address, is_guarded: true }) {
            self.drop_spare(id);
            let users = self.disown(block);
            self.table.set_dropped(id, address, users);
            self.free_own(block, None);
            (self.has_dropped, self.short_at) = (true, Some(self.host.device().now()));
        }
        Ok(true)
    }

    /// An operator's inputs, unless recording it would be of no use.
    pub(super) fn inputs_to_record(
        &self,
        arguments: &[Access<S::Handle>],
        operands: &[Operand],
    ) -> Option<Inputs> {
        let written = || operands.iter().filter(|operand| operand.effect != Effect::Reads);
        let input =
            |argument: &Access<_>| Some((argument.position, self.table.find(argument.storage)?));
        let inputs: Option<_> = arguments.iter().map(input).collect();
        let has_past = |operand: &Operand| {
            operand.effect == Effect::Makes || !self.recipes.steps(operand.id).is_empty()
        };
        inputs.filter(|_| {
            self.recomputing == Recomputing::On && written().count() <= 1 && written().all(has_past)
        })
    }

    /// Call after an operator, with the arguments that it wrote, and its results.
    pub(super) fn update_recipes(
        &mut self,
        (written, made): (&[Operand], &[Operand]),
        step: Option<(Recorded<S::Replay>, Inputs, f32)>,
    ) {
        // An input may have been pinned or freed meanwhile, or another thread may be writing it.
        let step = step.filter(|(recorded, inputs, _)| {
            let is_intact = |&(_, id): &(u16, Id)| {
                self.table.get(id).is_some_and(|e| e.storage.is_some() && e.holders == 1)
            };
            inputs.iter().all(is_intact)
                && self.recipes.has_passed(recorded.signature) != Some(false)
        });
        let overwrites = step.as_ref().is_some_and(|(recorded, ..)| recorded.overwrites);
        let made = made.iter().filter(|operand| operand.effect == Effect::Makes);
        let outputs = written.iter().map(|operand| (operand, overwrites));
        for (&Operand { id, position, .. }, is_whole) in
            outputs.chain(made.map(|made| (made, true)))
        {
            let has_past = is_whole || !self.recipes.steps(id).is_empty();
            match &step {
                Some((Recorded { call, signature, .. }, inputs, micros))
                    if has_past && self.table.get(id).is_some() =>
                {
                    let (call, inputs) = (call.clone(), inputs.clone());
                    self.recipes.push(
                        id,
                        Step {
                            call,
                            signature: *signature,
                            inputs,
                            output: position,
                            micros: *micros,
                        },
                    );
                }
                _ => self.forget_recipe(id),
            }
        }
    }
}
