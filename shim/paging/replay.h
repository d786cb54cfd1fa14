// Keeping a call of an operator, and making it again. See Note [Recomputation] in the pager.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/equal.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <mutex>

#include "storages.h"

namespace vramp {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::jit::Stack;

// Whether this thread is inside one of PyTorch's own kernels, whose inner operators are not watched.
inline thread_local bool is_in_builtin = false;

// Held while an operator may draw random numbers, since a replay swaps the generator's state.
inline std::recursive_mutex generator_mutex;

// Replaces each tensor among the values. `position` counts them as the hook does.
template <class Replace>
void replace_tensors(Stack& values, uint16_t& position, const Replace& replace) {
  for (c10::IValue& value : values) {
    if (value.isTensor()) {
      uint16_t here = position++;
      if (value.toTensor().defined()) value = replace(value.toTensor(), here);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      Stack items = value.toListRef().vec();
      replace_tensors(items, position, replace);
      c10::impl::GenericList list(value.toList().elementType());
      for (c10::IValue& item : items) list.push_back(std::move(item));
      value = std::move(list);
    }
  }
}

inline at::Tensor tensor_on(c10::DataPtr data, size_t bytes, caffe2::TypeMeta type) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(data));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CUDA), type);
}

// Kernels are chosen by strides and alignment, so the whole storage is stood in for.
inline at::Tensor laid_out_like(const at::Tensor& model, c10::DataPtr data) {
  at::Tensor tensor = tensor_on(std::move(data), model.storage().nbytes(), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

// A replay must not depend on the state of the thread that happens to need it.
class PlainThread {
 public:
  explicit PlainThread(c10::Device device) : device_(device) {
    // A guard that believes that it turned TF32 off turns it back on when it ends.
    static_assert(std::is_standard_layout_v<at::NoTF32Guard> && sizeof(at::NoTF32Guard) == sizeof(bool));
    at::NoTF32Guard guard;
    had_tf32_ = std::exchange(*reinterpret_cast<bool*>(&guard), true);
  }

  ~PlainThread() {
    is_in_builtin = was_in_builtin_;
    at::NoTF32Guard guard;
    *reinterpret_cast<bool*>(&guard) = had_tf32_;
  }

 private:
  c10::cuda::CUDAGuard device_;
  c10::impl::ForceDispatchKeyGuard keys_{
      DispatchKeySet(DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  bool was_in_builtin_ = std::exchange(is_in_builtin, true), had_tf32_;
};

// A call that is kept. It has its own copies of its small tensors, and the shapes of its large ones.
class Replay {
 public:
  // Call just before the operator runs. Its `call` is null if it could not be made again.
  static VrampRecorded record(const OperatorHandle& op, DispatchKeySet keys, Stack arguments, c10::Device device) {
    const auto& schema = op.schema();
    bool is_possible = keys.highestPriorityTypeId() == DispatchKey::CUDA && !at::NoTF32Guard::should_disable_tf32();
    for (size_t index = 1; index < arguments.size(); ++index) {
      const c10::Argument& argument = schema.arguments()[index];
      // A transposed convolution may add with atomics.
      is_possible &= !argument.is_out() && !(argument.name() == "transposed" && arguments[index].toBool());
    }
    if (!is_possible) return {};
    c10::cuda::CUDAGuard current(device);
    // cuDNN has a kernel for each shape, and not all of them repeat their results.
    bool goes_by_shape = schema.name() == "aten::convolution";
    size_t signature = c10::get_hash(&schema, c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastCUDA));
    for (const c10::IValue& value : arguments) {
      if (goes_by_shape && value.isIntList()) signature = c10::get_hash(signature, value.toIntVector());
    }
    bool overwrites = writes_all(schema.name(), arguments);
    uint16_t position = 0;
    replace_tensors(arguments, position, [&](const at::Tensor& tensor, uint16_t) {
      is_possible = is_possible && is_plain(tensor, device);
      if (!is_possible) return tensor;
      signature = c10::get_hash(signature, tensor.scalar_type());
      if (goes_by_shape) signature = c10::get_hash(signature, tensor.sizes(), tensor.strides());
      return stand_in(tensor);
    });
    if (!is_possible) return {};
    std::unique_ptr<Replay> call(new Replay(op, std::move(arguments), device));
    if (op.hasTag(at::Tag::nondeterministic_seeded)) call->random_state_ = generator(device).clone();
    return {reinterpret_cast<VrampReplay*>(call.release()), signature, overwrites};
  }

  static Replay& from(const VrampReplay* call) {
    return *reinterpret_cast<Replay*>(const_cast<VrampReplay*>(call));
  }

  // Call just after the operator has run.
  void finish() {
    if (random_state_) offset_after_ = generator(device_).get_offset();
  }

  // Returns the block of the tensor at `output`, which nothing owns.
  uint64_t run(c10::ArrayRef<VrampInput> inputs, uint16_t output, uint64_t bytes) const {
    PlainThread plain(device_);
    Stack stack = arguments_;
    at::Tensor made;
    uint16_t position = 0;
    replace_tensors(stack, position, [&](const at::Tensor& kept, uint16_t here) {
      at::Tensor tensor = with_data(kept, here, inputs);
      return here == output ? made = tensor : tensor;
    });
    call(stack);
    replace_tensors(stack, position, [&](const at::Tensor& result, uint16_t here) {
      return here == output ? made = result : result;
    });
    TORCH_CHECK(made.defined() && made.storage().nbytes() == bytes, "its result has another size");
    StorageImpl& storage = *made.storage().unsafeGetStorageImpl();
    c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
    TORCH_CHECK_WITH(OutOfMemoryError, !data.get_context() || block_of(storage), "CUDA out of memory.");
    data.release_context();
    return reinterpret_cast<uint64_t>(data.get());
  }

 private:
  Replay(const OperatorHandle& op, Stack arguments, c10::Device device)
      : op_(op), arguments_(std::move(arguments)), device_(device) {}

  static at::Generator generator(c10::Device device) { return at::globalContext().defaultGenerator(device); }

  static bool is_plain(const at::Tensor& tensor, c10::Device device) {
    auto ignored = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
    DispatchKey key = (tensor.key_set() - ignored).highestPriorityTypeId();
    return key == DispatchKey::CPU ? tensor.dim() == 0 : key == DispatchKey::CUDA && tensor.device() == device;
  }

  // Whether what the first argument's storage held before makes no difference.
  static bool writes_all(const std::string& name, const Stack& arguments) {
    if (name != "aten::copy_" && name != "aten::fill_" && name != "aten::zero_") return false;
    const at::Tensor& self = arguments[0].toTensor();
    bool reads_itself = arguments.size() > 1 && arguments[1].isTensor() && arguments[1].toTensor().is_alias_of(self);
    return !reads_itself && self.is_non_overlapping_and_dense() && self.nbytes() == self.storage().nbytes();
  }

  static at::Tensor stand_in(const at::Tensor& tensor) {
    if (tensor.is_cpu()) {
      // A number from Python is promoted by rules of its own, and nothing else refers to it.
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    }
    StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    if (pageable_address(storage)) return laid_out_like(tensor, {nullptr, tensor.device()});
    c10::DataPtr copy = c10::cuda::CUDACachingAllocator::get()->allocate(storage.nbytes());
    if (copy) {
      C10_CUDA_CHECK(cudaMemcpyAsync(copy.get(), storage.data(), storage.nbytes(), cudaMemcpyDeviceToDevice,
                                     c10::cuda::getCurrentCUDAStream()));
    }
    return laid_out_like(tensor, std::move(copy));
  }

  at::Tensor with_data(const at::Tensor& kept, uint16_t position, c10::ArrayRef<VrampInput> inputs) const {
    auto* allocator = c10::cuda::CUDACachingAllocator::get();
    for (const VrampInput& input : inputs) {
      if (input.position != position) continue;
      if (!input.address) return laid_out_like(kept, allocator->allocate(kept.storage().nbytes()));
      return laid_out_like(kept, {reinterpret_cast<void*>(input.address), device_});
    }
    if (kept.is_cuda() && kept.storage().nbytes() > 0) {
      TORCH_INTERNAL_ASSERT(kept.storage().data(), "an input is missing");
      allocator->recordStream(kept.storage().data_ptr(), c10::cuda::getCurrentCUDAStream());
    }
    return kept;
  }

  void call(Stack& stack) const {
    if (!random_state_) return op_.redispatchBoxed(DispatchKeySet(DispatchKey::CUDA), &stack);
    // The program's own state is set aside untouched. Seeding it would reseed cuDNN's RNNs too.
    std::lock_guard lock(generator_mutex);
    at::Generator shared = generator(device_), own = shared.graphsafe_get_state();
    auto put_back = c10::make_scope_exit([&] { shared.graphsafe_set_state(own); });
    shared.graphsafe_set_state(random_state_->clone());
    op_.redispatchBoxed(DispatchKeySet(DispatchKey::CUDA), &stack);
    TORCH_CHECK(shared.get_offset() == offset_after_, "another thread drew random numbers meanwhile");
  }

  OperatorHandle op_;
  Stack arguments_;
  c10::Device device_;
  // Of the default generator, before the call and after it.
  std::optional<at::Generator> random_state_;
  uint64_t offset_after_ = 0;
};

// Calls that the runtime has done with. Destroying one frees blocks, so it waits for a moment when
// the thread holds no lock.
class Discarded {
 public:
  static void add(const VrampReplay* call) {
    std::lock_guard lock(mutex_);
    calls_.push_back(&Replay::from(call));
    any_ = true;
  }

  static void destroy() {
    if (C10_LIKELY(!any_.load(std::memory_order_relaxed))) return;
    std::unique_lock lock(mutex_);
    std::vector<Replay*> calls = std::exchange(calls_, {});
    any_ = false;
    lock.unlock();
    for (Replay* call : calls) delete call;
  }

 private:
  inline static std::mutex mutex_;
  inline static std::vector<Replay*> calls_;
  inline static std::atomic<bool> any_{false};
};

inline bool have_same_bytes(c10::Device device, uint64_t first, uint64_t second, uint64_t bytes) {
  PlainThread plain(device);
  auto agree = [&](uint64_t begin, uint64_t end, caffe2::TypeMeta type) {
    auto view = [&](uint64_t block) {
      at::Tensor tensor = tensor_on({reinterpret_cast<void*>(block + begin), device}, end - begin, type);
      tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>((end - begin) / type.itemsize())});
      return tensor;
    };
    return at::equal(view(first), view(second));
  };
  // The comparison allocates a byte for each element.
  uint64_t words = bytes / 8 * 8;
  return agree(0, words, caffe2::TypeMeta::Make<int64_t>()) && agree(words, bytes, caffe2::TypeMeta::Make<uint8_t>());
}

// Runs a function for the runtime, through which no exception may pass.
template <class Body>
VrampOutcome catching(const Body& body) noexcept {
  static thread_local std::string failure;
  try {
    return {body(), nullptr, false};
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
    return {0, failure.c_str(), dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr};
  } catch (const std::exception& error) {
    return {0, (failure = error.what()).c_str(), false};
  }
}

inline constexpr VrampReplays kReplays{
    [](const VrampReplay* call, const VrampInput* inputs, size_t count, uint16_t output, uint64_t bytes) {
      return catching([&] { return Replay::from(call).run({inputs, count}, output, bytes); });
    },
    [](uint16_t gpu, uint64_t first, uint64_t second, uint64_t bytes) {
      c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
      return catching([&] { return uint64_t{have_same_bytes(device, first, second, bytes)}; });
    },
    &Discarded::add,
};

}  // namespace vramp
