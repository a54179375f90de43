"""Stopping a server that speaks TLS, and the mistakes that an owner makes with TLS."""

import shutil
import ssl
import subprocess
from contextlib import closing

import httpx
import pytest
from ampflash import StartupError
from ampflash.cli.server_options import server_options
from ampflash.errors import Error
from ampflash.terminal.connection import Answer, Connection
from certificates import certify
from harness import TARGET, Server, device_flags, events_of

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificates")


@pytest.fixture
def server(tmp_path):
    certificate, key = certify(tmp_path, "server")
    with Server(TARGET, "--ssl-certfile", certificate, "--ssl-keyfile", key, *device_flags("cpu")) as running:
        yield running


def test_idle_connections_do_not_hold_up_sigterm(server, tmp_path):
    trust = ssl.create_default_context(cafile=tmp_path / "server.pem")
    body = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "stream": True}
    idle, busy = (httpx.Client(base_url=server.url, verify=trust, trust_env=False, timeout=60) for _ in range(2))
    with idle, busy:
        assert idle.get("/health").status_code == 200
        with busy.stream("POST", "/v1/completions", json=body) as response:
            server.process.terminate()
            response.read()
        assert events_of(response)[-1]["choices"][0]["finish_reason"] == "length"
        # Both clients keep their connections. Waiting for them would take the 30 seconds of --shutdown-timeout.
        assert server.process.wait(20) == 0


def test_the_commands_say_how_to_reach_it(server, tmp_path, monkeypatch):
    def ask(url):
        with closing(Connection(url, None)) as connection:
            return connection.get("models", Answer)

    with pytest.raises(Error, match="must start with https://"):
        ask(server.url.replace("https", "http"))
    with pytest.raises(Error, match="Set SSL_CERT_FILE"):
        ask(server.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.pem"))
    assert ask(server.url).error is None


def test_a_wrong_file_is_named(tmp_path, monkeypatch):
    (certificate, key), (_, other_key) = certify(tmp_path, "a"), certify(tmp_path, "b")
    other_type = str(tmp_path / "ed25519.key")
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", other_type], check=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    good = {"ssl_certfile": "~/a.pem", "ssl_keyfile": "~/a.key"}  # no shell expands these in a --config file
    server_options(good, "m")
    for flags, named in (
        (good | {"ssl_keyfile": other_key}, r"b\.key does not belong to the certificate in .*a\.pem"),
        (good | {"ssl_keyfile": other_type}, r"ed25519\.key does not belong"),
        (good | {"ssl_keyfile": "~/none"}, "--ssl-keyfile .*/none: No such file"),
        (good | {"ssl_ca_certs": "~/none"}, "--ssl-ca-certs .*/none: No such file"),
        ({"ssl_certfile": key, "ssl_keyfile": certificate}, r"a\.key must hold a certificate"),
        ({"ssl_certfile": certificate}, r"a\.pem its private key"),
    ):
        with pytest.raises(StartupError, match=named):
            server_options(flags, "m")


def test_tls_that_cannot_be_had_stops_the_start(tmp_path):
    (certificate, key), locked = certify(tmp_path, "a"), certify(tmp_path, "b", "-passout", "pass:word")
    good = {"ssl_certfile": certificate, "ssl_keyfile": key}
    for flags, named in (
        ({"ssl_keyfile": key}, "needs a certificate"),
        ({"ssl_certfile": ""}, "needs a certificate"),
        (good | {"ssl_keyfile": certificate}, "Check --ssl-certfile and --ssl-keyfile"),
        (dict(zip(good, locked, strict=True)), "encrypted"),
        (good | {"ssl_cert_reqs": 2}, "--ssl-ca-certs"),
        (good | {"ssl_ciphers": "none such"}, "Check --ssl-ciphers"),
    ):
        with pytest.raises(StartupError, match=named):
            server_options(flags, "m")
