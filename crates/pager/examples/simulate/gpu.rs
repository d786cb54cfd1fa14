//! A GPU that only keeps time. The figures are an H100's, in microseconds.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use vramp_pool::{
    Device, Direction, DriverError, Event, Gpu, Handle, Link, PAGE, Stream, Timestamp,
};

/// Bytes a microsecond.
pub const LINK: f64 = 48e3;
const ON_CARD: f64 = 1.3e6;
/// The host blocks when a stream has this many kernels queued.
const LONGEST_QUEUE: usize = 1000;
const TO_HOST: u64 = 2;

#[derive(Default)]
pub struct Machine {
    /// The host's clock.
    pub now: f64,
    /// When each stream will have finished its queue: the program's, and the two for copies.
    ends: [f64; 3],
    queue: VecDeque<f64>,
    events: HashMap<u64, f64>,
    ids: u64,
    pub mapped_pages: u64,
}

impl Machine {
    pub fn launch(&mut self, stream: u64, micros: f64) {
        self.now += 2.0;
        let end = &mut self.ends[stream as usize];
        *end = end.max(self.now) + micros;
        if stream == 0 {
            self.queue.push_back(*end);
            if self.queue.len() > LONGEST_QUEUE {
                self.now = self.queue.pop_front().map_or(self.now, |oldest| oldest.max(self.now));
            }
        }
    }

    /// As reading a result does.
    pub fn finish_stream(&mut self) {
        self.now = self.now.max(self.ends[0]);
    }

    fn event(&mut self, time: f64) -> Event {
        (self.now, self.ids) = (self.now + 1.5, self.ids + 1);
        self.events.insert(self.ids, time.max(self.now));
        Event { gpu: 0, id: self.ids }
    }

    fn change_mapping(&mut self, micros: f64) -> Result<(), DriverError> {
        self.now += if self.ends[TO_HOST as usize] > self.now { 20.0 * micros } else { micros };
        Ok(())
    }
}

/// The card's pages, or the host's.
pub struct Memory {
    pub machine: Rc<RefCell<Machine>>,
    pub capacity: u64,
    pub held: u64,
    pub is_host: bool,
}

impl Device for Memory {
    fn gpu(&self) -> Gpu {
        0
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn available(&mut self) -> Result<u64, DriverError> {
        Ok(self.capacity - self.held)
    }

    fn reserve_addresses(&mut self, _: u64) -> Result<u64, DriverError> {
        Ok((1 + u64::from(self.is_host)) << 50)
    }

    fn create(&mut self) -> Result<Handle, DriverError> {
        if self.held + PAGE > self.capacity {
            return Err(DriverError::OutOfMemory);
        }
        self.held += PAGE;
        let machine = &mut *self.machine.borrow_mut();
        machine.now += if self.is_host { 500.0 } else { 14.0 };
        machine.ids += 1;
        Ok(Handle(machine.ids))
    }

    fn release(&mut self, _: Handle) -> Result<(), DriverError> {
        self.held -= PAGE;
        Ok(())
    }

    fn map(&mut self, _: u64, _: Handle) -> Result<(), DriverError> {
        self.machine.borrow_mut().mapped_pages += 1;
        self.machine.borrow_mut().change_mapping(42.0)
    }

    fn grant(&mut self, _: u64, _: Gpu) -> Result<(), DriverError> {
        Ok(())
    }

    fn unmap(&mut self, _: u64) -> Result<(), DriverError> {
        self.machine.borrow_mut().change_mapping(25.0)
    }

    fn is_capturing(&mut self, _: Stream) -> Result<bool, DriverError> {
        Ok(false)
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        let machine = &mut *self.machine.borrow_mut();
        Ok(machine.event(machine.ends[stream.id as usize]))
    }

    fn record_all(&mut self, _: Gpu) -> Result<Option<Event>, DriverError> {
        let machine = &mut *self.machine.borrow_mut();
        Ok(Some(machine.event(machine.ends.into_iter().fold(0.0, f64::max))))
    }

    fn is_done(&mut self, event: &Event) -> Result<bool, DriverError> {
        let machine = self.machine.borrow();
        Ok(machine.events[&event.id] <= machine.now)
    }

    fn recycle(&mut self, event: Event) {
        self.machine.borrow_mut().events.remove(&event.id);
    }

    fn synchronize(&mut self, _: Gpu) -> Result<(), DriverError> {
        let machine = &mut *self.machine.borrow_mut();
        machine.now = machine.ends.into_iter().fold(machine.now, f64::max);
        Ok(())
    }

    fn now(&self) -> Duration {
        Duration::from_secs_f64(self.machine.borrow().now / 1e6)
    }

    fn pause(&mut self, time: Duration) {
        self.machine.borrow_mut().now += time.as_secs_f64() * 1e6 + 1.0;
    }
}

impl Link for Memory {
    fn copy_stream(&mut self, direction: Direction) -> Result<Stream, DriverError> {
        Ok(Stream { gpu: 0, id: 1 + direction as u64 })
    }

    fn wait(&mut self, stream: Stream, event: &Event) -> Result<(), DriverError> {
        let machine = &mut *self.machine.borrow_mut();
        let end = &mut machine.ends[stream.id as usize];
        (*end, machine.now) = (end.max(machine.events[&event.id]), machine.now + 1.5);
        Ok(())
    }

    fn copy(&mut self, stream: Stream, _: u64, _: u64, bytes: u64) -> Result<(), DriverError> {
        let speed = if stream.id == 0 { ON_CARD } else { LINK };
        self.machine.borrow_mut().launch(stream.id, 3.0 + bytes as f64 / speed);
        Ok(())
    }

    fn timestamp(&mut self, stream: Stream) -> Result<Timestamp, DriverError> {
        self.record(stream).map(|event| Timestamp(event.id))
    }

    fn elapsed(
        &mut self,
        from: &Timestamp,
        to: &Timestamp,
    ) -> Result<Option<Duration>, DriverError> {
        let machine = self.machine.borrow();
        let [from, to] = [from, to].map(|stamp| machine.events[&stamp.0]);
        Ok((to <= machine.now).then(|| Duration::from_secs_f64((to - from) / 1e6)))
    }

    fn recycle_timestamp(&mut self, timestamp: Timestamp) {
        self.recycle(Event { gpu: 0, id: timestamp.0 });
    }
}
