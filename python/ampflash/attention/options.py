"""The attention calls' keywords that flash-attn lacks."""

from typing import Literal, TypedDict

from torch import Tensor


class Options(TypedDict, total=False):
    """The keywords that every attention call takes on top of flash-attn's."""

    k_scale: Tensor | None
    """The float32 scales of an int8 or float8_e4m3fn `k`, broadcastable to `k.shape[:-1]`."""
    v_scale: Tensor | None
    """Like `k_scale`, for the values."""
    compact_keys: bool
    """For Gemma-4's global layers: `k` holds only dimensions 0-63 and 256-319 of 512. The others are read from `v`."""
    spans: Tensor | None
    """For bidirectional attention within an image: the positions of the first and last key of each query's image.

    A text query has (-1, -1). int32, with the shape `q.shape[:-2] + (2,)`.
    """
    span_rule: Literal["inside_window", "beyond_window", "only"]
    """How `spans` combine with the causal and sliding-window mask.

    - "inside_window" (the default): a query also sees its span, but not keys behind the sliding window.
    - "beyond_window": a query also sees its whole span.
    - "only": a query sees its span and nothing else.
    """
    tree_ancestors: Tensor | None
    """A tree attention mask, for up to 32 queries per sequence.

    Bit j of a query's entry is set if it attends to the token of its sequence's j-th query. int32, with the shape
    `q.shape[:-2]`.
    """
    batch_invariant: bool
    """Makes a row's output bit-identical whatever other rows and sequences are in the call."""
    fp16_value_sums: bool
    """Sums the product of probabilities and values (P.V) in fp16 within each group of 32 keys, for speed.

    The magnitudes in `v` must stay below 2,047, or the sums may overflow. Only for head sizes above 256 on a GPU.
    """
    int8_scores: bool
    """Quantizes the queries to compute Q.K in int8. Needs an int8 cache. Only for head sizes above 256 on a GPU."""
