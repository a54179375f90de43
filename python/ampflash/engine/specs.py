"""What the C++ engine is told. It reads these fields by name (src/bindings/specs.cpp)."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """One tensor of a safetensors file that is known to be whole."""

    name: str
    path: str
    offset: int  # from the start of the file
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How int4 modules are stored. A module that still has a float `.weight` is read as such."""

    # "gptq" stores zero - 1, "gptq_v2" the zero itself; "awq" packs along the outputs.
    packing: Literal["gptq", "gptq_v2", "awq", "compressed_tensors"]
    group_size: int  # -1: one group a row
    symmetric: bool


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    source: str  # the folder or hub name, for messages
    tensors: tuple[StoredTensor, ...] | None  # None: random values
    quantization: Quantization | None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    heads: int
    kv_heads: int
    head_dim: int
    window: int  # keys that a row sees, its own included; 0: all
    causal: bool
    score_scale: float
    # Dimension j turns with dimension j + head_dim / 2 by position * rope_frequencies[j]; 0 leaves a pair alone.
    rope_frequencies: tuple[float, ...]
    rope_magnitude: float = 1.0  # multiplies cosine and sine (YaRN)
    values_from_keys: bool = False  # Gemma's attention_k_eq_v: the layer has no v_proj


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    # gemma4: norms on both sides of each branch, q, k and v norms, layer_scalar, GELU. qwen3: q and k norms, SiLU.
    # llama: SiLU.
    family: Literal["gemma4", "qwen3", "llama"]
    prefix: str  # of `embed_tokens.weight`, `layers.N.` and `norm.weight`
    hidden_size: int
    intermediate_size: int
    norm_epsilon: float
    layers: tuple[LayerSpec, ...]
    precision: Literal["stored", "int4"] = "stored"  # what floating-point modules are rounded to at load


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    checkpoint: Checkpoint
    decoder: DecoderSpec
    vocab_size: int
    tied_head: bool  # otherwise the head is the module `lm_head`
    embedding_scale: float
    logit_cap: float  # 0: none
    max_positions: int
    table_precision: Literal["stored", "int8"] = "stored"  # of the embedding and the head


@dataclass(frozen=True, kw_only=True)
class DFlashSpec:
    checkpoint: Checkpoint
    decoder: DecoderSpec  # family "qwen3", prefix ""
    taps: tuple[int, ...]  # the 0-based target layers whose outputs feed `fc`
    block_size: int
    first_draft_row: int  # 1; 0 where the anchor's row proposes too (sample_from_anchor)
    depth: int  # drafts a round, at most block_size - first_draft_row
    mask_token: int
    own_embedding: bool
    own_head_size: int  # rows of its own `lm_head`, with `d2t` when fewer than the target's; 0: the target's head
    # With several, the engine keeps the first unless another gets clearly more drafts accepted on the probe prompts.
    embedding_scales: tuple[float, ...]
    probe_prompts: tuple[tuple[int, ...], ...] = ()
    probe_stop_tokens: tuple[int, ...] = ()
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    head_precision: Literal["stored", "int4"] = "stored"  # int4 makes a second copy of a head that is the target's
    # Chains have `depth` drafts. Trees get the rows that pay, and a looked-up continuation may take them deeper.
    drafting: Literal["chains", "trees", "trees_with_lookup"] = "chains"


@dataclass(frozen=True, kw_only=True)
class PromptLookupSpec:
    depth: int
    min_match: int
    max_match: int


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """The arithmetic of the products. With "auto" the start-up trials choose it, and attention's too."""

    rounds: Literal["auto", "bf16", "fp16"] = "bf16"
    prefill: Literal["auto", "bf16", "fp16", "int8"] = "bf16"
    text: tuple[int, ...] = ()  # on which a faster arithmetic must stay close to bf16
    known: dict[str, float] = field(default_factory=dict)  # an earlier start's findings, which are not measured again


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    target: TargetSpec
    drafter: DFlashSpec | PromptLookupSpec | None
    devices: tuple[int, ...]  # a CUDA ordinal for each rank, or -1 for each on the CPU
    # Ranks on different cards use NCCL, ranks on one card or the CPU the in-process collective.
    nccl_library: str = "libnccl.so.2"
    force_nccl: bool = False  # also for ranks that share a card, which needs NCCL 2.30
    try_mailboxes: bool = True  # beside NCCL, a round's sums may go through pinned host memory
    max_model_len: int = 0  # 0: the longest that fits, up to target.max_positions
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 2048
    memory_utilization: float = 0.92  # of each card's total; the plan never goes past what is free
    memory_limit_bytes: int = 0  # for each rank, everything included; 0: none
    kv_cache_bytes: int = 0  # for each rank; 0: what the plan leaves
    prefix_caching: bool = True
    host_cache_bytes: int = 0  # host memory for cache blocks that leave the card, for all ranks together
    cache_precision: Literal["bf16", "int8", "fp8"] = "bf16"  # 8 bits come with a scale for each token and head
    forced_acceptance: float = 0.0  # for benchmarks: tokens a round, whatever the chains' drafts are; 0: off
    trials: TrialSpec = TrialSpec()
    use_graphs: bool = True
    threads: int = 0  # 0: every core


@dataclass(frozen=True, kw_only=True)
class Request:
    id: int  # unique among unfinished requests
    prompt: tuple[int, ...]
    max_tokens: int  # the end of the context cuts it short
    min_tokens: int = 0  # stop tokens are masked until then
    stop_tokens: tuple[int, ...] = ()
    allowed_tokens: tuple[int, ...] | None = None
    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    top_logprobs: int = 0  # alternatives reported with each token, at most 20
    trace_drafts: bool = False  # report the drafter's best logits for each position of each round
    max_drafts: int = 31  # in one round
    tree_rows: int = 0  # for benchmarks: the rows that it adds to each round's trees; 0: as many as pay
    logit_bias: tuple[tuple[int, float], ...] = ()
    presence_penalty: float = 0.0  # like the next, on the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's too
    grammar: object | None = None  # for src/bindings/grammar.h
    cache_salt: str = ""  # only requests with the same one share cached prompts
    resume_points: tuple[int, ...] = ()  # lengths of the prompt's prefixes after which a later prompt may well differ
