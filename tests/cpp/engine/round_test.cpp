// The kernels of a speculative round that grow draft trees, and then keep the path that the target accepts.
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "every_backend.h"
#include "tokens.h"

namespace ampflash::testing {
namespace {

constexpr int kHeadSize = 12;  // two vocabulary shards; the second has fewer than kProposedTokens tokens
constexpr int kShardSize = 8;
constexpr int kDepth = 3;
constexpr TokenId kFirstId = 100;

// What grow_trees writes.
struct Grown {
  Tokens tokens;
  std::vector<uint32_t> ancestors;
  std::vector<int32_t> row_starts;
  std::vector<int32_t> lengths;
  std::vector<SamplingRow> settings;
  std::vector<RecentTokens> recent;

  // The draft tokens on the path from the tree's root to a row.
  [[nodiscard]] Tokens path(int sequence, int row) const {
    Tokens path;
    for (int other = row_starts[sequence] + 1; other <= row; ++other) {
      if ((ancestors[row] >> (other - row_starts[sequence]) & 1U) != 0) path.push_back(tokens[other]);
    }
    return path;
  }
};

// The inputs from which a batch's trees grow, with a reference that finds the likeliest drafts by listing them all.
struct Forest {
  std::vector<RoundInput> inputs;
  std::vector<Acceptance> acceptances;
  std::vector<float> logits;                  // [sequence][depth][token]; empty without a drafter
  int width = 0;                              // the beam width; 0 means that logits ignore earlier drafts
  std::set<std::pair<int, Tokens>> expanded;  // the paths that the beam should expand

  [[nodiscard]] int sequences() const { return static_cast<int>(inputs.size()); }
  // The tokens that the previous round accepted, if the host had not read them when it queued this one.
  [[nodiscard]] Tokens unread(int sequence) const {
    const Acceptance& acceptance = acceptances[sequence];
    return {acceptance.tokens.begin(), acceptance.tokens.begin() + (inputs[sequence].behind ? acceptance.count : 0)};
  }
  [[nodiscard]] int position(int sequence, const Tokens& path) const {
    return inputs[sequence].cached + static_cast<int>(unread(sequence).size() + path.size()) + 1;
  }

  [[nodiscard]] std::vector<float> logits_after(int sequence, const Tokens& path) const {
    const float* first = &logits[(size_t{kDepth} * sequence + path.size()) * kHeadSize];
    std::vector<float> row(first, first + kHeadSize);
    std::mt19937 random(std::accumulate(path.begin(), path.end(), 0, [](int sum, int id) { return 31 * sum + id; }));
    for (float& logit : row) logit += width > 0 ? std::normal_distribution<float>()(random) : 0;
    return row;
  }

  // The fake drafter's top tokens after each draft path, indexed by [shard][path]. Sequences have equally many paths.
  [[nodiscard]] std::vector<Sampled> top_tokens(const std::vector<Tokens>& paths) const {
    std::vector<Sampled> rows;
    for (int first = 0; first < kHeadSize; first += kShardSize) {
      for (size_t index = 0; index < paths.size(); ++index) {
        const std::vector<float> all = logits_after(static_cast<int>(index * sequences() / paths.size()), paths[index]);
        const float* shard = &all[first];
        Tokens order(std::min(kShardSize, kHeadSize - first));
        std::iota(order.begin(), order.end(), 0);
        std::ranges::sort(order, std::greater{}, [&](TokenId token) { return shard[token]; });
        Sampled& row = rows.emplace_back();
        row.top_logits.fill(NAN);
        std::ranges::copy(order, row.top_ids.begin());
        std::ranges::transform(order, row.top_logits.begin(), [&](TokenId token) { return shard[token]; });
        row.log_total = std::log(std::transform_reduce(shard, shard + order.size(), 0.0F, std::plus{}, expf));
      }
    }
    rows.emplace_back();
    return rows;
  }

