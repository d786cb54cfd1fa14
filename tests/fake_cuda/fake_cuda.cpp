// Enough of the CUDA driver and runtime for PyTorch to allocate and copy. Preloaded, it lets the
// real shim and runtime be tested on a machine with no GPU. It aborts, with a message, on a call
// that would corrupt memory or crash on a real driver.
//
//   FAKE_CUDA_NO_VMM       1 for GPUs without virtual memory management
//   FAKE_CUDA_INTEGRATED   1 for GPUs that say that their memory is the host's
//   FAKE_CUDA_NODE_ERROR   the code with which a page on any named NUMA node is refused
//   FAKE_CUDA_NO_ANY_NODE  1 for a driver whose host pages need a named node
//   FAKE_CUDA_SLOW_LINK    set for a link that is timed at 10 MB/s, so that recomputing always pays
//   FAKE_CUDA_FAIL         the name of a driver call that fails, read at each call
//   FAKE_CUDA_LOG          a file that gets a line for each grant of access

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "gpus.h"
#include "streams.h"

using namespace fake;

namespace {

// Headers before CUDA 13 have no name for this attribute.
constexpr int kHasPagesOnAnyNode = 145;

thread_local int current_device = 0;
thread_local std::vector<int> pushed;
std::atomic<bool> started{false};
std::atomic<bool> launches_forbidden{false};

// The sizes of regions, by their starts.
using Regions = std::map<uintptr_t, size_t>;

// Never destroyed, since other libraries make calls while the process exits.
struct State {
  std::recursive_mutex mutex;
  Queues queues;
  Regions reserved, pinned;
  size_t uploads_finished = 0;
};
State& state = *new State;
Queues& queues = state.queues;

// A child must not inherit the lock while another thread holds it.
const int fork_handlers = pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); },
                                         [] { new (&state.mutex) std::recursive_mutex; });

template <class Pointer>
uintptr_t number(Pointer pointer) {
  return (uintptr_t)pointer;
}

bool contains(const Regions& regions, Range range) {
  auto next = regions.upper_bound(range.start);
  if (next == regions.begin()) return false;
  auto [start, bytes] = *--next;
  return range.start + range.bytes <= start + bytes;
}

bool is_pageable(Range range) {
  return !contains(state.reserved, range) && !contains(state.pinned, range);
}

int device_now() { return pushed.empty() ? current_device : pushed.back(); }
int device_of(CUcontext context) { return number(context) - 1; }
Stream& stream_of(const void* handle) { return queues.stream(handle, device_now()); }
void synchronize(const void* stream) { queues.reach(queues.end_of(stream_of(stream))); }
void synchronize_device() { queues.reach(queues.end_of_device(device_now())); }

bool poll(Event& event) { return queues.poll(event.point, event.polls); }
bool poll(Stream& stream) { return queues.poll(queues.end_of(stream), stream.polls); }

void copy(uintptr_t to, uintptr_t from, size_t bytes, const void* stream,
          bool is_expendable = false) {
  auto source = reinterpret_cast<const char*>(from);
  auto target = reinterpret_cast<char*>(to);
  Work work{[=] { memmove(target, source, bytes); }, {to, bytes}, {from, bytes}, {}, is_expendable};
  // The caller may reuse pageable memory as soon as the call returns.
  if (is_pageable(work.from)) {
    work.run = [=, staged = std::string(source, bytes)] { staged.copy(target, bytes); };
    work.from = {};
  }
  queues.submit(stream_of(stream), std::move(work));
  if (is_pageable({to, bytes})) synchronize(stream);
}

void fill(uintptr_t to, int value, size_t bytes, const void* stream,
          bool is_expendable = false) {
  auto run = [=] { memset(reinterpret_cast<void*>(to), value, bytes); };
  queues.submit(stream_of(stream), {run, {to, bytes}});
}

// The runtime's codes are the driver's.
CUresult elapsed(float* milliseconds, Event& start, Event& end) {
  if (!start.timed || !end.timed || !start.time || !end.time) return CUDA_ERROR_INVALID_HANDLE;
  if (!poll(end) || !poll(start)) return CUDA_ERROR_NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  return CUDA_SUCCESS;
}

void* pin(size_t bytes) {
  void* memory = aligned_alloc(4096, (bytes / 4096 + 1) * 4096);
  state.pinned[number(memory)] = bytes;
  return memory;
}

void unpin(void* memory) {
  auto region = state.pinned.extract(number(memory));
  if (!region) die("memory that is not pinned was freed as if it were");
  if (queues.is_in_use({region.key(), region.mapped()})) die("pinned memory was freed under queued work");
}

int physical(int device) { return visible().at(device); }

