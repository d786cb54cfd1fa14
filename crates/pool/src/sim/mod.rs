//! A strict simulated GPU. It panics wherever a real one would misbehave, usually in silence: on an
//! illegal call, on unmapping under unfinished work, and on memory shared by unordered streams.
//!
//! Work never finishes by itself, so every race that could happen does.

mod tier;
mod timeline;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::device::{Device, DriverError, Event, Gpu, Handle, Stream};
use crate::units::PAGE;
pub use tier::{COPY_STREAMS, Tier};
use timeline::{Clock, Timeline};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    Available,
    ReserveAddresses,
    Create,
    Release,
    Map,
    Grant,
    Unmap,
    IsCapturing,
    Record,
    RecordAll,
    IsDone,
    Synchronize,
    Wait,
    Copy,
}

impl Call {
    /// Rounded from driver 580 on an H200 that was running kernels.
    fn cost(self) -> Duration {
        Duration::from_micros(match self {
            Call::Grant => 35,
            Call::Unmap => 25,
            Call::Create | Call::Release | Call::Available | Call::ReserveAddresses => 12,
            _ => 1,
        })
    }
}

/// The work that a stream had queued at one time.
pub struct Mark(Clock);

struct Mapping {
    page: Handle,
    granted: Vec<Gpu>,
}

/// A kernel's use of part of one page.
struct Access {
    stream: Stream,
    tick: u64,
    address: u64,
    bytes: Range<u64>,
    /// A copy's source may be overwritten meanwhile, if nobody then uses the result.
    is_source: bool,
}

#[derive(Default)]
struct Page {
    mappings: usize,
    accesses: Vec<Access>,
}

/// GPU 0 of a machine whose other GPUs only run work.
#[derive(Default)]
pub struct SimDevice {
    capacity: u64,
    /// Bytes that other processes hold.
    neighbours: u64,
    addresses: Range<u64>,
    pages: FxHashMap<Handle, Page>,
    mappings: FxHashMap<u64, Mapping>,
    timeline: Timeline,
    events: FxHashMap<u64, Clock>,
    last_id: u64,
    capturing: Option<Stream>,
    destroyed: FxHashSet<Stream>,
    lacks_fences: bool,
    address_limit: Option<u64>,
    slowdown: u32,
    calls: BTreeMap<Call, u64>,
    call_count: u64,
    /// The numbers of the calls that fail, and how.
    failing: Option<(Range<u64>, DriverError)>,
    clock: Duration,
}

impl SimDevice {
    pub fn new(capacity: u64) -> Self {
        SimDevice { capacity, slowdown: 1, ..SimDevice::default() }
    }

    /// Behaves like a driver from before CUDA 12.5, which has no event over all streams.
    pub fn without_fences(self) -> Self {
        SimDevice { lacks_fences: true, ..self }
    }

    /// Refuses to reserve more addresses than this at once, as under `ulimit -v`.
    pub fn with_address_limit(self, bytes: u64) -> Self {
        SimDevice { address_limit: Some(bytes), ..self }
    }

    /// Makes every call take this many times as long, as when other processes keep the driver busy.
    pub fn slowed(self, factor: u32) -> Self {
        SimDevice { slowdown: factor, ..self }
    }

    /// Lets `after` more calls through, and then fails `count` of them.
    pub fn fail(&mut self, after: u64, count: u64, error: DriverError) {
        let first = self.call_count + after;
        self.failing = Some((first..first.saturating_add(count), error));
    }

    pub fn stop_failing(&mut self) {
        self.failing = None;
    }

    /// Lets other processes hold up to `bytes`, as far as they are free.
    pub fn set_neighbours(&mut self, bytes: u64) {
        self.neighbours = bytes.min(self.capacity - self.held_bytes());
    }

    pub fn set_capturing(&mut self, stream: Option<Stream>) {
        self.capturing = stream;
    }

    /// Its queued work goes on, but any call that names it is illegal.
    pub fn destroy_stream(&mut self, stream: Stream) {
        self.destroyed.insert(stream);
    }

    pub fn held_bytes(&self) -> u64 {
        self.pages.len() as u64 * PAGE
    }

