// Threads fill blocks with patterns of their own, check them just before the free, and never wait.
// Any block handed out too early is overwritten while its check is still queued.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <dlfcn.h>

#include <cmath>
#include <mutex>
#include <random>
#include <thread>

namespace {

constexpr int kThreads = 8;
constexpr size_t kBlocksPerThread = 96;

struct Kernels {
  CUfunction fill, check, delay;
  // Counts wrong words, on the GPU.
  void* errors;
};

struct Block {
  c10::DataPtr data;
  size_t bytes;
  uint64_t seed;
  int home;
};

struct Stress {
  Kernels kernels;
  std::vector<c10::cuda::CUDAStream> streams;
  std::atomic<int64_t> operations_left;
  std::atomic<int64_t> refusals{0};
  std::mutex mutex;
  // Blocks on their way to another thread.
  std::vector<Block> passed;

  void launch(CUfunction kernel, int stream, unsigned grid, std::vector<void*> arguments) {
    static auto call = reinterpret_cast<decltype(&cuLaunchKernel)>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel"));
    TORCH_CHECK(call(kernel, grid, 1, 1, 256, 1, 1, 0, streams[stream].stream(), arguments.data(),
                     nullptr) == CUDA_SUCCESS);
  }

  void visit(CUfunction kernel, Block& block, int stream, std::mt19937_64& random) {
    if (random() % 64 == 0) {
      long long cycles = random() % 1'000'000;
      launch(kernels.delay, stream, 1, {&cycles});
    }
    void* address = block.data.get();
    unsigned grid = std::min<size_t>(block.bytes / 8192 + 1, 1024);
    launch(kernel, stream, grid, {&address, &block.bytes, &block.seed, &kernels.errors});
  }

  void order(int later, int earlier) {
    cudaEvent_t event;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    C10_CUDA_CHECK(cudaEventRecord(event, streams[earlier]));
    C10_CUDA_CHECK(cudaStreamWaitEvent(streams[later], event, 0));
    C10_CUDA_CHECK(cudaEventDestroy(event));
  }

  static size_t size(std::mt19937_64& random) {
    uint64_t kind = random() % 1000;
    auto [low, high] = kind < 900   ? std::pair(0, 20)
                       : kind < 998 ? std::pair(20, 25)
                                    : std::pair(25, 31);
    return std::exp2(std::min(30.0, std::uniform_real_distribution<>(low, high)(random)));
  }

  void finish(Block block, int own, std::mt19937_64& random) {
    --operations_left;
    if (block.home != own) {
      order(own, block.home);
      visit(kernels.check, block, own, random);
      c10::cuda::CUDACachingAllocator::recordStream(block.data, streams[own]);
    } else if (random() % 100 == 0) {
      // A side stream that is ordered only after the free.
      int side = (own + 1 + random() % (kThreads - 1)) % kThreads;
      order(side, own);
      visit(kernels.check, block, side, random);
      block.data.clear();
      order(own, side);
    } else {
      visit(kernels.check, block, own, random);
    }
  }

  void work(int own) {
    c10::cuda::CUDAStreamGuard guard(streams[own]);
    C10_CUDA_CHECK(cudaFree(nullptr));
    std::mt19937_64 random(own);
    std::vector<Block> blocks;
    auto drop_one = [&] {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      if (random() % 100 == 0) {
        std::lock_guard lock(mutex);
        std::swap(blocks.back(), passed[random() % passed.size()]);
      }
      if (blocks.back().data) finish(std::move(blocks.back()), own, random);
      blocks.pop_back();
    };
    while (operations_left > 0) {
      Block block{{}, size(random), random(), own};
      try {
        block.data = c10::cuda::CUDACachingAllocator::get()->allocate(block.bytes);
        --operations_left;
        visit(kernels.fill, block, own, random);
        blocks.push_back(std::move(block));
      } catch (const c10::OutOfMemoryError&) {
        ++refusals;
        if (!blocks.empty()) drop_one();
      }
      if (blocks.size() > kBlocksPerThread) drop_one();
    }
    while (!blocks.empty()) drop_one();
  }
};

}  // namespace

// Returns how many requests were refused for lack of memory.
extern "C" __attribute__((visibility("default"))) int64_t stress(const Kernels* kernels,
                                                                 int64_t operations) {
  Stress stress{*kernels, {}, operations};
  stress.passed.resize(kThreads);
  for (int own = 0; own < kThreads; ++own) stress.streams.push_back(c10::cuda::getStreamFromPool());
  std::vector<std::thread> threads;
  for (int own = 0; own < kThreads; ++own) threads.emplace_back(&Stress::work, &stress, own);
  for (auto& thread : threads) thread.join();
  std::mt19937_64 random;
  for (Block& block : stress.passed) {
    if (block.data) stress.finish(std::move(block), 0, random);
  }
  return stress.refusals;
}
