//! Measuring, on the GPU, how long a stream stands still in the waits that it is given.

use std::collections::VecDeque;
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use vramp_pool::{DriverError, Stream};

use crate::driver::{Context, check};

#[derive(Default)]
pub(crate) struct Stalls {
    /// The events before and after each wait that has not been counted, in order.
    pending: VecDeque<[u64; 2]>,
    unused: Vec<u64>,
    total: Duration,
}

impl Stalls {
    pub fn total(&self) -> Duration {
        self.total
    }

    /// `wait` queues the wait.
    pub fn time(
        &mut self,
        context: Context,
        stream: Stream,
        wait: impl FnOnce() -> Result<(), DriverError>,
    ) -> Result<(), DriverError> {
        self.count_finished(context)?;
        let before = self.record(context, stream)?;
        wait()?;
        let after = self.record(context, stream)?;
        self.pending.push_back([before, after]);
        Ok(())
    }

    fn count_finished(&mut self, context: Context) -> Result<(), DriverError> {
        while let Some(&events) = self.pending.front() {
            let ([before, after], mut milliseconds) = (events.map(|id| id as sys::CUevent), 0.0);
            let mut result = CUresult::CUDA_SUCCESS;
            context.call("cuEventElapsedTime", || {
                // SAFETY: the events are ours, and are never destroyed.
                result = unsafe { sys::cuEventElapsedTime_v2(&mut milliseconds, before, after) };
                CUresult::CUDA_SUCCESS
            })?;
            if result == CUresult::CUDA_ERROR_NOT_READY {
                break;
            }
            check("cuEventElapsedTime", result)?;
            self.total += Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default();
            self.unused.extend(self.pending.pop_front().into_iter().flatten());
        }
        Ok(())
    }

    fn record(&mut self, context: Context, stream: Stream) -> Result<u64, DriverError> {
        let mut event = self.unused.pop().map_or(ptr::null_mut(), |id| id as sys::CUevent);
        if event.is_null() {
            // SAFETY: see the crate's note.
            context.call("cuEventCreate", || unsafe { sys::cuEventCreate(&mut event, 0) })?;
        }
        // SAFETY: the event is ours, and the stream is the caller's current one.
        let record = || unsafe { sys::cuEventRecord(event, stream.id as sys::CUstream) };
        context.call("cuEventRecord", record).map(|()| event as u64)
    }
}
