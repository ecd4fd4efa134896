// Finds out what a function changes besides its result, so that it can run again and change
// nothing.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>

#include "random.h"

namespace autoremat::detail {

/// The earlier states of the tensors that a function wrote to and of the generators it drew from.
class Effects {
 public:
  void remember(const at::Tensor& tensor) {
    auto same = [&](const auto& known) { return known.first.is_set_to(tensor); };
    if (std::ranges::any_of(tensors_, same)) return;
    const at::Tensor data = tensor.variable_data();  // writes to this leave the version alone
    tensors_.emplace_back(data, data.clone());
  }

  void remember(const at::Generator& generator) {
    auto same = [&](const auto& known) { return known.first == generator; };
    if (std::ranges::none_of(generators_, same))
      generators_.emplace_back(generator, copy_of(generator));
  }

  /// The present states of the same tensors and generators.
  Effects now() const {
    Effects present;
    for (const auto& [tensor, state] : tensors_) present.remember(tensor);
    for (const auto& [generator, state] : generators_) present.remember(generator);
    return present;
  }

  /// Goes backwards, so that of two views of one tensor the earlier state prevails.
  void restore() const {
    for (auto each = tensors_.rbegin(); each != tensors_.rend(); ++each)
      each->first.copy_(each->second);
    for (const auto& [generator, state] : generators_) set_state(generator, state);
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
  std::vector<std::pair<at::Generator, at::Generator>> generators_;
};

/// While it lives, it adds to `effects` whatever this thread's operators are about to change.
class EffectWatcher {
 public:
  explicit EffectWatcher(Effects& effects)
      : effects_(effects), outer_(std::exchange(innermost(), this)) {
    static const torch::Library registration = [] {
      torch::Library library(torch::Library::IMPL, "_", kMode, __FILE__, __LINE__);
      library.fallback(torch::CppFunction::makeFromBoxedFunction<&watch>());
      return library;
    }();
    effects.remember(default_generator(at::kCPU));
  }

  EffectWatcher(const EffectWatcher&) = delete;
  EffectWatcher& operator=(const EffectWatcher&) = delete;
  ~EffectWatcher() { innermost() = outer_; }

  /// Whether an operator overwrote an earlier tensor that has a history, which cannot be undone.
  bool overwrote_history() const { return overwrote_history_; }

 private:
  // The one dispatch key for modes that PyTorch leaves free. A RecordFunction callback would need
  // none, but cannot read an operator's inputs in a program that is built without NDEBUG.
  static constexpr auto kMode = c10::DispatchKey::TESTING_ONLY_GenericMode;

  static EffectWatcher*& innermost() {
    thread_local EffectWatcher* watcher = nullptr;
    return watcher;
  }

  template <typename Visit>
  static void for_tensors(const c10::IValue& value, Visit visit) {
    if (value.isTensor() && value.toTensor().has_storage()) visit(value.toTensor());
    if (!value.isTensorList()) return;
    for (const c10::IValue& item : value.toListRef()) for_tensors(item, visit);
  }

  static const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  /// The normalizations update their statistics without declaring it.
  static bool is_written(const c10::Argument& argument) {
    const c10::AliasInfo* alias = argument.alias_info();
    return (alias && alias->isWrite()) || argument.name() == "running_mean" ||
           argument.name() == "running_var";
  }

  /// Sees the operators that the function calls itself, and not those that they call in turn.
  static void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard unwatched(kMode);
    const std::vector<c10::Argument>& declared = op.schema().arguments();
    std::vector<const c10::StorageImpl*> read;
    for (size_t i = 0; i < declared.size(); ++i) {
      const c10::IValue& input = torch::jit::peek(*stack, i, declared.size());
      for_tensors(input, [&](const at::Tensor& tensor) { read.push_back(storage_of(tensor)); });
      for (auto* watcher = innermost(); watcher; watcher = watcher->outer_) {
        watcher->before(input, is_written(declared[i]));
      }
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kMode), stack);
    for (const c10::IValue& output : torch::jit::last(*stack, op.schema().returns().size())) {
      for_tensors(output, [&](const at::Tensor& tensor) {
        if (std::ranges::count(read, storage_of(tensor))) return;
        for (auto* watcher = innermost(); watcher; watcher = watcher->outer_) {
          watcher->made_.emplace(storage_of(tensor), tensor.storage().getWeakStorageImpl());
        }
      });
    }
  }

  void before(const c10::IValue& input, bool written) {
    if (input.isGenerator()) effects_.remember(input.toGenerator());
    if (input.isDevice()) may_draw_on(input.toDevice());
    for_tensors(input, [&](const at::Tensor& tensor) {
      may_draw_on(tensor.device());
      if (!written || made_.contains(storage_of(tensor))) return;
      overwrote_history_ |= tensor.requires_grad() && at::GradMode::is_enabled();
      effects_.remember(tensor);
    });
  }

  void may_draw_on(at::Device device) {
    if (!device.is_cpu() && !device.is_meta()) effects_.remember(default_generator(device));
  }

  Effects& effects_;
  EffectWatcher* outer_;
  c10::impl::IncludeDispatchKeyGuard watching_{kMode};
  /// The weak references free the data, but keep each address from being used again.
  std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> made_;
  bool overwrote_history_ = false;
};

}  // namespace autoremat::detail
