// A program addresses tensors by their strides, so each must be laid out as it was when planned.
#pragma once

#include <ATen/ATen.h>

#include <vector>

namespace autoremat::detail {

/// Strides with no gaps, with the dimensions in `order` from the outermost to the innermost.
inline std::vector<int64_t> dense_strides(at::IntArrayRef shape,
                                          const std::vector<int64_t>& order) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides.at(*dim) = stride;
    stride *= std::max<int64_t>(shape[*dim], 1);
  }
  return strides;
}

inline bool lies_at(const at::Tensor& tensor, at::IntArrayRef strides) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

/// A copy on `device`. Along a stride of zero, `tensor` must repeat itself.
inline at::Tensor copy_with(const at::Tensor& tensor, at::IntArrayRef strides, at::Device device) {
  at::Tensor copy = at::empty_strided(tensor.sizes(), strides, tensor.options().device(device));
  at::Tensor target = copy, source = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (strides[dim] != 0) continue;
    target = target.slice(dim, 0, 1);
    source = source.slice(dim, 0, 1);
  }
  target.copy_(source);
  return copy;
}

/// A view if the elements already lie there, and otherwise a copy.
inline at::Tensor with_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  if (tensor.strides() == strides) return tensor;
  if (lies_at(tensor, strides)) return tensor.as_strided(tensor.sizes(), strides);
  return copy_with(tensor, strides, tensor.device());
}

}  // namespace autoremat::detail
