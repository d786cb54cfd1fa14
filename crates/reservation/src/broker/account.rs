//! The broker's account of one GPU: which process has which page, and what each may hold.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::Instant;

use vramp_cuda::Driver;
use vramp_pool::{DriverError, Gpu, Handle, PAGE};

use super::protocol::QuotaStatus;
use crate::pages::{Taken, create};
use crate::registry::Holding;

/// One connection, from one process.
pub(super) type Client = u64;

#[derive(Default)]
struct Borrower {
    pid: u32,
    /// No page is in two of these sets, or in one of them and in `idle`.
    lent: BTreeSet<u64>,
    /// Lent pages that a third process may have mapped.
    shared: BTreeSet<u64>,
    /// The pages that were let go for its context and libraries.
    allowance: usize,
    /// Bytes that it holds apart from lent pages: its own pages, and everything else.
    own: u64,
    overhead: u64,
}

pub(super) struct Account {
    driver: Driver,
    uuid: u128,
    /// The launcher's own number for it. `None` if nothing is reserved.
    gpu: Option<Gpu>,
    /// In pages, allowances included.
    reserved: usize,
    limit: Option<u64>,
    idle: Vec<Handle>,
    clients: BTreeMap<Client, Borrower>,
    idle_since: Instant,
    /// The most that the job's processes have had at once, in bytes.
    pub peak: u64,
}

impl Account {
    pub fn new(driver: Driver, uuid: u128, taken: Option<Taken>) -> Self {
        let (gpu, idle) = taken.map_or((None, Vec::new()), |taken| (Some(taken.gpu), taken.pages));
        let (clients, idle_since) = (BTreeMap::new(), Instant::now());
        Account {
            driver,
            uuid,
            gpu,
            reserved: idle.len(),
            limit: None,
            idle,
            clients,
            idle_since,
            peak: 0,
        }
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.reserved as u64 * PAGE
    }

    fn lent(&self) -> usize {
        self.clients.values().map(|borrower| borrower.lent.len()).sum()
    }

    fn in_use(&self) -> u64 {
        self.lent() as u64 * PAGE
            + self.clients.values().map(|borrower| borrower.own + borrower.overhead).sum::<u64>()
    }

    /// What the limit leaves, once the reservation is counted in full.
    fn room(&self) -> u64 {
        let used = self.idle.len() as u64 * PAGE + self.in_use();
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(used))
    }

    pub fn status(&mut self) -> QuotaStatus {
        self.peak = self.peak.max(self.in_use());
        QuotaStatus { idle: self.idle.len() as u64 * PAGE, limit: self.limit, room: self.room() }
    }

    pub fn holding(&self) -> Holding {
        let process =
            |borrower: &Borrower| (borrower.pid, borrower.lent.len() as u64 * PAGE, borrower.own);
        Holding {
            uuid: self.uuid,
            reserved: self.reserved_bytes(),
            held: (self.idle.len() + self.lent()) as u64 * PAGE,
            in_use: self.in_use(),
            idle_seconds: self.clients.is_empty().then(|| self.idle_since.elapsed().as_secs()),
            processes: self.clients.values().take(256).map(process).collect(),
        }
    }

    /// The driver serves a context from free memory only, so pages are let go just before it does.
    /// Returns false if the limit has no room for another context.
    pub fn join(&mut self, client: Client, pid: u32, headroom: u64, limit: Option<u64>) -> bool {
        self.limit = limit;
        let allowance = self.idle.len().min(headroom.div_ceil(PAGE) as usize);
        if self.room().saturating_add(allowance as u64 * PAGE) < headroom {
            return false;
        }
        self.let_go(allowance);
        self.clients
            .insert(client, Borrower { pid, allowance, overhead: headroom, ..Borrower::default() });
        true
    }

    /// Call only when the process has ended, since until then its kernels may write to its pages.
    pub fn leave(&mut self, client: Client) {
        let Some(borrower) = self.clients.remove(&client) else { return };
        for page in borrower.lent {
            if borrower.shared.contains(&page) {
                // A receiver may still use it, so it must never hold anyone else's tensors.
                let _ = self.driver.release(Handle(page));
            } else {
                self.idle.push(Handle(page));
            }
        }
        self.idle_since = Instant::now();
        self.refill();
    }

    pub fn lend(
        &mut self,
        client: Client,
        count: usize,
    ) -> Result<(Vec<u64>, Vec<OwnedFd>), DriverError> {
        let first = self.idle.len().saturating_sub(count);
        let descriptors = self.idle[first..].iter().map(|&page| self.driver.export(page));
        let descriptors = descriptors.collect::<Result<_, _>>()?;
        let pages: Vec<u64> = self.idle.drain(first..).map(|page| page.0).collect();
        self.clients.entry(client).or_default().lent.extend(&pages);
        Ok((pages, descriptors))
    }

    pub fn take_back(&mut self, client: Client, pages: &[u64]) {
        let borrower = self.clients.entry(client).or_default();
        for page in pages.iter().filter(|page| borrower.lent.remove(page)) {
            borrower.shared.remove(page);
            self.idle.push(Handle(*page));
        }
        self.refill();
    }

    pub fn note_shared(&mut self, client: Client, pages: &[u64]) {
        self.clients.entry(client).or_default().shared.extend(pages);
    }

    /// Notes what a process holds, and returns how many more bytes it may create, up to `wanted`.
    pub fn claim(&mut self, client: Client, own: u64, overhead: u64, wanted: u64) -> u64 {
        let borrower = self.clients.entry(client).or_default();
        (borrower.own, borrower.overhead) = (own, overhead);
        let granted = wanted.min(self.room()) / PAGE * PAGE;
        self.clients.entry(client).or_default().own += granted;
        granted
    }

    /// Returns false, and keeps the old size, if the card or the limit has no room for the new one.
    pub fn resize(&mut self, bytes: u64) -> bool {
        let before = std::mem::replace(&mut self.reserved, bytes.div_ceil(PAGE) as usize);
        let fits = self.refill();
        if !fits {
            self.reserved = before;
            self.refill();
        }
        fits
    }

    /// Brings what is held to what is reserved, as far as it can. Returns whether that is enough.
    pub fn refill(&mut self) -> bool {
        let allowances: usize = self.clients.values().map(|borrower| borrower.allowance).sum();
        let accounted = self.idle.len() + self.lent() + allowances;
        self.let_go(accounted.saturating_sub(self.reserved));
        let missing = self.reserved.saturating_sub(accounted);
        let allowed = missing.min((self.room() / PAGE) as usize);
        let created = |gpu| create(self.driver, gpu, &mut self.idle, allowed).unwrap_or(false);
        missing == 0 || self.gpu.is_some_and(created) && allowed == missing
    }

    fn let_go(&mut self, count: usize) {
        for page in self.idle.drain(..count.min(self.idle.len())) {
            // If this fails, the page is held until the launcher exits, which harms no job.
            let _ = self.driver.release(page);
        }
    }
}
