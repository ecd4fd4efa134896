// Gives the mock device values. Each CUDA kernel's host code runs as it is, and so allocates what
// it would on a card. Its results are then filled in from the CPU's kernel, or from twins.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <set>

extern "C" {
long mock_computes_large = 1;  // if not, only ids, masks and small tensors get values
long mock_asserts = 0;
}

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stack;
using Values = std::vector<IValue>;

// These make no values, or the preloaded library already does what they need.
const std::set<std::string> kLeftAlone = {"aten::empty",
                                          "aten::empty_strided",
                                          "aten::set_",
                                          "aten::resize_",
                                          "aten::record_stream",
                                          "aten::is_pinned",
                                          "aten::is_set_to",
                                          "aten::_local_scalar_dense",
                                          "aten::_fused_sdp_choice",
                                          "aten::_efficientzerotensor",
                                          "aten::_use_cudnn_ctc_loss",
                                          "aten::_cudnn_rnn",
                                          "aten::_cudnn_rnn_backward",
                                          "aten::_cudnn_rnn_flatten_weight",
                                          "aten::_cudnn_init_dropout_state"};

// Whether an enclosing operator is going to fill in the results.
thread_local bool nested = false;

struct Nesting {
  bool before = std::exchange(nested, true);
  ~Nesting() { nested = before; }
};

// Hides the work on the CPU from autograd, autocast and dispatch modes.
struct Unobserved {
  c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::autocast_dispatch_keyset | c10::python_ks};
  at::NoGradGuard no_grad;
};

// The same memory as a CPU tensor. The const pointer leaves a copy-on-write mark in place.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  auto storage = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  return at::from_blob(storage + tensor.storage_offset() * tensor.itemsize(), tensor.sizes(),
                       tensor.strides(), options);
}

IValue for_cpu(const IValue& argument, bool copy) {
  auto convert = [&](const Tensor& tensor) {
    return copy && tensor.defined() ? on_host(tensor).clone() : on_host(tensor);
  };
  if (argument.isTensor()) return convert(argument.toTensor());
  if (argument.isTensorList()) return c10::fmap(argument.toTensorVector(), convert);
  if (argument.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> converted;
    for (std::optional<Tensor> each : argument.toOptionalTensorList())
      converted.push_back(each && each->defined() ? std::optional(convert(*each)) : std::nullopt);
    return converted;
  }
  if (argument.isDevice()) return c10::Device(at::kCPU);
  return argument.isGenerator() ? IValue() : argument;
}

void fill(const IValue& target, const IValue& source) {
  if (target.isTensorList() && source.isTensorList()) {
    auto targets = target.toTensorVector(), sources = source.toTensorVector();
    for (size_t i = 0; i < targets.size(); i++) fill(targets[i], sources[i]);
  }
  if (!target.isTensor() || !source.isTensor()) return;
  const Tensor &to = target.toTensor(), &from = source.toTensor();
  if (!to.defined() || !from.defined() || !to.numel() || to.numel() != from.numel()) return;
  Unobserved guard;
  if (to.is_cuda()) to.storage().mutable_data();  // a write ends any copy-on-write sharing
  on_host(to).copy_(from.reshape(to.sizes()));
}

