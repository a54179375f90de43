"""Runs llama.cpp's converter and programs, and compares the engine with their results.

AMPFLASH_TEST_LLAMA_CPP names a checkout of llama.cpp. Its llama-quantize and llama-server must be on PATH.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from driver import generate

SOURCE = Path(os.environ.get("AMPFLASH_TEST_LLAMA_CPP") or "/nonexistent")
TOP = 5

needs_llama_cpp = pytest.mark.skipif(
    not (SOURCE.is_dir() and shutil.which("llama-quantize") and shutil.which("llama-server")),
    reason="needs llama.cpp's programs on PATH, and its source in AMPFLASH_TEST_LLAMA_CPP",
)

# One process does all conversions, as it takes ten seconds to start. The converter knows a tokenizer by a hash of its
# output, and so refuses our tiny vocabularies unless it is told the name of their splitting rule. It reads
# config.json as it is, because older converters do not know the keys that our transformers would rewrite it to.
_CONVERT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf as script
from conversion.base import ModelBase, TextModel
ModelBase.load_hparams = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_bytes()))
by_hash = TextModel.get_vocab_base_pre
for arguments, rule in json.loads(sys.argv[2]):
    TextModel.get_vocab_base_pre = (lambda *_: rule) if rule else by_hash
    sys.argv[1:] = arguments
    script.main()
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-3000:]


def convert(*jobs):
    """Each job is a model's folder, the file to write, the name of a splitting rule or None, and further flags."""
    commands = [
        ([str(each) for each in (folder, "--outfile", file, "--outtype", "bf16", *flags)], rule)
        for folder, file, rule, *flags in jobs
    ]
    run(sys.executable, "-c", _CONVERT, SOURCE, json.dumps(commands))


def quantize(original, file, kind):
    run("llama-quantize", "--allow-requantize", original, file, kind, 1)
    return file


@contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port, "-t", 1, "-c", 2048, "-np", 1, "--no-warmup", "--log-disable"]
    flags += ["--offline", "--no-jinja", "--chat-template", "chatml", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    server = subprocess.Popen(["llama-server", "-m", str(file), *map(str, flags)])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
            while not _is_ready(client):
                assert server.poll() is None, f"llama-server refused {file}"
                time.sleep(0.05)
            yield client
    finally:
        server.kill()
        server.wait()


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def tokens_of(file, texts):
    with llama_server(file) as server:
        return [
            server.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"] for text in texts
        ]


def _top_logprobs(server, tokens):
    """The server reports nothing for a token that is only part of a character, so it is made to answer "a".

    The logprobs are from before that bias.
    """
    request = {"prompt": tokens, "n_predict": 1, "n_probs": TOP, "logit_bias": [["a", 1000]]}
    (entry,) = server.post("/completion", json=request).raise_for_status().json()["completion_probabilities"]
    return [[each["id"], round(each["logprob"], 4)] for each in entry["top_logprobs"]]


def greedy_cases(file, prompts, count, stop_tokens=()):
    """llama.cpp's greedy reply to each prompt, and its top logprobs at each token of the reply.

    With quantized weights, llama.cpp rounds activations to 8 bits, which moves its logprobs more than our arithmetic
    moves ours. So the logprobs come from a second run, on the file's values as llama-quantize widens them to fp32.
    """
    cases = [{"prompt": list(prompt), "reply": []} for prompt in prompts]
    with llama_server(file) as server:
        for case in cases:
            while len(reply := case["reply"]) < count and not set(reply[-1:]) & set(stop_tokens):
                reply.append(_top_logprobs(server, case["prompt"] + reply)[0][0])
    with tempfile.TemporaryDirectory() as folder, llama_server(quantize(file, Path(folder, "f32"), "F32")) as server:
        for case in cases:
            starts = (case["prompt"] + case["reply"][:done] for done in range(len(case["reply"])))
            case["top"] = [_top_logprobs(server, start) for start in starts]
    return cases


def assert_agrees(engine, case, tolerance):
    """Checks that the engine gives llama.cpp's reply and logprobs.

    At a near tie, either side's rounding may choose the other token. The engine then goes on from llama.cpp's.
    """
    done = 0
    while done < len(case["reply"]):
        reply = generate(engine, case["prompt"] + case["reply"][:done], len(case["reply"]) - done, top_logprobs=20)
        for token in reply.tokens:
            wanted, found, theirs = dict(case["top"][done]), dict(token.top), case["reply"][done]
            assert {each: found.get(each) for each in wanted} == pytest.approx(wanted, abs=tolerance)
            done += 1
            if token.id != theirs:
                assert wanted[token.id] == pytest.approx(wanted[theirs], abs=2 * tolerance)
                break
