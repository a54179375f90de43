"""Tool-call grammars: all calls must follow the model's syntax, and strict or forced ones their schema too."""

import re

import pytest
from ampflash import RequestError
from grammar_driver import Model, calls_of
from harness import TARGET
from hypothesis import given, settings
from hypothesis import strategies as st
from released import needs_released_files, with_released_tokenizer
from vocabularies import prompts_of, qwen_like

STRING = {"type": "string"}


def tool(name, /, strict=False, **properties):
    return {"function": {"name": name, "strict": strict, "parameters": {"type": "object", "properties": properties}}}


TOOLS = [
    tool("f", city=STRING, days={"type": "integer"}, paths={"type": "array"}, body=STRING, name=STRING, code=STRING),
    tool("shell", cmd=STRING),
    {"function": {"name": "any thing"}},
    tool("go", strict=True, to={"enum": ["Paris", "Rome"]}, note=STRING | {"minLength": 1}),
]


@pytest.fixture(scope="module")
def gemma():
    return Model(prompts_of(TARGET, 4096), "<turn|>")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Model(prompts_of(with_released_tokenizer(tmp_path_factory.mktemp("released")), 262_144), "<turn|>")


@pytest.fixture(params=["gemma", pytest.param("released", marks=needs_released_files)])
def model(request):
    return request.getfixturevalue(request.param)


def as_call(text):
    return f"<|tool_call>{text}<tool_call|>".replace("§", '<|"|>')


def let_through(model, fields, text):
    """Returns the job, and the tokens of `text` up to the first one that the job's grammar refuses."""
    job, grammar = model.start(fields)
    tokens = []
    for token in model.encode(text):
        if not grammar.allows(token):
            break
        grammar.advance(token)
        tokens.append(token)
    return job, tokens


def passes(model, fields, text):
    return let_through(model, fields, text)[1] == model.encode(text)


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("call:f{city:Lima§,days:3}", "call:f{city:§Lima§,days:3}"),
        ("call:f{city:10115§}", "call:f{city:§10115§}"),
        ('call:f{city:"Lima"}', "call:f{city:§Lima§}"),
        ("call:f{paths:['a.py','b, c.py']}", "call:f{paths:[§a.py§,§b, c.py§]}"),
        ('call:f{body:§x§,name="n.txt"}', "call:f{body:§x§,name:§n.txt§}"),
        ("call:shell(cmd:§pwd§)", "call:shell{cmd:§pwd§}"),
        ("shell{cmd:§pwd§}", "call:shell{cmd:§pwd§}"),
        ("call:f{days:3", "call:f{days:3}"),
        ("call:f{paths:[True]}", "call:f{paths:[true]}"),
        ("call:go{to:§Oslo§}", "call:go{to:§Rome§}"),
        ("call:go{note:§a §b§ c§,to:§Oslo§}", "call:go{note:§a §b§ c§,to:§Rome§}"),
    ],
)
def test_a_slip_is_refused_while_what_was_meant_can_still_be_written(model, slip, meant):
    _, tokens = let_through(model, {"tools": TOOLS}, as_call(slip))
    assert as_call(meant).startswith(model.prompts.tokenizer.decode(tokens))
    assert passes(model, {"tools": TOOLS}, f"Yes. {as_call(meant)}{as_call(meant)} More.")


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("call:f{code:§print(§hi§)§}", [("f", {"code": 'print("hi")'})]),
        ("call:go{note:§say §hi§!§,to:§Rome§}", [("go", {"note": 'say "hi"!', "to": "Rome"})]),
        ("call:f{ city: §a§ , days: 3, }", [("f", {"city": "a", "days": 3})]),
        ("call:f{city:null,days:§3§}", [("f", {"city": None, "days": "3"})]),
        ("call:unknown{city:3}", [("unknown", {"city": 3})]),
        ("call:any thing{first name:1}", [("any thing", {"first name": 1})]),
        ("call:go{to:§Rome§,note:§open(§/tmp/a§)§}", [("go", {"to": "Rome", "note": 'open("/tmp/a")'})]),
        ("call:go{note:§a = §§§}", []),
        ("call:f{body:§x§ name§n.txt§}", []),
        ("call:f{city:§a§,city:§b§}", []),
        ("call:f{code:§x.split(§,§)§}", []),
        ("call:f{code:§d = {§} # no§}", []),
        ("call:f{body:§He said §, and left§}", []),
        ("call:f{city:§Lima}", []),
        ("call:f{days:3 days}", []),
        ("call:f{other:3d model§}", []),
    ],
)
def test_no_value_is_cut_short_so_a_call_is_as_meant_or_else_text(model, text, calls):
    job, tokens = let_through(model, {"tools": TOOLS}, as_call(text))
    assert tokens == model.encode(as_call(text))
    reply = model.reply_to(job, tokens)
    assert (calls_of(reply), reply.text) == (calls, "" if calls else text.replace("§", '"'))


