//! Messages, and the descriptors of pages, over abstract Unix sockets.
//!
//! Such a socket has no file. So no other user can remove or replace it, nothing is left behind when
//! its process is killed, and the kernel vouches for who is at the other end.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixCredentials, getsockopt, recvmsg, sendmsg,
    sockopt,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Descriptors in one message. Linux allows 253, and both sides hold a batch open at once.
pub const BATCH: usize = 64;
const LONGEST_MESSAGE: usize = 1 << 20;

pub fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(u128::from_le_bytes(bytes))
}

pub fn listen(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Serves each connection from this user on a thread of its own, so that a suspended process holds
/// up no other.
pub fn serve_own_user(
    listener: UnixListener,
    serve: impl Fn(Channel) + Clone + Send + 'static,
) -> io::Result<()> {
    let thread = || std::thread::Builder::new().name("vramp".into());
    let accept = move || {
        for connection in listener.incoming().map(|connection| connection.map(Channel)) {
            let serve = serve.clone();
            match connection {
                Ok(channel) if channel.is_own_user() => {
                    drop(thread().spawn(move || serve(channel)))
                }
                Ok(_) => {}
                // Out of descriptors, most likely. That may pass.
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    };
    thread().spawn(accept).map(drop)
}

pub struct Channel(pub UnixStream);

impl Channel {
    /// Connects to a process of this user.
    pub fn connect(name: &str) -> io::Result<Channel> {
        let channel = Channel(UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?);
        if channel.is_own_user() {
            Ok(channel)
        } else {
            Err(io::ErrorKind::PermissionDenied.into())
        }
    }

    pub fn peer(&self) -> io::Result<UnixCredentials> {
        Ok(getsockopt(&self.0, sockopt::PeerCredentials)?)
    }

    fn is_own_user(&self) -> bool {
        self.peer().is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
    }

    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(timeout))
    }

    pub fn send(&mut self, message: &impl Serialize, descriptors: &[OwnedFd]) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let bytes = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        let numbers: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&numbers)];
        let rights = if numbers.is_empty() { &[][..] } else { &rights };
        loop {
            match sendmsg::<()>(
                self.0.as_raw_fd(),
                &[IoSlice::new(&bytes)],
                rights,
                MsgFlags::MSG_NOSIGNAL,
                None,
            ) {
                Err(Errno::EINTR) => {}
                sent => return self.0.write_all(&bytes[sent?..]),
            }
        }
    }

    #[allow(unsafe_code)]
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut space = nix::cmsg_space!([RawFd; BATCH]);
        let (mut length, mut descriptors) = ([0; 4], Vec::new());
        let received = loop {
            let mut data = [IoSliceMut::new(&mut length)];
            let message = match recvmsg::<()>(
                self.0.as_raw_fd(),
                &mut data,
                Some(&mut space),
                MsgFlags::MSG_CMSG_CLOEXEC,
            ) {
                Err(Errno::EINTR) => continue,
                result => result?,
            };
            let truncated = |_| io::Error::other("too many files are open (raise `ulimit -n`)");
            for part in message.cmsgs().map_err(truncated)? {
                if let ControlMessageOwned::ScmRights(numbers) = part {
                    // SAFETY: the kernel has just opened these for us, and nothing else owns them.
                    descriptors
                        .extend(numbers.into_iter().map(|n| unsafe { OwnedFd::from_raw_fd(n) }));
                }
            }
            break message.bytes;
        };
        self.0.read_exact(&mut length[received..])?;
        let length = u32::from_le_bytes(length) as usize;
        if length > LONGEST_MESSAGE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = vec![0; length];
        self.0.read_exact(&mut body)?;
        Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, descriptors))
    }
}
