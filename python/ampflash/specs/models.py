"""The architecture and sizes of the target model and of each kind of drafter."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from ampflash.specs.marks import PYTHON_ONLY
from ampflash.specs.weights import Checkpoint


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    width_factor: int = 1  # multiplies DecoderSpec.intermediate_size


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts. Every token also passes a shared expert, of width DecoderSpec.intermediate_size."""

    experts: int
    chosen: int  # how many of them each token is routed to
    width: int


FeedForwardSpec = MlpSpec | ExpertsSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A decoder layer with attention. All fields except `feed_forward` describe the attention."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int  # the number of keys that a query sees, its own included; 0: all
    causal: bool
    score_scale: float
    # With n frequencies, RoPE rotates the pair of dimensions (j, j + n) by the angle position * rope_frequencies[j]. A
    # frequency of 0 leaves its pair as it is. Partial RoPE has n below head_dim / 2.
    rope_frequencies: tuple[float, ...]
    rope_magnitude: float = 1.0  # multiplies cosine and sine (YaRN)
    values_from_keys: bool = False  # Gemma's attention_k_eq_v: the layer has no v_proj
    keys_from: int = -1  # the target model's layer whose KV cache this layer shares; -1: it has its own
    gated_output: bool = False  # q_proj also gives gates, whose sigmoids multiply the heads' outputs elementwise
    feed_forward: FeedForwardSpec = MlpSpec()


@dataclass(frozen=True, kw_only=True)
class DeltaNetLayerSpec:
    """A decoder layer with Gated DeltaNet, a linear attention with a state of fixed size, in place of attention."""

    head_dim: ClassVar[int] = 128

    key_heads: int
    value_heads: int
    stores_decay_rates: bool = False  # the tensor `A_log` holds -exp(A_log), as in GGUF files
    feed_forward: FeedForwardSpec = MlpSpec()


AnyLayerSpec = LayerSpec | DeltaNetLayerSpec


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    family: Literal["gemma4", "qwen3", "qwen3_5", "llama"]  # selects an entry of the table in src/models/family.cpp
    prefix: str  # the start of the checkpoint's tensor names, before `embed_tokens.`, `layers.N.` or `norm.`
    hidden_size: int
    intermediate_size: int
    norm_epsilon: float
    norm_offset: float = 0.0  # added to the stored weights of every RMSNorm, except the one inside Gated DeltaNet
    layers: tuple[AnyLayerSpec, ...]
    precision: Literal["stored", "int4"] = "stored"  # "int4" quantizes floating-point weights at load
    layer_input_size: int = 0  # the width of each of Gemma's per-layer embeddings; 0: the model has none
    # DFlash2 runs short convolutions across its draft tokens. Each token adds its own offsets to the filter.
    conv_kernel_size: int = 0  # the filter's length in tokens; 0: no convolutions
    conv_group_size: int = 0  # how many channels share one such offset

    def attention_layers(self) -> dict[int, LayerSpec]:
        """The attention layers (not the Gated DeltaNet ones), by their index in `layers`."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, LayerSpec)}


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    checkpoint: Checkpoint
    decoder: DecoderSpec
    vocab_size: int
    tied_head: bool  # the LM head shares the embedding's weights; if false, it is the module `lm_head`
    embedding_scale: float
    logit_cap: float  # 0: none
    max_positions: int
    table_precision: Literal["stored", "int8"] = "stored"  # the precision of the embedding and the LM head
    # Store each int8 weight of the LM head as two int4 halves: a coarse value and a remainder. Most requests then
    # compute all logits from the coarse half, and add the remainder only for the likeliest tokens.
    head_in_halves: bool = False


# The shape of the drafts. A chain is one sequence of up to `depth` tokens. A tree has alternative branches, and
# "trees_with_lookup" adds a branch from prompt lookup, which may be deeper than `depth`.
Drafting = Literal["chains", "trees", "trees_with_lookup"]
# A range [first, end) of token ids that English text and code seldom use. Both ends are multiples of 128. To save time,
# a drafter's LM head skips these ids as long as the running requests' recent tokens include almost none of them.
RareTokens = tuple[int, int]

# Every drafter spec below has these attributes, so that callers need not test its class:
#   method        the drafter's name in logs
#   depth         the most consecutive tokens that it drafts
#   has_weights   whether it is a model, with the fields `checkpoint`, `decoder` and `head_precision`
#   drafts_trees  whether its drafts branch
#   needs_probe   whether start-up must choose among several `embedding_scales`
# The Literal types let mypy narrow a DrafterSpec by these attributes.


@dataclass(frozen=True, kw_only=True)
class DFlashSpec:
    has_weights: ClassVar[Literal[True]] = True

    checkpoint: Checkpoint
    decoder: DecoderSpec  # family "qwen3", prefix ""
    taps: tuple[int, ...]  # the 0-based target layers whose hidden states are the drafter's input
    block_size: int
    # The first position in the drafter's block that yields a draft token. Position 0 holds the reply's last token, so
    # this is 1, unless the drafter's config sets sample_from_anchor, which makes it 0.
    first_draft_row: int
    depth: int  # the most draft tokens at a time; at most block_size - first_draft_row
    mask_token: int
    own_embedding: bool
    own_head_size: int  # the vocabulary size of the drafter's own LM head; 0 if it uses the target's
    # Candidate multipliers for the token embeddings. The first is used unless another gets clearly more drafts accepted
    # on `probe_prompts`.
    embedding_scales: tuple[float, ...]
    probe_prompts: tuple[tuple[int, ...], ...] = ()
    probe_stop_tokens: tuple[int, ...] = ()
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    # The precision of the drafter's LM head. If that is the target's head, "int4" may cost a second, quantized copy.
    head_precision: Literal["stored", "int4"] = "stored"
    rare_tokens: RareTokens = (0, 0)
    drafting: Drafting = "chains"
    method: Literal["DFlash", "DFlash2", "DSpark", "DSpine"] = field(default="DFlash", metadata=PYTHON_ONLY)
    # DSpark adds a low-rank function of the previous draft token to the logits. This is that rank; 0: not DSpark.
    markov_rank: int = 0
    # DFlash2 rescores each position's `selector_top_k` best tokens by a low-rank function of the previous draft token.
    # `selector_rank` is that rank; 0: no rescoring.
    selector_rank: int = 0
    selector_top_k: int = 0  # DSpine uses this too
    code_size: int = 0  # the width of DSpine's code, a vector for the token that a position predicts; 0: not DSpine
    bridge_rank: int = 0  # the width of the vector that DSpine computes from that code and passes to the next position

    @property
    def drafts_trees(self) -> bool:
        return self.drafting != "chains"

    @property
    def needs_probe(self) -> bool:
        return len(self.embedding_scales) > 1

    def smallest(self) -> "DFlashSpec":
        """This spec as if the drafter shared the target's embedding and LM head, for a lower bound on its memory."""
        return replace(self, own_embedding=False, own_head_size=0, head_precision="stored")


