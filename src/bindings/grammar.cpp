#include "bindings/grammar.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/llguidance.h"
#include "bindings/reasoning_grammar.h"
#include "kernels/sampling.h"

namespace ampflash::bindings {
namespace {

namespace nb = nanobind;
using llguidance::Matcher;
using llguidance::Vocabulary;

ReasoningRule read_reasoning(nb::handle object) {
  return {.opener = nb::cast<TokenId>(object.attr("opener")),
          .closer = nb::cast<TokenId>(object.attr("closer")),
          .gap = nb::cast<std::optional<TokenId>>(object.attr("gap")),
          .exits = nb::cast<std::vector<TokenId>>(object.attr("exits")),
          .already_open = nb::cast<bool>(object.attr("already_open")),
          .budget = nb::cast<std::optional<int>>(object.attr("budget"))};
}

void make_vocabulary(Vocabulary* vocabulary, const std::string& library, const std::vector<nb::bytes>& tokens,
                     const std::vector<uint32_t>& stop_tokens) {
  std::vector<std::string> texts;
  texts.reserve(tokens.size());
  for (const nb::bytes& token : tokens) texts.emplace_back(token.c_str(), token.size());
  const nb::gil_scoped_release released;
  new (vocabulary) Vocabulary(library, texts, stop_tokens);
}

nb::bytes next_mask(Grammar& grammar, int vocab_size) {
  std::vector<uint32_t> mask(mask_words(vocab_size));
  grammar.write_mask(mask);
  return nb::bytes(mask.data(), mask.size() * sizeof(uint32_t));
}

}  // namespace

void bind_grammar(nb::module_& module) {
  nb::class_<Grammar>(module, "Grammar")
      .def("mask", &next_mask, nb::arg("vocab_size"))
      .def("advance", &Grammar::advance, nb::arg("token"))
      .def("retreat", &Grammar::retreat);
  const nb::class_<Matcher, Grammar> matcher(module, "Matcher");
  nb::class_<Vocabulary>(module, "Vocabulary")
      .def("__init__", &make_vocabulary, nb::arg("library"), nb::arg("tokens"), nb::arg("stop_tokens"))
      .def("compile", &Vocabulary::compile, nb::arg("lark"), nb::call_guard<nb::gil_scoped_release>());
  module.def("read_grammar", &read_grammar, nb::arg("spec"));
}

std::shared_ptr<Grammar> read_grammar(nb::handle object) {
  if (object.is_none()) return nullptr;
  const nb::object compiled = object.attr("answer");
  std::unique_ptr<Grammar> answer = compiled.is_none() ? nullptr : nb::cast<const Matcher&>(compiled).clone();
  const nb::object reasoning = object.attr("reasoning");
  if (reasoning.is_none()) return answer;
  return std::make_shared<ReasoningGrammar>(read_reasoning(reasoning), std::move(answer));
}

}  // namespace ampflash::bindings
