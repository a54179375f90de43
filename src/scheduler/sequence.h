#pragma once

#include <algorithm>
#include <ranges>
#include <vector>

#include "cache/prefix_index.h"
#include "scheduler/token_rules.h"

namespace ampflash {

// A waiting or running request, with its tokens so far and its KV cache pages.
class Sequence {
 public:
  Sequence(Request request, int vocab_size, int max_model_len);

  [[nodiscard]] const Request& request() const { return request_; }
  // The prompt and the reply so far. An image's positions hold negative ids made from the image's hash, so a cached
  // prefix matches only if its images are the same.
  [[nodiscard]] const std::vector<TokenId>& tokens() const { return tokens_; }
  [[nodiscard]] int length() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] int prompt_length() const { return prompt_length_; }
  // How many tokens are still to be prefilled. After a preemption this includes the reply so far, except its last
  // token, which a decoding round computes instead. The reason is that a grammar may reject the next sampled token, and
  // only a decoding round can sample a position again.
  [[nodiscard]] int rows_to_prefill() const { return std::max(prompt_length_, length() - 1) - computed; }
  [[nodiscard]] int max_length() const { return max_length_; }

  [[nodiscard]] Text text(int length) const {
    return {std::span(tokens_).first(length), request_.cache_salt, request_.id};
  }
  // The tokens to look up in the prefix cache. A cache hit produces no logits, so this stops before the first token
  // that still needs a prompt logprob.
  [[nodiscard]] Text reusable_text() const { return text(scored < std::ssize(prompt_to_score_) ? scored : length()); }
  // The prompt tokens whose logprobs the next `rows` tokens of prefill produce.
  [[nodiscard]] std::span<const TokenId> tokens_to_score(int rows) const;

  // A resume point is the length of a prefix of the prompt that is to be added to the prefix cache.
  [[nodiscard]] const ResumePoints& resume_points() const { return resume_points_; }
  // The resume points that prefilling the next `rows` tokens reaches.
  [[nodiscard]] std::ranges::subrange<ResumePoints::const_iterator> resume_points_within(int rows) const {
    return {resume_points_.upper_bound(computed), resume_points_.upper_bound(computed + rows)};
  }
  // Chooses which prefixes of the prompt go into the prefix cache: those that the request asks for, the whole prompt,
  // and the prompt without its last `tail` tokens, in which the conversation's next prompt may differ.
  void choose_resume_points(int tail);
  // Asks for the prefix of `length` tokens to be cached, because another prompt diverges from this one there.
  void note_fork(int length);
  // If much of the prompt is still to be prefilled, adds resume points at growing distances before its end. A later
  // prompt that diverges from this one can then resume from one of them, and not from the start.
  void add_fallback_points();
  // Like `rows_to_prefill`, but stops at the next resume point at which a recurrent state is to be saved. A state can
  // be saved only at a chunk's end.
  [[nodiscard]] int rows_to_next_saved_state() const;

  // The images that overlap the next `rows` positions.
  [[nodiscard]] std::span<const Image> images_within(int rows) const;
  // Returns `rows`, reduced if necessary so that the next prefill chunk does not end inside an image whose tokens
  // attend to each other in both directions.
  [[nodiscard]] int rows_before_cut_image(int rows) const;

  // Appends a token to the reply. Returns why the reply ends with this token, or kNotYet if it goes on.
  Finish append(TokenId token);

  TokenRules rules;
  SequencePages pages;
  int cached_tokens = 0;     // prompt tokens that were found in the prefix cache
  int computed = 0;          // how many leading tokens have their keys and values in the KV cache
  int saved = 0;             // the length of the latest prefix that this sequence reused or put in the prefix cache
  int scored;                // with prompt logprobs: the position of the first prompt token that still needs one
  bool decoding = false;     // prefill is over: every token but the last is in the KV cache
  bool preempted = false;    // it was preempted at least once
  bool skips_disk = false;   // the disk cache has been read for it already, or did not answer
  double prefill_began = 0;  // when its first prefill step began, in steady-clock seconds; 0 before that
  double prefill_seconds = 0;
  // While the sequence waits: how many of its tokens the disk cache holds, as of DiskStore::version() `version`.
  mutable struct {
    uint64_t version = 0;
    int length = 0;
  } on_disk;

 private:
  Request request_;
  std::vector<TokenId> prompt_to_score_;  // the prompt with its images' original ids; empty without prompt logprobs
  std::vector<TokenId> tokens_;
  int prompt_length_;
  int max_length_;
  int tail_ = 0;
  ResumePoints resume_points_;
};

}  // namespace ampflash
