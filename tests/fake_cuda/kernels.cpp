// Lets the simulated GPU compute. Its memory is host memory, so each of aten's CUDA kernels is
// replaced by the CPU kernel, run on CPU tensors that view the same bytes.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided_ops.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>
#include <vector>

// From the simulated driver.
extern "C" void fake_cuda_forbid_launches();
extern "C" cudaError_t fake_cuda_run_queued(cudaStream_t);
extern "C" cudaError_t fake_cuda_note_kernel(cudaStream_t, const void*, size_t, bool writes);

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

// Calls on CUDA tensors go straight to torch's own kernels, so that no hook sees them.
const c10::DispatchKeySet kOnGpu(DispatchKey::CUDA);

size_t extent(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// Replaces each defined tensor in an argument or a result.
template <class Replace>
IValue map_tensors(const IValue& value, const Replace& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    list.set(index, map_tensors(list.get(index), replace));
  }
  return list;
}

// The CPU tensors that stand for CUDA tensors during one call.
class Views {
 public:
  c10::Device device{c10::kCUDA, c10::cuda::current_device()};

  Tensor to_cpu(const Tensor& gpu, bool written) {
    if (!gpu.is_cuda()) return gpu;
    if (views_.empty()) device = gpu.device();
    // Kernels ask whether two arguments are the same tensor.
    for (const View& view : views_) {
      if (view.gpu.is_same(gpu)) return view.cpu;
    }
    void* memory = written ? gpu.mutable_data_ptr() : const_cast<void*>(gpu.const_data_ptr());
    c10::Storage storage(c10::Storage::use_byte_size_t(), extent(gpu), {memory, c10::kCPU},
                         c10::GetCPUAllocator(), /*resizable=*/true);
    Tensor cpu = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), gpu.dtype());
    cpu.unsafeGetTensorImpl()->set_sizes_and_strides(gpu.sizes(), gpu.strides());
    cpu._set_conj(gpu.is_conj());
    cpu._set_neg(gpu.is_neg());
    views_.push_back({gpu, cpu, memory, written});
    return cpu;
  }

  // A kernel may have resized an `out` argument.
  void write_back() {
    for (View& view : views_) {
      const Tensor &gpu = view.gpu, &cpu = view.cpu;
      bool moved = cpu.storage().data() != view.memory;
      if (!moved && cpu.sizes() == gpu.sizes() && cpu.strides() == gpu.strides()) continue;
      at::_ops::resize_::redispatch(kOnGpu, gpu, cpu.sym_sizes(), std::nullopt);
      gpu.unsafeGetTensorImpl()->set_sizes_and_strides(cpu.sizes(), cpu.strides());
      view.memory = fill(gpu, cpu);
    }
  }

  Tensor to_gpu(const Tensor& cpu) {
    for (const View& view : views_) {
      if (view.cpu.is_same(cpu)) return view.gpu;
    }
    Tensor gpu = at::_ops::empty_strided::redispatch(
        kOnGpu, cpu.sym_sizes(), cpu.sym_strides(), cpu.scalar_type(), c10::kStrided, device, false);
    views_.push_back({gpu, cpu, fill(gpu, cpu), true});
    return gpu;
  }

  void run_queued_work() const { fake_cuda_run_queued(stream()); }

  // The results are there already, but to the driver the kernel is running until it is waited for.
  void leave_queued() const {
    for (const View& view : views_) {
      fake_cuda_note_kernel(stream(), view.memory, extent(view.cpu), view.written);
    }
  }

  cudaStream_t stream() const { return c10::cuda::getCurrentCUDAStream(device.index()); }

 private:
  struct View {
    Tensor gpu, cpu;
    void* memory;
    bool written;
  };
  std::vector<View> views_;

  void* fill(const Tensor& gpu, const Tensor& cpu) const {
    void* memory = gpu.mutable_data_ptr();
    // Allocating may have queued a wait for the memory's last user.
    run_queued_work();
    if (cpu.numel()) memmove(memory, cpu.const_data_ptr(), extent(cpu));
    return memory;
  }
};

// While it lives, the CPU's generator is seeded from a CUDA generator, which it moves on.
class BorrowedRandomness {
 public:
  explicit BorrowedRandomness(at::Generator gpu) : lock_(mutex_), saved_(cpu_.get_state()) {
    std::lock_guard lock(gpu.mutex());
    uint64_t offset = gpu.get_offset();
    gpu.set_offset(offset + 4);
    cpu_.set_current_seed(c10::twang_mix64(gpu.current_seed()) + offset);
  }
  ~BorrowedRandomness() { cpu_.set_state(saved_); }

