// Runs training steps of an export for the tests, and writes what came of each.
//
//   driver step FOLDER CASE...      each CASE is a safetensors file; its result is CASE.result
//   driver NAME [FOLDER]            one of the scenarios at the end of this file

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <autoremat/autoremat.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <dlfcn.h>

#include <iostream>

using at::Tensor;
using autoremat::NamedTensors;
using Tensors = std::vector<Tensor>;

namespace {

/// A case holds `input.N`, `trainable.N`, `seed.N` for each output in the loss, `train` and `grad`.
void step(const std::string& folder, const std::string& path) {
  autoremat::Module net(folder);
  NamedTensors given = autoremat::load_tensors(path), found;
  Tensors inputs, outputs;
  while (given.contains("input." + std::to_string(inputs.size()))) {
    const std::string number = std::to_string(inputs.size());
    inputs.push_back(
        given["input." + number].requires_grad_(given.contains("trainable." + number)));
  }
  net.train(given["train"].is_nonzero());
  const at::AutoGradMode grad_mode(given["grad"].is_nonzero());
  at::manual_seed(1);
  found["peak"] = at::tensor(autoremat::measure_peak_bytes([&] {
    outputs = net.forward(inputs);
    Tensors roots, seeds;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!given.contains("seed." + std::to_string(i))) continue;
      roots.push_back(outputs[i]);
      seeds.push_back(given["seed." + std::to_string(i)]);
    }
    if (!roots.empty()) torch::autograd::backward(roots, seeds);
  }));
  found["random"] = at::rand({4});
  for (size_t i = 0; i < outputs.size(); ++i) found["output." + std::to_string(i)] = outputs[i];
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].grad().defined()) found["input_grad." + std::to_string(i)] = inputs[i].grad();
  }
  for (const auto& each : net.named_parameters()) {
    if (each->grad().defined()) found["grad." + each.key()] = each->grad();
  }
  for (const auto& each : net.named_buffers()) found["buffer." + each.key()] = each.value();
  autoremat::save_tensors(path + ".result", found);
}

#define REQUIRE(condition) TORCH_CHECK(condition, "line ", __LINE__, ": ", #condition)

template <typename Action>
void require_error(const std::string& part, Action action) {
  try {
    action();
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    TORCH_CHECK(message.find(part) != std::string::npos, "expected \"", part, "\" in: ", message);
    return;
  }
  TORCH_CHECK(false, "expected an error with \"", part, "\"");
}

using Block = std::function<Tensor(const Tensor&)>;
using Call = std::function<Tensor(const Block&, const Tensor&)>;

/// `scenario` returns all that it computed, which must not depend on whether it checkpoints.
void require_as_eager(const std::function<Tensors(const Call&)>& scenario) {
  auto run = [&](const Call& call) {
    at::manual_seed(0);
    Tensors results = scenario(call);
    results.push_back(at::rand({4}));
    return results;
  };
  const Tensors eager = run([](const Block& block, const Tensor& x) { return block(x); });
  const Tensors found =
      run([](const Block& block, const Tensor& x) { return autoremat::checkpoint(block, x); });
  for (size_t i = 0; i < eager.size(); ++i) {
    TORCH_CHECK(eager[i].defined() == found[i].defined(), "result ", i, " is missing from one run");
    TORCH_CHECK(!eager[i].defined() || at::allclose(eager[i], found[i], 1e-5, 1e-6), "result ", i,
                " differs");
  }
}

Tensor leaf(at::IntArrayRef shape) { return torch::randn(shape).requires_grad_(); }

void checkpoint_layers(const std::string&) {
  std::vector<int64_t> peaks;
  require_as_eager([&](const Call& call) {
    std::vector<std::pair<torch::nn::Linear, torch::nn::BatchNorm1d>> layers;
    for (int i = 0; i < 8; ++i)
      layers.emplace_back(torch::nn::Linear(32, 32), torch::nn::BatchNorm1d(32));
    Tensor x = torch::randn({2048, 32});  // no gradient, as with real data
    peaks.push_back(autoremat::measure_peak_bytes([&] {
      for (auto& layer : layers) {
        x = call(
            [layer](const Tensor& h) mutable {
              return at::dropout(at::gelu(layer.second(layer.first(h))).relu_(), 0.3, true);
            },
            x);
      }
      x.square().mean().backward();
    }));
    Tensors results{x};
    for (auto& [linear, norm] : layers) {
      results.insert(results.end(), {linear->weight.grad(), norm->bias.grad(), norm->running_mean,
                                     norm->running_var, norm->num_batches_tracked});
    }
    return results;
  });
  REQUIRE(peaks[1] < peaks[0] / 2);
}

void checkpoint_captured(const std::string&) {
  require_as_eager([](const Call& call) {
    Tensor w = leaf({4}), x = leaf({4}), unused = leaf({4}), scale = w.exp();
    w.register_hook([](const Tensor& gradient) { return 2 * gradient; });
    Tensor y = call([=](const Tensor& h) { return (unused.sin(), h * scale).sin() * w; }, x * w);
    (y * scale).sum().backward();
    return Tensors{w.grad(), x.grad(), unused.grad()};
  });
}

