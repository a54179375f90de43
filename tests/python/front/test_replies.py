"""Tokens become text, reasoning and tool calls, however the text is split into fragments."""

import json
import re

import pytest
from ampflash.chat.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from ampflash.chat.markup import Markup
from ampflash.chat.quoting import QuotingParser
from ampflash.chat.reply_parser import ReplyParser
from ampflash.chat.stop_strings import StopStrings
from ampflash.generation.job import Job
from ampflash.generation.outputs import join_deltas
from ampflash.generation.params import Sampling
from ampflash.generation.reply import Reply
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from grammar_driver import calls_of
from harness import CASES, TARGET, user
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import text_of

MODEL = prepare(EngineOptions(model=str(TARGET), device="cpu"))
GEMMA = Markup(REASONING_PARSERS["gemma4"], TOOL_CALL_PARSERS["gemma4"])
QWEN = Markup(REASONING_PARSERS["qwen3"], TOOL_CALL_PARSERS["hermes"])

awkward_text = st.text(st.sampled_from('ab {}[],:"\\\n\t<|>é世😀'), max_size=12)
keys = st.from_regex(r"[a-z_$][a-z0-9_-]{0,5}", fullmatch=True)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
call_arguments = st.dictionaries(keys, values, max_size=3)


def reply_to(tokens, finish="length", *, sampling=None, **job):
    tokens = MODEL.tokenizer.encode(tokens) if isinstance(tokens, str) else tokens
    reply = Reply(Job(prompt=(2,), sampling=sampling or Sampling(), **job), 0, MODEL.tokenizer)
    deltas = []
    for count, token in enumerate(tokens, 1):
        deltas.append(reply.add(token, 0.0, [], finish if count == len(tokens) else None))
        if deltas[-1].finish_reason:
            break
    return join_deltas(deltas)


def pieces_of(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def parsed(markup, text, size):
    """Parses a reply into content, reasoning and calls, feeding its text in pieces of `size` characters."""
    parser = ReplyParser(markup, {})
    results = []
    for part in re.split(f"({'|'.join(map(re.escape, markup.markers))})", text):
        for piece in [part] if part in markup.markers else pieces_of(part, size):
            (parser.feed_marker if part in markup.markers else parser.feed)(piece)
            results.append(parser.take())
    parser.finish(complete=True)
    results.append(parser.take())
    calls = {}
    for piece in (piece for result in results for piece in result.calls):
        calls[piece.index, piece.name] = calls.get((piece.index, piece.name), "") + piece.arguments
    assert [index for index, _ in calls] == list(range(len(calls)))
    return (
        "".join(result.content for result in results),
        "".join(result.reasoning or "" for result in results),
        [(name, json.loads(arguments)) for (_, name), arguments in calls.items()],
    )


@pytest.mark.parametrize("name", CASES)
def test_reference_replies_are_parsed_as_the_reference_says(name):
    reference = CASES[name]["targets"]["target-autoround"]
    finish = "length" if reference["finish_reason"] == "length" else "stop"
    reply = reply_to(reference["token_ids"], finish, markup=GEMMA)
    assert (reply.text or None, reply.reasoning) == (reference["content"], reference["reasoning"])
    functions = [call["function"] for call in reference["tool_calls"]]
    assert calls_of(reply) == [(function["name"], json.loads(function["arguments"])) for function in functions]
    assert reply.finish_reason == reference["finish_reason"]


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1))
def test_any_text_survives_token_by_token(text):
    assert reply_to(text, sampling=Sampling(skip_special_tokens=False)).text == text


def test_a_character_cut_short_becomes_one_replacement():
    assert reply_to(MODEL.tokenizer.encode("a𝄞")[:-1]).text == "a\ufffd"


@settings(max_examples=500)
@given(st.text("abc", max_size=20), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.integers(1, 6))
def test_stop_strings_cut_where_a_letter_by_letter_search_does(text, stops, size):
    ends = (text[:end] for end in range(len(text) + 1))
    kept = next((start for start in ends if start.endswith(tuple(stops))), text)
    found = max((stop for stop in stops if kept.endswith(stop)), key=len, default=None)
    for keep_stop in (False, True):
        cutter, output = StopStrings(stops, keep_stop=keep_stop), ""
        for piece in pieces_of(text, size):
            output += cutter.feed(piece) if cutter.found is None else ""
        assert (output + cutter.flush(), cutter.found) == (kept if keep_stop else kept.removesuffix(found or ""), found)


def test_text_is_held_back_only_while_it_may_be_a_stop_string():
    cutter = StopStrings(["END"])
    assert [cutter.feed(piece) for piece in ("the E", "N", "TRY", " is")] == ["the ", "", "ENTRY", " is"]


def test_stop_strings_wait_for_min_tokens():
    assert reply_to("1, 2, 3, 4", sampling=Sampling(stop=",", min_tokens=3)).text == "1, 2"


