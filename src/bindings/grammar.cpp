#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/unique_ptr.h>

#include "bindings/module.h"
#include "bindings/specs.h"
#include "grammar/call_grammar.h"
#include "grammar/llguidance.h"
#include "grammar/reasoning_grammar.h"
#include "kernels/sampling.h"

namespace ampflash::bindings {
namespace {

using llguidance::Matcher;
using llguidance::Vocabulary;

void read_reasoning(Fields& fields, ReasoningRule& rule) {
  fields.read("opener", rule.opener);
  fields.read("closer", rule.closer);
  fields.read("gap", rule.gap);
  fields.read("exits", rule.exits);
  fields.read("already_open", rule.already_open);
  fields.read("budget", rule.budget);
}

void read_calls(Fields& fields, CallRule& rule) {
  fields.read("opener", rule.opener);
  fields.read("closers", rule.closers);
  rule.body = nb::cast<const Matcher&>(fields.take("body")).clone();
}

void read_rules(Fields& fields, std::unique_ptr<Grammar>& grammar) {
  const nb::object answer = fields.take("answer");
  std::optional<ReasoningRule> reasoning;
  std::optional<CallRule> calls;
  fields.read("reasoning", reasoning, read_reasoning);
  fields.read("calls", calls, read_calls);
  if (!answer.is_none()) grammar = nb::cast<const Matcher&>(answer).clone();
  if (grammar && calls) throw InvalidRequest("a grammar has either an answer or calls");
  if (reasoning && (grammar || reasoning->budget))
    grammar = std::make_unique<ReasoningGrammar>(std::move(*reasoning), std::move(grammar));
  if (calls) grammar = std::make_unique<CallGrammar>(std::move(*calls), std::move(grammar));
}

void make_vocabulary(Vocabulary* vocabulary, const std::string& library, const std::vector<nb::bytes>& tokens,
                     const std::vector<uint32_t>& stop_tokens) {
  const std::vector<std::string> texts = strings_of(tokens);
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
      .def("allows", &Grammar::allows, nb::arg("token"))
      .def("advance", &Grammar::advance, nb::arg("token"))
      .def("retreat", &Grammar::retreat);
  const nb::class_<Matcher, Grammar> matcher(module, "Matcher");
  nb::class_<Vocabulary>(module, "Vocabulary")
      .def("__init__", &make_vocabulary, nb::arg("library"), nb::arg("tokens"), nb::arg("stop_tokens"))
      .def("compile", &Vocabulary::compile, nb::arg("lark"), nb::call_guard<nb::gil_scoped_release>());
  module.def("read_grammar", &read_grammar, nb::arg("spec"));
}

std::shared_ptr<Grammar> read_grammar(nb::handle object) {
  return object.is_none() ? nullptr : Fields::read_all(object, read_rules);
}

}  // namespace ampflash::bindings