void checkpoint_state(const std::string&) {
  require_as_eager([](const Call& call) {
    Tensor x = leaf({4}), average = torch::ones({4});
    at::Generator generator = at::detail::createCPUGenerator(5);
    Block block = [=](const Tensor& h) {
      Tensor y = (h * average.clone() * at::rand({4}, generator)).sin();
      average.lerp_(h.detach(), 0.5);
      return y;
    };
    call(block, call(block, x)).sum().backward();
    return Tensors{x.grad(), average, at::rand({4}, generator)};
  });
}

void checkpoint_nested(const std::string&) {
  require_as_eager([](const Call& call) {
    Tensor w = leaf({4}), x = leaf({4}), count = torch::zeros({});
    Block inner = [=](const Tensor& h) {
      return count.add_(1), at::dropout(h * w, 0.5, true).sin();
    };
    Tensor loss = call([=](const Tensor& h) { return call(inner, call(inner, h).cos()); }, x).sum();
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
    return Tensors{w.grad(), x.grad(), count};
  });
}

void checkpoint_second_order(const std::string&) {
  require_as_eager([](const Call& call) {
    Tensor w = leaf({4}), x = leaf({4});
    Tensor y = call([=](const Tensor& h) { return (h * w).sin(); }, x).sum();
    torch::autograd::grad({y}, {x}, {}, true, true)[0].square().sum().backward();
    return Tensors{w.grad(), x.grad()};
  });
}

void checkpoint_autocast(const std::string&) {
  require_as_eager([](const Call& call) {
    Tensor w = leaf({8, 8}), x = leaf({8, 8});
    at::autocast::set_autocast_enabled(at::kCPU, true);
    Tensor y = call([=](const Tensor& h) { return h.mm(w).sin(); }, x);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    y.sum().backward();
    return Tensors{y, w.grad(), x.grad()};
  });
}

void checkpoint_several_outputs(const std::string&) {
  Tensor x = leaf({4}), y = leaf({4});
  auto function = [](const Tensors& in) {
    return Tensors{in[0].sin(), in[1].sqrt(), in[0].argmax(), in[0]};
  };
  const Tensors outputs = autoremat::checkpoint(function, {x, y});
  (outputs[0] + outputs[3]).sum().backward();
  REQUIRE(at::allclose(x.grad(), x.cos() + 1) && !y.grad().defined() &&
          !outputs[2].requires_grad());
  REQUIRE(!autoremat::checkpoint(function, {x.detach(), y.detach()})[0].requires_grad());
}

void checkpoint_errors(const std::string&) {
  Tensor x = leaf({4}), h = x * 2, other = leaf({4});
  require_error("overwrites its input",
                [&] { autoremat::checkpoint([](Tensor t) { return t.relu_(); }, x * 2); });
  Tensor y = autoremat::checkpoint([](const Tensor& t) { return t + 1; }, h);
  h.mul_(2);
  require_error("modified by an inplace operation", [&] { y.sum().backward(); });
  y = autoremat::checkpoint([&](const Tensor& t) { return t * other; }, x);
  other = leaf({4});
  require_error("capture by value", [&] { y.sum().backward(); });
}

void module_misuse(const std::string& folder) {
  autoremat::Module net(folder);
  const Tensors inputs = net.example_inputs();
  Tensor loss = net.forward(inputs).back().sum();
  loss.backward({}, /*retain_graph=*/true);
  require_error("one backward pass", [&] { loss.backward(); });
  loss = net.forward(inputs).back().sum();
  for (const Tensor& parameter : net.parameters()) parameter.detach().mul_(2);
  require_error("modified by an inplace operation", [&] { loss.backward(); });
  require_error("takes the inputs {", [&] { net.forward({}); });
  net.to(at::kDouble);
  require_error("is Double on cpu", [&] { net.forward(inputs); });
}

void module_weights(const std::string& folder) {
  autoremat::Module net(folder), other(folder);
  for (const Tensor& parameter : net.parameters()) parameter.detach().normal_();
  net.save_weights(folder + "/changed.safetensors");
  other.load_weights(folder + "/changed.safetensors");
  for (const auto& each : net.named_parameters())
    REQUIRE(each->equal(other.named_parameters()[each.key()]));
  require_error("has no `", [&] { other.load_weights(folder + "/example.safetensors"); });
  require_error("Cannot write", [&] { net.save_weights(folder + "/missing/weights.safetensors"); });
}

const std::map<std::string, void (*)(const std::string&)> kScenarios = {
    {"checkpoint_layers", checkpoint_layers},
    {"checkpoint_captured", checkpoint_captured},
    {"checkpoint_state", checkpoint_state},
    {"checkpoint_nested", checkpoint_nested},
    {"checkpoint_second_order", checkpoint_second_order},
    {"checkpoint_autocast", checkpoint_autocast},
    {"checkpoint_several_outputs", checkpoint_several_outputs},
    {"checkpoint_errors", checkpoint_errors},
    {"module_misuse", module_misuse},
    {"module_weights", module_weights},
};

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const char* threads = std::getenv("DRIVER_THREADS");
  at::set_num_threads(threads ? std::stoi(threads) : 1);
  if (const char* library = std::getenv("DRIVER_LIBRARY")) dlopen(library, RTLD_NOW);
  try {
    if (words.at(0) != "step") kScenarios.at(words[0])(words.back());
    for (size_t i = 2; i < words.size(); ++i) step(words[1], words[i]);
    std::cout << "passed\n";
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
    return 1;
  }
}
