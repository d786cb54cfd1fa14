//! Copies over the link, and their order with the program's work.
//!
//! Note [One stream]
//!
//! A copy waits for the work queued on the *current* stream, and that stream waits for the copy
//! before its block is used or reused. The host never waits, so it can run ahead of the GPU. That
//! is sound only while no other stream has unfinished work, so:
//!
//! - After work on another stream, or a collective, no transfer starts until the host has seen a
//!   fence over all streams finish. It gives up in time, and the job goes on with host pages.
//! - A stream that becomes current first waits for what the pager has queued on the last one.
//!   In a process with extensions that vramp does not know, the host waits for that instead.
//!
//! So nothing that the pager queues is ever behind a collective, and no wait that it adds can depend
//! on another process.

use std::time::Duration;

use vramp_pool::{Direction, DriverError, Event, Link, Stream, Timestamp};

use crate::costs::{Costs, Purpose};

/// How long the host waits for other streams. If they are waiting for a peer, and that for this
/// process's later work, they will not finish. Each time that happens, the next wait is halved.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_micros(20);

/// A copy that has been queued.
pub struct Ticket {
    event: Event,
    pub direction: Direction,
    /// When it should be over, on [`Transfers::clock`].
    ready: f64,
}

enum Others {
    Idle,
    Busy,
    /// They will be idle after this fence. The host may wait for it until this time.
    Fenced(Event, Duration),
}

pub struct Transfers {
    pub costs: Costs,
    current: Stream,
    others: Others,
    patience: Duration,
    /// Follows the last wait or copy that the pager queued on one of the program's streams.
    handover: Option<Event>,
    /// Whether the current stream has yet to wait for that.
    owes_wait: bool,
    /// Set from the first of those in the call in hand.
    stalled_since: Option<Timestamp>,
    /// Whether each copy stream already follows all that is queued on the current one.
    is_gated: [bool; 2],
    /// In microseconds: when the GPU should reach the end of the current stream, and of each copy
    /// stream. The host can't ask, since it is far ahead.
    clock: f64,
    busy_until: [f64; 2],
}

impl Transfers {
    pub fn new(link: &impl Link) -> Self {
        Transfers {
            costs: Costs::default(),
            current: Stream { gpu: link.gpu(), id: 0 },
            others: Others::Busy,
            patience: LONGEST_WAIT,
            handover: None,
            owes_wait: false,
            stalled_since: None,
            is_gated: [false; 2],
            clock: 0.0,
            busy_until: [0.0; 2],
        }
    }

    pub fn current(&self) -> Stream {
        self.current
    }

    /// Call first in each of the pager's operations.
    #[inline]
    pub fn open(&mut self, link: &mut impl Link, stream: u64) -> Result<(), DriverError> {
        self.is_gated = [false; 2];
        if stream != self.current.id {
            (self.current.id, self.owes_wait) = (stream, true);
            self.note_other_work(link);
        }
        // Only a capture that nobody announced can find a handover, and it runs no work yet.
        if let (true, Some(event)) = (self.owes_wait, &self.handover) {
            if link.is_capturing(self.current)? {
                return Ok(());
            }
            link.wait(self.current, event)?;
        }
        self.owes_wait = false;
        Ok(())
    }

    /// Whether the current stream has been held up in the operation in hand.
    pub fn has_stalled(&self) -> bool {
        self.stalled_since.is_some()
    }

    /// Call last, also after an error.
    #[inline]
    pub fn close(&mut self, link: &mut impl Link) -> Result<(), DriverError> {
        let Some(start) = self.stalled_since.take() else { return Ok(()) };
        let handover = match link.record(self.current) {
            Ok(event) => Some(event),
            Err(_) => {
                link.synchronize(self.current.gpu).expect("other streams could see a partial copy");
                None
            }
        };
        std::mem::replace(&mut self.handover, handover)
            .into_iter()
            .for_each(|old| link.recycle(old));
        let purpose = if self.costs.is_in_operator { Purpose::InnerStall } else { Purpose::Stall };
        self.costs.stop(link, (start, self.current), purpose)
    }

    /// Notes work that is not on the current stream.
    pub fn note_other_work(&mut self, link: &mut impl Link) {
        if let Others::Fenced(fence, _) = std::mem::replace(&mut self.others, Others::Busy) {
            link.recycle(fence);
        }
    }

    /// Whether transfers may start. See Note [One stream].
    pub fn is_alone(&mut self, link: &mut impl Link, may_wait: bool) -> Result<bool, DriverError> {
        if let Others::Busy = self.others {
            let Some(fence) = link.record_all(self.current.gpu)? else { return Ok(false) };
            self.others = Others::Fenced(fence, link.now() + self.patience);
        }
        let Others::Fenced(fence, deadline) = &self.others else { return Ok(true) };
        let began = link.now();
        while !link.is_done(fence)? {
            if !may_wait || began >= *deadline {
                return Ok(false);
            } else if link.now() >= *deadline {
                self.patience = SHORTEST_WAIT.max(self.patience / 2);
                return Ok(false);
            }
            link.pause(POLL);
        }
        self.note_other_work(link);
        self.others = Others::Idle;
        Ok(true)
    }

