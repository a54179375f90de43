"""Each kind of structured output at its documented limit, through a whole reply on Gemma-4's released vocabulary."""

import json
import random
import re
import sys

import pytest
from ampflash import RequestError, _native
from ampflash.chat import lark
from ampflash.chat.schema_numbers import LARGEST_NUMBER, with_writable_numbers
from ampflash.generation.structure import MAX_CHOICES, Structure
from ampflash.schema import parse_request
from ampflash.specs.grammar import CallRule, GrammarSpec
from hypothesis import assume, given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from llguidance import _lib
from released import needs_released_files, released_tokenizer_json
from tokenizers import Tokenizer

STOP = 1
WORDS = ("river", "stone", "Oslo", "quietly", "under", "naïve", "世界", "bridge", "seven", "lamps", "of", "the")


class Judge:
    def __init__(self, texts, encode):
        self.encode, self._size = encode, len(texts)
        self.vocabulary = _native.Vocabulary(_lib.__file__, texts, [STOP])

    def compile(self, **form):
        return self.vocabulary.compile(f"start: {parse_request(Structure, form).expression()}")

    def allows(self, grammar, token):
        return bool(grammar.mask(self._size)[token // 8] >> token % 8 & 1)

    def accepts(self, matcher, text):
        grammar = _native.read_grammar(GrammarSpec(matcher, None))
        for token in self.encode(text):
            if not self.allows(grammar, token):
                return False
            grammar.advance(token)
        return self.allows(grammar, STOP)


@pytest.fixture(scope="module")
def gemma():
    tokenizer = Tokenizer.from_buffer(released_tokenizer_json())
    special = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
    texts = []
    for token in range(tokenizer.get_vocab_size()):
        name = tokenizer.id_to_token(token)
        text = bytes.fromhex(name[3:5]) if re.fullmatch("<0x..>", name) else name.replace("▁", " ").encode()
        texts.append(b"\xff%d" % token if token in special or text == b"\xff" else text)
    return Judge(texts, lambda text: tokenizer.encode(text, add_special_tokens=False).ids)


@pytest.fixture(scope="module")
def ascii_only():
    return Judge([b"\xff0", b"\xff1", *(bytes([code]) for code in range(2, 128))], str.encode)


def phrases(count, words):
    choose = random.Random(0)
    return [f"{' '.join(choose.choices(WORDS, k=words))} {number}" for number in range(count)]


def strings(count, prefix="p"):
    return {f"{prefix}{number}": {"type": "string"} for number in range(count)}


@needs_released_files
@pytest.mark.parametrize("words", [2, 140], ids=["short", "nearly 4 MiB"])
def test_the_most_choices(gemma, words):
    texts = phrases(MAX_CHOICES, words)
    matcher = gemma.compile(choice=texts)
    assert [gemma.accepts(matcher, text) for text in (texts[0], texts[-1], texts[-1][:-1], "")] == [1, 1, 0, 0]


@needs_released_files
def test_an_enum_that_nearly_fills_a_schema(gemma):
    texts = phrases(26_000, 4)
    matcher = gemma.compile(json={"enum": texts})
    assert [gemma.accepts(matcher, f'"{text}"') for text in (texts[-1], texts[-1] + "0")] == [True, False]


@needs_released_files
def test_an_ambiguous_regex(gemma):
    matcher, words = gemma.compile(regex=r"(\w+\s?){1,20}"), phrases(1, 20)[0].split()
    assert [gemma.accepts(matcher, " ".join(words[:count])) for count in (20, 21)] == [True, False]


@needs_released_files
def test_the_longest_regex(gemma):
    names = [f"river{number:03}" for number in range(910)]
    regex = f"({'|'.join(names)})+"
    assert len(regex) == lark.MAX_PATTERN_LENGTH
    matcher = gemma.compile(regex=regex)
    assert [gemma.accepts(matcher, text) for text in ("river909river000", "river910")] == [True, False]


@needs_released_files
@pytest.mark.parametrize("others", [True, False], ids=["open", "closed"])
def test_the_most_optional_properties(gemma, others):
    schema = {"type": "object", "properties": strings(lark.MAX_OPTIONAL_PROPERTIES), "additionalProperties": others}
    matcher = gemma.compile(json=schema)
    assert [gemma.accepts(matcher, f'{{"p3": "x", "p2047": {value}}}') for value in ('"y"', 1)] == [True, False]


@needs_released_files
def test_the_most_properties(gemma):
    objects = {f"o{n}": {"type": "object", "properties": strings(127, f"k{n}_")} for n in range(64)}
    assert 128 * len(objects) == lark.MAX_PROPERTIES
    assert gemma.accepts(gemma.compile(json={"properties": objects}), '{"o0": {"k0_1": ""}, "o63": {"k63_126": "x"}}')


@needs_released_files
def test_a_long_call_that_is_only_checked_does_not_run_out_of_fuel(gemma):
    opener, closer = gemma.encode("<|tool_call><tool_call|>")
    body = gemma.vocabulary.compile(rf"start: /[\w\s]{{0,100000}}/ <[{closer}]>")
    grammar = _native.read_grammar(GrammarSpec(None, None, CallRule(opener, (closer,), body)))
    for token in (opener, *gemma.encode(phrases(1, 12_000)[0]), closer):
        assert grammar.allows(token)
        grammar.advance(token)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": strings(2049)}, "2,048 optional properties"),
        ({"properties": strings(8193), "required": list(strings(8193))}, "8,192 properties"),
        ({"type": "integer", "minimum": 2**63}, "beyond ±9,223,372,036,854,774,784"),
        ({"properties": {"id": {"enum": [1, [2**53 + 1]]}}}, "at most ±9,007,199,254,740,991"),
    ],
)
def test_past_a_limit_the_refusal_names_it(ascii_only, schema, named):
    with pytest.raises(RequestError, match=named):
        ascii_only.compile(json=schema)


