// PyTorch's `CUDAAllocator`, translated into the runtime's C interface.
//
// Compiled on first use against the installed torch: one built for another version would load, and
// then call the wrong virtual functions.

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAAllocatorConfig.h>

#include <cstring>
#include <utility>

#include "reporting.h"
#include "segments.h"

namespace vramp {
namespace {

using Handle = uint8_t[VRAMP_HANDLE_BYTES];

// PyTorch refuses larger requests outright, with a message of its own.
constexpr size_t kAbsurdBytes = size_t{1} << 60;

thread_local bool has_context = false;

// Graph trees demand that every storage has the same deleter, so this one routes by address.
void delete_block(void* address);

// If freeing fails the GPU is beyond use, and the program will hear so from its next call.
void delete_span(void* base) {
  vramp_note_free(number(base));
  vramp_destroy_span(number(base));
}

class Allocator : public Reporting {
 public:
  explicit Allocator(CUDAAllocator& native)
      : Reporting(native), native_deleter_(native.raw_deleter()) {}

  std::string name() override { return "vramp"; }

  void init(int device_count) override {
    native_.init(device_count);
    gpus_.init(device_count);
  }

  // Allocating and freeing.

  DataPtr allocate(size_t bytes) override {
    if (C10_UNLIKELY(bytes >= kAbsurdBytes || !enabled_)) return native_.allocate(bytes);
    DeviceIndex device = current_device();
    c10::DeleterFnPtr deleter = &delete_block;
    void* address = take(device, bytes, c10::cuda::getCurrentCUDAStream(device), &deleter);
    return {address, address, deleter, c10::Device(c10::kCUDA, device)};
  }

  void* raw_alloc(size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    if (!enabled_) return native_.raw_alloc_with_stream(bytes, stream);
    return take(current_device(), bytes, stream);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return enabled_ ? &delete_block : native_.raw_deleter();
  }

  void raw_delete(void* address) override {
    if (enabled_ || gpus_.owner(address)) return give_back(address);
    native_.raw_delete(address);
  }

  void give_back(void* address) {
    if (!address) return;
    vramp_note_free(number(address));
    Gpu* gpu = gpus_.owner(address);
    if (C10_UNLIKELY(!gpu)) return give_back_to_native(address);
    // Before the free, since afterwards another thread may have been given this address.
    if (const auto* tracer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(tracer)) {
      (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, number(address));
    }
    VrampBlock block{};
    VrampStatus status = VrampStatus::Failed;
    try {
      status = C10_UNLIKELY(history_.is_listening()) && !vramp_is_forked()
                   ? history_.free(*gpu, address, block)
                   : vramp_free(gpu->handle, number(address), &block);
    } catch (const c10::Error&) {
      // The history could not read a pool that has stopped.
    }
    // This runs in destructors, where throwing ends the process. A double free deserves that, as
    // under PyTorch. A pool that has stopped does not: the error that stopped it is on its way up.
    if (C10_UNLIKELY(status == VrampStatus::UnknownAddress)) check(status);
    if (C10_UNLIKELY(c10::memoryProfilingEnabled()) && block.size > 0) {
      tell_profiler(*gpu, address, -static_cast<int64_t>(block.size));
    }
  }

  // With caching off, PyTorch's allocator makes plain `cudaMalloc` calls.
  void enable(bool enabled) override {
    native_.enable(enabled);
    enabled_ = enabled;
  }

  bool isEnabled() const override { return enabled_; }

  using CUDAAllocator::recordStream;

  void recordStream(const DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (Gpu* gpu = gpus_.owner(data.get())) {
      VrampStatus status = vramp_record_stream(gpu->handle, number(data.get()), stream.device_index(),
                                               number(stream.stream()));
      // Memory wrapped by `from_blob` or DLPack need not start a block. PyTorch ignores those.
      if (status != VrampStatus::UnknownAddress || data.get_deleter() == &delete_block)
        check(status);
    } else if (data.get_deleter() == &delete_block) {
      // PyTorch's allocator ignores a pointer whose deleter is not its own. No context, no free.
      native_.recordStream(DataPtr(data.get(), nullptr, native_deleter_, data.device()), stream);
    } else {
      native_.recordStream(data, stream);
    }
  }

  void* getBaseAllocation(void* address, size_t* size) override {
    Gpu* gpu = gpus_.owner(address);
    if (!gpu) return native_.getBaseAllocation(address, size);
    VrampBlock block{};
    check(vramp_lookup(gpu->handle, number(address), &block));
    if (size) *size = block.size;
    return address;
  }

