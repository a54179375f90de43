"""Drives grammars token by token, as the engine does, and validates their output with jsonschema and `re`."""

import json
import re

import jsonschema
import pytest
from ampflash import RequestError
from grammar_driver import Model
from harness import TARGET
from vocabularies import gemma_sized, prompts_of, qwen_like

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
NOT_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
AWKWARD = 'a "b" \\ /c/ %json <[1]> \n é世\x00'
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "minLength": 1, "maxLength": 6},
        "Count": {"type": "integer", "minimum": -3, "maximum": 120},
        "mode": {"enum": ["r", "rw", "", AWKWARD, 3, None, [1, "x"], {"k": True}]},
        "limit": {"anyOf": [{"type": "number", "minimum": 0.5, "maximum": 9}, {"type": "string"}, {"type": "null"}]},
        "tree": {"$ref": "#/$defs/tree"},
        "odd: key": {"type": ["boolean", "null"]},
        "env": {"type": "object", "additionalProperties": {"type": "integer"}},
        "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "extra": {},
    },
    "required": ["path", "mode"],
    "additionalProperties": False,
    "$defs": {"tree": {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}},
}
FITTING = [
    {"path": "a", "mode": ""},
    {"path": '{,}\n"\\', "Count": -3, "mode": AWKWARD, "limit": 0.75, "tree": {"kids": [{}, {"kids": []}]}},
    {
        "path": "世😀",
        "mode": {"k": True},
        "limit": "",
        "env": {"A": 1, "b": -2},
        "pair": [True, False],
        "extra": [{"a": "b"}],
    },
]
UNFITTING = [
    {"path": "a"},
    {"path": "", "mode": "r"},
    {"path": "a", "mode": "w"},
    {"path": "a", "Count": 121, "mode": "r"},
    {"path": "a", "mode": "r", "pair": [True]},
    {"path": "a", "mode": "r", "tree": {"kids": [1]}},
    {"path": "a", "mode": "r", "unknown": 1},
]
TOOLS = [{"function": {"name": "edit", "parameters": SCHEMA}}, {"function": {"name": "edit.undo"}}]


@pytest.fixture(scope="module")
def gemma():
    return Model(prompts_of(TARGET, 4096), "<turn|>")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Model(qwen_like(tmp_path_factory.mktemp("qwen")), "<|im_end|>")


@pytest.fixture(params=["gemma", "qwen"])
def model(request):
    return request.getfixturevalue(request.param)


def structured(**form):
    return {"structured_outputs": form}


@pytest.mark.parametrize("thinking", [THINKING, NOT_THINKING])
def test_any_reply_that_is_let_through_has_the_form_asked_for(model, thinking):
    choices = ["yes", "yes, but", "", AWKWARD, "\x7f"]
    for seed in range(10):

        def text(seed=seed, **form):
            return model.random_reply(structured(**form) | thinking, seed).text

        jsonschema.validate(json.loads(text(json=SCHEMA)), SCHEMA)
        assert isinstance(json.loads(text(json_object=True)), dict)
        assert re.fullmatch(r"[0-9]{2,4}/(é|世+)\.", text(regex=r"^\d{2,4}/(é|世+)\.$"))
        assert text(choice=choices) in choices


@pytest.mark.parametrize("thinking", [THINKING, NOT_THINKING])
def test_any_required_call_that_is_let_through_fits_its_tool(model, thinking):
    names = set()
    for seed in range(25):
        reply = model.random_reply({"tools": TOOLS, "tool_choice": "required"} | thinking, seed)
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "edit" else {"const": {}})
            names.add(call.name)
    assert names == {"edit", "edit.undo"}


@pytest.mark.parametrize("arguments", FITTING + UNFITTING)
def test_a_call_as_the_template_writes_it_passes_if_it_fits(model, arguments):
    text = model.written({"name": "edit", "arguments": arguments})
    fits = jsonschema.Draft202012Validator(SCHEMA).is_valid(arguments)
    assert model.accepts({"tools": TOOLS, "tool_choice": "required"}, text) == fits == (arguments in FITTING)


def test_how_many_calls_and_which(model):
    edit, undo = {"name": "edit", "arguments": FITTING[0]}, {"name": "edit.undo", "arguments": {}}
    replies = [model.written(undo), model.written(edit), model.written(undo, undo, edit), "{}", ""]

    def accepted(**fields):
        return [model.accepts({"tools": TOOLS, **fields}, reply) for reply in replies]

    assert accepted(tool_choice="required") == [True, True, True, False, False]
    assert accepted(tool_choice="required", parallel_tool_calls=False) == [True, True, False, False, False]
    assert accepted(tool_choice={"function": {"name": "edit.undo"}}) == [True, False, False, False, False]
    assert accepted(response_format={"type": "json_object"}) == [True, True, True, True, False]
    assert accepted(response_format={"type": "json_object"}, tool_choice="none") == [False, False, False, True, False]


