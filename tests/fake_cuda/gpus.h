// Simulated GPUs whose memory is host memory, shared by every process that names the same folder.
//
// A GPU is a sparse file, and a page is a lock on one of its bytes, held by an open file
// description. The kernel drops such a lock when the last descriptor or mapping of it has gone,
// which is just how the driver treats a page, even after `kill -9`.
//
//   FAKE_CUDA_DIR    the folder
//   FAKE_CUDA_GPUS   how many GPUs
//   FAKE_CUDA_PAGES  the pages of each
//
// With FAKE_CUDA_CONTEXT_MIB, a process that has taken a page of a GPU has a context there, which
// NVML lists at that size. FAKE_CUDA_PID_OFFSET is added to its ids, as if they were the host's.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <string>
#include <vector>

namespace fake {

constexpr size_t kPage = 2 << 20;

inline int setting(const char* name, int otherwise) {
  const char* value = getenv(name);
  return value ? atoi(value) : otherwise;
}

inline int pages() { return setting("FAKE_CUDA_PAGES", 256); }

// The physical number of each visible GPU.
inline std::vector<int> visible() {
  std::vector<int> gpus;
  int count = setting("FAKE_CUDA_GPUS", 1);
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream items(list);
    for (std::string item; getline(items, item, ',') && atoi(item.c_str()) < count;) {
      gpus.push_back(atoi(item.c_str()));
    }
  } else {
    for (int gpu = 0; gpu < count; ++gpu) gpus.push_back(gpu);
  }
  return gpus;
}

inline int open_gpu(int physical) {
  std::string path = std::string(getenv("FAKE_CUDA_DIR")) + "/gpu" + std::to_string(physical);
  int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0 || ftruncate(descriptor, pages() * kPage) != 0) abort();
  return descriptor;
}

inline struct flock lock_on(int page) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_start = page;
  lock.l_len = 1;
  return lock;
}

inline std::filesystem::path contexts_of(int physical) {
  std::filesystem::path folder = getenv("FAKE_CUDA_DIR");
  folder /= "contexts" + std::to_string(physical);
  std::filesystem::create_directory(folder);
  return folder;
}

// Leaves the traces that a real context leaves in /proc: a named thread, and a mapped device.
inline void open_context(int physical) {
  auto entry = contexts_of(physical) / std::to_string(getpid());
  int created = open(entry.c_str(), O_RDWR | O_CREAT | O_EXCL, 0666);
  if (created < 0) return;
  close(created);
  auto device = entry.parent_path().parent_path() / "nvidia-uvm";
  int descriptor = open(device.c_str(), O_RDWR | O_CREAT, 0666);
  if (mmap(nullptr, 4096, PROT_NONE, MAP_SHARED, descriptor, 0) == MAP_FAILED) abort();
  close(descriptor);
  pthread_t thread;
  auto idle = [](void*) -> void* {
    for (;;) pause();
  };
  if (pthread_create(&thread, nullptr, idle, nullptr) != 0) abort();
  pthread_setname_np(thread, "cuda-EvtHandlr");
}

// Returns a descriptor whose position is the page's offset, or -1 if the GPU is full.
inline int take_page(int physical) {
  static std::atomic<int> last{0};
  if (setting("FAKE_CUDA_CONTEXT_MIB", 0)) open_context(physical);
  struct rlimit files {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  int descriptor = open_gpu(physical);
  for (int tried = 0, count = pages(), first = last; tried < count; ++tried) {
    int page = (first + tried) % count;
    struct flock lock = lock_on(page);
    if (fcntl(descriptor, F_OFD_SETLK, &lock) == 0) {
      last = page + 1;
      lseek(descriptor, page * kPage, SEEK_SET);
      return descriptor;
    }
  }
  close(descriptor);
  return -1;
}

inline size_t free_bytes(int physical) {
  int descriptor = open_gpu(physical);
  size_t bytes = 0;
  for (int page = 0, count = pages(); page < count; ++page) {
    struct flock lock = lock_on(page);
    fcntl(descriptor, F_OFD_GETLK, &lock);
    bytes += lock.l_type == F_UNLCK ? kPage : 0;
  }
  close(descriptor);
  return bytes;
}

struct NvmlProcess {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

// A device's handle is its physical number plus one. 7 asks for a longer list.
extern "C" [[gnu::used]] inline int nvmlDeviceGetComputeRunningProcesses_v3(
    long device, unsigned* count, NvmlProcess* processes) {
  unsigned long long mebibytes = setting("FAKE_CUDA_CONTEXT_MIB", 0);
  unsigned room = *count;
  *count = 0;
  if (!mebibytes) return 0;
  for (const auto& entry : std::filesystem::directory_iterator(contexts_of(device - 1))) {
    int pid = std::stoi(entry.path().filename());
    if (kill(pid, 0) != 0) continue;
    unsigned listed = pid + setting("FAKE_CUDA_PID_OFFSET", 0);
    if (*count < room) processes[*count] = {listed, mebibytes << 20, ~0u, ~0u};
    ++*count;
  }
  return *count > room ? 7 : 0;
}

}  // namespace fake