  // The cache and its cap.

  void emptyCache(MempoolId_t pool) override {
    bool after_trial = vramp_end_trial();
    native_.emptyCache(pool);
    for (Gpu& gpu : gpus_) {
      if (!gpu.handle_if_open()) continue;
      count_native(gpu);
      if (pool == MempoolId_t{0, 0}) check(history_.empty_cache(gpu, after_trial));
    }
  }

  void cacheInfo(DeviceIndex device, size_t* largest) override {
    Gpu& gpu = open(device);
    if (!gpu.handle) return native_.cacheInfo(device, largest);
    uint64_t bytes = 0;
    check(vramp_trial_workspace(gpu.handle, &bytes));
    *largest = std::max<size_t>(*largest, bytes);
  }

  double getMemoryFraction(DeviceIndex device) override {
    Gpu& gpu = gpus_[device];
    std::lock_guard lock(gpu.mutex);
    return gpu.handle ? gpu.fraction : native_.getMemoryFraction(device);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    Gpu& gpu = gpus_[device];
    std::lock_guard lock(gpu.mutex);
    native_.setMemoryFraction(fraction, device);
    gpu.fraction = fraction;
    if (gpu.handle) check(vramp_set_fraction(gpu.handle, fraction));
  }

  // See Note [Private pools].

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Routes::Filter filter) override {
    check(vramp_stop_recomputing());
    // A pool that does not exist yet is a graph's. `MemPool`s stay with plain `cudaMalloc`.
    Gpu& gpu = open(device);
    bool is_ours = gpu.has_quota && native_caches_ && !native_has(device, pool);
    if (is_ours) {
      auto& source = segment_source(gpu);
#if VRAMP_HAS_SHARED_POOL_SOURCE
      native_.createOrIncrefPool(device, pool, source);
#else
      native_.createOrIncrefPool(device, pool, source.get());
#endif
    }
    native_.beginAllocateToPool(device, pool, filter);
    if (is_ours) native_.releasePool(device, pool);
    routes_.add(device, pool, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    routes_.remove(device, pool);
    native_.endAllocateToPool(device, pool);
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = native_.setCheckpointPoolState(device, std::move(state));
    for (void* address : delta.ptrs_freed) vramp_note_free(number(address));
    for (DataPtr& data : delta.dataptrs_allocd) adopt(data);
    count_native(gpus_[device]);
    return delta;
  }

#if VRAMP_HAS_REVOCABLE_USE_ON_OOM
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool is_fallback) override {
    native_.setUseOnOOM(device, pool, is_fallback);
    routes_.set_fallback(device, pool, is_fallback);
  }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) override {
    native_.setUseOnOOM(device, pool);
    routes_.set_fallback(device, pool, true);
  }
#endif

#if VRAMP_HAS_ALLOCATE_WITH_ADDRESS
  DataPtr allocateWithAddress(size_t bytes, void* address) override {
    DataPtr data = native_.allocateWithAddress(bytes, address);
    adopt(data);
    count_native(gpus_[data.device().index()]);
    return data;
  }
#endif

  // Other GPUs and other processes.

  void enablePeerAccess(DeviceIndex from, DeviceIndex to) override {
    native_.enablePeerAccess(from, to);
    Gpu& gpu = gpus_[to];
    std::lock_guard lock(gpu.mutex);
    gpu.peers.push_back(from);
    if (gpu.handle) check(vramp_add_peer(gpu.handle, from));
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peers) override {
    // Without peer access, only this call can copy mapped memory between GPUs.
    if (!peers && to_device != from_device) {
      return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
    }
    return native_.memcpyAsync(to, to_device, from, from_device, bytes, stream, peers);
  }

  ShareableHandle shareIpcHandle(void* address) override {
    Gpu* gpu = gpus_.owner(address);
    if (!gpu) return native_.shareIpcHandle(address);
    Handle handle{};
    uint64_t offset = 0;
    check(vramp_share(gpu->handle, number(address), &handle, &offset));
    return {static_cast<ptrdiff_t>(offset), std::string(std::begin(handle), std::end(handle))};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string bytes) override {
    Handle handle{};
    if (bytes.size() == sizeof handle) std::memcpy(handle, bytes.data(), sizeof handle);
    if (!vramp_is_handle(&handle)) return native_.getIpcDevPtr(std::move(bytes));
    Gpu& gpu = open(current_device());
    uint64_t base = 0;
    check(vramp_open_shared(gpu.index, gpu.handle, &handle, &base));
    // If closing fails the GPU is beyond use, and the program will hear so from its next call.
    return {pointer(base), [](void* base) { vramp_close_shared(number(base)); }};
  }

