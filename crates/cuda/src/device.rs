//! A real GPU, as the pool sees it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ptr;
use std::time::{Duration, Instant};

use vramp_pool::{
    Device, Direction, DriverError, Event, Gpu, Handle, Link, PAGE, Stream, Timestamp,
};

use crate::driver::{Context, Driver, Unavailable, check};
use crate::host::{self, HostPages};
use crate::sys::{self, CUdevice_attribute as Attribute, CUresult};

/// `cuCtxRecordEvent` came with CUDA 12.5.
const FIRST_WITH_FENCES: i32 = 12_050;

pub struct CudaDevice {
    driver: Driver,
    gpu: Gpu,
    capacity: u64,
    shareable: bool,
    /// It shares the host's memory, as on Jetson and GB10.
    integrated: bool,
    has_fences: bool,
    /// For each GPU that has been used: its context, and its events that are not in use.
    contexts: BTreeMap<Gpu, (Context, Vec<u64>)>,
    opened: Instant,
    /// Set if its pages are the host's, and not the card's.
    host: Option<HostPages>,
    /// By direction, or 0 until it is needed.
    copy_streams: [u64; 2],
    /// Events that keep the time, and are not in use.
    timestamps: Vec<u64>,
}

impl CudaDevice {
    pub fn open(gpu: Gpu) -> Result<Self, Unavailable> {
        let driver = Driver::start()?;
        if !driver.has(gpu, Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? {
            return Err(Unavailable::NoVirtualMemory(gpu));
        }
        let granularity = driver.granularity(gpu)?;
        if !PAGE.is_multiple_of(granularity as u64) {
            return Err(Unavailable::Granularity(gpu, granularity));
        }
        let descriptors =
            Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
        let (mut capacity, device) = (0, driver.device(gpu)?);
        // SAFETY: see the crate's note.
        check("cuDeviceTotalMem", unsafe { sys::cuDeviceTotalMem_v2(&mut capacity, device) })?;
        Ok(CudaDevice {
            driver,
            gpu,
            capacity: capacity as u64,
            shareable: driver.has(gpu, descriptors)?,
            integrated: driver.has(gpu, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)?,
            has_fences: driver.version()? >= FIRST_WITH_FENCES,
            contexts: BTreeMap::new(),
            opened: Instant::now(),
            host: None,
            copy_streams: [0; 2],
            timestamps: Vec::new(),
        })
    }

    /// The same GPU, with up to `capacity` bytes of host memory for pages. `room` says how much the
    /// host can spare at the moment. Fails if the driver has no such pages.
    pub fn open_on_host(gpu: Gpu, capacity: u64, room: fn() -> u64) -> Result<Self, Unavailable> {
        let card = Self::open(gpu)?;
        if card.integrated {
            return Err(Unavailable::Integrated(gpu));
        }
        let host = HostPages::open(card.driver, gpu, card.shareable, room);
        Ok(CudaDevice { capacity, host: Some(host.map_err(Unavailable::NoHostPages)?), ..card })
    }

    /// What the GPU has free, in bytes.
    pub fn free_bytes(&mut self) -> Result<u64, DriverError> {
        if self.integrated
            && let Some((_, available)) = host::total_and_available()
        {
            return Ok(available.min(self.capacity));
        }
        let (mut free, mut total) = (0, 0);
        let context = self.context(self.gpu)?.0;
        // SAFETY: see the crate's note.
        context.call("cuMemGetInfo", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free as u64)
    }

    pub fn driver(&self) -> Driver {
        self.driver
    }

    fn context(&mut self, gpu: Gpu) -> Result<&mut (Context, Vec<u64>), DriverError> {
        Ok(match self.contexts.entry(gpu) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((self.driver.context(gpu)?, Vec::new())),
        })
    }

    fn record_with(
        &mut self,
        gpu: Gpu,
        name: &'static str,
        record: impl FnOnce(Context, sys::CUevent) -> CUresult,
    ) -> Result<Event, DriverError> {
        let (context, unused) = self.context(gpu)?;
        let (context, flags) = (*context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        let id = record_event(context, (unused, flags), name, |event| record(context, event))?;
        Ok(Event { gpu, id })
    }
}

impl Device for CudaDevice {
    fn gpu(&self) -> Gpu {
        self.gpu
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn available(&mut self) -> Result<u64, DriverError> {
        match &self.host {
            Some(host) => Ok((host.room)()),
            None => self.free_bytes(),
        }
    }

    fn reserve_addresses(&mut self, bytes: u64) -> Result<u64, DriverError> {
        self.driver.reserve_addresses(bytes)
    }

    fn create(&mut self) -> Result<Handle, DriverError> {
        match &mut self.host {
            Some(host) => host.create(),
            None => self.driver.create(self.gpu, self.shareable),
        }
    }

    fn release(&mut self, page: Handle) -> Result<(), DriverError> {
        self.driver.release(page)
    }

    fn map(&mut self, address: u64, page: Handle) -> Result<(), DriverError> {
        self.driver.map(address, page)
    }

    fn grant(&mut self, address: u64, gpu: Gpu) -> Result<(), DriverError> {
        self.driver.grant(address, PAGE, gpu)
    }

    fn unmap(&mut self, address: u64) -> Result<(), DriverError> {
        self.driver.unmap(address, PAGE)
    }

    fn is_capturing(&mut self, stream: Stream) -> Result<bool, DriverError> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut status, mut implicit) = (none, false);
        self.context(stream.gpu)?.0.call("cuStreamIsCapturing", || {
            // SAFETY: PyTorch requires that streams outlive the blocks used on them.
            match unsafe { sys::cuStreamIsCapturing(stream.id as sys::CUstream, &mut status) } {
                // The default stream's answer while a blocking stream is being captured.
                CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => {
                    implicit = true;
                    CUresult::CUDA_SUCCESS
                }
                result => result,
            }
        })?;
        Ok(implicit || status != none)
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        // SAFETY: the event is ours, and PyTorch requires that streams outlive their blocks.
        let record = |_, event| unsafe { sys::cuEventRecord(event, stream.id as sys::CUstream) };
        self.record_with(stream.gpu, "cuEventRecord", record)
    }

