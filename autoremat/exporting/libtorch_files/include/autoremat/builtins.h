// What a program calls besides operators. Each does what its namesake in Python does.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/stack.h>

#include <cmath>
#include <unordered_map>

#include "random.h"

namespace autoremat::detail {

using c10::IValue;
using torch::jit::Stack;
using Builtin = IValue (*)(const Stack&);

/// Tensors and random states on their way from one region to a later one.
struct Kept : torch::CustomClassHolder {
  std::unordered_map<std::string, IValue> values;
  std::vector<int64_t> given;  ///< The outputs that the backward pass has gradients for.

  bool any_given(const std::vector<int64_t>& outputs) const {
    return std::ranges::find_first_of(given, outputs) != given.end();
  }

  static Kept& in(const IValue& capsule) { return static_cast<Kept&>(*capsule.toCapsule()); }
};

inline double real(const IValue& number) { return number.toScalar().toDouble(); }

inline int64_t floor_divide(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <typename Operation>
IValue arithmetic(const Stack& x) {
  if (x[0].isInt() && x[1].isInt()) return Operation()(x[0].toInt(), x[1].toInt());
  return Operation()(real(x[0]), real(x[1]));
}

inline IValue power(const Stack& x) {
  const double result = std::pow(real(x[0]), real(x[1]));
  const bool whole = x[0].isInt() && x[1].isInt() && x[1].toInt() >= 0;
  return whole ? IValue(static_cast<int64_t>(std::llround(result))) : IValue(result);
}

inline IValue get_item(const Stack& x) {
  if (x[0].isCapsule()) return Kept::in(x[0]).values.at(x[1].toStringRef());
  return x[0].isTuple() ? x[0].toTupleRef().elements()[x[1].toInt()]
                        : x[0].toListRef().at(x[1].toInt());
}

inline IValue pop(const Stack& x) {
  IValue value = get_item(x);
  Kept::in(x[0]).values.erase(x[1].toStringRef());
  return value;
}

inline IValue zero_if_unused(const Stack& x) {
  std::vector<int64_t> outputs;
  for (const IValue& output : x[2].toTupleRef().elements()) outputs.push_back(output.toInt());
  if (!Kept::in(x[1]).any_given(outputs)) x[0].toTensor().zero_();
  return {};
}

inline const std::unordered_map<std::string, Builtin>& builtins() {
  using X = const Stack&;
  static const std::unordered_map<std::string, Builtin> table = {
      {"getitem", get_item},
      {"pop", pop},
      {"setitem", [](X x) { return Kept::in(x[0]).values[x[1].toStringRef()] = x[2]; }},
      {"zero_if_unused", zero_if_unused},
      {"storage_offset", [](X x) { return IValue(x[0].toTensor().storage_offset()); }},
      {"get_random_state", [](X x) { return IValue(copy_of(default_generator(x[0].toDevice()))); }},
      {"set_random_state",
       [](X x) {
         set_state(default_generator(x[0].toDevice()), x[1].toGenerator());
         return IValue();
       }},
      {"add", arithmetic<std::plus<>>},
      {"mul", arithmetic<std::multiplies<>>},
      {"eq", arithmetic<std::equal_to<>>},
      {"ne", arithmetic<std::not_equal_to<>>},
      {"lt", arithmetic<std::less<>>},
      {"le", arithmetic<std::less_equal<>>},
      {"gt", arithmetic<std::greater<>>},
      {"ge", arithmetic<std::greater_equal<>>},
      {"pow", power},
      {"max", [](X x) { return x[real(x[1]) > real(x[0])]; }},
      {"min", [](X x) { return x[real(x[1]) < real(x[0])]; }},
      {"floordiv", [](X x) { return IValue(floor_divide(x[0].toInt(), x[1].toInt())); }},
      {"mod",
       [](X x) {
         const int64_t a = x[0].toInt(), b = x[1].toInt();
         return IValue(a - b * floor_divide(a, b));
       }},
      {"truediv", [](X x) { return IValue(real(x[0]) / real(x[1])); }},
      {"float", [](X x) { return IValue(real(x[0])); }},
      {"sqrt", [](X x) { return IValue(std::sqrt(real(x[0]))); }},
      {"log", [](X x) { return IValue(std::log(real(x[0]))); }},
      {"trunc", [](X x) { return IValue(static_cast<int64_t>(real(x[0]))); }},
      {"floor", [](X x) { return IValue(static_cast<int64_t>(std::floor(real(x[0])))); }},
      {"ceil", [](X x) { return IValue(static_cast<int64_t>(std::ceil(real(x[0])))); }},
  };
  return table;
}

}  // namespace autoremat::detail
