//! Around each operator: bringing its storages to the card, and holding them there.

use vramp_pool::{Class, Device, DriverError, Link, Timestamp};

use super::Pager;
use super::room::Urgency;
use crate::costs::Purpose;
use crate::plan::{Effect, Id, Operand, State};
use crate::storages::{Access, Call, Conduct, Pointer, Recorded, Storages};

/// An operator is timed in this many periods.
const SAMPLES: u8 = 5;

/// The storages that an operator holds. It must go back through [`Pager::end`].
#[derive(Default)]
#[must_use]
pub struct Lease {
    held: Vec<Id>,
    /// How many of those are its own arguments. The rest come from the operators that it called.
    arguments: usize,
    /// Its place in the history.
    index: Option<u64>,
    timer: Option<(Timestamp, Purpose)>,
    /// The storages that it writes.
    written: Vec<Operand>,
    /// Set if the plan wants the call kept, so that it can be made again.
    inputs: Option<Vec<(u16, Id)>>,
}

impl Lease {
    pub fn wants_recording(&self) -> bool {
        self.inputs.is_some()
    }
}

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Call before an operator reads its arguments' addresses, once [`Pager::needs_restoring`] is
    /// false. After an error it must not run.
    pub fn begin(
        &mut self,
        call: Call,
        arguments: &[Access<S::Handle>],
    ) -> Result<Lease, DriverError> {
        let mut lease = Lease::default();
        let prepared = self.on_stream(call.stream, call.is_captured, |this| {
            let operands = this.hold_all(&mut lease, arguments, false);
            lease.arguments = lease.held.len();
            // This comes before the plan, which could drop what depends on them.
            let may_change = |operand: &&Operand| {
                operand.effect != Effect::Reads || call.conduct != Conduct::Launches
            };
            if !this.recipes.is_empty() {
                operands
                    .iter()
                    .filter(may_change)
                    .for_each(|operand| this.detach_dependants(operand.id));
            }
            let is_wanted = this.prepare(&mut lease, call, &operands)?;
            lease.inputs = is_wanted.then(|| this.inputs_to_record(arguments, &operands)).flatten();
            lease.written = operands;
            lease.written.retain(|operand| operand.effect != Effect::Reads);
            if is_wanted && lease.inputs.is_none() {
                this.note_unrecorded(&lease);
            }
            Ok(())
        });
        match prepared.and_then(|()| self.start_timer(&mut lease)) {
            Ok(()) => Ok(lease),
            Err(error) => {
                lease.held.into_iter().for_each(|id| self.release(id));
                Err(error)
            }
        }
    }

    /// Call once the operator's kernels are queued, or it has failed. `results` has the tensors that
    /// it returned. If it ran inside another that may have read addresses, `outer` is that one's
    /// lease, which then holds these storages too.
    pub fn end(
        &mut self,
        mut lease: Lease,
        call: Call,
        results: &[Access<S::Handle>],
        recorded: Option<Recorded<S::Replay>>,
        outer: Option<&mut Lease>,
    ) -> Result<(), DriverError> {
        let opened = self.on_stream(call.stream, call.is_captured, |_| Ok(()));
        let timed = lease.timer.take().map_or(Ok(()), |(start, purpose)| {
            self.transfers.costs.is_in_operator = false;
            let stream = vramp_pool::Stream { id: call.stream, ..self.transfers.current() };
            if self.is_capturing {
                self.host.device_mut().recycle_timestamp(start);
                return Ok(());
            }
            self.transfers.costs.stop(self.host.device_mut(), (start, stream), purpose)
        });
        let made = self.hold_all(&mut lease, results, true);
        if lease.index.is_some_and(|index| index + 1 == self.predictor.history.end()) {
            made.iter().for_each(|&operand| self.predictor.add(operand));
            let bytes: u64 = made.iter().map(|operand| operand.bytes).sum();
            let fixed = self.fixed();
            self.predictor.end(fixed, self.peak_fixed.saturating_sub(fixed + bytes));
        }
        if !self.recipes.is_empty() || lease.wants_recording() {
            // An outer operator's own kernels may yet write these tensors. And a replay must write
            // nothing but its output.
            let recorded = recorded
                .filter(|_| outer.is_none() && (lease.written.is_empty() || made.is_empty()));
            let has_failed =
                |recorded: &Recorded<_>| self.recipes.has_passed(recorded.signature) == Some(false);
            if lease.wants_recording() && recorded.as_ref().is_none_or(has_failed) {
                self.note_unrecorded(&lease);
            }
            let micros = lease
                .index
                .and_then(|index| self.predictor.history.op(index))
                .map_or(0.0, |op| op.micros);
            let step = recorded
                .zip(lease.inputs.take())
                .map(|(recorded, inputs)| (recorded, inputs, micros));
            self.update_recipes((&lease.written, &made), step);
        }
        if call.conduct == Conduct::Communicates {
            self.transfers.note_other_work(self.host.device_mut());
        }
        if call.conduct != Conduct::Launches || call.is_captured {
            lease.held.drain(..).for_each(|id| self.pin_if_known(id));
        }
        match outer {
            Some(outer) => outer.held.append(&mut lease.held),
            None => lease.held.into_iter().for_each(|id| self.release(id)),
        }
        opened.and(timed)
    }

    /// Whether this is one of an operator's arguments, so that it has said whether it writes it.
    pub fn is_held_by(&self, lease: &Lease, storage: S::Handle) -> bool {
        self.table.find(storage).is_some_and(|id| lease.held[..lease.arguments].contains(&id))
    }

    /// Pins a block whose address is about to leave the process.
    pub fn pin_block(&mut self, address: u64) -> Result<(), DriverError> {
        match (self.table.at(address), self.lookup(address)) {
            (Some(id), _) => self.pin(id),
            (None, Ok(block)) => self.table.pin(address, block.size),
            (None, Err(_)) => {}
        }
        self.transfers.publish(self.host.device_mut())
    }

    /// Returns the storages that the lease did not have yet.
    fn hold_all(
        &mut self,
        lease: &mut Lease,
        accesses: &[Access<S::Handle>],
        are_results: bool,
    ) -> Vec<Operand> {
        let mut operands: Vec<Operand> = Vec::with_capacity(accesses.len());
        for &Access { storage, writes, position } in accesses {
            let effect = if writes { Effect::Writes } else { Effect::Reads };
            let known = self.table.find(storage);
            if let Some(id) =
                known.filter(|id| self.table[*id].holders > 0 && lease.held.contains(id))
            {
                let earlier = operands.iter_mut().filter(|operand| operand.id == id && writes);
                earlier
                    .filter(|earlier| earlier.effect == Effect::Reads)
                    .for_each(|earlier| earlier.effect = effect);
                continue;
            }
            let (id, effect) = match known.filter(|&id| self.hold(id)) {
                Some(id) => (id, effect),
                None => match self.adopt(storage) {
                    Some(id) if writes || are_results => (id, Effect::Makes),
                    Some(id) => (id, effect),
                    None => continue,
                },
            };
            lease.held.push(id);
            operands.push(Operand { id, bytes: self.table[id].size(), effect, position });
        }
        operands
    }

    /// Returns false if the storage has been pinned instead.
    fn hold(&mut self, id: Id) -> bool {
        let pointer = self.table[id].pointer();
        if pointer.is_guarded && !self.rebind(id, Pointer { is_guarded: false, ..pointer }) {
            self.pin_if_known(id);
            return false;
        }
        let entry = &mut self.table[id];
        (entry.holders, entry.is_leaving) = (entry.holders + 1, false);
        true
    }

    fn release(&mut self, id: Id) {
        let Some(entry) = self.table.get(id).filter(|entry| entry.operators() > 0) else { return };
        if entry.operators() == 1
            && !self.rebind(id, Pointer { is_guarded: true, ..entry.pointer() })
        {
            return self.pin_if_known(id);
        }
        self.table[id].holders -= 1;
        self.bury_if_unneeded(id);
    }

    fn pin_if_known(&mut self, id: Id) {
        if self.table.get(id).is_some_and(|entry| entry.storage.is_some()) {
            self.pin(id);
        }
    }

    /// Begins to follow a storage, if it owns a large block that may move.
    fn adopt(&mut self, storage: S::Handle) -> Option<Id> {
        let address = self.storages.block_of(storage).filter(|&at| !self.table.is_pinned(at))?;
        let block =
            self.lookup(address).ok().filter(|block| Class::of(block.size) == Class::Large)?;
        // The block has changed hands.
        if let Some(former) = self.table.at(address) {
            self.pin(former);
            return None;
        }
        let (id, is_away) = (self.predictor.new_id(), self.is_on_host(address));
        self.fixed_on_host -= if is_away { block.size } else { 0 };
        self.storages.watch(storage);
        self.table.insert(id, storage, (address, block.requested), is_away);
        Some(id)
    }

    /// Keeps plans from counting on an operator that could not be recorded.
    fn note_unrecorded(&mut self, lease: &Lease) {
        if let Some(op) = lease.index.and_then(|index| self.predictor.history.op_mut(index)) {
            op.refusals += 1;
        }
    }

    /// Whether a storage is away, and no other operator may be using it there.
    fn may_come_back(&self, id: Id) -> bool {
        self.table
            .get(id)
            .is_some_and(|entry| entry.is_away() && entry.holders == entry.replays.max(1))
    }

    /// For a storage that the caller holds, and needs now.
    pub(super) fn start_fetch(&mut self, id: Id) -> Result<(), DriverError> {
        if self.may_come_back(id)
            && self.table[id].card().is_none()
            && self.may_move(Urgency::Needed)?
            && let Some(block) = self.place(self.table[id].bytes, Urgency::Needed)?
        {
            self.fetch(id, block)?;
        }
        Ok(())
    }

    pub(super) fn finish_fetch(&mut self, id: Id) -> Result<(), DriverError> {
        if self.may_come_back(id)
            && self.table[id].card().is_some()
            && self.may_move(Urgency::Needed)?
        {
            self.land(id)?;
        }
        Ok(())
    }

    /// Returns whether the plan wants the operator recorded.
    fn prepare(
        &mut self,
        lease: &mut Lease,
        call: Call,
        operands: &[Operand],
    ) -> Result<bool, DriverError> {
        let mut micros = 0.0;
        // A storage that is only being pinned has no future to learn.
        if self.is_learning && call.conduct == Conduct::Launches {
            let bytes = operands.iter().map(|operand| operand.bytes).sum();
            let guess = self.transfers.costs.copy_on_card(bytes, 1);
            self.predictor.begin((call.key, call.is_replayable), operands, guess);
            let index = self.predictor.history.end() - 1;
            micros = self.predictor.history.op(index).map_or(0.0, |op| op.micros);
            (lease.index, self.peak_fixed) = (Some(index), 0);
        }
        let is_planned = lease.index.is_some() && self.is_short();
        let is_wanted = is_planned && self.follow_plan()?;
        // What is pinned on the card is lost to everything else.
        if call.conduct == Conduct::Launches || self.table.pinned_bytes() < self.ceiling / 4 * 3 {
            operands.iter().try_for_each(|operand| self.start_fetch(operand.id))?;
        }
        if is_planned {
            self.prefetch()?;
        }
        for &Operand { id, effect, .. } in operands {
            self.finish_fetch(id)?;
            match self.table.get(id).map(|entry| entry.state) {
                Some(State::Away) => self.drop_spare(id),
                Some(State::Clean) if effect != Effect::Reads => {
                    self.table[id].state = State::Dirty
                }
                _ => {}
            }
        }
        self.transfers.advance(micros);
        let has_moved =
            |operand: &Operand| self.table.get(operand.id).is_some_and(|entry| entry.has_moved);
        if call.conduct != Conduct::Launches && !call.is_captured && operands.iter().any(has_moved)
        {
            self.transfers.publish(self.host.device_mut())?;
        }
        Ok(is_wanted && call.is_replayable && !call.is_captured)
    }

    fn start_timer(&mut self, lease: &mut Lease) -> Result<(), DriverError> {
        let (Some(index), true) = (lease.index, self.is_short()) else { return Ok(()) };
        let is_slow =
            lease.held.iter().any(|&id| self.table.get(id).is_some_and(|entry| entry.is_away()));
        self.totals.slow_operators += u64::from(is_slow);
        let is_known = self.predictor.history.op(index).is_none_or(|op| op.samples >= SAMPLES);
        if (is_slow || !is_known) && !self.is_capturing && !self.is_captured {
            let start = self.host.device_mut().timestamp(self.transfers.current())?;
            self.transfers.costs.is_in_operator = true;
            lease.timer = Some((
                start,
                if is_slow { Purpose::SlowOperator } else { Purpose::Operator(index) },
            ));
        }
        Ok(())
    }
}
