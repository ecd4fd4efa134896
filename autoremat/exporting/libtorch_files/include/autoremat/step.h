// Runs a plan's forward pass, and joins its backward regions to autograd.
//
// Each region is one node, whose edges lead to the weights and inputs that it delivers gradients to
// and, through an empty token, to the next region. So gradients reach `.grad()` as they are
// completed. All other tensors pass through `Kept`, because the engine would hold a node's incoming
// tensors until the node returned.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include "program.h"
#include "strides.h"

namespace autoremat::detail {

using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;

/// CPU kernels take workspace for each thread, so more threads would break the budget.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads) : lowered_(0 < threads && threads < own_) {
    if (!lowered_) return;
    TORCH_WARN_ONCE("This export was planned for ", threads,
                    " threads, and uses no more than that.");
    at::set_num_threads(threads);
  }

  ~ThreadLimit() {
    if (lowered_) at::set_num_threads(own_);
  }

 private:
  int own_ = at::get_num_threads();
  bool lowered_;
};

/// One forward pass and what it keeps. Once that has run, only its autograd nodes refer to it.
struct Step : Kept {
  Step(std::shared_ptr<const Plan> plan, Stack operands)
      : plan(std::move(plan)), operands(std::move(operands)) {}

  Stack run(const Region& region) {
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const ThreadLimit limit(static_cast<int>(plan->threads));
    Stack arguments{capsule()};
    for (int64_t index : region.reads) arguments.push_back(operands.at(index));
    try {
      return (*region.function)(std::move(arguments));
    } catch (...) {
      finish();
      throw;
    }
  }

  void finish() {
    values.clear();
    operands.clear();
  }

  IValue capsule() {
    return IValue::make_capsule(c10::intrusive_ptr<torch::CustomClassHolder>::reclaim_copy(this));
  }

  static Step& of(AutogradContext* context) {
    context->get_saved_variables();  // throws if one of them has been changed in place
    return static_cast<Step&>(Kept::in(context->saved_data["step"]));
  }

  std::shared_ptr<const Plan> plan;
  Stack operands;
  std::vector<std::pair<Integers, at::TensorOptions>> gradient_types;
  bool spent = false;
};

struct RegionNode : torch::autograd::Function<RegionNode> {
  static at::Tensor forward(AutogradContext* context, Step* step, int64_t number,
                            const at::Tensor& token, at::TensorList /*delivered*/) {
    Tensors read;
    for (int64_t index : step->plan->backward[number].reads) {
      if (step->operands[index].isTensor()) read.push_back(step->operands[index].toTensor());
    }
    context->save_for_backward(read);
    context->saved_data["step"] = step->capsule();
    context->saved_data["number"] = number;
    context->saved_data["last"] = !token.requires_grad();
    return token.new_empty({0});
  }

  static Tensors backward(AutogradContext* context, Tensors token) {
    Step& step = Step::of(context);
    const Region& region = step.plan->backward[context->saved_data["number"].toInt()];
    const Stack found = step.run(region);
    Tensors gradients{at::Tensor(), at::Tensor(), token[0]};
    for (size_t i = 0; i < found.size(); ++i) {
      const bool used = step.any_given(region.delivers[i].outputs);
      gradients.push_back(used ? found[i].toTensor() : at::Tensor());
    }
    if (context->saved_data["last"].toBool()) step.finish();
    return gradients;
  }
};

struct OutputNode : torch::autograd::Function<OutputNode> {
  static Tensors forward(AutogradContext* context, Step* step, const Stack* outputs,
                         const at::Tensor& /*token*/) {
    Tensors watched, differentiable;
    for (int64_t index : step->plan->kept_outputs) watched.push_back(outputs->at(index).toTensor());
    for (const Plan::Incoming& incoming : step->plan->incoming) {
      const at::Tensor& output = outputs->at(incoming.output).toTensor();
      step->gradient_types.emplace_back(output.sizes().vec(), output.options());
      differentiable.push_back(output.detach());
    }
    for (int64_t index : step->plan->bystanders) {
      differentiable.push_back(outputs->at(index).toTensor().detach());
    }
    context->save_for_backward(watched);
    context->saved_data["step"] = step->capsule();
    context->set_materialize_grads(false);
    return differentiable;
  }

