//! Finding the place in the history that the program is repeating.
//!
//! There is no notion of a step. A *cursor* points at the past operator that the next one should
//! equal, and the operators from there to the present are one *period*. Each live storage has the
//! *role* of the one that the matching operator used. Weights play themselves, and this step's
//! activations play the last step's. So the history after the cursor says when each is next needed.
//!
//! Operators that come or go are passed over. After several surprises in a row, the cursor jumps to
//! where the longest run of operators like the latest ones ended. That is how a period grows from
//! one batch to a whole accumulated step, and how an evaluation is told from training.

use rustc_hash::FxHashMap;

use super::history::{Effect, History, Id, Index, Op, Use};

/// How many of the history's operators the program may have left out.
const LONGEST_SKIP: u64 = 512;
/// A surprise adds this much doubt, and an operator that was expected takes 1 away.
const SURPRISE: u32 = 4;
/// With this much doubt, the cursor looks for a better place.
const LOST: u32 = 8 * SURPRISE;
/// A jump compares this many of a storage's past uses, each over this many operators.
const MOST_CANDIDATES: usize = 256;
const LONGEST_MATCH: u64 = 1 << 15;
/// How many operators must have matched since a jump, before the history is trusted.
const TRUSTED_AFTER: u64 = 8;
/// A size that has varied is expected to for this many periods.
const VARIES_FOR: u8 = 4;
/// The weight of earlier sizes against the latest, in the estimate of growth.
const GROWTH_MEMORY: f64 = 0.9;
/// A change in that estimate by this share is taken for a new input.
const NEW_INPUT: f32 = 0.1;

/// One tensor of the operator in hand.
#[derive(Clone, Copy)]
pub struct Operand {
    pub id: Id,
    pub bytes: u64,
    pub effect: Effect,
    pub position: u16,
}

#[derive(Clone, Copy, Default)]
struct Live {
    last_use: Option<Index>,
    role: Option<Id>,
    /// Where in the history its role is next used.
    expected: Option<Index>,
}

#[derive(Default)]
pub struct Predictor {
    pub history: History,
    live: FxHashMap<Id, Live>,
    /// The live storage that has each role.
    players: FxHashMap<Id, Id>,
    cursor: Option<Index>,
    /// The past operator that the last one matched.
    matched: Option<Index>,
    matches: u64,
    doubt: u32,
    jumps: u64,
    next_id: u64,
    /// Decayed sums of the sizes that vary, and of their roles' sizes.
    bytes_now: f64,
    bytes_then: f64,
    /// Where the present input was first seen, and the growth then.
    input: (Index, f32),
}

impl Predictor {
    pub fn new_id(&mut self) -> Id {
        self.next_id += 1;
        self.live.insert(Id(self.next_id - 1), Live::default());
        Id(self.next_id - 1)
    }

    /// The past operator that the last one matched, if the history can be trusted from there.
    pub fn position(&self) -> Option<Index> {
        self.matched.filter(|_| self.matches >= TRUSTED_AFTER)
    }

    /// Changes whenever positions and roles from before lose their meaning.
    pub fn jumps(&self) -> u64 {
        self.jumps
    }

    /// How much larger the sizes that vary are than in the last period.
    pub fn growth(&self) -> f32 {
        if self.bytes_then > 0.0 { (self.bytes_now / self.bytes_then) as f32 } else { 1.0 }
    }

    /// The same against a past operator, which may have had the present input already.
    pub fn growth_since(&self, index: Index) -> f32 {
        if index < self.input.0 || self.input.0 == 0 { self.growth() } else { 1.0 }
    }

    /// The live storage that will do what `role` did.
    pub fn player(&self, role: Id) -> Option<Id> {
        let is_idle = |live: &Live| live.role.is_none();
        let itself = || self.live.get(&role).is_some_and(is_idle).then_some(role);
        self.players.get(&role).copied().or_else(itself)
    }

    pub fn role(&self, id: Id) -> Option<Id> {
        self.live.get(&id)?.role
    }

    /// How many operators ago a storage was last used.
    pub fn age(&self, id: Id) -> u64 {
        let last_use = self.live.get(&id).and_then(|live| live.last_use);
        self.history.end() - last_use.unwrap_or(0)
    }

    /// In how many operators a storage will be used. With no prediction, it is taken to stay unused
    /// for as long as it has.
    pub fn distance(&self, id: Id) -> u64 {
        let expected = self.live.get(&id).and_then(|live| live.expected);
        let ahead = expected.zip(self.position()).and_then(|(next, now)| next.checked_sub(now));
        ahead.unwrap_or_else(|| self.age(id))
    }

    /// Notes an operator and its arguments. `micros` is a guess at its time.
    pub fn begin(&mut self, (key, is_replayable): (u64, bool), arguments: &[Operand], micros: f32) {
        self.matched = self.follow(key, arguments);
        if self.matched.is_none() {
            self.doubt = (self.doubt + SURPRISE).min(LOST);
            if self.cursor.is_none() || self.doubt == LOST {
                self.jump(key, arguments);
            }
        }
        let mut op = Op {
            key,
            micros,
            samples: 0,
            is_replayable,
            refusals: 0,
            fixed: 0,
            scratch: 0,
            next_id: Id(self.next_id),
            first_use: 0,
        };
        if let Some((matched, past)) = self.matched.and_then(|at| Some((at, self.history.op(at)?)))
        {
            self.cursor = Some(matched + 1);
            (self.matches, self.doubt) = (self.matches + 1, self.doubt.saturating_sub(1));
            let then =
                arguments.iter().filter_map(|now| self.history.use_at(matched, now.position));
            let then: u64 = then.map(|used| used.bytes).sum();
            let now: u64 = arguments.iter().map(|argument| argument.bytes).sum();
            let growth = if then > 0 && now > 0 { now as f32 / then as f32 } else { 1.0 };
            (op.micros, op.samples, op.refusals) =
                (past.micros * growth, past.samples, past.refusals);
        }
        self.history.push_op(op);
        arguments.iter().for_each(|&argument| self.add(argument));
    }

