#include "grammar/llguidance.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "core/errors.h"

namespace ampflash::llguidance {
namespace {

// Mirrors the struct LlgTokenizerInitV2 of llguidance's C API.
struct TokenizerOptions {
  size_t size = sizeof(TokenizerOptions);
  uint32_t token_count = 0;
  uint32_t stop_token = 0;
  const uint32_t* token_lengths = nullptr;
  const char* token_bytes = nullptr;
  const char* tokenizer_json = nullptr;
  bool tokenizes_strings = false;
  void* tokenize = nullptr;
  // We give llguidance no `tokenize` function. It then allows any tokenization of a grammar's literal text, and not
  // only the one that the model's tokenizer would choose.
  bool approximate_tokenizer = true;
  const void* tokenize_data = nullptr;
  const char* const* slices = nullptr;
  const uint32_t* more_stop_tokens = nullptr;
  uint32_t more_stop_token_count = 0;
};

// The leading fields of llguidance's LlgParserLimits. The values are above its defaults, which reject some schemas that
// we support. The two `step_` limits cap the time to compute one token mask at about 0.2 s, since all other requests
// wait for that mask.
struct Limits {
  // The most Earley parser items at one position in the text. Each optional JSON property that may come next takes 4.
  size_t items_in_row = 1 << 17;
  uint64_t initial_lexer_fuel = 20'000'000;
  uint64_t step_lexer_fuel = 3'000'000;
  size_t step_items = 4'000'000;
  size_t lexer_states = 250'000;
  size_t grammar_size = 2'000'000;
};

// The leading fields of LlgConstraintInit. `rest` is room for the other fields, which the library fills in. It is
// oversized, since later releases may add fields.
struct MatcherOptions {
  const void* tokenizer = nullptr;
  uint32_t buffered_log_level = 0;
  uint32_t printed_log_level = 0;
  bool fast_forwards = false;
  bool backtracks = false;
  Limits limits;
  std::array<uint64_t, 64> rest{};
};

// Rewords llguidance's messages about its limits, which name settings that our users cannot change.
std::string_view in_our_words(std::string_view message) {
  constexpr std::string_view kCostlyPattern =
      "a pattern can match the same text in too many ways; lower its counts of repeats, or make it less ambiguous";
  constexpr std::string_view kCostlyParts = "too many of its alternatives can match the same text";
  constexpr std::string_view kLarge = "its grammar is too large";
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kReasons{{
      {"too many expressions constructed", kCostlyPattern},
      {"too many states", kCostlyPattern},
      {"lexer precomputation failed", kCostlyPattern},
      {"fuel exhausted", kCostlyPattern},
      {"Current row has", kCostlyParts},
      {"Too many items", kCostlyParts},
      {"initial lexer configuration (grammar) too big", kLarge},
      {"grammar size (number of symbols) too big", kLarge},
      {"grammar.symbols.len()", kLarge},
  }};
  for (const auto& [theirs, ours] : kReasons) {
    if (message.find(theirs) != std::string_view::npos) return ours;
  }
  return message;
}

// A result of dlsym, which converts to the type of whichever function pointer it initialises.
struct Symbol {
  void* address;

