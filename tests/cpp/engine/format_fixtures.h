// Access to the safetensors files in tests/formats.
#pragma once

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/errors.h"
#include "weights/checkpoint.h"

namespace ampflash::testing {

inline std::string fixture_path(const std::string& name) {
  return std::filesystem::path(__FILE__).parent_path() / "../../formats" / (name + ".safetensors");
}

// Reads the headers that the safetensors library writes: "name":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]}
inline std::vector<StoredTensor> list_tensors(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  int64_t length = 0;
  if (!file.read(reinterpret_cast<char*>(&length), sizeof(length))) throw Error(concat("cannot read ", path));
  std::string header(length, ' ');
  file.read(header.data(), length);
  std::ranges::replace_if(header, [](char c) { return std::strchr("\":{}[],", c) != nullptr; }, ' ');
  std::istringstream words(header);
  std::vector<StoredTensor> tensors;
  for (std::string previous, word; words >> word; previous = word) {
    if (word != "dtype") continue;
    StoredTensor& tensor = tensors.emplace_back(previous, path);
    words >> tensor.dtype >> word;
    while (words >> word && word != "data_offsets") tensor.shape.push_back(std::stoll(word));
    words >> tensor.offset;
    tensor.offset += length + 8;
  }
  return tensors;
}

}  // namespace ampflash::testing
