//! Starting copies between the card and the host, and waiting for them. See Note [Paging].

use std::time::Duration;

use super::Link;
use crate::device::{DriverError, Event, Stream};
use crate::pool::Pool;

/// A copy is given up after this long. That is beyond any backlog of kernels, so what blocks it is
/// probably a collective that waits for this process. Each time, the next gets a quarter as long.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
const LEAST_PATIENCE: Duration = Duration::from_millis(50);

const POLL: Duration = Duration::from_micros(5);

#[derive(Default)]
pub(super) struct Transfers {
    /// Known before the first copy starts.
    stream: Option<Stream>,
    /// Behind a copy that was given up. Until it is done, no other is started or waited for.
    stuck: Option<Event>,
    given_up: u32,
    /// No queued work depends on another process, so streams may be made to wait.
    pub is_alone: bool,
    /// The time for which a stream had nothing to do but wait for a copy.
    pub stalled: Duration,
}

impl Transfers {
    /// The stream that may still be using the blocks of a copy that was not seen to finish.
    pub fn stream(&self) -> Option<Stream> {
        self.stream
    }

    /// Whether a copy may be started or waited for, on behalf of `stream`.
    pub fn are_possible(
        &mut self,
        card: &mut Pool<impl Link>,
        stream: u64,
    ) -> Result<bool, DriverError> {
        if !card.may_query_for(stream)? {
            return Ok(false);
        }
        let device = card.device_mut();
        if let Some(event) = &self.stuck
            && device.is_done(event)?
            && let Some(event) = self.stuck.take()
        {
            device.recycle(event);
        }
        Ok(self.stuck.is_none())
    }

    /// Returns the event behind the copy, or `None` if the driver has no fences. After an error the
    /// copy may be under way all the same.
    pub fn start(
        &mut self,
        card: &mut Pool<impl Link>,
        (to, from, bytes): (u64, u64, u64),
    ) -> Result<Option<Event>, DriverError> {
        let gpus = card.gpus().to_vec();
        let device = card.device_mut();
        let stream = *self.stream.insert(device.copy_stream()?);
        for gpu in gpus {
            let Some(fence) = device.record_all(gpu)? else { return Ok(None) };
            let ordered = device.copy_after(&fence);
            device.recycle(fence);
            ordered?;
        }
        device.copy(to, from, bytes)?;
        device.record(stream).map(Some)
    }

    /// Returns whether all later work will run after the copy. `waiter` is the stream that needs it.
    pub fn order(
        &mut self,
        card: &mut Pool<impl Link>,
        copied: &Event,
        waiter: u64,
    ) -> Result<bool, DriverError> {
        if self.is_alone && card.gpus().len() == 1 && self.are_possible(card, waiter)? {
            let device = card.device_mut();
            let waiter = Stream { gpu: device.gpu(), id: waiter };
            if device.is_done(copied)? || device.hold_all_work(copied, waiter)? {
                return Ok(true);
            }
        }
        self.wait(card, copied, waiter)
    }

    /// Returns whether the copy has finished. `waiter` is the stream that is held up meanwhile.
    pub fn wait(
        &mut self,
        card: &mut Pool<impl Link>,
        copied: &Event,
        waiter: u64,
    ) -> Result<bool, DriverError> {
        if !self.are_possible(card, waiter)? {
            return Ok(false);
        }
        let device = card.device_mut();
        if device.is_done(copied)? {
            return Ok(true);
        }
        let drained = device.record(Stream { gpu: device.gpu(), id: waiter })?;
        let finished = self.poll(device, copied, &drained);
        device.recycle(drained);
        if finished == Ok(false) {
            self.given_up += 1;
            self.stuck = self.stream.map(|stream| device.record(stream)).transpose()?;
        }
        finished
    }

    fn poll(
        &mut self,
        device: &mut impl Link,
        copied: &Event,
        drained: &Event,
    ) -> Result<bool, DriverError> {
        let patience = (FIRST_PATIENCE / 4u32.saturating_pow(self.given_up)).max(LEAST_PATIENCE);
        let deadline = device.now() + patience;
        let (mut idle_since, mut finished) = (None, false);
        while !finished && device.now() < deadline {
            if idle_since.is_none() && device.is_done(drained)? {
                idle_since = Some(device.now());
            }
            device.pause(POLL);
            finished = device.is_done(copied)?;
        }
        self.stalled += idle_since.map_or(Duration::ZERO, |since| device.now() - since);
        Ok(finished)
    }
}
