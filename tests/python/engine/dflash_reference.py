"""Plain PyTorch references, with no KV cache: DFlash from its paper, DFlash2 and DSpark from `speculators`.

DSpine follows its authors' code (Tencent/DSpine): the eager code bridge, and the table of its sampled refinement.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import linear, normalize, pad, rms_norm, silu

HEADS, KV_HEADS, HEAD_DIM, WIDTH, BLOCK, WINDOW, THETA, MASK = 4, 2, 64, 256, 8, 12, 1000.0, 4
RANK, GROUP, CANDIDATES, CODE = 32, 16, 16, 64
BRIDGE = "selected_prefix_bridge."


def random_weights(hidden, taps, layers):
    shapes = {"fc": (hidden, taps * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    for layer in range(layers):
        own = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_norm": (HEAD_DIM,),
            "self_attn.k_norm": (HEAD_DIM,),
            "self_attn.q_proj": (HEADS * HEAD_DIM, hidden),
            "self_attn.k_proj": (KV_HEADS * HEAD_DIM, hidden),
            "self_attn.v_proj": (KV_HEADS * HEAD_DIM, hidden),
            "self_attn.o_proj": (hidden, HEADS * HEAD_DIM),
            "mlp.gate_proj": (WIDTH, hidden),
            "mlp.up_proj": (WIDTH, hidden),
            "mlp.down_proj": (hidden, WIDTH),
        }
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    return random_modules(shapes)


def random_modules(shapes):
    return {
        f"{name}.weight": (
            torch.randn(shape) * shape[1] ** -0.5 if len(shape) == 2 else torch.rand(shape) + 0.5
        ).bfloat16()
        for name, shape in shapes.items()
    }


def dspark_weights(hidden, vocabulary, head_size):
    shapes = {"markov_head.markov_w1": (vocabulary, RANK), "markov_head.markov_w2": (head_size, RANK)}
    weights = random_modules(shapes | {"confidence_head.proj": (1, hidden + RANK)})
    weights["markov_head.markov_w1.weight"] *= 4
    return weights


def dflash2_weights(hidden, vocabulary, layers):
    convolutions = [f"layers.{layer}.{branch}_conv" for layer in range(layers) for branch in ("attention", "mlp")]
    weights = random_modules({f"{name}.kernel_projection": (4 * hidden // GROUP, hidden) for name in convolutions})
    weights = {name: tensor / 8 for name, tensor in weights.items()}
    weights |= {f"{name}.base_kernel": (torch.rand(2, 2, hidden) * 0.7).bfloat16() for name in convolutions}
    for side in ("predecessor", "successor"):
        weights[f"candidate_selector.{side}_codebook"] = (torch.randn(vocabulary, RANK) * 0.4).bfloat16()
    return weights | random_modules({"candidate_selector.hidden_projection": (RANK, hidden)})


def dspine_weights(hidden, vocabulary, layers):
    weights = random_modules(dict.fromkeys(("gate", "predecessor_gate", "prev"), (RANK, CODE))) | {
        "gate.bias": torch.randn(RANK),
        "codebook": normalize(torch.randn(vocabulary, CODE)),
        "read_weight": torch.randn(CODE, hidden),
        "early_read_weights": torch.randn(layers - 1, CODE, hidden),
        "feature_write_weights": torch.randn(layers, hidden, RANK) * RANK**-0.5,
        "out.weight": torch.zeros(CODE, RANK),
    }
    named = {BRIDGE + name: tensor.bfloat16() for name, tensor in weights.items()}
    return named | {"draft_block_causal_version": torch.tensor(1)}


def with_rope(heads, positions):
    angles = positions[:, None, None] * THETA ** (-torch.arange(HEAD_DIM // 2) / (HEAD_DIM // 2))
    low, high = heads.chunk(2, -1)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@dataclass
class Reference:
    weights: dict
    taps: tuple  # the target's layers whose hidden states the drafter reads
    layers: tuple  # for each drafter layer: (is sliding-window, is causal)
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    first_row: int = 1
    block: int = BLOCK

    def draft_logits(self, target, tokens, drafts):
        """The drafter's logits after `tokens`, with the shape [draft position][target vocabulary].

        In DFlash's variants, a position's logits depend on the earlier `drafts`. DFlash2's and DSpine's are computed
        for all tokens, although the engine scores only a few candidates.
        """
        weights, rows, logits = self.block_outputs(target, tokens)
        before = [tokens[-1], *drafts[:-1]]
        rows, logits = rows[: len(before)], logits[: len(before)]
        if "markov_head.markov_w1" in weights:
            logits = logits + linear(weights["markov_head.markov_w1"][before], weights["markov_head.markov_w2"])
        if "candidate_selector.hidden_projection" in weights:
            context = linear(rows, weights["candidate_selector.hidden_projection"])
            context = context * weights["candidate_selector.predecessor_codebook"][before]
            logits = logits + linear(context, weights["candidate_selector.successor_codebook"])
        if BRIDGE + "codebook" in weights:
            refined = bridged(weights, len(self.layers) - 1, rows, weights[BRIDGE + "codebook"][before])
            logits = target.lm_head(normed(refined, weights["norm"])).float()
        if "d2t" not in self.weights:
            return logits
        spread = torch.full((len(logits), target.config.vocab_size), -torch.inf)
        spread[:, torch.arange(logits.shape[1]) + self.weights["d2t"]] = logits
        return spread

    def block_outputs(self, target, tokens):
        table = target.get_input_embeddings().weight
        weights = {name.removesuffix(".weight"): tensor.to(table.dtype) for name, tensor in self.weights.items()}
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        taps = torch.cat([states[layer + 1][0] for layer in self.taps], -1)
        context = normed(linear(taps, weights["fc"]), weights["hidden_norm"])
        stream = weights.get("embed_tokens", table)[[tokens[-1]] + [MASK] * (self.block - 1)] * self.embedding_scale
        for index, (sliding, causal) in enumerate(self.layers):
            prefix = f"layers.{index}."
            own = {
                name.removeprefix(prefix).removeprefix("self_attn.").removeprefix("mlp."): w
                for name, w in weights.items()
                if name.startswith(prefix)
            }
            attention = partial(attend, own, context, sliding=sliding, causal=causal)
            stream = stream + between_convolutions(
                own, "attention_conv", attention, normed(stream, own["input_layernorm"])
            )
            rows = normed(stream, own["post_attention_layernorm"])
            stream = stream + between_convolutions(own, "mlp_conv", partial(feed_forward, own), rows)
            if BRIDGE + "codebook" in weights:
                unbridged = stream[1:]
                codes = torch.cat([weights[BRIDGE + "codebook"][tokens[-1:]], codes_of(weights, index, stream[1:-1])])
                stream = torch.cat([stream[:1], bridged(weights, index, unbridged, codes)])
        rows = normed(stream, weights["norm"])[self.first_row :]
        logits = linear(rows, weights.get("lm_head", target.lm_head.weight)).float()
        if BRIDGE + "codebook" in weights:
            return weights, unbridged, logits
        return weights, rows, self.logit_cap * torch.tanh(logits / self.logit_cap) if self.logit_cap else logits


def codes_of(weights, layer, rows):
    """DSpine's codes of unit length, for the tokens that `rows` predict."""
    reads = [*weights[BRIDGE + "early_read_weights"], weights[BRIDGE + "read_weight"]]
    return normalize(linear(rms_norm(rows, rows.shape[-1:]), reads[layer]))


