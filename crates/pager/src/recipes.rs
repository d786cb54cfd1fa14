//! How storages were made, so that they can be dropped and made again.
//!
//! Note [Recomputation]
//!
//! A *dropped* storage has no block. It points at an address that faults, and every path to it that
//! the pager knows of restores it first. These rules make sure that the same bits come back:
//!
//! 1. A recipe refers only to the present contents of its inputs. Before an input is written or
//!    pinned, whatever was dropped and depends on it is restored, and those recipes are forgotten.
//! 2. A freed storage that a recipe needs stays in the table as a *ghost*. A ghost keeps its data,
//!    unless it can be made again itself.
//! 3. A call is trusted only after a *trial*: a storage that was paged is also recomputed, and the
//!    two are compared. A call that has once given other bits is never used again.
//! 4. Recomputation stops for good at the first sign of code that reaches storages unseen.

use rustc_hash::FxHashMap;

use crate::plan::Id;

/// Each large argument of a call, after its position.
pub type Inputs = Vec<(u16, Id)>;

/// One call of an operator.
#[derive(Clone)]
pub struct Step<R> {
    pub call: R,
    /// Equal for calls that are sure to be as repeatable as each other.
    pub signature: u64,
    /// A step that writes in place has its own storage here.
    pub inputs: Inputs,
    /// The position of the tensor that it makes or writes.
    pub output: u16,
    pub micros: f32,
}

pub struct Recipes<R> {
    /// The step that made each storage, and then those that changed it.
    steps: FxHashMap<Id, Vec<Step<R>>>,
    /// The storages whose recipes need each one. No list is empty.
    dependants: FxHashMap<Id, Vec<Id>>,
    /// Whether each signature passed its trial.
    trials: FxHashMap<u64, bool>,
}

impl<R> Default for Recipes<R> {
    fn default() -> Self {
        let (steps, dependants, trials) = Default::default();
        Recipes { steps, dependants, trials }
    }
}

impl<R> Recipes<R> {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Empty if it has no recipe.
    pub fn steps(&self, id: Id) -> &[Step<R>] {
        self.steps.get(&id).map_or(&[], Vec::as_slice)
    }

    /// The other storages that a recipe needs. One may come several times.
    pub fn inputs(&self, id: Id) -> impl Iterator<Item = Id> {
        let all = self.steps(id).iter().flat_map(|step| &step.inputs);
        all.map(|&(_, input)| input).filter(move |&input| input != id)
    }

    pub fn dependants(&self, id: Id) -> &[Id] {
        self.dependants.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn push(&mut self, id: Id, step: Step<R>) {
        for &(_, input) in step.inputs.iter().filter(|&&(_, input)| input != id) {
            let dependants = self.dependants.entry(input).or_default();
            if !dependants.contains(&id) {
                dependants.push(id);
            }
        }
        self.steps.entry(id).or_default().push(step);
    }

    /// Forgets a recipe. Returns the inputs that no other one needs.
    pub fn remove(&mut self, id: Id) -> Vec<Id> {
        let mut inputs: Vec<Id> = self.inputs(id).collect();
        self.steps.remove(&id);
        inputs.retain(|input| {
            let Some(dependants) = self.dependants.get_mut(input) else { return false };
            dependants.retain(|&dependant| dependant != id);
            dependants.is_empty() && self.dependants.remove(input).is_some()
        });
        inputs
    }

    /// `None` if it has had no trial.
    pub fn has_passed(&self, signature: u64) -> Option<bool> {
        self.trials.get(&signature).copied()
    }

    /// Returns whether any call had passed.
    pub fn forget_passes(&mut self) -> bool {
        self.trials.extract_if(|_, passed| *passed).count() > 0
    }

    /// Notes the outcome of a trial that ran these calls. A failure is blamed on those that had not
    /// passed one, or on all if there are none.
    pub fn judge(&mut self, signatures: &[u64], passed: bool) {
        let are_all_known = signatures.iter().all(|signature| self.trials.contains_key(signature));
        for &signature in signatures {
            let outcome = self.trials.entry(signature).or_insert(passed);
            *outcome &= passed || !are_all_known;
        }
    }
}
