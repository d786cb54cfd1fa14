//! Staging buffers: pinned host memory, from which several threads copy to one GPU.

use std::marker::PhantomData;
use std::{ptr, slice};

use vramp_pool::{DriverError, Gpu};

use crate::driver::{Context, Driver};
use crate::sys;

/// Their copies run on a stream of their own, which waits for no other.
pub struct StagingBuffers {
    context: Context,
    stream: sys::CUstream,
    memory: *mut u8,
    slot_bytes: usize,
    /// One for each slot, recorded after that slot's latest copy.
    events: Vec<sys::CUevent>,
}

impl StagingBuffers {
    pub fn new(
        driver: Driver,
        gpu: Gpu,
        slots: usize,
        slot_bytes: usize,
    ) -> Result<Self, DriverError> {
        let bytes = slots.checked_mul(slot_bytes).ok_or(DriverError::OutOfMemory)?;
        let context = driver.context(gpu)?;

        let mut stream = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: see the crate's note.
        context.call("cuStreamCreate", || unsafe { sys::cuStreamCreate(&mut stream, flags) })?;
        // From here on, a failure drops `staging`, which releases what it has so far.
        let mut staging =
            StagingBuffers { context, stream, memory: ptr::null_mut(), slot_bytes, events: vec![] };

        let mut memory = ptr::null_mut();
        // SAFETY: see the crate's note.
        context.call("cuMemHostAlloc", || unsafe { sys::cuMemHostAlloc(&mut memory, bytes, 0) })?;
        staging.memory = memory.cast();

        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        for _ in 0..slots {
            let mut event = ptr::null_mut();
            // SAFETY: see the crate's note.
            context.call("cuEventCreate", || unsafe { sys::cuEventCreate(&mut event, flags) })?;
            staging.events.push(event);
        }
        Ok(staging)
    }

    pub fn slots(&mut self) -> Vec<Slot<'_>> {
        let slot = |(index, &event)| Slot {
            context: self.context,
            stream: self.stream,
            event,
            memory: self.memory.wrapping_add(index * self.slot_bytes),
            bytes: self.slot_bytes,
            staging: PhantomData,
        };
        self.events.iter().enumerate().map(slot).collect()
    }

    /// Waits until every copy has arrived.
    pub fn finish(&self) -> Result<(), DriverError> {
        synchronize(self.context, self.stream)
    }
}

impl Drop for StagingBuffers {
    fn drop(&mut self) {
        // These fail only in a broken context, which runs no more copies and tells its next user.
        let _ = self.finish();
        let context = self.context;
        for &event in &self.events {
            // SAFETY: the event is ours, and no slot outlives `self`.
            let _ = context.call("cuEventDestroy", || unsafe { sys::cuEventDestroy_v2(event) });
        }
        if !self.memory.is_null() {
            let memory = self.memory.cast();
            // SAFETY: the memory is ours, and no slot or copy uses it any more.
            let _ = context.call("cuMemFreeHost", || unsafe { sys::cuMemFreeHost(memory) });
        }
        // SAFETY: the stream is ours.
        let _ = context.call("cuStreamDestroy", || unsafe { sys::cuStreamDestroy_v2(self.stream) });
    }
}

/// One staging buffer.
pub struct Slot<'staging> {
    context: Context,
    stream: sys::CUstream,
    event: sys::CUevent,
    memory: *mut u8,
    bytes: usize,
    staging: PhantomData<&'staging mut ()>,
}

// SAFETY: the buffer and the event are this slot's alone, and threads may share a stream.
unsafe impl Send for Slot<'_> {}

impl Slot<'_> {
    /// The buffer, once the last copy from it has finished.
    pub fn buffer(&mut self) -> Result<&mut [u8], DriverError> {
        // SAFETY: see the crate's note. An event that was never recorded counts as complete.
        let wait = || unsafe { sys::cuEventSynchronize(self.event) };
        self.context.call("cuEventSynchronize", wait)?;
        // SAFETY: slots don't overlap, their memory outlives them, and the GPU is done with this one.
        Ok(unsafe { slice::from_raw_parts_mut(self.memory, self.bytes) })
    }

    /// Starts copying the buffer's first `bytes` to `address`.
    ///
    /// # Safety
    ///
    /// That range must be the caller's to write, on this buffer's GPU, until
    /// [`StagingBuffers::finish`] has returned or the buffers are dropped.
    pub unsafe fn send(&mut self, bytes: usize, address: u64) -> Result<(), DriverError> {
        assert!(bytes <= self.bytes);
        let (context, stream, memory) = (self.context, self.stream, self.memory.cast());
        // SAFETY: the source is within this slot, and the caller vouches for the destination.
        let copy = || unsafe { sys::cuMemcpyHtoDAsync_v2(address, memory, bytes, stream) };
        context.call("cuMemcpyHtoDAsync", copy)?;
        // SAFETY: see the crate's note.
        let record = || unsafe { sys::cuEventRecord(self.event, stream) };
        // Without its event, the copy would not hold `buffer` back.
        context.call("cuEventRecord", record).or_else(|_| synchronize(context, stream))
    }
}

fn synchronize(context: Context, stream: sys::CUstream) -> Result<(), DriverError> {
    // SAFETY: see the crate's note.
    context.call("cuStreamSynchronize", || unsafe { sys::cuStreamSynchronize(stream) })
}
