"""An engine's settings, and its requests."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from ampflash.options import DirectOptions, HardwareOptions
from ampflash.specs.models import DrafterSpec, TargetSpec
from ampflash.specs.vision import Image, VisionSpec


@dataclass(frozen=True, kw_only=True)
class AutotuneSpec:
    """The precision of the matmuls in decoding (`rounds`) and in prefill.

    With "auto", measurements at start-up choose the precision of both the matmuls and attention.
    """

    rounds: Literal["auto", "bf16", "fp16", "int8"] = "bf16"
    prefill: Literal["auto", "bf16", "fp16", "int8", "int8_per_token"] = "bf16"
    # These two force lower-precision attention: summing the weighted values in fp16, and computing Q.K in int8 (which
    # needs an int8 KV cache). They are ignored in a phase whose setting (`rounds` or `prefill`) is "auto".
    fp16_value_sums: bool = False
    int8_scores: bool = False
    checks_tables: bool = False  # check the accuracy of the embedding and LM head after quantizing them
    skips_checks: bool = False  # skip accuracy checks, as for random weights; "auto" then avoids int8
    only_checks: bool = False  # only run the accuracy checks that use `prompts`, and choose no precision
    # Lower precision passes a check if its mean KL divergence from bf16, less the KL between two bf16 runs (rounding
    # noise), is at most this many nats a token.
    max_divergence: float = 0.01
    # Accuracy is checked on the model's replies to these prompts: `long_prompts` for attention, `prompts` for the rest.
    prompts: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    long_prompts: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    stop_tokens: tuple[int, ...] = ()
    # Measurements cached by an earlier start. This start reuses them instead of measuring again.
    known: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DiskCacheSpec:
    folder: bytes  # a path, as `os.fsencode` gives it
    limit_bytes: int  # for the files of all models in the folder together
    identity: str = ""  # a hash of the weights, settings and build; files written under another one are not read
    min_tokens: int = 256  # a prefix is written only if it is this long, and read only if that saves this many tokens
    # To spare the SSD, writes average at most `bytes_per_hour`. A prefix with at least `urgent_tokens` tokens not yet
    # on disk may also use `urgent_bytes_per_hour`. The writes before the engine sleeps or stops have no limit.
    bytes_per_hour: int = 4 << 30
    urgent_tokens: int = 8192
    urgent_bytes_per_hour: int = 32 << 30


@dataclass(frozen=True, kw_only=True)
class EngineSpec(DirectOptions):
    target: TargetSpec
    drafter: DrafterSpec | None
    vision: VisionSpec | None = None
    devices: tuple[int, ...]  # each rank's CUDA ordinal; all -1 to run on the CPU
    # Ranks on different cards all-reduce by NCCL. Ranks that share a card or the CPU use ampflash's own all-reduce.
    nccl_library: str = "libnccl.so.2"
    force_nccl: bool = False  # use NCCL even for ranks that share a card, which needs NCCL 2.30
    try_host_all_reduce: bool = True  # use pinned host memory for decoding's all-reduces, if faster than NCCL
    max_model_len: int = 0  # 0: the longest that fits, up to target.max_positions
    memory_utilization: float = HardwareOptions.gpu_memory_utilization  # a share of each card's total memory
    memory_limit_bytes: int = 0  # the most memory that one rank may use in total; 0: no limit
    kv_cache_bytes: int = 0  # for each rank; 0: all the memory that is left
    prefix_caching: bool = True
    host_cache_bytes: int = 0  # host memory for swapped-out KV cache, for all ranks together
    disk_cache: DiskCacheSpec | None = None
    cache_precision: Literal["bf16", "int8", "int4", "fp8"] = "bf16"  # with int4, sliding-window layers get int8
    unquantized_cache_layers: tuple[int, ...] = ()  # the target's layers whose cache stays in bf16
    forced_acceptance: float = 0.0  # for benchmarks: force this mean number of tokens a round; 0: off
    autotune: AutotuneSpec = AutotuneSpec()
    # Each token's bytes; empty for special tokens. Prompt lookup (n-gram drafting) needs them to match text that the
    # prompt shows with line numbers or as a diff.
    token_texts: tuple[bytes, ...] = field(default=(), repr=False)
    sleep_mode: bool = False  # use a device allocator whose memory can be given back while the engine sleeps
    use_graphs: bool = True
    threads: int = 0  # 0: every core

    @property
    def has_trained_drafter(self) -> bool:
        """Whether the drafter is a model with real weights. Only then is a low acceptance rate a sign of a fault."""
        return self.drafter is not None and self.drafter.has_weights and self.drafter.checkpoint.tensors is not None


@dataclass(frozen=True, kw_only=True)
class DirectSampling:
    """Sampling fields that reach the C++ engine unchanged.

    The HTTP APIs' request schemas, GenerationDefaults and Request all inherit them.
    """

    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0  # both penalties count the reply's tokens only
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0


@dataclass(frozen=True, kw_only=True)
class Request(DirectSampling):
    id: int  # unique among unfinished requests
    prompt: tuple[int, ...]
    images: tuple[Image, ...] = ()  # in the prompt's order
    max_tokens: int  # the reply ends sooner if the context is full
    min_tokens: int = 0  # stop tokens are masked until the reply has this many tokens
    stop_tokens: tuple[int, ...] = ()
    allowed_tokens: tuple[int, ...] | None = None
    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each position; at most 20
    prompt_logprobs: int | None = None  # like `top_logprobs`, for the prompt; None: no prompt logprobs
    first_scored: int = 1  # the first position to get prompt logprobs; earlier positions may come from the prefix cache
    trace_drafts: bool = False  # report the drafter's best logits for each position of each round
    queue_ahead: bool = True  # launch each round before reading the previous one's results; tests can turn it off
    max_drafts: int = 31  # the most draft tokens in one round
    tree_rows: int = 0  # for benchmarks: tokens to verify in each round; 0: the engine chooses
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0  # applies to tokens of the prompt as well as of the reply
    grammar: object | None = None  # a GrammarSpec of specs/grammar.py
    cache_salt: str = ""  # the prefix cache and prompt lookup are shared only among requests with the same salt
    resume_points: tuple[int, ...] = ()  # prefix lengths to cache, where later prompts will probably diverge
    reports_progress: bool = False  # every prefill chunk gives an event, even if it generates no token
