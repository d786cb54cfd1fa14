// The half of the allocator that answers questions: statistics, history, and word of a failure.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <utility>

#include "history.h"
#include "routes.h"
#include "stats.h"

namespace vramp {

class Reporting : public Forwarding {
 public:
  explicit Reporting(CUDAAllocator& native)
      : Forwarding(native), native_caches_(native.name() == "native") {}

  // Statistics.

  DeviceStats getDeviceStats(DeviceIndex device) override {
    Gpu& gpu = gpus_[device];
    DeviceStats stats = count_native(gpu);
    if (gpu.handle_if_open()) merge(gpu.stats(), stats);
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    native_.resetAccumulatedStats(device);
    if (auto* pool = gpus_[device].handle_if_open()) check(vramp_reset_totals(pool));
  }

  void resetPeakStats(DeviceIndex device) override {
    native_.resetPeakStats(device);
    if (auto* pool = gpus_[device].handle_if_open()) check(vramp_reset_peaks(pool));
  }

  // Not passed on: PyTorch's allocator would also report failures that a retry then cures.
  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  // History.

  bool isHistoryEnabled() override { return history_.is_recording(); }

  void recordHistory(bool enabled, CreateContextFn gather, size_t most_entries, RecordContext when,
                     bool clear VRAMP_WITH_HISTORY_FILTERS(const std::vector<std::string>& skip)) override {
    TORCH_CHECK(when == RecordContext::NEVER || gather);
    if (native_caches_) {
      native_.recordHistory(enabled, gather, most_entries, when, clear VRAMP_WITH_HISTORY_FILTERS(skip));
    }
    std::vector<TraceEntry::Action> skipped;
#if VRAMP_HAS_HISTORY_FILTERS
    for (const auto& action : skip) {
      skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
#endif
    history_.configure(enabled, gather, most_entries, when, clear, std::move(skipped));
  }

  SnapshotInfo snapshot(MempoolId_t pool VRAMP_WITH_HISTORY_FILTERS(bool with_entries)) override {
#if !VRAMP_HAS_HISTORY_FILTERS
    bool with_entries = true;
#endif
    SnapshotInfo snapshot{};
    if (native_caches_) snapshot = native_.snapshot(pool VRAMP_WITH_HISTORY_FILTERS(with_entries));
    for (Gpu& gpu : gpus_) {
      if (gpu.handle_if_open())
        history_.add_to(snapshot, gpu, pool == MempoolId_t{0, 0}, with_entries);
    }
    return snapshot;
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    if (native_caches_) native_.attachAllocatorTraceTracker(tracker);
    history_.add_tracker(std::move(tracker));
  }

  void pushCompileContext(std::string& context) override {
    native_.pushCompileContext(context);
    History::compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    native_.popCompileContext();
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

#if VRAMP_HAS_USER_METADATA
  void setUserMetadata(const std::string& metadata) override {
    if (native_caches_) native_.setUserMetadata(metadata);
    History::user_metadata = metadata;
  }

  std::string getUserMetadata() override { return History::user_metadata; }
#endif

#if VRAMP_HAS_POINTER_CONTEXT
  Context getContextForPointer(const void* address) override {
    return gpus_.owner(address) ? history_.find_stack(address)
                                : native_.getContextForPointer(address);
  }
#endif

#if VRAMP_HAS_ANNOTATIONS
  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void* address, const std::string& note) override {
    Gpu* gpu = gpus_.owner(address);
    if (!gpu) return native_.annotateMemory(address, note);
    VrampBlock block{};
    check(vramp_lookup(gpu->handle, number(address), &block));
    std::string metadata = std::exchange(History::user_metadata, note);
    history_.add_event(TraceEntry::ANNOTATE, *gpu, block);
    History::user_metadata = std::move(metadata);
  }
#endif

 protected:
  // Free and total bytes.
  static std::pair<size_t, size_t> memory_info(const Gpu& gpu) {
    c10::cuda::CUDAGuard guard(gpu.index);
    std::pair<size_t, size_t> info;
    C10_CUDA_CHECK(cudaMemGetInfo(&info.first, &info.second));
    return info;
  }

  // Tells the pool what PyTorch's allocator has now, and returns that allocator's figures.
  // It takes no lock of ours, since that allocator frees sent tensors while holding its own.
  DeviceStats count_native(Gpu& gpu) {
    if (!native_caches_ && routes_.any()) return {};
    DeviceStats stats = native_.getDeviceStats(gpu.index);
    if (gpu.handle_if_open()) {
      VrampNativeStats ours = native_stats(stats);
      check(vramp_set_native_stats(gpu.handle, &ours));
    }
    return stats;
  }

  [[noreturn]] void fail(Gpu& gpu, size_t bytes, cudaStream_t stream) {
    check(vramp_out_of_memory(gpu.handle, bytes));
    std::string message = vramp_message();
    if (history_.is_listening()) {
      history_.add_event(TraceEntry::OOM, gpu, {memory_info(gpu).first, 0, bytes, number(stream)});
    }
    VrampStats stats = gpu.stats();
    c10::reportOutOfMemoryToProfiler(bytes, stats.gauges[kAllocatedBytes][kAll].current,
                                     stats.gauges[kHeldBytes][kAll].current,
                                     c10::Device(c10::kCUDA, gpu.index));
    tell_observers(gpu, bytes);
    C10_THROW_ERROR(OutOfMemoryError, message);
  }

  // Observers take the GIL, so no lock may be held.
  void tell_observers(Gpu& gpu, size_t bytes) {
    std::unique_lock lock(observers_mutex_);
    std::vector<OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) {
      auto [free, total] = memory_info(gpu);
      observer(gpu.index, bytes, total * getMemoryFraction(gpu.index), free);
    }
  }

  // False for the `cudaMallocAsync` backend, which keeps no history, and whose figures can't be
  // read during a capture.
  const bool native_caches_;
  Gpus gpus_;
  Routes routes_;
  History history_{gpus_};

 private:
  std::mutex observers_mutex_;
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace vramp
