// Enough of the CUDA driver and runtime for PyTorch to allocate, but not to compute. Preloaded, it
// lets the real shim and runtime be tested on a machine with no GPU. Work finishes at once.
//
//   FAKE_CUDA_NO_VMM  1 for GPUs without virtual memory management
//   FAKE_CUDA_FAIL    the name of a driver call that fails, read at each call
//   FAKE_CUDA_LOG     a file that gets a line for each grant of access

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "gpus.h"

using namespace fake;

namespace {

thread_local int current_device = 0;
thread_local std::vector<int> pushed;
std::atomic<uintptr_t> last_id{16};
std::atomic<bool> started{false};
std::mutex mutex;
std::map<void*, size_t> plain_sizes;

int physical(int device) { return visible().at(device); }

bool fails(const char* call) {
  const char* failing = getenv("FAKE_CUDA_FAIL");
  return failing && strcmp(failing, call) == 0;
}

CUdeviceptr reserve(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes + kPage, PROT_NONE, flags, -1, 0);
  return start == MAP_FAILED ? 0 : (reinterpret_cast<CUdeviceptr>(start) + kPage - 1) / kPage * kPage;
}

}  // namespace

#define DRIVER(name, parameters, ...)                \
  CUresult name parameters {                         \
    if (fails(#name)) return CUDA_ERROR_UNKNOWN;     \
    __VA_ARGS__;                                     \
    return CUDA_SUCCESS;                             \
  }
#define RUNTIME(name, parameters, ...) \
  cudaError_t name parameters {        \
    __VA_ARGS__;                       \
    return cudaSuccess;                \
  }

// clang-format off
extern "C" {
DRIVER(cuInit, (unsigned), if (visible().empty()) return CUDA_ERROR_NO_DEVICE; started = true)
DRIVER(cuDriverGetVersion, (int* version), *version = 13000)
DRIVER(cuGetErrorString, (CUresult, const char** text), *text = "simulated failure")
DRIVER(cuDeviceGetCount, (int* count),
  if (!started) return CUDA_ERROR_NOT_INITIALIZED;
  *count = visible().size())
DRIVER(cuDeviceGet, (CUdevice* device, int ordinal), *device = ordinal)
DRIVER(cuDeviceGetUuid_v2, (CUuuid* uuid, CUdevice device), *uuid = {{char(physical(device))}})
DRIVER(cuDeviceTotalMem, (size_t* bytes, CUdevice), *bytes = pages() * kPage)
DRIVER(cuDeviceGetAttribute, (int* value, CUdevice_attribute attribute, CUdevice),
  *value = attribute != CU_DEVICE_ATTRIBUTE_INTEGRATED && !setting("FAKE_CUDA_NO_VMM", 0))
DRIVER(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device),
  *context = reinterpret_cast<CUcontext>(device + 1L))
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice, unsigned*, int* active), *active = 1)
DRIVER(cuCtxPushCurrent, (CUcontext context), pushed.push_back(reinterpret_cast<long>(context) - 1))
DRIVER(cuCtxPopCurrent, (CUcontext*), pushed.pop_back())
DRIVER(cuCtxSynchronize, ())
DRIVER(cuMemGetInfo, (size_t* free, size_t* total),
  *free = free_bytes(physical(pushed.back())); *total = pages() * kPage)
DRIVER(cuEventCreate, (CUevent* event, unsigned), *event = reinterpret_cast<CUevent>(++last_id))
DRIVER(cuEventRecord, (CUevent, CUstream))
DRIVER(cuCtxRecordEvent, (CUcontext, CUevent))
DRIVER(cuCtxWaitEvent, (CUcontext, CUevent))
DRIVER(cuEventElapsedTime_v2, (float* milliseconds, CUevent, CUevent), *milliseconds = 0)
DRIVER(cuEventQuery, (CUevent))
DRIVER(cuStreamCreate, (CUstream* stream, unsigned), *stream = reinterpret_cast<CUstream>(++last_id))
DRIVER(cuStreamWaitEvent, (CUstream, CUevent, unsigned))
DRIVER(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream),
  memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes))
DRIVER(cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus* status),
  *status = CU_STREAM_CAPTURE_STATUS_NONE)
DRIVER(cuMemGetAllocationGranularity,
  (size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags), *bytes = kPage)