def test_reasoning_comes_once_and_first_and_must_be_closed(gemma, qwen):
    fields = structured(choice=["yes"])
    for model, thought in ((gemma, "<|channel>thought\nNo.<channel|>"), (qwen, "<think>\nNo.\n</think>\n\n")):
        replies = [thought + "yes", "yes", thought, thought * 2 + "yes", "yes" + thought, thought[:-9], "\n\nyes"]
        assert [model.accepts(fields | THINKING, reply) for reply in replies] == [True] * 2 + [False] * 5
        assert not model.accepts(fields | NOT_THINKING, thought + "yes")


def test_markers_stay_out_of_strings_but_may_be_spelt(qwen):
    assert not qwen.accepts(structured(json={"type": "string"}), '"<tool_call>"')
    assert qwen.accepts(structured(json={"type": "string"}), '"<tool_', 'call>"')


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize("form", [{}, structured(json_object=True)])
def test_a_spent_budget_leaves_only_the_closer(model, budget, form):
    markup = model.prompts.markup.reasoning
    _, grammar = model.start(THINKING | form | {"thinking_token_budget": budget})
    for token in model.encode(markup.opener + markup.label) + model.encode("a") * budget:
        assert len(model.allowed(grammar)) > 1
        grammar.advance(token)
    assert [*model.allowed(grammar)] == model.encode(markup.closer)
    grammar.advance(*model.encode(markup.closer))
    assert model.encode(markup.opener)[0] not in model.allowed(grammar)
    assert (model.stop in model.allowed(grammar)) == (not form)


def test_whitespace_is_bounded(gemma):
    spacings = ['{"a": 1, "b": 2}', '{"a":1,\n    "b":2\n}', "{" + " " * 65 + "}"]
    assert [gemma.accepts(structured(json_object=True), text) for text in spacings] == [True, True, False]
    fixed = structured(json_object=True, disable_any_whitespace=True)
    assert [gemma.accepts(fixed, text) for text in spacings] == [True, False, False]


def chained(links, levels=1):
    def nested(schema):
        return json.loads('{"type": "object", "additionalProperties":' * levels + json.dumps(schema) + "}" * levels)

    definitions = {f"d{n}": nested({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    return {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": definitions | {f"d{links}": {}}}


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "(" * 4000 + ")" * 4000}, "nested parentheses"),
        ({"json": {"type": "strung"}}, "strung"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "nsatisfiable"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"$ref": "#"}}, "cannot be enforced"),
        ({"json": json.loads('{"items":' * 64 + "{}" + "}" * 64)}, "more than 64 levels"),
        ({"json": {"const": "a" * 2**20}}, "larger than 1 MiB"),
        ({"json": "{"}, "EOF"),
        ({"json": {}, "regex": "a"}, "exactly one"),
        ({"grammar": "start: /a/"}, "exactly one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_with_its_reason(gemma, form, named):
    with pytest.raises(RequestError, match=named) as refusal:
        gemma.start(structured(**form))
    assert refusal.value.param.startswith("structured_outputs")


def test_references_and_patterns_have_limits(gemma):
    assert gemma.accepts(structured(json=chained(255, levels=58)), '{"a": {"b": {}}}')
    with pytest.raises(RequestError, match="at most 256 definitions"):
        gemma.start(structured(json=chained(256)))
    with pytest.raises(RequestError, match="at most 8,192 characters"):
        gemma.start(structured(json={"pattern": "a?" * 4097}))


def test_the_most_tools_and_odd_schemas_can_be_required(model):
    odd = [chained(100), {"properties": {"a": {"type": "string", "format": "path"}, "b": {"uniqueItems": True}}}, {}]
    plain = {"properties": {f"p{n}": {"type": "string"} for n in range(8)}}
    tools = [{"function": {"name": f"f{n}", "parameters": each}} for n, each in enumerate(odd + [plain] * 509)]
    call = model.written({"name": "f511", "arguments": {"p3": "x"}})
    assert model.accepts({"tools": tools, "tool_choice": "required"}, call)


def test_a_vocabulary_of_gemmas_size(tmp_path):
    model = Model(gemma_sized(tmp_path), "<turn|>")
    names = json.loads(next(tmp_path.rglob("tokenizer.json")).read_bytes())["model"]["vocab"]
    _, grammar = model.start(structured(regex="( [a-c]+)*世"))
    starts = re.compile("(▁[a-c]+)*(▁|世)?")
    wanted = {token for name, token in names.items() if starts.fullmatch(name)} | {names["<0x20>"], names["<0xE4>"]}
    assert set(model.allowed(grammar)) == wanted
    assert max(wanted) > 4096

    _, grammar = model.start(structured(regex="(?s:.+)"))
    allowed = set(model.allowed(grammar))
    assert names["<|image|>"] - 1 in allowed
    assert not allowed & {names[name] for name in ("<|image|>", "<bos>", '<|"|>', "<turn|>", "<0x80>", "<0xFF>")}
    jsonschema.validate(json.loads(model.random_reply(structured(json=SCHEMA), 0).text), SCHEMA)
