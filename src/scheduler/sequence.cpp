#include "scheduler/sequence.h"

#include <algorithm>

namespace ampflash {
namespace {

// Limits on how many prefixes of one prompt are cached, since each may keep a whole sliding window's pages. The first
// limit is for the prefixes that the request asks for (hints), the second for all of them.
constexpr size_t kMostHints = 8;
constexpr size_t kMostResumePoints = 16;
// A recurrent state can resume only where it was saved, so a long prompt also saves it at "fallback points", about 512,
// 2,048, 8,192... tokens before its end. The nearest serves another question about the same document. The others ensure
// that a prompt edited n tokens before its end prefills at most about 4n tokens again.
constexpr int kNearestFallback = 512;
constexpr int kFallbackRatio = 4;
// A prefill chunk must end at a fallback point. So that the chunk fills whole matmul tiles, the number of tokens to
// prefill before the point is rounded down to a multiple of this.
constexpr int kFallbackMultiple = 128;

}  // namespace

Sequence::Sequence(Request request, int vocab_size, int max_model_len)
    : rules(request, vocab_size, max_model_len),
      scored(request.first_scored),
      request_(std::move(request)),
      prompt_to_score_(request_.prompt_logprobs ? request_.prompt : std::vector<TokenId>{}),
      tokens_(std::move(request_.prompt)),
      prompt_length_(length()),
      max_length_(length() + std::min(request_.max_tokens, max_model_len - length())) {
  for (const Image& image : request_.images) {
    for (int index = 0; index < image.tokens(); ++index) {
      tokens_[image.first + index] = static_cast<TokenId>(image.digest[index % image.digest.size()] | 1U << 31);
    }
  }
}

std::span<const TokenId> Sequence::tokens_to_score(int rows) const {
  const int end = std::min(computed + rows + 1, static_cast<int>(prompt_to_score_.size()));
  return scored < end ? std::span(prompt_to_score_).subspan(scored, end - scored) : std::span<const TokenId>{};
}

std::span<const Image> Sequence::images_within(int rows) const {
  return {std::ranges::upper_bound(request_.images, computed, {}, &Image::end),
          std::ranges::lower_bound(request_.images, computed + rows, {}, &Image::first)};
}

int Sequence::rows_before_cut_image(int rows) const {
  const std::span<const Image> images = images_within(rows);
  const bool may_end = images.empty() || !images.back().bidirectional || images.back().end() <= computed + rows;
  return may_end ? rows : std::max(0, images.back().first - computed);
}

void Sequence::choose_resume_points(int tail) {
  tail_ = tail;
  for (const int hint : request_.resume_points) {
    if (hint >= kShortestPrefix && hint <= prompt_length_) resume_points_.try_emplace(hint, Reason::kExpected);
  }
  // A hint is a prefix length that the request asks to have cached. If there are too many, keep the shortest, which is
  // probably the system prompt, and the longest ones, which end at the conversation's latest turns.
  while (resume_points_.size() > kMostHints) resume_points_.erase(std::next(resume_points_.begin()));
  // The conversation's next prompt may differ in this prompt's last `tail` tokens, so also cache the prefix without
  // them. Caching the whole prompt is not enough: the shorter prefix's sliding window starts `tail` tokens earlier, in
  // pages that may have been freed by then.
  resume_points_.try_emplace(prompt_length_ - tail_, Reason::kExpected);
  resume_points_.try_emplace(prompt_length_, Reason::kExpected);
}

void Sequence::note_fork(int length) {
  if (length >= kShortestPrefix && length < prompt_length_ - tail_ && resume_points_.size() < kMostResumePoints)
    resume_points_[length] = Reason::kFork;
}

void Sequence::add_fallback_points() {
  for (int distance = kNearestFallback; computed + 2 * kNearestFallback + distance <= prompt_length_;
       distance *= kFallbackRatio) {
    const int rows = (prompt_length_ - distance - computed) / kFallbackMultiple * kFallbackMultiple;
    const int point = computed + rows_before_cut_image(rows);
    const bool has_neighbour = resume_points_.lower_bound(point - distance / 2)->first <= point + kShortestPrefix;
    if (!has_neighbour) resume_points_.emplace(point, Reason::kFallback);
  }
}

int Sequence::rows_to_next_saved_state() const {
  // A recurrent state that is saved at the prompt's end can also be resumed from any of the prompt's last kStateTail
  // tokens. So a resume point among those tokens needs no state of its own, and need not end a chunk.
  for (const int point : resume_points_within(std::max(0, rows_to_prefill() - kStateTail - 1)) | std::views::keys) {
    const int rows = point - computed;
    if (point >= saved + kShortestPrefix && rows_before_cut_image(rows) == rows) return rows;
  }
  return rows_to_prefill();
}

Finish Sequence::append(TokenId token) {
  tokens_.push_back(token);
  if (std::ranges::count(request_.stop_tokens, token) > 0) return Finish::kStop;
  return length() == max_length_ ? Finish::kLength : Finish::kNotYet;
}

}  // namespace ampflash
