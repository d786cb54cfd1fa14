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

/// How many copies there have been, and how many bytes of them cross the link. They run in order.
#[derive(Clone, Copy, Default)]
struct Position {
    copies: u64,
    bytes: u64,
}

/// A copy that has been queued.
pub(super) struct Ticket {
    pub copied: Event,
    position: Position,
}

#[derive(Default)]
pub(super) struct Transfers {
    /// Known before the first copy starts.
    stream: Option<Stream>,
    /// Behind a copy that was given up. Until it is done, no other is started or waited for.
    stuck: Option<Event>,
    given_up: u32,
    queued: Position,
    /// All later work is sure to run after the copies up to here.
    ordered: Position,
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

    /// Makes later copies run after all work so far. Returns false if the driver has no fences.
    pub fn follow_all_work(&mut self, card: &mut Pool<impl Link>) -> Result<bool, DriverError> {
        for gpu in card.gpus().to_vec() {
            let device = card.device_mut();
            let Some(fence) = device.record_all(gpu)? else { return Ok(false) };
            let ordered = device.copy_after(&fence);
            device.recycle(fence);
            ordered?;
        }
        Ok(true)
    }

    /// Call after [`Transfers::follow_all_work`]. After an error the copy may be under way.
    pub fn start(
        &mut self,
        card: &mut Pool<impl Link>,
        (to, from, bytes): (u64, u64, u64),
    ) -> Result<Ticket, DriverError> {
        let crosses = [to, from].iter().any(|address| !card.addresses().contains(address));
        let device = card.device_mut();
        let stream = *self.stream.insert(device.copy_stream()?);
        device.copy(to, from, bytes)?;
        self.queued.copies += 1;
        self.queued.bytes += if crosses { bytes } else { 0 };
        Ok(Ticket { copied: device.record(stream)?, position: self.queued })
    }

    /// At most how many bytes must cross the link before a new copy could start.
    pub fn backlog(&self) -> u64 {
        self.queued.bytes - self.ordered.bytes
    }

    /// At most how many bytes must cross the link before this copy is over.
    pub fn behind(&self, ticket: &Ticket) -> u64 {
        ticket.position.bytes.saturating_sub(self.ordered.bytes)
    }

    /// Returns whether all later work already runs after the copy. Copies must be possible.
    pub fn look_at(
        &mut self,
        card: &mut Pool<impl Link>,
        ticket: &Ticket,
    ) -> Result<bool, DriverError> {
        if ticket.position.copies > self.ordered.copies {
            if !card.device_mut().is_done(&ticket.copied)? {
                return Ok(false);
            }
            self.ordered = ticket.position;
        }
        Ok(true)
    }

    /// Returns whether all later work will run after the copy. `waiter` is the stream that needs it.
    pub fn order(
        &mut self,
        card: &mut Pool<impl Link>,
        ticket: &Ticket,
        waiter: u64,
    ) -> Result<bool, DriverError> {
        if !self.are_possible(card, waiter)? {
            return Ok(false);
        }
        if self.look_at(card, ticket)? {
            return Ok(true);
        }
        let stream = Stream { gpu: card.device().gpu(), id: waiter };
        let may_hold = self.is_alone && card.gpus().len() == 1;
        let is_ordered = may_hold && card.device_mut().hold_all_work(&ticket.copied, stream)?
            || self.wait(card, &ticket.copied, waiter)?;
        if is_ordered {
            self.ordered = ticket.position;
        }
        Ok(is_ordered)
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
