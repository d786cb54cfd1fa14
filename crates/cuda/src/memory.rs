//! The virtual memory calls. None needs a context, and all are legal during a capture.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use vramp_pool::{DriverError, Gpu, Handle, PAGE};

use crate::driver::{Driver, check};
use crate::sys::{self, CUmemAllocationHandleType as HandleType};

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn location(gpu: Gpu) -> sys::CUmemLocation {
    // SAFETY: the struct is plain data, and zero is a value of its enum.
    let mut location: sys::CUmemLocation = unsafe { std::mem::zeroed() };
    location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    location.__bindgen_anon_1.id = gpu.into();
    location
}

/// Pages are not marked for GPUDirect RDMA. A network card caches its registrations by address, so
/// after a page had moved it would use the wrong memory. Unmarked, registering fails instead.
fn properties(gpu: Gpu, shareable: bool) -> sys::CUmemAllocationProp {
    // SAFETY: the struct is plain data, and zero is a value of each of its enums.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(gpu);
    if shareable {
        properties.requestedHandleTypes = DESCRIPTOR;
    }
    properties
}

impl Driver {
    pub(crate) fn granularity(self, gpu: Gpu) -> Result<usize, DriverError> {
        let mut bytes = 0;
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: see the crate's note.
        let result = unsafe {
            sys::cuMemGetAllocationGranularity(&mut bytes, &properties(gpu, false), least)
        };
        check("cuMemGetAllocationGranularity", result).map(|()| bytes)
    }

    pub(crate) fn reserve_addresses(self, bytes: u64) -> Result<u64, DriverError> {
        let mut base = 0;
        // SAFETY: see the crate's note.
        let result =
            unsafe { sys::cuMemAddressReserve(&mut base, bytes as usize, PAGE as usize, 0, 0) };
        check("cuMemAddressReserve", result).map(|()| base)
    }

    pub(crate) fn free_addresses(self, base: u64, bytes: u64) -> Result<(), DriverError> {
        // SAFETY: see the crate's note.
        check("cuMemAddressFree", unsafe { sys::cuMemAddressFree(base, bytes as usize) })
    }

    pub fn create(self, gpu: Gpu, shareable: bool) -> Result<Handle, DriverError> {
        self.create_as(&properties(gpu, shareable))
    }

    /// A page of host memory that kernels can use. One from no particular NUMA node can't be shared.
    pub(crate) fn create_on_host(
        self,
        node: Option<i32>,
        shareable: bool,
    ) -> Result<Handle, DriverError> {
        let mut properties = properties(0, shareable && node.is_some());
        properties.location.type_ = match node {
            Some(_) => sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA,
            None => sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST,
        };
        properties.location.__bindgen_anon_1.id = node.unwrap_or(0);
        self.create_as(&properties)
    }

    fn create_as(self, properties: &sys::CUmemAllocationProp) -> Result<Handle, DriverError> {
        let mut handle = 0;
        // SAFETY: see the crate's note.
        let result = unsafe { sys::cuMemCreate(&mut handle, PAGE as usize, properties, 0) };
        check("cuMemCreate", result).map(|()| Handle(handle))
    }

    pub fn release(self, page: Handle) -> Result<(), DriverError> {
        // SAFETY: see the crate's note.
        check("cuMemRelease", unsafe { sys::cuMemRelease(page.0) })
    }

    pub(crate) fn map(self, address: u64, page: Handle) -> Result<(), DriverError> {
        // SAFETY: see the crate's note.
        check("cuMemMap", unsafe { sys::cuMemMap(address, PAGE as usize, 0, page.0, 0) })
    }

    pub(crate) fn grant(self, address: u64, bytes: u64, gpu: Gpu) -> Result<(), DriverError> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(gpu), flags };
        // SAFETY: see the crate's note. There is one descriptor.
        check("cuMemSetAccess", unsafe { sys::cuMemSetAccess(address, bytes as usize, &access, 1) })
    }

    pub(crate) fn unmap(self, address: u64, bytes: u64) -> Result<(), DriverError> {
        // SAFETY: see the crate's note. Host code never dereferences these addresses.
        check("cuMemUnmap", unsafe { sys::cuMemUnmap(address, bytes as usize) })
    }

    /// A descriptor through which another process can map the page. It keeps the page alive.
    pub fn export(self, page: Handle) -> Result<OwnedFd, DriverError> {
        let mut descriptor: i32 = -1;
        let out = (&raw mut descriptor).cast();
        // SAFETY: for this handle type the driver writes one `int`.
        let result = unsafe { sys::cuMemExportToShareableHandle(out, page.0, DESCRIPTOR, 0) };
        check("cuMemExportToShareableHandle", result)?;
        // SAFETY: the descriptor is new, and closing it is the caller's job.
        let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
        // A copy is closed on exec, as the driver's own may not be.
        let failed =
            |error: std::io::Error| DriverError::Failed { call: "dup", message: error.to_string() };
        descriptor.try_clone().map_err(failed)
    }

    pub fn import(self, descriptor: BorrowedFd<'_>) -> Result<Handle, DriverError> {
        let mut handle = 0;
        let number = descriptor.as_raw_fd() as usize as *mut c_void;
        // SAFETY: for this handle type the pointer is a number, and is not dereferenced.
        let result =
            unsafe { sys::cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR) };
        check("cuMemImportFromShareableHandle", result).map(|()| Handle(handle))
    }
}
