//! Reading ranges of files to addresses. One thread can't copy out of the page cache nearly as fast
//! as a GPU's link takes it, so many read at once.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::{ptr, slice, thread};

use vramp_cuda::{Driver, Slot, StagingBuffers};
use vramp_pool::Gpu;

use crate::error::Error;
use crate::worker_pool;

/// A thread reads into one while the GPU drains the other.
const SLOTS_PER_THREAD: usize = 2;

#[derive(Clone, Copy)]
pub struct Range<'file> {
    pub file: &'file File,
    pub offset: u64,
    pub bytes: usize,
    /// `None` for the host.
    pub gpu: Option<Gpu>,
    pub address: u64,
}

#[derive(Clone, Copy)]
pub struct Tuning {
    /// Fewer are used where there are fewer cores or pieces.
    pub threads: NonZeroUsize,
    /// The most that one read takes, and so the size of a pinned buffer.
    pub piece_bytes: NonZeroUsize,
}

/// Copies every range, in no particular order. Whatever the result, no copy is in flight afterwards.
///
/// # Safety
///
/// The destinations must be writable and disjoint. Nothing else may use them during the call, and
/// that includes work that is still queued on a GPU.
pub unsafe fn transfer(
    ranges: &[Range],
    tuning: Tuning,
    is_cancelled: &mut dyn FnMut() -> bool,
) -> Result<(), Error> {
    let mut by_place = BTreeMap::<_, Vec<_>>::new();
    for piece in ranges.iter().flat_map(|range| range.pieces(tuning.piece_bytes.get())) {
        by_place.entry(piece.gpu).or_default().push(piece);
    }
    let cores = thread::available_parallelism().unwrap_or(tuning.threads);
    // The host goes last, so that a failure to set up the first buffers has changed nothing.
    for (place, pieces) in by_place.iter().rev() {
        let threads = tuning.threads.min(cores).get().min(pieces.len());
        if let Some(gpu) = *place {
            let (slots, bytes) = (threads * SLOTS_PER_THREAD, tuning.piece_bytes.get());
            let mut staging =
                StagingBuffers::new(Driver::start()?, gpu, slots, bytes).map_err(Error::Staging)?;
            let mut slots = staging.slots();
            let workers = slots.chunks_mut(SLOTS_PER_THREAD).map(|slots| {
                move |piece: &Range| {
                    slots.rotate_left(1);
                    // SAFETY: the caller vouches for the range, and its copy ends within this call.
                    unsafe { piece.upload(&mut slots[0]) }
                }
            });
            worker_pool::run(pieces, workers, is_cancelled)?;
            staging.finish()?;
        } else {
            // SAFETY: the caller vouches for the range, and each piece goes to one worker.
            let worker = |piece: &Range| unsafe { piece.read_in_place() };
            worker_pool::run(pieces, vec![worker; threads], is_cancelled)?;
        }
    }
    Ok(())
}

impl Range<'_> {
    fn pieces(self, most: usize) -> impl Iterator<Item = Self> {
        (0..self.bytes).step_by(most).map(move |start| Range {
            offset: self.offset + start as u64,
            address: self.address + start as u64,
            bytes: most.min(self.bytes - start),
            ..self
        })
    }

    fn read(&self, buffer: &mut [u8]) -> Result<(), Error> {
        self.file.read_exact_at(&mut buffer[..self.bytes], self.offset).map_err(Error::Read)
    }

    /// Safety: as for [`Slot::send`].
    unsafe fn upload(&self, slot: &mut Slot) -> Result<(), Error> {
        self.read(slot.buffer()?)?;
        // SAFETY: passed on to the caller.
        Ok(unsafe { slot.send(self.bytes, self.address) }?)
    }

    /// Safety: the destination is host memory that only this call uses.
    unsafe fn read_in_place(&self) -> Result<(), Error> {
        let start = ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: passed on to the caller.
        self.read(unsafe { slice::from_raw_parts_mut(start, self.bytes) })
    }
}
