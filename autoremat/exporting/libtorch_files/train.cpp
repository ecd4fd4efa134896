// Trains the exported model on its example batch. Put your own data, loss and optimizer in.
//
//   train [FOLDER [STEPS [OUTPUT]]]

#include <autoremat/autoremat.h>
#include <torch/optim/sgd.h>

#include <iostream>

namespace {

/// The model's own loss if it returns one, and otherwise the mean square of its first output.
at::Tensor loss_of(std::vector<at::Tensor> outputs) {
  std::erase_if(outputs, [](const at::Tensor& output) { return !output.requires_grad(); });
  TORCH_CHECK(!outputs.empty(), "The model has no output with a gradient.");
  const auto scalar = std::ranges::find(outputs, 0, &at::Tensor::dim);
  return scalar != outputs.end() ? *scalar : outputs[0].norm().square() / outputs[0].numel();
}

void train(const std::filesystem::path& folder, int steps, const std::filesystem::path& output) {
  at::manual_seed(0);
  autoremat::Module net(folder);
  torch::optim::SGD optimizer(net.parameters(), /*lr=*/0.01);
  const std::vector<at::Tensor> inputs = net.example_inputs();

  for (int step = 1; step <= steps; ++step) {
    optimizer.zero_grad();
    at::Tensor loss;
    auto forward_and_backward = [&] {
      loss = loss_of(net.forward(inputs));
      loss.backward();
    };
    const int64_t peak_bytes =
        autoremat::measure_peak_bytes(forward_and_backward, net.parameters().at(0).device());
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item<double>() << ", peak " << peak_bytes
              << " of " << net.budget_bytes() << " bytes\n";
  }
  net.save_weights(output);
  std::cout << "wrote " << output.string() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::filesystem::path folder = argc > 1 ? argv[1] : EXPORT_FOLDER;
  try {
    train(folder, argc > 2 ? std::stoi(argv[2]) : 5,
          argc > 3 ? argv[3] : folder / "trained.safetensors");
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
    return 1;
  } catch (const std::logic_error&) {
    std::cerr << "Usage: " << argv[0] << " [FOLDER [STEPS [OUTPUT]]]\n";
    return 2;
  }
}