 private:
  static DeviceIndex current_device() {
    DeviceIndex device = 0;
    C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
    return device;
  }

  Gpu& open(DeviceIndex device) {
    Gpu& gpu = gpus_[device];
    if (C10_UNLIKELY(!gpu.opened.load(std::memory_order_acquire))) open_first(gpu);
    return gpu;
  }

  C10_NOINLINE void open_first(Gpu& gpu) {
    std::lock_guard lock(gpu.mutex);
    if (gpu.opened) return;
    if (!gpu.handle) check(vramp_open(gpu.index, &gpu.handle, &gpu.addresses));
    // Programs count on their first allocation to create the context, as `cudaMalloc` would. This
    // comes second, since opening is what makes room for it under a reservation.
    memory_info(gpu);
    if (gpu.handle) {
      gpu.has_quota = vramp_has_quota(gpu.handle);
      if (native_caches_) {
        // It may have come from `PYTORCH_ALLOC_CONF`.
        gpu.fraction = native_.getMemoryFraction(gpu.index);
      } else {
        // Makes that backend set itself up, which it could not do inside a capture.
        native_.setMemoryFraction(gpu.fraction, gpu.index);
      }
      check(vramp_set_fraction(gpu.handle, gpu.fraction));
      for (DeviceIndex peer : gpu.peers) check(vramp_add_peer(gpu.handle, peer));
    }
    gpu.opened.store(true, std::memory_order_release);
  }

  // Gives a new thread the context, as its first `cudaMalloc` would. Without one, every
  // `cudaGetDevice` takes a slow path. This call is one of the few that a capture allows.
  C10_NOINLINE static void bind_context(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  }

  bool native_has(DeviceIndex device, MempoolId_t pool) {
    try {
      native_.getPoolUseCount(device, pool);
      return true;
    } catch (const c10::Error&) {
      return false;
    }
  }

  std::shared_ptr<CUDAAllocator>& segment_source(Gpu& gpu);

  // `deleter` is given if the block may need another than the usual one.
  void* take(DeviceIndex device, size_t bytes, cudaStream_t stream,
             c10::DeleterFnPtr* deleter = nullptr) {
    void* address = nullptr;
    if (C10_LIKELY(bytes > 0)) {
      Gpu& gpu = open(device);
      if (C10_UNLIKELY(!std::exchange(has_context, true))) bind_context(stream);
      if (C10_UNLIKELY(!gpu.handle)) {
        address = take_from_native(gpu, bytes, stream);
      } else {
        bool is_private = routes_.is_private(device, stream);
        address = attempt(gpu, is_private, bytes, stream);
        if (C10_UNLIKELY(!address)) address = apply_remedies(gpu, is_private, bytes, stream, deleter);
      }
    }
    vramp_note_allocation(device, number(stream), number(address), bytes);
    return address;
  }

  void* attempt(Gpu& gpu, bool is_private, size_t bytes, cudaStream_t stream) {
    return C10_UNLIKELY(is_private) ? try_native(gpu, bytes, stream)
                                    : take_from_pool(gpu, bytes, stream);
  }

