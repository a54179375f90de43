"""GGUF headers are read as llama.cpp's `gguf` package reads them. Damaged and foreign files are refused by cause."""

import io
import json
import random
import shutil
import struct
import tracemalloc
from contextlib import suppress
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
from ampflash import StartupError
from ampflash.checkpoints.generation import read_defaults
from ampflash.checkpoints.gguf import header as header_module
from ampflash.checkpoints.gguf import tensor_types
from ampflash.checkpoints.gguf.file_names import choose_model, projectors
from ampflash.checkpoints.gguf.header import parse_header, read_header
from ampflash.checkpoints.locate import open_model
from ampflash.cli import plan
from ampflash.doctor.lossy_options import target_options
from ampflash.options import EngineOptions
from ampflash.startup.configure import configure_here
from ampflash.startup.prepare import prepare, prepare_without_weights
from gguf_files import EXPECTED, FOLDER, TARGETS, edited
from harness import TARGET, Server, user

Kind = gguf.GGMLQuantizationType
GEMMA, QWEN3, QWEN3_5 = TARGETS["gemma4"], TARGETS["qwen3"], TARGETS["qwen3_5"]
PARTS = sorted(FOLDER.glob("llama-*"))
FUZZED = ["gemma4-small", "gemma4-experts", "qwen3", "qwen3_5", "qwen3_5-experts", "dflash2", "assistant"]
FUZZ_CASES = 30  # for each file


def prepared(model, **options):
    return prepare(EngineOptions(model=str(model), device="cpu", **options), need_tokenizer=True)


def refusal(model, **options):
    with pytest.raises(StartupError) as error:
        prepared(model, **options)
    return str(error.value)


@cache
def header_of(path):
    return path.read_bytes()[: min(tensor.offset for tensor in read_header(path).tensors)]


def patched(path, after, skipped, new):
    """Writes the Gemma file to `path`, with `new` in place of the bytes that start `skipped` bytes past `after`."""
    content = GEMMA.read_bytes()
    start = content.index(after) + len(after) + skipped
    path.write_bytes(content[:start] + new + content[start + len(new) :])
    return path


def u64(number):
    return struct.pack("<Q", number)


def test_types_have_ggmls_numbers_and_sizes():
    for number, kind in tensor_types.SUPPORTED.items():
        assert kind == (Kind(number).name, *gguf.GGML_QUANT_SIZES[Kind(number)])
    others = [kind for kind in Kind if kind not in tensor_types.SUPPORTED]
    assert [tensor_types.unsupported_name(kind) for kind in others] == [kind.name for kind in others]


@pytest.mark.parametrize("path", [QWEN3_5, FOLDER / "dflash2.gguf", PARTS[1]], ids=lambda path: path.stem)
def test_headers_are_read_as_by_the_gguf_package(path, monkeypatch):
    monkeypatch.setattr(header_module, "_CHUNK_BYTES", 67)  # so that fields straddle reads
    reference, header = gguf.GGUFReader(path), read_header(path)
    fields = {key: field.contents() for key, field in reference.fields.items() if not key.startswith("GGUF.")}
    assert {key: np.float32(v) if isinstance(v, float) else v for key, v in header.metadata.items()} == fields
    assert [(each.name, each.dtype, each.shape[::-1], each.offset) for each in header.tensors] == [
        (each.name, each.tensor_type.name, tuple(each.shape), each.data_offset) for each in reference.tensors
    ]


@pytest.mark.latest
@pytest.mark.parametrize("name", TARGETS)
def test_the_tokenizer_and_the_defaults_come_from_the_file(name):
    model = prepared(TARGETS[name])
    assert model.tokenizer.encode(EXPECTED[name]["text"], add_special_tokens=True) == EXPECTED[name]["tokens"]
    assert (model.defaults.temperature, model.defaults.top_k, model.defaults.top_p) == (0.7, 20, 0.95)
    assert model.tokenizer.token_id("<turn|>" if "gemma" in name else "<|im_end|>") in model.stop_tokens


def test_a_file_without_sampling_settings_gets_llama_cpps(tmp_path):
    without = dict.fromkeys(f"general.sampling.{key}" for key in ("temp", "top_k", "top_p"))
    defaults = prepared(edited(QWEN3, tmp_path / "model.gguf", without)).defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p, defaults.min_p) == (0.8, 40, 0.95, 0.05)


def test_the_12b_is_known_by_its_size_and_has_its_stray_tokens_suppressed(tmp_path):
    path = edited(GEMMA, tmp_path / "model.gguf", {"gemma4.block_count": 48, "gemma4.embedding_length": 3840})
    suppressed = [read_defaults(open_model(str(each)), "auto", {}).suppress_tokens for each in (path, GEMMA)]
    assert suppressed == [[258882, 258883], []]


