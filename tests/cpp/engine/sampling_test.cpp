#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "every_backend.h"

namespace ampflash::testing {
namespace {

// A sampling problem in which every row has the same logits.
struct Problem {
  std::vector<float> logits;
  std::vector<SamplingRow> settings;
  std::vector<uint32_t> masks{0};
  int shards = 1;
  float cap = 0;
  std::vector<SeenToken> seen{{}};
  std::vector<RecentTokens> recent{{}};

  [[nodiscard]] int vocab_size() const { return static_cast<int>(logits.size()); }
  [[nodiscard]] double capped(TokenId token) const {
    return cap > 0 ? cap * std::tanh(double{logits[token]} / cap) : logits[token];
  }

  [[nodiscard]] std::vector<TokenId> by_likelihood() const {
    std::vector<TokenId> tokens(logits.size());
    std::iota(tokens.begin(), tokens.end(), 0);
    std::ranges::stable_sort(tokens, std::greater{}, [&](TokenId token) { return logits[token]; });
    return tokens;
  }

  // The probabilities that vLLM's sampler would draw from.
  [[nodiscard]] std::vector<double> distribution(const SamplingRow& row) const {
    std::vector<TokenId> kept = by_likelihood();
    if (row.mask != kNoMask) {
      std::erase_if(
          kept, [&](TokenId t) { return (masks[row.mask * mask_words(vocab_size()) + t / 32] >> (t % 32) & 1) == 0; });
    }
    const double highest = capped(kept[0]);
    const auto mass = [&](TokenId token) { return std::exp((capped(token) - highest) / row.temperature); };
    const auto total = [&] { return std::transform_reduce(kept.begin(), kept.end(), 0.0, std::plus{}, mass); };
    std::erase_if(kept, [&](TokenId token) { return mass(token) < row.min_p; });
    if (row.top_k > 0) kept.resize(std::min<size_t>(kept.size(), row.top_k));
    size_t count = 0;
    for (double missing = row.top_p * total(); missing > 0 && count < kept.size();) missing -= mass(kept[count++]);
    kept.resize(std::max<size_t>(1, count));
    std::vector<double> probabilities(logits.size());
    const double sum = total();
    for (const TokenId token : kept) probabilities[token] = mass(token) / sum;
    return probabilities;
  }

