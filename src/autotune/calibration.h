// Measures how far a less exact way of computing moves the model's predictions, on replies that the model wrote itself.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "autotune/distribution.h"
#include "autotune/workloads.h"
#include "runtime/stepper.h"

namespace ampflash {

enum class Context : uint8_t { kShort, kLong };

// The replies are sampled in bf16, as rounds would, and their predictions are the reference. Every result is a mean KL
// divergence in nats a token. It is empty if the texts do not fit the context or the cache: they are never shortened.
// The calls overwrite the KV cache.
class Calibration {
 public:
  explicit Calibration(Stepper& stepper);

  // For rounds, only the replies use the shortcuts. For prefill, the prompts do too.
  std::optional<double> divergence(Context context, const PassMode& mode);
  // What `divergence` would find for a shortcut that is exact, but adds in another order: bf16's own noise.
  std::optional<double> control(Context context, bool for_rounds);
  // The same as `divergence` for bf16 prefill, but with the checkpoint's own embeddings.
  std::optional<double> embedding_divergence();
  // Of the rounded LM head from the checkpoint's own, given the same hidden states. That involves no noise of bf16's.
  std::optional<double> head_divergence();

 private:
  struct Text {
    Sequence sequence;
    std::vector<Distribution> reference;
    std::vector<Bf16> hidden_states;  // the LM head's input for each of `reference`
    bool prompt_is_cached = false;    // as the reference computed it

    // The position whose row predicts the reply's first token.
    [[nodiscard]] int first_scored() const { return sequence.prompt_length() - 1; }
  };

  std::deque<Text>& texts(Context context);
  void write_replies(std::vector<Text*> batch, int reply_tokens);
  void cache_prompt(Text& text);
  void clear_cache(const Text* but = nullptr);
  std::optional<double> replay(Context context, const PassMode& mode, bool keeps_prompt);
  void feed(Text& text, int end, int chunk, const PassMode& mode, const OnRow& take);
  void run(std::vector<Step::Entry> entries, const PassMode& mode, int first_row, const OnRow& take);

  Stepper& stepper_;
  const PlannedSpec& planned_;
  PageCache cache_;
  int chunk_;
  std::deque<Text> short_texts_;
  std::deque<Text> long_texts_;
};

}  // namespace ampflash
