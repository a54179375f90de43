#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "core/no_copy.h"

namespace ampflash {

// A memory-mapped weights file. Detects when another program truncates or overwrites it, or when its disk fails.
class MappedFile : NoCopy {
 public:
  // `modified_ns` is the file's mtime when its header was read. Throws if the mtime has changed since, unless
  // `modified_ns` is 0.
  MappedFile(std::string path, int64_t modified_ns);
  ~MappedFile();

  // Read these bytes only inside `survive_read_faults`, and call `check_intact` afterwards.
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }

  // Throws, naming the file, if it has changed or a read has failed since it was opened.
  void check_intact() const;

  // For the SIGBUS handler. If `address` is in this mapping, replaces the mapping with zero pages and returns true.
  bool absorb_fault(const void* address);

 private:
  std::string path_;
  int descriptor_;
  int64_t modified_ns_ = 0;
  std::span<std::byte> bytes_;
  std::atomic<bool> faulted_ = false;
};

// Runs `read`. Until it returns, a failed read of a MappedFile on any thread yields zeros instead of killing the
// process with SIGBUS.
void survive_read_faults(const std::function<void()>& read);

}  // namespace ampflash
