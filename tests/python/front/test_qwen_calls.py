"""Qwen3.5's replies: XML calls, typed by their schemas and held to them, and markers that are only quoted."""

import json
import random
import re
import shutil
from itertools import accumulate

import pytest
from ampflash import RequestError
from ampflash.generation.outputs import join_deltas
from ampflash.generation.reply import Reply
from grammar_driver import Model, calls_of
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from released import QWEN_TOKENIZER
from vocabularies import QWEN_XML_TEMPLATE, prompts_of, qwen_like, with_qwen_like_tokenizer

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NO_THINKING = {"enable_thinking": False}
EXAMPLE = "<tool_call>\n<function=f>\n<parameter=b>\n1\n</parameter>\n</function>\n</tool_call>"


def tool(name, /, strict=False, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"function": {"name": name, "strict": strict, "parameters": schema}}


TOOLS = [tool("f", a=STRING, b=STRING, n=INTEGER), tool("go", strict=True, to={"enum": ["Paris", "Rome"]})]


def call(name, /, **texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Model(qwen_like(tmp_path_factory.mktemp("small"), QWEN_XML_TEMPLATE), "<|im_end|>")


@pytest.fixture(scope="module", params=["small", "released"])
def qwen(request, tmp_path_factory):
    if request.param == "small":
        return request.getfixturevalue("small")
    if not QWEN_TOKENIZER.exists():
        pytest.skip("AMPFLASH_TEST_QWEN_FILES names no folder with a tokenizer")
    folder = with_qwen_like_tokenizer(tmp_path_factory.mktemp("released"), QWEN_XML_TEMPLATE)
    shutil.copy(QWEN_TOKENIZER, folder)
    return Model(prompts_of(folder, 248_320, "qwen3_5"), "<|im_end|>")


def deltas_of(model, text, finish="stop", **fields):
    """The deltas of the reply `text`, which the request's grammar must let through."""
    job, grammar = model.start({"tools": TOOLS} | NO_THINKING | fields)
    reply, deltas = Reply(job, 0, model.prompts.tokenizer), []
    tokens = model.encode(text) + [model.stop] * (finish == "stop")
    for count, token in enumerate(tokens, 1):
        assert grammar is None or grammar.allows(token), model.prompts.tokenizer.decode(tokens[:count])
        if grammar and token != model.stop:
            grammar.advance(token)
        deltas.append(reply.add(token, 0.0, [], finish if count == len(tokens) else None))
        if deltas[-1].finish_reason:
            break
    return deltas


def read(model, text, finish="stop", **fields):
    reply = join_deltas(deltas_of(model, text, finish, **fields))
    assert (reply.finish_reason == "tool_calls") == bool(reply.tool_calls)
    return reply.reasoning, reply.text, calls_of(reply)


def test_a_reply_begins_inside_its_reasoning(qwen):
    text = f"First,\n\nthink.\n</think>\n\nNow.\n\n{call('f', a='1', n='2')}\n{call('f')}"
    calls = [("f", {"a": "1", "n": 2}), ("f", {})]
    assert read(qwen, text, enable_thinking=True) == ("First,\n\nthink.", "Now.\n\n", calls)
    assert read(qwen, "<think>\nAgain.\n</think>\n\n</think>\nYes.", enable_thinking=True) == ("Again.", "Yes.", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("007", "null", "true", '{"a": 1}', '"x"', "")),
        (INTEGER, " 12345678901234567890123 ", 12345678901234567890123),
        *((INTEGER, text, text) for text in ("three", "1,000", "NaN", "007")),
        ({"type": "int"}, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, '["a\nb"]', ["a\nb"]),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "None of them", "None of them"),
        ({"type": ["string", "integer"]}, "1234567", 1234567),
        ({"type": ["string", "array"]}, "[a link](x)", "[a link](x)"),
        ({"enum": ["None", "1", None]}, "None", "None"),
        ({"$ref": "#/properties/other"}, "1", "1"),
        ({"allOf": [{"$ref": "#/properties/other"}, {"description": "Zip code."}]}, "10115", "10115"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "plain words", "plain words"),
    ],
)
def test_a_value_gets_its_type_from_the_schema(small, schema, text, value):
    ((_, arguments),) = read(small, call("f", a=text), tools=[tool("f", a=schema, other=STRING)])[2]
    assert (arguments, type(arguments["a"])) == ({"a": value}, type(value))


