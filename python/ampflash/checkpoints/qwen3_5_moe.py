"""Reads the config of the Qwen3.5 models that have experts, such as the 35B-A3B."""

from pydantic import Field

from ampflash.checkpoints.decoder import Count, FamilyName, Size
from ampflash.checkpoints.qwen3_5 import Qwen35Config
from ampflash.specs import DecoderSpec
from ampflash.specs.models import ExpertsSpec


class Qwen35MoeConfig(Qwen35Config):
    num_key_value_heads: Count = 2
    intermediate_size: Size = Field(default=512, validation_alias="shared_expert_intermediate_size")
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 512
    mlp_only_layers: list[int] = []

    def decoder(self, origin: str, *, family: FamilyName = "qwen3_5", prefix: str) -> DecoderSpec:
        self.check(origin, {"layers without experts (mlp_only_layers)": self.mlp_only_layers})
        return super().decoder(origin, family=family, prefix=prefix)

    def feed_forward(self) -> ExpertsSpec:
        return ExpertsSpec(experts=self.num_experts, chosen=self.num_experts_per_tok, width=self.moe_intermediate_size)
