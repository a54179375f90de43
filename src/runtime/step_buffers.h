// The buffers for what a step sends to the device and reads back. Their addresses never change, because captured CUDA
// graphs contain them.
#pragma once

#include <array>
#include <span>

#include "cache/page_tables.h"
#include "runtime/checked_spec.h"
#include "scheduler/round_planner.h"

namespace ampflash {

// A batch's sequence lengths and sampling settings. The host uploads them for prefill; in decoding, a kernel writes
// them.
struct RowSettings {
  std::array<int32_t, kMaxLogitRows + 1> prompt_starts;  // the first row of each sequence, in prefill
  // 0, 1, 2, ...: replaces `prompt_starts` in a pass that has one row for each sequence.
  std::array<int32_t, kMaxLogitRows + 1> single_starts;
  std::array<int32_t, kMaxLogitRows> lengths;  // each sequence's length in tokens
  std::array<SamplingRow, kMaxLogitRows> sampling;
  std::array<RecentTokens, kMaxLogitRows> recent;
};

// The results of a decoding round. The first three fields describe the draft trees. The device writes them first, and
// they lie first, so that the host can download them in one copy before the rest is ready.
struct StepOutputs {
  std::array<int32_t, kMaxLogitRows + 1> tree_starts;
  std::array<TokenId, kMaxLogitRows> tree_tokens;
  std::array<uint32_t, kMaxLogitRows> ancestors;
  std::array<Acceptance, kMaxLogitRows> acceptances;
  std::array<int32_t, kCountedLayers> distinct_experts;  // see Pass::distinct_experts
  std::array<Sampled, kMaxLogitRows> choices;
};

class StepBuffers {
 public:
  StepBuffers(Backend& backend, Arena& arena, Scratch& scratch, const CheckedSpec& checked, const TokenTable& head);

  // Uploads the tokens, lengths and page tables of a prefill step, along with the sampling settings that the caller has
  // written to `rows.host(0)`.
  void upload_prompts(const Step& step);
  void upload_round(const Round& round);
  // Uploads the token masks and penalties. Their device buffer is scratch memory that the target's forward pass also
  // uses, so call this after queueing that pass.
  void upload_lists(int slot, const RuleLists& lists) const;

  void download_trees(int slot) const { outputs.download(slot, offsetof(StepOutputs, acceptances)); }
  void download_choices(int slot, int count) const {
    outputs.download(slot, offsetof(StepOutputs, choices) + count * sizeof(Sampled));
  }

  [[nodiscard]] RoundRows tree_rows() const;
  [[nodiscard]] RoundStart round_start(const Round& round) const;
  [[nodiscard]] SampleArgs sample_args(int count) const;

  // One sequence's draft tree, in host memory. Valid once `download_trees` or `download_choices` has finished.
  [[nodiscard]] DraftTree tree(const Round& round, int sequence) const;

  Mirrored<RowSettings> rows;
  Mirrored<TokenId> prompt_tokens;
  PageTables tables;
  Mirrored<StateAdvance> advances;
  Mirrored<StepOutputs> outputs;

 private:
  void upload_tables(int slot, const Step& step);

  const EngineSpec& spec_;
  Mirrored<RoundInput> round_inputs_;
  Scratch::Lease sampling_;
  float* logits_;
  size_t seen_bytes_;
  size_t list_bytes_;
  Mirrored<std::byte> lists_;  // the list of tokens with a penalty or bias, followed by the token masks
  Shortlist* shortlists_;      // null without tensor parallelism
};

}  // namespace ampflash