  // Each token that may follow a path of drafts, with its probability given that path.
  [[nodiscard]] std::map<TokenId, double> children(int sequence, const Tokens& path,
                                                   size_t proposed = kProposedTokens) const {
    const RoundInput& input = inputs[sequence];
    std::vector<std::pair<double, TokenId>> weights;
    double total = 0;
    const bool has_proposals = width > 0 ? expanded.contains({sequence, path}) : path.size() < kDepth;
    const std::vector<float> row = has_proposals ? logits_after(sequence, path) : std::vector<float>{};
    for (int index = 0; index < std::ssize(row); ++index) {
      const double noise = gumbel_noise(input.settings.seed, position(sequence, path), kFirstId + index);
      const double logit = row[index];
      total += weights.emplace_back(std::exp(logit + input.settings.temperature * noise), kFirstId + index).first;
    }
    std::ranges::sort(weights, std::greater{});
    weights.resize(std::min<size_t>(weights.size(), proposed));
    const Tokens known = unread(sequence) + path;
    const bool on_ngram =
        std::ssize(known) < input.ngram.count && std::equal(known.begin(), known.end(), input.ngram.tokens.begin());
    const double share = on_ngram ? ngram_chance(input.ngram.matched + static_cast<int>(known.size())) : 0;
    std::map<TokenId, double> children;
    if (on_ngram) children[input.ngram.tokens[known.size()]] = share;
    for (const auto& [weight, token] : weights) children[token] += (1 - share) * weight / total;
    return children;
  }

  void search_beam(int beam_width) {
    width = beam_width;
    for (int sequence = 0; sequence < sequences(); ++sequence) {
      std::vector<std::pair<double, Tokens>> beam{{1, {}}};
      for (int depth = 0; depth < kDepth; ++depth) {
        for (const auto& [chance, path] : std::exchange(beam, {})) {
          expanded.emplace(sequence, path);
          for (const auto& [token, share] : children(sequence, path, kHeadSize)) {
            if (token < kFirstId + kHeadSize) beam.emplace_back(chance * share, path).second.push_back(token);
          }
        }
        std::ranges::sort(beam, std::greater{});
        beam.resize(width);
      }
    }
  }

  // Runs the beam search kernels with a fake drafter, which supplies the top tokens after each path that they choose.
  void run_beam(Backend& backend, const Proposals& proposals, const RoundStart& start) const {
    const int rows = sequences() * width;
    const auto tokens = upload(backend, Tokens(rows));
    const auto nodes = upload(backend, std::vector<BeamNode>(rows));
    const auto chances = upload(backend, std::vector<float>(rows));
    const auto candidates = upload(backend, std::vector<BeamNode>(size_t{2} * kProposedTokens * rows));
    const auto candidate_chances = upload(backend, std::vector<float>(size_t{2} * kProposedTokens * rows));
    std::vector<Tokens> paths(rows);
    for (int depth = 0; depth < kDepth; ++depth) {
      const auto step = upload(backend, top_tokens(paths));
      ExtendChains cell{ExtendChains::Stage::kWeigh,
                        tokens.get(),
                        {nodes.get(), chances.get()},
                        {candidates.get(), candidate_chances.get()},
                        step.get(),
                        proposals,
                        start,
                        depth};
      backend.for_cells(rows, cell.children(), cell);
      cell.stage = ExtendChains::Stage::kChoose;
      backend.for_cells(sequences(), width * cell.children(), cell);
      const std::vector<Tokens> before = paths;
      const std::vector<BeamNode> chosen = nodes.read();
      const Tokens next = tokens.read();
      for (int row = 0; row < rows; ++row) {
        paths[row] = before[row - row % width + Proposals::slot_of(chosen[row].link)];
        paths[row].push_back(next[row]);
      }
    }
  }

  // Every possible draft, likeliest first.
  [[nodiscard]] std::vector<std::pair<int, Tokens>> by_chance() const {
    std::vector<std::tuple<double, int, Tokens>> paths;
    paths.reserve(sequences());
    for (int sequence = 0; sequence < sequences(); ++sequence) paths.emplace_back(1.0, sequence, Tokens{});
    for (size_t index = 0; index < paths.size(); ++index) {
      const auto [chance, sequence, path] = paths[index];
      for (const auto& [token, share] : children(sequence, path)) {
        std::get<2>(paths.emplace_back(chance * share, sequence, path)).push_back(token);
      }
    }
    std::ranges::sort(paths, std::greater{});
    std::vector<std::pair<int, Tokens>> order;
    order.reserve(paths.size());
    for (const auto& [chance, sequence, path] : paths) order.emplace_back(sequence, path);
    return order;
  }