  // With `shortlisting`, imitates tensor parallelism: samples each vocabulary shard separately, then merges the
  // results.
  std::vector<Sampled> run(Backend& backend, bool shortlisting = false) const {
    const auto rows = static_cast<int>(settings.size());
    const int shard_size = round_up(ceil_div(vocab_size(), shards), 256);
    // A huge logit exposes any read of padding.
    std::vector<float> gathered(size_t{1} * shards * rows * shard_size, 1e9F);
    for (int64_t row = 0; row < rows; ++row) {
      for (TokenId token = 0; token < vocab_size(); ++token) {
        gathered[(int64_t{token / shard_size} * rows + row) * shard_size + token % shard_size] = logits[token];
      }
    }
    const auto device_settings = upload(backend, settings);
    const auto device_masks = upload(backend, masks);
    const auto device_seen = upload(backend, seen);
    const auto device_recent = upload(backend, recent);
    const auto out = upload(backend, std::vector<Sampled>(rows));
    const auto shortlists = upload(backend, std::vector<Shortlist>(size_t{1} * shards * rows));
    SampleArgs args{
        out.get(),          nullptr,           shard_size,         rows, vocab_size(), 1, cap, device_settings.get(),
        device_masks.get(), device_seen.get(), device_recent.get()};
    args.shortlists = shortlisting ? shortlists.get() : nullptr;
    for (; args.shard < (shortlisting ? shards : 1); ++args.shard) {
      std::vector<float> own = gathered;
      for (int part = 0; part < shards * rows && shortlisting; ++part) {
        if (part / rows != args.shard && !settings[part % rows].needs_all_logits())
          std::fill_n(&own[size_t{1} * part * shard_size], shard_size, NAN);  // exposes reads of other shards
      }
      const auto device_logits = upload(backend, own);
      args.logits = device_logits.get();
      backend.sample(args);
      backend.synchronize();
    }
    if (shortlisting) backend.for_cells(rows, 1, MergeShortlists{args, shards});
    return out.read();
  }
};

TEST_P(EveryBackend, GreedyReportsTheBestTokensAndTheirTotal) {
  for (const int vocab_size : {21, 1001, 151936, 262144}) {
    Problem problem{random_floats(vocab_size, 0, 6), {{.top_count = kMaxTopLogits}, {}}, {0}, 2, 30};
    problem.logits[vocab_size - 1] = problem.logits[17] = 40;  // a tie across shards goes to the lower id
    const std::vector<Sampled> rows = problem.run(backend());
    const std::vector<TokenId> order = problem.by_likelihood();
    double total = 0;
    for (const TokenId token : order) total += std::exp(problem.capped(token));
    for (const Sampled& row : rows) {
      EXPECT_EQ(row.token, 17);
      EXPECT_NEAR(row.logit, problem.capped(17), 1e-4);
      EXPECT_NEAR(row.log_total, std::log(total), 1e-4);
    }
    for (int place = 0; place < kMaxTopLogits; ++place) {
      EXPECT_EQ(rows[0].top_ids[place], order[place]);
      EXPECT_NEAR(rows[0].top_logits[place], problem.capped(order[place]), 1e-4);
    }
  }
}

TEST_P(EveryBackend, SamplingTakesTheNoisyBestOfWhatTheFiltersKeep) {
  for (const int vocab_size : {1001, 262144}) {
    Problem problem{random_floats(vocab_size, 0, 3), {}, {}, 4, 30};
    for (int word = 0; word < 2 * mask_words(vocab_size); ++word) problem.masks.push_back(random_() & random_());
    for (int row = 0; row < 24; ++row) {
      problem.settings.push_back({.temperature = row % 2 == 0 ? 0.6F : 1.5F,
                                  .top_k = std::array{0, 1, 20, 5000}[row / 2 % 4],
                                  .top_p = std::array{1.0F, 0.95F, 0.3F}[row / 8],
                                  .min_p = row % 5 == 0 ? 0.05F : 0,
                                  .seed = random_(),
                                  .position = row,
                                  .mask = row % 3 - 1});
    }
    const std::vector<Sampled> rows = problem.run(backend());
    for (size_t index = 0; index < rows.size(); ++index) {
      const SamplingRow& row = problem.settings[index];
      std::vector<double> scores = problem.distribution(row);
      for (TokenId token = 0; token < vocab_size; ++token) {
        scores[token] = std::log(scores[token]) + gumbel_noise(row.seed, row.position, token);
      }
      EXPECT_EQ(rows[index].token, std::ranges::max_element(scores) - scores.begin()) << "row " << index;
    }
  }
}

TEST_P(EveryBackend, SamplesFollowTheDistributionOverSeedsAndOverPositions) {
  constexpr int kRows = 256;
  constexpr int kCalls = 40;
  const std::vector<SamplingRow> cases{{.temperature = 1},
                                       {.temperature = 0.7F, .top_k = 12},
                                       {.temperature = 1.3F, .top_p = 0.8F},
                                       {.temperature = 1, .min_p = 0.2F, .mask = 0}};
  for (size_t index = 0; index < cases.size(); ++index) {
    Problem problem{random_floats(40), std::vector(kRows, cases[index]), {0xf0f0f0f0U, 0xffU}};
    std::vector<int> counts(problem.vocab_size());
    for (int draw = 0; draw < kCalls * kRows;) {
      for (SamplingRow& row : problem.settings) {
        row.seed = index % 2 == 0 ? draw : 5;
        row.position = index % 2 == 0 ? 5 : draw;
        ++draw;
      }
      for (const Sampled& row : problem.run(backend())) ++counts[row.token];
    }
    const std::vector<double> probabilities = problem.distribution(cases[index]);
    for (TokenId token = 0; token < problem.vocab_size(); ++token) {
      const double mean = probabilities[token] * kCalls * kRows;
      EXPECT_NEAR(counts[token], mean, 4 * std::sqrt(mean)) << "case " << index << ", token " << token;
    }
  }
}

TEST_P(EveryBackend, PenaltiesChangeTheChoiceButNotTheLogprobs) {
  constexpr int kRows = 64;
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random_); };
  const auto real = [&](float low, float high) { return std::uniform_real_distribution(low, high)(random_); };
  for (const float mean : {0.0F, -9.0F}) {
    Problem problem{random_floats(70001, mean), {}, {0}, 2};
    problem.recent.assign(kRows, {});
    const std::vector<TokenId> order = problem.by_likelihood();
    std::vector<TokenId> wanted;
    for (RecentTokens& recent : problem.recent) {
      Penalties penalties{real(-1, 1), real(-0.3F, 0.3F), real(0.8F, 1.3F), static_cast<int>(problem.seen.size())};
      std::map<TokenId, SeenToken> seen;
      for (int count = between(1, 1500); count > 0; --count) {
        const TokenId token = order[between(0, 3000)];
        seen[token] = {token, between(0, 2), between(0, 1) == 1, between(0, 99) == 0 ? real(-2, 2) : 0};
      }
      for (const auto& [token, entry] : seen) problem.seen.push_back(entry);
      penalties.count = static_cast<int>(seen.size());
      problem.settings.push_back({.top_count = 1, .penalties = penalties});
      for (int count = between(0, 64); count > 0; --count) {
        ++seen[recent.tokens[recent.count++] = order[between(0, 40)]].in_reply;
      }

      std::vector<double> scores(problem.logits.begin(), problem.logits.end());
      for (const auto& [token, entry] : seen) {
        double& score = scores[token] += entry.bias;
        if (entry.in_prompt || entry.in_reply > 0) score *= score > 0 ? 1 / penalties.repetition : penalties.repetition;
        score -= 1.0 * penalties.frequency * entry.in_reply + (entry.in_reply > 0 ? penalties.presence : 0);
      }
      wanted.push_back(static_cast<TokenId>(std::ranges::max_element(scores) - scores.begin()));
    }
    const std::vector<Sampled> rows = problem.run(backend());
    for (int row = 0; row < kRows; ++row) {
      EXPECT_EQ(rows[row].token, wanted[row]) << "row " << row;
      EXPECT_NEAR(rows[row].logit, problem.logits[wanted[row]], 1e-5);
      EXPECT_EQ(rows[row].top_ids[0], order[0]);
    }
    EXPECT_GT(std::set(wanted.begin(), wanted.end()).size(), 10);
  }
}

