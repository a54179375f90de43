"""Prompt lookup drafts from files shown with line numbers or as diffs, and never from another API key's requests."""

import difflib
import json
import textwrap
from pathlib import Path

import pytest
import tokenizers
from ampflash import _native
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from harness import TARGET, Server, copy_of, device_flags, user
from released import needs_released_files, with_released_tokenizer
from tokenizers import pre_tokenizers

SOURCE = Path(textwrap.__file__).read_text(encoding="utf-8")
LINES = SOURCE.splitlines()[150:330]
# Qwen and Llama join a line break to the punctuation before it, and an indentation's last space to the word after it.
QWEN_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def numbered(layout):
    return "".join(layout.format(number, line) + "\n" for number, line in enumerate(LINES, 95))


def diff(old, new):
    return "\n".join(difflib.unified_diff(old, new, n=len(LINES), lineterm="")) + "\n"


PLAIN = numbered("{1}")
OTHER_LINES = [line + "  # old" * (number % 9 == 0) for number, line in enumerate(LINES)]
LISTINGS = [
    *map(numbered, ("{:6}\t{}", "{}\t{}", "{:6}→{}", "{}: {}", "{:05}| {}", "{} | {}", "{}:{}", "lib-2/a.py-{}-{}")),
    diff(OTHER_LINES, LINES),
    "*** Add File: a.py\n" + numbered("+{1}"),
]


def with_trained_tokenizer(folder, splitter):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2048, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([SOURCE] * 20 + LISTINGS, trainer)
    copy = copy_of(TARGET, folder, text_config__vocab_size=2048)
    tokenizer.save(str(copy / "tokenizer.json"))
    return copy


def like_qwen(folder):
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated")
    return with_trained_tokenizer(
        folder, pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    )


def like_gpt2(folder):
    """A tokenizer like GPT-2's, which joins a line break to the indentation after it."""
    return with_trained_tokenizer(folder, pre_tokenizers.ByteLevel(False))


@pytest.fixture(
    scope="module", params=[like_qwen, like_gpt2, pytest.param(with_released_tokenizer, marks=needs_released_files)]
)
def share_drafted(request, tmp_path_factory):
    """Returns a function that gives the share of a reply's positions at which the next 12 tokens are drafted right."""
    folder = request.param(tmp_path_factory.mktemp("model"))
    model = prepare(
        EngineOptions(model=str(folder), device="cpu", load_format="dummy", speculative_config={"method": "ngram"})
    )
    lookup = _native.PromptLookup(3, 32, model.spec.token_texts, False)

    def share(prompt, reply):
        lookup.start(model.tokenizer.encode(prompt))
        tokens, right = model.tokenizer.encode(reply), 0
        for at, token in enumerate(tokens):
            right += lookup.draft()[1][:12] == tokens[at : at + 12]
            lookup.extend([token])
        return right / len(tokens)

    return share


def test_a_listed_file_is_drafted_like_a_plain_one(share_drafted):
    shares = {listing[:60]: share_drafted(f"Here:\n{listing}Rewrite it.", PLAIN) for listing in LISTINGS}
    assert min(shares.values()) > 0.9, shares


def test_a_diff_can_be_undone(share_drafted):
    """Prompt lookup prefers a diff's new text, so drafting its old text fails just before each changed line."""
    assert share_drafted(diff(LINES, OTHER_LINES), PLAIN) > 0.8


def test_a_listing_can_still_be_copied_with_its_marks(share_drafted):
    assert min(share_drafted(f"Here:\n{listing}Again.\n", listing) for listing in LISTINGS) > 0.9


@pytest.mark.parametrize("mark", " -+")
def test_a_patch_that_quotes_a_file_is_drafted_with_its_marks(share_drafted, mark):
    assert share_drafted(PLAIN, "@@\n" + numbered(mark + "{1}")) > 0.8


@pytest.mark.parametrize("caching", [True, False])
def test_only_the_same_key_and_salt_draft_from_an_earlier_reply(device, caching):
    drafter = json.dumps({"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 8})
    flags = [*device_flags(device), "-sc", drafter, *["--no-enable-prefix-caching"] * (not caching)]
    with Server(TARGET, *flags, "--api-key", "a", "b") as server:

        def ask(key, salt=None):
            body = {"messages": user("Write a story."), "max_tokens": 64, "ignore_eos": True, "cache_salt": salt}
            body |= {"temperature": 2, "seed": 1}
            before = server.metric("spec_decode_num_accepted_tokens_total")
            (choice,) = server.http.post("/v1/chat/completions", json=body, headers={"x-api-key": key}).json()[
                "choices"
            ]
            return server.metric("spec_decode_num_accepted_tokens_total") - before, choice["message"]

        first, other_key, other_salt, again = ask("a"), ask("b"), ask("a", "salt"), ask("a")
    assert other_key == other_salt == first
    assert again[1] == first[1]
    gain = again[0] - first[0]
    assert gain > 20 if caching else gain == 0, (first, again)