keys = st.text("ab :{é", min_size=1, max_size=3)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a {}[],:"\\\n世', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.sampled_from(["f", "g"]), st.dictionaries(keys, values, max_size=3))
def test_any_call_in_the_notation_passes_and_reads_back(gemma, name, arguments):
    job, tokens = let_through(gemma, {"tools": TOOLS}, gemma.written({"name": name, "arguments": arguments}))
    assert calls_of(gemma.reply_to(job, tokens)) == [(name, arguments)]


def test_a_strict_function_of_qwens_is_held_to_its_schema_and_the_others_are_free(tmp_path):
    qwen = Model(qwen_like(tmp_path), "<|im_end|>")
    calls = [("go", {"to": "Rome"}), ("go", {"to": "Oslo"}), ("f", {"to": "Oslo"}), ("gone", {})]
    texts = [qwen.written({"name": name, "arguments": arguments}) for name, arguments in calls]
    assert [passes(qwen, {"tools": TOOLS}, text) for text in texts] == [True, False, True, True]


@pytest.mark.parametrize("pattern", [r"^[A-Z]{2}\d$", "b+c", r"^a|\$$", r"^(x|y/)z", "[|^]$"])
@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {}], ids=["forced", "strict"])
def test_a_pattern_matches_as_in_json_schema(gemma, pattern, fields):
    fields = fields | {"tools": [tool("f", strict=not fields, a=STRING | {"pattern": pattern, "maxLength": 4})]}
    for text in ("AB1", "AB12", "abbc", "abbcd", "ba", "b$", "y/z1", "z", "a|", ""):
        fits = bool(re.search(pattern, text)) and len(text) <= 4
        assert passes(gemma, fields, as_call(f"call:f{{a:§{text}§}}")) == fits, text


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"pattern": "a(?=b)"}, "pattern"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"$ref": "Edit"}, "ref"),
        ({"allOf": [{"maxLength": 1}, {"maxLength": 2}]}, "allOf"),
    ],
)
def test_what_cannot_be_enforced_refuses_only_a_strict_tool(gemma, schema, named):
    with pytest.raises(RequestError, match=f"{named}.* cannot be enforced"):
        gemma.start({"tools": [tool("f", strict=True, a=STRING | schema)]})
    assert passes(gemma, {"tools": [tool("f", a=STRING | schema)], "tool_choice": "required"}, as_call("call:f{a:§§}"))


def test_a_strict_tool_takes_all_that_its_schema_allows(gemma):
    pair = {"prefixItems": [STRING], "items": {"type": "integer"}, "maxItems": 3}
    fields = {"tools": [tool("f", strict=True, a={"enum": ["x"], "nullable": True}, b=pair)]}
    fields["tools"][0]["function"]["parameters"]["required"] = ["b"]
    calls = ["a:null,b:[§x§]", "b:[§x§,1,2],a:§x§", "b:[§x§,1,2,3]", "a:null"]
    assert [passes(gemma, fields, as_call(f"call:f{{{each}}}")) for each in calls] == [True, True, False, False]


LARGE = {
    "enum": ([tool("f", a={"enum": [f"city number {n}" for n in range(20_000)]})], "call:f{a:§city number 19999§}"),
    "optional": (
        [tool("f", **{f"p{n:04}": STRING for n in range(2048)})],
        "call:f{p0000:§a§,p0007:§b§,p2046:§c§,p2047:§d§}",
    ),
    "int64": (
        [tool("f", a={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})],
        f"call:f{{a:{2**62}}}",
    ),
    "pattern": ([tool("f", a=STRING | {"pattern": r"^(\w+\s?){1,20}$"})], "call:f{a:§one two three four five§}"),
    "length": ([tool("f", a=STRING | {"minLength": 9, "maxLength": 4096})], "call:f{a:§one two three four five§}"),
    "tools": (
        [tool(f"mcp__server__tool_{n}", **{f"key_{n}_{k}": STRING for k in range(8)}) for n in range(512)],
        "call:mcp__server__tool_511{key_511_3:§x§}",
    ),
}


@needs_released_files
@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_large_tools_work_through_a_whole_reply(released, case, choice):
    tools, call = LARGE[case]
    assert released.accepts({"tools": tools, "tool_choice": choice}, as_call(call))
