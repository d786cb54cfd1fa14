use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use vramp_system::channel::{self, BATCH, Channel};

use super::ticket::{Ticket, Token, VRAMP_HANDLE_BYTES, socket_name};
use crate::error::Error;
use crate::fork;
use crate::gpu::{State, VrampGpu};

struct Offered {
    /// The name of the socket, once it is listening.
    socket: Option<Token>,
    blocks: BTreeMap<Token, (&'static VrampGpu, u64)>,
}

/// The blocks that other processes may open.
pub(crate) struct Offers(Mutex<Offered>);

impl Offers {
    pub const fn new() -> Self {
        Offers(Mutex::new(Offered { socket: None, blocks: BTreeMap::new() }))
    }

    pub fn offer(
        &'static self,
        gpu: &'static VrampGpu,
        address: u64,
    ) -> Result<[u8; VRAMP_HANDLE_BYTES], Error> {
        let mut state = gpu.lock()?;
        let pages = state.memory.pages_of(address)?;
        state.memory.pager().map_or(Ok(()), |pager| pager.pin_block(address))?;
        let source = state.memory.source();
        // Where pages can't be exported, the sender should hear of it, and not the receiver.
        drop(source.cuda.driver().export(pages[0])?);
        source.quota.iter_mut().for_each(|quota| quota.note_shared(&pages));
        let mut offered = self.0.lock()?;
        let socket = offered.socket.map_or_else(|| self.listen(), Ok)?;
        offered.socket = Some(socket);
        let secret = *state.shared.entry(address).or_insert(channel::random()?);
        offered.blocks.insert(secret, (gpu, address));
        Ok(Ticket { socket, secret, pages: pages.len() as u64 }.to_bytes())
    }

    /// Ends the offer of a block that was just freed, if there is one.
    pub fn withdraw(&self, state: &mut State, address: u64) -> Result<(), Error> {
        if let Some(secret) = state.shared.remove(&address) {
            self.0.lock()?.blocks.remove(&secret);
        }
        Ok(())
    }

    fn listen(&'static self) -> io::Result<Token> {
        let socket = channel::random()?;
        let listener = channel::listen(&socket_name(socket))?;
        let descriptor = listener.as_raw_fd();
        // A failure closes the connection, and the receiver reports that.
        channel::serve_own_user(listener, |channel| drop(self.serve(channel)))?;
        fork::close_in_children(descriptor);
        Ok(socket)
    }

    fn serve(&self, mut channel: Channel) -> Result<(), Error> {
        let (secret, _) = channel.receive()?;
        let Some((gpu, address)) = self.0.lock()?.blocks.get(&secret).copied() else {
            return Ok(());
        };
        let pages = gpu.lock()?.memory.pages_of(address)?;
        for batch in pages.chunks(BATCH) {
            let mut state = gpu.lock()?;
            // The secret is still there only if the block, and so its pages, are the same.
            if state.shared.get(&address) != Some(&secret) {
                break;
            }
            let driver = state.memory.source().cuda.driver();
            let descriptors =
                batch.iter().map(|&page| driver.export(page)).collect::<Result<Vec<_>, _>>()?;
            drop(state);
            channel.send(&(), &descriptors)?;
            // Descriptors in flight count against the user's limit, so each batch is acknowledged.
            channel.receive::<()>()?;
        }
        Ok(())
    }
}
