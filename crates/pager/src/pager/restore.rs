//! Making dropped storages again. An operator allocates, so it runs with the pager's lock let go.

use vramp_pool::{Device, DriverError, Link};

use super::Pager;
use super::room::Urgency;
use crate::plan::Id;
use crate::recipes::Step;
use crate::storages::{Access, Call, Storages};
use crate::table::Entry;

/// What restoring needs from the program. Only one thread may restore on a GPU at a time.
pub trait Replayer<C, H, S: Storages> {
    type Error: From<DriverError>;

    /// Runs `body` under the pager's lock.
    fn with_pager<T>(
        &mut self,
        body: impl FnOnce(&mut Pager<C, H, S>) -> T,
    ) -> Result<T, Self::Error>;

    /// Calls an operator again, with its large arguments at these addresses, by position. One with
    /// the address 0 gets a new block. Returns the block at `output`, of `bytes`, which no storage
    /// owns.
    fn replay(
        &mut self,
        call: &S::Replay,
        inputs: &[(u16, u64)],
        output: (u16, u64),
    ) -> Result<u64, Self::Error>;

    /// Whether two blocks have the same bytes. This waits for the current stream.
    fn are_equal(&mut self, blocks: [u64; 2], bytes: u64) -> Result<bool, Self::Error>;

    /// The error for a storage whose input was written unseen, or that a capture needs.
    fn cannot_restore(&mut self) -> Self::Error;
}

/// Restores whatever an operator needs, and whatever its writes would make impossible to restore.
pub fn restore<C: Device, H: Link, S: Storages, R: Replayer<C, H, S>>(
    replayer: &mut R,
    call: Call,
    arguments: &[Access<S::Handle>],
) -> Result<(), R::Error> {
    let mut held = Vec::new();
    let mut restore_all = || {
        while let Some(id) = replayer.with_pager(|pager| pager.next_to_restore(call, arguments))? {
            if call.is_captured {
                return Err(replayer.cannot_restore());
            }
            Restorer { replayer, stream: call.stream, held: &mut held, signatures: Vec::new() }
                .run(id)?;
            replayer.with_pager(|pager| pager.let_go(&mut held, 0))?;
        }
        Ok(())
    };
    let result = restore_all();
    replayer.with_pager(|pager| pager.let_go(&mut held, 0))?;
    result
}

struct Restorer<'a, R> {
    replayer: &'a mut R,
    stream: u64,
    held: &'a mut Vec<Id>,
    /// Of the calls that have run.
    signatures: Vec<u64>,
}

