"""Builds a tokenizer.json from a GGUF file's vocabulary.

A file has the tokens and merges, but only a name for the rules that normalize and split a text. The rules here are
those of each model's own tokenizer.json.
"""

from enum import IntEnum

from pydantic_core import to_json

from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.source import StoredTokenizer
from ampflash.errors import StartupError
from ampflash.schema import Json, Many, Schema


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5  # pads the vocabulary to the embedding's size


class Vocabulary(Schema):
    """The metadata under `tokenizer.ggml`."""

    model: str = "none"
    pre: str = "default"
    tokens: Many[str] = []
    token_type: Many[int] = []
    merges: Many[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    mask_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool = True

    def named(self, token_id: int | None) -> str | None:
        return self.tokens[token_id] if token_id is not None and 0 <= token_id < len(self.tokens) else None


class _Scores(Schema, allow_inf_nan=True):
    scores: Many[float]


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _words(letters: str, digits: str) -> Json:
    """GPT-4's rule for splitting text, given a model's character classes for `letters` and its regex for `digits`."""
    return _split(
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = _split(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = _split(
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN = {"qwen2": r"\p{L}", "deepseek-r1-qwen": r"\p{L}", "qwen35": r"\p{L}\p{M}"}
# With these values of `tokenizer.ggml.pre`, a prompt starts with BOS, and a word that is in the vocabulary becomes one
# token whatever the merges would give.
_LIKE_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3", "tekken")
# The splitting rules of byte-level BPE, by the value of `tokenizer.ggml.pre`.
_SPLITS = {
    **{name: [_words(letters, r"\p{N}")] for name, letters in _QWEN.items()},
    **{name: [_TEKKEN if name == "tekken" else _words(r"\p{L}", r"\p{N}{1,3}")] for name in _LIKE_LLAMA_3},
    "gpt-2": [_GPT2],
    "smollm": [{"type": "Digits", "individual_digits": True}, _GPT2],
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SPACE = "▁"  # how SentencePiece writes a space


def build_tokenizer(contents: Contents) -> StoredTokenizer:
    vocabulary = contents.settings(Vocabulary, "tokenizer.ggml")
    tokens, kinds = vocabulary.tokens, vocabulary.token_type or [_Kind.NORMAL] * len(vocabulary.tokens)
    if not tokens or len(kinds) != len(tokens):
        raise _refusal(contents, f"{len(tokens):,} tokens and {len(kinds):,} token types")
    unused = _Kind.UNUSED  # looking it up for each token would be slow
    ids = {tokens[index]: index for index, kind in enumerate(kinds) if kind != unused}
    model: Json = {"type": "BPE", "vocab": ids, "merges": vocabulary.merges}
    # In Ollama's files of Gemma-4, `model` is "llama" and only `pre` is "gemma4".
    is_gemma = "gemma4" in (vocabulary.model, vocabulary.pre)
    # Older files of Llama 3 name no splitting rule in `pre`, so recognize them by the token <|eot_id|>.
    rule = "llama-bpe" if vocabulary.pre in ("", "default") and "<|eot_id|>" in ids else vocabulary.pre
    if is_gemma or vocabulary.model == "llama":
        stages = _sentencepiece_stages(space_prefix=vocabulary.add_space_prefix and not is_gemma)
        model |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>" if "<unk>" in ids else None}
        if not is_gemma:
            model["merges"] = _merges_by_score(contents, tokens, kinds)
    elif vocabulary.model != "gpt2":
        raise _refusal(contents, f"a tokenizer of the kind {vocabulary.model!r:.80}")
    elif rule not in _SPLITS:
        raise _refusal(contents, f"a tokenizer with the splitting rule {rule!r:.80} (tokenizer.ggml.pre)")
    else:
        stages = {
            "normalizer": {"type": "NFC"} if rule in _QWEN else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*_SPLITS[rule], _BYTE_LEVEL]},
            "decoder": _BYTE_LEVEL,
        }
        model["ignore_merges"] = rule in _LIKE_LLAMA_3
    # Check the merges here, because the `tokenizers` library may panic on one whose result is not in the vocabulary.
    if bad := next((merge for merge in vocabulary.merges if merge.replace(" ", "", 1) not in ids), None):
        raise _refusal(contents, f"the merge {bad!r:.80} that does not join two tokens into a third")
    definition = {"version": "1.0", "added_tokens": _added_tokens(vocabulary, kinds, is_gemma), "model": model} | stages
    usually_bos = vocabulary.model != "gpt2" or rule in _LIKE_LLAMA_3
    settings = {
        "bos_token": vocabulary.named(vocabulary.bos_token_id),
        "eos_token": vocabulary.named(vocabulary.eos_token_id),
        "unk_token": vocabulary.named(vocabulary.unknown_token_id),
        "pad_token": vocabulary.named(vocabulary.padding_token_id),
        "add_bos_token": usually_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token,
    }
    return StoredTokenizer(to_json(definition).decode(), settings, f"The vocabulary in {contents.origin}")


def _refusal(contents: Contents, what: str) -> StartupError:
    return StartupError(
        f"{contents.origin} has {what}, from which ampflash cannot build a tokenizer. Name the model that the file was "
        "converted from with --tokenizer."
    )


def _sentencepiece_stages(*, space_prefix: bool) -> Json:
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if space_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges_by_score(contents: Contents, tokens: list[str], kinds: list[int]) -> list[list[str]]:
    """Derives BPE merges for a SentencePiece vocabulary, which stores only a score for each token.

    SentencePiece joins any two adjacent pieces that form a token, and prefers the token with the highest score.
    """
    scores = contents.settings(_Scores, "tokenizer.ggml").scores
    normal = {token: score for token, score, kind in zip(tokens, scores, kinds, strict=False) if kind == _Kind.NORMAL}
    return [
        [token[:cut], token[cut:]]
        for token in sorted(normal, key=normal.__getitem__, reverse=True)
        for cut in range(1, min(len(token), 2**8))
        if token[:cut] in normal and token[cut:] in normal
    ]


def _added_tokens(vocabulary: Vocabulary, kinds: list[int], is_gemma: bool) -> list[Json]:
    """The tokens that are matched in a text before it is split."""
    named = {vocabulary.bos_token_id, vocabulary.eos_token_id}
    added = {_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        # GGUF files list Gemma-4's tokens for thoughts and tool calls as USER_DEFINED, though they are special.
        {"id": index, "content": vocabulary.tokens[index], "special": is_gemma or kind != _Kind.USER_DEFINED} | plain
        for index, kind in enumerate(kinds)
        if kind in added or (index in named and kind != _Kind.UNUSED)
    ]
