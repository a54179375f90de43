"""Writes the folders in experts/: tiny random models with experts, quantized and saved by each format's own tool.

    python tests/formats/make_experts.py [NAME ...]

Each folder's expected.safetensors holds the logprobs that transformers gives with the tool's dequantized weights.
"""

import argparse
import copy
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from make import VOCABULARY, Weights, integers, save_original
from safetensors.torch import load_file, save_file

sys.path.append(str(Path(__file__).parents[1] / "python" / "engine"))
from expert_models import TIE_MARGIN, gemma_with_experts, qwen_with_experts, routing_gaps

SIZES = {"vocab_size": VOCABULARY, "layer_types": ["full_attention"], "num_attention_heads": 2, "head_dim": 64}
GEMMA = partial(gemma_with_experts, hidden_size=64, global_head_dim=64, top_k_experts=2, **SIZES)
# As in the 26B, the last quantization group is half as long as the others, in the routed experts and the shared one.
GEMMA = partial(GEMMA, intermediate_size=160, moe_intermediate_size=96)
QWEN = partial(qwen_with_experts, hidden_size=64, shared_expert_intermediate_size=64, num_key_value_heads=1, **SIZES)
QWEN = partial(QWEN, num_experts=4, num_experts_per_tok=2)
PROMPTS = 6


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def by_auto_round(original: Path, out: Path, layout: str, **settings: Any) -> Weights:
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    settings |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    AutoRound(str(original), **settings).quantize_and_save(str(out), format=layout)
    # transformers does not load experts that are quantized one by one, so give the tensors to AutoRound's own readers.
    stored, weights = load_file(next(out.rglob("model.safetensors"))), {}
    for name in (key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")):
        codes, zeros, scales = (stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        if layout.endswith("awq"):
            weights[name] = dequantize_gemm(codes, zeros, scales.float(), 4, settings["group_size"]).T
        else:
            inputs = len(scales) * settings["group_size"]  # this reader takes only whole groups
            reader = QuantLinear(4, settings["group_size"], inputs, codes.shape[1], bias=False)
            reader.qweight[: len(codes)], reader.qzeros, reader.scales = codes, zeros, scales.float()
            weights[name] = reader(torch.eye(inputs)).T
    return weights


def by_gptqmodel(original: Path, out: Path, **settings: Any) -> Weights:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(original), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    texts = torch.randint(3, VOCABULARY, (4, 128))
    model.quantize([{"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)} for ids in texts])
    model.save(str(out))
    model = GPTQModel.load(str(out), device="cpu", backend=BACKEND.GPTQ_TORCH)
    stored = {name.partition("layers.")[2]: tensor for name, tensor in load_file(out / "model.safetensors").items()}
    weights = {}
    for name, module in model.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = stored[f"{name.partition('layers.')[2]}.scales"].float()
            weights[name] = module.dequantize_weight().T
    return weights


def by_llm_compressor(original: Path, out: Path, scheme: Any, ignore: list[str], *, stacked: bool) -> Weights:
    from compressed_tensors import ModelCompressor
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import linearize_moe, repack_moe
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = linearize_moe(load(original))
    groups = {"group_0": {"targets": ["Linear"], **scheme}}
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head", *ignore]))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    saved = repack_moe(copy.deepcopy(model)) if stacked else model
    model.config.save_pretrained(out)
    save_file({name: tensor.clone() for name, tensor in saved.state_dict().items()}, out / "model.safetensors")
    compressor.update_config(str(out))
    quantized = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in quantized.values():
        module.weight_scale.data = module.weight_scale.float()
    compressor.decompress_model(model)
    return {name: module.weight for name, module in quantized.items()}


def by_transformers(original: Path, out: Path) -> Weights:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = load(original)
    plain = ["self_attn", "shared_expert", "mlp.gate"]
    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 64), modules_to_not_convert=plain)
    model.config.quantization_config = settings
    quantizer = SimpleNamespace(quantization_config=settings)
    stacks = {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}
    tensors = Fp8Quantize(quantizer).convert(stacks)
    model.config.save_pretrained(out)
    save_file(model.state_dict() | tensors, out / "model.safetensors")
    dequantize = partial(Fp8Dequantize(quantizer)._dequantize_one, output_dtype=torch.float32)
    return {name: dequantize(tensors[name], tensors[f"{name}_scale_inv"]) for name in stacks}


# Each format's model, tool, and the package that holds the tool.
FORMATS: dict[str, tuple[Callable[[], Any], Callable[[Path, Path], Weights], str]] = {
    "autoround": (
        partial(GEMMA, num_experts=3),
        partial(by_auto_round, layout="auto_round", bits=4, group_size=64, disable_model_free=True),
        "auto-round",
    ),
    "autoround-model-free": (GEMMA, partial(by_auto_round, layout="auto_round", bits=4, group_size=64), "auto-round"),
    "autoround-awq": (
        QWEN,
        partial(by_auto_round, layout="auto_round:auto_awq", bits=4, group_size=32, sym=False),
        "auto-round",
    ),
    "gptq-act-order": (QWEN, partial(by_gptqmodel, bits=4, group_size=32, sym=False, desc_act=True), "gptqmodel"),
    "ct": (
        QWEN,
        partial(by_llm_compressor, scheme=integers(4, 32), ignore=["re:.*shared_expert.*"], stacked=False),
        "llmcompressor",
    ),
    "ct-stacked": (
        partial(GEMMA, num_experts=3),
        partial(by_llm_compressor, scheme=integers(4, 32, symmetric=False), ignore=["re:.*router.*"], stacked=True),
        "llmcompressor",
    ),
    "fp8-stacked": (QWEN, by_transformers, "transformers"),
}


def put_weights(model: Any, weights: Weights) -> None:
    """Gives transformers' own model, whose experts are stacked, the dequantized weights."""
    for full_name, weight in weights.items():
        name = "model.layers." + full_name.partition("layers.")[2]
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", name):
            experts, index = model.get_submodule(found[1]), int(found[2])
            gate, up = experts.gate_up_proj[index].chunk(2)
            held = {"gate": gate, "up": up, "down": experts.down_proj[index]}[found[3]]
        else:
            held = model.get_parameter(name if weight.ndim == 3 else f"{name}.weight")
        held.copy_(weight[..., : held.shape[-1]])  # a padded group's further weights are unused


def expectations(model: Any) -> Weights:
    """The logprobs after some prompts whose last token is no near tie for the router, and their error in bf16."""
    prompt = torch.randint(3, VOCABULARY, (20,), generator=torch.Generator().manual_seed(1))
    last = (routing_gaps(model, prompt.tolist()) > TIE_MARGIN).nonzero()[:PROMPTS, 0]
    exact = model(prompt[None]).logits[0].log_softmax(-1)[last]
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    coarse = model(prompt[None]).logits[0].float().log_softmax(-1)[last]
    return {"prompt": prompt, "lengths": last + 1, "logprobs": exact, "bf16_error": (coarse - exact).abs().max()}


@torch.no_grad()
def write(name: str) -> None:
    make, quantize, tool = FORMATS[name]
    folder = Path(__file__).parent / "experts" / name
    with tempfile.TemporaryDirectory() as scratch:
        original, out = Path(scratch, "original"), Path(scratch, "quantized")
        model = save_original(original, make)
        put_weights(model, quantize(original, out))
        folder.mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(next(out.rglob(file)), folder / file)
    versions = {package: version(package) for package in sorted({tool, "transformers", "torch"})}
    save_file(expectations(model), folder / "expected.safetensors", versions)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=FORMATS)
    for each in parser.parse_args().names:
        write(each)