    /// Notes an argument or a result of the last operator.
    pub fn add(&mut self, Operand { id, bytes, effect, position }: Operand) {
        let now = self.history.end() - 1;
        let past = self.matched.and_then(|at| Some((at, *self.history.use_at(at, position)?)));
        let is_sure = self.position().is_some() && self.doubt < LOST / 2;
        let Some(live) = self.live.get_mut(&id) else { return };
        let variation = past.filter(|_| is_sure).map_or(0, |(_, past)| {
            if past.bytes == bytes { past.variation.saturating_sub(1) } else { VARIES_FOR }
        });
        let used = Use { id, bytes, effect, position, variation, previous: 0, next: 0 };
        self.history.push_use(used, live.last_use.replace(now));
        live.expected = None;
        let Some((matched, past)) = past else { return };
        // Read again, since a storage that plays itself has just given that use a successor.
        let next = self.history.use_at(matched, position).map_or(0, |past| past.next);
        live.expected = (next > 0).then_some(matched + u64::from(next));
        if live.role != Some(past.id) {
            if let Some(earlier) = live.role.replace(past.id) {
                self.players.remove(&earlier);
            }
            let ousted = self.players.insert(past.id, id);
            if let Some(ousted) = ousted.and_then(|ousted| self.live.get_mut(&ousted)) {
                ousted.role = None;
            }
        }
        if variation > 0 && effect == Effect::Makes {
            self.bytes_now = self.bytes_now * GROWTH_MEMORY + bytes as f64;
            self.bytes_then = self.bytes_then * GROWTH_MEMORY + past.bytes as f64;
            if (self.growth() - self.input.1).abs() > NEW_INPUT * self.input.1 {
                self.input = (now, self.growth());
            }
        }
    }

    /// Completes the last operator. See [`Op::fixed`].
    pub fn end(&mut self, fixed: u64, scratch: u64) {
        if let Some(op) = self.history.op_mut(self.history.end() - 1) {
            (op.fixed, op.scratch) = (fixed, scratch);
        }
    }

    /// Notes that a storage has been freed, or can no longer be paged.
    pub fn forget(&mut self, id: Id) {
        let Some(live) = self.live.remove(&id) else { return };
        if let Some(role) = live.role {
            self.players.remove(&role);
        }
        let effect = Effect::Frees;
        let used = Use { id, bytes: 0, effect, position: 0, variation: 0, previous: 0, next: 0 };
        self.history.push_use(used, None);
    }

    fn follow(&self, key: u64, arguments: &[Operand]) -> Option<Index> {
        let cursor = self.cursor?;
        (cursor..self.history.end().min(cursor + LONGEST_SKIP)).find(|&at| {
            let agreement = self.agreement(at, key, arguments, true);
            agreement.is_some_and(|agreeing| agreeing > 0 || at == cursor)
        })
    }

    /// How many arguments are known to have the roles of a past operator's. `None` if it is another
    /// operator, or if any is known not to.
    fn agreement(&self, at: Index, key: u64, arguments: &[Operand], by_role: bool) -> Option<u32> {
        let op = self.history.op(at).filter(|op| op.key == key)?;
        let (mut agreeing, mut past) = (0, self.history.uses(at).peekable());
        for argument in arguments {
            while past.next_if(|past| past.position < argument.position).is_some() {}
            let Some(past) = past.next_if(|past| past.position == argument.position) else {
                continue;
            };
            let role = self.role(argument.id).filter(|_| by_role);
            if past.id == argument.id || role == Some(past.id) {
                agreeing += 1;
            } else if argument.id < op.next_id || role.is_some_and(|role| role != argument.id) {
                return None;
            }
        }
        Some(agreeing)
    }

    /// Tries the past uses of the oldest argument.
    fn jump(&mut self, key: u64, arguments: &[Operand]) {
        let Some(anchor) = arguments.iter().map(|argument| argument.id).min() else { return };
        let earlier = |&at: &Index| {
            let used = self.history.uses(at).find(|used| used.id == anchor)?;
            (used.previous > 0).then(|| at - u64::from(used.previous))
        };
        let last_use = self.live.get(&anchor).and_then(|live| live.last_use);
        let candidates = std::iter::successors(last_use, earlier).take(MOST_CANDIDATES);
        let candidates =
            candidates.filter(|&at| self.agreement(at, key, arguments, false) > Some(0));
        let key_before = |at: Index, back| Some(self.history.op(at.checked_sub(back)?)?.key);
        let now = self.history.end();
        let length = |at: Index| {
            let is_same = |&back: &u64| {
                key_before(at, back).is_some_and(|key| Some(key) == key_before(now, back))
            };
            (1..LONGEST_MATCH).take_while(is_same).count()
        };
        self.matched = candidates.max_by_key(|&at| (length(at), at));
        self.matches = 0;
        if self.matched.is_some() {
            (self.doubt, self.jumps) = (0, self.jumps + 1);
            (self.bytes_now, self.bytes_then) = (0.0, 0.0);
            self.players.clear();
            self.live.values_mut().for_each(|live| (live.role, live.expected) = (None, None));
        }
    }
}
