// Wraps llguidance, the library for constrained decoding. We load its Python extension module as a plain shared library
// and call the C functions that it exports, so nothing here uses the Python interpreter.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "scheduler/grammar.h"

namespace ampflash::llguidance {

struct Library;

// A compiled grammar, and the parser's position in it.
class Matcher final : public Grammar {
 public:
  Matcher(std::shared_ptr<const Library> library, std::shared_ptr<void> handle, bool borrowed);

  // Copy-on-write: the clone shares this matcher's state, which may be megabytes, until the clone is first used. So do
  // not advance a matcher after cloning it.
  [[nodiscard]] std::unique_ptr<Matcher> clone() const;
  void write_mask(std::span<uint32_t> mask) override;
  bool allows(TokenId token) override;
  void advance(TokenId token) override;
  void retreat() override;
  // Whether the tokens so far form a complete match of the grammar.
  [[nodiscard]] bool may_end();

 private:
  void* own_handle();
  void check(int status) const;

  std::shared_ptr<const Library> library_;
  std::shared_ptr<void> handle_;
  bool borrowed_;
  bool has_retreated_ = false;  // retreat() was called since the last mask was computed
};

// A tokenizer's vocabulary, as llguidance indexes it. Grammars are compiled against it. Thread-safe.
class Vocabulary {
 public:
  // An entry of `tokens` that starts with the byte 0xFF is a special token, which a grammar can match by its id but not
  // by its text. An empty entry is never allowed by any grammar.
  Vocabulary(const std::string& library_path, std::span<const std::string> tokens,
             std::span<const uint32_t> stop_tokens);

  // Throws InvalidRequest if the Lark grammar is malformed or too costly.
  [[nodiscard]] std::unique_ptr<Matcher> compile(const std::string& lark) const;

 private:
  std::shared_ptr<const Library> library_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

}  // namespace ampflash::llguidance