    pub fn free_bytes(&self) -> u64 {
        self.capacity - self.neighbours - self.held_bytes()
    }

    pub fn mapping_count(&self) -> usize {
        self.mappings.len()
    }

    pub fn event_count(&self) -> usize {
        self.events.len()
    }

    /// The page that `gpu` reaches through `address`.
    pub fn resolve(&self, address: u64, gpu: Gpu) -> Option<Handle> {
        let mapping = self.mappings.get(&(address / PAGE * PAGE))?;
        mapping.granted.contains(&gpu).then_some(mapping.page)
    }

    pub fn calls(&self, call: Call) -> u64 {
        self.calls.get(&call).copied().unwrap_or(0)
    }

    pub fn call_count(&self) -> u64 {
        self.call_count
    }

    /// Lets the program spend time outside the driver.
    pub fn advance(&mut self, time: Duration) {
        self.clock += time;
    }

    /// Queues a kernel that writes `addresses`.
    ///
    /// # Panics
    /// If a byte is unbacked, or if unfinished work that is not ordered before this uses it too.
    pub fn launch(&mut self, stream: Stream, addresses: Range<u64>) {
        self.access(stream, addresses, false);
    }

    fn access(&mut self, stream: Stream, addresses: Range<u64>, is_source: bool) {
        let tick = self.timeline.submit(stream);
        for address in (addresses.start / PAGE * PAGE..addresses.end).step_by(PAGE as usize) {
            let handle = self.resolve(address, stream.gpu);
            let page = handle.and_then(|handle| self.pages.get_mut(&handle));
            let page = page.unwrap_or_else(|| panic!("illegal address {address:#x} on {stream:?}"));
            let bytes = addresses.start.saturating_sub(address)..PAGE.min(addresses.end - address);
            page.accesses.retain(|other| !self.timeline.has_finished(other.stream, other.tick));
            for other in page.accesses.iter().filter(|other| !other.is_source) {
                let overlaps = other.bytes.start < bytes.end && bytes.start < other.bytes.end;
                assert!(
                    !overlaps || self.timeline.precedes(other.stream, other.tick, stream),
                    "race at {address:#x}: nothing orders {stream:?} after {:?}",
                    other.stream,
                );
            }
            page.accesses.push(Access { stream, tick, address, bytes, is_source });
        }
    }

    /// Queues a kernel whose memory is of no interest.
    pub fn launch_unchecked(&mut self, stream: Stream) {
        self.timeline.submit(stream);
    }

    /// Orders `stream`'s later work after the work queued on `other` so far.
    pub fn wait_stream(&mut self, stream: Stream, other: Stream) {
        self.timeline.wait(stream, other);
    }

    /// Like an event of the program's own, which is never counted and never fails.
    pub fn mark(&self, stream: Stream) -> Mark {
        Mark(self.timeline.mark(|other| other == stream))
    }

    pub fn wait_for(&mut self, stream: Stream, mark: &Mark) {
        self.timeline.wait_for(stream, &mark.0);
    }

    /// Finishes the work queued on `stream`, and whatever that waits for.
    pub fn finish(&mut self, stream: Stream) {
        let clock = self.timeline.mark(|other| other == stream);
        self.timeline.finish(&clock);
    }

    pub fn finish_all(&mut self) {
        let clock = self.timeline.mark(|_| true);
        self.timeline.finish(&clock);
    }