  // Returns null if memory has run out.
  template <Source source = vramp_allocate>
  void* take_from_pool(Gpu& gpu, size_t bytes, cudaStream_t stream) {
    VrampBlock block{};
    VrampStatus status = C10_UNLIKELY(history_.is_listening())
                             ? history_.allocate(source, gpu, bytes, stream, block)
                             : source(gpu.handle, bytes, number(stream), &block);
    if (C10_UNLIKELY(status != VrampStatus::Ok)) {
      if (status == VrampStatus::OutOfMemory) return nullptr;
      check(status);
    }
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) {
      tell_profiler(gpu, pointer(block.address), block.size);
    }
    if (const auto* tracer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(tracer)) {
      (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, block.address);
    }
    return pointer(block.address);
  }

  C10_NOINLINE void* apply_remedies(Gpu& gpu, bool is_private, size_t bytes, cudaStream_t stream,
                                    c10::DeleterFnPtr* deleter) {
    VrampShortage shortage{is_private, deleter != nullptr, routes_.any(),
                           routes_.has_fallback_pool(gpu.index)};
    void* address = nullptr;
    for (size_t index = 0; !address; ++index) {
      bool has_freed = false;
      switch (vramp_remedy(shortage, index)) {
        case VrampRemedy::GiveUp:
          fail(gpu, bytes, stream);
        case VrampRemedy::RunFreeCallbacks:
          for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
            has_freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
          }
          break;
        case VrampRemedy::EmptyNativeCache:
          if (int64_t held = count_native(gpu).reserved_bytes[kAll].current; held > 0) {
            native_.emptyCache({0, 0});
            has_freed = count_native(gpu).reserved_bytes[kAll].current < held;
          }
          break;
        case VrampRemedy::UseNative:
          address = try_native(gpu, bytes, stream);
          break;
        case VrampRemedy::UseHost:
          address = take_from_pool<vramp_allocate_on_host>(gpu, bytes, stream);
          break;
        case VrampRemedy::UseBoth: {
          uint64_t base = 0;
          VrampStatus status = vramp_create_span(gpu.handle, bytes, number(stream), &base);
          if (status != VrampStatus::OutOfMemory) check(status);
          if ((address = pointer(base))) *deleter = &delete_span;
          break;
        }
        case VrampRemedy::EmptyPool:
          check(history_.empty_cache(gpu, false));
          has_freed = true;
          break;
        case VrampRemedy::Vacate:
          check(vramp_vacate(gpu.handle, bytes, number(stream)));
          has_freed = true;
          break;
      }
      if (has_freed) address = attempt(gpu, is_private, bytes, stream);
    }
    return address;
  }

  // For a GPU that vramp does not serve.
  C10_NOINLINE void* take_from_native(Gpu& gpu, size_t bytes, cudaStream_t stream) {
    try {
      return native_.raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError&) {
      tell_observers(gpu, bytes);
      throw;
    }
  }

  // Returns null if memory has run out.
  void* try_native(Gpu& gpu, size_t bytes, cudaStream_t stream) {
    if (std::lock_guard lock(gpu.mutex); native_caches_ && (gpu.fraction < 1.0 || gpu.has_quota)) {
      // The cap covers both allocators, so PyTorch's gets what the pool leaves of it.
      uint64_t room = 0;
      check(vramp_room(gpu.handle, &room));
      uint64_t held = native_.getDeviceStats(gpu.index).reserved_bytes[kAll].current;
      double share = static_cast<double>(held + room) / gpu.stats().capacity;
      native_.setMemoryFraction(std::min(share, gpu.fraction), gpu.index);
    }
    void* address = nullptr;
    try {
      address = native_.raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError&) {
    }
    count_native(gpu);
    return address;
  }

  C10_NOINLINE void give_back_to_native(void* address) {
    if (vramp_is_forked()) return;
    native_deleter_(address);
    try {
      for (Gpu& gpu : gpus_) {
        if (gpu.handle_if_open()) count_native(gpu);
      }
    } catch (const c10::Error&) {
      // This runs in destructors, and only the statistics are at stake.
    }
  }

  // Gives a block of PyTorch's allocator the common deleter.
  void adopt(DataPtr& data) const {
    bool swapped = data.compare_exchange_deleter(native_deleter_, &delete_block);
    TORCH_INTERNAL_ASSERT(swapped || !enabled_);
  }

  const c10::DeleterFnPtr native_deleter_;
  std::atomic<bool> enabled_{true};
};

std::shared_ptr<CUDAAllocator>& Allocator::segment_source(Gpu& gpu) {
  std::lock_guard lock(gpu.mutex);
  if (!gpu.segment_source) {
    gpu.segment_source = std::make_shared<SegmentSource<Allocator>>(native_, gpu.handle);
  }
  return gpu.segment_source;
}

// Never destroyed: tensors are still being freed while static objects are.
Allocator* instance = nullptr;

void delete_block(void* address) { instance->give_back(address); }

}  // namespace
}  // namespace vramp

// Makes vramp PyTorch's allocator. Returns null, or else why it could not.
extern "C" __attribute__((visibility("default"))) const char* vramp_install() noexcept {
  using namespace vramp;
  static std::string failure;
  if (instance) return nullptr;
  try {
    CUDAAllocator* native = allocator.load();
    TORCH_CHECK(!native->initialized(), "CUDA has already started");
    TORCH_CHECK(native->name() != "pluggable", "the program has installed an allocator of its own");
    // PyTorch parses its settings on first use, and then checks `backend:` against the name of the
    // current allocator. So that has to happen now.
    CUDAAllocatorConfig::instance();
    instance = new Allocator(*native);
    allocator.store(instance);
    c10::SetAllocator(c10::kCUDA, instance, 2);
    return nullptr;
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.c_str();
}