@dataclass(frozen=True, kw_only=True)
class AssistantSpec:
    method: ClassVar[str] = "Gemma's assistant (MTP)"
    has_weights: ClassVar[Literal[True]] = True
    needs_probe: ClassVar[Literal[False]] = False

    checkpoint: Checkpoint
    decoder: DecoderSpec  # family "gemma4"; every layer reads a target layer's KV cache (`keys_from`)
    depth: int  # the most consecutive draft tokens; each takes one forward pass
    tied_head: bool  # the LM head shares the embedding's weights; if false, it is the module `lm_head`
    # The vocabulary is split into this many clusters (0: not split). Drafts come only from the `kept_clusters` clusters
    # that score highest.
    clusters: int
    kept_clusters: int
    head_precision: Literal["stored", "int4"] = "stored"
    drafting: Drafting = "chains"

    @property
    def drafts_trees(self) -> bool:
        return self.drafting != "chains"

    def smallest(self) -> "AssistantSpec":
        return self


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    method: ClassVar[str] = "the model's MTP layer"
    has_weights: ClassVar[Literal[True]] = True
    needs_probe: ClassVar[Literal[False]] = False

    checkpoint: Checkpoint
    decoder: DecoderSpec  # one layer like the target's last; the prefix is usually "mtp."
    depth: int  # the most consecutive draft tokens; each takes one forward pass
    head_precision: Literal["stored", "int4"] = "stored"  # as in DFlashSpec; the LM head is the target's
    rare_tokens: RareTokens = (0, 0)
    drafting: Drafting = "chains"

    @property
    def drafts_trees(self) -> bool:
        return self.drafting != "chains"

    def smallest(self) -> "MtpSpec":
        return replace(self, head_precision="stored")


@dataclass(frozen=True, kw_only=True)
class PromptLookupSpec:
    method: ClassVar[str] = "prompt lookup"
    has_weights: ClassVar[Literal[False]] = False
    drafts_trees: ClassVar[Literal[False]] = False
    needs_probe: ClassVar[Literal[False]] = False

    depth: int
    min_match: int
    max_match: int

    def smallest(self) -> "PromptLookupSpec":
        return self


ModelDrafterSpec = DFlashSpec | AssistantSpec | MtpSpec
DrafterSpec = ModelDrafterSpec | PromptLookupSpec
