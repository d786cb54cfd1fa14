// Note [Private pools]
//
// CUDA graphs and `torch.cuda.MemPool` send allocations to private pools, whose layout PyTorch
// checkpoints and restores. Those stay with PyTorch's allocator. This mirrors the filters by which
// it chooses a private pool, so that the same requests go there.
#pragma once

#include <algorithm>
#include <set>

#include "gpus.h"

namespace vramp {

class Routes {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  void add(DeviceIndex device, MempoolId_t pool, Filter filter) {
    // PyTorch adds a graph's route just before the capture begins, and its filter matches only
    // streams that are being captured. Any other route matches the caller's stream at once.
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
    bool captures = status != cudaStreamCaptureStatusNone || !filter(stream);
    if (captures) check(vramp_count_capture(true));
    std::lock_guard lock(mutex_);
    routes_.push_back({device, pool, std::move(filter), captures});
    any_ = true;
  }

  void remove(DeviceIndex device, MempoolId_t pool) {
    std::unique_lock lock(mutex_);
    auto route = std::find_if(routes_.rbegin(), routes_.rend(), [&](const Route& route) {
      return route.device == device && route.pool == pool;
    });
    if (route == routes_.rend()) return;
    bool captured = route->captures;
    routes_.erase(std::next(route).base());
    any_ = !routes_.empty();
    lock.unlock();
    if (captured) check(vramp_count_capture(false));
  }

  bool any() const { return any_; }

  bool is_private(DeviceIndex device, cudaStream_t stream) {
    if (C10_LIKELY(!any_)) return false;
    std::lock_guard lock(mutex_);
    return std::any_of(routes_.begin(), routes_.end(), [&](const Route& route) {
      return route.device == device && route.filter(stream);
    });
  }

  // A pool made with `use_on_oom` gives its free blocks to requests that would otherwise fail.
  void set_fallback(DeviceIndex device, MempoolId_t pool, bool is_fallback) {
    std::lock_guard lock(mutex_);
    if (is_fallback) {
      fallbacks_.emplace(device, pool);
    } else {
      fallbacks_.erase({device, pool});
    }
  }

  bool has_fallback_pool(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    return std::any_of(fallbacks_.begin(), fallbacks_.end(),
                       [&](const auto& pool) { return pool.first == device; });
  }

 private:
  struct Route {
    DeviceIndex device;
    MempoolId_t pool;
    Filter filter;
    bool captures;
  };

  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::vector<Route> routes_;
  std::set<std::pair<DeviceIndex, MempoolId_t>> fallbacks_;
};

}  // namespace vramp
