// The operator hook, which tells the runtime of each operator's storages before it runs.
//
// It is a kernel on the `BackendSelect` key. That key is on in every thread, and lies below autograd,
// autocast and tensor subclasses, so the hook sees plain tensors just before their kernel does.
// This library is compiled only for a job that spills.

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <mutex>
#include <regex>

#include "lists.h"
#include "replay.h"

namespace vramp {
namespace {

void check(VrampStatus status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != VrampStatus::OutOfMemory, vramp_message());
  TORCH_CHECK(status == VrampStatus::Ok, vramp_message());
}

// The storages of an operator's arguments or results that can be paged.
struct Tensors {
  c10::SmallVector<VrampTensor, 8> found;
  uint16_t position = 0;

  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add(value.toTensor());
      ++position;
    } else if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) add(item);
    } else if (value.isTuple()) {
      for (const c10::IValue& item : value.toTupleRef().elements()) add(item);
    }
  }

  void add(const at::Tensor& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (StorageImpl* storage = impl->unsafe_storage().unsafeGetStorageImpl()) {
      if (!pageable_address(*storage)) return;
      auto gpu = static_cast<uint16_t>(storage->device().index());
      found.push_back({reinterpret_cast<VrampHandle>(storage), gpu, position, false});
    } else if (auto* sparse = dynamic_cast<at::SparseTensorImpl*>(impl)) {
      add(sparse->indices()), add(sparse->values());
    } else if (auto* rows = dynamic_cast<at::SparseCsrTensorImpl*>(impl)) {
      add(rows->compressed_indices()), add(rows->plain_indices()), add(rows->values());
    }
  }
};

// Some of PyTorch's kernels write to arguments that their schemas don't mark.
bool is_written(const c10::Argument& argument) {
  const std::string& name = argument.name();
  return (argument.alias_info() && argument.alias_info()->isWrite()) || name == "noise" ||
         name.rfind("running_", 0) == 0 || name.rfind("reserve", 0) == 0 || name == "workspace" ||
         name == "dropout_state";
}

void hook_new_operators();

void run(VrampKind kind, const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const auto& schema = op.schema().arguments();
  size_t base = stack->size() - schema.size();
  Tensors tensors;
  for (size_t index = 0; index < schema.size(); ++index) {
    size_t first = tensors.found.size();
    tensors.add((*stack)[base + index]);
    for (; first < tensors.found.size(); ++first) {
      tensors.found[first].writes = is_written(schema[index]);
    }
  }
  auto key = reinterpret_cast<uint64_t>(&op.operator_name());
  bool is_builtin = kind == VrampKind::Builtin || kind == VrampKind::Replayable;
  // Most operators have only small tensors, and cost no call into the runtime.
  bool has_begun = !is_builtin || !tensors.found.empty();
  int32_t keeper = -1;
  if (has_begun) check(vramp_begin_operator(key, kind, tensors.found.data(), tensors.found.size(), &keeper));
  VrampRecorded recorded{};
  is_in_builtin = is_builtin;
  try {
    std::unique_lock lock(generator_mutex, std::defer_lock);
    if (is_builtin && op.hasTag(at::Tag::nondeterministic_seeded)) lock.lock();
    if (keeper >= 0) {
      c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(keeper));
      recorded = Replay::record(op, keys, {stack->begin() + base, stack->end()}, device);
    }
    op.redispatchBoxed(keys, stack);
    if (recorded.call) Replay::from(recorded.call).finish();
  } catch (...) {
    is_in_builtin = false;
    if (recorded.call) Discarded::add(recorded.call);
    if (has_begun) vramp_end_operator(nullptr, 0, {});
    throw;
  }
  is_in_builtin = false;
  Discarded::destroy();
  tensors.found.clear();
  for (size_t index = base; index < stack->size(); ++index) tensors.add((*stack)[index]);
  if (!has_begun && tensors.found.empty()) return;
  if (!has_begun) check(vramp_begin_operator(key, kind, nullptr, 0, &keeper));
  check(vramp_end_operator(tensors.found.data(), tensors.found.size(), recorded));
  last_references.clear();
  hook_new_operators();
}