  Grown grow(Backend& backend, const TreeShape& shape) const {
    Tokens ids(kHeadSize);
    std::iota(ids.begin(), ids.end(), kFirstId);
    const auto target_ids = upload(backend, ids);
    const int lists = kDepth * std::max(width, 1);
    std::vector<Tokens> paths(logits.empty() ? 0 : sequences() * lists);
    for (size_t index = 0; index < paths.size(); ++index) paths[index].resize(index % kDepth);
    const auto best = upload(backend, top_tokens(paths));  // overwritten if there is a beam search
    const auto device_inputs = upload(backend, inputs);
    const auto device_acceptances = upload(backend, acceptances);
    const auto tokens = upload(backend, Tokens(shape.rows, -1));
    const auto ancestors = upload(backend, std::vector<uint32_t>(shape.rows));
    const auto row_starts = upload(backend, std::vector<int32_t>(sequences() + 1, -1));
    const auto lengths = upload(backend, std::vector<int32_t>(sequences(), -1));
    const auto settings = upload(backend, std::vector<SamplingRow>(shape.rows, {.mask = 99}));
    const auto recent = upload(backend, std::vector<RecentTokens>(shape.rows));
    const RoundStart start{device_inputs.get(), device_acceptances.get(), sequences()};
    const Proposals proposals{
        best.get(), logits.empty() ? 0 : kDepth, lists, 0, target_ids.get(), kHeadSize, kShardSize, width};
    if (width > 0) run_beam(backend, proposals, start);
    backend.grow_trees({{tokens.get(), row_starts.get(), lengths.get(), ancestors.get()},
                        settings.get(),
                        recent.get(),
                        start,
                        shape,
                        proposals});
    return {tokens.read(), ancestors.read(), row_starts.read(), lengths.read(), settings.read(), recent.read()};
  }
};

Forest random_forest(std::mt19937& random) {
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  Forest forest;
  for (int sequence = between(1, 5); sequence > 0; --sequence) {
    RoundInput& input = forest.inputs.emplace_back(RoundInput{.cached = between(1, 999), .anchor = between(0, 99)});
    input.behind = between(0, 1) == 1;
    input.settings = {
        .temperature = 0.5F * static_cast<float>(between(0, 2)), .seed = random(), .penalties = {.count = 1}};
    input.early_mask = 1;
    input.early_end = input.cached + 4;
    input.ngram = {between(1, 20), between(0, 9)};
    std::ranges::generate(input.ngram.tokens, [&] { return kFirstId + between(0, kHeadSize); });
    Acceptance& acceptance = forest.acceptances.emplace_back(Acceptance{between(1, 3)});
    std::copy_n(input.ngram.tokens.begin(), acceptance.count, acceptance.tokens.begin());
    acceptance.tokens[between(0, 6)] = 7;
  }
  forest.logits.resize(size_t{kDepth} * kHeadSize * forest.sequences());
  std::ranges::generate(forest.logits, [&] { return std::normal_distribution<float>(3, 2)(random); });
  return forest;
}

TEST_P(EveryBackend, TreesHoldTheLikeliestDraftsOfAllSequences) {
  for (int trial = 0; trial < 120; ++trial) {
    Forest forest = random_forest(random_);
    if (trial >= 60) forest.search_beam(1 + trial / 2 % kProposedTokens);
    const TreeShape shape{forest.sequences() * (1 + trial % 12), trial % 2 == 0 ? kMaxTreeRows : 14, true};
    std::set<std::pair<int, Tokens>> wanted;
    std::map<int, int> rows_of;
    for (const auto& draft : forest.by_chance()) {
      if (std::ssize(wanted) < shape.rows && ++rows_of[draft.first] <= shape.max_rows) wanted.insert(draft);
    }

    const Grown grown = forest.grow(backend(), shape);
    std::set<std::pair<int, Tokens>> found;
    for (int sequence = 0; sequence < forest.sequences(); ++sequence) {
      const RoundInput& input = forest.inputs[sequence];
      const int first = grown.row_starts[sequence];
      const int end = grown.row_starts[sequence + 1];
      EXPECT_EQ(grown.tokens[first], input.behind ? forest.unread(sequence).back() : input.anchor);
      EXPECT_EQ(grown.lengths[sequence], forest.position(sequence, {}) - 1 + end - first);
      for (int row = first; row < end; ++row) {
        const Tokens path = grown.path(sequence, row);
        found.emplace(sequence, path);
        EXPECT_EQ(grown.settings[row].position, forest.position(sequence, path));
        EXPECT_EQ(grown.settings[row].mask, grown.settings[row].position < input.early_end ? 1 : kNoMask);
        EXPECT_EQ(Tokens(grown.recent[row].tokens.begin(), grown.recent[row].tokens.begin() + grown.recent[row].count),
                  forest.unread(sequence) + path);
      }
    }
    ASSERT_EQ(found, wanted) << "trial " << trial;
  }
}

TEST_P(EveryBackend, AChainTakesEachPositionsBestUnderTheTargetsNoise) {
  for (int trial = 0; trial < 20; ++trial) {
    Forest forest = random_forest(random_);
    for (RoundInput& input : forest.inputs) input.ngram = {};
    if (trial % 2 == 1) forest.search_beam(1);
    const Grown grown = forest.grow(backend(), {forest.sequences() * (1 + kDepth), 1 + kDepth});
    for (int sequence = 0; sequence < forest.sequences(); ++sequence) {
      Tokens chain;
      while (chain.size() < kDepth) {
        const auto children = forest.children(sequence, chain);
        chain.push_back(std::ranges::max_element(children, {}, [](const auto& child) { return child.second; })->first);
      }
      EXPECT_EQ(grown.path(sequence, grown.row_starts[sequence + 1] - 1), chain);
    }
  }
}

TEST_P(EveryBackend, RowsThatNoNgramDraftWantsAreSpare) {
  const Forest forest{{{.anchor = 1, .ngram = {5, 4, {2, 3, 4, 5}}},
                       {.anchor = 1, .behind = true, .ngram = {5, 4, {2, 3, 4, 5}}},
                       {.anchor = 1, .behind = true, .ngram = {5, 4, {2, 3, 4, 5}}},
                       {.anchor = 1, .max_drafts = 1, .ngram = {5, 4, {2, 3, 4, 5}}}},
                      {{}, {2, {}, {2, 3}}, {2, {}, {2, 9}}, {}}};
  const Grown grown = forest.grow(backend(), {12, 3});
  EXPECT_EQ(grown.tokens, (Tokens{1, 2, 3, 3, 4, 5, 9, 1, 2, 0, 0, 0}));
  EXPECT_EQ(grown.row_starts, (std::vector{0, 3, 6, 7, 9}));
  EXPECT_EQ(grown.settings.back().mask, kNoMask);
}

TEST_P(EveryBackend, TheTargetsChoicesPickThePathAndItsRowsCloseUp) {
  // Both draft trees have the same shape, given by row index as parent -> children: 0 -> {1 -> 3, 2 -> {4, 5 -> 6}}.
  std::vector<uint32_t> ancestors{0b1, 0b11, 0b101, 0b1011, 0b10101, 0b100101, 0b1100101};
  ancestors.insert(ancestors.end(), {0b1, 0b11, 0b101, 0b1011, 0b10101, 0b100101, 0b1100101});
  const auto device_ancestors = put(ancestors);
  const auto tokens = put<TokenId>({9, 1, 2, 5, 4, 5, 6, 9, 1, 2, 3, 4, 5, 6});
  const auto choices = put<Sampled>({{2}, {5}, {5}, {0}, {6}, {6}, {8}, {1}, {4}, {0}, {0}, {0}, {0}, {0}});
  const auto row_starts = put<int32_t>({0, 7, 14});
  const auto inputs = put(std::vector<RoundInput>(2));
  const auto acceptances = put(std::vector<Acceptance>(2));
  backend().accept({{inputs.get(), acceptances.get(), 2},
                    {tokens.get(), row_starts.get(), nullptr, device_ancestors.get()},
                    choices.get()});
  const std::vector<Acceptance> found = acceptances.read();
  EXPECT_EQ(Tokens(found[0].tokens.begin(), found[0].tokens.begin() + found[0].count), (Tokens{2, 5, 6, 8}));
  EXPECT_EQ(Tokens(found[1].tokens.begin(), found[1].tokens.begin() + found[1].count), (Tokens{1, 4}));

  // A KV cache with pages of 16 tokens and 3 heads of 700 words. Each word holds its own index, so that moves can be
  // traced. The first tree starts at position 14, so it crosses a page boundary.
  constexpr int kHeadWords = 700;
  const auto address = [](int page, int token, int word) {
    return ((page * 3 + word / kHeadWords) * 16 + token) * kHeadWords + word % kHeadWords;
  };
  std::vector<uint32_t> words(address(3, 0, 0));
  std::iota(words.begin(), words.end(), 0);
  const auto cache = put(words);
  const auto pages = put<int32_t>({2, 0, 1, 1});
  const auto lengths = put<int32_t>({21, 9});
  const auto planes = put<CachePlane>(
      {{cache.get(), address(1, 0, 0), kHeadWords, address(0, 0, kHeadWords), 3, kHeadWords, {pages.get(), 2, 16}}});
  backend().keep_paths({planes.get(), 1, acceptances.get(), {row_starts.get(), lengths.get(), 2, 14, 7}});
  for (int word = 0; word < 3 * kHeadWords; ++word) {
    words[address(2, 15, word)] = address(0, 0, word);
    words[address(0, 0, word)] = address(0, 3, word);
    words[address(0, 1, word)] = address(0, 4, word);
  }
  EXPECT_EQ(cache.read(), words);
}

}  // namespace
}  // namespace ampflash::testing
