//! Where a pool's pages come from: the launcher's reservation first, and then the driver, as far as
//! the job's limit allows.
//!
//! If the launcher dies, the job carries on. It keeps the reserved pages that it has, and the room
//! that the limit last left it.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use vramp_base::message;
use vramp_cuda::{CudaDevice, Driver, Usage};
use vramp_pool::spill::Link;
use vramp_pool::{Device, DriverError, Event, Gpu, Handle, PAGE, Stream};
use vramp_reservation::broker::{QuotaStatus, Reply, Request};
use vramp_system::channel::{BATCH, Channel};

/// Pages are borrowed and claimed this many at a time.
const STEP: usize = 16;
/// Libraries load kernels lazily, so a process's overhead may grow by this much between two looks.
const OVERHEAD_MARGIN: u64 = 64 << 20;
const REMEASURE: Duration = Duration::from_millis(100);

/// This process's dealings with its launcher, about one GPU.
pub(crate) struct Lease {
    channel: Option<Channel>,
    uuid: u128,
    standing: QuotaStatus,
    /// The launcher's name for each page that it has lent.
    borrowed: FxHashMap<Handle, u64>,
    /// Borrowed pages that nothing here is using.
    stock: Vec<Handle>,
    /// Bytes of pages that this process created, and how many more it has been granted.
    own: u64,
    granted: u64,
    headroom: u64,
    overhead: u64,
    measured: Option<Instant>,
}

impl Lease {
    /// Call just before the context is created: the launcher then lets go of the memory for it.
    pub fn join(broker: &str, device: &CudaDevice) -> io::Result<Lease> {
        let uuid = device.driver().uuid(device.gpu()).map_err(io::Error::other)?;
        let mut channel = Channel::connect(broker)?;
        channel.send(&Request::Join { uuid, capacity: device.capacity() }, &[])?;
        let (Reply { status: standing, bytes: headroom, refused, .. }, _) = channel.receive()?;
        if refused {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "the job's --limit has no room for another process",
            ));
        }
        Ok(Lease {
            channel: Some(channel),
            uuid,
            standing,
            borrowed: FxHashMap::default(),
            stock: Vec::new(),
            own: 0,
            granted: 0,
            headroom,
            overhead: headroom,
            measured: None,
        })
    }

    fn ask(&mut self, request: &Request) -> Option<(Reply, Vec<std::os::fd::OwnedFd>)> {
        let channel = self.channel.as_mut()?;
        let answer = channel.send(request, &[]).and_then(|()| channel.receive::<Reply>());
        match &answer {
            Ok((reply, _)) => self.standing = reply.status,
            Err(error) => {
                message::print_once(&format!(
                    "lost its launcher ({error}). The job keeps the memory that it has."
                ));
                // What was reserved and idle is free now, and was within the limit.
                self.standing.room =
                    self.standing.room.saturating_add(std::mem::take(&mut self.standing.idle));
                self.channel = None;
            }
        }
        answer.ok()
    }

    fn borrow(&mut self, driver: Driver) -> Result<Option<Handle>, DriverError> {
        if self.stock.is_empty()
            && let Some((reply, descriptors)) = self.ask(&Request::Borrow { pages: STEP })
        {
            for (at, descriptor) in descriptors.iter().enumerate() {
                let imported = driver.import(descriptor.as_fd());
                let page = imported.inspect_err(|_| {
                    drop(self.ask(&Request::Return(reply.pages[at..].to_vec())))
                })?;
                self.borrowed.insert(page, reply.pages[at]);
                self.stock.push(page);
            }
        }
        Ok(self.stock.pop())
    }

    /// Tells the launcher what this process holds, and asks leave to create `wanted` bytes more.
    fn claim(&mut self, wanted: u64) {
        if self.standing.limit.is_some() && self.measured.is_none_or(|at| at.elapsed() > REMEASURE)
        {
            let seen = Usage::of(self.uuid)
                .and_then(|usage| usage.processes.get(&std::process::id()).copied());
            let unlent = seen.map_or(0, |seen| {
                vramp_reservation::without_lent(seen, self.borrowed_bytes(), self.own)
            });
            let beyond_pages = unlent.saturating_sub(self.own);
            self.overhead = self.headroom.max(if beyond_pages > 0 {
                beyond_pages + OVERHEAD_MARGIN
            } else {
                0
            });
            self.measured = Some(Instant::now());
        }
        self.granted =
            match self.ask(&Request::Claim { own: self.own, overhead: self.overhead, wanted }) {
                Some((reply, _)) => reply.bytes,
                None => self.granted.saturating_add(std::mem::take(&mut self.standing.room)),
            };
    }

    pub fn borrowed_bytes(&self) -> u64 {
        self.borrowed.len() as u64 * PAGE
    }

    /// The job's standing now, with what this process has in hand counted in.
    pub fn look(&mut self) -> QuotaStatus {
        self.ask(&Request::Look);
        let QuotaStatus { idle, limit, room } = self.standing;
        QuotaStatus {
            idle: idle + self.stock.len() as u64 * PAGE,
            limit,
            room: room.saturating_add(self.granted),
        }
    }

    pub fn resize(&mut self, bytes: u64) -> bool {
        self.ask(&Request::Resize { bytes }).is_some_and(|(reply, _)| !reply.refused)
    }
}