bool fails(const char* call) {
  const char* failing = getenv("FAKE_CUDA_FAIL");
  return failing && strcmp(failing, call) == 0;
}

CUdeviceptr reserve(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes + kPage, PROT_NONE, flags, -1, 0);
  if (start == MAP_FAILED) return 0;
  CUdeviceptr base = (number(start) + kPage - 1) / kPage * kPage;
  state.reserved[base] = bytes;
  return base;
}

void unreserve(uintptr_t base) {
  auto region = state.reserved.extract(base);
  if (!region) die("addresses were freed that were not reserved");
  munmap(reinterpret_cast<void*>(base), region.mapped());
}

}  // namespace

#define DRIVER(name, parameters, ...)            \
  CUresult name parameters {                     \
    if (fails(#name)) return CUDA_ERROR_UNKNOWN; \
    std::lock_guard lock(state.mutex);           \
    __VA_ARGS__;                                 \
    return CUDA_SUCCESS;                         \
  }
#define IN_CONTEXT(name, parameters, ...) \
  DRIVER(name, parameters, if (pushed.empty()) return CUDA_ERROR_INVALID_CONTEXT; __VA_ARGS__)
#define RUNTIME(name, parameters, ...) \
  cudaError_t name parameters {        \
    std::lock_guard lock(state.mutex); \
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
  *value = attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED ? setting("FAKE_CUDA_INTEGRATED", 0)
         : attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID ? 0
         : attribute == kHasPagesOnAnyNode ? !setting("FAKE_CUDA_NO_ANY_NODE", 0)
         : !setting("FAKE_CUDA_NO_VMM", 0))
DRIVER(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device),
  *context = reinterpret_cast<CUcontext>(device + 1L))
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice, unsigned*, int* active), *active = 1)
DRIVER(cuCtxPushCurrent, (CUcontext context), pushed.push_back(device_of(context)))
DRIVER(cuCtxPopCurrent, (CUcontext*), pushed.pop_back())
IN_CONTEXT(cuCtxSynchronize, (), synchronize_device())
DRIVER(cuMemGetInfo, (size_t* free, size_t* total),
  *free = free_bytes(physical(pushed.back())); *total = pages() * kPage)
IN_CONTEXT(cuEventCreate, (CUevent* event, unsigned flags),
  *event = CUevent(queues.create_event(!(flags & CU_EVENT_DISABLE_TIMING))))
IN_CONTEXT(cuEventDestroy, (CUevent event), queues.destroy_event(event))
IN_CONTEXT(cuEventRecord, (CUevent event, CUstream stream),
  queues.record(queues.event(event), stream_of(stream)))
DRIVER(cuCtxRecordEvent, (CUcontext context, CUevent event),
  queues.record(queues.event(event), queues.end_of_device(device_of(context))))
DRIVER(cuCtxWaitEvent, (CUcontext context, CUevent event),
  queues.wait_everywhere(device_of(context), queues.event(event).point))
#undef cuEventElapsedTime
DRIVER(cuEventElapsedTime, (float* milliseconds, CUevent start, CUevent end),
  return elapsed(milliseconds, queues.event(start), queues.event(end)))
DRIVER(cuEventQuery, (CUevent event), if (!poll(queues.event(event))) return CUDA_ERROR_NOT_READY)
DRIVER(cuEventSynchronize, (CUevent event), queues.reach(queues.event(event).point))
IN_CONTEXT(cuStreamCreate, (CUstream* stream, unsigned flags),
  *stream = CUstream(queues.create_stream(device_now(), !(flags & CU_STREAM_NON_BLOCKING))))
DRIVER(cuStreamCreateWithPriority, (CUstream* stream, unsigned flags, int),
  return cuStreamCreate(stream, flags))
DRIVER(cuStreamDestroy, (CUstream stream), stream_of(stream).destroyed = true)
DRIVER(cuStreamQuery, (CUstream stream), if (!poll(stream_of(stream))) return CUDA_ERROR_NOT_READY)
IN_CONTEXT(cuStreamSynchronize, (CUstream stream), synchronize(stream))
DRIVER(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
  queues.wait(stream_of(stream), queues.event(event).point))
DRIVER(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* status),
  *status = CUstreamCaptureStatus(stream_of(stream).is_captured))
// Only the pager makes this call, and it gives a copy up if the program writes to the source.
IN_CONTEXT(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream),
  if (getenv("FAKE_CUDA_SLOW_LINK")) stream_of(stream).lag += std::chrono::nanoseconds(100 * bytes);
  copy(to, from, bytes, stream, true))
IN_CONTEXT(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream),
  copy(to, from, bytes, stream))
