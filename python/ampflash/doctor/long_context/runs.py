"""Plans the long-context check: which engines run, and how much of the text each reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ampflash import _native
from ampflash.doctor.lossy_options import STORED_TARGET, flags_of, target_options
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec
from ampflash.startup.devices import CPU
from ampflash.startup.precision import cache_bits

CONTROL = "Control: as stored, in short chunks"
SERVED = "As served, with your flags"
SHORTEST_STAGE = 512

# The control run differs from the full-precision run only in this prefill chunk size, in tokens. The chunk size affects
# only rounding, so the control shows how much KL rounding alone causes.
_CONTROL_CHUNK = 200
# The minimum --swap-space of a run. Each stage resumes from the prefix cache, which moves sliding-window keys and
# values to host memory when the card is full.
_SWAP_GIB = 4


class Run(NamedTuple):
    name: str
    options: EngineOptions
    context: int = 0  # its --max-model-len; 0 while that is unknown
    # Whether this run goes on past the full-precision run's context limit, as its quantized KV cache holds more.
    reads_on: bool = False
    # AutotuneSpec fields that force a lower-precision attention mode. These modes have no command-line flags.
    shortcut: Mapping[str, Any] = {}


def list_runs(options: EngineOptions, served: EngineSpec) -> list[Run]:
    """Lists the configurations to run, most precise first.

    The first one that reaches a stage (a section of the text) is the reference for that stage.
    """
    stored = replace(_alone(options), **STORED_TARGET, kv_cache_memory_bytes=None)
    lossy = [
        Run(flags_of(each), replace(stored, **each), reads_on="kv_cache_dtype" in each)
        for each in target_options(served)
    ]
    # `--kv-cache-dtype auto` may have given the served engine an int8 cache for lack of memory. The SERVED run has no
    # drafter, and so more free memory, so it must ask for int8 by name to get the same cache.
    if served.cache_precision == "int8":
        options = replace(options, kv_cache_dtype="int8_per_token_head")
    far = [*(run for run in lossy if run.reads_on), Run(SERVED, _alone(options))]
    return [
        Run("As stored", stored),
        Run(CONTROL, replace(stored, max_num_batched_tokens=_CONTROL_CHUNK)),
        *sorted(far, key=lambda run: -cache_bits(run.options.kv_cache_dtype)),
        *(run for run in lossy if not run.reads_on),
        *(_attention_runs(stored) if CPU not in served.devices else ()),
    ]


def _attention_runs(stored: EngineOptions) -> list[Run]:
    """One run for each lower-precision attention mode that autotuning may choose. The CPU has none."""
    int8_cache = replace(stored, kv_cache_dtype="int8_per_token_head")
    return [
        Run("Attention with fp16 value sums", stored, shortcut={"fp16_value_sums": True}),
        Run("An int8 cache with int8 scores", int8_cache, shortcut={"int8_scores": True}),
    ]


def _alone(options: EngineOptions) -> EngineOptions:
    """The options without a drafter or batching, which leaves more memory for the KV cache."""
    lean = replace(options, speculative_config=None, max_num_seqs=1, max_model_len=None)
    return replace(lean, enable_prefix_caching=True, swap_space=max(options.swap_space, _SWAP_GIB))


def safe_context(spec: EngineSpec, card_bytes: int = 0) -> int:
    """The longest context that fits. If memory is the limit, 1/64 is taken off in case less is free at start-up."""
    context = _native.plan(spec, card_bytes).max_model_len
    return context if context == spec.target.max_positions else context - context // 64


def stage_ends(lengths: Sequence[int]) -> list[int]:
    """The token positions at which stages end: `lengths` sorted, skipping any within SHORTEST_STAGE of the last end."""
    ends: list[int] = []
    for length in sorted(lengths):
        if length >= max(ends, default=0) + SHORTEST_STAGE:
            ends.append(length)
    return ends
