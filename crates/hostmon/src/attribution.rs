//! Whether memory was the cause of a death. That takes both a signal and a full memory.

use nix::libc::{SIGABRT, SIGBUS, SIGKILL, SIGSEGV};
use vramp_trace::host::{Gauge, Kind};

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Sigkill,
    Sigbus,
    /// An error, or a signal that nobody sends on purpose.
    Failure,
    /// Success, or a request to stop.
    Orderly,
    /// Its parent collected the status first, and the kernel keeps no copy.
    Unknown,
}

impl End {
    /// From a status as `wait` gives it.
    pub fn of_wait(status: i32) -> Self {
        match status & 0x7f {
            SIGKILL => End::Sigkill,
            SIGBUS => End::Sigbus,
            0 | SIGABRT | SIGSEGV if status != 0 => End::Failure,
            _ => End::Orderly,
        }
    }

    /// From a status as a shell gives it, which may be that of the shell's own child.
    pub fn of_shell(status: u8) -> Self {
        let status = i32::from(status);
        End::of_wait(if (129..=192).contains(&status) { status - 128 } else { status << 8 })
    }
}

/// The kernel's count of kills for lack of memory, around the time of a death.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kills {
    NotCounted,
    None,
    InCgroup,
    /// Somewhere on the machine, perhaps in a stranger's container.
    OnMachine,
}

/// `ram` is at its fullest. Unless the end is a signal, the cause counts only if the job then fails.
pub(crate) fn cause(end: End, kills: Kills, ram: Option<Gauge>, shared_full: bool) -> Option<Kind> {
    let ram_was_full = ram.is_some_and(|ram| ram.fullness() >= 0.95);
    let kernel_killed = kills == Kills::InCgroup || kills == Kills::OnMachine && ram_was_full;
    match end {
        End::Sigkill | End::Unknown if kernel_killed => Some(Kind::RamKill),
        End::Sigkill if kills == Kills::NotCounted && ram_was_full => Some(Kind::LikelyRamKill),
        End::Sigbus if shared_full => Some(Kind::SharedKill),
        // Newer versions of PyTorch raise an error where older ones die of SIGBUS.
        End::Unknown | End::Failure if shared_full => Some(Kind::SharedFailure),
        _ => None,
    }
}

#[test]
fn a_death_is_for_memory_only_with_evidence_of_its_own_kind() {
    for (end, kills, used_bytes, shared_full, expected) in [
        (End::Sigkill, Kills::InCgroup, 10, false, Some(Kind::RamKill)),
        (End::Sigkill, Kills::None, 99, true, None),
        (End::Sigkill, Kills::OnMachine, 50, false, None),
        (End::Sigkill, Kills::OnMachine, 99, false, Some(Kind::RamKill)),
        (End::Sigkill, Kills::NotCounted, 50, false, None),
        (End::Sigkill, Kills::NotCounted, 99, false, Some(Kind::LikelyRamKill)),
        (End::Unknown, Kills::InCgroup, 99, false, Some(Kind::RamKill)),
        (End::Failure, Kills::InCgroup, 99, false, None),
        (End::Sigbus, Kills::InCgroup, 99, false, None),
        (End::Sigbus, Kills::None, 10, true, Some(Kind::SharedKill)),
        (End::Failure, Kills::None, 10, true, Some(Kind::SharedFailure)),
        (End::Orderly, Kills::InCgroup, 99, true, None),
    ] {
        let ram = Some(Gauge { size_bytes: 100, used_bytes });
        assert_eq!(cause(end, kills, ram, shared_full), expected, "{end:?}");
    }
}

#[test]
fn statuses_are_read_both_ways() {
    let expected = [End::Orderly, End::Failure, End::Sigkill, End::Sigbus, End::Orderly];
    assert_eq!([0, 9 << 8, 9, 0x80 | 7, 15].map(End::of_wait), expected);
    assert_eq!([0, 9, 137, 135, 130].map(End::of_shell), expected);
}
