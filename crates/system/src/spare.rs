//! How much host memory a job may spill to.

use vramp_base::{Config, Portion, Size};

use crate::memory::{self, Cgroups};

/// Host memory that is left to the program itself, and to everyone else.
const LEFT_FREE: u64 = 1 << 30;

/// The bytes that spilling may take now.
pub fn host_to_spare() -> u64 {
    memory::room().unwrap_or(0).saturating_sub(LEFT_FREE)
}

/// The host's memory, or the limit of the job's cgroup.
pub fn host_size() -> u64 {
    memory::tightest(&Cgroups::own()).map_or(0, |bound| bound.size)
}

/// Works `--spill` out in bytes, unless a parent has. Refuses what the host could not supply now.
pub fn resolve_spill(config: &mut Config) -> Result<(), String> {
    let (Some(portion), None) = (config.spill, config.spill_bytes()) else { return Ok(()) };
    let room = Size(host_to_spare());
    let size = match portion {
        Portion::All => room,
        _ => Size(portion.of(host_size())),
    };
    if room < size {
        return Err(format!(
            "can't spill {size}: the host can spare only {room} (ask for less, or for more RAM)"
        ));
    }
    config.job.spill = Some((portion, size.0));
    Ok(())
}
