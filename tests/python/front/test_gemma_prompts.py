"""Our Gemma-4 prompt builder, against Google's template of July 2026 and the released tokenizer."""

import enum
import json
import logging
import sys
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from ampflash.chat import tokenizer as tokenizer_module
from ampflash.chat.conversation import Conversation
from ampflash.chat.formats import choose_writer
from ampflash.chat.formats.gemma4.prompt import PromptBuilder
from ampflash.chat.template import ChatTemplate
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.locate import open_model
from ampflash.checkpoints.source import TemplateFile
from ampflash.schema import parse_request
from harness import CHECKOUT, TARGET, user
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from released import TEMPLATES, needs_released_files, released_tokenizer_json
from vocabularies import text_of

BUILDER = PromptBuilder({}, skips_thought=True)

texts = st.text(st.sampled_from('ab Z\n\t{}[],:"\\<>é世'), max_size=8)  # these letters cannot spell a special token
names = st.from_regex(r"[a-cA-C_][a-c0-9_-]{0,3}", fullmatch=True) | st.sampled_from(["description", "type", "a b"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)


def schema_of(kind, **optional):
    optional |= {"description": texts, "nullable": st.booleans()}
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=optional)


def objects_of(inner):
    return st.fixed_dictionaries(
        {"type": st.just("object"), "properties": st.dictionaries(names, inner, max_size=3)},
        optional={"required": st.lists(names, max_size=2), "additionalProperties": st.just(False)},
    )


# Schemas with only the keywords that Google's template renders. Inside `items` it renders any keyword.
schemas = st.recursive(
    schema_of("string", enum=st.lists(texts, min_size=1, max_size=3))
    | st.sampled_from(["integer", "number", "boolean"]).flatmap(schema_of),
    lambda inner: objects_of(inner) | schema_of("array", items=inner | schema_of("integer", minimum=st.integers())),
    max_leaves=5,
)
results = st.fixed_dictionaries({"type": st.just("object")}, optional={"description": texts})
functions = st.fixed_dictionaries(
    {"name": names}, optional={"description": texts, "parameters": objects_of(schemas), "response": results}
)
IMAGE = {"type": "image", "image_url": "data:,"}
with_images = texts | st.tuples(texts, texts).map(
    lambda pair: [{"type": "text", "text": pair[0]}, IMAGE, {"type": "text", "text": pair[1]}]
)


@st.composite
def conversations(draw):
    """Conversations that Google's template renders well: a message has text or calls, and results follow calls."""
    messages = [{"role": draw(st.sampled_from(["system", "developer"])), "content": draw(texts)}] * draw(st.booleans())
    for kind in draw(st.lists(st.sampled_from(["user", "answer", "calls", "system"]), min_size=1, max_size=7)):
        thought = {"reasoning": draw(texts), "reasoning_content": draw(texts)} if draw(st.booleans()) else {}
        if kind == "user":
            messages.append({"role": "user", "content": draw(with_images)})
        elif kind == "answer":
            messages.append({"role": "assistant", "content": draw(texts), **thought})
        elif kind == "system" and messages and messages[-1]["role"] == "tool":
            continue  # our builder deliberately differs from Google's template here
        elif kind == "system":
            messages.append({"role": "system", "content": draw(texts)})
        else:
            arguments = st.dictionaries(names, values, max_size=3)
            calls = [
                {"id": f"c{len(messages)}.{name}", "function": {"name": name, "arguments": draw(arguments)}}
                for name in draw(st.lists(names, min_size=1, max_size=3, unique=True))
            ]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls, **thought})
            for call in draw(st.permutations(calls)):
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": draw(with_images)})
    return {
        "messages": messages or user("Hi"),
        "tools": [{"type": "function", "function": each} for each in draw(st.lists(functions, max_size=2))],
        "add_generation_prompt": draw(st.booleans()),
        "chat_template_kwargs": {"enable_thinking": draw(st.booleans()), "preserve_thinking": draw(st.booleans())},
    }


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    (folder / "tokenizer.json").write_bytes(released_tokenizer_json())
    return Tokenizer(open_model(str(folder)), needs_bos=True)


@pytest.fixture(scope="module")
def small():
    return Tokenizer(open_model(str(TARGET)), needs_bos=True)


def writer_of(text, tokenizer, layer_input_size=0):
    decoder = SimpleNamespace(family="gemma4", layer_input_size=layer_input_size)
    return choose_writer(text and TemplateFile(text, "the file"), decoder, tokenizer, {})


@needs_released_files
@pytest.mark.parametrize("file", ["2026-07-09.jinja", "e2b-2026-07-09.jinja"])
@settings(max_examples=200)
@given(fields=conversations())
def test_our_tokens_are_the_templates_wherever_it_renders_properly(released, file, fields):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    template = (TEMPLATES / file).read_text()
    variables = fields["chat_template_kwargs"] | {"add_generation_prompt": fields["add_generation_prompt"]}
    (text,), _ = render([fields["messages"]], fields["tools"], chat_template=template, bos_token="<bos>", **variables)
    segments = writer_of(template, released).write(parse_request(Conversation, fields))
    assert "".join(segments) == text
    assert [token for chunk in released.chunks(segments) for token in chunk] == released.encode(text)


