"""The interface that each quantizer's config class implements, and the helpers that these classes share."""

from typing import Annotated, Protocol

from pydantic import Field

from ampflash.schema import Schema
from ampflash.specs import Scheme
from ampflash.specs.weights import Packing

GroupSize = Annotated[int, Field(ge=-1, le=2**24)]
BlockSide = Annotated[int, Field(ge=1, le=2**24)]


class UnsupportedError(Exception):
    """Raised for a scheme that the engine cannot run. Its message completes "<model> is quantized with ..."."""


class Settings(Protocol):
    def packing(self) -> Packing:
        """How the tensors are packed. Raises UnsupportedError if the config lists any unsupported scheme."""

    def scheme(self) -> Scheme:
        """The default scheme, for modules without an override."""

    def scheme_of(self, module: str) -> Scheme | None:
        """How `module` is quantized, or None if it is not."""


def integer_scheme(tool: str, bits: int, group_size: int, symmetric: bool, act_order: bool = False) -> Scheme:
    if bits not in (4, 8):
        raise UnsupportedError(f"{tool}'s {bits}-bit int weights")
    return Scheme(
        codec="int4" if bits == 4 else "int8", group_size=group_size, symmetric=symmetric, act_order=act_order
    )


class Override(Schema):
    """The settings that AutoRound and GPTQ can override for a single module."""

    bits: int | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    data_type: str | None = None
    act_bits: int | None = None
    desc_act: bool | None = None


def is_left_out(module: str, fragments: list[str]) -> bool:
    """Whether the module is unquantized.

    It is if it lies outside the decoder layers, or if its name contains any of `fragments`, the config's skip list.
    """
    names = (module, module.replace("language_model.", ""))
    return "layers." not in module or any(fragment in name for fragment in fragments for name in names)
