#include "backend/graph_cache.h"

#include <algorithm>
#include <iostream>
#include <utility>

namespace ampflash {

void GraphCache::replay(const GraphKey& key, const std::function<void()>& body) {
  if (++calls_ <= last_eager_call_ || (!graphs_.contains(key) && !is_worth_recording(key))) {
    body();
    return;
  }
  if (!graphs_.contains(key)) {
    if (std::optional<GraphStream::Graph> graph = record(body)) graphs_.emplace(key, Entry{std::move(*graph)});
  }
  if (const auto found = graphs_.find(key); found != graphs_.end() && launch(found->second.graph)) {
    found->second.last_use = calls_;
    return;
  }
  fall_back();
  body();
}

// Work for a small batch is captured at its first use, and for a large batch after kEagerUses runs without a graph.
bool GraphCache::is_worth_recording(const GraphKey& key) {
  if (key.sequences <= kFewSequences) return true;
  if (eager_uses_.size() > 8 * kMaxGraphs) eager_uses_.clear();
  if (++eager_uses_[key] <= kEagerUses) return false;
  // Restart the count, so that an evicted graph needs kEagerUses runs again. Without that, every call could evict one
  // graph and capture another when more than kMaxGraphs batch shapes are in use.
  eager_uses_.erase(key);
  return true;
}

// Captures `body` as a graph. If that fails on any rank, every rank returns nullopt.
std::optional<GraphStream::Graph> GraphCache::record(const std::function<void()>& body) {
  // Instantiating a graph may synchronize the whole card, which would deadlock with a collective that is waiting for
  // this rank. So all ranks first finish their queued work.
  stream_.finish_queued_work();
  if (graphs_.size() >= kMaxGraphs) {
    graphs_.erase(std::ranges::min_element(graphs_, {}, [](const auto& entry) { return entry.second.last_use; }));
  }
  team_.meet();
  GraphStream::Graph graph;
  const bool began = attempt_once_per_stream([&] { stream_.begin_capture(); });
  const auto end = [&] { graph = stream_.end_capture(); };
  if (!team_.all_agree(rank_, began)) {
    if (began) attempt_once_per_stream(end);
    return std::nullopt;
  }
  bool captured = true;
  if (shares_stream_) {
    // Errors are not caught with `attempt` here. Ranks that share a stream wait for each other inside `body`, so one
    // rank cannot recover alone.
    body();
  } else {
    captured = attempt(body);
  }
  const bool ended = attempt_once_per_stream(end);
  return team_.all_agree(rank_, captured && ended) ? std::optional(graph) : std::nullopt;
}

// Returns whether the graph was launched. The result is the same on every rank.
bool GraphCache::launch(const GraphStream::Graph& graph) {
  bool launched = true;
  if (shares_stream_) {
    team_.once(rank_, [&] { launched = stream_.launch(graph); });
  } else {
    launched = stream_.launch(graph);
  }
  if (!launched && !shares_stream_ && team_.size() > 1) {
    // Other ranks have already launched their graphs, and NCCL does not let this rank fall back to direct launches
    // alone.
    throw Error("a card ran out of memory while launching a CUDA graph; lower --gpu-memory-utilization");
  }
  if (!launched) warn("out of memory while launching one");
  return shares_stream_ ? team_.all_agree(rank_, launched) : launched;
}

// Switches to eager launches, and frees all graphs, since the driver may need their memory to load a kernel.
void GraphCache::fall_back() {
  stream_.clear_error();
  stream_.finish_queued_work();
  graphs_.clear();
  last_eager_call_ = calls_ + kEagerCalls;
  team_.meet();
}

// Returns false if `action` throws, so that the caller falls back to eager launches. The fallback is meant for
// running out of memory, but NCCL has no status code for that, so every Error is caught. An Error with any other cause
// is thrown again by the eager launches, where it is not caught.
bool GraphCache::attempt(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const TeamAbandoned&) {
    throw;
  } catch (const Error& error) {
    warn(error.what());
    return false;
  }
}

// Like `attempt`, but where ranks share a stream only rank 0 runs `action`, and all get its result.
bool GraphCache::attempt_once_per_stream(const std::function<void()>& action) {
  if (!shares_stream_) return attempt(action);
  team_.meet();
  return team_.all_agree(rank_, rank_ != 0 || attempt(action));
}

void GraphCache::warn(const std::string& cause) {
  if (std::exchange(has_warned_, true)) return;
  std::cerr << concat("WARNING A CUDA graph failed (", cause,
                      "). Rounds use plain launches, which are slower, until graphs work again. If another program "
                      "has taken the card's memory, lower --gpu-memory-utilization.\n");
}

}  // namespace ampflash
