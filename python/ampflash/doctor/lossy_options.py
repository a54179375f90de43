"""The options that can change an answer or a draft, which the doctor measures one at a time."""

from collections.abc import Mapping
from itertools import product
from typing import Any, get_args, get_type_hints

from ampflash.checkpoints.quantization import is_quantized
from ampflash.options import EngineOptions
from ampflash.specs import AutotuneSpec, EngineSpec
from ampflash.startup.devices import CPU
from ampflash.startup.precision import has_quantized_tables

Changes = Mapping[str, Any]

NOTABLE_DIVERGENCE = AutotuneSpec.max_divergence  # warn of a KL above the limit that autotuning applies
STORED_TARGET: Changes = {
    "language_model_only": True,  # drops the vision encoder, to make room for unquantized weights
    "embedding_precision": "stored",
    "kv_cache_dtype": "bfloat16",
    "kv_cache_dtype_skip_layers": (),
    "prefill_arithmetic": "bf16",
    "decode_arithmetic": "bf16",
}
STORED_DRAFTER: Changes = {"drafter_precision": "stored", "drafter_head_precision": "stored"}
_NOT_MEASURED = ("auto", "stored", "bfloat16", "bf16", "fp8_e4m3")  # "fp8_e4m3" is only an alias of "fp8"


def _lossy(*names: str) -> list[Changes]:
    kinds = get_type_hints(EngineOptions)
    return [{name: value} for name in names for value in get_args(kinds[name]) if value not in _NOT_MEASURED]


def target_options(spec: EngineSpec) -> list[Changes]:
    """The target's lossy options that have an effect on this model and device.

    The arithmetic options affect only quantized weights, and the CPU has no fp16 arithmetic.
    """
    arithmetics = _lossy("prefill_arithmetic", "decode_arithmetic") if is_quantized(spec.target.checkpoint) else []
    effective = [each for each in arithmetics if CPU not in spec.devices or "fp16" not in each.values()]
    tables = [] if has_quantized_tables(spec.target) else _lossy("embedding_precision")
    return tables + _lossy("kv_cache_dtype") + effective


def drafter_options() -> list[Changes]:
    pairs = product([{}, *_lossy("drafter_head_precision")], [{}, *_lossy("drafter_precision")])
    return [{**layers, **head} for head, layers in pairs]


def flags_of(changes: Changes) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
