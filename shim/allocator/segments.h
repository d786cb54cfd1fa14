// Where a graph's private pool gets its segments, in a job with a reservation or a limit.
#pragma once

#include "gpus.h"

namespace vramp {

// PyTorch's allocator calls only `raw_alloc` and `raw_delete` on a pool's source, under its own
// lock. `Base` is any complete allocator, and only fills in the rest of the interface.
template <class Base>
class SegmentSource final : public Base {
 public:
  SegmentSource(CUDAAllocator& native, const VrampGpu* pool) : Base(native), pool_(pool) {}

  // Null means that memory has run out.
  void* raw_alloc(size_t bytes) override {
    uint64_t base = 0;
    VrampStatus status = vramp_create_segment(pool_, bytes, &base);
    if (status != VrampStatus::OutOfMemory) check(status);
    return pointer(base);
  }

  void raw_delete(void* base) override { check(vramp_destroy_segment(pool_, number(base))); }

 private:
  const VrampGpu* pool_;
};

}  // namespace vramp