DRIVER(cuMemAddressReserve,
  (CUdeviceptr* base, size_t bytes, size_t, CUdeviceptr, unsigned long long),
  if (!(*base = reserve(bytes))) return CUDA_ERROR_OUT_OF_MEMORY)
DRIVER(cuMemAddressFree, (CUdeviceptr base, size_t bytes), munmap(reinterpret_cast<void*>(base), bytes))
DRIVER(cuMemCreate,
  (CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* properties,
   unsigned long long),
  if (bytes != kPage) return CUDA_ERROR_INVALID_VALUE;
  bool on_host = properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
  int descriptor = on_host ? memfd_create("page", MFD_CLOEXEC) : take_page(physical(properties->location.id));
  if (on_host && ftruncate(descriptor, kPage) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  if (descriptor < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *page = descriptor)
DRIVER(cuMemRelease, (CUmemGenericAllocationHandle page), close(page))
DRIVER(cuMemMap,
  (CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle page, unsigned long long),
  void* at = reinterpret_cast<void*>(address);
  if (mmap(at, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, page, lseek(page, 0, SEEK_CUR)) != at) abort();
  // Like the driver's, the mapping is not inherited.
  madvise(at, bytes, MADV_DONTFORK))
DRIVER(cuMemSetAccess, (CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t),
  mprotect(reinterpret_cast<void*>(address), bytes, PROT_READ | PROT_WRITE);
  if (FILE* log = getenv("FAKE_CUDA_LOG") ? fopen(getenv("FAKE_CUDA_LOG"), "a") : nullptr) {
    fprintf(log, "%llu %d\n", address, access->location.id);
    fclose(log);
  })
DRIVER(cuMemUnmap, (CUdeviceptr address, size_t bytes),
  mmap(reinterpret_cast<void*>(address), bytes, PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0))
DRIVER(cuMemExportToShareableHandle,
  (void* descriptor, CUmemGenericAllocationHandle page, CUmemAllocationHandleType, unsigned long long),
  *static_cast<int*>(descriptor) = dup(page))
DRIVER(cuMemImportFromShareableHandle,
  (CUmemGenericAllocationHandle* page, void* descriptor, CUmemAllocationHandleType),
  *page = fcntl(reinterpret_cast<long>(descriptor), F_DUPFD_CLOEXEC, 0))

RUNTIME(cudaGetDeviceCount, (int* count),
  if (!(*count = visible().size())) return cudaErrorNoDevice;
  started = true)
RUNTIME(cudaGetDevice, (int* device), *device = current_device)
RUNTIME(cudaSetDevice, (int device), current_device = device)
RUNTIME(cudaGetLastError, ())
RUNTIME(cudaDriverGetVersion, (int* version), *version = 13000)
RUNTIME(cudaDeviceGetAttribute, (int* value, cudaDeviceAttr, int), *value = 0)
RUNTIME(cudaGetDriverEntryPointByVersion,
  (const char* name, void** function, unsigned, unsigned long long,
   cudaDriverEntryPointQueryResult* found),
  // PyTorch insists on finding many calls that it will not make here.
  void* known = dlsym(RTLD_DEFAULT, name);
  *function = known ? known : reinterpret_cast<void*>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
  if (found) *found = cudaDriverEntryPointSuccess)
RUNTIME(cudaDeviceSynchronize, ())
RUNTIME(cudaGetDeviceProperties, (cudaDeviceProp* properties, int),
  *properties = {}; properties->major = 9; properties->totalGlobalMem = pages() * kPage;
  strcpy(properties->name, "Simulated GPU"))
RUNTIME(cudaMemGetInfo, (size_t* free, size_t* total),
  *free = free_bytes(physical(current_device)); *total = pages() * kPage)
RUNTIME(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0; *greatest = -1)
RUNTIME(cudaStreamCreateWithPriority, (cudaStream_t* stream, unsigned, int),
  *stream = reinterpret_cast<cudaStream_t>(++last_id))
RUNTIME(cudaStreamIsCapturing, (cudaStream_t, cudaStreamCaptureStatus* status),
  *status = cudaStreamCaptureStatusNone)
// Its later parameters differ between versions of CUDA.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*) asm("cudaStreamGetCaptureInfo");
RUNTIME(capture_info, (cudaStream_t, cudaStreamCaptureStatus* status),
  *status = cudaStreamCaptureStatusNone)
RUNTIME(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode*))
RUNTIME(cudaStreamSynchronize, (cudaStream_t))
RUNTIME(cudaStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned))
RUNTIME(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned),
  *event = reinterpret_cast<cudaEvent_t>(++last_id))
