"""Reads a DSpine drafter: DFlash in z-lab's format, plus a "code bridge" (see src/drafters/code_bridge.h)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, AliasPath, Field

from ampflash.checkpoints.safetensors import ITEM_BYTES
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import DFlashSpec, StoredTensor

BRIDGE_KEY = "selected_prefix_code_bridge"
DSPINE_MODULES = {"selected_prefix_bridge", "draft_block_causal_version", "last_write_refine_version"}
_PREFIX = "selected_prefix_bridge."
_Width = Annotated[int, Field(gt=0, le=2**13, multiple_of=8)]


class _Bridge(Schema):
    code_size: _Width
    rank: _Width


class _DSpine(Schema):
    """DSpine's config keys. The Literal types refuse every variant but the one that its authors' engines serve."""

    selected_prefix_code_bridge: _Bridge
    selected_prefix_feature_layers: list[int]
    selected_prefix_terminal: Literal[False]
    selected_prefix_feature_write_mode: Literal["independent"]
    selected_prefix_feature_writes: Literal[True]
    selected_prefix_feature_next_token_rows: Literal[False] = False
    selected_prefix_feature_reliability: None = None
    draft_block_causal: Literal[True]
    kind: Literal["exact_sender"] = Field(
        default="exact_sender", validation_alias=AliasPath("selected_prefix_last_write_refine", "kind")
    )
    head_topk: int = Field(
        gt=0,
        le=2**10,
        validation_alias=AliasChoices(
            AliasPath("selected_prefix_last_write_refine", "head_topk"),
            AliasPath("code_bridge_second_pass", "head_topk"),
        ),
    )


def as_dspine(spec: DFlashSpec, settings: Json, origin: str) -> DFlashSpec:
    config = parse(_DSpine, settings, f"{origin} (DSpine)")
    if config.selected_prefix_feature_layers != list(range(1, len(spec.decoder.layers) + 1)):
        raise StartupError(
            f"{origin} is a DSpine drafter with a layer that has no code bridge, which is not supported."
        )
    bridge = config.selected_prefix_code_bridge
    return replace(
        spec, method="DSpine", code_size=bridge.code_size, bridge_rank=bridge.rank, selector_top_k=config.head_topk
    )


def bridge_matrices(tensor: StoredTensor, layers: int) -> Iterator[StoredTensor]:
    """Gives a code bridge's tensor the engine's name, and splits a stack of matrices into one for each layer.

    Any other tensor is yielded unchanged.
    """
    stacks = {"early_read_weights": "read", "feature_write_weights": "write"}
    name = tensor.name.removeprefix(_PREFIX)
    if name == "read_weight":
        yield replace(tensor, name=f"{_PREFIX}read.{layers - 1}.weight")
    elif name == "codebook":
        yield replace(tensor, name=f"{tensor.name}.weight")
    elif name == "gate.bias":  # the loader refuses a matrix that has a `.bias`, so this gets a name of its own
        yield replace(tensor, name=f"{_PREFIX}gate_bias")
    elif name in stacks and tensor.shape:
        count, *shape = tensor.shape
        step = math.prod(shape) * ITEM_BYTES[tensor.dtype]
        for layer in range(min(count, layers)):
            own = f"{_PREFIX}{stacks[name]}.{layer}.weight"
            yield replace(tensor, name=own, shape=tuple(shape), offset=tensor.offset + layer * step)
    else:
        yield tensor
