"""The image's entry point, variables and `vllm` shim, as the Dockerfile states them, run without a container."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
import yaml
from harness import CASES, CHECKOUT, COMPRESSED, MINIATURE, SPECULATORS, TARGET, ZLAB, Server

DOCKERFILE = (CHECKOUT / "Dockerfile").read_text()
ENTRY_POINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])
COUNT = CASES["count-short"]

# The entry point and variables from the community project club-3090's compose files for vLLM.
BASH_ENTRY_POINT = ["/bin/bash", "-c", 'exec vllm serve --disable-custom-all-reduce "$@"', "--"]
VARIABLES = {
    "HUGGING_FACE_HUB_TOKEN": "",
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_P2P_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:512",
    "TRANSFORMERS_OFFLINE": "1",
    "TRITON_CACHE_DIR": "/root/.triton/cache",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "VLLM_API_KEY": "",
    "VLLM_MARLIN_USE_ATOMIC_ADD": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SKIP_P2P_CHECK": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
EVERY_FILE = """
    --override-generation-config '{"temperature":1.0,"top_p":0.95,"top_k":64,"min_p":0.0,"repetition_penalty":1.0}'
    --host 0.0.0.0 --served-model-name gemma-4-31b alias --pipeline-parallel-size 1 --trust-remote-code
    --enable-auto-tool-choice --tool-call-parser gemma4 --chat-template mounted.jinja
"""
FLAG_SETS = {
    "default": """
        --model compressed --tensor-parallel-size 2 --kv-cache-dtype auto --max-model-len 229376 --dtype bfloat16
        --gpu-memory-utilization 0.95 --max-num-seqs 2 --max-num-batched-tokens 4096 --reasoning-parser gemma4""",
    "assistant": """
        --model autoround --tensor-parallel-size 2 --kv-cache-dtype int8_per_token_head --max-model-len 262144
        --gpu-memory-utilization 0.95 --max-num-seqs 4 --max-num-batched-tokens 4096 --reasoning-parser gemma4
        --speculative-config '{"model":"assistant","num_speculative_tokens":4}'""",
    "dflash": """
        --model autoround --tensor-parallel-size 2 --dtype bfloat16 --max-model-len 65536 --gpu-memory-utilization 0.92
        --max-num-seqs 1 --max-num-batched-tokens 6144
        --speculative-config '{"method":"dflash","model":"zlab","num_speculative_tokens":7}'""",
    "one card": """
        --model autoround --tensor-parallel-size 1 --max-model-len 8192 --gpu-memory-utilization 0.95 --max-num-seqs 256
        --max-num-batched-tokens 4096 --limit-mm-per-prompt '{"image":0,"audio":0}' --kv-cache-dtype fp8
        --speculative-config '{"model":"assistant","num_speculative_tokens":2}'""",
    "four cards": """
        --model compressed --tensor-parallel-size 4 --max-model-len 131072 --gpu-memory-utilization 0.91
        --max-num-seqs 2 --override-generation-config '{"top_k":-1}'""",
    "smaller models": """
        --model autoround --quantization auto_round --dtype half --gpu-memory-utilization 0.85 --enable-prefix-caching
        --enable-chunked-prefill --enforce-eager --long-prefill-token-threshold 4096""",
    "other models": """
        autoround -tp 2 --default-chat-template-kwargs '{"enable_thinking":false}' --attention-backend TRITON_ATTN
        --language-model-only --no-enable-prefix-caching --kv-cache-memory-bytes 268435456 --async-scheduling
        --compilation-config '{"cudagraph_mode":"PIECEWISE"}' --hf-overrides '{"text_config":{"use_cache":true}}'
        --generation-config vllm --structured-outputs-config '{"backend":"xgrammar"}'""",
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    drafters = {"zlab": ZLAB, "redhat": SPECULATORS, "assistant": MINIATURE / "drafter-assistant"}
    for name, model in {"autoround": TARGET, "compressed": COMPRESSED, **drafters}.items():
        (folder / name).symlink_to(model)
    question, opening = "{{ messages[0].content }}<turn|>\n", "<|turn>model\n<|channel>thought\n<channel|>"
    (folder / "mounted.jinja").write_text(f"<bos><|turn>user\n{question}{opening}")
    return folder


@pytest.fixture
def container(workspace, tmp_path):
    """Starts an entry point with the image's variables, on the CPU."""
    (tmp_path / "ampflash").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m ampflash "$@"\n')
    (tmp_path / "ampflash").chmod(0o755)
    (workspace / "execute.py").write_text("import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")
    variables = dict(re.findall(r"^ENV (\w+)=(.*)", DOCKERFILE, re.M)) | VARIABLES
    path = os.pathsep.join([str(CHECKOUT / "docker"), str(tmp_path), os.environ["PATH"]])
    variables |= {"PATH": path, "HOME": str(tmp_path)}

    def start(arguments, entry_point=ENTRY_POINT):
        return Server(*arguments, "--device", "cpu", module=("execute", *entry_point), env=variables, cwd=workspace)

    return start


def assert_counts(server, model, drafts):
    assert server.url.startswith("http://0.0.0.0:")
    request = {"model": model, "messages": COUNT["messages"], "temperature": 0}
    answer = server.http.post("/v1/chat/completions", json=request)
    assert answer.json()["choices"][0]["message"]["content"] == COUNT["targets"]["target-autoround"]["content"]
    assert (server.metric("spec_decode_num_drafts_total") > 0) == drafts


def test_vllm_s_arguments_serve_on_all_interfaces_until_docker_stop(container):
    arguments = """--model autoround --tensor-parallel-size 2 --disable-custom-all-reduce --attention-backend FLASHINFER
        --speculative-config '{"method":"dflash","model":"redhat","num_speculative_tokens":8}'"""
    with container(shlex.split(arguments)) as server:
        assert_counts(server, "autoround", drafts=True)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("flags", FLAG_SETS.values(), ids=FLAG_SETS)
def test_compose_files_for_vllm(container, flags):
    with container(shlex.split(flags + EVERY_FILE), BASH_ENTRY_POINT) as server:
        assert_counts(server, "alias", drafts="--speculative-config" in flags)


def test_our_compose_file_keeps_the_autotune_cache_in_its_volume(container, tmp_path):
    service = yaml.safe_load((CHECKOUT / "compose.yaml").read_text())["services"]["ampflash"]
    command = [re.sub(r"\$\{\w+:-(.*?)\}", r"\1", word) for word in service["command"]]
    command = [re.sub(r"Intel/[\w-]+", "autoround", re.sub(r"z-lab/[\w-]+", "zlab", word)) for word in command]
    with container([*command, "--host", "127.0.0.1", "--prefill-arithmetic", "auto"]) as server:
        assert server.url.startswith("http://127.0.0.1:")
    (volume,) = (entry.removeprefix("autotune:/root/") for entry in service["volumes"] if "autotune:" in entry)
    # Compose files written for vLLM mount only torch_compile_cache, so our autotuning cache must be inside it.
    assert list((tmp_path / volume / "torch_compile_cache").rglob("*.json"))


@pytest.mark.parametrize("arguments", [[], ["bench", "serve"]])
def test_the_shim_refuses_vllm_s_other_commands(arguments):
    result = subprocess.run([CHECKOUT / "docker" / "vllm", *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    assert "only `vllm serve`" in result.stderr
