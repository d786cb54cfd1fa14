//! `vramp status`, as data and as text for 80 columns.

use std::fmt;

use serde::Serialize;
use vramp_base::{Size, printable};

const BAR_WIDTH: u64 = 78;

#[derive(Debug, Serialize)]
pub struct Reservation {
    pub reserved_bytes: u64,
    pub in_use_bytes: u64,
    /// How long no process of the job has had the GPU open.
    pub idle_seconds: Option<u64>,
}

/// A launcher together with its job, or a process on its own.
#[derive(Debug, Serialize)]
pub struct Holder {
    pub pid: u32,
    pub user: String,
    pub program: String,
    pub bytes: u64,
    #[serde(flatten)]
    pub launcher: Option<Reservation>,
}

#[derive(Debug, Serialize)]
pub struct Gpu {
    index: u32,
    uuid: String,
    name: String,
    total_bytes: u64,
    driver_bytes: u64,
    free_bytes: u64,
    unattributed_bytes: u64,
    holders: Vec<Holder>,
}

#[derive(Debug, Serialize)]
pub struct Waiter {
    pub pid: u32,
    pub user: String,
    pub program: String,
    pub wants: String,
    pub gpus: usize,
    pub waited_seconds: u64,
}

#[derive(Debug, Serialize)]
pub struct Status {
    pub devices: Vec<Gpu>,
    pub queue: Vec<Waiter>,
}

impl Gpu {
    /// The parts sum to `total`, whatever a launcher claims. NVML's own figures are believed first.
    pub fn new(
        index: u32,
        (uuid, name): (String, String),
        total: u64,
        driver: u64,
        free: u64,
        mut holders: Vec<Holder>,
    ) -> Self {
        let mut left = total;
        let mut take = |bytes: u64| {
            let taken = bytes.min(left);
            left -= taken;
            taken
        };
        let (driver_bytes, free_bytes) = (take(driver), take(free));
        for launchers in [false, true] {
            for holder in
                holders.iter_mut().rev().filter(|holder| holder.launcher.is_some() == launchers)
            {
                holder.bytes = take(holder.bytes);
            }
        }
        Gpu {
            index,
            uuid,
            name,
            total_bytes: total,
            driver_bytes,
            free_bytes,
            unattributed_bytes: left,
            holders,
        }
    }

    /// Memory in use, reserved but idle, and free.
    fn bar(&self) -> String {
        let idle = |holder: &Holder| {
            let launcher = holder.launcher.as_ref()?;
            Some(launcher.reserved_bytes.saturating_sub(launcher.in_use_bytes).min(holder.bytes))
        };
        let width = |bytes: u64| (bytes * BAR_WIDTH).div_ceil(self.total_bytes.max(1)) as usize;
        let taken = self.total_bytes - self.free_bytes;
        let in_use = width(taken - self.holders.iter().filter_map(idle).sum::<u64>());
        [
            "█".repeat(in_use),
            "▒".repeat(width(taken) - in_use),
            "·".repeat(BAR_WIDTH as usize - width(taken)),
        ]
        .concat()
    }
}

fn span(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        _ => format!("{}h", seconds / 3600),
    }
}

fn who(pid: u32, user: &str, program: &str) -> String {
    format!("{:<8.8} {:<14.14} {pid:>7}", printable(user), printable(program))
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for gpu in &self.devices {
            writeln!(
                f,
                "GPU {}  {}  {}\n[{}]",
                gpu.index,
                gpu.name,
                Size(gpu.total_bytes),
                gpu.bar()
            )?;
            for Holder { pid, user, program, bytes, launcher } in &gpu.holders {
                let detail = match launcher {
                    Some(Reservation { reserved_bytes, idle_seconds: Some(idle), .. }) => {
                        format!("{} reserved, idle {}", Size(*reserved_bytes), span(*idle))
                    }
                    Some(Reservation { reserved_bytes: reserved @ 1.., in_use_bytes, .. }) => {
                        format!("uses {} of {}", Size(*in_use_bytes), Size(*reserved))
                    }
                    _ => String::new(),
                };
                writeln!(
                    f,
                    "{}",
                    format!("{:>11}  {}  {detail}", Size(*bytes), who(*pid, user, program))
                        .trim_end()
                )?;
            }
            let rest = [
                (gpu.driver_bytes, "the driver"),
                (gpu.unattributed_bytes, "unattributed"),
                (gpu.free_bytes, "free"),
            ];
            rest.iter()
                .try_for_each(|&(bytes, label)| writeln!(f, "{:>11}  {label}", Size(bytes)))?;
            writeln!(f)?;
        }
        write!(
            f,
            "{}",
            if self.queue.is_empty() { "Nobody is waiting." } else { "Waiting, in order:" }
        )?;
        for (position, Waiter { pid, user, program, wants, gpus, waited_seconds }) in
            (1..).zip(&self.queue)
        {
            write!(
                f,
                "\n{position:>11}  {}  {gpus} x {wants}, for {}",
                who(*pid, user, program),
                span(*waited_seconds)
            )?;
        }
        Ok(())
    }
}
