"""Values in a --config file, dotted flags and API keys arrive as they were typed."""

import json
import shlex

import pytest
from ampflash import StartupError
from ampflash.cli import plan, serve
from ampflash.cli.server_options import server_options
from hypothesis import given, settings
from hypothesis import strategies as st


def typed(line):
    return serve.build_parser().read(shlex.split(line))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "serve.yaml"

    def read(text, line=""):
        path.write_text(text, encoding="utf-8")
        return typed(f"--config {path} {line}")

    return read


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("enable-prefix-caching: false", {"enable_prefix_caching": False}),
        ("enable_prefix_caching: 'False'", {"enable_prefix_caching": False}),
        ("no-enable-prefix-caching: yes", {"enable_prefix_caching": False}),
        ("enforce-eager: off\ndisable-log-stats: 0", {"enforce_eager": False}),
        ("api-key: 0123", {"api_key": ["0123"]}),
        ("api-key: [-a_b.c, --port, 1e3, no, 12:30]", {"api_key": ["-a_b.c", "--port", "1e3", "no", "12:30"]}),
        ("served-model-name: 4.10", {"served_model_name": ["4.10"]}),
        ("served-model-name:\n- 2026-01-02\n- 0x1F\n- on", {"served_model_name": ["2026-01-02", "0x1F", "on"]}),
        ("revision: 0123456\nport: 08000", {"revision": "0123456", "port": 8000}),
        ("revision:\nserved-model-name: []", {}),
        ("devices: 1\nmodel: &m a\ntokenizer: *m", {"devices": (1,), "model": "a", "tokenizer": "a"}),
        ("allowed-origins: [http://a.example]", {"allowed_origins": ["http://a.example"]}),
        ("""speculative-config: '{"model": "d"}'""", {"speculative_config": {"model": "d"}}),
        (
            "hf-overrides: {a: 0123, b: 2026-01-02, c: [1, 0.5, '2', no, null]}",
            {"hf_overrides": {"a": "0123", "b": "2026-01-02", "c": [1, 0.5, "2", False, None]}},
        ),
        ("hf-overrides.a.b: 'false'\nhf-overrides.a.c: 0123", {"hf_overrides": {"a": {"b": "false", "c": "0123"}}}),
    ],
)
def test_values_are_as_typed(stored, text, wanted):
    assert stored(text) == wanted


@settings(max_examples=60)
@given(st.from_regex(r"[0-9a-fxo+.-][0-9a-fxo_:.+=#-]{0,6}[0-9]", fullmatch=True))
def test_a_key_that_looks_like_a_number_is_kept(stored, key):
    assert stored(f"api-key: {key}\nserved-model-name:\n  - {key}\n") == {"api_key": [key], "served_model_name": [key]}


@pytest.mark.parametrize("word", ["false", "False"])
def test_a_dotted_false_is_false(stored, word):
    wanted = {"default_chat_template_kwargs": {"enable_thinking": False}}
    assert stored(f"default-chat-template-kwargs.enable_thinking: {word}") == wanted
    assert typed(f"--default-chat-template-kwargs.enable_thinking {word}") == wanted


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("{}", """-sc '{"model": "d", "k": 1}' --speculative-config.k 2"""),
        ("{}", """-sc.k=2 --speculative-config '{"model": "d", "k": 1}'"""),
        ("{}", "-sc.model d --speculative_config.k 2"),
        ("speculative-config.k: 2\nspeculative-config: {model: d, k: 1}", ""),
        ("speculative-config: {model: d, k: 1}", "-sc.k 2"),
        ("speculative-config.model: d\nspeculative-config.k: 1", """-sc '{"k": 2}'"""),
        ("speculative-config: {method: ngram}", """-sc '{"model": "d", "k": 2}'"""),
    ],
)
def test_dotted_keys_are_laid_over_the_json_that_wins(stored, text, line):
    assert stored(text, line) == {"speculative_config": {"model": "d", "k": 2}}


def test_a_config_file_gives_way_to_the_command_line(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(
        "model: m\nport: 1\nmax_model_len: 32K\nenforce-eager: true\ndisable-log-stats: false\nrevision:\n"
        "served-model-name: [a, b]\ndevices: [0, 0]\nspeculative-config:\n  method: ngram\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    flags = """--max-model-len 32768 --enforce-eager --served-model-name a b --devices 0,0 -sc '{"method":"ngram"}'"""
    assert typed(f"other --config {path} --port 2") == typed(f"other --port 2 {flags}")
    path.write_text("port: [")
    with pytest.raises(StartupError, match=r"serve\.yaml is not valid YAML on line 1"):
        typed(f"--config {path}")


def test_a_dotted_key_does_not_take_the_next_flag(capsys):
    with pytest.raises(SystemExit):
        typed("--default-chat-template-kwargs.enable_thinking --enforce-eager")
    assert "enable_thinking needs a value" in capsys.readouterr().err


def test_the_later_of_two_lines_wins_with_a_warning(stored, caplog):
    assert stored("max-num-seqs: 1\nmax_num_seqs: 2") == {"max_num_seqs": 2}
    assert "line 2: max-num-seqs is set again" in caplog.text


@pytest.mark.parametrize(
    "value", ["#abc", "", "~", "null", "[]", "&abc", "!abc", "!a b", "{abc}", "\n- a\n- #b", "${KEY:?unset}", "$KEY_1"]
)
def test_a_key_that_yaml_would_lose_is_refused(stored, value):
    with pytest.raises(StartupError, match=r"serve\.yaml, line 2: .*(quotes|VLLM_API_KEY)"):
        stored(f"model: m\napi-key: {value}\n")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("enforce-eager:", "line 1: enforce-eager must be true or false"),
        ("port: 1\nmodel:\xa0m", "line 2: .* no-break space"),
        ("speculative-config:\n\xa0\xa0model: d", "line 2: .* no-break space"),
        ("config: other.yaml", "line 1: .* cannot name another"),
        ("hf-overrides: &a {b: *a}", "not valid YAML"),
        ("hf-overrides: " + "[" * 5000, "not valid YAML"),
    ],
    ids=range(6),
)
def test_files_that_cannot_be_read(stored, text, named):
    with pytest.raises(StartupError, match=named):
        stored(text)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("api-kye:", "--api-kye is not understood. Did you mean --api-key?"),
        ("enable-prefix-cacheing: false", "--enable-prefix-cacheing is not understood"),
        ("gpu-memory-utilization: 0,9", "argument --gpu-memory-utilization: invalid float value: '0,9'"),
    ],
)
def test_a_mistake_is_named_with_its_line(stored, capsys, text, named):
    with pytest.raises(SystemExit):
        stored(f"model: m\n{text}")
    assert f"serve.yaml, line 2: {named}" in capsys.readouterr().err


@pytest.mark.parametrize("command", [serve, plan])
@pytest.mark.parametrize(
    "flags", ["--api-key ''", "--api-key a ' '", "--host ''", "--served-model-name ''", "--port 80000"]
)
def test_an_empty_flag_opens_no_server(monkeypatch, command, flags):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with pytest.raises(StartupError, match=f"^{flags.split()[0]} "):
        command.main(["./absent", *shlex.split(flags)])


@pytest.mark.parametrize(("variable", "keys"), [("", []), ("abc", ["abc"]), ("abc\r", ["abc"])], ids=json.dumps)
def test_the_key_s_variable(monkeypatch, variable, keys):
    monkeypatch.setenv("VLLM_API_KEY", variable)
    assert server_options({}, "m").api_key == keys
    assert server_options({"api_key": ["other"]}, "m").api_key == ["other"]
