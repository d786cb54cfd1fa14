//! The registry, through which the launchers of all users see each other. It has no daemon or file.
//!
//! Each listens on an abstract socket, which `/proc/net/unix` lists, and answers anyone with its
//! [`Notice`]. Nothing that is read here is trusted: it only orders the queue and names holders.
//! The memory itself is the truth, so no notice can book it twice.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};
use vramp_base::Portion;
use vramp_system::channel::{self, Channel};

/// A launcher that takes longer than this to answer is suspended, and is passed over.
const TIMEOUT: Duration = Duration::from_millis(400);
const LONGEST_NOTICE: u64 = 1 << 16;
const MOST_ENTRIES: usize = 512;

/// A request for the same amount on each of several GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Need {
    pub portion: Portion,
    pub count: usize,
    /// The UUIDs of the GPUs that would do.
    pub among: Vec<u128>,
}

/// What a launcher holds on one GPU. Sizes are bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub uuid: u128,
    pub reserved: u64,
    /// The launcher's pages, lent or not.
    pub held: u64,
    pub in_use: u64,
    pub idle_seconds: Option<u64>,
    /// Each process of the job: its id, the pages lent to it, and its own.
    pub processes: Vec<(u32, u64, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Waiting { program: String, need: Need },
    Holding { program: String, holdings: Vec<Holding> },
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Waiter,
    Holder,
}

/// A notice, and who the kernel says registered it.
#[derive(Clone)]
pub(crate) struct Entry {
    pub name: String,
    pub pid: u32,
    pub uid: u32,
    pub notice: Notice,
}

fn prefix(kind: Kind) -> String {
    let queue = &vramp_base::config::current().queue;
    format!("vramp-1{queue}/{}/", ["waiter", "holder"][kind as usize])
}

/// A notice stays up until this is dropped, or the process ends.
pub(crate) struct Registration {
    pub name: String,
    listener: Arc<UnixListener>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // This makes `accept` fail, which ends the thread.
        let _ = socket::shutdown(self.listener.as_raw_fd(), socket::Shutdown::Both);
    }
}

pub(crate) fn register(
    kind: Kind,
    notice: impl Fn() -> Notice + Send + 'static,
) -> io::Result<Registration> {
    // Names sort by their time of arrival.
    let arrived = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    let name = format!("{}{arrived:020}-{:08x}", prefix(kind), channel::random()? as u32);
    let listener = Arc::new(channel::listen(&name)?);
    let accepting = Arc::clone(&listener);
    std::thread::Builder::new().spawn(move || {
        for connection in accepting.incoming() {
            match connection {
                // Never waits for the reader, which could be anyone.
                Ok(mut reader) if reader.set_nonblocking(true).is_ok() => {
                    let _ = reader.write_all(&postcard::to_stdvec(&notice()).unwrap_or_default());
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => break,
                _ => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    })?;
    Ok(Registration { name, listener })
}

/// The names of this kind that are up, in order of arrival.
pub(crate) fn names(kind: Kind) -> Vec<String> {
    // Other programs' names need not be text, so the table is not read as such.
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let (table, prefix) = (String::from_utf8_lossy(&table), prefix(kind));
    let names = table.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let ours: std::collections::BTreeSet<_> =
        names.filter(|name| name.starts_with(&prefix)).collect();
    ours.into_iter().take(MOST_ENTRIES).map(str::to_owned).collect()
}

pub(crate) fn age(name: &str) -> Duration {
    let micros = name.rsplit(['/', '-']).nth(1).and_then(|digits| digits.parse().ok());
    let arrived =
        micros.and_then(|micros| SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros)));
    arrived.and_then(|arrived| arrived.elapsed().ok()).unwrap_or_default()
}

/// The notices that arrive in time, in the order of their names. All are asked at once.
pub(crate) fn read(names: &[String]) -> Vec<Entry> {
    let connections: Vec<_> =
        names.iter().filter_map(|name| Some((name, connect(name).ok()?))).collect();
    let deadline = Instant::now() + TIMEOUT;
    let entries = connections.into_iter().filter_map(|(name, connection)| {
        let mut bytes = Vec::new();
        while let Err(error) =
            (&connection).take(LONGEST_NOTICE - bytes.len() as u64).read_to_end(&mut bytes)
        {
            if error.kind() != io::ErrorKind::WouldBlock || Instant::now() > deadline {
                return None;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let (peer, notice) = (Channel(connection).peer().ok()?, postcard::from_bytes(&bytes).ok()?);
        Some(Entry { name: name.clone(), pid: peer.pid() as u32, uid: peer.uid(), notice })
    });
    entries.collect()
}

/// Without blocking, since a socket whose backlog is full would hold up `connect` for ever.
fn connect(name: &str) -> nix::Result<UnixStream> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let descriptor = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(descriptor.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    Ok(descriptor.into())
}
