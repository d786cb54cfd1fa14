// Cutting a `_foreach_` or fused operator into several calls, each of which fits on the card. Such
// an operator treats the tensors at each index of its lists by themselves, so the bits are the same.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "storages.h"

namespace vramp {

class ListCall {
 public:
  ListCall(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments)
      : arguments_(arguments), is_fused_(schema.name().rfind("aten::_fused_", 0) == 0) {}

  // The index after each part. With one part or none, the call is left as it is.
  std::vector<size_t> ends() const {
    std::vector<size_t> ends;
    auto first = arguments_[0].isTensorList() ? arguments_[0].toListRef() : Items();
    if (first.empty() || !first[0].toTensor().is_cuda()) return ends;
    uint64_t most = vramp_list_bytes(first[0].toTensor().get_device()), bytes = 0;
    if (most == UINT64_MAX || !may_be_cut(first)) return ends;
    for (size_t index = 0; index < first.size(); ++index) {
      uint64_t here = 0;
      for (const c10::IValue& argument : arguments_) {
        bool has_tensors = argument.isTensorList() && !argument.toListRef().empty();
        here += has_tensors ? argument.toListRef()[index].toTensor().nbytes() : 0;
      }
      if (bytes > 0 && bytes + here > most) ends.push_back(index), bytes = 0;
      bytes += here;
    }
    ends.push_back(first.size());
    return ends;
  }

  torch::jit::Stack part(size_t begin, size_t end) const {
    torch::jit::Stack stack(arguments_.begin(), arguments_.end());
    for (c10::IValue& argument : stack) {
      if (!argument.isList() || argument.toListRef().empty()) continue;
      c10::impl::GenericList slice(argument.toList().elementType());
      for (const auto& item : argument.toListRef().slice(begin, end - begin)) slice.push_back(item);
      argument = std::move(slice);
    }
    return stack;
  }

 private:
  using Items = c10::ArrayRef<c10::IValue>;

  // Lists that are not uniform take a slower kernel, which rounds differently. A part of them might
  // be uniform.
  bool may_be_cut(Items first) const {
    for (const c10::IValue& argument : arguments_) {
      // A tensor of scalars has one for each index.
      if (argument.isTensor() && argument.toTensor().numel() > 1) return false;
      if (!argument.isList() || argument.toListRef().empty()) continue;
      Items items = argument.toListRef();
      if (items.size() != first.size()) return false;
      for (size_t index = 0; index < items.size() && argument.isTensorList(); ++index) {
        const at::Tensor &tensor = items[index].toTensor(), &model = first[index].toTensor();
        if (!tensor.defined() || tensor.layout() != at::kStrided) return false;
        bool is_uniform = tensor.options().type_equal(first[0].toTensor().options()) &&
                          tensor.device() == first[0].toTensor().device() &&
                          tensor.is_floating_point() && tensor.is_non_overlapping_and_dense() &&
                          tensor.sizes() == model.sizes() && tensor.strides() == model.strides();
        if (!is_uniform && !is_fused_) return false;
      }
    }
    return true;
  }

  Items arguments_;
  bool is_fused_;
};

}  // namespace vramp
