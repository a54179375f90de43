#include "cache/disk/entry.h"

#include <cstring>

namespace ampflash {
namespace {

// A `.prefix` file holds, in order: a checksum, this header, the number of the first stored page in each CacheGroup,
// each page's Page::file, the tokens and the salt. Only the build that wrote a file reads it, so the format needs no
// version or fixed byte order.
struct Header {
  uint64_t id = 0;
  int32_t tokens = 0;
  int32_t state_length = 0;
  int32_t is_fork = 0;
};

template <typename T>
void append(std::string& file, const T* values, size_t count = 1) {
  file.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

template <typename T>
void take(std::string_view& file, T* values, size_t count = 1) {
  const std::string_view rest = file.substr(count * sizeof(T));  // throws if the file is too short
  std::memcpy(values, file.data(), file.size() - rest.size());
  file = rest;
}

}  // namespace

uint64_t checksum(std::string_view bytes, uint64_t earlier) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  return earlier * kOddMultiplier + std::hash<std::string_view>{}(bytes);
}

std::string DiskEntry::encode(std::string_view identity) const {
  std::string body;
  const Header header{id, length(), pages.state.length, is_fork ? 1 : 0};
  append(body, &header);
  for (const SequencePages::Run& run : pages.groups) append(body, &run.first_page);
  pages.for_each_page([&](const PageRef& page) { append(body, &page->file); });
  append(body, tokens.data(), tokens.size());
  body += salt;

  std::string file;
  const uint64_t sum = checksum(body, checksum(identity));
  append(file, &sum);
  return file + body;
}

std::optional<DiskEntry> DiskEntry::decode(std::string_view file, std::string_view identity,
                                           const CacheLayout& layout) {
  uint64_t sum = 0;
  if (file.size() < sizeof(sum)) return std::nullopt;
  take(file, &sum);
  if (sum != checksum(file, checksum(identity))) return std::nullopt;

  Header header;
  take(file, &header);
  DiskEntry entry{.id = header.id, .tokens = std::vector<TokenId>(header.tokens), .is_fork = header.is_fork != 0};
  for (const CacheGroup& group : layout.groups()) {
    SequencePages::Run& run = entry.pages.groups.emplace_back();
    take(file, &run.first_page);
    run.pages.resize(ceil_div(header.tokens, group.page_tokens) - run.first_page);
  }
  entry.pages.state = {header.state_length, std::vector<PageRef>(layout.state().blocks)};
  entry.pages.for_each_page([&](PageRef& page) {
    page = std::make_shared<Page>();
    take(file, &page->file);
  });
  take(file, entry.tokens.data(), entry.tokens.size());
  entry.salt = file;
  return entry;
}

int64_t DiskEntry::encoded_bytes(const Text& text, const SequencePages& pages) {
  size_t bytes = sizeof(uint64_t) + sizeof(Header) + pages.groups.size() * sizeof(int);
  pages.for_each_page([&](const PageRef&) { bytes += sizeof(PageFile); });
  return static_cast<int64_t>(bytes + text.tokens.size_bytes() + text.salt.size());
}

}  // namespace ampflash
