"""The engine's options under vLLM's names. Each field is a command-line flag, a key of --config and an `LLM` keyword.

To add a flag, add a field to one of the groups below.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from ampflash.errors import StartupError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line. A bool becomes a switch, and a Literal gives the choices."""

    help: str | None  # None hides the flag; "%(default)s" stands for the field's default
    metavar: str | None = None
    parse: str | None = None  # the name of a parser in cli/values.py; None uses the field's type
    short: str | None = None
    largest: int | None = None  # the value must be a whole number from 1 to this


def flag(default: _T, help: str | None, metavar: str | None = None, **settings: Any) -> _T:
    return field(default=default, metadata={"flag": Flag(help, metavar, **settings)})


def json_flag(help: str, parse: str = "json_object") -> Mapping[str, Any]:
    return field(default_factory=dict, metadata={"flag": Flag(help, "JSON", parse)})


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str = flag("", "the same, as a flag")  # "the same" as the positional MODEL, listed just above in --help
    speculative_config: Mapping[str, Any] | None = flag(
        None, '{"model": DRAFTER} or {"method": "ngram"}', "JSON", parse="json_object", short="-sc"
    )
    revision: str | None = flag(None, "a branch, tag or commit on the hub")
    download_dir: str | None = flag(None, "where hub models are kept", "FOLDER")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = flag(
        "auto", "dummy: random weights, from the configs alone", parse="load_format"
    )
    hf_overrides: Mapping[str, Any] = json_flag("laid over the model's config.json")
    dtype: Literal["auto", "bfloat16", "half", "float16", "float", "float32"] = flag("auto", None)
    quantization: str | None = flag(None, None, short="-q")


@dataclass(frozen=True, kw_only=True)
class SizeOptions:
    tensor_parallel_size: int = flag(
        1, "ranks that share each layer (default %(default)s)", "N", short="-tp", largest=8
    )
    device: Literal["auto", "cuda", "cpu"] = flag("auto", "auto: CUDA where there is a card")
    devices: Sequence[int] | None = flag(None, "the card of each rank; 0,0 shares one", "0,1", parse="ordinals")
    max_model_len: int | None = flag(
        None, "prompt plus reply (default: the most that fits)", "N", parse="context_length", largest=2**24
    )


@dataclass(frozen=True, kw_only=True)
class DirectOptions:
    """Options that reach the C++ engine unchanged: EngineSpec inherits them, and src/bindings/specs.cpp reads them."""

    max_num_seqs: int = flag(128, "requests running at once (default %(default)s)", "N", parse="count", largest=2**16)
    max_num_batched_tokens: int = flag(2048, "tokens a step (default %(default)s)", "N", parse="count", largest=2**24)


@dataclass(frozen=True, kw_only=True)
class HardwareOptions:
    gpu_memory_utilization: float = flag(0.92, "of each card (default %(default)s)", "SHARE")
    gpu_memory_limit: int | None = flag(
        None, "all that a rank may use, such as 22.5GiB", "SIZE", parse="size", largest=2**44
    )
    kv_cache_memory_bytes: int | None = flag(
        None, "a rank's cache (default: what is left)", "SIZE", parse="size", largest=2**44
    )
    enable_prefix_caching: bool = flag(True, "reuse earlier prompts (default on)")
    swap_space: float = flag(4, "host memory for the cache (default %(default)s)", "GIB")
    disk_cache: str | None = flag(None, "keep prefixes there too, across restarts", "FOLDER")
    disk_cache_size: int | None = flag(None, "that folder's limit (default 32GiB)", "SIZE", parse="size", largest=2**50)
    enforce_eager: bool = flag(False, "turn CUDA graphs off")
    disable_custom_all_reduce: bool = flag(False, "all-reduce across cards by NCCL alone")
    attention_backend: str | None = flag(None, None)


