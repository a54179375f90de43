from typing import Literal, TypedDict

from torch import Tensor


class Options(TypedDict, total=False):
    """The keywords that every attention call takes on top of flash-attn's."""

    k_scale: Tensor | None
    """For int8 or float8_e4m3fn keys: float32, broadcast to `k.shape[:-1]`. A key is its bytes times its scale."""
    v_scale: Tensor | None
    """The same for the values."""
    compact_keys: bool
    """Gemma-4's global layers: `k` holds dimensions 0-63 and 256-319 of 512, and the others are the value's."""
    spans: Tensor | None
    """int32 `q.shape[:-2] + (2,)`: the first and last key of each row's image, or -1 twice."""
    span_rule: Literal["inside_window", "beyond_window", "only"]
    """A row sees its span as far as the window reaches (the default), all of its span, or nothing but its span."""
    tree_ancestors: Tensor | None
    """int32 `q.shape[:-2]`: bit j is set if a row sees its sequence's row j. For sequences of up to 32 rows."""
    batch_invariant: bool
    """A row's bits then do not depend on the other rows and sequences of the call."""
    fp16_value_sums: bool
    """Sum P.V over each 32 keys in fp16. Values must stay below 2,047. Head sizes above 256 on the GPU."""
    int8_scores: bool
    """Round the queries to int8, for an int8 cache. Head sizes above 256 on the GPU."""
