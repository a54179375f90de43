"""Measures how far a quantized KV cache moves a model's predictions, in ampflash and in llama.cpp, on one text.

    python benchmarks/cache_quality.py --device cpu

It needs llama.cpp's `llama-perplexity`, and the packages gguf, safetensors and torch. Both engines read the same
tokens, and each is compared with its own 16-bit cache over the second half of the context. ampflash reports only its 20
likeliest tokens, so the engines are compared on the lower bound of the KL that those give.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import gguf
import numpy as np
from ampflash.doctor.comparison import TOP_LOGPROBS, Choice, divergence
from ampflash.engine.replies import events_of
from ampflash.engine.runner import Runner
from ampflash.options import EngineOptions
from ampflash.specs import Request
from ampflash.startup.prepare import prepare
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(text for _, text in sorted(topics.items()))  # the Python language reference


def write_gguf(path: Path) -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get))
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE pairs neighbouring dimensions
            values = values.reshape(-1, 2, half_head, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), values.astype("<f2" if values.ndim == 2 else "<f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_llama_logits(path: Path) -> tuple[list[int], Iterator[np.ndarray]]:
    """Reads a file of `--kl-divergence-base`: the tokens, and the logprobs after each token of the second half."""
    context, vocabulary, _ = map(int, np.fromfile(path, "<i4", 3, offset=8))
    row = np.dtype([("scale", "<f4"), ("least", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)])
    rows = np.memmap(path, row, "r", 20 + 4 * context)
    tokens = np.fromfile(path, "<i4", context, offset=20).tolist()
    return tokens, (it["least"] + it["scale"] * it["codes"][:vocabulary] for it in rows)


def choice_of(logprobs: np.ndarray) -> Choice:
    best = np.argpartition(logprobs, -TOP_LOGPROBS)[-TOP_LOGPROBS:]
    return Choice(int(logprobs.argmax()), dict(zip(best.tolist(), logprobs[best].tolist(), strict=True)))


def report(label: str, reference: list[Choice], found: list[Choice]) -> None:
    pairs = list(zip(reference, found, strict=True))
    same = fmean(max(a.top, key=a.top.__getitem__) == max(b.top, key=b.top.__getitem__) for a, b in pairs)
    print(
        f"{label}: KL at least {fmean(divergence(*pair) for pair in pairs):.4f}, same top token {same:.1%}", flush=True
    )


def run_llama_cpp(program: str, context: int, folder: Path) -> None:
    """Leaves a file of logprobs for each cache type in `folder`."""
    write_gguf(folder / "model.gguf")
    (folder / "text").write_text(TEXT)
    for cache in ("f16", "q4_0"):
        command = [program, "-m", "model.gguf", "-f", "text", "-c", str(context), "--chunks", "1", "-fa", "on"]
        command += ["-ctk", cache, "-ctv", cache, "--kl-divergence-base", cache]
        log = subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)
        print(f"llama.cpp, {cache}: perplexity", *re.findall(r"Final estimate: PPL = (\S+)", log), flush=True)


def report_llama_cpp(folder: Path) -> tuple[list[int], list[Choice]]:
    """Runs llama.cpp with each cache type. Returns the text's tokens, and its predictions with the 16-bit cache."""
    (tokens, in_16), (_, in_4) = (read_llama_logits(folder / cache) for cache in ("f16", "q4_0"))
    reference, found, whole = [], [], []
    for p, q in zip(in_16, in_4, strict=True):
        reference.append(choice_of(p))
        found.append(choice_of(q))
        whole.append(float((np.exp(p) * (p - q))[p > -16].sum()))  # the file's logprobs are cut off below that
    report("llama.cpp, q4_0", reference, found)
    print(f"llama.cpp, q4_0: KL over the whole vocabulary {fmean(whole):.4f}")
    return tokens, reference


def predictions(tokens: list[int], device: str, cache: str) -> list[Choice]:
    room = {"max_position_embeddings": len(tokens) + 1}  # a request needs a position for its reply
    settings = {"device": device, "kv_cache_dtype": cache, "hf_overrides": room}
    request = Request(id=0, prompt=tuple(tokens), max_tokens=1, prompt_logprobs=TOP_LOGPROBS)
    with closing(Runner(prepare(EngineOptions(model=MODEL, **settings)).spec)) as runner:
        scored = [token for event in events_of(runner, request) for token in event.prompt_logprobs]
    scored = scored[len(tokens) // 2 + 1 - len(tokens) :]
    print(f"ampflash, {cache}: perplexity {math.exp(-fmean(token.logprob for token in scored)):.4f}", flush=True)
    return [Choice(token.id, dict(token.top)) for token in scored]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", help="for ampflash")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--caches", nargs="+", default=["int4_per_token_head"])
    parser.add_argument("--llama-perplexity", default="llama-perplexity", metavar="PROGRAM")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run_llama_cpp(given.llama_perplexity, given.context, Path(folder))
        tokens, llama_reference = report_llama_cpp(Path(folder))
    reference = predictions(tokens, given.device, "bfloat16")
    report("ampflash against llama.cpp, both in 16 bits", llama_reference, reference)
    for cache in given.caches:
        report(f"ampflash, {cache}", reference, predictions(tokens, given.device, cache))


if __name__ == "__main__":
    main()