@needs_released_files
def test_the_builder_serves_each_published_template_however_it_was_saved(small, caplog):
    caplog.set_level(logging.INFO)
    for file in TEMPLATES.iterdir():
        text = file.read_text()
        for saved in (text, text.replace("\n", "\r\n") + "\r\n", "{# mine #}\n" + text):
            assert writer_of(saved, small) == PromptBuilder({}, skips_thought=not file.name.startswith("e2b"))
        assert isinstance(writer_of(text.replace("system", "rules"), small), ChatTemplate)
    assert "own Gemma-4 prompt builder, as the file is a published template" in caplog.text


def test_without_a_template_the_config_tells_the_small_models_apart(small):
    assert text_of(writer_of(None, small), user("Hi")).endswith("<|turn>model\n<|channel>thought\n<channel|>")
    assert text_of(writer_of(None, small, layer_input_size=256), user("Hi")).endswith("<|turn>model\n")


@needs_released_files
@pytest.mark.latest
def test_a_text_in_chunks_has_the_tokens_of_the_whole(released, monkeypatch):
    prose = "".join(page.read_text() for page in sorted((CHECKOUT / "docs").glob("*.md")))[:16_000]
    odd = "世界😀𝄞" * 400 + " " * 700 + "12345,6.7\n" * 300 + "<turn|>" * 200 + "\n" * 90 + "x" * 300
    whole = released.encode(text := prose + odd + prose)
    for size in (300, 1001):
        monkeypatch.setattr(tokenizer_module, "CHUNK_CHARACTERS", size)
        assert len(list(released.chunks([prose]))) > 10
        assert released.encode(text) == whole
    blanks = "a" + " " * 20_000 + "b\n" * 3000
    assert released.decode(released.encode(blanks)) == blanks
    assert max(map(len, released.chunks([blanks]))) < 6000


def written(messages, **fields):
    """The prompt after the first question, with § for the quote token."""
    text = text_of(BUILDER, [*user("Go."), *messages], **fields)
    return text.partition("Go.<turn|>\n")[2].replace('<|"|>', "§")


def calling(*ids, name="f", **fields):
    calls = [{"id": each, "function": {"name": name, "arguments": {"n": n}}} for n, each in enumerate(ids)]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(call_id, text, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": text, **fields}


MODEL = "<|turn>model\n"
NEXT = f"{MODEL}<|channel>thought\n<channel|>"
FIRST, SECOND = (f"<|tool_call>call:f{{n:{n}}}<tool_call|>" for n in range(2))


def shown(text):
    return f"<|tool_response>response:f{{value:§{text}§}}<tool_response|>"


def test_thought_text_and_call_share_one_open_turn():
    messages = [calling("a", content="Let me look.", reasoning="Why?"), result("a", "x")]
    assert written(messages) == f"{MODEL}<|channel>thought\nWhy?\n<channel|>Let me look.{FIRST}{shown('x')}"


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        (
            [calling("a"), *user("Wait."), result("a", "x")],
            f"{MODEL}{FIRST}{shown('x')}<turn|>\n<|turn>user\nWait.<turn|>\n{NEXT}",
        ),
        ([calling("a", "b"), result("b", "y"), result("a", "x")], MODEL + FIRST + SECOND + shown("x") + shown("y")),
        ([calling(None, None), result(None, "x"), result(None, "y")], MODEL + FIRST + SECOND + shown("x") + shown("y")),
        ([calling("a", "a"), result("a", "x"), result("a", "y")], MODEL + FIRST + SECOND + shown("x") + shown("y")),
        ([calling(1), result(1, "x"), calling(1), result(1, "y")], MODEL + FIRST + shown("x") + FIRST + shown("y")),
        ([calling("a", "b"), result("b", "y")], MODEL + FIRST + SECOND + shown("[No result was given.]") + shown("y")),
        (
            [calling("a"), *user("Stop.")],
            f"{MODEL}{FIRST}{shown('[No result was given.]')}<turn|>\n<|turn>user\nStop.<turn|>\n{NEXT}",
        ),
        ([result("gone", "x", name="f")], f"<|turn>user\n[Result of an earlier call of f]\nx<turn|>\n{NEXT}"),
        ([calling("a"), result("a", "x", is_error=True)], MODEL + FIRST + shown("The tool reported an error:\nx")),
        (
            [calling("a"), result("a", [{"type": "file", "id": 7, "size": 3}])],
            MODEL + FIRST + shown("[file] {id: 7, size: 3}"),
        ),
        ([calling("a"), result("a", {"sum": 3})], MODEL + FIRST + shown("{sum: 3}")),
        (
            [calling(None, tool_responses=[{"name": "f", "response": {"sum": 3}}], content="Three.")],
            f"{MODEL}{FIRST}<|tool_response>response:f{{sum:3}}<tool_response|>Three.<turn|>\n{NEXT}",
        ),
    ],
)
def test_results_are_paired_with_their_calls_and_none_is_lost(messages, prompt):
    assert written(messages) == prompt


