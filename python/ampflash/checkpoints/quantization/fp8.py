"""FP8, as transformers and vLLM write it."""

from functools import cached_property

from ampflash.checkpoints.quantization.settings import BlockSide, UnsupportedError, is_left_out
from ampflash.schema import Schema
from ampflash.specs import Scheme
from ampflash.specs.weights import Packing


class Fp8(Schema):
    fmt: str = "e4m3"
    weight_block_size: tuple[BlockSide, BlockSide] | None = None
    ignored_layers: list[str] = []
    modules_to_not_convert: list[str] = []

    def packing(self) -> Packing:
        if self.fmt != "e4m3":
            raise UnsupportedError(f"FP8's format {self.fmt}")
        return "compressed_tensors"

    def scheme(self) -> Scheme:
        outputs, inputs = self.weight_block_size or (1, -1)
        return Scheme(codec="fp8", group_size=inputs, block_outputs=outputs)

    def scheme_of(self, module: str) -> Scheme | None:
        # The added dots make only whole components of a name match. Qwen's skip lists have `mlp.gate`, which must not
        # match the quantized `mlp.gate_proj`.
        return None if is_left_out(f".{module}.", self._dotted_names) else self.scheme()

    @cached_property
    def _dotted_names(self) -> list[str]:
        return [f".{name.strip('.')}." for name in self.ignored_layers + self.modules_to_not_convert]
