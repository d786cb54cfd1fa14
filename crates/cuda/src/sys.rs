//! The driver's functions, found in `libcuda.so.1`.
//!
//! Only cudarc's types are used. Its own loader tries `libcuda.so` first, which can be the
//! toolkit's stub. The stub calls itself `libcuda.so.1`, so PyTorch would then be given it too.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

pub(crate) use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUevent_flags, CUmemAccess_flags,
    CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationHandleType,
    CUmemAllocationProp, CUmemAllocationType, CUmemLocation, CUmemLocationType, CUresult, CUstream,
    CUstream_flags, CUstreamCaptureStatus, CUuuid,
};
use libloading::Library;

// SAFETY: loading the driver runs no code with preconditions.
static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

pub(crate) fn is_present() -> bool {
    LIBRARY.is_some()
}

/// cudarc's function of the first name. It lacks older ones that every driver has.
macro_rules! declared {
    ($name:ident $($other:ident)?) => {
        cudarc::driver::sys::$name
    };
}

/// Each function is as unsafe as the driver's. One that the driver is too old to have fails.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) $(like $twin:ident)?;)*) => {$(
        pub(crate) unsafe fn $name($($argument: $type),*) -> CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            const _: unsafe fn($($type),*) -> CUresult = declared!($($twin)? $name);
            // SAFETY: the line above checks the type against cudarc's, which is from `cuda.h`.
            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| unsafe {
                Some(*LIBRARY.as_ref()?.get(stringify!($name)).ok()?)
            });
            // SAFETY: passed on to the caller.
            let call = |function: Function| unsafe { function($($argument),*) };
            FUNCTION.map_or(CUresult::CUDA_ERROR_NOT_SUPPORTED, call)
        }
    )*};
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorString(error: CUresult, text: *mut *const c_char);

    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);

    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxRecordEvent(context: CUcontext, event: CUevent);
    cuCtxSynchronize();

    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent)
        like cuEventElapsedTime_v2;
    cuEventQuery(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);

    cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemFreeHost(memory: *mut c_void);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint);

    cuMemAddressFree(base: u64, bytes: usize);
    cuMemAddressReserve(base: *mut u64, bytes: usize, alignment: usize, hint: u64, flags: u64);
    cuMemCreate(page: *mut u64, bytes: usize, properties: *const CUmemAllocationProp, flags: u64);
    cuMemExportToShareableHandle(
        out: *mut c_void, page: u64, kind: CUmemAllocationHandleType, flags: u64
    );
    cuMemGetAllocationGranularity(
        bytes: *mut usize,
        properties: *const CUmemAllocationProp,
        which: CUmemAllocationGranularity_flags
    );
    cuMemImportFromShareableHandle(
        page: *mut u64, handle: *mut c_void, kind: CUmemAllocationHandleType
    );
    cuMemMap(address: u64, bytes: usize, offset: usize, page: u64, flags: u64);
    cuMemRelease(page: u64);
    cuMemSetAccess(address: u64, bytes: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemUnmap(address: u64, bytes: usize);
}
