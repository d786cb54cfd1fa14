//! All that one GPU's lock guards. A block is the card's, or in a job that spills, the host's.

use rustc_hash::FxHashMap;
use vramp_pool::{AllocError, Block, Device, Handle, Note, Pool, Segment, Stream, UnknownAddress};

use crate::failure::Failure;
use crate::segments::Segments;
use crate::share::Token;
use crate::spill::{self, Spill};
use crate::supply::Supply;
use crate::trials::{KEPT_BETWEEN_TRIALS, Trials};

pub(crate) struct State {
    pub pool: Pool<Supply>,
    pub spill: Option<Spill>,
    pub segments: Segments,
    /// The blocks that other processes may open, by address.
    pub shared: FxHashMap<u64, Token>,
    pub failures: u64,
    trials: Trials,
}

impl State {
    pub fn new(pool: Pool<Supply>, spill: Option<Spill>) -> Self {
        let (segments, shared, trials) = Default::default();
        State { pool, spill, segments, shared, failures: 0, trials }
    }

    #[inline]
    pub fn allocate(&mut self, bytes: u64, stream: u64) -> Result<Block, AllocError> {
        match &mut self.spill {
            None => self.pool.allocate(bytes, stream),
            Some(spill) => spill.allocate(&mut self.pool, bytes, stream),
        }
    }

    pub fn allocate_on_host(&mut self, bytes: u64, stream: u64) -> Result<Block, AllocError> {
        let spill = self.spill.as_mut().ok_or(AllocError::OutOfMemory)?;
        spill.allocate_on_host(&mut self.pool, bytes, stream).inspect(|_| spill::announce())
    }

    #[inline]
    pub fn free(&mut self, address: u64) -> Result<Block, UnknownAddress> {
        match &mut self.spill {
            None => self.pool.free(address),
            Some(spill) => spill.free(&mut self.pool, address),
        }
    }

    pub fn lookup(&self, address: u64) -> Result<Block, UnknownAddress> {
        match &self.spill {
            None => self.pool.lookup(address),
            Some(spill) => spill.lookup(&self.pool, address),
        }
    }

    pub fn pages_of(&self, address: u64) -> Result<Vec<Handle>, UnknownAddress> {
        self.pool.pages_of(address).or_else(|error| self.host().ok_or(error)?.pages_of(address))
    }

    pub fn record_stream(&mut self, address: u64, stream: Stream) -> Result<(), UnknownAddress> {
        match &mut self.spill {
            None => self.pool.record_stream(address, stream),
            Some(spill) => spill.record_stream(&mut self.pool, address, stream),
        }
    }

    pub fn set_capturing(&mut self, capturing: bool) {
        self.pool.set_capturing(capturing);
        if let Some(spill) = &mut self.spill {
            spill.set_capturing(&mut self.pool, capturing);
        }
    }

    pub fn set_journal(&mut self, enabled: bool) {
        self.pool.set_journal(enabled);
        if let Some(spill) = &mut self.spill {
            spill.host_mut().set_journal(enabled);
        }
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        let mut notes = self.pool.take_notes();
        notes.extend(self.spill.iter_mut().flat_map(|spill| spill.host_mut().take_notes()));
        notes
    }

    pub fn layout(&self) -> Vec<Segment> {
        let mut segments = self.pool.segments();
        segments.extend(self.host().into_iter().flat_map(Pool::segments));
        segments
    }

    /// What cuDNN's autotuning is offered: never more than the card itself could supply now.
    pub fn trial_workspace(&mut self, recent: &[u64]) -> Result<u64, Failure> {
        let free = self.pool.device_mut().cuda.free_bytes()?;
        let room = self.pool.device_mut().within_terms(free).min(self.pool.room_under_cap());
        let pageable = self.spill.as_ref().map_or(0, |spill| spill.pageable_bytes(&self.pool));
        let operands = recent.iter().filter_map(|&address| self.lookup(address).ok());
        let operand = operands.map(|block| block.size).max().unwrap_or(0);
        let bound = self.trials.bound(&self.pool, operand);
        Ok(bound.min(room + self.pool.idle_bytes() + pageable))
    }

    pub fn empty_cache(&mut self, after_trial: bool) -> Result<(), Failure> {
        if let Some(spill) = self.spill.as_mut().filter(|_| !after_trial) {
            spill.empty_cache(&mut self.pool)?;
        }
        self.pool.trim(if after_trial { KEPT_BETWEEN_TRIALS } else { 0 })?;
        Ok(self.pool.device_mut().settle()?)
    }

    fn host(&self) -> Option<&Pool<impl Device>> {
        self.spill.as_ref().map(Spill::host)
    }
}
