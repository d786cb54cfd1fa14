//! How much host memory a job may spill to.

use vramp_explain::Size;

use crate::host;

/// Set once a job's `--spill` has been checked.
pub const SPILL_CHECKED: &str = "VRAMP_SPILL_CHECKED";

/// Host memory that is left to the program itself, and to everyone else.
const LEFT_FREE: u64 = 1 << 30;

/// The bytes that spilling may take now.
pub fn host_to_spare() -> u64 {
    host::room().unwrap_or(0).saturating_sub(LEFT_FREE)
}

/// Refuses a size that the host could not supply now.
pub fn check(size: Size) -> Result<(), String> {
    match Size(host_to_spare()) {
        room if room < size => Err(format!(
            "can't spill {size}: the host can spare only {room} (ask for less, or for more RAM)"
        )),
        _ => Ok(()),
    }
}