constexpr DispatchKeySet kBelow(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

template <VrampKind kind>
void hook(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  // A forked child can't use the GPU, and a lock that it inherited may be stuck.
  if (is_in_builtin || vramp_is_forked()) return op.redispatchBoxed(keys & kBelow, stack);
  run(kind, op, keys & kBelow, stack);
}

void list_hook(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  size_t count = op.schema().arguments().size();
  ListCall call(op.schema(), torch::jit::last(*stack, count));
  std::vector<size_t> ends = is_in_builtin ? std::vector<size_t>() : call.ends();
  if (ends.size() <= 1) return hook<VrampKind::Builtin>(op, keys, stack);
  Stack results;
  size_t begin = 0;
  for (size_t end : ends) {
    Stack part = call.part(std::exchange(begin, end), end);
    hook<VrampKind::Builtin>(op, keys, &part);
    for (size_t index = 0; index < results.size(); ++index) {
      results[index].toList().append(part[index].toList());
    }
    if (results.empty()) results = std::move(part);
  }
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

template <c10::KernelFunction::BoxedKernelFunction_withDispatchKeys* function>
std::optional<c10::KernelFunction> boxed() {
  return c10::KernelFunction::makeFromBoxedFunction<function>();
}

std::optional<c10::KernelFunction> kernel_for(const OperatorHandle& op) {
  bool takes_tensors = false, is_view = false;
  for (const c10::Argument& argument : op.schema().arguments()) {
    takes_tensors |= argument.type()->str().find("Tensor") != std::string::npos;
    is_view |= argument.alias_info() && !argument.alias_info()->isWrite();
  }
  const std::string& name = op.schema().name();
  bool is_builtin = name.rfind("aten::", 0) == 0;
  // Factories have a kernel on this key already. A composite operator is seen through its parts.
  if (!takes_tensors || (is_view && is_builtin) ||
      op.hasKernelForDispatchKey(DispatchKey::BackendSelect) ||
      (is_builtin && op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
       !op.hasKernelForDispatchKey(DispatchKey::CUDA))) {
    return std::nullopt;
  }
  static const std::regex in_native_code(R"(registered at (?!/dev/null|\S*\.py))");
  static const std::regex takes_lists(R"(^aten::_(foreach_|amp_foreach_|fused_(adam|sgd|adagrad)))");
  bool is_python = !is_builtin && !std::regex_search(op.dumpState(), in_native_code);
  switch (vramp_kind_of(name.c_str(), is_python)) {
    case VrampKind::Unseen:
      return std::nullopt;
    case VrampKind::Builtin:
      return std::regex_search(name, takes_lists) ? boxed<&list_hook>()
                                                  : boxed<&hook<VrampKind::Builtin>>();
    case VrampKind::Replayable:
      return boxed<&hook<VrampKind::Replayable>>();
    case VrampKind::Trusted:
      return boxed<&hook<VrampKind::Trusted>>();
    case VrampKind::Collective:
      return boxed<&hook<VrampKind::Collective>>();
    default:
      return boxed<&hook<VrampKind::Unknown>>();
  }
}

// Hears of operators as they are defined. It is called under the dispatcher's lock, before their
// kernels exist, so they are hooked a little later.
struct Listener final : c10::OpRegistrationListener {
  inline static std::mutex mutex;
  inline static std::vector<c10::OperatorName> pending;
  inline static std::atomic<bool> has_pending{false};

  void onOperatorRegistered(const OperatorHandle& op) override {
    std::lock_guard lock(mutex);
    pending.push_back(op.operator_name());
    has_pending = true;
  }

  void onOperatorDeregistered(const OperatorHandle&) override {}
};

// Registrations are never dropped, since another thread may be in the middle of a dispatch.
void keep(c10::RegistrationHandleRAII handle) { new c10::RegistrationHandleRAII(std::move(handle)); }

void hook_new_operators() {
  if (C10_LIKELY(!Listener::has_pending.load(std::memory_order_relaxed))) return;
  std::unique_lock lock(Listener::mutex);
  std::vector<c10::OperatorName> names = std::exchange(Listener::pending, {});
  Listener::has_pending = false;
  lock.unlock();
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : names) {
    auto op = dispatcher.findSchema(name);
    if (auto kernel = op ? kernel_for(*op) : std::nullopt) {
      keep(dispatcher.registerImpl(name, DispatchKey::BackendSelect, std::move(*kernel),
                                   std::nullopt, nullptr, "vramp"));
    }
  }
}

}  // namespace
}  // namespace vramp

// Hooks every operator that has been defined since the last call, and starts paging.
// Returns null, or else why it could not.
extern "C" __attribute__((visibility("default"))) const char* vramp_install() noexcept {
  using namespace vramp;
  static std::string failure;
  try {
    if (!block_deleter) {
      block_deleter = c10::cuda::CUDACachingAllocator::get()->raw_deleter();
      keep(c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
    }
    hook_new_operators();
    static constexpr VrampStorages storages = storage_functions(&kReplays);
    check(vramp_start_paging(&storages));
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}

// For a caller that has just loaded a library.
extern "C" __attribute__((visibility("default"))) void vramp_hook_new_operators() noexcept {
  vramp::hook_new_operators();
}
