// Captures work as CUDA graphs and replays them. If the card has no memory for a graph, launches the kernels one by
// one.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "backend/team.h"

namespace ampflash {

// The CUDA calls that GraphCache needs, as an interface so that tests can supply a stream of their own.
class GraphStream : NoCopy {
 public:
  using Graph = std::shared_ptr<void>;

  virtual ~GraphStream() = default;

  virtual void finish_queued_work() = 0;
  virtual void begin_capture() = 0;
  // Ends the capture, even if it throws. The returned graph has been uploaded (cudaGraphUpload), so it already has its
  // device memory.
  virtual Graph end_capture() = 0;
  // Returns false, with nothing queued, if the card has too little memory for the launch.
  virtual bool launch(const Graph& graph) = 0;
  // Resets CUDA's last error, so that a later call does not report a failure that was already handled.
  virtual void clear_error() = 0;
};

// All ranks must make the same calls. NCCL needs every rank or none to use a graph, so if a graph fails on one rank,
// all fall back to eager launches.
class GraphCache {
 public:
  // The most graphs to keep, since they take device memory. Beyond this, the least recently used is dropped. That is
  // rarely a loss, since few batch shapes are in use at any one time.
  static constexpr size_t kMaxGraphs = 96;
  // After a graph fails, this many calls of `replay` launch their kernels directly before graphs are tried again. That
  // is about 1,000 decoding rounds, at three calls a round.
  static constexpr int64_t kEagerCalls = 3000;
  // Capturing a graph pauses all requests for several milliseconds, and a large batch changes size often. So work for
  // more than kFewSequences sequences is captured only after it has run kEagerUses times without a graph.
  static constexpr int kFewSequences = 4;
  static constexpr int kEagerUses = 16;

  // Ranks that share a stream record one graph together, which rank 0 holds.
  GraphCache(GraphStream& stream, Team& team, int rank, bool shares_stream)
      : stream_(stream), team_(team), rank_(rank), shares_stream_(shares_stream && team.size() > 1) {}

  // Queues the work of `body` exactly once, by launching the graph for `key` or else by calling `body`.
  void replay(const GraphKey& key, const std::function<void()>& body);
  void clear() { graphs_.clear(); }

 private:
  struct Entry {
    GraphStream::Graph graph;
    int64_t last_use = 0;
  };

  bool is_worth_recording(const GraphKey& key);
  std::optional<GraphStream::Graph> record(const std::function<void()>& body);
  bool launch(const GraphStream::Graph& graph);
  void fall_back();
  bool attempt(const std::function<void()>& action);
  bool attempt_once_per_stream(const std::function<void()>& action);
  void warn(const std::string& cause);

  GraphStream& stream_;
  Team& team_;
  int rank_;
  bool shares_stream_;
  std::map<GraphKey, Entry> graphs_;
  std::map<GraphKey, int> eager_uses_;  // how often each key that has no graph has run
  int64_t calls_ = 0;
  int64_t last_eager_call_ = 0;
  bool has_warned_ = false;
};

}  // namespace ampflash
