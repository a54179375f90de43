"""The quantization config of Intel's AutoRound."""

import re

from ampflash.checkpoints.quantization.settings import GroupSize, Override, UnsupportedError, integer_scheme
from ampflash.schema import Schema
from ampflash.specs import Scheme
from ampflash.specs.weights import Packing

_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
# A key of `extra_config` with only letters, digits, underscores and dots is matched as a substring, and any other key
# as a regex. Compiling every key would take seconds for some configs.
_PATTERN_SIGNS = re.compile(r"[^\w.]")


class AutoRound(Schema):
    bits: int
    group_size: GroupSize
    sym: bool
    data_type: str = "int"
    act_bits: int = 16
    packing_format: str = "auto_round:auto_gptq"
    # The names of the stacks of layers that were quantized, such as "model.layers", in a list or a comma-separated
    # string. It is read only to see whether Qwen's MTP layer was quantized.
    block_name_to_quantize: str | list[str | list[str]] = ""
    extra_config: dict[str, Override] = {}

    def packing(self) -> Packing:
        schemes = [self.scheme(), *map(self._overridden, self.extra_config)]
        packing = _PACKINGS.get(self.packing_format)
        if packing is None:
            raise UnsupportedError(f"AutoRound's packing {self.packing_format}")
        if packing == "awq" and any(scheme and scheme.codec != "int4" for scheme in schemes):
            raise UnsupportedError("8-bit weights in AWQ's packing")
        return packing

    def scheme(self) -> Scheme:
        if self.data_type not in ("int", "int_sym", "int_asym"):
            raise UnsupportedError(f"AutoRound's {self.bits}-bit {self.data_type} weights")
        if self.act_bits < 16:
            raise UnsupportedError(f"AutoRound's {self.act_bits}-bit activations")
        return integer_scheme("AutoRound", self.bits, self.group_size, self.sym)

    def scheme_of(self, module: str) -> Scheme | None:
        if module in self.extra_config:
            return self._overridden(module)
        for pattern in self.extra_config:
            if re.search(pattern, module) if _PATTERN_SIGNS.search(pattern) else pattern in module:
                return self._overridden(pattern)
        is_left_out = module.startswith("mtp.") and "mtp" not in str(self.block_name_to_quantize)
        return self.scheme() if "layers." in module and not is_left_out else None

    def _overridden(self, pattern: str) -> Scheme | None:
        own = self.model_copy(update=self.extra_config[pattern].model_dump(exclude_none=True))
        try:
            return None if own.bits >= 16 else own.scheme()
        except UnsupportedError as scheme:
            raise UnsupportedError(f"{scheme} for {pattern}") from None
