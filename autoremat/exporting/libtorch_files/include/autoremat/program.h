// The contents of program.json.
//
// Regions refer to operands by their place in one list: the batch size, the inputs, the weights.
#pragma once

#include "function.h"

namespace autoremat::detail {

inline constexpr int64_t kNewestVersion = 1;

using Integers = std::vector<int64_t>;

/// What an input or a weight must be like.
struct TensorSpec {
  static constexpr int64_t kBatch = -1;

  explicit TensorSpec(const Json& json)
      : name(json["name"].text),
        dtype(dtype_by(&Dtype::name, json["dtype"].text).type),
        device(json["device"].text),
        trainable(json["trainable"].integer) {
    for (const Json& size : json["shape"].items) {
      shape.push_back(size.kind == Json::Kind::integer ? size.integer : kBatch);
    }
  }

  Integers shape_at(int64_t batch) const {
    Integers sizes = shape;
    std::ranges::replace(sizes, kBatch, batch);
    return sizes;
  }

  std::string name;
  Integers shape;
  at::ScalarType dtype;
  at::Device device;
  bool trainable;
};

struct InputSpec : TensorSpec {
  explicit InputSpec(const Json& json)
      : TensorSpec(json), order(json["order"].integers()), reader(json["reader"].text) {}

  Integers order;      ///< Its dimensions, from the outermost in memory to the innermost.
  std::string reader;  ///< The first op that reads it, and that op's module.
};

struct WeightSpec : TensorSpec {
  explicit WeightSpec(const Json& json)
      : TensorSpec(json), kind(json["kind"].text), strides(json["strides"].integers()) {
    for (const Json& alias : json["aliases"].items) aliases.push_back(alias.text);
  }

  std::string kind;  ///< "parameter", "buffer", or "constant" if it is no part of the state.
  Integers strides;
  std::vector<std::string> aliases;  ///< The further names of a tied weight.
};

/// A mode and the batch sizes in it.
struct Scope {
  explicit Scope(const Json& json) {
    for (const Json& mode : json["modes"].items) modes.push_back(mode.text);
    for (const Json& range : json["batches"].items) batches.push_back(range.integers());
  }

  bool covers(const std::string& mode, int64_t batch) const {
    auto holds = [&](const Integers& range) {
      return range.at(0) <= batch && batch <= range.at(1);
    };
    return std::ranges::count(modes, mode) && std::ranges::any_of(batches, holds);
  }

  std::vector<std::string> modes;
  std::vector<Integers> batches;
};

/// Calls that could not be exported.
struct Gap : Scope {
  explicit Gap(const Json& json) : Scope(json), reason(json["reason"].text) {}

  std::string reason;
};

struct Region {
  /// A gradient that the region returns, and the outputs from which it flows.
  struct Delivery {
    int64_t operand;
    Integers outputs;
  };

  Region(const Json& json, const Functions& functions)
      : function(functions.at(json["function"].text)), reads(json["reads"].integers()) {
    for (const Json& each : json["delivers"].items) {
      delivers.push_back({each["operand"].integer, each["outputs"].integers()});
    }
  }

  std::shared_ptr<const Function> function;
  Integers reads;
  std::vector<Delivery> delivers;
};

struct Plan : Scope {
  /// The gradient of a differentiable output: where the regions look for it, and in what layout.
  struct Incoming {
    int64_t output;
    std::string key;
    Integers order;
  };

  /// A branch on data, which must go as it went for the example.
  struct Branch {
    Region condition;
    bool outcome;
  };

  explicit Plan(const Json& json) : Plan(json, load_functions(json["functions"])) {}

  Region forward;
  std::vector<Region> backward;
  bool forward_only;  ///< Whether the backward pass was left out, for want of room.
  int64_t threads;    ///< The CPU threads that the plan has room for, or 0 on another device.
  std::vector<Incoming> incoming;
  std::vector<Branch> branches;
  Integers returned;      ///< The outputs that the caller gets, in order.
  Integers bystanders;    ///< The differentiable outputs from which no gradient may flow.
  Integers kept_outputs;  ///< The outputs that the backward pass reads.
  Integers copied;        ///< The operands that the backward pass reads from copies.
  Integers written;       ///< The operands that the forward pass changes.

 private:
  Plan(const Json& json, const Functions& functions)
      : Scope(json),
        forward(json["forward"], functions),
        forward_only(json["forward_only"].integer),
        threads(json["threads"].integer),
        returned(json["returned"].integers()),
        bystanders(json["bystanders"].integers()),
        kept_outputs(json["kept_outputs"].integers()),
        copied(json["copied"].integers()),
        written(json["written"].integers()) {
    for (const Json& region : json["backward"].items) backward.emplace_back(region, functions);
    for (const Json& each : json["incoming"].items) {
      incoming.push_back({each["output"].integer, each["key"].text, each["order"].integers()});
    }
    for (const Json& each : json["branches"].items) {
      branches.push_back({Region(each, functions), each["outcome"].integer != 0});
    }
  }

  static Functions load_functions(const Json& json) {
    Functions functions;
    for (const Json& each : json.items) {
      functions[each["name"].text] = std::make_shared<const Function>(each, functions);
    }
    return functions;
  }
};

struct Program {
  static Program load(const std::filesystem::path& path) {
    std::ostringstream text;
    text << open_to_read(path).rdbuf();
    const Json json = JsonParser::parse(text.str(), path.string());
    if (const int64_t version = json["version"].integer; version > kNewestVersion) {
      fail(path, " has version ", version, ", and this header reads up to version ", kNewestVersion,
           ". Build with the header that came with the export.");
    }
    try {
      return Program(json);
    } catch (const std::out_of_range&) {
      fail(path, " is damaged: it uses a name that it does not define.");
    }
  }

  const Plan& plan_for(const std::string& mode, int64_t batch) const {
    for (const Plan& plan : plans) {
      if (plan.covers(mode, batch)) return plan;
    }
    for (const Gap& gap : gaps) {
      if (gap.covers(mode, batch)) {
        fail("A batch of ", batch, " could not be exported in ", mode, " mode: ", gap.reason);
      }
    }
    fail("The batch has ", batch, " samples, and this export was planned for 1 to ", batch_size,
         ". Split the batch, or export again with a larger example.");
  }

  std::string model;
  int64_t budget_bytes, batch_size;
  std::vector<InputSpec> inputs;
  std::vector<WeightSpec> weights;
  std::vector<Plan> plans;
  std::vector<Gap> gaps;

 private:
  explicit Program(const Json& json)
      : model(json["model"].text),
        budget_bytes(json["budget_bytes"].integer),
        batch_size(json["batch_size"].integer) {
    for (const Json& each : json["inputs"].items) inputs.emplace_back(each);
    for (const Json& each : json["weights"].items) weights.emplace_back(each);
    for (const Json& each : json["plans"].items) plans.emplace_back(each);
    for (const Json& each : json["gaps"].items) gaps.emplace_back(each);
  }
};

}  // namespace autoremat::detail