  template <typename Function>
  operator Function*() const {  // NOLINT(*-explicit-constructor)
    return reinterpret_cast<Function*>(address);
  }
};

}  // namespace

// llguidance's C functions. There is no dlclose: the library is a Python extension module, and those stay loaded.
struct Library {
  explicit Library(const std::string& path) : module(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {}

  [[nodiscard]] Symbol find(const char* name) const {
    if (void* address = module == nullptr ? nullptr : dlsym(module, name)) return {address};
    throw Error(concat("llguidance does not offer ", name, "; reinstall ampflash to get a release that does"));
  }

  void* module;
  void* (*new_tokenizer)(const TokenizerOptions*, char*, size_t) = find("llg_new_tokenizer_v2");
  void (*free_tokenizer)(void*) = find("llg_free_tokenizer");
  void (*set_defaults)(MatcherOptions*, const void*) = find("llg_constraint_init_set_defaults");
  void* (*new_matcher)(const MatcherOptions*, const char*, const char*) = find("llg_new_matcher");
  void* (*clone_matcher)(const void*) = find("llg_clone_matcher");
  void (*free_matcher)(void*) = find("llg_free_matcher");
  const char* (*get_error)(void*) = find("llg_matcher_get_error");
  int32_t (*compute_mask)(void*) = find("llg_matcher_compute_mask");
  const uint32_t* (*get_mask)(void*) = find("llg_matcher_get_mask");
  size_t (*get_mask_bytes)(const void*) = find("llg_matcher_get_mask_byte_size");
  int32_t (*validate_tokens)(void*, const uint32_t*, size_t) = find("llg_matcher_validate_tokens");
  int32_t (*consume_token)(void*, uint32_t) = find("llg_matcher_consume_token");
  int32_t (*rollback)(void*, size_t) = find("llg_matcher_rollback");
  bool (*is_accepting)(void*) = find("llg_matcher_is_accepting");
};

Matcher::Matcher(std::shared_ptr<const Library> library, std::shared_ptr<void> handle, bool borrowed)
    : library_(std::move(library)), handle_(std::move(handle)), borrowed_(borrowed) {}

std::unique_ptr<Matcher> Matcher::clone() const { return std::make_unique<Matcher>(library_, handle_, true); }

void* Matcher::own_handle() {
  if (std::exchange(borrowed_, false)) handle_.reset(library_->clone_matcher(handle_.get()), library_->free_matcher);
  return handle_.get();
}

void Matcher::write_mask(std::span<uint32_t> mask) {
  check(library_->compute_mask(own_handle()));
  has_retreated_ = false;
  const size_t words = std::min(mask.size(), library_->get_mask_bytes(handle_.get()) / sizeof(uint32_t));
  std::copy_n(library_->get_mask(handle_.get()), words, mask.begin());
  std::ranges::fill(mask.subspan(words), 0);
}

bool Matcher::allows(TokenId token) {
  const auto id = static_cast<uint32_t>(token);
  const int32_t valid = library_->validate_tokens(own_handle(), &id, 1);
  check(std::min(valid, 0));
  return valid == 1;
}

// llguidance caches its last token mask, and a rollback does not clear that cache, so a later position could get the
// stale mask. After a rollback, we therefore compute a mask before advancing, only to overwrite the cached one.
void Matcher::advance(TokenId token) {
  if (has_retreated_) write_mask({});
  check(library_->consume_token(own_handle(), token));
}

void Matcher::retreat() {
  check(library_->rollback(own_handle(), 1));
  has_retreated_ = true;
}

bool Matcher::may_end() { return library_->is_accepting(own_handle()); }

void Matcher::check(int status) const {
  if (status == 0) return;
  const char* error = library_->get_error(handle_.get());
  const std::string_view message = error == nullptr ? "llguidance gave no reason" : error;
  const size_t dump_of_parser = message.find("\n<state>");
  throw InvalidRequest(std::string(in_our_words(message.substr(0, dump_of_parser))));
}

Vocabulary::Vocabulary(const std::string& library_path, std::span<const std::string> tokens,
                       std::span<const uint32_t> stop_tokens)
    : library_(std::make_shared<Library>(library_path)), handle_(nullptr, library_->free_tokenizer) {
  if (stop_tokens.empty()) throw InvalidRequest("the model has no stop token with which to end such a reply");
  std::string bytes;
  std::vector<uint32_t> lengths;
  lengths.reserve(tokens.size());
  for (const std::string& token : tokens) {
    bytes += token;
    lengths.push_back(static_cast<uint32_t>(token.size()));
  }
  const TokenizerOptions options{.token_count = static_cast<uint32_t>(tokens.size()),
                                 .stop_token = stop_tokens.front(),
                                 .token_lengths = lengths.data(),
                                 .token_bytes = bytes.data(),
                                 .more_stop_tokens = stop_tokens.subspan(1).data(),
                                 .more_stop_token_count = static_cast<uint32_t>(stop_tokens.size() - 1)};
  std::array<char, 512> error{};
  handle_.reset(library_->new_tokenizer(&options, error.data(), error.size()));
  if (!handle_) throw Error(concat("llguidance cannot use this model's vocabulary: ", error.data()));
}

std::unique_ptr<Matcher> Vocabulary::compile(const std::string& lark) const {
  MatcherOptions options;
  library_->set_defaults(&options, handle_.get());
  options.buffered_log_level = options.printed_log_level = 0;
  options.limits = {};
  std::shared_ptr<void> handle(library_->new_matcher(&options, "lark", lark.c_str()), library_->free_matcher);
  auto matcher = std::make_unique<Matcher>(library_, std::move(handle), false);
  matcher->write_mask({});  // throws now if the grammar is invalid or matches no text
  return matcher;
}

}  // namespace ampflash::llguidance
