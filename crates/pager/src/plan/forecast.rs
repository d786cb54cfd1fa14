//! The operators to come, made by unrolling the period that the program is repeating.

use rustc_hash::FxHashMap;

use super::history::{Effect, Id, Index};
use super::predictor::Predictor;

/// A forecast covers two periods, since a weight that leaves in one comes back in the next. These
/// bound its length in operators.
const SHORTEST: u64 = 256;
const LONGEST: u64 = 1 << 16;

/// A storage that is not expected again, but was used this recently, is no surprise if it is.
const RECENT: u64 = 32;

/// Recording an operator fails once if a plan began between its storage's steps. More is for good.
const MOST_REFUSALS: u8 = 2;

/// One step's slack is at most one part in this many of the card.
pub const WIDEST_SLACK: u64 = 6;

/// A storage, as a plan names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Live(Id),
    /// It does not exist yet, and will have this role.
    Role(Id),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// On the card alone.
    Dirty,
    /// On the card, and on the host or on its way there.
    Clean,
    /// On the host alone.
    Away,
    /// Nowhere. It has a recipe.
    Dropped,
    Unborn,
}

#[derive(Clone)]
pub struct Life {
    pub target: Target,
    pub bytes: u64,
    pub state: State,
    /// The first step at which it has been freed, or the forecast's length.
    pub end: u32,
}

#[derive(Clone)]
pub struct Step {
    pub micros: f32,
    /// Bytes on the card that can't be paged.
    pub other: u64,
    pub is_replayable: bool,
}

#[derive(Clone, Copy)]
pub struct Touch {
    pub step: u32,
    pub life: u32,
    pub writes: bool,
}

/// Step 0 is the operator in hand.
pub struct Forecast {
    pub steps: Vec<Step>,
    pub lives: Vec<Life>,
    /// In the order of their steps.
    pub touches: Vec<Touch>,
    /// The recipes that lives have already: how long each takes, and its inputs.
    pub recipes: Vec<(u32, f32, Vec<u32>)>,
    /// How many steps lie in the first period, and are far enough from the end to be acted on.
    pub reliable: u32,
}

/// A storage that exists now.
pub struct Present {
    pub id: Id,
    pub bytes: u64,
    pub state: State,
    pub is_ghost: bool,
    /// How long it takes, and its inputs.
    pub recipe: Option<(f32, Vec<Id>)>,
}

impl Forecast {
    /// `position` is the past operator that the one in hand matches. `fixed` is the bytes on the
    /// card that can't be paged now.
    pub fn new(
        predictor: &Predictor,
        position: Index,
        present: impl Iterator<Item = Present>,
        fixed: u64,
    ) -> Self {
        let history = &predictor.history;
        let period = history.end() - 1 - position;
        let length = (2 * period).clamp(SHORTEST, LONGEST) as u32;
        let (mut steps, mut lives, mut touches) = (Vec::new(), Vec::new(), Vec::new());
        // The life that each of the history's storages stands for, in the period being unrolled.
        let mut cast = FxHashMap::<Id, u32>::default();
        let mut own = FxHashMap::<Id, u32>::default();
        let mut recipes = Vec::new();
        for Present { id, bytes, state, is_ghost, recipe } in present {
            recipes.extend(recipe.map(|recipe| (lives.len() as u32, recipe)));
            own.insert(id, lives.len() as u32);
            if predictor.age(id) <= RECENT && predictor.role(id).is_none() && state < State::Away {
                let step = (RECENT - predictor.age(id)) as u32;
                touches.push(Touch { step, life: lives.len() as u32, writes: false });
            }
            let end = if is_ghost && state == State::Dropped { 0 } else { length };
            lives.push(Life { target: Target::Live(id), bytes, state, end });
        }
        let fixed_then = history.op(position.saturating_sub(1)).map_or(fixed, |op| op.fixed);
        // Who takes over each role from one period to the next: the storages that have them now
        // were made in the period.
        let heirs: Vec<(Id, Id)> = (own.keys())
            .filter_map(|&id| Some((predictor.role(id).filter(|&role| role != id)?, id)))
            .collect();
        cast.extend(heirs.iter().map(|&(role, id)| (role, own[&id])));
        for step in 0..length {
            let at = position + u64::from(step) % period;
            if at == position && step > 0 {
                let inherited =
                    heirs.iter().filter_map(|&(role, id)| Some((role, *cast.get(&id)?)));
                cast = inherited.collect();
            }
            let Some(op) = history.op(at) else { break };
            let growth = f64::from(predictor.growth_since(at));
            let mut varies = false;
            for used in history.uses(at) {
                let known = cast.get(&used.id).copied();
                let itself = || {
                    own.get(&used.id)
                        .copied()
                        .filter(|_| predictor.player(used.id) == Some(used.id))
                };
                varies |= used.variation > 0;
                let life = match (used.effect, known) {
                    (Effect::Frees, _) => {
                        if let Some(life) = known {
                            let end = &mut lives[life as usize].end;
                            *end = (step + 1).min(*end);
                        }
                        continue;
                    }
                    (_, Some(life)) => life,
                    (Effect::Makes, None) => {
                        let factor = if used.variation > 0 { growth } else { 1.0 };
                        let (target, bytes) = (Target::Role(used.id), used.bytes as f64 * factor);
                        lives.push(Life {
                            target,
                            bytes: bytes as u64,
                            state: State::Unborn,
                            end: length,
                        });
                        cast.insert(used.id, lives.len() as u32 - 1);
                        lives.len() as u32 - 1
                    }
                    (_, None) => match itself() {
                        Some(life) => life,
                        None => continue,
                    },
                };
                if step < lives[life as usize].end {
                    touches.push(Touch { step, life, writes: used.effect != Effect::Reads });
                }
            }
            let factor = if varies { growth } else { 1.0 };
            let other = (fixed + op.fixed).saturating_sub(fixed_then);
            let scratch = (op.scratch as f64 * factor) as u64;
            let is_replayable = op.is_replayable && op.refusals < MOST_REFUSALS;
            steps.push(Step {
                micros: op.micros * factor as f32,
                other: other + scratch,
                is_replayable,
            });
        }
        let length = steps.len() as u32;
        lives.iter_mut().for_each(|life| life.end = life.end.min(length));
        touches.retain(|touch| touch.step < lives[touch.life as usize].end);
        touches.sort_by_key(|touch| touch.step);
        let recipes = recipes.into_iter().map(|(life, (micros, inputs)): (u32, (f32, Vec<Id>))| {
            (life, micros, inputs.iter().map(|input| own[input]).collect())
        });
        Forecast {
            steps,
            lives,
            touches,
            recipes: recipes.collect(),
            reliable: (period as u32).min(length / 2).max(1),
        }
    }

    /// An operator's tensors can't move once it has begun, and cut the free addresses up. So each
    /// step gets room for its largest new tensor twice more.
    pub fn leave_slack(&mut self, capacity: u64) {
        for touches in self.touches.chunk_by(|a, b| a.step == b.step) {
            let lives = touches.iter().map(|touch| &self.lives[touch.life as usize]);
            let largest =
                lives.filter(|life| life.state == State::Unborn).map(|life| life.bytes).max();
            self.steps[touches[0].step as usize].other +=
                (capacity / WIDEST_SLACK).min(2 * largest.unwrap_or(0));
        }
    }
}