@given(st.lists(call_arguments, min_size=1, max_size=3), st.integers(1, 16))
def test_gemma_calls_read_back_as_its_prompts_have_them(arguments, size):
    calls = [(f"tool.{index}", each) for index, each in enumerate(arguments)]
    message = {"role": "assistant", "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in calls]}
    text = text_of(MODEL.writer, [*user("Hi"), message], add_generation_prompt=False).partition("<|turn>model\n")[2]
    assert calls_of(reply_to(text, "stop", markup=GEMMA)) == calls
    assert parsed(GEMMA, text.removesuffix("<|tool_response>"), size) == ("", "", calls)


@given(call_arguments, st.booleans(), st.sampled_from([None, 2]), st.booleans(), st.integers(1, 16))
def test_qwen_calls_read_back_as_json_wrote_them(arguments, ascii_only, indent, name_last, size):
    body = json.dumps(
        {"name": "f", "arguments": arguments}, ensure_ascii=ascii_only, indent=indent, sort_keys=name_last
    )
    call = f"<tool_call>\n{body}\n</tool_call>"
    text = f"<think>\nFirst,\n\nthink.\n</think>\n\nNow.{call}\n{call}"
    assert parsed(QWEN, text, size) == ("Now.", "First,\n\nthink.", [("f", arguments)] * 2)


@settings(max_examples=1000)
@given(st.lists(st.sampled_from([None, None, *'{}[],:"\\ u0a\n', "a:", "true", "-1.5", "NaN", "\\u00e9"]), max_size=12))
def test_whatever_a_model_writes_its_arguments_parse_exactly_if_they_are_whole(pieces):
    writer = GEMMA.calls.arguments("f", {})
    for piece in [*pieces, "}"]:
        writer.feed(piece) if piece else writer.feed_quote_token()
    if writer.close():
        assert isinstance(json.loads(writer.take(), parse_constant=pytest.fail), dict)
    else:
        with pytest.raises(json.JSONDecodeError):
            json.loads(writer.take())


NEXT_CALL = "<|tool_call>call:g{b:2}<tool_call|><|tool_response>"


@pytest.mark.parametrize(
    ("first", "arguments"),
    [
        ("f{a:1}<tool_call|>", {"a": 1}),
        ("call:f{a:1}", {"a": 1}),
        ("call:f{ a : 1 , b : [2,], }})<tool_call|>", {"a": 1, "b": [2]}),
        ("call:f<tool_call|>", {}),
        ('call:f{"a": "x, y", first name:§z§}<tool_call|>', {"a": "x, y", "first name": "z"}),
        ("call:f{code:§print(§hi§)§}<tool_call|>", {"code": 'print("hi")'}),
        ("call:f{code:§f(§a§, §b, c§)§,n:1}<tool_call|>", {"code": 'f("a", "b, c")', "n": 1}),
    ],
)
def test_a_slip_with_one_meaning_is_read_as_meant(first, arguments):
    reply = reply_to(f"<|tool_call>{first}{NEXT_CALL}".replace("§", '<|"|>'), "stop", markup=GEMMA)
    assert (reply.text, calls_of(reply)) == ("", [("f", arguments), ("g", {"b": 2})])


@pytest.mark.parametrize(
    "first",
    [
        "no call at all",
        "call:f{city:Lima§,days:3}",
        "call:f{paths:['a.py','b, c.py']}",
        'call:f{body:§x§,name="n.txt"}',
        "call:shell(cmd:§pwd§)",
        "call:f{city:§Lima}",
        "call:f{a:§x,b:§y§}",
        "call:f{a:§x§ b:§y§}",
        "call:f{a:[§x§ §y§]}",
        "call:f{a:§§x§§}",
        "call:f{code:§x.split(§,§)§}",
        "call:f{code:§d = {§}; print(d)",
        "call:f{a:1.2.3}",
        "call:f{a:[1",
        "call:f{a:,b:1}",
        "call:f{verbose}",
    ],
)
def test_any_other_slip_is_returned_as_text_and_spares_the_next_call(first):
    reply = reply_to(f"<|tool_call>{first}<tool_call|>{NEXT_CALL}".replace("§", '<|"|>'), "stop", markup=GEMMA)
    assert (reply.text, calls_of(reply), reply.tool_calls[0].index) == (first.replace("§", '"'), [("g", {"b": 2})], 0)


@pytest.mark.parametrize("arguments", ['{"code": "print("hi")"}', '{"a": 1}, "b": 2', "{'a': 1}", '{"a": "x}'])
def test_a_qwen_call_with_broken_json_is_returned_as_text(arguments):
    call = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    parser = QuotingParser(QWEN, {}, in_reasoning=False, one_call_only=False)
    parser.feed_marker("<tool_call>")
    parser.feed(call.removeprefix("<tool_call>").removesuffix("</tool_call>"))
    parser.feed_marker("</tool_call>")
    assert (parser.take().content, parser.finished_calls) == (call, 0)


def test_stop_strings_apply_to_the_answer_alone():
    text = '<|channel>thought\n1 + 1<channel|><|tool_call>call:f{a:<|"|>+<|"|>}<tool_call|>Two + more'
    reply = reply_to(text, markup=GEMMA, sampling=Sampling(stop="+"))
    assert (reply.reasoning, calls_of(reply), reply.text) == ("1 + 1", [("f", {"a": "+"})], "Two ")
    assert reply.stop_reason == "+"


def test_a_call_cut_short_does_not_look_whole():
    reply = reply_to('<|tool_call>call:write{text:<|"|>half', markup=GEMMA)
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("length", '{"text": "half')
    nameless = reply_to("<|tool_call>call:write", markup=GEMMA)
    assert (nameless.finish_reason, nameless.text, calls_of(nameless)) == ("length", "", [])


def test_one_call_only():
    reply = reply_to("<|tool_call>call:f{}<tool_call|>" * 2, markup=GEMMA, one_call_only=True)
    assert (reply.finish_reason, calls_of(reply)) == ("tool_calls", [("f", {})])


def test_reasoning_that_the_prompt_opened():
    text = "thought so.\n<channel|>Yes.<turn|>"
    reply = reply_to(text, "stop", markup=GEMMA, reasoning_state="open")
    assert (reply.reasoning, reply.text) == ("thought so.", "Yes.")
    hidden = reply_to(text, "stop", markup=GEMMA, reasoning_state="open", include_reasoning=False)
    assert (hidden.reasoning, hidden.text) == (None, "Yes.")