RUNTIME(cudaEventRecord, (cudaEvent_t, cudaStream_t))
RUNTIME(cudaEventRecordWithFlags, (cudaEvent_t, cudaStream_t, unsigned))
RUNTIME(cudaEventQuery, (cudaEvent_t))
RUNTIME(cudaEventDestroy, (cudaEvent_t))
RUNTIME(cudaIpcGetEventHandle, (cudaIpcEventHandle_t*, cudaEvent_t))
RUNTIME(cudaIpcOpenEventHandle, (cudaEvent_t* event, cudaIpcEventHandle_t),
  *event = reinterpret_cast<cudaEvent_t>(++last_id))
// GPUs 0 and 1 are peers, and no others.
RUNTIME(cudaDeviceCanAccessPeer, (int* can, int from, int to), *can = from + to == 1)
RUNTIME(cudaDeviceEnablePeerAccess, (int, unsigned))
RUNTIME(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t),
  if (fails("cudaMemcpyAsync")) return cudaErrorInvalidValue;
  memcpy(to, from, bytes))
RUNTIME(cudaMemcpyPeerAsync, (void* to, int, const void* from, int, size_t bytes, cudaStream_t),
  memcpy(to, from, bytes))
// clang-format on

// NVML. It lists no processes. A device's handle is its physical number plus one.
// clang-format off
#define NVML(name, parameters, ...) int name parameters { __VA_ARGS__; return 0; }
struct NvmlMemory { unsigned version; unsigned long long total, reserved, free, used; };
NVML(nvmlInit, ())
NVML(nvmlInit_v2, ())
NVML(nvmlDeviceGetCount_v2, (unsigned* count), *count = setting("FAKE_CUDA_GPUS", 1))
NVML(nvmlDeviceGetHandleByIndex_v2, (unsigned index, long* device), *device = index + 1)
NVML(nvmlDeviceGetHandleByPciBusId_v2, (const char*, long* device), *device = 1)
NVML(nvmlDeviceGetHandleByUUID, (const char* uuid, long* device),
  *device = std::stol(std::string(uuid + 4, 2), nullptr, 16) + 1;
  if (*device > setting("FAKE_CUDA_GPUS", 1)) return 6)
NVML(nvmlDeviceGetUUID, (long device, char* uuid, unsigned),
  sprintf(uuid, "GPU-%02lx000000-0000-0000-0000-000000000000", device - 1))
NVML(nvmlDeviceGetName, (long, char* name, unsigned), strcpy(name, "Simulated GPU"))
NVML(nvmlDeviceGetMemoryInfo_v2, (long device, NvmlMemory* memory),
  *memory = {0, pages() * kPage, 0, free_bytes(device - 1), 0})
NVML(nvmlDeviceGetComputeRunningProcesses, (long, unsigned* count), *count = 0)
NVML(nvmlDeviceGetNvLinkRemoteDeviceType, ())
NVML(nvmlDeviceGetNvLinkRemotePciInfo_v2, ())
NVML(nvmlSystemGetCudaDriverVersion_v2, (int* version), *version = 13000)
// clang-format on

cudaError_t cudaFree(void* address) {
  std::lock_guard lock(mutex);
  if (address) munmap(address, plain_sizes.extract(address).mapped());
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  bytes = (bytes + kPage - 1) / kPage * kPage;
  if (bytes > free_bytes(physical(current_device))) return cudaErrorMemoryAllocation;
  CUdeviceptr base = reserve(bytes);
  for (size_t offset = 0; offset < bytes; offset += kPage) {
    int page = take_page(physical(current_device));
    if (page < 0) {
      munmap(reinterpret_cast<void*>(base), bytes);
      return cudaErrorMemoryAllocation;
    }
    cuMemMap(base + offset, kPage, 0, page, 0);
    close(page);
  }
  *address = reinterpret_cast<void*>(base);
  mprotect(*address, bytes, PROT_READ | PROT_WRITE);
  std::lock_guard lock(mutex);
  plain_sizes[*address] = bytes;
  return cudaSuccess;
}
}
