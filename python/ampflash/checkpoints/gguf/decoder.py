"""Translates the metadata that all architectures have in common into the keys of transformers' config.json."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from ampflash.checkpoints.decoder import Count, Size
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.tensor_names import in_layer
from ampflash.errors import StartupError
from ampflash.schema import Json, Many, Schema
from ampflash.specs import StoredTensor

_ByLayer = Field(min_length=1, max_length=2**10)
_Heads = Annotated[int, Field(ge=0, le=2**10)]


class Translation(NamedTuple):
    """A GGUF model's config and tensors, with the names that they have in a transformers checkpoint."""

    config: Json
    tensors: tuple[StoredTensor, ...]


class DecoderSettings(Schema):
    block_count: Count
    context_length: Size
    embedding_length: Size
    heads: Count = Field(alias="attention.head_count")
    # These two are one number for all layers, or a list with one for each.
    feed_forward_length: int | Annotated[Many[int], _ByLayer] = 0
    kv_heads: _Heads | Annotated[Many[_Heads], _ByLayer] | None = Field(default=None, alias="attention.head_count_kv")
    key_length: Count | None = Field(default=None, alias="attention.key_length")
    norm_epsilon: float = Field(alias="attention.layer_norm_rms_epsilon")
    causal: bool | None = Field(default=None, alias="attention.causal")
    pooling_type: int = 0
    expert_count: int = 0
    expert_used_count: int = 0
    expert_feed_forward_length: int = 0
    rope_dims: Count | None = Field(default=None, alias="rope.dimension_count")
    rope_theta: float = Field(default=10_000.0, alias="rope.freq_base")
    rope_scaling: Literal["none", "linear", "yarn"] = Field(default="linear", alias="rope.scaling.type")
    rope_factor: float = Field(default=0, alias="rope.scaling.factor")
    trained_length: Size | None = Field(default=None, alias="rope.scaling.original_context_length")
    yarn_attention_factor: float | None = Field(default=None, alias="rope.scaling.yarn_attn_factor")
    yarn_beta_fast: float | None = Field(default=None, alias="rope.scaling.yarn_beta_fast")
    yarn_beta_slow: float | None = Field(default=None, alias="rope.scaling.yarn_beta_slow")
    yarn_truncate: bool | None = Field(default=None, alias="rope.scaling.yarn_truncate")

    @property
    def head_dim(self) -> int:
        return self.key_length or min(max(self.embedding_length // self.heads, 1), 2**10)

    def config(self, contents: Contents, vocab_size: int) -> Json:
        if (last := max((in_layer(name)[0] for name in contents.tensors), default=0)) >= self.block_count:
            raise StartupError(
                f"{contents.origin} has tensors of layer {last}, but a block_count of {self.block_count}. Convert the "
                "model again."
            )
        return {
            "vocab_size": vocab_size,
            "hidden_size": self.embedding_length,
            "intermediate_size": self.by_layer(self.feed_forward_length)[0],
            "num_hidden_layers": self.block_count,
            "num_attention_heads": self.heads,
            "num_key_value_heads": max(self.by_layer(self.kv_heads or self.heads)),
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context_length,
            "rms_norm_eps": self.norm_epsilon,
            "rope_parameters": self.rope(),
        }

    def target_config(self, contents: Contents) -> Json:
        """Like `config`, with the vocabulary size and weight tying taken from the tensors. Refuses embedding models."""
        if self.causal is False or self.pooling_type > 0:
            raise StartupError(f"{contents.origin} is a model for embeddings or ranking. ampflash only generates text.")
        tied = "output.weight" not in contents.tensors
        return self.config(contents, contents.shape("token_embd.weight")[0]) | {"tie_word_embeddings": tied}

    def rope(self) -> Json:
        rope: Json = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": (self.rope_dims or self.head_dim) / self.head_dim,
        }
        if self.rope_scaling == "none" or self.rope_factor in (0, 1):
            return rope
        # `Rope.scaled_context` later multiplies this length by the factor. With linear scaling, the file's
        # `context_length` may already include the factor, so it is divided out here.
        unscaled = (
            self.context_length if self.rope_scaling == "yarn" else self.context_length // max(self.rope_factor, 1)
        )
        return rope | {
            "rope_type": self.rope_scaling,
            "factor": self.rope_factor,
            "original_max_position_embeddings": self.trained_length or int(unscaled),
            "attention_factor": self.yarn_attention_factor,
            "beta_fast": self.yarn_beta_fast,
            "beta_slow": self.yarn_beta_slow,
            "truncate": self.yarn_truncate,
        }

    def by_layer(self, value: int | list[int]) -> list[int]:
        """One number for each layer, repeating the last if there are too few. Shape checks later catch wrong ones."""
        values = value if isinstance(value, list) else [value]
        return values + values[-1:] * (self.block_count - len(values))


def layer_types(sliding: list[bool]) -> list[str]:
    return ["sliding_attention" if is_sliding else "full_attention" for is_sliding in sliding]
