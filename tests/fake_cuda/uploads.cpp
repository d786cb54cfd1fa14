// The simulated driver, with pinned memory and asynchronous copies from it. A copy happens as late
// as it may, when something waits for it, so a buffer that is reused too soon delivers wrong bytes.

#include <cuda.h>

#include <deque>

#define cuEventRecord cuEventRecordAtOnce
#include "fake_cuda.cpp"
#undef cuEventRecord

namespace {

struct Upload {
  CUdeviceptr to;
  const void* from;
  size_t bytes;
};

std::mutex uploads_mutex;
std::deque<Upload> pending;
size_t finished = 0;
std::map<CUevent, size_t> uploads_before;
std::map<const char*, size_t> pinned;

void finish_until(size_t count) {
  for (; finished < count; ++finished, pending.pop_front()) {
    const Upload& upload = pending.front();
    memcpy(reinterpret_cast<void*>(upload.to), upload.from, upload.bytes);
  }
}

bool is_pinned(const void* start, size_t bytes) {
  auto first = static_cast<const char*>(start);
  for (auto [base, size] : pinned) {
    if (base <= first && first + bytes <= base + size) return true;
  }
  return false;
}

}  // namespace

#define IN_CONTEXT(name, parameters, ...)                                    \
  DRIVER(name, parameters, if (pushed.empty()) return CUDA_ERROR_INVALID_CONTEXT; \
         std::lock_guard lock(uploads_mutex); __VA_ARGS__)

// clang-format off
extern "C" {
IN_CONTEXT(cuStreamDestroy, (CUstream))
IN_CONTEXT(cuStreamSynchronize, (CUstream), finish_until(finished + pending.size()))
IN_CONTEXT(cuMemHostAlloc, (void** memory, size_t bytes, unsigned),
  pinned[static_cast<char*>(*memory = malloc(bytes))] = bytes)
IN_CONTEXT(cuMemFreeHost, (void* memory),
  if (!pending.empty() || !pinned.erase(static_cast<char*>(memory))) abort();
  free(memory))
IN_CONTEXT(cuMemcpyHtoDAsync, (CUdeviceptr to, const void* from, size_t bytes, CUstream),
  if (!is_pinned(from, bytes)) abort();
  pending.push_back({to, from, bytes}))
IN_CONTEXT(cuEventRecord, (CUevent event, CUstream), uploads_before[event] = finished + pending.size())
IN_CONTEXT(cuEventSynchronize, (CUevent event), finish_until(uploads_before[event]))
IN_CONTEXT(cuEventDestroy, (CUevent event), uploads_before.erase(event))

size_t uploads_finished() { return finished; }
size_t pinned_buffers() { return pinned.size(); }
}
// clang-format on
