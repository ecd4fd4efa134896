// Checkpointing for models that are written in C++.
//
// The function runs once under autograd. The edges by which that graph leads out of the function
// tell which inputs, parameters and other tensors need gradients; one node with the same edges then
// takes the graph's place. Its backward runs the function again, and differentiates up to them.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <concepts>
#include <functional>
#include <unordered_set>

#include "effects.h"
#include "error.h"

namespace autoremat {
namespace detail {

using torch::autograd::AutogradContext;
using torch::autograd::Edge;
using Tensors = std::vector<at::Tensor>;
using TensorFunction = std::function<Tensors(const Tensors&)>;

/// One run of a function under autograd.
class Run {
 public:
  Run(const TensorFunction& function, const Tensors& inputs) {
    // A cast that autocast had cached would be part of one run's graph and not of the other's.
    auto restore = c10::make_scope_exit([cached = at::autocast::is_autocast_cache_enabled()] {
      at::autocast::set_autocast_cache_enabled(cached);
    });
    at::autocast::set_autocast_cache_enabled(false);
    outputs = function(inputs);
    for (at::Tensor& output : outputs) {
      if (output.requires_grad()) output = output.alias();  // so that each has a node of this run
    }
  }

  /// Calls `visit` with each edge from a node of this run to a node that was there before.
  void for_exits(const std::function<void(Edge&)>& visit) const {
    std::vector<torch::autograd::Node*> pending;
    for (const at::Tensor& output : outputs) {
      if (output.requires_grad()) pending.push_back(output.grad_fn().get());
    }
    std::unordered_set<torch::autograd::Node*> seen;
    while (!pending.empty()) {
      torch::autograd::Node* node = pending.back();
      pending.pop_back();
      if (!seen.insert(node).second) continue;
      for (Edge& edge : node->next_edges()) {
        if (!edge.is_valid()) continue;
        is_own(*edge.function) ? pending.push_back(edge.function.get()) : visit(edge);
      }
    }
  }

  Tensors outputs;

 private:
  bool is_own(const torch::autograd::Node& node) const {
    return node.num_outputs() > 0 && node.thread_id() == thread_ && node.sequence_nr() >= first_;
  }

  uint64_t thread_ = at::RecordFunction::currentThreadId();
  uint64_t first_ = at::sequence_number::peek();
};

/// A tensor without data of its own, whose gradient goes along `edge`.
inline at::Tensor stand_in(const Edge& edge) {
  const auto& metadata = edge.function->input_metadata(edge.input_nr);
  const auto shape = C10_AS_INTARRAYREF_SLOW(metadata.shape_as_dim_vector());
  const std::vector<int64_t> strides(shape.size(), 0);
  at::Tensor tensor = at::empty_strided(shape, strides, metadata.options());
  torch::autograd::impl::set_gradient_edge(tensor, edge);
  return tensor;
}

/// What it takes to run a function again as it first ran.
struct Recomputation : torch::CustomClassHolder {
  explicit Recomputation(TensorFunction function) : function(std::move(function)) {}

  /// The first run's outputs, without their graph.
  Tensors first_run(const Tensors& inputs) {
    const EffectWatcher watcher(effects);
    const Run run(function, inputs);
    if (watcher.overwrote_history()) {
      fail("autoremat::checkpoint cannot recompute a function that overwrites its input. ",
           "Make the first operation out of place.");
    }
    run.for_exits([&](Edge& edge) {
      if (!std::ranges::count(exits, edge)) exits.push_back(edge);
    });
    Tensors outputs;
    for (const at::Tensor& output : run.outputs) {
      differentiable.push_back(output.requires_grad());
      outputs.push_back(output.defined() ? output.detach() : output);
    }
    return outputs;
  }

  /// The gradient for each of `exits`.
  Tensors gradients(const Tensors& inputs, const Tensors& incoming) const {
    const bool create_graph = at::GradMode::is_enabled();
    auto back_to_the_present = c10::make_scope_exit([now = effects.now()] { now.restore(); });
    effects.restore();
    Tensors ends, roots, seeds;
    const Tensors outputs = second_run(inputs, ends);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!incoming[i].defined() || !outputs[i].requires_grad()) continue;
      roots.push_back(outputs[i]);
      seeds.push_back(incoming[i]);
    }
    if (roots.empty()) return Tensors(ends.size());
    return torch::autograd::grad(roots, ends, seeds, create_graph, create_graph,
                                 /*allow_unused=*/true);
  }

