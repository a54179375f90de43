"""/v1/completions uses token names as keys of `top_logprobs`, so tokens with the same text need distinct names."""

import pytest
from harness import CASES


@pytest.mark.parametrize("prompt", ["Καλημέρα κόσμε", "你好世界", CASES["repeat-multibyte"]["prompt_token_ids"]])
def test_every_alternative_has_a_name(server, prompt):
    body = {"prompt": prompt, "logprobs": 20, "temperature": 0}
    named, numbered = (
        server.http.post("/v1/completions", json=body | fields).json()["choices"][0]["logprobs"]
        for fields in ({"cache_salt": "named"}, {"cache_salt": "numbered", "return_tokens_as_token_ids": True})
    )
    assert [list(row.values()) for row in named["top_logprobs"]] == [
        list(row.values()) for row in numbered["top_logprobs"]
    ]
    assert {len(row) for row in named["top_logprobs"]} == {20}
    sampled = [row[name] for name, row in zip(named["tokens"], named["top_logprobs"], strict=True)]
    assert sampled == named["token_logprobs"]


def test_parts_of_characters_are_named_by_their_bytes(server):
    case = CASES["repeat-multibyte"]
    body = {"prompt": case["prompt_token_ids"], "logprobs": 0, "temperature": 0, "max_tokens": 100}
    names = server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["tokens"]
    assert any(name.startswith("bytes:\\x") for name in names)
    pieces = [bytes.fromhex(name[6:].replace("\\x", "")) if name[:6] == "bytes:" else name.encode() for name in names]
    assert b"".join(pieces).decode() == case["targets"]["target-autoround"]["text"]
