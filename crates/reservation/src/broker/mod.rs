//! The launcher's side of a reservation and a limit, which a whole job shares.
//!
//! The launcher keeps its own handle to every reserved page, so the driver never sees one free. It
//! lends each to one process at a time, and takes it back when that returns it or has ended.

mod account;
mod protocol;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use vramp_base::message;
use vramp_base::{Portion, Size};
use vramp_cuda::Driver;
use vramp_system::channel::{self, BATCH, Channel};
use vramp_system::process::Watch;

use crate::pages::Taken;
use crate::registry::{self, Kind, Notice, Registration};
use account::{Account, Client};
pub use protocol::{QuotaStatus, Reply, Request};

/// How often pages that a neighbour got between two of the job's processes are tried for again.
const REFILL: Duration = Duration::from_millis(200);

struct Shared {
    driver: Driver,
    limit: Option<Portion>,
    headroom: u64,
    accounts: Mutex<BTreeMap<u128, Account>>,
}

pub struct Broker {
    pub name: String,
    shared: Arc<Shared>,
    _registration: Registration,
}

impl Broker {
    pub(crate) fn start(
        driver: Driver,
        program: &str,
        taken: Vec<Taken>,
        limit: Option<Portion>,
        headroom: u64,
    ) -> io::Result<Self> {
        let accounts = taken
            .into_iter()
            .map(|taken| (taken.uuid, Account::new(driver, taken.uuid, Some(taken))));
        let shared =
            Arc::new(Shared { driver, limit, headroom, accounts: Mutex::new(accounts.collect()) });
        let [serving, refilling, showing] = [(); 3].map(|()| Arc::clone(&shared));
        let name = format!("vramp-broker-{:032x}", channel::random()?);
        channel::serve_own_user(channel::listen(&name)?, move |channel| {
            drop(serving.serve(channel))
        })?;
        std::thread::Builder::new().spawn(move || {
            loop {
                std::thread::sleep(REFILL);
                refilling.accounts().values_mut().for_each(|account| _ = account.refill());
            }
        })?;
        let program = program.to_owned();
        let registration = registry::register(Kind::Holder, move || {
            let holdings = showing.accounts().values().map(Account::holding).collect();
            Notice::Holding { program: program.clone(), holdings }
        })?;
        Ok(Broker { name, shared, _registration: registration })
    }

    /// How much of the reservation was used, and what to ask for next time.
    pub fn report_use(&self) {
        let accounts = self.shared.accounts();
        let reserved = Size(accounts.values().map(Account::reserved_bytes).max().unwrap_or(0));
        let peak = accounts.values().map(|account| account.peak).max().unwrap_or(0);
        // Two percent more, since placement varies a little from run to run.
        let advised = (peak + peak / 50).div_ceil(64 << 20) * 64;
        match (reserved, peak) {
            (Size(0), _) => {}
            (_, 0) => message::print(&format!(
                "the reservation of {reserved} went unclaimed: only PyTorch programs can use one"
            )),
            _ => message::note(&format!(
                "used {} of the {reserved} reserved. Next time, ask for --reserve {advised}M",
                Size(peak)
            )),
        }
    }
}

impl Shared {
    fn accounts(&self) -> MutexGuard<'_, BTreeMap<u128, Account>> {
        self.accounts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, mut channel: Channel) -> io::Result<()> {
        static CLIENTS: AtomicU64 = AtomicU64::new(0);
        let (client, pid) = (CLIENTS.fetch_add(1, Ordering::Relaxed), channel.peer()?.pid());
        let process = Watch::new(pid);
        let (first @ Request::Join { uuid, .. }, _) = channel.receive()? else { return Ok(()) };
        let mut next = Ok(first);
        while let Ok(request) = next {
            let answered = self.answer(&mut channel, uuid, (client, pid as u32), request);
            next = answered.and_then(|()| channel.receive()).map(|(request, _)| request);
        }
        drop(channel);
        // Its socket closes before its context does. A forked child keeps both open, so the pages
        // rightly wait for that too.
        while !process.has_ended() {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.accounts().entry(uuid).and_modify(|account| account.leave(client));
        Ok(())
    }

    fn answer(
        &self,
        channel: &mut Channel,
        uuid: u128,
        (client, pid): (Client, u32),
        request: Request,
    ) -> io::Result<()> {
        let mut accounts = self.accounts();
        let account = accounts.entry(uuid).or_insert_with(|| Account::new(self.driver, uuid, None));
        let (mut pages, mut descriptors, mut bytes, mut refused) =
            (Vec::new(), Vec::new(), 0, false);
        match request {
            Request::Join { capacity, .. } => {
                let limit = self.limit.map(|limit| limit.of(capacity));
                (bytes, refused) =
                    (self.headroom, !account.join(client, pid, self.headroom, limit));
            }
            Request::Borrow { pages: count } => match account.lend(client, count.min(BATCH)) {
                Ok(lent) => (pages, descriptors) = lent,
                Err(_) => refused = true,
            },
            Request::Return(pages) => account.take_back(client, &pages),
            Request::Share(pages) => account.note_shared(client, &pages),
            Request::Claim { own, overhead, wanted } => {
                bytes = account.claim(client, own, overhead, wanted)
            }
            Request::Resize { bytes } => refused = !account.resize(bytes),
            Request::Look => {}
        }
        let status = account.status();
        drop(accounts);
        channel.send(&Reply { status, pages, bytes, refused }, &descriptors)
    }
}
