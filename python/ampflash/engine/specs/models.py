"""The shapes of targets and drafters."""

from dataclasses import dataclass
from typing import Literal

from ampflash.engine.specs.weights import Checkpoint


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


DrafterSpec = DFlashSpec | PromptLookupSpec
