use std::collections::BTreeMap;
use std::io::{self, IoSliceMut, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use vramp_cuda::{Driver, Import};
use vramp_pool::Gpu;

use super::{BATCH, Ticket, socket_address};
use crate::failure::Failure;
use crate::types::VRAMP_HANDLE_BYTES;
use crate::{fork, pools};

/// Long, because the sender's pool may be waiting for its GPU.
const PATIENCE: Duration = Duration::from_secs(300);

struct Imports {
    /// By base address.
    open: BTreeMap<u64, Import>,
    /// Let go of during a capture, when closing could not wait for the GPU.
    closing: Vec<Import>,
}

static IMPORTS: Mutex<Imports> = Mutex::new(Imports { open: BTreeMap::new(), closing: Vec::new() });

/// Maps the block of a handle for these GPUs, and returns the address of its first page.
pub(crate) fn open(handle: &[u8; VRAMP_HANDLE_BYTES], gpus: &[Gpu]) -> Result<u64, Failure> {
    fork::watch();
    let ticket = Ticket::parse(handle).ok_or_else(|| io::Error::other("its handle is damaged"))?;
    let mut connection =
        UnixStream::connect_addr(&socket_address(ticket.socket)?).map_err(|_| {
            io::Error::other("its sender has exited, or is in another network namespace")
        })?;
    connection.set_read_timeout(Some(PATIENCE))?;
    connection.write_all(&ticket.secret)?;
    let mut import = Import::new(Driver::start().map_err(io::Error::other)?, ticket.pages)?;
    if let Err(failure) = fill(&mut import, &mut connection, gpus) {
        let _ = import.close();
        return Err(failure);
    }
    let base = import.base();
    IMPORTS.lock()?.open.insert(base, import);
    Ok(base)
}

fn fill(import: &mut Import, connection: &mut UnixStream, gpus: &[Gpu]) -> Result<(), Failure> {
    while !import.is_complete() {
        for descriptor in receive(connection)? {
            import.push(descriptor.as_fd())?;
        }
        connection.write_all(&[0])?;
    }
    Ok(gpus.iter().try_for_each(|&gpu| import.grant(gpu))?)
}

#[allow(unsafe_code)]
fn receive(connection: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = nix::cmsg_space!([RawFd; BATCH]);
    let mut byte = [0];
    let mut descriptors = Vec::new();
    loop {
        let mut data = [IoSliceMut::new(&mut byte)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message =
            match recvmsg::<()>(connection.as_raw_fd(), &mut data, Some(&mut space), flags) {
                Err(Errno::EINTR) => continue,
                Err(Errno::EAGAIN) => return Err(io::Error::other("its sender does not answer")),
                result => result?,
            };
        let truncated = |_| io::Error::other("too many files are open (raise `ulimit -n`)");
        for part in message.cmsgs().map_err(truncated)? {
            if let ControlMessageOwned::ScmRights(numbers) = part {
                // SAFETY: the kernel has just opened these for us, and nothing else owns them.
                descriptors.extend(numbers.into_iter().map(|n| unsafe { OwnedFd::from_raw_fd(n) }));
            }
        }
        if descriptors.is_empty() {
            return Err(io::Error::other("its sender has freed it, or belongs to another user"));
        }
        return Ok(descriptors);
    }
}

pub(crate) fn add_peer(gpu: Gpu, peer: Gpu) -> Result<(), Failure> {
    let mut imports = IMPORTS.lock()?;
    let mut on_gpu = imports.open.values_mut().filter(|import| import.gpu() == Some(gpu));
    Ok(on_gpu.try_for_each(|import| import.grant(peer))?)
}

pub(crate) fn close(base: u64) -> Result<(), Failure> {
    {
        let mut imports = IMPORTS.lock()?;
        let import = imports.open.remove(&base);
        imports.closing.extend(import);
    }
    pools::outside_capture(|| {
        let closing = std::mem::take(&mut IMPORTS.lock()?.closing);
        Ok(closing.into_iter().try_for_each(Import::close)?)
    })
}