 private:
  static inline std::mutex mutex_;
  std::lock_guard<std::mutex> lock_;
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  Tensor saved_;
};

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::FunctionSchema& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  auto named = [&](const char* name) {
    auto index = schema.argumentIndexWithName(name);
    return index ? &(*stack)[first + *index] : nullptr;
  };
  auto is_set = [&](const char* name) { return named(name) && named(name)->toBool(); };

  Views views;
  std::optional<at::Generator> generator;
  for (bool written : {true, false}) {
    for (size_t index = 0; index < schema.arguments().size(); ++index) {
      const c10::Argument& argument = schema.arguments()[index];
      // Batch norm writes its running statistics, though its schema does not say so.
      bool writes = (argument.alias_info() && argument.alias_info()->isWrite()) ||
                    (argument.name().rfind("running_", 0) == 0 && is_set("training"));
      if (writes != written) continue;
      IValue& value = (*stack)[first + index];
      if (value.isDevice()) {
        views.device = std::exchange(value, c10::Device(c10::kCPU)).toDevice();
      } else if (value.isGenerator()) {
        generator = std::exchange(value, IValue()).toGenerator();
      } else {
        value = map_tensors(value, [&](const Tensor& gpu) { return views.to_cpu(gpu, written); });
      }
    }
  }
  views.run_queued_work();

  // Only CUDA's softmax converts between half and float as it goes.
  std::optional<c10::ScalarType> result_type;
  if (is_set("half_to_float")) {
    *named("self") = named("self")->toTensor().to(c10::kFloat);
    *named("half_to_float") = false;
  } else if (IValue* type = named("input_dtype"); type && named("grad_output")) {
    result_type = std::exchange(*type, named("grad_output")->toTensor().scalar_type()).toScalarType();
  }

  {
    std::optional<BorrowedRandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      bool given = generator && generator->defined();
      randomness.emplace(given ? *generator : at::globalContext().defaultGenerator(views.device));
    }
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  }

  views.write_back();
  for (size_t index = first; index < stack->size(); ++index) {
    (*stack)[index] = map_tensors((*stack)[index], [&](const Tensor& cpu) {
      return views.to_gpu(result_type ? cpu.to(*result_type) : cpu);
    });
  }
  views.leave_queued();
  // An operator that tells the host something, as `item` does, has waited for its stream.
  if (op.hasTag(at::Tag::data_dependent_output)) cudaStreamSynchronize(views.stream());
}

// A copy that needs no kernel stays torch's own, which the driver queues.
void copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Tensor to = stack->end()[-3].toTensor(), from = stack->end()[-2].toTensor();
  bool is_plain = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                  to.strides() == from.strides() && to.is_non_overlapping_and_dense() &&
                  to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
  if (!is_plain && !to.is_meta() && !from.is_meta()) {
    // Between devices, torch orders the two sides itself.
    auto synchronize = [&] {
      for (const Tensor& side : {to, from}) {
        if (!side.is_cuda() || to.device() == from.device()) continue;
        c10::cuda::getCurrentCUDAStream(side.get_device()).synchronize();
      }
    };
    synchronize();
    compute(op, stack);
    return synchronize();
  }
  at::native::copy_(to, from, stack->back().toBool());
  torch::jit::drop(*stack, 3);
  stack->emplace_back(std::move(to));
}

bool needs_replacing(const c10::OperatorHandle& op) {
  static const std::set<std::string> kLaunchNothing = {
      "aten::empty",     "aten::empty_strided", "aten::resize_",       "aten::set_",
      "aten::is_set_to", "aten::is_pinned",     "aten::record_stream", "aten::_efficientzerotensor"};
  const c10::FunctionSchema& schema = op.schema();
  // It chooses among kernels that the CPU does not all have.
  if (schema.name() == "aten::convolution" || schema.name() == "aten::_convolution") return true;
  for (const c10::Argument& result : schema.returns()) {
    bool is_view = result.alias_info() && !result.alias_info()->isWrite();
    if (is_view) return false;
  }
  return op.hasKernelForDispatchKey(DispatchKey::CUDA) && !kLaunchNothing.count(schema.name());
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void fake_cuda_install_kernels() {
  // Torch warns that kernels are being overridden.
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" && needs_replacing(*op)) {
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&compute>());
    }
  }
  library->impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
  fake_cuda_forbid_launches();
}
