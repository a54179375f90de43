"""Gives the matrices of a random GGUF file the types that popular quantizations have, and writes a large vocabulary."""

import itertools
import json
import random
from collections.abc import Callable, Sequence

import gguf
from dummy_checkpoints import MINIATURE

Kind = gguf.GGMLQuantizationType
Mix = Callable[[Sequence[str]], dict[str, Kind]]  # from the matrices' names to their types

# Unsloth's UD-Q4_K_XL of Qwen3.8-27B has these types in these numbers, apart from its tiny DeltaNet matrices, and 5.14
# bits a weight. This division between MLPs and attention is our own, chosen to give as many bits.
_UD_MLP = {Kind.Q5_K: 66, Kind.IQ4_XS: 55, Kind.Q4_K: 45, Kind.Q6_K: 4, Kind.IQ4_NL: 6, Kind.Q3_K: 3, Kind.IQ3_S: 1}
_UD_ATTENTION = {Kind.Q5_K: 125, Kind.Q6_K: 52, Kind.Q4_K: 24, Kind.IQ4_XS: 15, Kind.Q8_0: 14}
_LETTERS = "абвгдежзийклмнопрстуфхцч"


def q4_k_m(names: Sequence[str]) -> dict[str, Kind]:
    """llama-quantize's rule: Q6_K for the head, and for v and down in the outer eighths and every third layer."""
    layers = 1 + max(int(name.split(".")[1]) for name in names if name.startswith("blk."))

    def has_more_bits(name: str) -> bool:
        if not name.endswith(("attn_v", "ffn_down")):
            return not name.startswith("blk.")
        layer = int(name.split(".")[1])
        return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2

    return {name: Kind.Q6_K if has_more_bits(name) else Kind.Q4_K for name in names}


def ud_q4_k_xl(names: Sequence[str]) -> dict[str, Kind]:
    """Deals the types out at random, so that q, k and v often differ, and so do gate and up."""
    kinds = dict.fromkeys(names, Kind.Q6_K)
    for block, counts in ((".ffn_", _UD_MLP), (".attn_", _UD_ATTENTION)):
        deck = random.Random(0).sample(list(counts), counts=list(counts.values()), k=sum(counts.values()))
        kinds |= zip((name for name in names if block in name), itertools.cycle(deck))
    return kinds


def add_gemma_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """The miniature's tokens, and made-up ones with two merges each, so that they take as long to load as Gemma's."""
    stored = json.loads((MINIATURE / "target-autoround" / "tokenizer.json").read_bytes())
    known, special = stored["model"]["vocab"], {token["id"] for token in stored["added_tokens"]}
    words = ("".join(letters) for length in range(1, 5) for letters in itertools.product(_LETTERS, repeat=length))
    made_up = list(itertools.islice((word for word in words if word not in known), size - len(known)))
    merges = [f"{word[:cut]} {word[cut:]}" for word in made_up for cut in range(1, min(len(word), 3))]
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list([*sorted(known, key=known.get), *made_up])
    writer.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(size)])
    writer.add_token_merges([*map(" ".join, stored["model"]["merges"]), *merges])
    writer.add_bos_token_id(known["<bos>"])
    writer.add_eos_token_id(known["<eos>"])
