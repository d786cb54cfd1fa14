use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use vramp_system::channel::{self, BATCH, Channel};

use super::{Ticket, Token, socket_name};
use crate::failure::Failure;
use crate::fork;
use crate::pools::VrampPool;
use crate::state::State;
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
    let pages = state.pages_of(address)?;
    // Where pages can't be exported, as under WSL, the sender should hear of it, not the receiver.
    drop(state.pool.device().cuda.driver().export(pages[0])?);
    state.pool.device_mut().note_shared(&pages);
    let mut offers = OFFERS.lock()?;
    let socket = offers.socket.map_or_else(listen, Ok)?;
    offers.socket = Some(socket);
    let secret = *state.shared.entry(address).or_insert(channel::random()?);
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
    let socket = channel::random()?;
    let listener = channel::listen(&socket_name(socket))?;
    let descriptor = listener.as_raw_fd();
    // A failure closes the connection, and the receiver reports that.
    channel::serve_own_user(listener, |channel| drop(serve(channel)))?;
    fork::close_in_children(descriptor);
    Ok(socket)
}

fn serve(mut channel: Channel) -> Result<(), Failure> {
    let (secret, _) = channel.receive()?;
    let Some((pool, address)) = OFFERS.lock()?.blocks.get(&secret).copied() else { return Ok(()) };
    let pages = pool.lock()?.pages_of(address)?;
    for batch in pages.chunks(BATCH) {
        let state = pool.lock()?;
        // The secret is still there only if the block, and so its pages, are the same.
        if state.shared.get(&address) != Some(&secret) {
            break;
        }
        let driver = state.pool.device().cuda.driver();
        let descriptors =
            batch.iter().map(|&page| driver.export(page)).collect::<Result<Vec<_>, _>>()?;
        drop(state);
        channel.send(&(), &descriptors)?;
        // Descriptors in flight count against the user's limit, so each batch is acknowledged.
        channel.receive::<()>()?;
    }
    Ok(())
}
