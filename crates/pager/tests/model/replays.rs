//! Operators whose results depend on their inputs' contents, and calling them again.

use std::hash::BuildHasher;
use std::rc::Rc;

use rustc_hash::FxBuildHasher;
use vramp_pager::{Access, Call, Pager, Replayer};
use vramp_pool::DriverError;
use vramp_pool::sim::Tier;

use super::{GRAIN, Handle, Heap, Model, stream};

/// One call of such an operator. All its tensors are large.
pub struct Kernel {
    pub signature: u64,
    /// The bytes of each argument.
    pub sizes: Vec<u64>,
    /// The positions of those that it writes.
    pub written: Vec<u16>,
    pub overwrites: bool,
    pub is_repeatable: bool,
}

impl Kernel {
    /// The version of what it writes, less that tensor's position.
    pub fn result(&self, inputs: Vec<Option<u64>>) -> u64 {
        FxBuildHasher.hash_one((self.signature, inputs)) / 2
    }
}

impl Model {
    /// `None` after a failure that the test asked for.
    pub(super) fn restore(&mut self, call: Call, arguments: &[Access<Handle>]) -> Option<()> {
        self.restoring_on = call.stream;
        for _ in 0..8 {
            if !self.pager.needs_restoring(call, arguments) {
                return Some(());
            }
            let restored = vramp_pager::restore(self, call, arguments);
            self.after(restored)?;
        }
        panic!("restoring never ends");
    }

    /// The version that a block has, if all of it has one.
    fn read(&mut self, address: u64, bytes: u64) -> Option<u64> {
        self.sim().launch(stream(self.restoring_on), address..address + bytes);
        let (version, _) = *self.memory.get(&address)?;
        let is_whole = |offset| self.memory.get(&(address + offset)) == Some(&(version, offset));
        (0..bytes).step_by(GRAIN as usize).all(is_whole).then_some(version)
    }
}

impl Replayer<Tier, Tier, Heap> for Model {
    type Error = DriverError;

    fn with_pager<T>(
        &mut self,
        body: impl FnOnce(&mut Pager<Tier, Tier, Heap>) -> T,
    ) -> Result<T, DriverError> {
        match self.freed_meanwhile.take() {
            Some((handle, 0)) => self.free(handle),
            later => self.freed_meanwhile = later.map(|(handle, turns)| (handle, turns - 1)),
        }
        if let Some(on) = self.busy_meanwhile
            && let Some(scratch) = self.allocate(8 * GRAIN, on)
        {
            self.launch(scratch, on, true);
            self.free(scratch);
        }
        let result = body(&mut self.pager);
        Ok(self.after(Ok::<_, ()>(result)).expect("it is no error"))
    }

    fn replay(
        &mut self,
        kernel: &Rc<Kernel>,
        inputs: &[(u16, u64)],
        (output, bytes): (u16, u64),
    ) -> Result<u64, DriverError> {
        if self.replays_until_failure == Some(0) {
            return Err(DriverError::OutOfMemory);
        }
        self.replays_until_failure = self.replays_until_failure.map(|left| left - 1);
        assert_eq!(inputs.len(), kernel.sizes.len(), "an input is missing");
        let given = inputs.get(usize::from(output)).filter(|&&(_, address)| address != 0);
        let block = match given {
            Some(&(_, address)) => address,
            None => {
                self.allocate_block(bytes, self.restoring_on).ok_or(DriverError::OutOfMemory)?
            }
        };
        let read = inputs.iter().zip(&kernel.sizes).skip(kernel.overwrites.into());
        let read = read.map(|(&(_, address), &bytes)| self.read(address, bytes)).collect();
        if let Some((handle, _)) = self.freed_meanwhile
            && inputs.iter().any(|&(_, address)| address == self.storage(handle).pointer.address)
        {
            self.freed_meanwhile = Some((handle, 0));
        }
        let version = kernel.result(read) + if kernel.is_repeatable { 0 } else { 99 };
        self.read(block, bytes);
        self.fill(block, bytes, version + u64::from(output));
        for &other in kernel.written.iter().filter(|&&position| position != output) {
            let at = usize::from(other);
            self.fill(inputs[at].1, kernel.sizes[at], version + u64::from(other));
        }
        Ok(block)
    }

    fn are_equal(&mut self, blocks: [u64; 2], bytes: u64) -> Result<bool, DriverError> {
        let [first, second] = blocks.map(|block| self.read(block, bytes));
        self.sim().finish(stream(self.restoring_on));
        Ok(first == second)
    }

    fn cannot_restore(&mut self) -> DriverError {
        panic!("a storage can't be restored");
    }
}
