// What paging needs from c10: who holds a storage, and pointing one at another block.
#pragma once

#include <c10/core/TensorImpl.h>

#include "pools.h"

namespace vramp {

template <c10::DeleterFnPtr deleter, const VrampPool* (*pool_of)(const void*)>
class Storages {
  // Null if the storage only borrows its memory, or has sent it to another process.
  static void* block_of(c10::StorageImpl& storage) noexcept {
    const DataPtr& data = storage._mutable_data_ptr_no_checks();
    return data.get_deleter() == deleter && data.get_context() == data.get() ? data.get() : nullptr;
  }

  static VrampTensor describe(uint64_t tensor) noexcept {
    const c10::Storage& storage = pointer<c10::TensorImpl*>(tensor)->unsafe_storage();
    if (!storage) return {};
    void* block = block_of(*storage.unsafeGetStorageImpl());
    return {pool_of(block), number(storage.unsafeGetStorageImpl()), number(block)};
  }

  // A storage's Python object counts as a holder for as long as Python can reach it.
  static uint64_t block_if_held_by(uint64_t storage, uint32_t holders) noexcept {
    auto* impl = pointer<c10::StorageImpl*>(storage);
    return c10::raw::intrusive_ptr::use_count(impl) == holders ? number(block_of(*impl)) : 0;
  }

  static void repoint(uint64_t storage, uint64_t address) noexcept {
    DataPtr& data = pointer<c10::StorageImpl*>(storage)->_mutable_data_ptr_no_checks();
    data.release_context();
    data = DataPtr(pointer(address), pointer(address), deleter, data.device());
  }

  static uint64_t current_stream(uint16_t gpu) noexcept {
    return number(c10::cuda::getCurrentCUDAStream(static_cast<DeviceIndex>(gpu)).stream());
  }

 public:
  static constexpr VrampStorages kFunctions{describe, block_if_held_by, repoint, current_stream};
};

}  // namespace vramp
