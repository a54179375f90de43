"""Writes the files beside this one: tiny random models, converted and quantized by llama.cpp's own tools.

    AMPFLASH_TEST_LLAMA_CPP=CHECKOUT python tests/gguf/make.py [NAME ...]

It needs `sentencepiece`, and llama-quantize, llama-gguf-split and llama-server on PATH. expected.json holds what
llama-server makes of each target. The tests need none of these tools.

The targets were made with llama.cpp of May 2026 (the converter at af6528e6d, the programs of b9222). The drafters,
which that release cannot convert, were made with the llama.cpp inside llama-cpp-python 0.3.38.
"""

import json
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "python/engine"))

import gguf_drafters  # noqa: E402
import llama_cpp_tools as tools  # noqa: E402
import random_models  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
from gguf_drafters import FULL, GEMMA, QWEN3_5, SIZES, SLIDING, VOCABULARY  # noqa: E402
from qwen3_5_models import randomised_qwen3_5  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

TEXT = "The 12345 stones on the northern shore aren't there:\n\n  these are the others.  Grüße, 世界 😀"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
PROMPT_LENGTHS, REPLY_LENGTH = (9, 70), 8

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
WIDE = SIZES | {"hidden_size": 256, "num_hidden_layers": 1}  # K and IQ4_XS blocks need rows of 256
SMALL_GEMMA = GEMMA | {
    "layer_types": [SLIDING, FULL] * 2,
    "num_key_value_heads": 1,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
GEMMA_EXPERTS = GEMMA | {
    "layer_types": [SLIDING, FULL],
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
QWEN_EXPERTS = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


def qwen3_5(settings, kind="qwen3_5_text"):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return randomised_qwen3_5(transformers.AutoModelForCausalLM.from_config(config))


# Each target's model, splitting rule, quantization, and flags for the converter.
TARGETS = {
    "llama": (lambda: random_models.plain("llama", **WIDE, rope_parameters=LLAMA_3_ROPE), "llama-bpe", "Q4_K_M"),
    "qwen3": (
        lambda: random_models.plain("qwen3", **WIDE, rope_parameters=YARN, tie_word_embeddings=True),
        "qwen2",
        "IQ4_XS",
    ),
    "gemma4": (lambda: random_models.gemma(**GEMMA), None, "Q4_0"),
    "gemma4-small": (lambda: random_models.small_gemma(**SMALL_GEMMA), None, "Q5_K_S"),
    "gemma4-experts": (lambda: random_models.gemma(**GEMMA_EXPERTS), None, "Q4_K_M"),
    "qwen3_5": (lambda: qwen3_5(QWEN3_5), "qwen35", "Q4_K_M", "--no-mtp"),
    "qwen3_5-experts": (lambda: qwen3_5(QWEN_EXPERTS, "qwen3_5_moe_text"), "qwen35", "IQ4_XS", "--no-mtp"),
}
DRAFTERS = {
    "dflash": gguf_drafters.dflash,
    "dflash2": gguf_drafters.dflash2,
    "assistant": gguf_drafters.assistant,
    "mtp-qwen3_5": None,
}


def save_tokenizer(folder, rule):
    """A tiny BPE vocabulary, with the special tokens and the kind of alphabet that the family has."""
    if rule is None:
        special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + sorted({*TEXT.replace(" ", "▁")} - {*"世界😀"})
        merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("e", "r"), ("\n", "\n"), ("▁", "▁"), ("o", "n"), ("r", "e")]
        named = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"}
    else:
        special, alphabet = ["<|im_start|>", "<|im_end|>"], sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("e", "r"), ("Ċ", "Ċ"), ("1", "2"), ("3", "4"), ("12", "3")]
        named = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    tokens = special + alphabet + ["".join(merge) for merge in merges]
    tokens += [f"<unused{index}>" for index in range(VOCABULARY - len(tokens) if rule is None else 0)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=rule is None))
    tokenizer.decoder = tokenizers.decoders.ByteLevel() if rule else tokenizers.decoders.Sequence([])
    tokenizer.add_special_tokens(special)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **named)
    wrapped.save_pretrained(folder)


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def save_target(name, folder):
    make, rule, *_ = TARGETS[name]
    random_models.save(make(), folder)
    save_tokenizer(folder, rule)
    update(folder / "generation_config.json", temperature=0.7, top_k=20, top_p=0.95)
    if rule is None:
        update(folder / "config.json", global_head_dim=GEMMA["global_head_dim"], num_global_key_value_heads=1)
    return folder


def drafter_job(name, scratch):
    if make := DRAFTERS[name]:
        save_tokenizer(folder := make(scratch / name), None)
        return folder, HERE / f"{name}.gguf", None, "--target-model-dir", save_target("gemma4", scratch / f"{name}-of")
    folder = save_target("qwen3_5", scratch / name)
    save_file(load_file(folder / "model.safetensors") | gguf_drafters.mtp_weights(), folder / "model.safetensors")
    update(folder / "config.json", mtp_num_hidden_layers=1)
    return folder, HERE / f"{name}.gguf", "qwen35", "--mtp"


def results(file):
    prompts = [random_models.random_prompt(length, 256) for length in PROMPT_LENGTHS]
    cases, (tokens,) = tools.greedy_cases(file, prompts, REPLY_LENGTH), tools.tokens_of(file, [TEXT])
    return {"file": file.name, "text": TEXT, "tokens": tokens, "cases": cases}


def main(names):
    path = HERE / "expected.json"
    expected = json.loads(path.read_bytes()) if path.exists() else {}
    targets = [name for name in names if name not in DRAFTERS]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        jobs = [drafter_job(name, scratch) for name in names if name in DRAFTERS]
        for name in targets:
            _, rule, _, *flags = TARGETS[name]
            jobs.append((save_target(name, scratch / name), scratch / f"{name}.gguf", rule, *flags))
        tools.convert(*jobs)
        for name in targets:
            kind = TARGETS[name][2]
            file = tools.quantize(scratch / f"{name}.gguf", HERE / f"{name}-{kind}.gguf", kind)
            if name == "llama":
                tools.run("llama-gguf-split", "--split-max-tensors", 5, file, file.with_suffix(""))
                file.unlink()
                file = min(HERE.glob(f"{file.stem}-*.gguf"))
            expected[name] = results(file)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(expected.items()))
    path.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main(sys.argv[1:] or [*TARGETS, *DRAFTERS])
