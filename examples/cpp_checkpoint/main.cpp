// autoremat::checkpoint around (3 * x + y) * coeff, whose inputs come from exp and tensordot.

#include <autoremat/checkpoint.h>
#include <autoremat/peak.h>

#include <iostream>

using at::Tensor;

struct Result {
  int64_t peak_bytes;
  std::vector<Tensor> gradients;
};

Result step(bool checkpointed) {
  at::manual_seed(0);
  const Tensor start = at::rand({1024, 256}).requires_grad_();
  const Tensor a = at::rand({4, 8}).requires_grad_();
  const Tensor b = (at::rand({4, 8, 256}) / 16).requires_grad_();
  const Tensor coeff = at::full({256}, 0.3).requires_grad_();  // a parameter, and no input

  auto scale = [coeff](const Tensor& x, const Tensor& y) { return (3 * x + y) * coeff; };
  const int64_t peak_bytes = autoremat::measure_peak_bytes([&] {
    Tensor h = start;
    for (int layer = 0; layer < 16; ++layer) {
      const Tensor x = at::exp(-h), y = at::tensordot(a, b, {0, 1}, {0, 1});
      h = checkpointed ? autoremat::checkpoint(scale, x, y) : scale(x, y);
    }
    h.mean().backward();
  });
  return {peak_bytes, {start.grad(), a.grad(), b.grad(), coeff.grad()}};
}

int main() {
  const Result eager = step(false), checkpointed = step(true);
  double difference = 0;
  for (size_t i = 0; i < eager.gradients.size(); ++i) {
    const Tensor errors = (eager.gradients[i] - checkpointed.gradients[i]).abs();
    difference = std::max(difference, errors.max().item<double>());
  }
  std::cout << "eager peak: " << eager.peak_bytes << " bytes\n"
            << "checkpointed peak: " << checkpointed.peak_bytes << " bytes\n"
            << "largest gradient difference: " << difference << '\n';
}