bool is_large(const IValue& argument) {
  if (argument.isTensorList())
    return std::ranges::any_of(argument.toTensorVector(),
                               [](const Tensor& each) { return is_large(each); });
  if (!argument.isTensor() || !argument.toTensor().defined()) return false;
  const Tensor& tensor = argument.toTensor();
  return tensor.numel() > (tensor.is_floating_point() ? 1 << 12 : 1 << 17);
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

c10::Device device_of(const Values& arguments) {
  for (auto& each : arguments) {
    if (each.isDevice() && each.toDevice().has_index()) return each.toDevice();
    if (each.isTensor() && each.toTensor().defined() && each.toTensor().is_cuda())
      return each.toTensor().device();
  }
  return {at::kCUDA,
          at::globalContext().getAcceleratorHooksInterface(at::kCUDA).getCurrentDevice()};
}

// While it lives, what the CPU draws depends on the seed and the offset of CUDA's generator alone.
struct PhiloxDraws {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor state = cpu.get_state();

  explicit PhiloxDraws(const Values& arguments) {
    auto given = std::ranges::find_if(arguments, &IValue::isGenerator);
    auto cuda = given != arguments.end()
                    ? given->toGenerator()
                    : at::globalContext().defaultGenerator(device_of(arguments));
    cpu.set_current_seed(cuda.current_seed() * 1000003 + cuda.get_offset());
  }
  ~PhiloxDraws() { cpu.set_state(state); }
};

// One call on the CPU. It writes only to copies of its arguments.
struct CpuCall {
  Values arguments, results;
  std::string failure;

  CpuCall(const OperatorHandle& op, const Values& on_cuda) {
    Unobserved guard;
    auto& schema = op.schema();
    for (size_t i = 0; i < on_cuda.size(); i++)
      arguments.push_back(for_cpu(on_cuda[i], is_written(schema.arguments()[i])));
    std::optional<PhiloxDraws> draws;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace(on_cuda);
    auto twin = c10::Dispatcher::singleton().findSchema(
        {"mock::" + schema.name().substr(strlen("aten::")), schema.overload_name()});
    results = arguments;
    try {
      twin.value_or(op).callBoxed(&results);
    } catch (const std::exception& error) {
      failure = error.what();
    }
  }
};

class WithValues : public c10::OperatorKernel {
 public:
  explicit WithValues(c10::SafeKernelFunction cuda) : cuda_(std::move(cuda)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto& name = op.schema().name();
    Values arguments(stack->end() - op.schema().arguments().size(), stack->end());
    bool idle = nested || (!mock_computes_large && std::ranges::any_of(arguments, is_large));
    if (idle && name != "aten::nonzero") {
      arguments.clear();  // so that the kernel holds the only references, as on a card
      return cuda_.callBoxed(op, keys, stack);
    }
    Nesting nesting;
    CpuCall cpu(op, arguments);
    bool sized_by_data = op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index";
    if (sized_by_data && cpu.failure.empty()) return push_copies(arguments, cpu, stack);
    cuda_.callBoxed(op, keys, stack);
    if (cpu.failure.empty()) return fill_results(op.schema(), arguments, cpu, stack);
    mock_asserts++;  // the host code has accepted what the CPU's kernel rejects
    fprintf(stderr, "MOCK: a device-side assert in %s: %.140s\n", name.c_str(),
            cpu.failure.c_str());
  }

 private:
  // In the place of host code that would read a count back from a kernel that never ran.
  static void push_copies(const Values& arguments, const CpuCall& cpu, Stack* stack) {
    stack->resize(stack->size() - arguments.size());
    for (auto& each : cpu.results) {
      const Tensor& result = each.toTensor();
      stack->push_back(at::empty(result.sizes(), result.options().device(device_of(arguments))));
      fill(stack->back(), result);
    }
  }

  static void fill_results(const c10::FunctionSchema& schema, const Values& arguments,
                           const CpuCall& cpu, Stack* stack) {
    for (size_t i = 0; i < arguments.size(); i++) {
      if (is_written(schema.arguments()[i])) fill(arguments[i], cpu.arguments[i]);
    }
    auto results = stack->end() - schema.returns().size();
    for (size_t i = 0; i < std::min(schema.returns().size(), cpu.results.size()); i++) {
      if (results[i].isBool()) {
        results[i] = cpu.results[i];
      } else if (!schema.returns()[i].alias_info()) {
        fill(results[i], cpu.results[i]);
      }
    }
  }

  c10::SafeKernelFunction cuda_;
};

bool computes(const OperatorHandle& op) {
  auto& schema = op.schema();
  if (!schema.name().starts_with("aten::") || kLeftAlone.contains(schema.name())) return false;
  auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !is_written(result);
  };
  bool copies = schema.name() == "aten::copy_" && schema.overload_name().empty();
  return (copies || op.hasKernelForDispatchKey(DispatchKey::CUDA)) &&
         std::ranges::none_of(schema.returns(), is_view);
}

}  // namespace

extern "C" void mock_install() {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto library =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& name : dispatcher.getAllOpNames()) {
    if (auto op = dispatcher.findSchema(name); op && computes(*op)) {
      auto kernel =
          std::make_unique<WithValues>(op->getComputedKernelForDispatchKey(DispatchKey::CUDA));
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    }
  }
}
