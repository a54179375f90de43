"""A table of per-family facts that a checkpoint's config does not reliably give, such as stop tokens."""

from dataclasses import dataclass

from ampflash.checkpoints.decoder import DecoderConfig, FamilyName
from ampflash.checkpoints.gemma4 import Gemma4Config
from ampflash.checkpoints.qwen3_5 import Qwen35Config


@dataclass(frozen=True, kw_only=True)
class FamilyTraits:
    config: type[DecoderConfig | Gemma4Config | Qwen35Config]
    text_type: str  # the `model_type` of a text-only checkpoint
    multimodal_type: str | None = None  # the `model_type` of a checkpoint with `text_config` and a vision tower
    # Tokens that end a text, a turn or a tool call. They are listed here because the configs of converted and
    # fine-tuned models often omit some of them.
    end_tokens: tuple[str, ...]
    needs_bos: bool = False  # prompts must start with BOS even if the tokenizer's files do not add it


FAMILIES: dict[FamilyName, FamilyTraits] = {
    "gemma4": FamilyTraits(
        config=Gemma4Config,
        text_type="gemma4_text",
        multimodal_type="gemma4",
        end_tokens=("<eos>", "<turn|>", "<|tool_response>"),
        needs_bos=True,
    ),
    "qwen3": FamilyTraits(config=DecoderConfig, text_type="qwen3", end_tokens=("<|endoftext|>", "<|im_end|>")),
    "qwen3_5": FamilyTraits(
        config=Qwen35Config,
        text_type="qwen3_5_text",
        multimodal_type="qwen3_5",
        end_tokens=("<|endoftext|>", "<|im_end|>"),
    ),
    "llama": FamilyTraits(
        config=DecoderConfig,
        text_type="llama",
        # The first three are Llama 3's. The last two are for models that use the ChatML prompt format.
        end_tokens=("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|im_end|>"),
    ),
}
