// The disk cache's files. Each combination of weights, settings and build has its own subfolder, which only its owner
// may enter. One size limit covers all subfolders. A file's modification time says when it was last used, so servers
// that share the folder can evict each other's files without locks.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "cache/disk/spec.h"

namespace ampflash {

enum class FileKind : uint8_t { kPrefix, kPage };

struct FileName {
  FileKind kind = FileKind::kPage;
  uint64_t id = 0;
};

// A random id for a new file. Never 0.
uint64_t new_file_id();

class File {
 public:
  explicit File(std::FILE* stream) : stream_(stream, [](std::FILE* open) { return std::fclose(open); }) {}

  explicit operator bool() const { return stream_ != nullptr; }
  // Returns false unless all of `bytes` could be filled.
  [[nodiscard]] bool read(std::span<char> bytes) const;
  // Throws if it fails, as on a full disk.
  void write(std::string_view bytes) const;

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream_;
};

// Any thread may call any member. Files may vanish at any time.
class CacheFolder {
 public:
  using Time = std::filesystem::file_time_type;
  struct Listed {
    FileName name;
    std::filesystem::path path;
    Time used;
    int64_t bytes = 0;
  };
  struct Eviction {
    int64_t bytes_left = 0;              // the size of the files that remain, in all subfolders
    std::vector<uint64_t> own_prefixes;  // the ids of the `.prefix` files that were deleted from this subfolder
  };

  explicit CacheFolder(const DiskCacheSpec& spec);

  // This subfolder's files, least recently used first.
  [[nodiscard]] std::vector<Listed> list() const;
  // Returns a null File if the file cannot be opened. Throws if other users have access to the subfolder.
  [[nodiscard]] File open(FileName name) const;
  // Throws if it fails.
  [[nodiscard]] File create(FileName name) const;
  // Sets the time of the file's last use. Returns false if the file is gone.
  bool touch(FileName name, Time time) const;  // NOLINT(modernize-use-nodiscard)
  void remove(FileName name) const;

  // Deletes the least recently used files until `new_bytes` more fit within the size limit and the disk's free space.
  // `kept_bytes` is the size of the existing files that the caller still needs. Throws, and deletes nothing, if
  // new_bytes + kept_bytes would not fit even with all other files deleted.
  [[nodiscard]] Eviction make_room(int64_t new_bytes, int64_t kept_bytes) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(FileName name) const;
  [[nodiscard]] int open_descriptor(FileName name, int flags) const;

  std::filesystem::path root_;
  std::filesystem::path own_;
  int64_t limit_bytes_;
};

}  // namespace ampflash
