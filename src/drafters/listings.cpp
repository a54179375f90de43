#include "drafters/listings.h"

#include <algorithm>
#include <charconv>
#include <optional>

namespace ampflash {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kLongestPath = 256;
constexpr size_t kHeaderBytes = 16;  // opens_hunk() needs at most this many bytes from the start of a line
// While the reply writes a diff hunk, prompt lookup takes up to this many of the hunk's last tokens, drops the '+' or
// the '-' lines among them, and searches for the rest. The number is large so that the rest still fills an n-gram.
constexpr int kQuotedTokens = 96;

struct Line {
  size_t begin;
  std::string_view text;  // includes the line break

  [[nodiscard]] size_t end() const { return begin + text.size(); }
};

// Splits `text` into lines. A special token also ends a line, because a tool's result may start right after one.
std::vector<Line> lines_of(std::string_view text) {
  std::vector<Line> lines;
  size_t begin = 0;
  for (size_t end = 1; end <= text.size(); ++end) {
    if (end < text.size() && text[end - 1] != '\n' && text[end - 1] != TokenTexts::kSpecial) continue;
    lines.push_back({begin, text.substr(begin, end - begin)});
    begin = end;
  }
  return lines;
}

bool opens_hunk(std::string_view line) { return line.starts_with("@@") || line.starts_with("*** Add File:"); }
bool is_diff_mark(char mark) { return mark == ' ' || mark == '+' || mark == '-'; }

// The edits that turn a diff hunk into the file's old or new text. They drop the lines that start with `other_side`
// ('+' or '-'), and the first character of each remaining line.
std::vector<TextEdit> one_side(std::span<const Line> hunk, char other_side) {
  std::vector<TextEdit> edits;
  for (const Line& line : hunk) edits.push_back({line.begin, line.text[0] == other_side ? line.end() : line.begin + 1});
  return edits;
}

struct LineNumber {
  unsigned value;
  size_t end;  // the offset in the line just past the number and its separator, such as ':' or a tab
};

std::optional<LineNumber> number_at(std::string_view line, size_t begin) {
  unsigned value = 0;
  const auto [past, error] =
      std::from_chars(line.data() + std::min(begin, line.size()), line.data() + line.size(), value);
  if (error != std::errc{}) return std::nullopt;
  const size_t end = past - line.data();
  for (const std::string_view separator : {"\t", "→", ":", "-", "|", " |"}) {
    if (line.substr(end).starts_with(separator)) return LineNumber{value, end + separator.size()};
  }
  return std::nullopt;
}

// Parses a line's leading line number. It may follow spaces, or a path as in grep's "path:12:" and "path-12-".
std::optional<LineNumber> line_number(std::string_view line) {
  if (const auto number = number_at(line, line.find_first_not_of(' '))) return number;
  for (size_t at = 0; at < std::min(line.size(), kLongestPath) && line[at] != ' '; ++at) {
    if (line[at] != ':' && line[at] != '-') continue;
    if (const auto number = number_at(line, at + 1); number && line[number->end - 1] == line[at]) return number;
  }
  return std::nullopt;
}

// Returns one edit for each line, which strips its line number. Stops at the first line that has no number, or whose
// number is not above the previous line's.
std::vector<TextEdit> without_numbers(std::span<const Line> lines) {
  std::vector<TextEdit> edits;
  // Decide whether a space after "12:" belongs to the separator or to the indentation. Code is usually indented by an
  // even number of spaces, so if most lines have an odd number, the first space belongs to the separator.
  bool all_spaced = true;
  int odd_over_even = 0;
  std::optional<LineNumber> last;
  for (const Line& line : lines) {
    const std::optional<LineNumber> number = line_number(line.text);
    if (!number || (last && number->value <= last->value)) break;
    last = number;
    edits.push_back({line.begin, line.begin + number->end});
    const std::string_view rest = line.text.substr(number->end);
    const size_t spaces = std::min(rest.find_first_not_of(' '), rest.size());
    all_spaced &= spaces > 0 && std::string_view(":|").find(line.text[number->end - 1]) != kNone;
    odd_over_even += spaces % 2 == 1 ? 1 : -1;
  }
  for (TextEdit& edit : edits) edit.end += all_spaced && odd_over_even > 0 ? 1 : 0;
  return edits;
}

}  // namespace

