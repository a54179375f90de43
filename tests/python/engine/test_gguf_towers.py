"""A vision tower in a GGUF file gives the same replies as the safetensors that llama.cpp converted it from."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
from driver import generate, running, spec_of
from gguf_files import contents_of, edited
from gguf_towers import TOWERS, save_original, text_model, tower_file
from seeing_model import BUDGET, picture, prompt_with, qwen_processor

DETAIL = {"max_soft_tokens": BUDGET, "size": dict(qwen_processor().size)}


def logprobs_after_an_image(spec, seed=0):
    prompt, images = prompt_with(spec, 3, picture(90, 60, seed))
    with running(spec) as engine:
        reply = generate(engine, [token % 256 for token in prompt], 1, images=images, top_logprobs=20)
    return dict(reply.tokens[0].top)


def assert_sees_like_the_original(model, name, tmp_path, device):
    spec = spec_of(model, device, mm_processor_kwargs=DETAIL)
    original = spec_of(save_original(name, tmp_path / "original"), device).vision
    assert (spec.vision.bidirectional, spec.vision.max_tokens) == (original.bidirectional, original.max_tokens)
    original = replace(original, pad_token=spec.vision.pad_token)
    wanted = logprobs_after_an_image(replace(spec, vision=original))

    def largest_error(vision, seed=0):
        found = logprobs_after_an_image(replace(spec, vision=vision), seed)
        return max(abs(found[token] - wanted[token]) for token in found.keys() & wanted.keys())

    # The file's layout changes the order of some sums. That may cost twice what it costs to move the pixels by far less
    # than one level, which only changes how they round.
    nudged = (replace(original, mean=tuple(mean + step for mean in original.mean)) for step in (-1e-4, 1e-4))
    allowed = 2 * max(map(largest_error, nudged))
    assert largest_error(spec.vision) <= allowed < largest_error(original, seed=1) / 3


@pytest.mark.parametrize("name", TOWERS)
def test_an_mmproj_file_beside_the_model(tmp_path, device, name):
    shutil.copy(tower_file(name), tmp_path)
    assert_sees_like_the_original(text_model(name, tmp_path / f"{name}.gguf"), name, tmp_path, device)


def as_ollama_stores_qwens(tensors):
    """Undoes the edits of handle_qwen35_like_clip, in Ollama's llama/compat/llama-ollama-compat.cpp."""
    frames = [tensors.pop(name)[0] for name in ("v.patch_embd.weight", "v.patch_embd.weight.1")]
    kernel = np.stack(frames, axis=2).astype(np.float16)
    tensors["v.patch_embd.weight"] = kernel.reshape(-1, *kernel.shape[2:]), gguf.GGMLQuantizationType.F16
    for name in [name for name in tensors if "attn_qkv" in name]:
        joined, kind = tensors.pop(name)
        for part, rows in zip("qkv", np.split(joined, 3), strict=True):
            tensors[name.replace("qkv", part)] = rows, kind
    names = {"position_embd": "pos_embed", "patch_embd": "patch_embed", "post_ln": "merger.norm", ".ln": ".norm"}
    names |= {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2"}
    for new, old in (names | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}).items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    return tensors


@pytest.mark.parametrize(("name", "architecture"), [("gemma4-small", "gemma4"), ("qwen3_5", "qwen35")])
def test_a_tower_inside_one_of_ollamas_files(tmp_path, device, name, architecture):
    metadata, tensors = contents_of(tower_file(name))
    keys = {key.replace("clip.", f"{architecture}."): value for key, value in metadata.items() if ".vision." in key}
    blob = text_model(name, tmp_path / "blob", keys, as_ollama_stores_qwens(tensors) if name == "qwen3_5" else tensors)
    assert_sees_like_the_original(blob, name, tmp_path, device)


@pytest.mark.parametrize("fault", ["another family", "another width", "an unknown tensor"])
def test_a_tower_that_does_not_fit_leaves_a_text_model(tmp_path, fault):
    tensors = contents_of(tower_file("gemma4"))[1]
    projection, kind = tensors["mm.input_projection.weight"]
    changes = {
        "another width": {"mm.input_projection.weight": (projection[:32], kind)},
        "an unknown tensor": {"v.blk.0.ls1.weight": tensors["v.std_bias"]},
    }
    edited(tower_file("gemma4"), tmp_path / "mmproj.gguf", tensors=changes.get(fault))
    model = text_model("qwen3_5" if fault == "another family" else "gemma4", tmp_path / "model.gguf")
    assert spec_of(model, "cpu").vision is None


def test_quantized_position_embeddings_are_read_like_their_values(tmp_path):
    name, kinds = "v.position_embd.weight", gguf.GGMLQuantizationType
    blocks = gguf.quantize(contents_of(tower_file("gemma4"))[1][name][0], kinds.Q8_0)
    model = text_model("gemma4", tmp_path / "model.gguf")

    def logprobs(*table):
        edited(tower_file("gemma4"), tmp_path / "mmproj.gguf", tensors={name: table})
        return logprobs_after_an_image(spec_of(model, "cpu", mm_processor_kwargs=DETAIL))

    assert logprobs(blocks, kinds.Q8_0) == logprobs(gguf.dequantize(blocks, kinds.Q8_0), kinds.F32)
