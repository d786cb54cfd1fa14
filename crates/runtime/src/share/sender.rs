use std::collections::BTreeMap;
use std::io::{self, IoSlice, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{ControlMessage, MsgFlags, getsockopt, sendmsg, sockopt};
use nix::unistd::geteuid;

use super::{BATCH, Ticket, Token, new_token, socket_address};
use crate::failure::Failure;
use crate::fork;
use crate::pools::{State, VrampPool};
use crate::types::VRAMP_HANDLE_BYTES;

struct Offers {
    /// The name of the socket, once it is listening.
    socket: Option<Token>,
    blocks: BTreeMap<Token, (&'static VrampPool, u64)>,
}

static OFFERS: Mutex<Offers> = Mutex::new(Offers { socket: None, blocks: BTreeMap::new() });

pub(crate) fn offer(
    pool: &'static VrampPool,
    address: u64,
) -> Result<[u8; VRAMP_HANDLE_BYTES], Failure> {
    let mut state = pool.lock()?;
    let pages = state.pool.pages_of(address)?;
    // Where pages can't be exported, as under WSL, the sender should hear of it, not the receiver.
    drop(state.pool.device().export(pages[0])?);
    let mut offers = OFFERS.lock()?;
    let socket = offers.socket.map_or_else(listen, Ok)?;
    offers.socket = Some(socket);
    let secret = *state.shared.entry(address).or_insert(new_token()?);
    offers.blocks.insert(secret, (pool, address));
    Ok(Ticket { socket, secret, pages: pages.len() as u64 }.to_bytes())
}

/// Ends the offer of a block that was just freed, if there is one.
pub(crate) fn withdraw(state: &mut State, address: u64) -> Result<(), Failure> {
    if let Some(secret) = state.shared.remove(&address) {
        OFFERS.lock()?.blocks.remove(&secret);
    }
    Ok(())
}

fn listen() -> io::Result<Token> {
    let socket = new_token()?;
    let listener = UnixListener::bind_addr(&socket_address(socket)?)?;
    let descriptor = listener.as_raw_fd();
    spawn(move || {
        for connection in listener.incoming() {
            match connection {
                // Each gets a thread, so that a suspended receiver holds up no other. A failure
                // closes the connection, and the receiver reports that.
                Ok(connection) if is_own_user(&connection) => {
                    drop(spawn(|| drop(serve(connection))))
                }
                Ok(_) => {}
                // Out of descriptors, most likely. That may pass.
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    })?;
    fork::close_in_children(descriptor);
    Ok(socket)
}

fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("vramp-share".into()).spawn(body).map(drop)
}

fn is_own_user(connection: &UnixStream) -> bool {
    getsockopt(connection, sockopt::PeerCredentials)
        .is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

fn serve(mut connection: UnixStream) -> Result<(), Failure> {
    let mut secret = Token::default();
    connection.read_exact(&mut secret)?;
    let Some((pool, address)) = OFFERS.lock()?.blocks.get(&secret).copied() else { return Ok(()) };
    let pages = pool.lock()?.pool.pages_of(address)?;
    for batch in pages.chunks(BATCH) {
        let state = pool.lock()?;
        // The secret is still there only if the block, and so its pages, are the same.
        if state.shared.get(&address) != Some(&secret) {
            break;
        }
        let export = |&page| {
            let descriptor = state.pool.device().export(page)?;
            fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(io::Error::from)?;
            Ok(descriptor)
        };
        let descriptors: Vec<OwnedFd> = batch.iter().map(export).collect::<Result<_, Failure>>()?;
        drop(state);
        send(&connection, &descriptors)?;
        // Descriptors in flight count against the user's limit, so each batch is acknowledged.
        connection.read_exact(&mut [0])?;
    }
    Ok(())
}

fn send(connection: &UnixStream, descriptors: &[OwnedFd]) -> io::Result<()> {
    let numbers: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&numbers)]);
    loop {
        match sendmsg::<()>(connection.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None) {
            Err(Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}