AWKWARD_VALUES = [
    *("\n\n  indented\n\n", "\n", "a\n  ", "é世😀\r\n\t\\"),
    *("close it with </parameter>", "a\n</parameter>\nb", "</function>", "a\n</function>\nb", "grep '<parameter=b>'"),
    '<x>\n  <parameter name="b">\n    1\n  </parameter>\n  <parameter name="c"/>\n</x>',
    '<parameter name="b">\n1\n</parameter>\n<parameter name="c">\n2\n</parameter>',
    "s = '<function=f><parameter=a>1</parameter><parameter=b>2</parameter></function>'",
    "<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>",
]


@pytest.mark.parametrize("value", AWKWARD_VALUES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_string_keeps_its_line_breaks_and_tags(qwen, value, choice):
    for arguments in ({"a": value}, {"a": value, "b": value}):
        assert read(qwen, call("f", **arguments), tool_choice=choice) == (None, "", [("f", arguments)])


@pytest.mark.parametrize("value", [EXAMPLE, "<think>a</think>", "ends with </parameter></function></tool_call>."])
def test_a_string_may_quote_markers(qwen, value):
    assert read(qwen, call("f", a=value) + call("f", n="1"))[2] == [("f", {"a": value}), ("f", {"n": 1})]


def test_a_string_streams_as_it_is_written(qwen):
    deltas = deltas_of(qwen, call("f", a="if a < b:\n    go()\n" * 20), "length")
    sent = list(accumulate(sum(len(each.arguments) for each in delta.tool_calls) for delta in deltas))
    assert sent[len(sent) // 2] > sent[-1] // 3


@pytest.mark.parametrize(
    "slip",
    [
        "<tool_call><function=f><parameter=a>x</parameter><parameter=n>1</parameter></function></tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx</parameter>\n\n<parameter=n>\n1\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n <parameter=a>\nx\n </parameter>\n <parameter=n>\n1\n </parameter>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=n>\n1\n</parameter>\n</function>",
    ],
)
def test_a_slip_with_one_meaning_is_read_as_meant(qwen, slip):
    meant = ("f", {"a": "x", "n": 1})
    assert read(qwen, slip) == (None, "", [meant])
    assert read(qwen, f"{slip}\n{call('f')}") == (None, "", [meant, ("f", {})])


@pytest.mark.parametrize(
    "text",
    [
        call("f", a="1", b="2").replace("=b", "=a"),
        call("f", a="x\n<parameter=unknown>\ny"),
        call("f", a="1").replace("=a", ' name="a"'),
        call("f", a="1", b="2").replace("=b", ' name="b"'),
        "<tool_call>\n<function=f\n</tool_call>",
    ],
)
def test_any_other_slip_is_text_and_spares_the_next_call(qwen, text):
    _, content, calls = read(qwen, text + call("f", n="1"))
    assert (content, calls) == (text, [("f", {"n": 1})])


@pytest.mark.parametrize(
    "text",
    [
        call("f", a="<parameter=z>", b="1</parameter>"),
        call("f", a="s = '''<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>'''"),
        call("f", a="1\n</parameter>\n<parameter=z>\n2</parameter>"),
        call("f", a="1\n</parameter>\n\n<parameter=b>2"),
        call("f", a="1\n</parameter>"),
        call("f", a="It ends so:\n</parameter>\n</function>\n</tool_call>\nThat is all."),
        call("f", a=f"Begin:\n</function>\n<tool_call>\nas in\n{EXAMPLE}"),
    ],
)
def test_a_call_with_two_likely_readings_is_text(qwen, text):
    for several in (True, False):
        assert read(qwen, text, tools=TOOLS[:1], parallel_tool_calls=several) == (None, text, [])


def test_a_value_that_a_grammar_kept_open_past_the_end_of_its_call_makes_no_call(qwen):
    fields = {"tools": TOOLS[:1], "tool_choice": "required"} | NO_THINKING
    meant = call("f", a='<parameter name="x">', b="y")
    assert not qwen.accepts(fields, meant)
    steered = meant.replace("</tool_call>", "Hm.\n</parameter>\n</function>\n</tool_call>")
    assert read(qwen, steered, **fields) == (None, steered, [])


NOTATION = ["\n", "x", "</parameter>", "\n</parameter>\n", "</function>", "<function=f>", '<parameter name="q">']
NOTATION += ["<parameter=a>", "<parameter=b>", "<parameter=z>", "\n</parameter>\n</function>\n</tool_call>"]


def test_values_full_of_tags_are_read_as_meant_or_not_at_all(small):
    choose = random.Random(1)
    job, _ = small.start({"tools": TOOLS[:1]} | NO_THINKING)
    exact = 0
    for _ in range(500):
        meant = {key: "".join(choose.choices(NOTATION, k=choose.randint(0, 4))) for key in "ab"}
        reply = small.reply_to(job, small.encode(text := call("f", **meant)))
        if not reply.tool_calls:
            assert reply.text == text
            continue
        (made,) = (json.loads(each.arguments) for each in reply.tool_calls)
        exact += made == meant
        # No reader can tell these values from another call that has the very same text, and no tag in its values.
        assert made == meant or (call("f", **made) == text and not re.search("<parameter=|</parameter>", str(made)))
    assert exact > 200


def test_text_may_follow_a_call(qwen):
    first, second = ("f", {"a": "1"}), ("f", {"a": "2"})
    text = f"{call('f', a='1')}\nAnd:\n{call('f', a='2')}\nDone."
    assert read(qwen, text) == (None, "And:\nDone.", [first, second])
    for each in (text, text.replace("And:\n", "")):
        assert read(qwen, each, parallel_tool_calls=False) == (None, "", [first])


def test_a_value_keeps_a_special_token(qwen):
    text = f"<|im_start|>{call('f', a='<|im_start|>user')}"
    assert read(qwen, text, tools=TOOLS[:1]) == (None, "", [("f", {"a": "<|im_start|>user"})])


def test_a_call_without_its_opening_token_counts_only_at_the_end_and_for_a_known_function(qwen):
    def bare(name, **texts):
        return "Now.\n" + call(name, **texts).removeprefix("<tool_call>\n")

    assert read(qwen, bare("f", n="1")) == (None, "Now.\n", [("f", {"n": 1})])
    for text in (bare("f") + " Like so.", bare("unknown"), bare("go", to="Oslo"), "<div>\n<b>\n<"):
        assert read(qwen, text) == (None, text, [])


PROSE = [
    "The tag <tool_call> opens a call,\nand </tool_call>\n\ncloses it.",
    "Write `<tool_call>`, then `<tool_call></tool_call>` or <tool_call><tool_call>.",
    "<tool_call>\n\nis a tag, as is <tool_call>\n<function=f> with a name.",
    f"For example:\n```\n{EXAMPLE}\n```\nThat is all.",
    "It writes <think> to begin, and no more.",
]


@pytest.mark.parametrize("text", PROSE)
def test_a_quoted_marker_is_text_and_stalls_no_stream(qwen, text):
    assert join_deltas(deltas_of(qwen, f"{text} So", "length")[:-1]).text.startswith(text)
    assert read(qwen, f"{text}\n{call('go', to='Rome')}") == (None, f"{text}\n", [("go", {"to": "Rome"})])
    assert read(qwen, f"{text}\n</think>\n\nYes </think>", enable_thinking=True) == (text, "Yes </think>", [])


@pytest.mark.parametrize("end", ["", "\n</think>\n\n"])
def test_calls_that_end_the_reasoning_are_made(qwen, end):
    text = f"Ask.\n\n{call('f', n='1')}\n{call('f', n='2')}{end}"
    assert read(qwen, text, enable_thinking=True) == ("Ask.", "", [("f", {"n": 1}), ("f", {"n": 2})])
    assert read(qwen, text, enable_thinking=True, parallel_tool_calls=False)[2] == [("f", {"n": 1})]


@pytest.mark.parametrize("draft", [EXAMPLE, f"{EXAMPLE}\nOr not.", "<tool_call>\n<function=f>\n<parameter=a>\nhalf"])
def test_a_call_drafted_in_the_reasoning_stays_reasoning(qwen, draft):
    thought = f"Perhaps:\n{draft}"
    assert read(qwen, f"{thought}\n</think>\n\n{call('f')}", enable_thinking=True) == (thought, "", [("f", {})])
    assert read(qwen, f"{thought}\n</think>\n\nNo.", enable_thinking=True) == (thought, "No.", [])
    assert read(qwen, thought, "length", enable_thinking=True) == (thought, "", [])


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<function=f>", "</function>", "<parameter=a>"),
    *("<parameter=n>", "</parameter>", "\n", "\n", "x", "`", "1", EXAMPLE),
    "<tool_call>\n<function=f>\n<parameter=a>\n",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=10), st.booleans())
