//! Whether memory was the cause of a death.
//!
//! A signal alone proves nothing, and neither does a full memory alone. It takes both, close
//! together in time.

use std::collections::VecDeque;

use vramp_trace::host::{Gauge, Kind};

/// Seconds by which evidence may precede a death. A large process takes a while to end.
pub(super) const RECENT: f64 = 10.0;

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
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
            0 if status == 0 => End::Orderly,
            0 => End::Failure,
            signal => End::of_signal(signal),
        }
    }

    /// From a status as a shell gives it, which may be that of the shell's own child.
    pub fn of_shell(status: u8) -> Self {
        match status {
            0 => End::Orderly,
            129..=192 => End::of_signal(i32::from(status) - 128),
            _ => End::Failure,
        }
    }

    fn of_signal(signal: i32) -> Self {
        use nix::libc::{SIGABRT, SIGBUS, SIGKILL, SIGSEGV};
        match signal {
            SIGKILL => End::Sigkill,
            SIGBUS => End::Sigbus,
            SIGABRT | SIGSEGV => End::Failure,
            _ => End::Orderly,
        }
    }
}

/// The recent readings of one memory.
#[derive(Default)]
pub(super) struct Readings(VecDeque<(f64, Gauge)>);

impl Readings {
    pub fn add(&mut self, seconds: f64, gauge: Gauge) {
        while self.0.front().is_some_and(|&(then, _)| then < seconds - RECENT) {
            self.0.pop_front();
        }
        self.0.push_back((seconds, gauge));
    }

    pub fn least_used(&self) -> Option<u64> {
        self.0.iter().map(|(_, gauge)| gauge.used_bytes).min()
    }

    pub fn fullest(&self) -> Option<Gauge> {
        self.last_fullest().map(|(_, gauge)| gauge)
    }

    fn last_fullest(&self) -> Option<(f64, Gauge)> {
        self.0.iter().rev().copied().min_by_key(|(_, gauge)| gauge.room())
    }

    /// Whether it was full, or could have filled unseen. What a process took last is freed with it,
    /// and so is seldom seen.
    pub fn filled_up(&self, now: f64) -> bool {
        let Some((seen, gauge)) = self.last_fullest() else { return false };
        let rise = |from: Gauge, to: Gauge| to.used_bytes.saturating_sub(from.used_bytes);
        let pairs = self.0.iter().zip(self.0.iter().skip(1));
        let step = pairs.map(|(from, to)| rise(from.1, to.1)).max();
        // A late reading leaves time for many steps: as many as in the same time before.
        let next = self.0.iter().map(|&(then, _)| then).find(|&then| then > seen).unwrap_or(now);
        let earlier = self.0.iter().rfind(|&&(then, _)| seen - then >= next - seen);
        let stretch = earlier.or(self.0.front()).map(|&(_, from)| rise(from, gauge));
        is_full(gauge) || gauge.room() <= step.max(stretch).unwrap_or(0).min(gauge.size_bytes / 4)
    }
}

/// Whether shared memory has next to no room.
pub(super) fn is_full(gauge: Gauge) -> bool {
    gauge.room() <= (gauge.size_bytes / 50).min(16 << 20)
}

/// The kernel's count of kills for lack of memory, around the time of a death.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kills {
    NotCounted,
    None,
    InCgroup,
    /// Somewhere on the machine, perhaps in a stranger's container.
    OnMachine,
}

pub(super) struct Evidence {
    pub kills: Kills,
    /// At its fullest.
    pub ram: Option<Gauge>,
    pub shared_filled_up: bool,
    pub has_workers: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Innocent,
    Guilty(Kind),
    /// It counts only if the job then fails.
    Suspect(Kind),
}

