// Runs the straight-line functions of program.json on PyTorch's boxed dispatcher.
//
// Names, operators and constant arguments are all resolved when a function is loaded.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <limits>
#include <memory>
#include <optional>

#include "builtins.h"
#include "safetensors.h"

namespace autoremat::detail {

/// A number, a string or null as itself, and any other constant as `{"kind": "name"}`.
inline IValue constant(const Json& json) {
  using Kind = Json::Kind;
  if (json.kind == Kind::null) return {};
  if (json.kind == Kind::boolean) return json.integer != 0;
  if (json.kind == Kind::integer) return json.integer;
  if (json.kind == Kind::real) return json.real;
  if (json.kind == Kind::string) return json.text;
  if (const Json* name = json.find("dtype")) return dtype_by(&Dtype::name, name->text).type;
  if (const Json* name = json.find("device")) return at::Device(name->text);
  static const std::unordered_map<std::string, IValue> named = {
      {"inf", std::numeric_limits<double>::infinity()},
      {"-inf", -std::numeric_limits<double>::infinity()},
      {"nan", std::numeric_limits<double>::quiet_NaN()},
      {"strided", at::kStrided},
      {"contiguous_format", at::MemoryFormat::Contiguous},
      {"preserve_format", at::MemoryFormat::Preserve},
      {"channels_last", at::MemoryFormat::ChannelsLast},
      {"channels_last_3d", at::MemoryFormat::ChannelsLast3d},
  };
  return named.at(json["constant"].text);
}

/// The value as an argument of this type, converted as Python's bindings would convert it.
inline IValue converted(IValue value, const c10::TypePtr& type) {
  if (value.isNone()) return type->kind() == c10::TypeKind::TensorType ? at::Tensor() : value;
  if (const auto* optional = type->castRaw<c10::OptionalType>()) {
    return converted(std::move(value), optional->getElementType());
  }
  if (const auto* listed = type->castRaw<c10::ListType>(); listed && value.isTuple()) {
    c10::impl::GenericList list(listed->getElementType());
    for (const IValue& item : value.toTupleRef().elements()) {
      list.push_back(converted(item, listed->getElementType()));
    }
    return list;
  }
  if (type->kind() == c10::TypeKind::TensorType && value.isScalar()) {
    return at::native::wrapped_scalar_tensor(value.toScalar());  // so as not to promote types
  }
  return type->kind() == c10::TypeKind::FloatType ? real(value) : value;
}

using Slots = std::unordered_map<std::string, size_t>;

/// A constant, a variable, or a list with variables in it.
class Operand {
 public:
  /// `type` is null for the operands of builtins, which take values as they come.
  Operand(const Json& json, const Slots& slots, c10::TypePtr type = nullptr)
      : type_(std::move(type)) {
    if (const Json* name = json.find("variable")) {
      slot_ = slots.at(name->text);
    } else if (json.kind == Json::Kind::array) {
      items_.emplace();
      for (const Json& item : json.items) items_->emplace_back(item, slots);
      if (std::ranges::all_of(*items_, &Operand::is_constant)) *this = Operand(in({}));
    } else {
      constant_ = typed(constant(json));
    }
  }

  explicit Operand(IValue value) : constant_(std::move(value)) {}

  IValue in(const Stack& frame) const {
    if (slot_) return typed(frame[*slot_]);
    if (!items_) return constant_;
    Stack values;
    for (const Operand& item : *items_) values.push_back(item.in(frame));
    return typed(c10::ivalue::Tuple::create(std::move(values)));
  }

 private:
  bool is_constant() const { return !slot_ && !items_; }

  IValue typed(IValue value) const { return type_ ? converted(std::move(value), type_) : value; }

  IValue constant_;
  std::optional<size_t> slot_;
  std::optional<std::vector<Operand>> items_;
  c10::TypePtr type_;
};

class Function;
using Functions = std::unordered_map<std::string, std::shared_ptr<const Function>>;

class Function {
 public:
  /// `earlier` holds the bodies of this function's loops.
  Function(const Json& json, const Functions& earlier) {
    Slots slots;
    for (const Json& name : json["parameters"].items) slots.emplace(name.text, slots.size());
    for (const Json& call : json["calls"].items) calls_.push_back(load(call, slots, earlier));
    for (const Json& result : json["results"].items) results_.emplace_back(result, slots);
    frame_size_ = slots.size();
  }

