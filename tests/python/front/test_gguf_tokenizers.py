"""A tokenizer that is built from a GGUF file's vocabulary equals the model's own."""

import json
import random
import sysconfig
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.store import Store
from ampflash.checkpoints.gguf.tokenizer import build_tokenizer
from gguf_files import write
from harness import CHECKOUT, TARGET
from llama_cpp_tools import SOURCE
from released import needs_released_files, released_tokenizer_json

needs_vocabularies = pytest.mark.skipif(not SOURCE.is_dir(), reason="AMPFLASH_TEST_LLAMA_CPP names no folder")
SPECIAL = ["<bos>", "<|turn>", "<|channel>", '<|"|>', "<|image|>", "<unused7>", "<|im_end|>", "<think>", "<0x41>"]
# Latin and combining marks, Greek to Arabic, Indic scripts and Thai, symbols, kana, Han, Hangul and emoji
SCRIPTS = [(0, 0x370), (0x370, 0x700), (0x900, 0xE80), (0x2000, 0x2C00), (0x3000, 0x3100), (0x4E00, 0x9FFF)]
SCRIPTS += [(0xAC00, 0xD7A4), (0x1F300, 0x1FB00)]


def mixed_text(characters):
    """Prose, code, numbers, runs of white space, special tokens' spellings and words of many scripts, shuffled."""
    draw = random.Random(0)
    files = [*sorted((CHECKOUT / "docs").glob("*.md")), *sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))]
    known, pieces = "".join(file.read_text() for file in files), []
    while len(pieces) < characters // 50:
        start, script = draw.randrange(len(known)), draw.choice(SCRIPTS)
        pieces += [
            known[start : start + 200],
            "".join(chr(draw.randrange(*script)) for _ in range(draw.randrange(20))),
            draw.choice(" \n\t\r") * draw.randrange(40),
            str(draw.getrandbits(draw.randrange(1, 60))),
            draw.choice([*SPECIAL, "I'LL", "we've", "e\u0301"]),
        ]
    draw.shuffle(pieces)
    return "".join(pieces)


def tokenizer_in(path):
    stored = build_tokenizer(Contents(Store(path.parent), path.name))
    return Tokenizer(SimpleNamespace(tokenizer=lambda: stored), needs_bos=False)


def assert_equal(ours, theirs, characters):
    text = mixed_text(characters)
    ids = theirs.encode(text, add_special_tokens=False).ids
    assert ours.encode(text) == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)
    assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


def as_ollama_writes(definition, path):
    """Writes a Gemma-4 tokenizer in the dialect of Ollama's convert_gemma4.go."""
    content = json.loads(definition)
    vocabulary, special = content["model"]["vocab"], {token["id"] for token in content["added_tokens"]}
    metadata = {
        "model": "llama",
        "pre": "gemma4",
        "tokens": sorted(vocabulary, key=vocabulary.get),
        "token_type": [3 if index in special else 1 for index in range(len(vocabulary))],
        "merges": [" ".join(merge) for merge in content["model"]["merges"]],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    return write(path, {"general.architecture": "gemma4"} | metadata, {})


def test_a_vocabulary_in_ollama_s_dialect_gives_the_original_tokenizer(tmp_path):
    definition = (TARGET / "tokenizer.json").read_text()
    ours = tokenizer_in(as_ollama_writes(definition, tmp_path / "blob"))
    assert_equal(ours, tokenizers.Tokenizer.from_str(definition), 30_000)


@needs_vocabularies
@needs_released_files
def test_gemma_4_s_vocabulary_gives_its_released_tokenizer():
    theirs = tokenizers.Tokenizer.from_buffer(released_tokenizer_json())
    ours = tokenizer_in(SOURCE / "models/ggml-vocab-gemma-4.gguf")
    assert_equal(ours, theirs, 1_000_000)
    assert ours.special_spellings and set(ours.special_spellings) == {
        token.content for token in theirs.get_added_tokens_decoder().values()
    }


@needs_vocabularies
@pytest.mark.parametrize(("name", "reference"), [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")])
def test_qwens_rules_are_those_of_transformers(name, reference):
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    metadata = Contents(Store(path.parent), path.name).metadata
    tokens, kinds, merges = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges"))
    theirs = getattr(pytest.importorskip("transformers"), reference)(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[tuple(each.split(" ")) for each in merges]
    ).backend_tokenizer
    theirs.add_special_tokens([token for token, kind in zip(tokens, kinds, strict=True) if kind == 3])
    theirs.add_tokens([token for token, kind in zip(tokens, kinds, strict=True) if kind == 4])
    assert_equal(tokenizer_in(path), theirs, 500_000)


@needs_vocabularies
@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gpt-2"])
def test_the_cases_that_llama_cpp_recorded_from_the_real_tokenizers(name):
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    wanted = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    # Qwen's tokenizer composes accents, and llama.cpp's does not. A few cases have llama.cpp's result.
    cases = [(text, ids) for text, ids in zip(texts, wanted, strict=True) if unicodedata.is_normalized("NFC", text)]
    tokenizer = tokenizer_in(path)
    assert [(text, tokenizer.encode(text)) for text, _ in cases] == cases
