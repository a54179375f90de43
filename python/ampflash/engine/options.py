"""What the user asks of the engine, under vLLM's names. The command line and `ampflash.LLM` both fill it in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ampflash.errors import StartupError

Device = Literal["auto", "cuda", "cpu"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
Dtype = Literal["auto", "bfloat16", "half", "float16", "float", "float32"]


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model: str  # a folder or a hub name
    revision: str | None = None
    download_dir: str | None = None
    load_format: LoadFormat = "auto"
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    dtype: Dtype = "auto"
    quantization: str | None = None
    speculative_config: Mapping[str, Any] | None = None

    tokenizer: str | None = None  # None: the model's
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: str | None = None  # None: chosen from the model
    tool_call_parser: str | None = None
    generation_config: str = "auto"  # "auto": the model's; "vllm": none; else a folder that holds one
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None  # of the seeds given to requests that bring none

    device: Device = "auto"
    devices: Sequence[int] | None = None  # a CUDA ordinal for each rank
    tensor_parallel_size: int = 1
    attention_backend: str | None = None
    enforce_eager: bool = False

    max_model_len: int | None = None  # None: the longest that fits
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 2048
    gpu_memory_utilization: float = 0.92
    gpu_memory_limit: int | None = None  # bytes for each rank
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("No model was named. Pass a folder or a hub name as --model.")
        for name, kind in (("device", Device), ("load_format", LoadFormat), ("dtype", Dtype)):
            if getattr(self, name) not in get_args(kind):
                raise self._invalid(name, f"one of {', '.join(get_args(kind))}")
        for name, limit in _LARGEST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 1 <= value <= limit):
                raise self._invalid(name, f"a whole number from 1 to {limit:,}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise self._invalid("gpu_memory_utilization", "a share above 0 and at most 1, such as 0.92")
        if self.kv_cache_dtype not in ("auto", "bfloat16"):
            raise StartupError(
                f"--kv-cache-dtype {self.kv_cache_dtype} is not supported: the cache holds bfloat16. Leave the flag "
                "out, and --max-model-len too, to get the longest context that fits."
            )

    def _invalid(self, name: str, rule: str) -> StartupError:
        return StartupError(f"--{name.replace('_', '-')} must be {rule}, not {getattr(self, name)}.")


_LARGEST = {
    "tensor_parallel_size": 8,
    "max_model_len": 2**24,
    "max_num_seqs": 2**16,
    "max_num_batched_tokens": 2**24,
    "gpu_memory_limit": 2**44,
    "kv_cache_memory_bytes": 2**44,
}