def test_serve_answers_with_the_files_template():
    with Server(PARTS[0], "--device", "cpu", "--load-format", "gguf") as server:
        request = {"messages": user("hello"), "max_tokens": 2, "return_token_ids": True}
        answer = server.http.post("/v1/chat/completions", json=request).json()
        text = server.http.post("/detokenize", json={"tokens": answer["prompt_token_ids"]}).json()["prompt"]
    assert text == "user: hello\nassistant:"
    assert answer["usage"]["completion_tokens"] == 2


def test_plan_needs_only_the_header(tmp_path, capsys, caplog):
    def memory(path):
        plan.main([str(path), "--json", "--device", "cpu", "--gpu-memory-limit", "1GiB"])
        return json.loads(capsys.readouterr().out)["memory"]

    (cut := tmp_path / "model.gguf").write_bytes(header_of(GEMMA))
    assert memory(cut) == memory(GEMMA)
    assert "model.gguf is truncated" in caplog.text
    assert f"is truncated: it has {cut.stat().st_size:,} of" in refusal(cut)


def test_a_file_cut_anywhere_is_called_truncated():
    content = GEMMA.read_bytes()
    for length in [*range(100), *range(100, len(header_of(GEMMA)), 101), len(content) - 33]:
        with pytest.raises(StartupError, match="is truncated"):
            parse_header(io.BytesIO(content[:length]), GEMMA, length).check_whole()


