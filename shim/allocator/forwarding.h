// An allocator that passes every call on to PyTorch's own.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "../compat.h"

namespace vramp {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::CachingDeviceAllocator::DeviceStats;
#if VRAMP_HAS_GENERIC_POOL_ID
using c10::MempoolId_t;
#else
using c10::cuda::MempoolId_t;
#endif
using Context = std::shared_ptr<c10::GatheredContext>;

class Forwarding : public CUDAAllocator {
 public:
  explicit Forwarding(CUDAAllocator& native) : native_(native) {}

  bool initialized() override { return native_.initialized(); }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    native_.copy_data(to, from, bytes);
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    native_.releasePool(device, pool);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return native_.getPoolUseCount(device, pool);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return native_.checkPoolLiveAllocations(device, pool, expected);
  }

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device,
                                                     MempoolId_t pool) override {
    return native_.getCheckpointState(device, pool);
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    native_.recordAnnotation(fields);
  }

#if VRAMP_HAS_SHARED_POOL_SOURCE
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    native_.createOrIncrefPool(device, pool, std::move(source));
  }
#else
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, CUDAAllocator* source) override {
    native_.createOrIncrefPool(device, pool, source);
  }
#endif

#if VRAMP_HAS_SEGMENT_SIZES
  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }

  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    native_.setNoSplit(device, pool);
  }
#endif

#if VRAMP_HAS_REJECTION_OBSERVER
  void attachOomRejectionObserver(OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }
#endif

#if VRAMP_HAS_CAPTURE_MARKS
  void markCaptureBegin(DeviceIndex device) override { native_.markCaptureBegin(device); }

  void markCaptureEnd(DeviceIndex device) override { native_.markCaptureEnd(device); }
#endif

#if VRAMP_HAS_SEGMENT_RESTORE
  bool isCaptureContext(DeviceIndex device) override { return native_.isCaptureContext(device); }

  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t pool,
                                bool is_small, size_t address, size_t reserved, size_t segment,
                                Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    native_.restoreExpandableSegment(device, stream, pool, is_small, address, reserved, segment,
                                     handle_type, mapped);
  }
#endif

 protected:
  // Serves private pools, and any GPU that vramp can't.
  CUDAAllocator& native_;
};

}  // namespace vramp
