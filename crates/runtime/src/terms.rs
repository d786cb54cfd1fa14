//! The job's reservation and limit, as Python sees them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use vramp_base::{config, message};
use vramp_cuda::CudaDevice;
use vramp_pool::{Device, Gpu};

use crate::failure::Failure;
use crate::supply::Lease;
use crate::{fork, pools};

/// Leases of GPUs that have no pool yet.
static JOINED: Mutex<BTreeMap<Gpu, Lease>> = Mutex::new(BTreeMap::new());

/// Whether the job was promised something that PyTorch's own allocator would not keep to.
pub(crate) fn exist() -> bool {
    config::current().job.broker.is_some()
}

/// The lease for a new pool.
pub(crate) fn take_lease(device: &CudaDevice) -> Result<Option<Lease>, Failure> {
    let joined = JOINED.lock()?.remove(&device.gpu());
    let (None, Some(name)) = (&joined, config::current().job.broker.clone()) else {
        return Ok(joined);
    };
    match Lease::join(&name, device) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            message::print_once(
                "the launcher has gone, so this process has no reservation and no limit",
            );
            Ok(None)
        }
        lease => lease.map(Some).map_err(|error| Failure::Terms(error.to_string())),
    }
}

/// Runs `body` on a GPU's lease, joining first if need be. `None` if the job has no terms.
fn with_lease<T>(gpu: Gpu, body: impl FnOnce(&mut Lease) -> T) -> Result<Option<T>, Failure> {
    fork::watch();
    for pool in pools::all()? {
        let mut state = pool.lock()?;
        if state.pool.device().gpu() == gpu {
            return Ok(state.pool.device_mut().lease.as_mut().map(body));
        }
    }
    let device = CudaDevice::open(gpu).map_err(|cause| Failure::Terms(cause.to_string()))?;
    let Some(mut lease) = take_lease(&device)? else { return Ok(None) };
    let result = body(&mut lease);
    JOINED.lock()?.insert(gpu, lease);
    Ok(Some(result))
}

/// Returns the idle reserved bytes, and the room that the limit leaves beyond them. The first call
/// makes room for this process's context, so it should come just before that is created.
pub fn standing(gpu: Gpu) -> Result<Option<(u64, u64)>, String> {
    let standing = with_lease(gpu, Lease::look).map_err(|failure| failure.to_string())?;
    Ok(standing.map(|standing| (standing.idle, standing.room)))
}

/// Returns false if there is no reservation, or no room for it to grow.
pub fn resize(gpu: Gpu, bytes: u64) -> Result<bool, String> {
    let resized =
        with_lease(gpu, |lease| lease.resize(bytes)).map_err(|failure| failure.to_string())?;
    Ok(resized == Some(true))
}
