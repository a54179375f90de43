// DSpine (arXiv 2609.36173) is DFlash with a "code bridge" after each layer. Each row (draft position) of the block
// turns its hidden state into a code, a short vector that stands for the token that the row predicts. A "message"
// vector made from that code is added to the next row's hidden state. So drafts depend on the ones before them,
// although all rows run in one pass.
//
// Afterwards the last layer's message to each row is computed again, once for each candidate token of the previous row
// (a "sender"), from that token's code in the codebook. That gives a score for each pair of consecutive candidates.
#pragma once

#include <vector>

#include "drafters/candidate_search.h"

namespace ampflash {

struct DFlashSpec;

// Every rank holds all of the bridge's weights.
class CodeBridge {
 public:
  CodeBridge(const ModelSource& source, const DFlashSpec& spec, int vocab_size);

  // Takes the place of Decoder::forward. `of_blocks` tells which row holds which draft position.
  void run_layers(const Pass& blocks, const RoundStart& start, const Proposals& of_blocks, const Decoder& decoder,
                  float embedding_scale) const;
  // Rescores each position's top tokens by how well they follow the previous position's. `head` is the LM head that
  // gave those tokens. The other arguments are as in CandidateSelector::rescore.
  void rescore(const Pass& blocks, const RoundStart& start, const TokenTable& head, const Proposals& of_blocks,
               const Proposals& proposals) const;

  [[nodiscard]] size_t round_bytes() const;

 private:
  // The buffers of `rescore`, with a row for each candidate of each draft position.
  struct SenderBuffers {
    Bf16* codes;
    Bf16* projected;
    Bf16* messages;
    Bf16* updates;
    Bf16* head_rows;
    ScoreAfterSenders::Sums* parts;
  };

  [[nodiscard]] SenderBuffers take_sender_buffers(Arena& arena) const;
  void pass_messages(MicroBatch& batch, const Pass& blocks, const LookUpCodes& anchors, size_t layer) const;

  const DFlashSpec& spec_;
  std::vector<Matrix> reads_;   // for each layer: projects the layer's output to a code
  std::vector<Matrix> writes_;  // for each layer: projects a message to the vector added to the layer's output
  Matrix projection_;           // projects a code to the three vectors from which BridgeGate makes messages
  BridgeGate gate_;
  Matrix codebook_;
  const float* ones_;
  const float* final_norm_;
  CandidateSearch search_;

  Bf16* raw_codes_;
  float* unused_residual_;
  Bf16* codes_;
  Bf16* projected_;
  Bf16* messages_;
  Bf16* last_states_;  // the last layer's output before the message is added, divided by its RMS
  SenderBuffers senders_{};
};

}  // namespace ampflash