    fn enter(&mut self, call: Call) -> Result<(), DriverError> {
        let uses_events =
            matches!(call, Call::Record | Call::RecordAll | Call::IsDone | Call::Synchronize);
        assert!(!uses_events || self.capturing.is_none(), "{call:?} during a capture");
        *self.calls.entry(call).or_default() += 1;
        self.call_count += 1;
        self.clock += call.cost() * self.slowdown;
        match &self.failing {
            Some((calls, error)) if calls.contains(&(self.call_count - 1)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn new_event(&mut self, gpu: Gpu, clock: Clock) -> Event {
        let id = self.new_id();
        self.events.insert(id, clock);
        Event { gpu, id }
    }
}

impl Device for SimDevice {
    fn gpu(&self) -> Gpu {
        0
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn available(&mut self) -> Result<u64, DriverError> {
        self.enter(Call::Available)?;
        Ok(self.free_bytes())
    }

    fn reserve_addresses(&mut self, bytes: u64) -> Result<u64, DriverError> {
        self.enter(Call::ReserveAddresses)?;
        assert!(bytes.is_multiple_of(PAGE));
        if self.address_limit.is_some_and(|limit| bytes > limit) {
            return Err(DriverError::OutOfMemory);
        }
        let first = self.addresses.end.max(1 << 40);
        self.addresses = 1 << 40..first + bytes;
        Ok(first)
    }

    fn create(&mut self) -> Result<Handle, DriverError> {
        self.enter(Call::Create)?;
        if self.free_bytes() < PAGE {
            return Err(DriverError::OutOfMemory);
        }
        let handle = Handle(self.new_id());
        self.pages.insert(handle, Page::default());
        Ok(handle)
    }

    fn release(&mut self, page: Handle) -> Result<(), DriverError> {
        self.enter(Call::Release)?;
        let page = self.pages.remove(&page).expect("released a page that is not held");
        assert_eq!(page.mappings, 0, "released a page that is still mapped");
        Ok(())
    }

    fn map(&mut self, address: u64, page: Handle) -> Result<(), DriverError> {
        self.enter(Call::Map)?;
        assert!(self.addresses.contains(&address) && address.is_multiple_of(PAGE));
        self.pages.get_mut(&page).expect("mapped a page that is not held").mappings += 1;
        let replaced = self.mappings.insert(address, Mapping { page, granted: Vec::new() });
        assert!(replaced.is_none(), "mapped over another mapping at {address:#x}");
        Ok(())
    }

    fn grant(&mut self, address: u64, gpu: Gpu) -> Result<(), DriverError> {
        self.enter(Call::Grant)?;
        self.mappings.get_mut(&address).expect("granted an unmapped address").granted.push(gpu);
        Ok(())
    }

    fn unmap(&mut self, address: u64) -> Result<(), DriverError> {
        self.enter(Call::Unmap)?;
        let mapping = self.mappings.remove(&address).expect("unmapped an unmapped address");
        let page = self.pages.get_mut(&mapping.page).expect("a mapped page is held");
        page.mappings -= 1;
        let mut here = page.accesses.iter().filter(|access| access.address == address);
        assert!(
            here.all(|access| self.timeline.has_finished(access.stream, access.tick)),
            "unmapped {address:#x} under unfinished work",
        );
        Ok(())
    }

    fn is_capturing(&mut self, stream: Stream) -> Result<bool, DriverError> {
        assert!(!self.destroyed.contains(&stream), "{stream:?} was destroyed");
        self.enter(Call::IsCapturing)?;
        Ok(self.capturing == Some(stream))
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        assert!(!self.destroyed.contains(&stream), "{stream:?} was destroyed");
        self.enter(Call::Record)?;
        let clock = self.timeline.mark(|other| other == stream);
        Ok(self.new_event(stream.gpu, clock))
    }

    fn record_all(&mut self, gpu: Gpu) -> Result<Option<Event>, DriverError> {
        if self.lacks_fences {
            return Ok(None);
        }
        self.enter(Call::RecordAll)?;
        let clock = self.timeline.mark(|stream| stream.gpu == gpu);
        Ok(Some(self.new_event(gpu, clock)))
    }

    fn is_done(&mut self, event: &Event) -> Result<bool, DriverError> {
        self.enter(Call::IsDone)?;
        Ok(self.timeline.has_reached(&self.events[&event.id]))
    }

    fn recycle(&mut self, event: Event) {
        self.events.remove(&event.id).expect("recycled an unknown event");
    }

    fn synchronize(&mut self, gpu: Gpu) -> Result<(), DriverError> {
        self.enter(Call::Synchronize)?;
        let clock = self.timeline.mark(|stream| stream.gpu == gpu);
        self.timeline.finish(&clock);
        Ok(())
    }

    fn now(&self) -> Duration {
        self.clock
    }

    fn pause(&mut self, time: Duration) {
        self.clock += time;
    }
}