def test_whatever_a_model_writes_is_kept_and_its_calls_are_whole(small, fragments, thinking):
    deltas = deltas_of(small, "".join(fragments), tools=TOOLS[:1], enable_thinking=thinking)
    reply = join_deltas(deltas)
    assert all(isinstance(json.loads(each.arguments), dict) for each in reply.tool_calls)
    kept = "".join([reply.reasoning or "", reply.text, *(each.arguments for each in reply.tool_calls)])
    assert kept.count("x") == fragments.count("x")
    indexes = list(dict.fromkeys(piece.index for delta in deltas for piece in delta.tool_calls))
    assert indexes == list(range(len(indexes)))


def test_a_call_cut_short_does_not_look_whole(qwen):
    reply = join_deltas(deltas_of(qwen, "<tool_call>\n<function=f>\n<parameter=a>\nhalf", "length"))
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("length", '{"a": "half')


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
SCHEMAS = [
    {"properties": {"a": STRING, "b": INTEGER | {"maximum": 5}, "c": {"type": "boolean"}}, "required": ["b", "a"]},
    {"properties": {"a": STRING | {"pattern": "^[a-c]+$", "maxLength": 3}, "b": {"enum": ["1", "x\ny", 2, None]}}},
    {"properties": {"a": {"anyOf": [STRING | {"maxLength": 2}, INTEGER | {"minimum": 50}, {"type": "null"}]}}},
    {"properties": {"a": {"anyOf": [STRING | {"maxLength": 2}, {"items": {"const": 1}, "minItems": 1}]}}},
    {"properties": {"a": {"$ref": "#/$defs/node"}}, "required": ["a"], "$defs": {"node": NODE}},
    {"properties": {"a": {"$ref": "#"}, "b": {"const": True}}, "additionalProperties": False},
    {"oneOf": [{"properties": {key: {"const": key}}, "required": [key]} for key in "ab"]},
    {"additionalProperties": False},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_any_forced_call_fits_its_schema(small, schema):
    tools = [{"function": {"name": "f", "strict": True, "parameters": schema}}]
    phrases = ["\n</parameter>\n<", "\n<parameter=b>\n", "</parameter>", "</function>\n", "parameter=a", "None", "7"]
    for seed in range(4):
        reply = small.random_reply({"tools": tools, "tool_choice": {"name": "f"}} | NO_THINKING, seed, phrases)
        (made,) = reply.tool_calls
        Draft202012Validator(schema).validate(json.loads(made.arguments))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_call_takes_what_its_schema_allows_in_any_order(qwen, choice):
    either = {"anyOf": [STRING, INTEGER | {"maximum": 9}, {"items": INTEGER}, {"type": "null"}]}
    tools = [tool("f", strict=True, required=["a"], a={"enum": ["x"]}, b={"type": "boolean"}, c=either)]
    fields = {"tools": tools, "tool_choice": choice} | NO_THINKING
    for text, value in (("7", 7), ("77 x", "77 x"), ("[1, 2]", [1, 2]), ("None", None), ("", "")):
        assert read(qwen, call("f", c=text, b="False", a="x"), **fields)[2] == [
            ("f", {"c": value, "b": False, "a": "x"})
        ]
    wrong = [call("f"), call("f", a="y"), call("f", a="x", c="77"), call("f", a="x", d="1")]
    wrong += [call("f", a="x", b="true").replace("=b", "=a"), call("f", a="y").replace(">\n<function", "><function")]
    assert not any(qwen.accepts(fields, text) for text in wrong)
    assert qwen.accepts(fields, call("f2", a="y")) == (choice == "auto")


@pytest.mark.parametrize("schema", [{"pattern": "a(?=b)"}, {"not": {"const": "a"}}, {"$ref": "Edit"}])
def test_what_cannot_be_enforced_refuses_only_a_strict_tool(small, schema):
    with pytest.raises(RequestError, match="cannot be enforced"):
        small.start({"tools": [tool("f", strict=True, a=STRING | schema)]})
    assert read(small, call("f", a="a"), tools=[tool("f", a=STRING | schema)], tool_choice="required")[2]


def test_forced_calls_and_structured_output_follow_the_reasoning(qwen):
    formatted = {"response_format": {"type": "json_object"}, "tools": TOOLS}
    for fields, answer in (({"tools": TOOLS, "tool_choice": "required"}, call("f")), (formatted, '{"a": 1}')):
        assert qwen.accepts(fields, f"Hm.\n</think>\n\n{answer}")
        assert not any(qwen.accepts(fields, text) for text in (answer, "Hm.", "Hm.\n</think>\n\nYes."))
    assert qwen.accepts(formatted, f"Hm.\n</think>\n\n{call('f')}")


@pytest.mark.parametrize("tools", [TOOLS[:1], TOOLS], ids=["loose", "strict"])
def test_a_thinking_budget_outlasts_a_quoted_marker(qwen, tools):
    tokens = qwen.encode("Use <tool_call> for that, and then go on")
    _, grammar = qwen.start({"tools": tools, "thinking_token_budget": len(tokens)})
    for token in tokens:
        assert grammar.allows(token)
        grammar.advance(token)
    assert list(qwen.allowed(grammar)) == qwen.encode("</think>")
    assert not grammar.allows(tokens[0])


def test_rejected_drafts_leave_the_grammar_as_it_was(small):
    _, grammar = small.start({"tools": TOOLS, "thinking_token_budget": 30})
    tokens = small.encode(f"<tool_call> a <tool_call></think>{call('go', to='Rome')}<tool_call>")
    masks = []
    for token in tokens:
        masks.append(list(small.allowed(grammar)))
        grammar.advance(token)
    for mask in reversed(masks):
        grammar.retreat()
        assert list(small.allowed(grammar)) == mask


LARGE = {
    "enum": ([tool("f", a={"enum": [f"city number {n}" for n in range(20_000)]})], {"a": "city number 19999"}),
    "constants": ([tool("f", a={"oneOf": [{"const": f"c{n}"} for n in range(2000)]})], {"a": "c1999"}),
    "any order": ([tool("f", **{f"p{n}": STRING for n in range(64)})], {"p63": "a", "p0": "b"}),
    "optional": ([tool("f", **{f"p{n}": STRING for n in range(2048)})], {"p0": "a", "p7": "b", "p2047": "c"}),
    "int64": ([tool("f", a=INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1})], {"a": 2**62}),
    "pattern": ([tool("f", a=STRING | {"pattern": r"^(\w+\s?){1,20}$"})], {"a": "one two three four five"}),
    "length": ([tool("f", a=STRING | {"minLength": 9, "maxLength": 4096})], {"a": "one two\nthree four five"}),
    "null or a length": ([tool("f", a={"type": ["string", "array", "null"], "maxLength": 4096})], {"a": None}),
    "tools": (
        [*(tool(f"mcp__{n}", **{f"k{n}_{k}": STRING for k in range(8)}) for n in range(511)), tool("f", a=STRING)],
        {"a": "x"},
    ),
}


@pytest.mark.parametrize("qwen", ["released"], indirect=True)
@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_large_tools_work_through_a_whole_reply(qwen, case, choice):
    tools, arguments = LARGE[case]
    tools = [{"function": each["function"] | {"strict": True}} for each in tools]
    assert qwen.accepts({"tools": tools, "tool_choice": choice} | NO_THINKING, call("f", **arguments))
