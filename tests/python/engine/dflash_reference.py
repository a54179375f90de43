"""DFlash as its paper defines it, in plain PyTorch and with no cache."""

from dataclasses import dataclass

import torch
from torch.nn.functional import linear, rms_norm, silu

HEADS, KV_HEADS, HEAD_DIM, WIDTH, BLOCK, WINDOW, THETA, MASK = 4, 2, 64, 256, 8, 12, 1000.0, 4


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
    return {
        f"{name}.weight": (
            torch.randn(shape) * shape[1] ** -0.5 if len(shape) == 2 else torch.rand(shape) + 0.5
        ).bfloat16()
        for name, shape in shapes.items()
    }


def rotated(heads, positions):
    angles = positions[:, None, None] * THETA ** (-torch.arange(HEAD_DIM // 2) / (HEAD_DIM // 2))
    low, high = heads.chunk(2, -1)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@dataclass
class Reference:
    weights: dict
    taps: tuple  # layers whose outputs are read
    layers: tuple  # (sliding, causal)
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    first_row: int = 1

    def draft_logits(self, target, tokens):
        """[draft][target token] after `tokens`, whose last is the anchor, in the target's number type."""
        table = target.get_input_embeddings().weight
        weights = {name.removesuffix(".weight"): tensor.to(table.dtype) for name, tensor in self.weights.items()}
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        taps = torch.cat([states[layer + 1][0] for layer in self.taps], -1)
        context = normed(linear(taps, weights["fc"]), weights["hidden_norm"])
        stream = weights.get("embed_tokens", table)[[tokens[-1]] + [MASK] * (BLOCK - 1)] * self.embedding_scale
        for index, (sliding, causal) in enumerate(self.layers):
            prefix = f"layers.{index}."
            own = {
                name.removeprefix(prefix).split(".")[-1]: w for name, w in weights.items() if name.startswith(prefix)
            }
            stream = stream + attend(own, context, normed(stream, own["input_layernorm"]), sliding, causal)
            rows = normed(stream, own["post_attention_layernorm"])
            stream = stream + linear(
                silu(linear(rows, own["gate_proj"])) * linear(rows, own["up_proj"]), own["down_proj"]
            )
        logits = linear(normed(stream, weights["norm"]), weights.get("lm_head", table))[self.first_row :].float()
        if self.logit_cap:
            logits = self.logit_cap * torch.tanh(logits / self.logit_cap)
        if "d2t" not in self.weights:
            return logits
        spread = torch.full((len(logits), len(table)), -torch.inf)
        spread[:, torch.arange(logits.shape[1]) + self.weights["d2t"]] = logits
        return spread


def normed(rows, gains):
    return rms_norm(rows, gains.shape, gains, 1e-6)


def attend(weights, context, block, sliding, causal):
    sources = torch.cat([context, block])
    positions = torch.arange(len(sources))

    def heads(rows, name):
        return linear(rows, weights[name]).unflatten(-1, (-1, HEAD_DIM))

    q = rotated(normed(heads(block, "q_proj"), weights["q_norm"]), positions[-BLOCK:])
    k = rotated(normed(heads(sources, "k_proj"), weights["k_norm"]), positions)
    k, v = (tensor.repeat_interleave(HEADS // KV_HEADS, 1) for tensor in (k, heads(sources, "v_proj")))
    behind = positions[-BLOCK:, None] - positions
    hidden = (sliding & (behind >= WINDOW)) | (causal & (behind < 0))
    scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) * HEAD_DIM**-0.5
    return linear(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1), weights["o_proj"])