@pytest.mark.parametrize(
    ("after", "skipped", "new", "message"),
    [
        (b"", 0, b"PK\3\4", "is not a GGUF file"),
        (b"", 0, b"version https://git-lfs", "is a Git LFS pointer"),
        (b"GGUF", 0, b"\0\0\0\3", "is a big-endian GGUF file"),
        (b"GGUF", 0, b"\1\0\0\0", "is a version 1 GGUF file"),
        (b"GGUF", 4, u64(2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"GGUF", 12, u64(2**20), "claims 1,048,576 metadata keys"),
        (b"GGUF", 20, u64(2**30), "claims 1,073,741,824 bytes for a name"),
        (b"general.architecture", 0, b"\x63", "'general.architecture' has values of the type number 99"),
        (b"general.architecture", 4, u64(2**40), "bytes for a string in 'general.architecture'"),
        (b"tokenizer.ggml.tokens", 8, u64(2**32), "claims 4,294,967,296 items in 'tokenizer.ggml.tokens'"),
        (b"tokenizer.ggml.scores", 8, u64(2**21), "bytes end inside the header"),
        (b"token_embd.weight", 0, b"\x09", "claims 9 dimensions for 'token_embd.weight'"),
        (b"token_embd.weight", 4, u64(33), "has the shape [320, 33], which no Q8_0 tensor can have"),
        (b"token_embd.weight", 12, u64(2**62), "which no Q8_0 tensor can have"),
        (b"token_embd.weight", 12, u64(321), "but the tensors before it end at"),
        (b"token_embd.weight", 24, u64(2**63), "but the tensors before it end at"),
        (b"token_embd.weight", 20, b"\x10", "of the type IQ2_XXS, such as 'token_embd.weight'"),
        (b"token_embd.weight", 20, b"\x90", "of the type IQ4_KS"),
        (b"token_embd.weight", 20, b"\xff", "of the type number 255"),
        (b"blk.0.attn_", 0, b"q", "lists the tensor 'blk.0.attn_q.weight' twice"),
    ],
)
def test_a_damaged_field_is_named_in_little_memory(tmp_path, after, skipped, new, message):
    path = patched(tmp_path / "model.gguf", after, skipped, new)
    tracemalloc.start()
    try:
        found = refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert found.startswith(str(path))
    assert message in found


VECTOR = np.ones(64, np.float32), Kind.F32


@pytest.mark.parametrize(
    ("source", "metadata", "tensors", "message"),
    [
        (QWEN3, {"general.architecture": "gpt-oss"}, {}, "the architecture 'gpt-oss', which ampflash does not"),
        (QWEN3, {"general.architecture": "clip"}, {}, "is a vision tower"),
        (QWEN3, {"general.type": "adapter"}, {}, "is an adapter file"),
        (QWEN3, {"qwen3.pooling_type": 3}, {}, "a model for embeddings"),
        (QWEN3, {"qwen3.block_count": None}, {}, "(qwen3.*): `block_count` is missing"),
        (QWEN3, {"qwen3.attention.head_count": "two"}, {}, "`attention.head_count`: Input should be a valid integer"),
        (QWEN3, {"qwen3.rope.scaling.type": "longrope"}, {}, "got 'longrope'"),
        (QWEN3, {"qwen3.rope.dimension_count": 32}, {}, "partial RoPE"),
        (QWEN3, {"tokenizer.ggml.pre": "viking"}, {}, "the splitting rule 'viking'"),
        (QWEN3, {"tokenizer.ggml.model": "t5"}, {}, "a tokenizer of the kind 't5'"),
        (QWEN3, {"tokenizer.ggml.merges": ["q q"]}, {}, "the merge 'q q'"),
        (QWEN3, {}, {"blk.0.attn_q.bias": VECTOR}, "the tensor 'blk.0.attn_q.bias', so it is a variant of qwen3"),
        (QWEN3, {}, {"token_embd.weight": None}, "has no tensor token_embd.weight"),
        (QWEN3, {}, {"blk.1.attn_norm.weight": VECTOR}, "tensors of layer 1, but a block_count of 1"),
        (GEMMA, {}, {"rope_freqs.weight": (VECTOR[0] * 2, Kind.F32)}, "rope_freqs that are not those of Gemma-4"),
        (QWEN3_5, {"qwen35.ssm.group_count": 4}, {}, "6 value heads"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, source, metadata, tensors, message):
    assert message in refusal(edited(source, tmp_path / "model.gguf", metadata, tensors))


def test_another_models_tokenizer_stands_in_for_an_unknown_one(tmp_path):
    path = edited(QWEN3, tmp_path / "model.gguf", {"tokenizer.ggml.pre": "viking"})
    assert prepared(path, tokenizer=str(QWEN3)).tokenizer.encode("the") == prepared(QWEN3).tokenizer.encode("the")


def test_a_file_without_a_template_says_where_to_get_one(tmp_path, caplog):
    path = edited(QWEN3_5, tmp_path / "blob", {"tokenizer.chat_template": None})
    assert prepared(path, tokenizer=str(QWEN3_5)).writer is not None
    assert "no chat template" not in caplog.text
    assert prepared(path).writer is None
    assert "no chat template, so chats will be refused. Name the original model with --tokenizer" in caplog.text


def test_a_tower_that_does_not_fit_is_refused_only_if_it_was_named(tmp_path, caplog):
    model = shutil.copy(GEMMA, tmp_path)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"GGUF")
    assert prepared(model).spec.vision is None
    assert "mmproj-F16.gguf is truncated" in caplog.text
    assert "mmproj-F16.gguf is truncated" in refusal(model, mmproj="mmproj-F16.gguf")
    assert "holds no vision tower" in refusal(model, mmproj=str(QWEN3))
    assert "mmproj.gguf is missing. Check the path" in refusal(model, mmproj=str(tmp_path / "mmproj.gguf"))
    assert "--mmproj goes only with a GGUF file" in refusal(TARGET, mmproj=str(QWEN3))


def test_quantized_tables_are_not_rounded_again(caplog):
    with caplog.at_level("INFO"):
        spec = prepared(GEMMA, embedding_precision="int8").spec
    assert spec.target.table_precision == "stored"
    assert "--embedding-precision int8 has no effect" in caplog.text
    assert not any("embedding_precision" in changes for changes in target_options(spec))


def test_random_weights_are_refused():
    assert "--load-format dummy cannot imitate a GGUF file" in refusal(GEMMA, load_format="dummy")


def test_any_part_or_the_folder_names_the_whole_model(tmp_path):
    for part in PARTS:
        shutil.copy(part, tmp_path)
    for name in (tmp_path / PARTS[1].name, tmp_path, f"{tmp_path}:q4_k_m"):
        tensors = prepared(name).spec.target.checkpoint.tensors
        assert {Path(tensor.path).name for tensor in tensors} == {part.name for part in PARTS}


def test_a_part_that_is_missing_or_wrong_is_named(tmp_path):
    first, second, third = (Path(shutil.copy(part, tmp_path)) for part in PARTS)
    third.write_bytes(third.read_bytes()[:-100])
    assert f"{third} is truncated" in refusal(first)
    shutil.copy(second, third)
    assert f"{third} holds part 2, not part 3" in refusal(first)
    edited(PARTS[0], third, {"split.no": 2})
    assert "hold 10 different tensors, not the 13" in refusal(first)
    third.unlink()
    assert f"{third} is missing. It is part 3" in refusal(first)
    assert "must end in -00001-of-00003.gguf" in refusal(first.rename(tmp_path / "model.gguf"))
    assert f"{first} is missing. It is part 1" in refusal(second)
    assert f"There is no file {first}" in refusal(first)


REPOSITORY = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "MTP/mtp-m-Q8_0.gguf",
    "MTP/m-Q8_0-MTP.gguf",
    "imatrix_unsloth.gguf",
    *(f"m-{kind}.gguf" for kind in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_0", "Q4_0_4_4", "IQ4_XS", "Q8_0")),
    *(f"mmproj-{kind}.gguf" for kind in ("F32", "F16")),
]


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        (REPOSITORY, None, "m-Q4_K_M.gguf"),
        (REPOSITORY, "q4_k_m", "m-Q4_K_M.gguf"),
        (REPOSITORY, "UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (REPOSITORY, "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (REPOSITORY, "Q4_0", "m-Q4_0.gguf"),
        (REPOSITORY, "Q8_0", "m-Q8_0.gguf"),
        (REPOSITORY, "BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        (REPOSITORY, "mtp-m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"),
        (["m_q4_0-it.gguf", "m-it-mmproj.gguf"], None, "m_q4_0-it.gguf"),
        (["m_q4_0-it.gguf", "m.Q8_0.gguf"], "Q4_0", "m_q4_0-it.gguf"),
        (["dflash-m-Q8_0.gguf", "dflash-m-BF16.gguf"], "Q8_0", "dflash-m-Q8_0.gguf"),
    ],
)
def test_a_quantization_names_one_file(files, wanted, chosen):
    assert choose_model("a/b", files, wanted) == chosen


def test_a_quantization_that_names_no_file_or_several_is_refused_with_the_choices():
    with pytest.raises(
        StartupError, match="no F16 file, only BF16, IQ4_XS, Q4_0, Q4_0_4_4, Q4_K_M, Q8_0, UD-Q4_K_M, U"
    ):
        choose_model("a/b", REPOSITORY, "F16")
    with pytest.raises(StartupError, match=r"several such files: a-Q4_0\.gguf, b-Q4_0\.gguf"):
        choose_model("a/b", ["a-Q4_0.gguf", "b-Q4_0.gguf"], "Q4_0")


def test_the_projector_with_the_models_name_and_16_bits_comes_first():
    files = ["mmproj-other-F16.gguf", "mmproj-F16.gguf", "mmproj-m-Q8_0.gguf", "mmproj-m-F16.gguf", "m-Q4_0.gguf"]
    assert projectors(files, "m-Q4_0.gguf", may_be_foreign=False) == [files[3], files[2], files[1], files[0]]
    assert projectors(files, "m-Q4_0.gguf", may_be_foreign=True) == [files[3], files[2], files[1]]


def mutated(content, header, draw):
    """Overwrites a few bytes of the header. Most mutations hit the value of a key, or a tensor's entry."""
    content = bytearray(content)
    names = [name.encode() for name in (*header.metadata, *(tensor.name for tensor in header.tensors[::4]))]
    for _ in range(draw.choice([1, 1, 2])):
        name = draw.choice(names)
        place = content.find(name) + len(name) + draw.choice([-2, 0, 4, 4, 4, 4, 8, 12, 16, 20, draw.randrange(2000)])
        number = draw.choice([0, 1, 2, 3, 6, 8, 32, 64, 255, 1024, 2**24, 0x7F800000, 0x7FC00000, 2**31, 2**32 - 1])
        new = draw.choice([struct.pack("<I", number)] * 3 + [draw.randbytes(1)])
        content[place : place + len(new)] = new
    return content


@pytest.mark.parametrize("name", FUZZED)
def test_a_mutated_header_is_refused_or_planned(tmp_path, name):
    """Any exception but StartupError fails, and so does a tensor that lies outside the file."""
    source, path, draw = TARGETS.get(name, FOLDER / f"{name}.gguf"), tmp_path / "model.gguf", random.Random(name)
    content, header, planned = source.read_bytes(), read_header(source), 0
    roles = (
        {"model": str(path)} if name in TARGETS else {"model": str(GEMMA), "speculative_config": {"model": str(path)}}
    )
    options = EngineOptions(
        device="cpu", max_num_seqs=1, max_num_batched_tokens=64, kv_cache_memory_bytes=2**24, **roles
    )
    for _ in range(FUZZ_CASES):
        path.write_bytes(mutated(content, header, draw))
        with suppress(StartupError):
            configured = configure_here(options)
            prepare_without_weights(configured, options, need_tokenizer=True)
            for tensor in configured.with_weights().target.checkpoint.tensors:
                size = tensor_types.BY_NAME[tensor.dtype].bytes_of(tensor.shape)
                assert tensor.offset + size <= Path(tensor.path).stat().st_size
            configured.plan()
            planned += 1
    assert 0 < planned < FUZZ_CASES
