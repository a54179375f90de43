"""`ampflash serve --disk-cache`: what outlasts a kill, and which flags are refused."""

import pytest
from harness import TARGET, Server, counting, eventually, run

PROMPT = counting(1, 100)


def cached(server, key, salt=None):
    body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": salt}
    usage = server.http.post("/v1/completions", json=body, headers={"x-api-key": key}).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_prefixes_outlast_a_kill_and_stay_with_their_key_when_the_keys_change(tmp_path):
    folder = tmp_path / "new" / "ünï cödé"
    flags = (TARGET, "--device", "cpu", "--disk-cache", folder, "--disk-cache-size", "1GiB")
    with Server(*flags, "--api-key", "first-secret", "second-secret") as server:
        assert cached(server, "first-secret") == 0
        eventually(lambda: any(file.stat().st_size for file in folder.glob("*/*.prefix")))
        server.process.kill()
    assert not any(b"secret" in file.read_bytes() for file in folder.glob("*/*"))

    with Server(*flags, "--api-key", "second-secret", "first-secret") as server:
        assert cached(server, "second-secret") == 0
        assert cached(server, "first-secret", "salt") == 0
        assert (reused := cached(server, "first-secret")) > 256
        assert server.metric("external_prefix_cache_hits_total") == reused
        assert server.http.post("/reset_prefix_cache", headers={"x-api-key": "first-secret"}).json()["success"]
        eventually(lambda: not any(folder.glob("*/*")))
        assert "Disk cache" not in server.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--disk-cache", TARGET / "config.json"], "cannot use"),
        (["--disk-cache", ""], "is empty"),
        (["--disk-cache-size", "32GiB"], "no effect alone"),
        (["--disk-cache", "cache", "--no-enable-prefix-caching"], "needs prefix caching"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    result = run("serve", TARGET, "--device", "cpu", "--port", 0, *flags)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
