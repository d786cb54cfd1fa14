//! How another process's child ended, which Linux tells from 6.15 on.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::libc;

/// The first version of the kernel's `struct pidfd_info`.
#[repr(C)]
#[derive(Default)]
pub struct Info {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    exit_code: i32,
}

const INFO_EXIT: u64 = 1 << 3;

nix::ioctl_readwrite!(get_info, 0xff, 11, Info);

pub(crate) struct Pidfd(OwnedFd);

impl Pidfd {
    pub fn open(pid: u32) -> Option<Self> {
        // SAFETY: the call takes no pointer.
        let descriptor = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        (descriptor >= 0).then(|| Pidfd(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }))
    }

    /// As `wait` gave it to the parent. `None` before that, and on older kernels.
    pub fn status(&self) -> Option<i32> {
        let mut info = Info { mask: INFO_EXIT, ..Info::default() };
        // SAFETY: the request holds the size of `Info`, and the kernel writes no more than that.
        unsafe { get_info(self.0.as_raw_fd(), &mut info) }.ok()?;
        (info.mask & INFO_EXIT != 0).then_some(info.exit_code)
    }
}
