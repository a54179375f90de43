"""A dense, a recurrent and an expert model that can chat, each with a drafter. Only the dense one is trained."""

import json
import shutil

from expert_models import gemma_with_experts
from harness import TARGET, ZLAB
from mtp_reference import Mtp
from qwen3_5_models import qwen3_5
from random_drafters import assistant
from random_models import save
from vocabularies import QWEN_XML_TEMPLATE, with_qwen_like_tokenizer

CONTEXT = 4096


def copy_tokenizer(source, folder):
    for file in (*source.glob("tokenizer*.json"), *source.glob("*.jinja")):
        shutil.copyfile(file, folder / file.name)


def dense(_):
    return TARGET, {"model": str(ZLAB)}


def recurrent(folder):
    # As in Qwen's released models, the vocabulary is padded with ids that the tokenizer lacks.
    model = qwen3_5(vocab_size=320, max_position_embeddings=CONTEXT)
    target = Mtp(model.model).add_to(save(model, folder / "target"))
    copy_tokenizer(with_qwen_like_tokenizer(folder, QWEN_XML_TEMPLATE), target)
    return target, {"method": "mtp"}


def experts(folder):
    target = save(gemma_with_experts(vocab_size=4096, max_position_embeddings=CONTEXT), folder / "target")
    copy_tokenizer(TARGET, target)
    shutil.copyfile(TARGET / "generation_config.json", target / "generation_config.json")
    assistant(folder / "drafter", 4096)
    return target, {"model": str(folder / "drafter")}


def serve_arguments(kind, folder):
    target, drafter = {"dense": dense, "recurrent": recurrent, "experts": experts}[kind](folder)
    drafter["num_speculative_tokens"] = 3  # left to choose, the engine would hardly draft on a CPU
    return [target, "--speculative-config", json.dumps(drafter), "--device", "cpu"]