  TensorFunction function;
  at::ThreadLocalState settings;
  Effects effects;
  std::vector<Edge> exits;
  std::vector<bool> differentiable;

 private:
  /// Leads each exit through a node of its own in `ends`. Differentiating up to those fires no
  /// hook, and does not go on from one exit to another.
  Tensors second_run(const Tensors& inputs, Tensors& ends) const {
    const at::ThreadLocalStateGuard as_at_first(settings);
    for (const Edge& exit : exits) ends.push_back(stand_in(exit).alias());
    Run run(function, inputs);
    bool same = run.outputs.size() == differentiable.size();
    run.for_exits([&](Edge& edge) {
      const size_t index = std::ranges::find(exits, edge) - exits.begin();
      same &= index < exits.size();
      if (same) edge = torch::autograd::impl::gradient_edge(ends[index]);
    });
    if (!same) {
      fail(
          "The function given to autoremat::checkpoint used or returned other tensors when it was ",
          "recomputed. Let it capture by value, or pass what changes as an input.");
    }
    return std::move(run.outputs);
  }
};

struct CheckpointNode : torch::autograd::Function<CheckpointNode> {
  static Tensors forward(AutogradContext* context, c10::intrusive_ptr<Recomputation> again,
                         const Tensors* inputs, const Tensors* outputs, at::TensorList /*exits*/) {
    Tensors constant;
    for (size_t i = 0; i < outputs->size(); ++i) {
      if (!again->differentiable[i] && (*outputs)[i].defined()) constant.push_back((*outputs)[i]);
    }
    context->mark_non_differentiable(constant);
    context->set_materialize_grads(false);
    context->save_for_backward(*inputs);
    context->saved_data["again"] = c10::IValue::make_capsule(std::move(again));
    return *outputs;
  }

  static Tensors backward(AutogradContext* context, Tensors incoming) {
    const auto& again = static_cast<Recomputation&>(*context->saved_data["again"].toCapsule());
    Tensors gradients = again.gradients(context->get_saved_variables(), incoming);
    gradients.insert(gradients.begin(), 3, at::Tensor());
    return gradients;
  }
};

inline Tensors checkpoint(TensorFunction function, const Tensors& inputs) {
  if (!at::GradMode::is_enabled()) return function(inputs);
  auto again = c10::make_intrusive<Recomputation>(std::move(function));
  const Tensors outputs = again->first_run(inputs);
  Tensors exits;
  for (const Edge& exit : again->exits) exits.push_back(stand_in(exit));
  return CheckpointNode::apply(std::move(again), &inputs, &outputs, at::TensorList(exits));
}

}  // namespace detail

/// Returns `function(inputs)`, a tensor or a vector of them, and keeps only `inputs` for the
/// backward pass, which calls a copy of `function` again.
///
/// Gradients reach the inputs and every other tensor that the function uses. The second call draws
/// the same random numbers, and leaves running statistics and other buffers as they are.
template <typename Function>
auto checkpoint(Function function, const std::vector<at::Tensor>& inputs) {
  using detail::Tensors;
  if constexpr (std::is_convertible_v<std::invoke_result_t<Function&, const Tensors&>,
                                      at::Tensor>) {
    auto listed = [function](const Tensors& x) mutable { return Tensors{function(x)}; };
    return at::Tensor(detail::checkpoint(std::move(listed), inputs).front());
  } else {
    return detail::checkpoint(std::move(function), inputs);
  }
}

/// The same for a function that takes its tensors one by one: `checkpoint(function, x, y)`.
template <typename Function, std::same_as<at::Tensor>... Inputs>
auto checkpoint(Function function, const Inputs&... inputs) {
  return [&]<size_t... index>(std::index_sequence<index...>) {
    auto unpacked = [function](const detail::Tensors& x) mutable { return function(x[index]...); };
    return checkpoint(std::move(unpacked), detail::Tensors{inputs...});
  }(std::index_sequence_for<Inputs...>());
}

}  // namespace autoremat