    /// Notes an operator that should take this many microseconds.
    pub fn advance(&mut self, micros: f32) {
        self.clock += f64::from(micros);
    }

    /// For how many microseconds the current stream should have to wait for a copy.
    pub fn delay(&self, ticket: Option<&Ticket>) -> f32 {
        ticket.map_or(0.0, |ticket| (ticket.ready - self.clock).max(0.0) as f32)
    }

    /// The same for the copies that are queued in one direction.
    pub fn backlog(&self, direction: Direction) -> f32 {
        (self.busy_until[direction as usize] - self.clock).max(0.0) as f32
    }

    /// After an error, the copy may be running all the same.
    pub fn start(
        &mut self,
        link: &mut impl Link,
        direction: Direction,
        (to, from, bytes): (u64, u64, u64),
    ) -> Result<Ticket, DriverError> {
        let stream = link.copy_stream(direction)?;
        if !self.is_gated[direction as usize] {
            let gate = link.record(self.current)?;
            let waited = link.wait(stream, &gate);
            link.recycle(gate);
            waited?;
            self.is_gated[direction as usize] = true;
        }
        let is_measured = self.costs.wants_copy_measured(direction, bytes);
        let start = is_measured.then(|| link.timestamp(stream)).transpose()?;
        let copied = link.copy(stream, to, from, bytes);
        if let Some(start) = start {
            self.costs.stop(link, (start, stream), Purpose::Copy(direction, bytes))?;
        }
        let event = copied.and_then(|()| link.record(stream))?;
        let busy_until = &mut self.busy_until[direction as usize];
        *busy_until = busy_until.max(self.clock) + f64::from(self.costs.transfer(direction, bytes));
        Ok(Ticket { event, direction, ready: *busy_until })
    }

    /// Makes the current stream wait for a copy, if there is one. After an error the ticket stays.
    pub fn finish(
        &mut self,
        link: &mut impl Link,
        ticket: &mut Option<Ticket>,
    ) -> Result<(), DriverError> {
        let Some(Ticket { event, ready, .. }) = ticket else { return Ok(()) };
        self.stall(link)?;
        link.wait(self.current, event)?;
        self.clock = self.clock.max(*ready);
        self.abandon(link, ticket.take());
        Ok(())
    }

    /// Gives a copy up. Returns the stream on which it may still be writing.
    pub fn abandon(&mut self, link: &mut impl Link, ticket: Option<Ticket>) -> Option<Stream> {
        let Ticket { event, direction, .. } = ticket?;
        link.recycle(event);
        Some(link.copy_stream(direction).expect("a stream that has had a copy exists"))
    }

    /// Call before the current stream is held up in any way.
    pub fn stall(&mut self, link: &mut impl Link) -> Result<(), DriverError> {
        self.is_gated = [false; 2];
        if self.stalled_since.is_none() {
            self.stalled_since = Some(link.timestamp(self.current)?);
        }
        Ok(())
    }

    /// Copies within the card, on the current stream. The ranges may overlap if `to` is the lower.
    pub fn shift(
        &mut self,
        link: &mut impl Link,
        (to, from, bytes): (u64, u64, u64),
    ) -> Result<(), DriverError> {
        let piece = to.abs_diff(from).min(bytes);
        assert!(to < from || piece == bytes, "a piece would overwrite the next");
        self.advance(self.costs.copy_on_card(bytes, bytes.div_ceil(piece)));
        let mut offsets = (0..bytes).step_by(piece as usize);
        offsets
            .try_for_each(|at| link.copy(self.current, to + at, from + at, piece.min(bytes - at)))
    }

    /// Waits for the copies to the host. Mapping a page takes 25 times as long while one runs.
    pub fn prepare_to_map(&mut self, link: &mut impl Link) -> Result<(), DriverError> {
        self.stall(link)?;
        let stream = link.copy_stream(Direction::ToHost)?;
        let last = link.record(stream)?;
        let result = wait_on_host(link, &last);
        link.recycle(last);
        self.clock = self.clock.max(self.busy_until[Direction::ToHost as usize]);
        result
    }

    /// Waits until every storage is whole for any stream, and for any process.
    pub fn publish(&mut self, link: &mut impl Link) -> Result<(), DriverError> {
        self.close(link)?;
        self.handover.iter().try_for_each(|event| wait_on_host(link, event))?;
        self.handover.take().into_iter().for_each(|event| link.recycle(event));
        Ok(())
    }
}

/// Only for the pager's own work, which is never behind a collective.
fn wait_on_host(link: &mut impl Link, event: &Event) -> Result<(), DriverError> {
    while !link.is_done(event)? {
        link.pause(POLL);
    }
    Ok(())
}
