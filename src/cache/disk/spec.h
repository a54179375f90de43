#pragma once

#include <cstdint>
#include <string>

namespace ampflash {

// python/ampflash/specs/engine.py explains the fields.
struct DiskCacheSpec {
  std::string folder;
  int64_t limit_bytes = 0;
  std::string identity;
  int min_tokens = 0;
  int urgent_tokens = 0;
  int64_t bytes_per_hour = 0;
  int64_t urgent_bytes_per_hour = 0;
};

struct DiskStats {
  bool busy = false;       // files are being written, or are about to be
  int64_t used_bytes = 0;  // the cache's size, including the files of other models in the same folder
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
  int64_t loaded_tokens = 0;  // prompt tokens that were read from disk instead of being prefilled
  std::string problem;        // the latest failure to read or write; empty if there has been none
};

}  // namespace ampflash
