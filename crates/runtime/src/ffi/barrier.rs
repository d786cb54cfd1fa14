//! How errors and panics become a status and a message at the C boundary.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::types::VrampStatus;
use crate::error::Error;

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
pub(crate) fn barrier(body: impl FnOnce() -> Result<(), Error>) -> VrampStatus {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => VrampStatus::Ok,
        Ok(Err(error)) => report(error),
        Err(panic) => report_panic(&*panic),
    }
}

#[cold]
fn report(error: Error) -> VrampStatus {
    set_message(error.to_string());
    match error {
        Error::OutOfMemory | Error::OutOfMemoryInReplay(_) => VrampStatus::OutOfMemory,
        Error::UnknownAddress(_) => VrampStatus::UnknownAddress,
        _ => VrampStatus::Failed,
    }
}

#[cold]
fn report_panic(panic: &(dyn Any + Send)) -> VrampStatus {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or_default();
    set_message(format!("{} ({text})", Error::Poisoned));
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
