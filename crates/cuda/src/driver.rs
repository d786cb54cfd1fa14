//! Loading the driver, its errors, and its contexts.

use std::ffi::CStr;
use std::ptr;

use vramp_pool::{DriverError, Gpu};

use crate::sys::{self, CUresult};

/// Why vramp can't manage a GPU's memory, and what would cure it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("no NVIDIA driver was found (install one, or give the container a GPU)")]
    NoDriver,
    #[error("no GPU is visible (check nvidia-smi and CUDA_VISIBLE_DEVICES)")]
    NoGpu,
    #[error(
        "GPU {0} lacks CUDA's virtual memory management (a virtual GPU needs unified memory \
         enabled by its administrator)"
    )]
    NoVirtualMemory(Gpu),
    #[error("GPU {0} maps memory in units of {1} bytes (vramp needs a card that can map 2 MiB)")]
    Granularity(Gpu, usize),
    #[error("GPU {0} shares the host's memory, so spilling would gain nothing (drop --spill)")]
    Integrated(Gpu),
    #[error(
        "the NVIDIA driver refused host memory with {0} (in a container, try --cap-add SYS_NICE)"
    )]
    NoHostPages(DriverError),
    #[error("the NVIDIA driver failed with {0} (check nvidia-smi)")]
    Driver(#[from] DriverError),
}

/// Proof that the driver is loaded and initialised.
#[derive(Clone, Copy)]
pub struct Driver(());

impl Driver {
    /// Whether the library can be loaded. This does not start CUDA, so a fork stays safe.
    pub fn is_installed() -> bool {
        sys::is_present()
    }

    /// Starts CUDA, without creating a context.
    pub fn start() -> Result<Self, Unavailable> {
        if !Self::is_installed() {
            return Err(Unavailable::NoDriver);
        }
        // SAFETY: the library is present.
        match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_ERROR_NO_DEVICE => Err(Unavailable::NoGpu),
            CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Unavailable::NoDriver),
            result => Ok(check("cuInit", result).map(Driver)?),
        }
    }

    /// Why an installed allocator was never asked for memory. This starts CUDA, so call it at exit.
    pub fn why_idle() -> String {
        match Driver::start() {
            Ok(_) => {
                "not used: the program allocated no GPU memory through PyTorch's allocator".into()
            }
            Err(cause) => format!("not used: {cause}"),
        }
    }

    /// As 1000 times the major version plus 10 times the minor.
    pub fn version(self) -> Result<i32, DriverError> {
        let mut version = 0;
        // SAFETY: see the crate's note.
        check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })?;
        Ok(version)
    }

    pub(crate) fn device(self, gpu: Gpu) -> Result<sys::CUdevice, DriverError> {
        let mut device = 0;
        // SAFETY: see the crate's note.
        check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut device, gpu.into()) })?;
        Ok(device)
    }

    pub(crate) fn has(
        self,
        gpu: Gpu,
        attribute: sys::CUdevice_attribute,
    ) -> Result<bool, DriverError> {
        self.attribute(gpu, attribute).map(|value| value != 0)
    }

    pub(crate) fn attribute(
        self,
        gpu: Gpu,
        attribute: sys::CUdevice_attribute,
    ) -> Result<i32, DriverError> {
        let (mut value, device) = (0, self.device(gpu)?);
        // SAFETY: see the crate's note.
        let result = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
        check("cuDeviceGetAttribute", result)?;
        Ok(value)
    }

    /// Whether something has started CUDA in this process, which fixes the visible devices.
    pub fn has_started() -> bool {
        let mut count = 0;
        // SAFETY: this call is allowed before `cuInit`.
        unsafe { sys::cuDeviceGetCount(&mut count) == CUresult::CUDA_SUCCESS }
    }

    pub fn gpu_count(self) -> Result<Gpu, DriverError> {
        let mut count = 0;
        // SAFETY: see the crate's note.
        check("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut count) })?;
        Ok(count as Gpu)
    }

    /// The one name for a GPU on which CUDA, NVML and all processes agree.
    pub fn uuid(self, gpu: Gpu) -> Result<u128, DriverError> {
        let (mut uuid, device) = (sys::CUuuid { bytes: [0; 16] }, self.device(gpu)?);
        // SAFETY: see the crate's note.
        check("cuDeviceGetUuid", unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) })?;
        Ok(u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8)))
    }

    /// The context that PyTorch uses on this GPU. It is created if need be, and never released.
    pub(crate) fn context(self, gpu: Gpu) -> Result<Context, DriverError> {
        let (mut context, device) = (ptr::null_mut(), self.device(gpu)?);
        // SAFETY: see the crate's note.
        let result = unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) };
        check("cuDevicePrimaryCtxRetain", result)?;
        Ok(Context(context))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Context(pub sys::CUcontext);

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}

impl Context {
    /// Makes a call with this context current. The thread may have had another, or none at all as
    /// autograd's do, and gets that back.
    pub fn call(
        self,
        name: &'static str,
        call: impl FnOnce() -> CUresult,
    ) -> Result<(), DriverError> {
        // SAFETY: the context is retained for the life of the process.
        check("cuCtxPushCurrent", unsafe { sys::cuCtxPushCurrent_v2(self.0) })?;
        let result = call();
        let mut popped = ptr::null_mut();
        // SAFETY: see the crate's note. It can't fail after a push, so `result` alone is reported.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
        check(name, result)
    }

    pub fn synchronize(self) -> Result<(), DriverError> {
        // SAFETY: see the crate's note.
        self.call("cuCtxSynchronize", || unsafe { sys::cuCtxSynchronize() })
    }
}

pub(crate) fn check(call: &'static str, result: CUresult) -> Result<(), DriverError> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DriverError::OutOfMemory),
        error => Err(DriverError::Failed { call, message: describe(error) }),
    }
}

fn describe(error: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: a result came from the driver, so it is loaded.
    let _ = unsafe { sys::cuGetErrorString(error, &mut text) };
    if text.is_null() {
        return format!("error {}", error as u32);
    }
    // SAFETY: the driver's strings are static and end in a zero.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