impl<R> Restorer<'_, R> {
    fn run<C: Device, H: Link, S: Storages>(&mut self, id: Id) -> Result<(), R::Error>
    where
        R: Replayer<C, H, S>,
    {
        let is_trial = self.replayer.with_pager(|pager| {
            pager.table.get(id).is_some() && std::mem::take(&mut pager.table[id].is_on_trial)
            // Another storage may have tried the same calls meanwhile.
            && pager.trial_outcome(id).is_none()
        })?;
        let was_dropped = self.hold(id)?;
        let is_stuck = |entry: &Entry<_>| entry.dropped.is_some();
        if was_dropped == Some(false)
            && self.replayer.with_pager(|pager| pager.table.get(id).is_some_and(is_stuck))?
        {
            return Err(self.replayer.cannot_restore());
        } else if was_dropped.is_none() || !is_trial {
            return Ok(());
        }
        self.signatures.clear();
        let block = match self.make(id) {
            Ok(Some(block)) => block,
            Ok(None) => return Ok(()),
            // The program has its own copy, and need not hear of it.
            Err(_) => {
                return self
                    .replayer
                    .with_pager(|pager| pager.recipes.judge(&self.signatures, false));
            }
        };
        let stream = self.stream;
        let original = self.replayer.with_pager(|pager| {
            pager.enter_replay(stream).and_then(|()| pager.address_for_replay(id))
        })?;
        let passed = original.map_err(R::Error::from).and_then(|original| {
            original
                .map(|(address, bytes)| self.replayer.are_equal([address, block], bytes))
                .transpose()
        });
        self.replayer.with_pager(|pager| {
            passed
                .iter()
                .flatten()
                .for_each(|&passed| pager.recipes.judge(&self.signatures, passed));
            let _ = pager.free(block);
        })?;
        passed.map(drop)
    }

    /// Holds a storage, and restores it if it is dropped. Returns whether it was, or `None` if it is
    /// gone or pinned.
    fn hold<C: Device, H: Link, S: Storages>(&mut self, id: Id) -> Result<Option<bool>, R::Error>
    where
        R: Replayer<C, H, S>,
    {
        let is_dropped = self.replayer.with_pager(|pager| {
            let is_held = pager.hold_for_replay(id);
            self.held.extend(is_held.then_some(id));
            is_held.then(|| pager.table[id].is_dropped())
        })?;
        if is_dropped == Some(true) {
            let Some(block) = self.make(id)? else { return Err(self.replayer.cannot_restore()) };
            self.replayer.with_pager(|pager| pager.take_restored(id, block))?;
        }
        Ok(is_dropped)
    }

    /// Follows a held storage's recipe into a new block. `None` if it has none, or an input is lost.
    fn make<C: Device, H: Link, S: Storages>(&mut self, id: Id) -> Result<Option<u64>, R::Error>
    where
        R: Replayer<C, H, S>,
    {
        let (steps, bytes, inputs) = self.replayer.with_pager(|pager| {
            let bytes = pager.table.get(id).map_or(0, |entry| entry.bytes);
            (pager.recipes.steps(id).to_vec(), bytes, pager.recipes.inputs(id).collect::<Vec<_>>())
        })?;
        let (kept, mut block) = (self.held.len(), 0);
        for input in inputs {
            if self.hold(input)?.is_none() {
                return Ok(None);
            }
        }
        for Step { call, signature, inputs, output, micros } in &steps {
            let stream = self.stream;
            let addresses = self.replayer.with_pager(|pager| {
                pager.enter_replay(stream)?;
                let address = |&(position, input)| {
                    let found = if input == id {
                        Some((block, 0))
                    } else {
                        pager.address_for_replay(input)?
                    };
                    Ok(found.map(|(address, _)| (position, address)))
                };
                let addresses: Result<Option<Vec<_>>, DriverError> =
                    inputs.iter().map(address).collect();
                pager.transfers.advance(*micros);
                addresses
            })?;
            self.signatures.push(*signature);
            let made = addresses.map_err(R::Error::from).and_then(|addresses| {
                let addresses = addresses.ok_or_else(|| self.replayer.cannot_restore())?;
                self.replayer.replay(call, &addresses, (*output, bytes))
            });
            block = *made.as_ref().unwrap_or(&block);
            let left = self.replayer.with_pager(|pager| pager.leave_replay(stream))?;
            let made = made.and(left.map_err(R::Error::from));
            if made.is_err() && block != 0 {
                self.replayer.with_pager(|pager| _ = pager.free(block))?;
            }
            made?;
        }
        self.replayer.with_pager(|pager| pager.let_go(self.held, kept))?;
        Ok(Some(block).filter(|&block| block != 0))
    }
}

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Returns false if the storage is gone or pinned. One that is busy still has its data.
    fn hold_for_replay(&mut self, id: Id) -> bool {
        if let Some(pointer) = self.table.get(id).map(Entry::pointer).filter(|at| at.is_guarded) {
            // This finds out whether it has lost its guard.
            self.rebind(id, pointer);
        }
        let is_known = self.table.get(id).is_some();
        if is_known {
            let entry = &mut self.table[id];
            (entry.holders, entry.replays) = (entry.holders + 1, entry.replays + 1);
            entry.is_leaving = false;
        }
        is_known
    }

    fn enter_replay(&mut self, stream: u64) -> Result<(), DriverError> {
        self.transfers.open(self.host.device_mut(), stream)?;
        (self.is_captured, self.is_foreign, self.calls) = (false, None, self.calls + 1);
        // This waits for other streams, so that the replay is not queued behind a collective.
        self.may_move(Urgency::Needed)?;
        self.transfers.stall(self.host.device_mut())
    }

    /// Makes other streams follow a replay, before its inputs' blocks can go to them.
    fn leave_replay(&mut self, stream: u64) -> Result<(), DriverError> {
        self.on_stream(stream, false, |this| this.transfers.stall(this.host.device_mut()))
    }

    /// Brings a held storage to the card if it can, and returns its address and bytes.
    fn address_for_replay(&mut self, id: Id) -> Result<Option<(u64, u64)>, DriverError> {
        self.start_fetch(id)?;
        self.finish_fetch(id)?;
        Ok(self.table.get(id).map(|entry| (entry.pointer().address, entry.bytes)))
    }

    /// Gives a dropped storage the block that was made for it.
    fn take_restored(&mut self, id: Id, block: u64) {
        let is_away = self.is_on_host(block);
        if self.table.get(id).is_some() {
            let users = self.table.set_restored(id, block, is_away);
            if self.table[id].storage.is_some() {
                self.own(block, users);
            }
            self.table[id].has_moved = true;
            self.fixed_on_host -= if is_away { self.table[id].size() } else { 0 };
            self.totals.recomputed += self.table[id].bytes;
            self.rebind(id, self.table[id].pointer());
        } else {
            let _ = self.free(block);
        }
    }

    /// Releases the storages from `kept` on.
    fn let_go(&mut self, held: &mut Vec<Id>, kept: usize) {
        for id in held.drain(kept..).rev() {
            if self.table.get(id).is_some() {
                let entry = &mut self.table[id];
                (entry.holders, entry.replays) = (entry.holders - 1, entry.replays - 1);
                self.settle(id);
            }
        }
    }
}
