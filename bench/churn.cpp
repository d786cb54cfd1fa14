// Random churn through `c10`: free one of the live blocks, and allocate another of a random size.

#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>
#include <chrono>
#include <random>
#include <thread>

// Returns wall-clock nanoseconds for each free and allocation, over all threads. The live blocks
// are divided among the threads. An equal number of untimed rounds comes first.
extern "C" __attribute__((visibility("default"))) double churn(size_t least, size_t most, int live,
                                                               int threads, int rounds) {
  using Clock = std::chrono::steady_clock;
  std::atomic<int> warm{0}, done{0};
  Clock::time_point began, ended;
  auto work = [&](int thread) {
    c10::Allocator& allocator = *c10::cuda::CUDACachingAllocator::get();
    std::mt19937_64 random(thread);
    std::vector<c10::DataPtr> blocks(live / threads);
    for (auto& block : blocks) block = allocator.allocate(least + random() % (most - least));
    auto pass = [&] {
      for (int round = 0; round < rounds / threads; ++round) {
        uint64_t bits = random();
        auto& block = blocks[(bits & 0xffffffff) * blocks.size() >> 32];
        block.clear();
        block = allocator.allocate(least + ((bits >> 32) * (most - least) >> 32));
      }
    };
    pass();
    if (++warm == threads) began = Clock::now();
    while (warm < threads) std::this_thread::yield();
    pass();
    if (++done == threads) ended = Clock::now();
    while (done < threads) std::this_thread::yield();
  };
  std::vector<std::thread> workers;
  for (int thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
  for (auto& worker : workers) worker.join();
  return std::chrono::duration<double, std::nano>(ended - began).count() / rounds;
}
