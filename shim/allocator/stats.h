// Translating statistics. The pool counts PyTorch's allocator in, because the peak of a sum can't
// be worked out afterwards from two peaks.
#pragma once

#include "gpus.h"

namespace vramp {

// In the order of the runtime's measures.
inline constexpr std::array<c10::CachingAllocator::StatArray DeviceStats::*, VRAMP_MEASURES>
    kMeasures = {&DeviceStats::allocation,      &DeviceStats::allocated_bytes,
                 &DeviceStats::active,          &DeviceStats::active_bytes,
                 &DeviceStats::requested_bytes, &DeviceStats::reserved_bytes,
                 &DeviceStats::segment};
inline constexpr size_t kAllocatedBytes = 1;
inline constexpr size_t kHeldBytes = 5;

// Both sides order a measure's columns as: all, small, large.
inline constexpr size_t kAll = 0;
inline constexpr size_t kSmall = 1;

inline VrampNativeStats native_stats(const DeviceStats& native) {
  VrampNativeStats ours{};
  for (size_t measure = 0; measure < VRAMP_MEASURES; ++measure) {
    const auto& columns = native.*kMeasures[measure];
    // The `cudaMallocAsync` backend fills in only the first column.
    ours.current[measure][0] = columns[kSmall].current;
    ours.current[measure][1] = columns[kAll].current - columns[kSmall].current;
  }
  return ours;
}

inline void merge(const VrampStats& ours, DeviceStats& stats) {
  for (size_t measure = 0; measure < VRAMP_MEASURES; ++measure) {
    for (size_t column = 0; column < 3; ++column) {
      const VrampGauge& gauge = ours.gauges[measure][column];
      auto& stat = (stats.*kMeasures[measure])[column];
      stat.current = gauge.current;
      stat.peak = gauge.peak;
      stat.allocated = gauge.added;
      stat.freed = gauge.removed;
    }
  }
  stats.num_ooms = ours.failures;
  stats.num_alloc_retries += ours.retries;
  stats.num_sync_all_streams += ours.synchronizations;
  stats.num_device_alloc += ours.pages_created + ours.pages_moved;
  stats.num_device_free += ours.pages_released;
}

// `size` is negative for a free.
inline void tell_profiler(const Gpu& gpu, void* address, int64_t size) {
  VrampStats stats = gpu.stats();
  c10::reportMemoryUsageToProfiler(address, size, stats.gauges[kAllocatedBytes][kAll].current,
                                   stats.gauges[kHeldBytes][kAll].current,
                                   c10::Device(c10::kCUDA, gpu.index));
}

}  // namespace vramp