@pytest.mark.parametrize(
    ("arguments", "notation"),
    [
        ('{"path": "a", "text": "hal', "{path:§a§,text:§hal§}"),
        ("null", "{}"),
        ('{"a":1}{"a":2}', '{arguments:§{"a":1}{"a":2}§}'),
        ("", "{}"),
        ('{"a": null}', "{a:null}"),
        (json.dumps('{"a": 1}'), "{a:1}"),
        ("[1]", "{arguments:[1]}"),
        ("{'a': 1}", "{arguments:§{'a': 1}§}"),
        ('{"xml:lang": 1}', "{§xml:lang§:1}"),
    ],
)
def test_a_past_calls_arguments_are_shown_as_far_as_they_can_be_read(arguments, notation):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}
    assert written([call, result("a", "x")]) == f"{MODEL}<|tool_call>call:f{notation}<tool_call|>{shown('x')}"


def test_the_work_grows_in_step_with_calls_and_results():
    def lines_run(calls):
        ids, count = list(map(str, range(calls))), 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        messages, earlier = [calling(*ids), *(result(each, "x") for each in reversed(ids))], sys.gettrace()
        sys.settrace(trace)
        try:
            written(messages)
        finally:
            sys.settrace(earlier)
        return count

    assert lines_run(512) < 9 * lines_run(64)


def declared(parameters):
    text = text_of(BUILDER, user("Hi"), tools=[{"function": {"name": "f", "parameters": parameters}}])
    return text.partition("declaration:f")[2].partition("<tool|>")[0].replace('<|"|>', "§")


def declared_as_a(schema, **definitions):
    text = declared({"type": "object", "properties": {"a": schema}, "$defs": definitions})
    return text.partition("properties:{a:")[2].removesuffix("},type:§OBJECT§}}")


class Mode(enum.Enum):
    read = "r"
    write = "w"


class Edit(BaseModel):
    """One change."""

    old: str
    line: int = Field(default=1, ge=1)


@pytest.mark.parametrize(
    ("annotation", "notation"),
    [
        (int | None, "{nullable:true,type:§INTEGER§}"),
        (int | str, "{type:[§INTEGER§,§STRING§]}"),
        (Mode, '{description:§(title: "Mode")§,enum:[§r§,§w§],type:§STRING§}'),
        (Literal["x"], "{enum:[§x§],type:§STRING§}"),
        (Literal[1, 2], "{description:§(enum: [1, 2])§,type:§INTEGER§}"),
        (dict[str, str], '{description:§(additionalProperties: {type: "string"})§,properties:{},type:§OBJECT§}'),
        (
            Annotated[float, Field(gt=0, description="Size.")],
            "{description:§Size. (exclusiveMinimum: 0)§,type:§NUMBER§}",
        ),
        (object, "{}"),
        (
            list[Edit],
            "{items:{description:§One change.§,properties:{"
            "line:{description:§(default: 1, minimum: 1)§,type:§INTEGER§},"
            "old:{type:§STRING§}},required:[§old§],title:§Edit§,type:§OBJECT§},type:§ARRAY§}",
        ),
    ],
    ids=str,
)
def test_parameters_as_pydantic_writes_them(annotation, notation):
    schema = type("F", (BaseModel,), {"__annotations__": {"a": annotation}}).model_json_schema()
    assert (
        declared(schema)
        == f"{{description:§§,parameters:{{properties:{{a:{notation}}},required:[§a§],type:§OBJECT§}}}}"
    )


def test_schemas_that_pydantic_does_not_write():
    assert declared_as_a({"type": ["string", "null"]}) == "{nullable:true,type:§STRING§}"
    assert declared_as_a({"oneOf": [{"const": "x"}, {"const": "y"}]}) == "{enum:[§x§,§y§],type:§STRING§}"
    wrapped = {"allOf": [{"$ref": "#/$defs/d"}], "description": "Outer."}
    inner = {"type": "boolean", "description": "Inner."}
    assert declared_as_a(wrapped, d=inner) == "{description:§Outer.\nInner.§,type:§BOOLEAN§}"
    branches = [{"properties": {name: {"type": "string"}}} for name in "ab"]
    assert declared({"anyOf": branches}) == (
        '{description:§(anyOf: [{properties: {a: {type: "string"}}}, {properties: {b: {type: "string"}}}])§,'
        "parameters:{properties:{a:{type:§STRING§},b:{type:§STRING§}},type:§OBJECT§}}"
    )


def test_references_that_recur_or_multiply_are_defined_once():
    doubling = {f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}} for n in range(200)}
    schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": doubling | {"d200": {"enum": ["last"]}}}
    text = declared(schema)
    assert 'd200: {enum: ["last"]}' in text
    assert len(text) < 20 * len(json.dumps(schema))
    assert declared_as_a({"$ref": "#"}) == '{description:§($ref: "#")§,properties:{},type:§OBJECT§}'
    by_id = {"properties": {"a": {"$ref": "Edit"}}, "$defs": {"Edit": {"$id": "Edit", "enum": ["x"]}}}
    assert '{$id: "Edit", enum: ["x"]}' in declared(by_id)
