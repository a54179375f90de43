// A prefix on disk is one `.prefix` file, which lists its tokens and pages, and one `.page` file for each page.
// Prefixes that share a page share its file.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "cache/prefix_index.h"

namespace ampflash {

// Extends the checksum of earlier bytes with `bytes`.
uint64_t checksum(std::string_view bytes, uint64_t earlier = 0);

// The contents of a `.prefix` file.
struct DiskEntry {
  uint64_t id = 0;  // names the file
  std::vector<TokenId> tokens;
  std::string salt;
  SequencePages pages;   // these pages have no memory; only their `file` is set
  bool is_fork = false;  // several conversations share the prefix

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] Text text() const { return {tokens, salt}; }
  [[nodiscard]] int shared_length(const Text& prompt) const {
    return salt == prompt.salt ? common_length(tokens, prompt.tokens) : 0;
  }

  // `identity` stands for the weights, settings and build that computed the pages. It goes into the file's checksum, so
  // `decode` returns nothing for another engine's file, just as for a damaged one.
  [[nodiscard]] std::string encode(std::string_view identity) const;
  static std::optional<DiskEntry> decode(std::string_view file, std::string_view identity, const CacheLayout& layout);
  // The size that `encode` would return for an entry with this text and these pages.
  static int64_t encoded_bytes(const Text& text, const SequencePages& pages);
};

using EntryRef = std::shared_ptr<const DiskEntry>;

}  // namespace ampflash