std::vector<TokenId> ListingCopier::with_copies(std::span<const TokenId> tokens, const TokenTexts& texts) {
  const std::string text = texts.spell(tokens);
  std::vector<size_t> starts{0};
  for (const TokenId token : tokens) starts.push_back(starts.back() + texts.spell(token).size());
  std::vector<TokenId> out;
  size_t passed = 0;  // how many of `tokens` have been copied to `out`
  const auto add_copy = [&](std::span<const Line> listing, std::vector<TextEdit> edits) {
    const size_t first = std::ranges::upper_bound(starts, listing.front().begin) - starts.begin() - 1;
    const size_t end = std::ranges::lower_bound(starts, listing.back().end()) - starts.begin();
    edits.front().begin = starts[first];
    for (TextEdit& edit : edits) edit = {edit.begin - starts[first], edit.end - starts[first]};
    for (; passed < end; ++passed) out.push_back(tokens[passed]);
    out.push_back(kBreak);
    std::ranges::copy(texts.edit(tokens.subspan(first, end - first), edits), std::back_inserter(out));
    out.push_back(kBreak);
  };
  const std::vector<Line> lines = lines_of(text);
  for (std::span<const Line> rest = lines; !rest.empty();) {
    size_t count = 0;
    while (in_hunk_ && count < rest.size() && is_diff_mark(rest[count].text[0])) ++count;
    if (count > 0) {
      const std::span<const Line> hunk = rest.first(count);
      // Copy the file's old text (without the '+' lines), and then its new text (without the '-' lines). Prompt
      // lookup takes the later of two equally long matches, so this order makes it prefer the new text.
      if (std::ranges::any_of(hunk, [](Line line) { return line.text[0] == '-'; })) add_copy(hunk, one_side(hunk, '+'));
      add_copy(hunk, one_side(hunk, '-'));
    } else {
      std::vector<TextEdit> edits = without_numbers(rest);
      count = std::max<size_t>(edits.size(), 1);
      if (count > 1) add_copy(rest.first(count), std::move(edits));
      in_hunk_ = opens_hunk(rest[0].text);
    }
    rest = rest.subspan(count);
  }
  std::ranges::copy(tokens.subspan(passed), std::back_inserter(out));
  return out;
}

void PatchWriter::note(TokenId token, const TokenTexts& texts) {
  ++hunk_tokens_;
  for (const char byte : texts.spell(token)) {
    if (line_.empty() && mark_ != 0) mark_ = is_diff_mark(byte) ? byte : '\0';
    if (byte != '\n' && byte != TokenTexts::kSpecial) {
      if (line_.size() < kHeaderBytes) line_ += byte;
      continue;
    }
    if (opens_hunk(line_)) {
      mark_ = line_[0] == '@' ? ' ' : '+';
      hunk_tokens_ = 0;
    }
    line_.clear();
  }
}

std::vector<TokenId> PatchWriter::quoted(std::span<const TokenId> reply, const TokenTexts& texts) const {
  if (mark_ == 0) return {};
  const std::span<const TokenId> hunk = reply.last(std::min(hunk_tokens_, kQuotedTokens));
  const std::string text = texts.spell(hunk);
  return texts.edit(hunk, one_side(lines_of(text), mark_ == '+' ? '-' : '+'));
}

std::vector<TokenId> PatchWriter::marked(std::span<const TokenId> lines, const TokenTexts& texts) const {
  const std::string text = texts.spell(lines);
  std::vector<TextEdit> edits;
  for (const Line& line : lines_of(text)) {
    if (line.begin > 0 || line_.empty()) edits.push_back({line.begin, line.begin, {&mark_, 1}});
  }
  return texts.edit(lines, edits);
}

}  // namespace ampflash