pub(super) fn judge(end: End, evidence: &Evidence) -> Verdict {
    let ram_was_full = evidence.ram.is_some_and(|ram| ram.fullness() >= 0.95);
    let kernel_killed = match evidence.kills {
        Kills::InCgroup => true,
        Kills::OnMachine => ram_was_full,
        Kills::NotCounted | Kills::None => false,
    };
    match end {
        End::Sigkill if kernel_killed => Verdict::Guilty(Kind::RamKill),
        End::Sigkill if evidence.kills == Kills::NotCounted && ram_was_full => {
            Verdict::Guilty(Kind::LikelyRamKill)
        }
        End::Sigbus if evidence.shared_filled_up => Verdict::Guilty(Kind::SharedKill),
        End::Unknown if kernel_killed => Verdict::Suspect(Kind::RamKill),
        // Newer versions of PyTorch raise an error where older ones die of SIGBUS.
        End::Unknown | End::Failure if evidence.shared_filled_up && evidence.has_workers => {
            Verdict::Suspect(Kind::SharedFailure)
        }
        _ => Verdict::Innocent,
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Guilty, Innocent, Suspect};
    use super::*;

    fn percent(used_bytes: u64) -> Gauge {
        Gauge { size_bytes: 100, used_bytes }
    }

    fn verdict(end: End, kills: Kills, ram: u64, shared_filled_up: bool) -> Verdict {
        judge(
            end,
            &Evidence { kills, ram: Some(percent(ram)), shared_filled_up, has_workers: true },
        )
    }

    #[test]
    fn a_sigkill_is_for_memory_only_if_the_kernel_says_so_where_it_can() {
        assert_eq!(verdict(End::Sigkill, Kills::InCgroup, 10, false), Guilty(Kind::RamKill));
        assert_eq!(verdict(End::Sigkill, Kills::None, 99, true), Innocent);
        assert_eq!(verdict(End::Sigkill, Kills::OnMachine, 50, false), Innocent);
        assert_eq!(verdict(End::Sigkill, Kills::OnMachine, 99, false), Guilty(Kind::RamKill));
        assert_eq!(verdict(End::Sigkill, Kills::NotCounted, 50, false), Innocent);
        assert_eq!(
            verdict(End::Sigkill, Kills::NotCounted, 99, false),
            Guilty(Kind::LikelyRamKill)
        );
    }

    #[test]
    fn a_neighbours_kill_is_not_blamed_for_another_end() {
        for end in [End::Orderly, End::Failure, End::Sigbus] {
            assert_eq!(verdict(end, Kills::InCgroup, 99, false), Innocent);
        }
        assert_eq!(verdict(End::Unknown, Kills::InCgroup, 99, false), Suspect(Kind::RamKill));
    }

    #[test]
    fn a_sigbus_is_for_memory_only_if_shared_memory_filled_up() {
        assert_eq!(verdict(End::Sigbus, Kills::None, 99, false), Innocent);
        assert_eq!(verdict(End::Sigbus, Kills::None, 10, true), Guilty(Kind::SharedKill));
        assert_eq!(verdict(End::Failure, Kills::None, 10, true), Suspect(Kind::SharedFailure));
        assert_eq!(verdict(End::Orderly, Kills::None, 10, true), Innocent);
    }

    fn filled_up(course: &[(f64, u64)], now: f64) -> bool {
        let mut readings = Readings::default();
        course.iter().for_each(|&(seconds, used)| readings.add(seconds, percent(used)));
        readings.filled_up(now)
    }

    #[test]
    fn filling_up_is_recent_and_within_a_step_of_the_end() {
        assert!(filled_up(&[(0.0, 60), (1.0, 85), (2.0, 0)], 2.0));
        assert!(!filled_up(&[(0.0, 90), (1.0, 90)], 1.0));
        assert!(!filled_up(&[(0.0, 0), (1.0, 60)], 1.0));
        assert!(!filled_up(&[(0.0, 100), (30.0, 0)], 30.0));
    }

    #[test]
    fn steady_growth_may_have_gone_on_while_a_reading_was_late() {
        let rising = [(0.0, 70), (1.0, 75), (2.0, 80), (3.0, 85), (4.0, 90)];
        let then = |last| [&rising[..], &[last]].concat();
        assert!(filled_up(&rising, 6.0) && filled_up(&then((6.0, 0)), 6.0));
        assert!(!filled_up(&rising, 5.0) && !filled_up(&then((5.0, 0)), 9.0));
        assert!(!filled_up(&[(0.0, 90), (3.0, 90), (4.0, 90)], 9.0));
    }

    #[test]
    fn statuses_are_read_both_ways() {
        let expected = [End::Orderly, End::Failure, End::Sigkill, End::Sigbus, End::Orderly];
        assert_eq!([0, 9 << 8, 9, 0x80 | 7, 15].map(End::of_wait), expected);
        assert_eq!([0, 9, 137, 135, 130].map(End::of_shell), expected);
    }
}