def bridged(weights, layer, rows, codes_before):
    """Adds to each row DSpine's message from the code of the token before it."""
    own, before = codes_of(weights, layer, rows) * CODE**0.5, codes_before * CODE**0.5
    gate = linear(own, weights[BRIDGE + "gate"], weights[BRIDGE + "gate.bias"])
    gate = gate + linear(before, weights[BRIDGE + "predecessor_gate"])
    message = gate.sigmoid() * linear(before, weights[BRIDGE + "prev"])
    rms = rows.square().mean(-1, keepdim=True).sqrt()
    return rows + rms * linear(message, weights[BRIDGE + "feature_write_weights"][layer])


def feed_forward(weights, rows):
    return linear(silu(linear(rows, weights["gate_proj"])) * linear(rows, weights["up_proj"]), weights["down_proj"])


def between_convolutions(weights, module, branch, rows):
    if f"{module}.base_kernel" not in weights:
        return branch(rows)
    offsets = linear(rows, weights[f"{module}.kernel_projection"]).view(len(rows), 2, 2, -1)
    coefficients = weights[f"{module}.base_kernel"] + offsets.repeat_interleave(GROUP, -1)

    def convolved(x, side):
        return coefficients[:, side, 0] * x + coefficients[:, side, 1] * pad(x[:-1], (0, 0, 1, 0))

    return convolved(branch(convolved(rows, 0)), 1)


def normed(rows, gains):
    return rms_norm(rows, gains.shape, gains, 1e-6)


def attend(weights, context, block, sliding, causal):
    sources = torch.cat([context, block])
    positions = torch.arange(len(sources))

    def heads(rows, name):
        return linear(rows, weights[name]).unflatten(-1, (-1, HEAD_DIM))

    q = with_rope(normed(heads(block, "q_proj"), weights["q_norm"]), positions[-len(block) :])
    k = with_rope(normed(heads(sources, "k_proj"), weights["k_norm"]), positions)
    k, v = (tensor.repeat_interleave(HEADS // KV_HEADS, 1) for tensor in (k, heads(sources, "v_proj")))
    behind = positions[-len(block) :, None] - positions
    hidden = (sliding & (behind >= WINDOW)) | (causal & (behind < 0))
    scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) * HEAD_DIM**-0.5
    return linear(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1), weights["o_proj"])