    fn record_all(&mut self, gpu: Gpu) -> Result<Option<Event>, DriverError> {
        // SAFETY: the event was created in this context, and the driver is new enough.
        let record = |context: Context, event| unsafe { sys::cuCtxRecordEvent(context.0, event) };
        self.has_fences.then(|| self.record_with(gpu, "cuCtxRecordEvent", record)).transpose()
    }

    fn is_done(&mut self, event: &Event) -> Result<bool, DriverError> {
        // SAFETY: events come only from `record_with`, and are never destroyed.
        match unsafe { sys::cuEventQuery(event.id as sys::CUevent) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    fn recycle(&mut self, event: Event) {
        if let Some((_, unused)) = self.contexts.get_mut(&event.gpu) {
            unused.push(event.id);
        }
    }

    fn synchronize(&mut self, gpu: Gpu) -> Result<(), DriverError> {
        self.context(gpu)?.0.synchronize()
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    fn pause(&mut self, time: Duration) {
        // Sleeping would overshoot by the kernel's timer slack, which is longer than most pauses.
        let until = Instant::now() + time;
        while Instant::now() < until {
            std::thread::yield_now();
        }
    }
}

impl Link for CudaDevice {
    fn copy_stream(&mut self, direction: Direction) -> Result<Stream, DriverError> {
        if self.copy_streams[direction as usize] == 0 {
            let (mut stream, flags) =
                (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
            // SAFETY: see the crate's note.
            let create = || unsafe { sys::cuStreamCreate(&mut stream, flags as u32) };
            self.context(self.gpu)?.0.call("cuStreamCreate", create)?;
            self.copy_streams[direction as usize] = stream as u64;
        }
        Ok(Stream { gpu: self.gpu, id: self.copy_streams[direction as usize] })
    }

    fn wait(&mut self, stream: Stream, event: &Event) -> Result<(), DriverError> {
        let (stream, event) = (stream.id as sys::CUstream, event.id as sys::CUevent);
        // SAFETY: see the crate's note.
        let wait = || unsafe { sys::cuStreamWaitEvent(stream, event, 0) };
        self.context(self.gpu)?.0.call("cuStreamWaitEvent", wait)
    }

    fn copy(&mut self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<(), DriverError> {
        let stream = stream.id as sys::CUstream;
        // SAFETY: both addresses are the pools', at which no Rust value lives.
        let copy = || unsafe { sys::cuMemcpyAsync(to, from, bytes as usize, stream) };
        self.context(self.gpu)?.0.call("cuMemcpyAsync", copy)
    }

    fn timestamp(&mut self, stream: Stream) -> Result<Timestamp, DriverError> {
        let context = self.context(self.gpu)?.0;
        // SAFETY: see the crate's note.
        let record = |event| unsafe { sys::cuEventRecord(event, stream.id as sys::CUstream) };
        let flags = sys::CUevent_flags::CU_EVENT_DEFAULT;
        record_event(context, (&mut self.timestamps, flags), "cuEventRecord", record).map(Timestamp)
    }

    fn elapsed(
        &mut self,
        from: &Timestamp,
        to: &Timestamp,
    ) -> Result<Option<Duration>, DriverError> {
        if !self.is_done(&Event { gpu: self.gpu, id: to.0 })? {
            return Ok(None);
        }
        let ([from, to], mut milliseconds) = ([from.0, to.0].map(|id| id as sys::CUevent), 0.0);
        // SAFETY: timestamps come only from the function above, and are never destroyed.
        let elapsed = || unsafe { sys::cuEventElapsedTime(&mut milliseconds, from, to) };
        self.context(self.gpu)?.0.call("cuEventElapsedTime", elapsed)?;
        Ok(Some(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default()))
    }

    fn recycle_timestamp(&mut self, timestamp: Timestamp) {
        self.timestamps.push(timestamp.0);
    }
}

/// Records one of the `unused` events, or a new one with these flags.
fn record_event(
    context: Context,
    (unused, flags): (&mut Vec<u64>, sys::CUevent_flags),
    name: &'static str,
    record: impl FnOnce(sys::CUevent) -> CUresult,
) -> Result<u64, DriverError> {
    let mut event = unused.pop().map_or(ptr::null_mut(), |id| id as sys::CUevent);
    if event.is_null() {
        context
            // SAFETY: see the crate's note.
            .call("cuEventCreate", || unsafe { sys::cuEventCreate(&mut event, flags as u32) })?;
    }
    context.call(name, || record(event)).inspect_err(|_| unused.push(event as u64))?;
    Ok(event as u64)
}
