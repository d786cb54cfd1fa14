//! How errors and panics become a status and a message at the C boundary.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use vramp_pool::{AllocError, DriverError, UnknownAddress};

use crate::types::VrampStatus;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("CUDA out of memory.")]
    OutOfMemory,
    #[error(
        "vramp ran out of virtual addresses, though the GPU has free memory. Raise `ulimit -v`."
    )]
    OutOfAddresses,
    #[error("invalid device pointer: {0}")]
    UnknownAddress(#[from] UnknownAddress),
    #[error("CUDA error: {0}")]
    Driver(DriverError),
    #[error("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method.")]
    Forked,
    #[error("vramp stopped after an internal error, rather than risk your data. Please report it.")]
    Poisoned,
    #[error("vramp can't keep this job's reservation or limit, because {0}")]
    Terms(String),
    #[error("vramp can't share this tensor between processes: {0}")]
    Sharing(#[from] std::io::Error),
}

impl From<AllocError> for Failure {
    fn from(error: AllocError) -> Self {
        match error {
            AllocError::OutOfMemory => Failure::OutOfMemory,
            AllocError::OutOfAddresses => Failure::OutOfAddresses,
            AllocError::Driver(error) => Failure::Driver(error),
        }
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        AllocError::from(error).into()
    }
}

/// A panic under a lock leaves its data in doubt, so that lock is never used again.
impl<T> From<std::sync::PoisonError<T>> for Failure {
    fn from(_: std::sync::PoisonError<T>) -> Self {
        Failure::Poisoned
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

pub(crate) fn set_message(text: String) {
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    // Tensors are freed while a thread's locals are being destroyed, when this one may be gone.
    let _ = MESSAGE.try_with(|message| message.replace(text));
}

/// Valid until the thread's next failure.
pub(crate) fn message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"vramp failed".as_ptr())
}

/// Runs the body of a C function. No panic gets past it.
#[inline]
pub(crate) fn barrier(body: impl FnOnce() -> Result<(), Failure>) -> VrampStatus {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => VrampStatus::Ok,
        Ok(Err(failure)) => report(failure),
        Err(panic) => report_panic(&*panic),
    }
}

#[cold]
fn report(failure: Failure) -> VrampStatus {
    set_message(failure.to_string());
    match failure {
        Failure::OutOfMemory => VrampStatus::OutOfMemory,
        Failure::UnknownAddress(_) => VrampStatus::UnknownAddress,
        _ => VrampStatus::Failed,
    }
}

#[cold]
fn report_panic(panic: &(dyn Any + Send)) -> VrampStatus {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or_default();
    set_message(format!("{} ({text})", Failure::Poisoned));
    VrampStatus::Failed
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_panic_becomes_a_failure_and_retires_its_lock() {
        let lock = Mutex::new(());
        let last_message = || MESSAGE.with_borrow(|text| text.to_string_lossy().into_owned());
        let status = barrier(|| {
            let _guard = lock.lock()?;
            panic!("two blocks at {}", 7)
        });
        assert_eq!(status, VrampStatus::Failed);
        assert!(last_message().ends_with("(two blocks at 7)"));
        assert_eq!(barrier(|| Ok(lock.lock().map(drop)?)), VrampStatus::Failed);
        assert!(last_message().contains("internal error"));
    }
}
