// An extension that reaches tensors' memory in each of the ways that the dispatcher can't see.

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

namespace {

const void* kept = nullptr;

void copy(void* to, const void* from, size_t bytes) {
  C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                                 c10::cuda::getCurrentCUDAStream()));
}

void keep(const at::Tensor& tensor) { kept = tensor.const_data_ptr(); }

void read_kept(const at::Tensor& output) { copy(output.data_ptr(), kept, output.nbytes()); }

// Takes a const pointer, and only then allocates and fills `ballast` bytes and its output.
at::Tensor clone_late(const at::Tensor& input, int64_t ballast) {
  const void* from = input.const_data_ptr();
  std::vector<at::Tensor> blocks;
  for (int64_t left = ballast; left > 0; left -= 8 << 20) {
    blocks.push_back(at::empty({2 << 20}, input.options().dtype(at::kFloat)).fill_(-1));
  }
  at::Tensor output = at::empty(input.sizes(), input.options());
  copy(output.data_ptr(), from, input.nbytes());
  return output;
}

void overwrite(const at::Tensor& target, const at::Tensor& source) {
  copy(target.data_ptr(), source.const_data_ptr(), target.nbytes());
}

}  // namespace

// A kernel for autograd's key is reached with no call from Python into this library, and never
// gets as far down as the operator hook.
TORCH_LIBRARY(extension, library) {
  library.def("keep(Tensor tensor) -> ()");
  library.impl("keep", c10::DispatchKey::CUDA, &keep);
  library.def("clone_late(Tensor input, int ballast) -> Tensor");
  library.impl("clone_late", c10::DispatchKey::Autograd, &clone_late);
  library.def("overwrite(Tensor target, Tensor source) -> ()");
  library.impl("overwrite", c10::DispatchKey::Autograd, &overwrite);
  // With no key, a kernel serves autograd's too.
  library.def("keep_on_any_key", &keep);
}

PYBIND11_MODULE(extension, module) {
  struct Keeper {};
  module.def("keep", &keep).def("read_kept", &read_kept).def("clone_late", &clone_late);
  module.def("clone_attribute_late", [](const pybind11::object& owner, int64_t ballast) {
    return clone_late(owner.attr("weight").cast<at::Tensor>(), ballast);
  });
  pybind11::class_<Keeper>(module, "Keeper")
      .def(pybind11::init())
      .def("keep", [](Keeper&, const at::Tensor& tensor) { keep(tensor); });
}
