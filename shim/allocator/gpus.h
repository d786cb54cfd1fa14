// Finding the runtime's GPU for an index or an address, and turning its failures into exceptions.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "forwarding.h"
#include "../runtime.h"

namespace vramp {

inline uint64_t number(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

template <class Pointer = void*>
Pointer pointer(uint64_t number) {
  return reinterpret_cast<Pointer>(number);
}

// `vramp_allocate`, or `vramp_allocate_on_host`.
using Source = decltype(&vramp_allocate);

inline void check(VrampStatus status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != VrampStatus::OutOfMemory, vramp_message());
  TORCH_CHECK(status == VrampStatus::Ok, vramp_message());
}

// Calls `vramp_layout` or `vramp_take_notes` with a lambda.
template <class Walk, class Visit>
void visit(Walk walk, const VrampGpu* pool, Visit body) {
  // An exception must not unwind through the runtime, so items are gathered first.
  using Items = std::vector<std::pair<VrampItem, VrampBlock>>;
  Items items;
  auto gather = [](void* items, VrampItem item, const VrampBlock* block) noexcept {
    static_cast<Items*>(items)->emplace_back(item, *block);
  };
  check(walk(pool, gather, &items));
  for (const auto& [item, block] : items) body(item, block);
}

struct Gpu {
  DeviceIndex index = 0;
  // Written once, before `opened`. Null leaves the GPU to PyTorch's allocator.
  const VrampGpu* handle = nullptr;
  // Of its blocks on the card.
  VrampBlock addresses{};
  bool has_quota = false;
  std::atomic<bool> opened{false};
  // Guards opening, and the fields below.
  std::mutex mutex;
  double fraction = 1.0;
  std::shared_ptr<CUDAAllocator> segment_source;
  // GPUs that were given access before there was a pool.
  std::vector<DeviceIndex> peers;

  const VrampGpu* handle_if_open() const {
    return opened.load(std::memory_order_acquire) ? handle : nullptr;
  }

  VrampStats stats() const {
    VrampStats stats{};
    check(vramp_stats(handle, &stats));
    return stats;
  }
};

class Gpus {
 public:
  void init(int count) {
    for (int index = count_; index < count; ++index) gpus_.at(index).index = index;
    count_ = std::max<int>(count_, count);
  }

  Gpu& operator[](DeviceIndex index) {
    TORCH_CHECK(0 <= index && index < count_, "Invalid device argument ", static_cast<int>(index),
                ": did you call init?");
    return gpus_[index];
  }

  Gpu* begin() { return gpus_.data(); }
  Gpu* end() { return gpus_.data() + count_; }

  // The GPU whose pool has this address. PyTorch's own blocks have none.
  Gpu* owner(const void* address) {
    for (Gpu& gpu : *this) {
      if (!gpu.handle_if_open()) continue;
      if (number(address) - gpu.addresses.address < gpu.addresses.size) return &gpu;
      if (vramp_is_off_card(gpu.handle, number(address))) return &gpu;
    }
    return nullptr;
  }

 private:
  std::array<Gpu, C10_COMPILE_TIME_MAX_GPUS> gpus_;
  std::atomic<int> count_{0};
};

}  // namespace vramp
