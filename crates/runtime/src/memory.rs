//! One GPU's blocks: a pool, or in a job that spills, a pager with two of them.

use vramp_cuda::CudaDevice;
use vramp_pool::{
    AllocError, Block, DriverError, Gpu, Handle, Note, Pool, Segment, Stream, UnknownAddress,
};

use crate::page_source::PageSource;
use crate::torch::storages::TorchStorages;

pub(crate) type Pager = vramp_pager::Pager<PageSource, CudaDevice, TorchStorages>;

pub(crate) enum Memory {
    Plain(Box<Pool<PageSource>>),
    Paged(Box<Pager>),
    /// Only while the one turns into the other.
    Changing,
}

/// Makes the same call on the pool or on the pager.
macro_rules! either {
    ($memory:expr, $name:ident => $plain:expr, $paged:expr) => {
        match $memory {
            Memory::Plain($name) => $plain,
            Memory::Paged($name) => $paged,
            Memory::Changing => unreachable!("a panic has retired the lock"),
        }
    };
    ($memory:expr, $name:ident => $call:expr) => {
        either!($memory, $name => $call, $call)
    };
}

impl Memory {
    pub fn start_paging(&mut self, host: Pool<CudaDevice>, storages: TorchStorages) {
        *self = match std::mem::replace(self, Memory::Changing) {
            Memory::Plain(mut card) => {
                card.device_mut().keep_margin();
                Memory::Paged(Box::new(Pager::new(*card, host, storages)))
            }
            paged => paged,
        };
    }

    #[inline]
    pub fn card(&self) -> &Pool<PageSource> {
        either!(self, it => it, it.card())
    }

    #[inline]
    pub fn card_mut(&mut self) -> &mut Pool<PageSource> {
        either!(self, it => it, it.card_mut())
    }

    pub fn source(&mut self) -> &mut PageSource {
        self.card_mut().device_mut()
    }

    #[inline]
    pub fn pager(&mut self) -> Option<&mut Pager> {
        if let Memory::Paged(pager) = self { Some(pager) } else { None }
    }

    pub fn host(&self) -> Option<&Pool<CudaDevice>> {
        if let Memory::Paged(pager) = self { Some(pager.host()) } else { None }
    }

    #[inline]
    pub fn allocate(&mut self, bytes: u64, stream: u64) -> Result<Block, AllocError> {
        either!(self, it => it.allocate(bytes, stream))
    }

    #[inline]
    pub fn free(&mut self, address: u64) -> Result<Block, UnknownAddress> {
        either!(self, it => it.free(address))
    }

    pub fn lookup(&self, address: u64) -> Result<Block, UnknownAddress> {
        either!(self, it => it.lookup(address))
    }

    pub fn record_stream(&mut self, address: u64, stream: Stream) -> Result<(), UnknownAddress> {
        either!(self, it => it.record_stream(address, stream))
    }

    pub fn set_capturing(&mut self, is_capturing: bool) -> Result<(), DriverError> {
        either!(self, it => it.set_capturing(is_capturing), it.set_capturing(is_capturing)?);
        Ok(())
    }

    pub fn pages_of(&self, address: u64) -> Result<Vec<Handle>, UnknownAddress> {
        self.card().pages_of(address).or_else(|error| self.host().ok_or(error)?.pages_of(address))
    }

    pub fn add_peer(&mut self, peer: Gpu) -> Result<(), DriverError> {
        self.card_mut().add_peer(peer)?;
        self.pager().map_or(Ok(()), |pager| pager.host_mut().add_peer(peer))
    }

    pub fn set_journal(&mut self, enabled: bool) {
        self.card_mut().set_journal(enabled);
        self.pager().into_iter().for_each(|pager| pager.host_mut().set_journal(enabled));
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        let mut notes = self.card_mut().take_notes();
        notes.extend(self.pager().into_iter().flat_map(|pager| pager.host_mut().take_notes()));
        notes
    }

    pub fn layout(&self) -> Vec<Segment> {
        let mut segments = self.card().segments();
        segments.extend(self.host().into_iter().flat_map(Pool::segments));
        segments
    }
}
