"""compressed-tensors, the format of llm-compressor."""

import re
from typing import Literal

from ampflash.checkpoints.quantization.settings import BlockSide, GroupSize, UnsupportedError
from ampflash.schema import Json, Schema
from ampflash.specs import Scheme
from ampflash.specs.weights import Packing


class _Weights(Schema):
    num_bits: int
    type: str = "int"
    symmetric: bool = True
    strategy: str = "group"
    group_size: GroupSize = -1
    block_structure: tuple[BlockSide, BlockSide] = (128, 128)
    actorder: str | bool = False


class _Group(Schema):
    """An entry of `config_groups`. `input_activations` is ignored, as the engine picks the activations' precision."""

    targets: list[str] = ["Linear"]
    weights: _Weights | None = None
    format: str | None = None

    def scheme(self, default_format: str) -> Scheme:
        weights, layout = self.weights, self.format or default_format
        if weights is None:
            raise UnsupportedError("a compressed-tensors group that has no weights")
        codec: Literal["int4", "int8", "fp8"]
        match layout, weights.type, weights.num_bits:
            case "pack-quantized", "int", 4:
                codec = "int4"
            case "pack-quantized" | "int-quantized" | "naive-quantized", "int", 8:
                codec = "int8"
            case "float-quantized" | "naive-quantized", "float", 8 if weights.symmetric:
                codec = "fp8"
            case _:
                raise UnsupportedError(f"compressed-tensors' {weights.num_bits}-bit {weights.type} weights ({layout})")
        blocks = {"group": (1, weights.group_size), "channel": (1, -1)}
        if weights.symmetric:
            blocks |= {"tensor": (1, -1), "block": weights.block_structure}
        if weights.strategy not in blocks:
            asymmetric = "" if weights.symmetric else "asymmetric "
            raise UnsupportedError(f"compressed-tensors' {asymmetric}{weights.strategy} strategy")
        return Scheme(
            codec=codec,
            group_size=blocks[weights.strategy][1],
            symmetric=weights.symmetric,
            act_order=weights.actorder in (True, "group", "dynamic"),
            block_outputs=blocks[weights.strategy][0],
        )


class CompressedTensors(Schema):
    format: str
    config_groups: dict[str, _Group] = {}
    ignore: list[str] = []
    transform_config: Json = {}
    sparsity_config: Json = {}

    def packing(self) -> Packing:
        if self.transform_config:
            raise UnsupportedError("compressed-tensors' rotations (transform_config)")
        if self.sparsity_config.get("format", "dense") != "dense":
            raise UnsupportedError(f"compressed-tensors' sparse format {self.sparsity_config['format']}")
        if not [group.scheme(self.format) for group in self.config_groups.values()]:
            raise UnsupportedError("a compressed-tensors config that has no config_groups")
        return "compressed_tensors"

    def scheme(self) -> Scheme:
        return next(iter(self.config_groups.values())).scheme(self.format)

    def scheme_of(self, module: str) -> Scheme | None:
        def is_named(targets: list[str]) -> bool:
            return module in targets or any(re.match(each[3:], module) for each in targets if each.startswith("re:"))

        if is_named(self.ignore):
            return None
        groups = self.config_groups.values()
        by_name = [group for group in groups if is_named(group.targets)]
        by_class = [group for group in groups if "Linear" in group.targets]
        return next((group.scheme(self.format) for group in by_name + by_class), None)
