// Reads and writes .safetensors files: a length, a JSON header, and contiguous little-endian data.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>

#include "json.h"

namespace autoremat {

using NamedTensors = std::map<std::string, at::Tensor>;

namespace detail {

struct Dtype {
  at::ScalarType type;
  std::string_view name;  ///< As in Python, after `torch.`.
  std::string_view code;  ///< As in a safetensors header.
};

inline constexpr Dtype kDtypes[] = {
    {at::kDouble, "float64", "F64"},
    {at::kFloat, "float32", "F32"},
    {at::kHalf, "float16", "F16"},
    {at::kBFloat16, "bfloat16", "BF16"},
    {at::kFloat8_e4m3fn, "float8_e4m3fn", "F8_E4M3"},
    {at::kFloat8_e5m2, "float8_e5m2", "F8_E5M2"},
    {at::kLong, "int64", "I64"},
    {at::kInt, "int32", "I32"},
    {at::kShort, "int16", "I16"},
    {at::kChar, "int8", "I8"},
    {at::kUInt64, "uint64", "U64"},
    {at::kUInt32, "uint32", "U32"},
    {at::kUInt16, "uint16", "U16"},
    {at::kByte, "uint8", "U8"},
    {at::kBool, "bool", "BOOL"},
};

template <typename Field>
const Dtype& dtype_by(Field Dtype::* field, const std::type_identity_t<Field>& wanted) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.*field == wanted) return dtype;
  }
  fail("An export cannot hold tensors of the type ", wanted, ".");
}

inline std::ifstream open_to_read(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) fail("Cannot read the file ", path, ".");
  return file;
}

inline std::string safetensors_header(const std::vector<std::pair<std::string, at::Tensor>>& all) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  size_t offset = 0;
  for (const auto& [name, tensor] : all) {
    header += "," + json_quoted(name) + R"(:{"dtype":)";
    header += json_quoted(dtype_by(&Dtype::type, tensor.scalar_type()).code) + R"(,"shape":[)";
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      header += (dim ? "," : "") + std::to_string(tensor.size(dim));
    }
    header += R"(],"data_offsets":[)" + std::to_string(offset) + ",";
    header += std::to_string(offset += tensor.nbytes()) + "]}";
  }
  header += '}';
  return header.append(-header.size() % 8, ' ');
}

}  // namespace detail

/// The tensors in a file, on the CPU.
inline NamedTensors load_tensors(const std::filesystem::path& path) {
  using namespace detail;
  std::ifstream file = open_to_read(path);
  const uint64_t file_bytes = std::filesystem::file_size(path);
  auto require = [&](bool valid) {
    if (!valid || !file) fail(path, " is cut short, or is no safetensors file.");
  };
  uint64_t header_bytes = 0;
  file.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes);
  require(header_bytes <= file_bytes);
  std::string text(header_bytes, ' ');
  file.read(text.data(), static_cast<std::streamsize>(header_bytes));
  require(true);

  const Json header = JsonParser::parse(text, path.string());
  NamedTensors tensors;
  for (const std::string& name : header.keys) {
    if (name == "__metadata__") continue;
    const Json& entry = header[name];
    const auto type = dtype_by(&Dtype::code, entry["dtype"].text).type;
    const auto span = entry["data_offsets"].integers();
    at::Tensor tensor = tensors[name] = at::empty(entry["shape"].integers(), at::dtype(type));
    require(span.size() == 2 && span[1] - span[0] == static_cast<int64_t>(tensor.nbytes()));
    file.seekg(static_cast<std::streamoff>(sizeof header_bytes + header_bytes) + span[0]);
    file.read(static_cast<char*>(tensor.data_ptr()), span[1] - span[0]);
    require(true);
  }
  return tensors;
}

/// Replaces the file in one step, so that a crash never leaves half of it.
inline void save_tensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  std::vector<std::pair<std::string, at::Tensor>> widest_first(tensors.begin(), tensors.end());
  std::stable_sort(widest_first.begin(), widest_first.end(), [](const auto& a, const auto& b) {
    return a.second.itemsize() > b.second.itemsize();  // keeps each one aligned
  });
  const std::string header = detail::safetensors_header(widest_first);
  const uint64_t header_bytes = header.size();

  auto draft = std::filesystem::path(path) += "." + std::to_string(std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes) << header;
  for (const auto& [name, tensor] : widest_first) {
    const at::Tensor data = tensor.detach().cpu().contiguous();
    file.write(static_cast<const char*>(data.const_data_ptr()), data.nbytes());
  }
  file.close();
  std::error_code error;
  if (file) std::filesystem::rename(draft, path, error);
  if (!file || error) {
    std::filesystem::remove(draft, error);
    detail::fail("Cannot write the file ", path, ".");
  }
}

}  // namespace autoremat
