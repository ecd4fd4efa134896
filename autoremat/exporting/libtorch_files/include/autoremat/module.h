#pragma once

#include <torch/nn/module.h>

#include "step.h"

namespace autoremat {

/// An exported model. Its parameters and buffers have the names that they had in Python.
///
///     autoremat::Module net("exported");
///     net.forward({images, labels}).back().backward();
class Module : public torch::nn::Module {
 public:
  explicit Module(const std::filesystem::path& folder)
      : Module(folder,
               std::make_shared<detail::Program>(detail::Program::load(folder / "program.json"))) {}

  /// Takes the tensors of the example's arguments, in order, and returns those of the result.
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs) {
    const int64_t batch = batch_of(inputs);
    const detail::Plan& plan = program_->plan_for(is_training() ? "train" : "eval", batch);
    detail::Stack live{batch}, operands{batch};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const detail::InputSpec& spec = program_->inputs[i];
      require_like(inputs[i], spec, batch, "input", spec.reader);
      const auto strides = detail::dense_strides(inputs[i].sizes(), spec.order);
      live.emplace_back(inputs[i]);
      operands.emplace_back(detail::with_strides(inputs[i].detach(), strides));
    }
    for (size_t i = 0; i < weights_.size(); ++i) {
      const detail::WeightSpec& spec = program_->weights[i];
      require_like(weights_[i], spec, batch, "weight");
      if (!detail::lies_at(weights_[i], spec.strides)) {
        detail::fail("The weight `", spec.name,
                     "` has another memory format than it was exported with.");
      }
      live.emplace_back(weights_[i]);
      operands.emplace_back(weights_[i]);
    }
    return detail::run_step({program_, &plan}, live, std::move(operands));
  }

  /// What a forward and a backward pass hold at most, above what was held before them.
  int64_t budget_bytes() const { return program_->budget_bytes; }

  /// The inputs in example.safetensors: at first, those for which the model was planned.
  std::vector<at::Tensor> example_inputs() const {
    const auto path = folder_ / "example.safetensors";
    const NamedTensors stored = load_tensors(path);
    std::vector<at::Tensor> inputs;
    for (const detail::InputSpec& spec : program_->inputs) {
      if (!stored.contains(spec.name)) detail::fail(path, " has no `", spec.name, "`.");
      at::Tensor tensor = stored.at(spec.name).to(spec.device);
      if (tensor.dim() == std::ssize(spec.order)) {
        tensor = detail::with_strides(tensor, detail::dense_strides(tensor.sizes(), spec.order));
      }
      inputs.push_back(tensor.detach().requires_grad_(spec.trainable));
    }
    return inputs;
  }

  /// Writes what Python's `model.load_state_dict(safetensors.torch.load_file(path))` reads.
  void save_weights(const std::filesystem::path& path) const {
    NamedTensors state;
    for (size_t i = 0; i < weights_.size(); ++i) {
      const detail::WeightSpec& spec = program_->weights[i];
      if (spec.kind == "constant") continue;
      state[spec.name] = weights_[i];
      for (const std::string& alias : spec.aliases) state[alias] = weights_[i];
    }
    save_tensors(path, state);
  }

  /// Reads what `save_weights` wrote. If the file does not match the model, nothing changes.
  void load_weights(const std::filesystem::path& path) {
    const NamedTensors stored = load_tensors(path);
    std::vector<std::pair<at::Tensor, at::Tensor>> updates;
    for (size_t i = 0; i < weights_.size(); ++i) {
      const detail::WeightSpec& spec = program_->weights[i];
      if (spec.kind != "constant") updates.emplace_back(weights_[i], find(stored, spec, path));
    }
    for (const auto& [weight, value] : updates) weight.detach().copy_(value);
  }

 private:
  Module(const std::filesystem::path& folder, std::shared_ptr<const detail::Program> program)
      : torch::nn::Module(program->model),
        folder_(std::filesystem::absolute(folder)),
        program_(std::move(program)) {
    NamedTensors stored = load_tensors(folder / "weights.safetensors");
    stored.merge(load_tensors(folder / "constants.safetensors"));
    for (const detail::WeightSpec& spec : program_->weights) {
      weights_.push_back(detail::copy_with(find(stored, spec, folder), spec.strides, spec.device));
      stored.erase(spec.name);
      if (spec.kind != "constant") register_weight(*this, spec.name, spec, weights_.back());
    }
  }

  /// A tied weight gets only its first name, or libtorch's optimizers would update it twice.
  static void register_weight(torch::nn::Module& owner, const std::string& path,
                              const detail::WeightSpec& spec, const at::Tensor& tensor) {
    const size_t dot = path.find('.');
    const std::string name = path.substr(0, dot);
    if (dot != std::string::npos) {
      auto children = owner.named_children();
      auto child = children.contains(name)
                       ? children[name]
                       : owner.register_module(name, std::make_shared<torch::nn::Module>());
      register_weight(*child, path.substr(dot + 1), spec, tensor);
    } else if (spec.kind == "parameter") {
      owner.register_parameter(name, tensor, spec.trainable);
    } else {
      owner.register_buffer(name, tensor);
    }
  }

  static const at::Tensor& find(const NamedTensors& stored, const detail::WeightSpec& spec,
                                const std::filesystem::path& place) {
    const auto found = stored.find(spec.name);
    const at::IntArrayRef shape = spec.shape;
    if (found == stored.end() || found->second.sizes() != shape) {
      detail::fail(place, " has no `", spec.name, "` of shape ", shape, ".");
    }
    return found->second;
  }

  int64_t batch_of(const std::vector<at::Tensor>& inputs) const {
    const auto& specs = program_->inputs;
    if (inputs.size() != specs.size()) {
      std::vector<std::string> names;
      for (const auto& spec : specs) names.push_back(spec.name);
      detail::fail(name(), " takes the inputs {", c10::Join(", ", names), "}, and was given ",
                   inputs.size(), ".");
    }
    for (size_t i = 0; i < specs.size(); ++i) {
      const detail::Integers& shape = specs[i].shape;
      const int64_t dim = std::ranges::find(shape, detail::TensorSpec::kBatch) - shape.begin();
      const bool same_rank = inputs[i].defined() && inputs[i].dim() == std::ssize(shape);
      if (dim < std::ssize(shape) && same_rank) return inputs[i].size(dim);
    }
    return program_->batch_size;
  }

  void require_like(const at::Tensor& tensor, const detail::TensorSpec& spec, int64_t batch,
                    const char* role, const std::string& reader = "") const {
    auto refuse = [&](const auto&... problem) {
      detail::fail("The ", role, " `", spec.name, "` of ", name(),
                   reader.empty() ? "" : ", read by ", reader, reader.empty() ? " " : ", ",
                   problem..., ".");
    };
    if (!tensor.defined()) refuse("is an undefined tensor");
    if (const detail::Integers shape = spec.shape_at(batch); tensor.sizes() != shape) {
      refuse("has shape ", tensor.sizes(), ", and must have shape ", at::IntArrayRef(shape));
    }
    if (tensor.scalar_type() != spec.dtype || tensor.device() != spec.device) {
      refuse("is ", tensor.scalar_type(), " on ", tensor.device(), ", and must be ", spec.dtype,
             " on ", spec.device);
    }
    if (tensor.requires_grad() && !spec.trainable && at::GradMode::is_enabled()) {
      refuse("requires a gradient, and was exported without one");
    }
  }

  std::filesystem::path folder_;
  std::shared_ptr<const detail::Program> program_;
  std::vector<at::Tensor> weights_;
};

}  // namespace autoremat