  static Tensors backward(AutogradContext* context, Tensors gradients) {
    Step& step = Step::of(context);
    if (std::exchange(step.spent, true) || at::GradMode::is_enabled()) {
      fail("An export runs one backward pass for each forward pass, without create_graph. ",
           "Add the losses up, and call backward() once.");
    }
    const size_t count = step.plan->incoming.size();
    if (std::any_of(gradients.begin() + count, gradients.end(),
                    std::mem_fn(&at::Tensor::defined))) {
      fail("To fit its budget, this export takes gradients only from its scalar output. ",
           "Export again with a larger budget, or compute the whole loss in the model.");
    }
    for (size_t i = 0; i < count; ++i) {
      const Plan::Incoming& incoming = step.plan->incoming[i];
      const auto& [shape, options] = step.gradient_types[i];
      const Integers strides = dense_strides(shape, incoming.order);
      if (gradients[i].defined()) step.given.push_back(incoming.output);
      step.values[incoming.key] = gradients[i].defined()
                                      ? with_strides(gradients[i], strides)
                                      : at::empty_strided(shape, strides, options).zero_();
    }
    return {at::Tensor(), at::Tensor(), at::empty({0}, step.gradient_types[0].second)};
  }
};

/// Gives the differentiable ones among `outputs` their history. `live` is the step's operands as
/// the caller has them.
inline void join_to_autograd(Step& step, const Stack& live, Stack& outputs) {
  const Plan& plan = *step.plan;
  for (int64_t index : plan.copied) {
    const at::Tensor tensor = step.operands.at(index).toTensor().detach();
    step.operands[index] = copy_with(tensor, tensor.strides(), tensor.device());
  }
  at::Tensor token = outputs.at(plan.incoming.at(0).output).toTensor().new_empty({0});
  for (int64_t number = std::ssize(plan.backward) - 1; number >= 0; --number) {
    Tensors delivered;
    for (const Region::Delivery& delivery : plan.backward[number].delivers) {
      delivered.push_back(live.at(delivery.operand).toTensor());
    }
    token = RegionNode::apply(&step, number, token, at::TensorList(delivered));
  }
  const Tensors joined = OutputNode::apply(&step, &std::as_const(outputs), token);
  auto next = joined.begin();
  for (const Plan::Incoming& incoming : plan.incoming) outputs[incoming.output] = *next++;
  for (int64_t index : plan.bystanders) outputs[index] = *next++;
}

/// `operands` is `live` with each input in its planned layout.
inline Tensors run_step(std::shared_ptr<const Plan> plan, const Stack& live, Stack operands) {
  if (plan->forward_only && at::GradMode::is_enabled()) {
    fail("In eval mode, only the forward pass fits this export's budget. ",
         "Call it under torch::NoGradGuard, or export again with a larger budget.");
  }
  const auto step = c10::make_intrusive<Step>(plan, std::move(operands));
  for (const Plan::Branch& branch : plan->branches) {
    if (step->run(branch.condition).at(0).toTensor().is_nonzero() != branch.outcome) {
      fail("These inputs take another branch through the model than the example did. ",
           "Export again with an example that takes this one.");
    }
  }
  Stack outputs = step->run(plan->forward);
  for (IValue& output : outputs) {
    if (output.isTensor()) output = output.toTensor().detach();
  }
  for (int64_t index : plan->written) {
    const at::Tensor &own = live.at(index).toTensor(), &used = step->operands[index].toTensor();
    if (!own.is_alias_of(used)) own.copy_(used);
  }
  if (at::GradMode::is_enabled() && !plan->backward.empty()) join_to_autograd(*step, live, outputs);
  Tensors returned;
  for (int64_t index : plan->returned) returned.push_back(outputs.at(index).toTensor());
  return returned;
}

}  // namespace autoremat::detail
