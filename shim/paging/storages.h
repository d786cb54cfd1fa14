// What the pager needs from c10: watching a storage, guarding it, and pointing it at another block.
// See Note [Paging] in the pager.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

#include "../compat.h"
#include "../runtime.h"

namespace vramp {

using c10::StorageImpl;
using Strong = c10::intrusive_ptr<StorageImpl>;

// The deleter of vramp's blocks.
inline c10::DeleterFnPtr block_deleter = nullptr;

inline StorageImpl& storage_of(VrampHandle handle) {
  return *reinterpret_cast<StorageImpl*>(handle);
}

// Where a storage points, or 0 if it is on no GPU or is too small to be paged.
inline uint64_t pageable_address(StorageImpl& storage) noexcept {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  bool is_real = data.device().is_cuda() && data.get();
  bool is_large = is_real && storage.sym_nbytes().maybe_as_int() > int64_t{VRAMP_LARGEST_SMALL};
  return is_large ? reinterpret_cast<uint64_t>(data.get()) : 0;
}

// Making or dropping a reference in c10's own way may take the GIL or free a block, and neither may
// happen under the runtime's lock. So the count is changed directly, through an explicit
// instantiation, which may name a private member.
#if VRAMP_HAS_PYTHON_REFCOUNT
using Count = std::atomic<uint64_t>;
#define VRAMP_COUNT combined_refcount_
inline int64_t references_beyond_python(uint64_t count) noexcept {
  return int64_t{c10::detail::refcount(count)} - c10::detail::has_pyobject(count);
}
#else
using Count = std::atomic<uint32_t>;
#define VRAMP_COUNT refcount_
inline int64_t references_beyond_python(uint32_t count) noexcept { return count; }
#endif

Count& count_of(StorageImpl& storage);
template <Count c10::intrusive_ptr_target::*member>
struct CountAccess {
  friend Count& count_of(StorageImpl& storage) { return storage.*member; }
};
template struct CountAccess<&c10::intrusive_ptr_target::VRAMP_COUNT>;

// Returns false, and changes nothing, if the storage has fewer than `least` references.
inline bool adjust_count(StorageImpl& storage, int change, int least) noexcept {
  auto seen = count_of(storage).load();
  while (references_beyond_python(seen) >= least) {
    if (count_of(storage).compare_exchange_weak(seen, seen + change)) return true;
  }
  return false;
}

// References that turned out to be the last. Dropping one frees a block, so it waits for a moment
// when this thread holds no lock.
inline thread_local std::vector<Strong> last_references;

#if VRAMP_HAS_MATERIALIZER

// c10 removes a storage's materializer when it calls it.
inline bool is_guarded(StorageImpl& storage) noexcept {
  return storage.has_materializer() &&
         storage._mutable_data_ptr_no_checks().get_deleter() == block_deleter;
}

inline void point(StorageImpl& storage, void* address, bool guards) noexcept {
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  data.release_context();
  storage.set_data_ptr_noswap({address, address, block_deleter, data.device()});
  storage.clear_materializer();
  if (guards) storage.set_materializer([](StorageImpl*) {});
}

#else

// The guard is a copy-on-write pointer with no second reference. The first mutable access turns it
// back into a plain one, and copies nothing.
inline bool is_guarded(StorageImpl& storage) noexcept {
  return storage._mutable_data_ptr_no_checks().get_deleter() == &c10::impl::cow::cow_deleter;
}

inline void point(StorageImpl& storage, void* address, bool guards) noexcept {
  using Context = c10::impl::cow::COWDeleterContext;
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  bool was_guarded = is_guarded(storage);
  if (void* context = data.release_context(); was_guarded) {
    auto block = static_cast<Context*>(context)->decrement_refcount();
    (void)std::get<Context::LastReference>(block).release();
  }
  if (guards) {
    auto* context = new Context({address, block_deleter});
    storage.set_data_ptr_noswap({address, context, &c10::impl::cow::cow_deleter, data.device()});
  } else {
    storage.set_data_ptr_noswap({address, address, block_deleter, data.device()});
  }
}

#endif

// 0 if the storage only borrows its memory, shares it, or has sent it to another process.
inline uint64_t block_of(StorageImpl& storage) noexcept {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  bool owns = data.get_deleter() == block_deleter && data.get_context() == data.get();
  return owns && !is_guarded(storage) ? reinterpret_cast<uint64_t>(data.get()) : 0;
}

inline VrampRebound rebind(StorageImpl& storage, uint64_t from, bool was_guarded, uint64_t to,
                           bool guards) noexcept {
  // Another thread may drop the last reference at any moment, and then reads the pointer.
  if (!adjust_count(storage, 1, 1)) return VrampRebound::Busy;
  uint64_t address = reinterpret_cast<uint64_t>(storage._mutable_data_ptr_no_checks().get());
  bool is_intact = was_guarded ? is_guarded(storage) && address == from : block_of(storage) == from;
  if (is_intact) point(storage, reinterpret_cast<void*>(to), guards);
  if (!adjust_count(storage, -1, 2)) last_references.push_back(Strong::reclaim(&storage));
  return is_intact ? VrampRebound::Done : VrampRebound::Escaped;
}

constexpr VrampStorages storage_functions(const VrampReplays* replays) {
  return {
    [](VrampHandle handle, uint16_t* gpu) {
      *gpu = storage_of(handle).device().index();
      return pageable_address(storage_of(handle));
    },
    [](VrampHandle handle) { return block_of(storage_of(handle)); },
    [](VrampHandle handle) { c10::raw::weak_intrusive_ptr::incref(&storage_of(handle)); },
    [](VrampHandle handle) { c10::raw::weak_intrusive_ptr::decref(&storage_of(handle)); },
    [](VrampHandle handle, uint64_t from, bool was_guarded, uint64_t to, bool guards) {
      return rebind(storage_of(handle), from, was_guarded, to, guards);
    },
    [](uint16_t gpu) {
      auto stream = c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(gpu));
      return reinterpret_cast<uint64_t>(stream.stream());
    },
    replays,
};
}

}  // namespace vramp
