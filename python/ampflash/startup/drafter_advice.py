"""Names the drafter that suits a model, if none was given or the given one was made for other weights."""

import json
import logging
import re

from ampflash.startup.configure import ConfiguredModel

logger = logging.getLogger(__name__)

# Gemma-4's sizes, by hidden size and number of layers.
_GEMMA_SIZES = {(5376, 60): "31B", (2816, 30): "26B-A4B", (3840, 48): "12B", (2560, 42): "E4B", (1536, 35): "E2B"}
# A config does not distinguish Qwen3.8 from 3.5, or quantization-aware trained (QAT) weights from the original ones. So
# these patterns are matched against the checkpoint's name.
_QWEN_DFLASH2 = re.compile(r"qwen3[._-]?8-27b", re.IGNORECASE)
_QAT = re.compile(r"(?<![a-z])qat(?![a-z])", re.IGNORECASE)


def advise_on_drafter(model: ConfiguredModel) -> None:
    name, drafter = model.source.name, model.drafter
    suited = _suited(model)
    flag = f"--speculative-config '{json.dumps(suited)}'"
    if suited and model.spec.drafter is None:
        logger.info("No drafter was given. For faster replies with the same answers, add %s.", flag)
    elif suited and drafter and _QAT.search(name) and not _QAT.search(drafter.source.name):
        logger.warning(
            "Going by their names, %s was retrained for quantization (QAT) and %s was made for the original weights, "
            "so fewer drafts may be accepted. Compare %s.",
            *(name, drafter.source.name, flag),
        )


def _suited(model: ConfiguredModel) -> dict[str, str] | None:
    decoder, name = model.spec.target.decoder, model.source.name
    if decoder.family == "qwen3_5" and _QWEN_DFLASH2.search(name):
        return {"model": "z-lab/Qwen3.8-27B-DFlash2"}
    if decoder.family == "qwen3_5" and (model.config.get("text_config") or model.config).get("mtp_num_hidden_layers"):
        return {"method": "mtp"}
    size = _GEMMA_SIZES.get((decoder.hidden_size, len(decoder.layers)))
    if size is None or decoder.family != "gemma4":
        return None
    if _QAT.search(name):
        return {"model": f"google/gemma-4-{size}-it-qat-q4_0-unquantized-assistant"}
    return {"model": "z-lab/gemma-4-31B-it-DFlash" if size == "31B" else f"google/gemma-4-{size}-it-assistant"}