  Stack operator()(Stack frame) const {
    frame.resize(frame_size_);
    for (const Call& call : calls_) {
      Stack arguments;
      arguments.reserve(call.operands.size());
      for (const Operand& operand : call.operands) arguments.push_back(operand.in(frame));
      IValue result = run_naming_errors(call, std::move(arguments));
      if (call.result) frame[*call.result] = std::move(result);
      for (size_t slot : call.frees) frame[slot] = IValue();
    }
    Stack results;
    for (const Operand& result : results_) results.push_back(result.in(frame));
    return results;
  }

 private:
  struct Call {
    std::optional<c10::OperatorHandle> op;  // one of these three is set
    Builtin builtin = nullptr;
    std::shared_ptr<const Function> body;
    std::vector<Operand> operands;
    std::optional<size_t> result;
    std::vector<size_t> frees;
    std::string label;
  };

  static Call load(const Json& json, Slots& slots, const Functions& earlier) {
    Call call;
    const std::string& name = json["op"].text;
    const Json* place = json.find("place");
    call.label = place ? name + " in " + place->text : name;
    if (name.find("::") != std::string::npos) {
      call.op = find_operator(name, call.label);
      call.operands = by_schema(json, call.op->schema(), slots, call.label);
    } else {
      if (name == "for_chunks") call.body = earlier.at(json["body"].text);
      if (!call.body) call.builtin = builtins().at(name);
      for (const Json& operand : json["args"].items) call.operands.emplace_back(operand, slots);
    }
    if (const Json* result = json.find("result")) {
      call.result = slots.emplace(result->text, slots.size()).first->second;
    }
    if (const Json* frees = json.find("frees")) {
      for (const Json& variable : frees->items) call.frees.push_back(slots.at(variable.text));
    }
    return call;
  }

  static c10::OperatorHandle find_operator(const std::string& name, const std::string& label) {
    const size_t dot = name.find('.');
    const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
    if (auto op = c10::Dispatcher::singleton().findSchema({name.substr(0, dot), overload}))
      return *op;
    fail("This program lacks the operator ", label, ". Link the library that defines it.");
  }

  static std::vector<Operand> by_schema(const Json& json, const c10::FunctionSchema& schema,
                                        const Slots& slots, const std::string& label) {
    const std::vector<Json>& args = json["args"].items;
    const Json* kwargs = json.find("kwargs");
    std::vector<Operand> operands;
    for (const c10::Argument& declared : schema.arguments()) {
      const Json* given = operands.size() < args.size() ? &args[operands.size()]
                          : kwargs                      ? kwargs->find(declared.name())
                                                        : nullptr;
      if (given) {
        operands.emplace_back(*given, slots, declared.type());
      } else if (declared.default_value()) {
        operands.emplace_back(*declared.default_value());
      } else {
        fail(label, " takes the argument `", declared.name(), "` in this version of libtorch. ",
             "Export again with the same version of PyTorch.");
      }
    }
    return operands;
  }

  static IValue run_naming_errors(const Call& call, Stack arguments) {
    if (call.body) return for_chunks(*call.body, std::move(arguments));
    try {
      if (call.builtin) return call.builtin(arguments);
      call.op->callBoxed(arguments);
      if (arguments.size() == 1) return std::move(arguments[0]);
      return c10::ivalue::Tuple::create(std::move(arguments));
    } catch (c10::Error& error) {
      error.add_context("raised by " + call.label);
      throw;
    } catch (const std::exception& error) {
      fail(error.what(), " (raised by ", call.label, ")");
    }
  }

  /// Takes `(rows, chunks, operands...)`, and calls `body(start, chunk_rows, operands...)`.
  static IValue for_chunks(const Function& body, Stack arguments) {
    const int64_t rows = arguments[0].toInt(), chunks = arguments[1].toInt();
    const int64_t chunk_rows = std::max<int64_t>(1, (rows + chunks - 1) / chunks);
    for (int64_t start = 0; start < rows; start += chunk_rows) {
      arguments[0] = start;
      arguments[1] = std::min(chunk_rows, rows - start);
      body(arguments);
    }
    return {};
  }

  std::vector<Call> calls_;
  std::vector<Operand> results_;
  size_t frame_size_ = 0;
};

}  // namespace autoremat::detail
