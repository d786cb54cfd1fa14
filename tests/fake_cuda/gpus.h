// Simulated GPUs whose memory is host memory, shared by every process that names the same folder.
//
// A GPU is a sparse file, and a page is a lock on one of its bytes, held by an open file
// description. The kernel drops such a lock when the last descriptor or mapping of it has gone,
// which is just how the driver treats a page, even after `kill -9`.
//
//   FAKE_CUDA_DIR    the folder
//   FAKE_CUDA_GPUS   how many GPUs
//   FAKE_CUDA_PAGES  the pages of each
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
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

// Returns a descriptor whose position is the page's offset, or -1 if the GPU is full.
inline int take_page(int physical) {
  static std::atomic<int> last{0};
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

}  // namespace fake