IN_CONTEXT(cuMemcpyDtoHAsync, (void* to, CUdeviceptr from, size_t bytes, CUstream stream),
  copy(number(to), from, bytes, stream))
IN_CONTEXT(cuMemcpyHtoDAsync, (CUdeviceptr to, const void* from, size_t bytes, CUstream stream),
  if (is_pageable({number(from), bytes})) die("an upload would block, since its source is not pinned");
  copy(to, number(from), bytes, stream);
  queues.submit(stream_of(stream), {[] { ++state.uploads_finished; }}))
IN_CONTEXT(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream),
  fill(to, value, bytes, stream))
IN_CONTEXT(cuMemHostAlloc, (void** memory, size_t bytes, unsigned), *memory = pin(bytes))
IN_CONTEXT(cuMemFreeHost, (void* memory), unpin(memory); free(memory))
DRIVER(cuMemGetAllocationGranularity,
  (size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags), *bytes = kPage)
DRIVER(cuMemAddressReserve,
  (CUdeviceptr* base, size_t bytes, size_t, CUdeviceptr, unsigned long long),
  if (!(*base = reserve(bytes))) return CUDA_ERROR_OUT_OF_MEMORY)
DRIVER(cuMemAddressFree, (CUdeviceptr base, size_t), unreserve(base))
DRIVER(cuMemCreate,
  (CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* properties,
   unsigned long long),
  if (bytes != kPage) return CUDA_ERROR_INVALID_VALUE;
  if (properties->location.type == CU_MEM_LOCATION_TYPE_HOST && properties->requestedHandleTypes)
    return CUDA_ERROR_INVALID_VALUE;
  if (properties->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && setting("FAKE_CUDA_NODE_ERROR", 0))
    return CUresult(setting("FAKE_CUDA_NODE_ERROR", 0));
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
  if (queues.is_in_use({address, bytes})) die("memory was unmapped under queued work");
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
RUNTIME(cudaDeviceSynchronize, (), synchronize_device())
RUNTIME(cudaGetDeviceProperties, (cudaDeviceProp* properties, int),
  *properties = {}; properties->major = 9; properties->totalGlobalMem = pages() * kPage;
  strcpy(properties->name, "Simulated GPU"))
RUNTIME(cudaMemGetInfo, (size_t* free, size_t* total),
  *free = free_bytes(physical(current_device)); *total = pages() * kPage)
RUNTIME(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0; *greatest = -1)
RUNTIME(cudaStreamCreateWithFlags, (cudaStream_t* stream, unsigned flags),
  *stream = cudaStream_t(queues.create_stream(current_device, !(flags & cudaStreamNonBlocking))))
RUNTIME(cudaStreamCreateWithPriority, (cudaStream_t* stream, unsigned flags, int),
  cudaStreamCreateWithFlags(stream, flags))
RUNTIME(cudaStreamCreate, (cudaStream_t* stream), cudaStreamCreateWithFlags(stream, 0))
RUNTIME(cudaStreamDestroy, (cudaStream_t stream), stream_of(stream).destroyed = true)
RUNTIME(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus* status),
  *status = cudaStreamCaptureStatus(stream_of(stream).is_captured))
// Its later parameters differ between versions of CUDA.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*) asm("cudaStreamGetCaptureInfo");
RUNTIME(capture_info, (cudaStream_t stream, cudaStreamCaptureStatus* status),
  cudaStreamIsCapturing(stream, status))
RUNTIME(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode*))
RUNTIME(cudaStreamQuery, (cudaStream_t stream), if (!poll(stream_of(stream))) return cudaErrorNotReady)
RUNTIME(cudaStreamSynchronize, (cudaStream_t stream), synchronize(stream))
RUNTIME(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned),
  queues.wait(stream_of(stream), queues.event(event).point))
RUNTIME(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned flags),
  *event = cudaEvent_t(queues.create_event(!(flags & cudaEventDisableTiming))))
RUNTIME(cudaEventCreate, (cudaEvent_t* event), cudaEventCreateWithFlags(event, 0))
RUNTIME(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream),
  queues.record(queues.event(event), stream_of(stream)))
RUNTIME(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned),
  cudaEventRecord(event, stream))
RUNTIME(cudaEventQuery, (cudaEvent_t event), if (!poll(queues.event(event))) return cudaErrorNotReady)
RUNTIME(cudaEventSynchronize, (cudaEvent_t event), queues.reach(queues.event(event).point))
RUNTIME(cudaEventElapsedTime, (float* milliseconds, cudaEvent_t start, cudaEvent_t end),
  return cudaError_t(elapsed(milliseconds, queues.event(start), queues.event(end))))