TEST_P(EveryBackend, ShortlistsGiveWhatAllLogitsGive) {
  const auto any_of = [&](const auto& values) { return values[random_() % values.size()]; };
  struct Case {
    int vocab_size;
    int shards;
    bool has_ties;
  };
  // In the first case, one shard has fewer tokens than the requested top logprobs, and two shards are empty.
  for (const Case each :
       {Case{261, 4, false}, {3001, 8, true}, {3001, 2, true}, {3001, 3, false}, {140'000, 2, false}}) {
    const int vocab_size = each.vocab_size;
    Problem problem{random_floats(vocab_size, 0, 2), {}, {}, each.shards, 30};
    for (float& logit : problem.logits) logit = each.has_ties ? std::min(std::round(logit), 5.0F) : logit;
    // The first mask allows a quarter of the tokens, and the second only a few of the first shard.
    for (int word = 0; word < mask_words(vocab_size); ++word) problem.masks.push_back(random_() & random_());
    problem.masks.push_back(0xf0f0U);
    problem.masks.resize(size_t{2} * mask_words(vocab_size));
    std::vector<TokenId> likeliest = problem.by_likelihood();
    likeliest.resize(30);
    std::ranges::sort(likeliest);
    for (const TokenId token : likeliest) problem.seen.push_back({token, static_cast<int>(random_() % 3)});
    problem.recent.assign(vocab_size > 10'000 ? 16 : 128, {2, {5, vocab_size - 1}});
    for (int row = 0; row < std::ssize(problem.recent); ++row) {
      problem.settings.push_back({.temperature = any_of(std::array{0.0F, 0.6F, 1.0F, 3.0F}),
                                  .top_k = any_of(std::array{0, 0, 1, 20, 64, 64, 65}),
                                  .top_p = any_of(std::array{1.0F, 1.0F, 0.95F, 0.37F}),
                                  .min_p = any_of(std::array{0.0F, 0.02F, 0.6F}),
                                  .seed = random_(),
                                  .position = row,
                                  .mask = any_of(std::array{kNoMask, kNoMask, 0, 1}),
                                  .top_count = any_of(std::array{0, 3, kMaxTopLogits}),
                                  .penalties = {0.5F, 0.25F, 1, 1, row % 3 == 0 ? 30 : 0}});
    }
    const std::vector<Sampled> wanted = problem.run(backend());
    const std::vector<Sampled> found = problem.run(backend(), true);
    for (size_t row = 0; row < wanted.size(); ++row) {
      SCOPED_TRACE(concat(vocab_size, " tokens in ", each.shards, " shards, row ", row));
      EXPECT_EQ(found[row].token, wanted[row].token);
      EXPECT_EQ(found[row].logit, wanted[row].logit);
      EXPECT_NEAR(found[row].log_total, wanted[row].log_total, 1e-5);
      EXPECT_EQ(found[row].top_ids, wanted[row].top_ids);
      EXPECT_EQ(found[row].top_logits, wanted[row].top_logits);
    }
  }
}

TEST_P(EveryBackend, OneShardsNanShowsInTheMergedTotal) {
  Problem problem{random_floats(600), {{}, {.temperature = 1, .top_k = 3}}, {0}, 2};
  problem.logits[599] = NAN;
  for (const Sampled& row : problem.run(backend(), true)) EXPECT_FALSE(std::isfinite(row.log_total));
}

TEST_P(EveryBackend, LogitsThatAreNotNumbersShowInTheTotal) {
  const Problem problem{std::vector<float>(300, NAN),
                        {{.top_count = 2}, {.temperature = 1, .top_k = 3, .top_p = 0.5F}}};
  for (const Sampled& row : problem.run(backend())) {
    EXPECT_EQ(row.token, 0);
    EXPECT_FALSE(std::isfinite(row.log_total));
  }
}

}  // namespace
}  // namespace ampflash::testing
