//! A card and its host: two stocks of pages under one simulated GPU, with a link between them.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::{Call, SimDevice};
use crate::device::{Device, DriverError, Event, Gpu, Handle, Stream};
use crate::link::{Direction, Link, Timestamp};
use crate::units::PAGE;

/// By [`Direction`].
pub const COPY_STREAMS: [Stream; 2] =
    [Stream { gpu: 0, id: u64::MAX }, Stream { gpu: 0, id: u64::MAX - 1 }];

const USUAL_TIME: Duration = Duration::from_micros(100);

pub struct Tier {
    gpu: Rc<RefCell<SimDevice>>,
    capacity: u64,
    held: u64,
    /// Whether queued work finishes while the pool pauses. Otherwise it is stuck, as behind a
    /// collective.
    pub makes_progress: bool,
    /// Each copy that was started, as (to, from, bytes), for the test to carry out.
    pub copies: Vec<(u64, u64, u64)>,
    /// What any copy over the link is measured to take.
    pub copy_time: Duration,
    copy_stamps: BTreeSet<u64>,
}

impl Tier {
    /// The card, and the host.
    pub fn pair(card: u64, host: u64) -> (Tier, Tier) {
        let gpu = Rc::new(RefCell::new(SimDevice::new(card + host)));
        let tier = |capacity| Tier {
            gpu: gpu.clone(),
            capacity,
            held: 0,
            makes_progress: true,
            copies: Vec::new(),
            copy_time: USUAL_TIME,
            copy_stamps: BTreeSet::new(),
        };
        (tier(card), tier(host))
    }

    pub fn sim(&self) -> RefMut<'_, SimDevice> {
        self.gpu.borrow_mut()
    }

    pub fn held_bytes(&self) -> u64 {
        self.held
    }
}

impl Link for Tier {
    fn copy_stream(&mut self, direction: Direction) -> Result<Stream, DriverError> {
        Ok(COPY_STREAMS[direction as usize])
    }

    fn wait(&mut self, stream: Stream, event: &Event) -> Result<(), DriverError> {
        let sim = &mut *self.sim();
        sim.enter(Call::Wait)?;
        sim.timeline.wait_for(stream, &sim.events[&event.id]);
        Ok(())
    }

    fn copy(&mut self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<(), DriverError> {
        assert!(to.abs_diff(from) >= bytes, "a copy overlaps itself");
        if COPY_STREAMS.contains(&stream) {
            self.sim().enter(Call::Copy)?;
        }
        self.sim().access(stream, from..from + bytes, true);
        self.sim().access(stream, to..to + bytes, false);
        self.copies.push((to, from, bytes));
        Ok(())
    }

    fn timestamp(&mut self, stream: Stream) -> Result<Timestamp, DriverError> {
        let id = self.record(stream)?.id;
        self.copy_stamps.extend(COPY_STREAMS.contains(&stream).then_some(id));
        Ok(Timestamp(id))
    }

    fn elapsed(&mut self, _: &Timestamp, to: &Timestamp) -> Result<Option<Duration>, DriverError> {
        let time = if self.copy_stamps.contains(&to.0) { self.copy_time } else { USUAL_TIME };
        Ok(self.is_done(&Event { gpu: 0, id: to.0 })?.then_some(time))
    }

    fn recycle_timestamp(&mut self, timestamp: Timestamp) {
        self.recycle(Event { gpu: 0, id: timestamp.0 });
    }
}

impl Device for Tier {
    fn gpu(&self) -> Gpu {
        0
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn available(&mut self) -> Result<u64, DriverError> {
        Ok(self.sim().available()?.min(self.capacity - self.held))
    }

    fn create(&mut self) -> Result<Handle, DriverError> {
        if self.held + PAGE > self.capacity {
            return Err(DriverError::OutOfMemory);
        }
        let page = self.sim().create()?;
        self.held += PAGE;
        Ok(page)
    }

    fn release(&mut self, page: Handle) -> Result<(), DriverError> {
        self.sim().release(page)?;
        self.held -= PAGE;
        Ok(())
    }

    fn pause(&mut self, time: Duration) {
        // A stuck GPU lets time pass quickly, so that waiting it out takes few polls.
        self.sim().pause(if self.makes_progress { time } else { Duration::from_millis(10) });
        if self.makes_progress {
            self.sim().finish_all();
        }
        assert!(self.now() < Duration::from_secs(3600), "polled a stuck GPU for an hour");
    }

    fn reserve_addresses(&mut self, bytes: u64) -> Result<u64, DriverError> {
        self.sim().reserve_addresses(bytes)
    }

    fn map(&mut self, address: u64, page: Handle) -> Result<(), DriverError> {
        self.sim().map(address, page)
    }

    fn grant(&mut self, address: u64, gpu: Gpu) -> Result<(), DriverError> {
        self.sim().grant(address, gpu)
    }

    fn unmap(&mut self, address: u64) -> Result<(), DriverError> {
        self.sim().unmap(address)
    }

    fn is_capturing(&mut self, stream: Stream) -> Result<bool, DriverError> {
        self.sim().is_capturing(stream)
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        self.sim().record(stream)
    }

    fn record_all(&mut self, gpu: Gpu) -> Result<Option<Event>, DriverError> {
        self.sim().record_all(gpu)
    }

    fn is_done(&mut self, event: &Event) -> Result<bool, DriverError> {
        self.sim().is_done(event)
    }

    fn recycle(&mut self, event: Event) {
        self.sim().recycle(event);
    }

    fn synchronize(&mut self, gpu: Gpu) -> Result<(), DriverError> {
        assert!(self.makes_progress, "waited for a stuck GPU");
        self.sim().synchronize(gpu)
    }

    fn now(&self) -> Duration {
        self.sim().now()
    }
}
