// Measures how far the model's predictions move when it runs in lower precision, on replies that the model generated
// itself.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "autotune/distribution.h"
#include "autotune/workloads.h"
#include "runtime/stepper.h"

namespace ampflash {

enum class Context : uint8_t { kShort, kLong };

// A KL divergence in nats, averaged over the tokens of the replies.
struct Divergence {
  double mean;
  double standard_error;
};

// Generates reference replies in bf16, and replays them in other modes: it feeds the same tokens to the model again,
// and compares the predictions. Each method returns a mean KL divergence in nats per token, or nothing if the
// calibration texts do not fit in the KV cache. Each also overwrites the KV cache.
class Calibration {
 public:
  explicit Calibration(Stepper& stepper);

  // The KL between the reference and a run in `mode`. If `mode.for_rounds` (decoding), the prompts are still prefilled
  // in bf16, and only the replies run in `mode`. Otherwise both do.
  std::optional<Divergence> divergence(Context context, const PassMode& mode);
  // The KL of a second bf16 run, which differs from the reference only in the order of its additions. This is the noise
  // floor for `divergence`.
  std::optional<Divergence> control(Context context, bool for_rounds);
  // The KL between the reference, which uses the quantized embeddings, and a run with the checkpoint's unquantized
  // ones. It includes the noise that `control` measures.
  std::optional<Divergence> embedding_divergence();
  // The KL between the checkpoint's LM head and the quantized one, on identical hidden states.
  std::optional<double> head_divergence();

 private:
  struct Text {
    Sequence sequence;
    std::vector<Distribution> reference;
    std::vector<Bf16> hidden_states;  // the LM head's input for each entry of `reference`
    bool prompt_is_cached = false;    // the KV cache holds the prompt, computed in bf16

    // The position whose row predicts the reply's first token.
    [[nodiscard]] int first_scored() const { return sequence.prompt_length() - 1; }
  };

  std::deque<Text>& texts(Context context);
  void write_replies(std::vector<Text*> batch, int reply_tokens);
  void cache_prompt(Text& text);
  void clear_cache();
  std::optional<Divergence> replay(Context context, const PassMode& mode, bool keeps_prompt);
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
