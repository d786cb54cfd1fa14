use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::Duration;

use vramp_cuda::{Driver, MappedRange};
use vramp_pool::Gpu;
use vramp_system::channel::Channel;

use super::ticket::{Ticket, VRAMP_HANDLE_BYTES, socket_name};
use crate::error::Error;
use crate::fork;

/// Long, because the sender's pool may be waiting for its GPU.
const TIMEOUT: Duration = Duration::from_secs(300);

struct Ranges {
    /// By base address.
    open: BTreeMap<u64, MappedRange>,
    /// Let go of during a capture, when closing could not wait for the GPU.
    closing: Vec<MappedRange>,
}

/// The blocks that this process has received.
pub(crate) struct Imports(Mutex<Ranges>);

impl Imports {
    pub const fn new() -> Self {
        Imports(Mutex::new(Ranges { open: BTreeMap::new(), closing: Vec::new() }))
    }

    /// Maps the block of a handle for these GPUs, and returns the address of its first page.
    pub fn open(&self, handle: &[u8; VRAMP_HANDLE_BYTES], gpus: &[Gpu]) -> Result<u64, Error> {
        fork::watch();
        let ticket =
            Ticket::parse(handle).ok_or_else(|| io::Error::other("its handle is damaged"))?;
        let unreachable =
            |_| io::Error::other("its sender has exited, or has another user or network namespace");
        let mut channel = Channel::connect(&socket_name(ticket.socket)).map_err(unreachable)?;
        channel.set_timeout(TIMEOUT)?;
        channel.send(&ticket.secret, &[])?;
        let driver = Driver::start().map_err(io::Error::other)?;
        let mut range = MappedRange::new(driver, ticket.pages)?;
        if let Err(error) = fill(driver, &mut range, &mut channel, gpus) {
            let _ = range.close();
            return Err(error);
        }
        let base = range.base();
        self.0.lock()?.open.insert(base, range);
        Ok(base)
    }

    pub fn add_peer(&self, gpu: Gpu, peer: Gpu) -> Result<(), Error> {
        let mut imports = self.0.lock()?;
        let mut on_gpu = imports.open.values_mut().filter(|import| import.gpu() == Some(gpu));
        Ok(on_gpu.try_for_each(|import| import.grant(peer))?)
    }

    /// Lets go of a block. It is unmapped by the next `unmap_closed`.
    pub fn close(&self, base: u64) -> Result<(), Error> {
        let mut imports = self.0.lock()?;
        let import = imports.open.remove(&base);
        imports.closing.extend(import);
        Ok(())
    }

    /// This waits for the GPU.
    pub fn unmap_closed(&self) -> Result<(), Error> {
        let closing = std::mem::take(&mut self.0.lock()?.closing);
        Ok(closing.into_iter().try_for_each(MappedRange::close)?)
    }
}

fn fill(
    driver: Driver,
    range: &mut MappedRange,
    channel: &mut Channel,
    gpus: &[Gpu],
) -> Result<(), Error> {
    while !range.is_complete() {
        let ((), descriptors) = channel.receive().map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("its sender has freed it"),
            io::ErrorKind::WouldBlock => io::Error::other("its sender does not answer"),
            _ => error,
        })?;
        for descriptor in descriptors {
            let page = driver.import(descriptor.as_fd())?;
            range.push(page).and(driver.release(page))?;
        }
        channel.send(&(), &[])?;
    }
    Ok(gpus.iter().try_for_each(|&gpu| range.grant(gpu))?)
}