def test_a_pattern_that_is_too_costly_is_explained(ascii_only):
    with pytest.raises(_native.InvalidRequest, match="in too many ways"):
        ascii_only.accepts(ascii_only.compile(regex="a?" * 4096), "a" * 4096)


@pytest.mark.parametrize(
    ("schema", "fitting", "unfitting"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, [0, -LARGEST_NUMBER, LARGEST_NUMBER], [2**63, -(2**63) - 1]),
        ({"minimum": 0, "maximum": 2**64 - 1}, [0, 1_800_000_000_000_000_001], [-1, 2**64]),
        ({"minimum": 10**18}, [10**18, LARGEST_NUMBER], [10**18 - 1]),
        ({"exclusiveMaximum": -(10**18)}, [-2 * 10**18], [-(10**18)]),
        ({"maximum": 2**53 + 3}, [2**53 + 2], [2**53 + 4]),
        ({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}, [-12.5, 10**18], []),
        ({"type": "number", "minimum": 5e-324, "maximum": 1}, [0.0001, 1], [0, 1.5]),
        ({"type": "object", "const": {"maximum": 1e30}}, [], [{"maximum": LARGEST_NUMBER}]),
        ({"type": "object", "properties": {"enum": {"type": "integer", "minimum": -(2**63)}}}, [{"enum": -5}], []),
        ({"type": "array", "items": {"type": "null"}, "maxItems": 100_000}, [[None] * 3], [[1]]),
    ],
)
def test_the_bounds_that_typed_languages_write(ascii_only, schema, fitting, unfitting):
    matcher = ascii_only.compile(json={"type": "integer"} | schema)
    assert [value for value in fitting + unfitting if ascii_only.accepts(matcher, json.dumps(value))] == fitting


@given(
    st.dictionaries(
        st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
        st.integers(-(2**64), 2**64) | st.floats(allow_nan=False, allow_infinity=False),
    )
)
def test_fitted_bounds_are_doubles_that_admit_nothing_new(schema):
    try:
        fitted = with_writable_numbers(schema)
    except RequestError:
        assume(False)
    assert all(float(bound) == bound and abs(bound) <= LARGEST_NUMBER for bound in fitted.values())
    for value in (bound + step for bound in [*schema.values(), *fitted.values()] for step in (-1, 0, 1)):
        assert Draft202012Validator(schema).is_valid(value) or not Draft202012Validator(fitted).is_valid(value)


def test_a_draft_that_is_undone_leaves_no_mask_behind(ascii_only):
    grammar = ascii_only.vocabulary.compile('start: "a" X "1" | "b" X "2"\nX: /x+/')
    for first, last in (b"a1", b"b2"):
        grammar.advance(first)
        grammar.advance(ord("x"))
        assert [token for token in b"12" if ascii_only.allows(grammar, token)] == [last]
        grammar.retreat()
        grammar.retreat()