/// A GPU whose pages are subject to the job's reservation and limit, if it has any.
pub(crate) struct Supply {
    pub cuda: CudaDevice,
    pub lease: Option<Lease>,
}

impl Supply {
    /// Gives the launcher back what the pool has let go of, for the job's other processes.
    pub fn settle(&mut self) -> Result<(), DriverError> {
        let Some(lease) = &mut self.lease else { return Ok(()) };
        lease.claim(0);
        // With no launcher, the stock is all that is left of the reservation.
        while lease.channel.is_some() && !lease.stock.is_empty() {
            let mut names = Vec::new();
            while names.len() < 16 * BATCH
                && let Some(page) = lease.stock.pop()
            {
                self.cuda.release(page)?;
                names.extend(lease.borrowed.remove(&page));
            }
            lease.ask(&Request::Return(names));
        }
        Ok(())
    }

    /// Call before other processes map these pages.
    pub fn note_shared(&mut self, pages: &[Handle]) {
        if let Some(lease) = &mut self.lease {
            let names: Vec<u64> =
                pages.iter().filter_map(|page| lease.borrowed.get(page).copied()).collect();
            names
                .chunks(16 * BATCH)
                .for_each(|names| drop(lease.ask(&Request::Share(names.to_vec()))));
        }
    }

    /// What the job could still get, given what the driver has free.
    pub fn within_terms(&mut self, free: u64) -> u64 {
        self.lease
            .as_mut()
            .map(Lease::look)
            .map_or(free, |standing| standing.idle + free.min(standing.room))
    }
}

impl Device for Supply {
    fn available(&mut self) -> Result<u64, DriverError> {
        let free = self.cuda.available()?;
        Ok(self.within_terms(free))
    }

    fn create(&mut self) -> Result<Handle, DriverError> {
        let Some(lease) = &mut self.lease else { return self.cuda.create() };
        // Once the reservation is used up, the launcher is asked again only with each new claim.
        if (lease.granted == 0
            || !lease.stock.is_empty()
            || lease.standing.idle > 0
            || lease.channel.is_none())
            && let Some(page) = lease.borrow(self.cuda.driver())?
        {
            return Ok(page);
        }
        if lease.granted < PAGE {
            lease.claim(STEP as u64 * PAGE);
        }
        if lease.granted < PAGE {
            return Err(DriverError::OutOfMemory);
        }
        match self.cuda.create() {
            Ok(page) => {
                (lease.own, lease.granted) = (lease.own + PAGE, lease.granted - PAGE);
                Ok(page)
            }
            // A sibling may have returned pages since.
            Err(DriverError::OutOfMemory) => {
                lease.borrow(self.cuda.driver())?.ok_or(DriverError::OutOfMemory)
            }
            Err(error) => Err(error),
        }
    }

    fn release(&mut self, page: Handle) -> Result<(), DriverError> {
        match &mut self.lease {
            Some(lease) if lease.borrowed.contains_key(&page) => lease.stock.push(page),
            Some(lease) => {
                self.cuda.release(page)?;
                (lease.own, lease.granted) = (lease.own - PAGE, lease.granted.saturating_add(PAGE));
            }
            None => self.cuda.release(page)?,
        }
        Ok(())
    }

    #[inline]
    fn gpu(&self) -> Gpu {
        self.cuda.gpu()
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.cuda.capacity()
    }

    fn reserve_addresses(&mut self, bytes: u64) -> Result<u64, DriverError> {
        self.cuda.reserve_addresses(bytes)
    }

    fn map(&mut self, address: u64, page: Handle) -> Result<(), DriverError> {
        self.cuda.map(address, page)
    }

    fn grant(&mut self, address: u64, gpu: Gpu) -> Result<(), DriverError> {
        self.cuda.grant(address, gpu)
    }

    fn unmap(&mut self, address: u64) -> Result<(), DriverError> {
        self.cuda.unmap(address)
    }

    fn is_capturing(&mut self, stream: Stream) -> Result<bool, DriverError> {
        self.cuda.is_capturing(stream)
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        self.cuda.record(stream)
    }

    fn record_all(&mut self, gpu: Gpu) -> Result<Option<Event>, DriverError> {
        self.cuda.record_all(gpu)
    }

    fn is_done(&mut self, event: &Event) -> Result<bool, DriverError> {
        self.cuda.is_done(event)
    }

    fn recycle(&mut self, event: Event) {
        self.cuda.recycle(event);
    }

    fn synchronize(&mut self, gpu: Gpu) -> Result<(), DriverError> {
        self.cuda.synchronize(gpu)
    }

    fn now(&self) -> Duration {
        self.cuda.now()
    }

    fn pause(&mut self, time: Duration) {
        self.cuda.pause(time);
    }
}

impl Link for Supply {
    fn copy_stream(&mut self) -> Result<Stream, DriverError> {
        self.cuda.copy_stream()
    }

    fn copy_after(&mut self, event: &Event) -> Result<(), DriverError> {
        self.cuda.copy_after(event)
    }

    fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<(), DriverError> {
        self.cuda.copy(to, from, bytes)
    }

    fn hold_all_work(&mut self, event: &Event, waiter: Stream) -> Result<bool, DriverError> {
        self.cuda.hold_all_work(event, waiter)
    }

    fn stalled(&self) -> Duration {
        self.cuda.stalled()
    }
}