@dataclass(frozen=True, kw_only=True)
class SleepOptions:
    enable_sleep_mode: bool = flag(False, "let POST /sleep free the card")
    sleep_idle_seconds: float = flag(-1, "also free it after this long idle, until the next request", "SECONDS")
    sleep_idle_level: int = flag(1, "1 keeps the weights in host memory; 2 loads them again", "N", largest=2)


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions:
    kv_cache_dtype: Literal["auto", "bfloat16", "int8_per_token_head", "int4_per_token_head", "fp8", "fp8_e4m3"] = flag(
        "auto",
        "int8_per_token_head gives twice the context, int4_per_token_head four times (auto: bfloat16, "
        "or int8 if under 8K would fit)",
        "TYPE",
        parse="cache_type",
    )
    kv_cache_dtype_skip_layers: Sequence[str] = flag((), "left in 16 bits: sliding_window, or layer numbers", "LAYER")
    embedding_precision: Literal["auto", "stored", "int8", "int4x2"] = flag(
        "auto", "also of the head; auto rounds it for a large int4 model"
    )
    drafter_precision: Literal["auto", "stored", "int4"] = flag("auto", "of a drafter's layers; auto likewise")
    drafter_head_precision: Literal["auto", "stored", "int4"] = flag("auto", "of a drafter's head; auto likewise")
    decode_arithmetic: Literal["auto", "bf16", "fp16", "int8"] = flag(
        "auto", "of the matmuls; auto: the fastest that autotuning finds accurate"
    )
    prefill_arithmetic: Literal["auto", "bf16", "fp16", "int8", "int8_per_token"] = flag(
        "auto", "the same, for prompts"
    )


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    tokenizer: str | None = flag(None, "take the tokenizer from another model", "MODEL")
    chat_template: str | None = flag(None, "a Jinja template in place of the model's", "FILE")
    default_chat_template_kwargs: Mapping[str, Any] = json_flag('{"enable_thinking": true}')
    reasoning_parser: str | None = flag(None, "gemma4 or qwen3 (default: the model's)", "NAME")
    tool_call_parser: str | None = flag(None, "gemma4, hermes or qwen3_xml (default: the model's)", "NAME")
    generation_config: str = flag("auto", "source of sampling defaults; auto: the model; vllm: none", "FOLDER")
    override_generation_config: Mapping[str, Any] = json_flag('{"temperature": 0.6}')
    seed: int | None = flag(None, "makes the sampling of requests without a seed repeatable")


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    language_model_only: bool = flag(False, "take none, and leave the tower unloaded")
    mmproj: str | None = flag(None, "a GGUF model's tower (default: the file beside it that fits)", "FILE")
    limit_mm_per_prompt: Mapping[str, Any] = json_flag('the most in a request: {"image": 4}', "media_limits")
    mm_processor_kwargs: Mapping[str, Any] = json_flag('detail: {"max_soft_tokens": 560}, or max_pixels for Qwen')
    allowed_media_domains: Sequence[str] = flag((), "from which URLs are fetched (default none)", "HOST")


HELP_SECTIONS = {
    "model": (ModelOptions,),
    "hardware and memory": (SizeOptions, DirectOptions, HardwareOptions),
    "sharing the card": (SleepOptions,),
    "precision": (PrecisionOptions,),
    "prompts and replies": (PromptOptions,),
    "images": (ImageOptions,),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions(
    ImageOptions,
    PromptOptions,
    PrecisionOptions,
    SleepOptions,
    HardwareOptions,
    DirectOptions,
    SizeOptions,
    ModelOptions,
):
    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("No model was named. Pass a folder, a GGUF file or a hub name as --model.")
        for option in fields(self):
            value, largest = getattr(self, option.name), option.metadata["flag"].largest
            if (choices := choices_of(option.type)) and value not in choices:
                raise self._invalid(option.name, f"one of {', '.join(choices)}")
            if largest and value is not None and not (isinstance(value, int) and 1 <= value <= largest):
                raise self._invalid(option.name, f"a whole number from 1 to {largest:,}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise self._invalid("gpu_memory_utilization", "a share above 0 and at most 1, such as 0.92")
        if not 0 <= self.swap_space <= 2**14:
            raise self._invalid("swap_space", "a number of GiB from 0 to 16,384")
        if self.disk_cache == "":
            raise StartupError("--disk-cache is empty. Name a folder, or leave the flag out.")
        if self.disk_cache_size and not self.disk_cache:
            raise StartupError("--disk-cache-size has no effect alone. Name the cache's folder with --disk-cache.")
        if self.disk_cache and not self.enable_prefix_caching:
            raise StartupError("--disk-cache needs prefix caching. Leave out --no-enable-prefix-caching.")
        if not (self.sleep_idle_seconds > 0 or self.sleep_idle_seconds == -1):
            raise self._invalid("sleep_idle_seconds", "a number of seconds above 0, or -1 for never")
        if self.sleep_idle_level != 1 and self.sleep_idle_seconds == -1:
            raise StartupError("--sleep-idle-level has no effect alone. Give the idle time with --sleep-idle-seconds.")

    def _invalid(self, name: str, rule: str) -> StartupError:
        return StartupError(f"--{name.replace('_', '-')} must be {rule}, not {getattr(self, name)}.")


def choices_of(annotation: object) -> tuple[str, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()
