"""A table of per-family facts that a checkpoint's config does not reliably give, such as stop tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

from ampflash.checkpoints.decoder import DecoderConfig, FamilyName
from ampflash.checkpoints.gemma4 import Gemma4Config, Gemma4UnifiedConfig
from ampflash.checkpoints.qwen3_5 import Qwen35Config
from ampflash.checkpoints.qwen3_5_moe import Qwen35MoeConfig


@dataclass(frozen=True, kw_only=True)
class FamilyTraits:
    # The config class for each `model_type` of a text-only checkpoint. If a key is "X_text", then "X" is the type of a
    # multimodal checkpoint, whose `text_config` the same class reads.
    configs: Mapping[str, type[DecoderConfig | Gemma4Config | Qwen35Config]]
    # Tokens that end a text, a turn or a tool call. They are listed here because the configs of converted and
    # fine-tuned models often omit some of them.
    end_tokens: tuple[str, ...]
    needs_bos: bool = False  # prompts must start with BOS even if the tokenizer's files do not add it


FAMILIES: dict[FamilyName, FamilyTraits] = {
    "gemma4": FamilyTraits(
        configs={"gemma4_text": Gemma4Config, "gemma4_unified_text": Gemma4UnifiedConfig},
        end_tokens=("<eos>", "<turn|>", "<|tool_response>"),
        needs_bos=True,
    ),
    "qwen3": FamilyTraits(configs={"qwen3": DecoderConfig}, end_tokens=("<|endoftext|>", "<|im_end|>")),
    "qwen3_5": FamilyTraits(
        configs={"qwen3_5_text": Qwen35Config, "qwen3_5_moe_text": Qwen35MoeConfig},
        end_tokens=("<|endoftext|>", "<|im_end|>"),
    ),
    "llama": FamilyTraits(
        configs={"llama": DecoderConfig},
        # The first three are Llama 3's. The last two are for models that use the ChatML prompt format.
        end_tokens=("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|im_end|>"),
    ),
}
