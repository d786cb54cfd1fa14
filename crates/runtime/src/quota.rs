//! This process's share of the job's reservation and limit, which the launcher keeps.
//!
//! If the launcher dies, the job carries on. It keeps the reserved pages that it has, and the room
//! that the limit last left it.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use vramp_base::message;
use vramp_cuda::{CudaDevice, Driver, Usage};
use vramp_pool::{Device, DriverError, Handle, PAGE};
use vramp_reservation::broker::{QuotaStatus, Reply, Request};
use vramp_system::channel::{BATCH, Channel};

/// Pages are borrowed and claimed this many at a time.
const STEP: usize = 16;
/// Libraries load kernels lazily, so a process's overhead may grow by this much between two looks.
const OVERHEAD_MARGIN: u64 = 64 << 20;
const REMEASURE: Duration = Duration::from_millis(100);

/// This process's dealings with its launcher, about one GPU.
pub(crate) struct Quota {
    channel: Option<Channel>,
    uuid: u128,
    status: QuotaStatus,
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

impl Quota {
    /// Call just before the context is created: the launcher then lets go of the memory for it.
    pub fn join(broker: &str, device: &CudaDevice) -> io::Result<Quota> {
        let uuid = device.driver().uuid(device.gpu()).map_err(io::Error::other)?;
        let mut channel = Channel::connect(broker)?;
        channel.send(&Request::Join { uuid, capacity: device.capacity() }, &[])?;
        let (Reply { status, bytes: headroom, refused, .. }, _) = channel.receive()?;
        if refused {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "the job's --limit has no room for another process",
            ));
        }
        Ok(Quota {
            channel: Some(channel),
            uuid,
            status,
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
            Ok((reply, _)) => self.status = reply.status,
            Err(error) => {
                message::print_once(&format!(
                    "lost its launcher ({error}). The job keeps the memory that it has."
                ));
                // What was reserved and idle is free now, and was within the limit.
                self.status.room =
                    self.status.room.saturating_add(std::mem::take(&mut self.status.idle));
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
        if self.status.limit.is_some() && self.measured.is_none_or(|at| at.elapsed() > REMEASURE) {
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
                None => self.granted.saturating_add(std::mem::take(&mut self.status.room)),
            };
    }

    pub fn borrowed_bytes(&self) -> u64 {
        self.borrowed.len() as u64 * PAGE
    }

    /// The job's status now, with what this process has in hand counted in.
    pub fn look(&mut self) -> QuotaStatus {
        self.ask(&Request::Look);
        let QuotaStatus { idle, limit, room } = self.status;
        QuotaStatus {
            idle: idle + self.stock.len() as u64 * PAGE,
            limit,
            room: room.saturating_add(self.granted),
        }
    }

    pub fn resize(&mut self, bytes: u64) -> bool {
        self.ask(&Request::Resize { bytes }).is_some_and(|(reply, _)| !reply.refused)
    }

    /// A reserved page, or else one from `create`, as far as the limit allows.
    pub fn take_page(
        &mut self,
        driver: Driver,
        create: impl FnOnce() -> Result<Handle, DriverError>,
    ) -> Result<Handle, DriverError> {
        // Once the reservation is used up, the launcher is asked again only with each new claim.
        let may_have_some =
            !self.stock.is_empty() || self.status.idle > 0 || self.channel.is_none();
        if (self.granted == 0 || may_have_some)
            && let Some(page) = self.borrow(driver)?
        {
            return Ok(page);
        }
        if self.granted < PAGE {
            self.claim(STEP as u64 * PAGE);
        }
        if self.granted < PAGE {
            return Err(DriverError::OutOfMemory);
        }
        match create() {
            Ok(page) => {
                (self.own, self.granted) = (self.own + PAGE, self.granted - PAGE);
                Ok(page)
            }
            // A sibling may have returned pages since.
            Err(DriverError::OutOfMemory) => self.borrow(driver)?.ok_or(DriverError::OutOfMemory),
            Err(error) => Err(error),
        }
    }

    pub fn give_page(&mut self, driver: Driver, page: Handle) -> Result<(), DriverError> {
        if self.borrowed.contains_key(&page) {
            self.stock.push(page);
        } else {
            driver.release(page)?;
            (self.own, self.granted) = (self.own - PAGE, self.granted.saturating_add(PAGE));
        }
        Ok(())
    }

    /// Gives the launcher back what the pool has let go of, for the job's other processes.
    pub fn return_idle(&mut self, driver: Driver) -> Result<(), DriverError> {
        self.claim(0);
        // With no launcher, the stock is all that is left of the reservation.
        while self.channel.is_some() && !self.stock.is_empty() {
            let mut names = Vec::new();
            while names.len() < 16 * BATCH
                && let Some(page) = self.stock.pop()
            {
                driver.release(page)?;
                names.extend(self.borrowed.remove(&page));
            }
            self.ask(&Request::Return(names));
        }
        Ok(())
    }

    /// Call before other processes map these pages.
    pub fn note_shared(&mut self, pages: &[Handle]) {
        let names: Vec<u64> =
            pages.iter().filter_map(|page| self.borrowed.get(page).copied()).collect();
        names.chunks(16 * BATCH).for_each(|names| drop(self.ask(&Request::Share(names.to_vec()))));
    }
}
