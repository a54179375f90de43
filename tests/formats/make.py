"""Writes the folders beside this file: a tiny random Llama or Qwen3.5, quantized and saved by each format's own tool.

    python tests/formats/make.py [NAME ...]

Each folder's expected.safetensors holds what the same tool's dequantized weights give, and the tools' versions. The
tests need none of the tools. compressed-tensors no longer writes `weight_g_idx`, so ct-act-order needs its 0.15.
"""

import argparse
import copy
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY, PROBES, PROMPT_LENGTHS = 32, 2, (1, 9, 70)

Json = dict[str, Any]
Weights = dict[str, torch.Tensor]


def randomise(model: torch.nn.Module) -> None:
    for tensor in model.parameters():
        tensor.data = torch.rand_like(tensor) + 0.5 if tensor.ndim == 1 else torch.randn_like(tensor)
        if tensor.ndim == 2:
            tensor.data *= (torch.rand(len(tensor), 1) + 0.5) * tensor.shape[1] ** -0.5


def llama() -> torch.nn.Module:
    """down_proj has 192 inputs, so that two ranks split a quantization group of 64."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 64, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    randomise(model)
    # An all-positive group has the zero point 0. GPTQ v1 stores that as -1, which borrows from the next field.
    model.model.layers[0].mlp.down_proj.weight.data[2].abs_()
    return model


def qwen3_5() -> torch.nn.Module:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=2, full_attention_interval=2, **sizes, **heads)
    model = transformers.Qwen3_5ForCausalLM(config)
    randomise(model)
    for name, tensor in model.named_parameters():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            tensor.data -= 1  # these norms multiply by 1 + w
    model.model.layers[0].linear_attn.A_log.data -= 4  # a long memory
    return model


def save_original(folder: Path, make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    torch.manual_seed(0)
    model = make()
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder)
    return model.eval()


def linears(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "_proj" in name.rpartition(".")[2]}


def by_awq_reader(dequantize: Callable[..., torch.Tensor], module: Any) -> torch.Tensor:
    return dequantize(module.qweight, module.qzeros, module.scales.float(), 4, module.group_size).T


def by_auto_round(original: Path, out: Path, layout: str, **settings: Any) -> Weights:
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    settings |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    AutoRound(str(original), **settings).quantize_and_save(str(out), format=layout)
    saved = next(out.rglob("config.json")).parent
    reader = transformers.AutoRoundConfig(backend="torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(saved, quantization_config=reader)
    torch.nn.Module.float(model)
    if layout.endswith("awq"):  # AWQ's modules compute in fp16
        return {name: by_awq_reader(dequantize_gemm, module) for name, module in linears(model).items()}
    inputs = {name: module.in_features for name, module in linears(load(original)).items()}
    return {name: module(torch.eye(inputs[name])).T for name, module in linears(model).items()}


def by_gptqmodel(original: Path, out: Path, **settings: Any) -> Weights:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    model = GPTQModel.load(str(original), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    texts = torch.randint(3, VOCABULARY, (4, 128))
    model.quantize([{"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)} for ids in texts])
    model.save(str(out))
    is_awq = settings.get("method") == "awq"
    model = GPTQModel.load(str(out), device="cpu", backend=BACKEND.AWQ_TORCH if is_awq else BACKEND.GPTQ_TORCH)
    weights = {}
    for name, module in linears(model.model).items():
        if is_awq:
            weights[name] = by_awq_reader(dequantize_gemm, module)
        elif hasattr(module, "scales"):
            module.scales = load_file(out / "model.safetensors")[f"{name}.scales"].float()
            weights[name] = module.dequantize_weight().T
        else:
            weights[name] = module.weight
    return weights


def by_compressed_tensors(original: Path, out: Path, groups: dict[str, Json], **settings: Any) -> Weights:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = load(original).bfloat16()
    schemes = {f"group_{i}": {"targets": [target], **scheme} for i, (target, scheme) in enumerate(groups.items())}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, **{"ignore": ["lm_head"]} | settings))
    quantized = [module for module in linears(model).values() if hasattr(module, "weight_scale")]
    for module in quantized:
        weight, arguments = module.weight, module.quantization_scheme.weights
        if hasattr(module, "weight_g_idx"):
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(weight.shape[1]))
            module.weight_g_idx.copy_(order.argsort() // arguments.group_size)
            weight = weight[:, order]
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
        module.weight_scale.copy_(scale.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zero.view_as(module.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(str(out))
    for module in quantized:
        module.weight_scale.data = module.weight_scale.float()
    compressor.decompress_model(model)
    return {name: module.weight for name, module in linears(model).items()}


def by_transformers(original: Path, out: Path) -> Weights:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = load(original).bfloat16()
    model.config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantizer = SimpleNamespace(quantization_config=model.config.quantization_config)
    tensors = Fp8Quantize(quantizer).convert({f"{name}.weight": each.weight for name, each in linears(model).items()})
    model.config.save_pretrained(out)
    save_file(model.state_dict() | tensors, out / "model.safetensors")
    dequantize = partial(Fp8Dequantize(quantizer)._dequantize_one, output_dtype=torch.float32)
    return {name: dequantize(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"]) for name in linears(model)}


def integers(bits: int, group: int, **more: Any) -> Json:
    return {"weights": {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group, **more}}


def w8a8(kind: str, strategy: str, **more: Any) -> Json:
    return {
        "weights": {"num_bits": 8, "type": kind, "strategy": strategy, **more},
        "input_activations": {"num_bits": 8, "type": kind, "strategy": "token", "dynamic": True},
    }


LAYER = "model.layers.0."
FORMATS: dict[str, Callable[[Path, Path], Weights]] = {
    "autoround-mixed": partial(
        by_auto_round,
        layout="auto_round",
        bits=4,
        group_size=64,
        layer_config={
            f"{LAYER}self_attn.k_proj": {"bits": 8},
            f"{LAYER}self_attn.o_proj": {"bits": 8, "group_size": 128},
            f"{LAYER}mlp.down_proj": {"group_size": 32},
        },
    ),
    "autoround-qwen3.5": partial(
        by_auto_round,
        layout="auto_round",
        bits=4,
        group_size=64,
        layer_config={
            "linear_attn.in_proj_a": {"bits": 16},
            "linear_attn.in_proj_b": {"bits": 16},
            "linear_attn.out_proj": {"bits": 8},
            "self_attn.v_proj": {"bits": 8},
        },
    ),
    "ct-qwen3.5": partial(
        by_compressed_tensors,
        groups={"re:.*in_proj_z": w8a8("float", "block", block_structure=[128, 64]), "Linear": integers(4, 32)},
        ignore=["lm_head", "re:.*in_proj_a$"],
    ),
    "autoround-awq": partial(by_auto_round, layout="auto_round:auto_awq", bits=4, group_size=32, sym=False),
    "autoround-v2": partial(by_auto_round, layout="auto_round:gptqmodel", bits=4, group_size=32, sym=False),
    "gptq-v1": partial(by_gptqmodel, bits=4, group_size=32, sym=False, desc_act=False, dynamic={r"-:.*\.v_proj": {}}),
    "gptq-v2-act-order": partial(by_gptqmodel, bits=4, group_size=32, sym=False, desc_act=True, format="gptq_v2"),
    "gptq-int8-act-order": partial(by_gptqmodel, bits=8, group_size=64, sym=False, desc_act=True),
    "awq": partial(by_gptqmodel, bits=4, group_size=64, sym=False, method="awq", format="gemm"),
    "ct-fp8": partial(by_compressed_tensors, groups={"Linear": w8a8("float", "channel")}),
    "ct-mixed": partial(
        by_compressed_tensors,
        groups={
            "re:.*[qk]_proj": w8a8("float", "tensor"),
            "re:.*v_proj": integers(4, 64, symmetric=False),
            "re:.*o_proj": w8a8("float", "block", block_structure=[32, 64]),
            "re:.*gate_proj": w8a8("int", "channel"),
            "re:.*up_proj": integers(4, 32),
            "re:.*down_proj": integers(8, 64, symmetric=False),
        },
    ),
    "ct-act-order": partial(by_compressed_tensors, groups={"Linear": integers(4, 32, actorder="group")}),
    "fp8-blocks": by_transformers,
}
TOOLS = {"autoround": "auto-round", "gptq": "gptqmodel", "awq": "gptqmodel", "ct": "compressed-tensors"}


def load(folder: Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def expectations(model: torch.nn.Module, folder: Path, weights: Weights) -> Weights:
    """Saves each module's outputs for a few input rows, the model's logprobs, and their error when run in bf16."""
    stored = load_file(folder / "model.safetensors")
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name.removesuffix(".weight")] if "_proj" in name else stored[name])
    torch.manual_seed(1)
    probes = torch.randn(PROBES, max(module.in_features for module in linears(model).values())).bfloat16().float()
    expected = {"probes": probes, "prompt": torch.randint(3, VOCABULARY, (max(PROMPT_LENGTHS),))}
    for name, module in linears(model).items():
        rows = probes[:, : module.in_features]
        expected[f"{name}.products"] = (rows.double() @ module.weight.double().T).float()
    exact = model(expected["prompt"][None]).logits[0].log_softmax(-1)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    coarse = model(expected["prompt"][None]).logits[0].float().log_softmax(-1)
    lengths = torch.tensor(PROMPT_LENGTHS)
    return expected | {"lengths": lengths, "logprobs": exact[lengths - 1], "bf16_error": (coarse - exact).abs().max()}


@torch.no_grad()
def write(name: str) -> None:
    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        original, out = Path(scratch, "original"), Path(scratch, "quantized")
        model = save_original(original, qwen3_5 if name.endswith("qwen3.5") else llama)
        weights = FORMATS[name](original, out)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(next(out.rglob(file)), folder / file)
    tools = {TOOLS.get(name.split("-")[0], "transformers"), "transformers", "torch"}
    versions = {tool: version(tool) for tool in sorted(tools)}
    save_file(expectations(model, folder, weights), folder / "expected.safetensors", versions)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=FORMATS)
    for each in parser.parse_args().names:
        write(each)
