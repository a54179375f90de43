"""`ampflash connect`. Each client's settings are read back by a parser of their language."""

import json
import os
import re
import socket
import subprocess
from dataclasses import replace

import anthropic
import openai
import pytest
from ampflash.cli import connect
from ampflash.cli.client_settings import CLIENTS, Served
from ampflash.errors import Error
from harness import TARGET, Server, counting, device_flags, run, user
from hypothesis import example, given, settings
from hypothesis import strategies as st

tomllib = pytest.importorskip("tomllib")

KEY = "s3cret $key"
NAME = """a/it's "$HOME" \\ é😀"""
RTX_3090 = Served(url="http://127.0.0.1:8000/v1", names=("gemma",), context=64_000)


@pytest.fixture(scope="module")
def guarded(device):
    flags = ["--api-key", KEY, "--served-model-name", NAME, "alias", "--max-model-len", 2048]
    with Server(TARGET, *flags, *device_flags(device)) as server:
        yield server


def exported(text):
    """The variables of a shell into which the text was pasted."""
    shell = subprocess.run(["/bin/sh", "-ec", f"{text}\nenv -0"], env={"VLLM_API_KEY": KEY}, capture_output=True)
    assert (shell.returncode, shell.stderr) == (0, b"")
    return dict(os.fsdecode(entry).split("=", 1) for entry in shell.stdout.split(b"\0")[:-1])


def as_opencode_reads(text):
    assert "{file:" not in text
    return json.loads(re.sub(r"\{env:([^}]+)\}", lambda match: KEY if match[1] == "VLLM_API_KEY" else "", text))


def printed(capsys, client, server, *flags):
    connect.main([client, "--url", server.url, "--api-key", KEY, *flags])
    output = capsys.readouterr()
    assert KEY not in output.out + output.err
    assert "VLLM_API_KEY" in output.err
    return output.out


def test_codex(guarded):
    result = run("connect", "codex", "--url", f"{guarded.url}/v1/", env={"VLLM_API_KEY": KEY})
    config = tomllib.loads(result.stdout)
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model_context_window"], config["model_auto_compact_token_limit"]) == (2048, 1536)
    assert (provider["env_key"], provider["wire_api"]) == ("VLLM_API_KEY", "responses")
    with openai.OpenAI(base_url=provider["base_url"], api_key=KEY) as client:
        reply = client.responses.create(model=config["model"], input="Count from 3 to 9.", temperature=0)
    assert (reply.model, counting(3, 9) in reply.output_text) == (NAME, True)


def test_claude_code(guarded, capsys):
    variables = exported(printed(capsys, "claude-code", guarded))
    assert (variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("2048", "512")
    assert {value for name, value in variables.items() if name.endswith("_MODEL")} == {NAME}
    place = {"base_url": variables["ANTHROPIC_BASE_URL"], "auth_token": variables["ANTHROPIC_AUTH_TOKEN"]}
    with anthropic.Anthropic(**place) as client:
        assert client.messages.create(model=NAME, max_tokens=2, messages=user("Count from 3 to 9.")).model == NAME


def test_opencode(guarded, capsys):
    config = as_opencode_reads(printed(capsys, "opencode", guarded, "--model-name", "alias"))
    provider = config["provider"]["ampflash"]
    assert config["model"] == config["small_model"] == "ampflash/alias"
    assert provider["options"] == {"baseURL": f"{guarded.url}/v1", "apiKey": KEY}
    limits = {name: model["limit"] for name, model in provider["models"].items()}
    assert limits == {name: {"context": 2048, "output": 512} for name in (NAME, "alias")}


def test_open_webui(guarded, capsys):
    variables = exported(printed(capsys, "open-webui", guarded))
    with openai.OpenAI(base_url=variables["OPENAI_API_BASE_URL"], api_key=variables["OPENAI_API_KEY"]) as client:
        assert client.models.list().data[0].id == variables["DEFAULT_MODELS"] == NAME
    assert variables["CONTEXT_COMPACTION_TOKEN_THRESHOLD"] == "1536"


@settings(max_examples=40)
@given(st.text(min_size=1).filter(str.isprintable))
@example("`id` $(id) '; id #")
@example('{env:HOME} {file:notes} "apiKey": "{env:HOME}')
def test_a_name_stays_text(name):
    texts = {client: write(replace(RTX_3090, names=(name,), needs_key=True)).text for client, write in CLIENTS.items()}
    assert tomllib.loads(texts["codex"])["model"] == name
    assert exported(texts["claude-code"])["ANTHROPIC_MODEL"] == name
    assert list(as_opencode_reads(texts["opencode"])["provider"]["ampflash"]["models"]) == [name]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_open_server_needs_no_variable(client):
    assert "VLLM_API_KEY" not in CLIENTS[client](RTX_3090).text


@pytest.mark.parametrize(
    ("changes", "limit"), [({}, 16_000), ({"context": 262_144}, 32_000), ({"output_cap": 4096}, 4096)]
)
def test_the_output_limit_leaves_room_for_the_prompt(changes, limit):
    assert exported(CLIENTS["claude-code"](replace(RTX_3090, **changes)).text)["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == str(
        limit
    )


def test_the_server_tells_its_cap_and_whether_it_takes_images(device):
    with Server(TARGET, "--override-generation-config.max_new_tokens", 100, *device_flags(device)) as server:
        served = connect.ask_server(server.url, None)
    assert (served.output_limit, served.takes_images, served.needs_key) == (100, False, False)


def test_what_goes_wrong_is_one_message(guarded):
    with pytest.raises(Error, match="needs its API key"):
        connect.ask_server(guarded.url, None)
    with pytest.raises(Error, match=r"has no model other\. Pass one of .*alias"):
        connect.ask_server(guarded.url, KEY, "other")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Error, match=r"cannot be reached.*Start `ampflash serve`"):
            connect.ask_server(f"http://127.0.0.1:{unused.getsockname()[1]}", None)