RUNTIME(cudaEventDestroy, (cudaEvent_t event), queues.destroy_event(event))
// Another process can't make this one's work happen, so a shared event is reached at once.
RUNTIME(cudaIpcGetEventHandle, (cudaIpcEventHandle_t*, cudaEvent_t event), cudaEventSynchronize(event))
RUNTIME(cudaIpcOpenEventHandle, (cudaEvent_t* event, cudaIpcEventHandle_t), cudaEventCreate(event))
// GPUs 0 and 1 are peers, and no others.
RUNTIME(cudaDeviceCanAccessPeer, (int* can, int from, int to), *can = from + to == 1)
RUNTIME(cudaDeviceEnablePeerAccess, (int, unsigned))
RUNTIME(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream),
  if (fails("cudaMemcpyAsync")) return cudaErrorInvalidValue;
  copy(number(to), number(from), bytes, stream))
RUNTIME(cudaMemcpyPeerAsync, (void* to, int, const void* from, int, size_t bytes, cudaStream_t stream),
  copy(number(to), number(from), bytes, stream))
RUNTIME(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind),
  copy(number(to), number(from), bytes, nullptr); synchronize(nullptr))
RUNTIME(cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t stream),
  fill(number(to), value, bytes, stream))
RUNTIME(cudaHostAlloc, (void** memory, size_t bytes, unsigned), *memory = pin(bytes))
RUNTIME(cudaFreeHost, (void* memory), synchronize_device(); unpin(memory); free(memory))
RUNTIME(cudaHostRegister, (void* memory, size_t bytes, unsigned), state.pinned[number(memory)] = bytes)
RUNTIME(cudaHostUnregister, (void* memory), synchronize_device(); unpin(memory))
RUNTIME(cudaPointerGetAttributes, (cudaPointerAttributes* attributes, const void* pointer),
  *attributes = {};
  if (contains(state.pinned, {number(pointer), 1})) attributes->type = cudaMemoryTypeHost;
  if (contains(state.reserved, {number(pointer), 1})) attributes->type = cudaMemoryTypeDevice)

// Every launch of a real kernel begins with this call, and is skipped unless it returns 0.
unsigned __cudaPushCallConfiguration() {
  if (launches_forbidden) die("an operator launched a kernel that kernels.cpp does not replace");
  return 1;
}

// For kernels.cpp.
void fake_cuda_forbid_launches() { launches_forbidden = true; }
RUNTIME(fake_cuda_run_queued, (cudaStream_t stream), queues.run(queues.end_of(stream_of(stream))))
RUNTIME(fake_cuda_note_kernel, (cudaStream_t stream, const void* memory, size_t bytes, bool writes),
  Work work;
  (writes ? work.to : work.from) = {number(memory), bytes};
  queues.submit(stream_of(stream), work))

// For tests.
RUNTIME(fake_cuda_set_captured, (cudaStream_t stream, bool is_captured),
  stream_of(stream).is_captured = is_captured)
RUNTIME(fake_cuda_set_stuck, (cudaStream_t stream, bool is_stuck),
  stream_of(stream).stuck_at = is_stuck ? stream_of(stream).submitted() : UINT64_MAX;
  queues.submit(stream_of(stream), {}))
size_t uploads_finished() { return state.uploads_finished; }
size_t pinned_buffers() { return state.pinned.size(); }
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
  if (setting("FAKE_CUDA_INTEGRATED", 0)) return 3;
  *memory = {0, pages() * kPage, 0, free_bytes(device - 1), 0})
NVML(nvmlDeviceGetComputeRunningProcesses, (long, unsigned* count), *count = 0)
NVML(nvmlDeviceGetNvLinkRemoteDeviceType, ())
NVML(nvmlDeviceGetNvLinkRemotePciInfo_v2, ())
NVML(nvmlSystemGetCudaDriverVersion_v2, (int* version), *version = 13000)
// clang-format on

cudaError_t cudaFree(void* address) {
  std::lock_guard lock(state.mutex);
  synchronize_device();
  if (address) unreserve(number(address));
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  std::lock_guard lock(state.mutex);
  bytes = (bytes + kPage - 1) / kPage * kPage;
  if (bytes > free_bytes(physical(current_device))) return cudaErrorMemoryAllocation;
  CUdeviceptr base = reserve(bytes);
  for (size_t offset = 0; offset < bytes; offset += kPage) {
    int page = take_page(physical(current_device));
    if (page < 0) {
      unreserve(base);
      return cudaErrorMemoryAllocation;
    }
    cuMemMap(base + offset, kPage, 0, page, 0);
    close(page);
  }
  *address = reinterpret_cast<void*>(base);
  mprotect(*address, bytes, PROT_READ | PROT_WRITE);
  return cudaSuccess;
}
}
