// The fast Walsh-Hadamard transform along the last dimension, as the operator hadamard::transform.

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <bit>

namespace {

at::Tensor transform(const at::Tensor& x) {
  const int64_t width = x.size(-1);
  TORCH_CHECK(std::has_single_bit(static_cast<uint64_t>(width)), width, " is no power of two.");
  at::Tensor y = x.clone(at::MemoryFormat::Contiguous);
  float* const end = y.data_ptr<float>() + y.numel();
  for (int64_t half = 1; half < width; half *= 2) {
    for (float* block = y.data_ptr<float>(); block < end; block += 2 * half) {
      for (float *low = block, *high = block + half; low < block + half; ++low, ++high) {
        const float sum = *low + *high;
        *high = *low - *high;
        *low = sum;
      }
    }
  }
  return y;
}

}  // namespace

TORCH_LIBRARY(hadamard, library) {
  library.def("transform(Tensor x) -> Tensor");
  library.impl("transform", c10::DispatchKey::CPU, transform);
}
