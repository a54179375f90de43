"""Small random drafters: Gemma's assistant, DFlash and its variants.

Each function of (folder, vocabulary) saves a drafter and returns its reference, which has `draft_logits`.
"""

import json
from functools import cache, partial

import dflash_reference as dflash
import torch
import transformers
from random_models import gemma, gemma_config, randomised, save, small_gemma, with_weights_in
from safetensors.torch import save_file

HIDDEN, VOCABULARY, TAPS = 192, 1000, (0, 2)
SLIDING, FULL = "sliding_attention", "full_attention"
# Vocabulary sizes. With FEW tokens and a high temperature, even a random drafter is often accepted, because the drafter
# and the target share the sampling noise.
FEW, MANY = 24, 200
SAMPLED = {"temperature": 2.0, "seed": 3}

GEOMETRY = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "intermediate_size": dflash.WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": dflash.HEADS,
    "num_key_value_heads": dflash.KV_HEADS,
    "head_dim": dflash.HEAD_DIM,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": dflash.THETA},
}
WINDOWED = {"sliding_window": dflash.WINDOW, "use_sliding_window": True}
TWO_SLIDING = WINDOWED | {"layer_types": [SLIDING, SLIDING]}


def zlab(**changes):
    own = {"mask_token_id": dflash.MASK, "target_layer_ids": TAPS}
    layers = {"model_type": "qwen3", "layer_types": [SLIDING, FULL], "num_target_layers": 4}
    return GEOMETRY | WINDOWED | layers | {"block_size": dflash.BLOCK, "dflash_config": own} | changes


def speculators(layers, **changes):
    return {
        "speculators_model_type": "dflash",
        "transformer_layer_config": GEOMETRY | {"model_type": "llama"} | layers,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in TAPS],
        "block_size": dflash.BLOCK,
        "mask_token_id": dflash.MASK,
        "draft_vocab_size": VOCABULARY,
    } | changes


# For each kind of drafter checkpoint: its config, and the reference's settings that should match it.
VARIANTS = {
    "z-lab": (
        zlab(final_logit_softcapping=3.0),
        {"layers": ((True, True), (False, False)), "embedding_scale": 13.875, "logit_cap": 3.0},
    ),
    "z-lab, all causal": (zlab(is_causal=True), {"layers": ((True, True), (False, True)), "embedding_scale": 13.875}),
    "RedHatAI's first": (speculators({}, draft_vocab_size=300), {"layers": ((False, False),) * 2}),
    "RedHatAI's later": (speculators(TWO_SLIDING, sliding_window_non_causal=False), {"layers": ((True, True),) * 2}),
    "bidirectional windows, from the anchor": (
        speculators(TWO_SLIDING, sliding_window_non_causal=True, sample_from_anchor=True),
        {"layers": ((True, False),) * 2, "first_row": 0},
    ),
}


def save_drafter(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


class Assistant:
    def __init__(self, model):
        self.model = model
        # Cached, because the branches of a draft tree share their first steps.
        self.in_type, self.read, self.step = (
            cache(partial(with_weights_in, model)),
            cache(self._read),
            cache(self._step),
        )

    def draft_logits(self, target, tokens, drafts):
        paths = (tuple(drafts[:depth]) for depth in range(len(drafts)))
        return torch.stack([self.step(target, tuple(tokens), path).logits[0, 0].float() for path in paths])

    def _read(self, target, tokens):
        return target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)

    def _step(self, target, tokens, path):
        outputs = self.read(target, tokens)
        shared = dict(outputs.shared_kv_states)
        shared[SLIDING] = tuple(each[:, :, 1 - target.config.sliding_window :] for each in shared[SLIDING])
        state = (self.step(target, tokens, path[:-1]) if path else outputs).last_hidden_state[:, -1:]
        embedded = target.get_input_embeddings()(torch.tensor([(tokens + path)[-1:]]))
        return self.in_type(target.dtype)(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=shared,
        )


def assistant(folder, vocabulary, text=None, **settings):
    shape = {"hidden_size": 128, "layer_types": [SLIDING, FULL], "vocab_size_per_layer_input": 0} | (text or {})
    config = transformers.Gemma4AssistantConfig(
        text_config=gemma_config(vocab_size=vocabulary, **shape), **{"backbone_hidden_size": HIDDEN} | settings
    )
    model = randomised(transformers.Gemma4AssistantForCausalLM(config), seed=2)
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering.copy_(torch.randperm(vocabulary))
    save(model, folder)
    return Assistant(model)


def clustered_assistant(folder, vocabulary):
    text = {"num_key_value_heads": 1, "attention_k_eq_v": False}
    reference = assistant(
        folder, vocabulary, text, use_ordered_embeddings=True, num_centroids=8, centroid_intermediate_top_k=4
    )
    # Make all centroids multiples of one vector, so that rounding cannot change the clusters' ranking.
    centroids = reference.model.masked_embedding.centroids.weight.data
    centroids[:] = torch.tensor([1, -2, 4, -8, -1, 2, -4, 8])[:, None] * centroids[0].clone()
    save(reference.model, folder)
    return reference


def successor(folder, vocabulary, config, weights, **meaning):
    weights |= dflash.random_weights(HIDDEN, len(TAPS), 2)
    save_drafter(folder, config | {"vocab_size": vocabulary}, weights)
    return dflash.Reference(weights, TAPS, **meaning)


def nested(vocabulary, **changes):
    return speculators(TWO_SLIDING | {"vocab_size": vocabulary}, **{"draft_vocab_size": vocabulary} | changes)


def plain_dflash(folder, vocabulary):
    return successor(folder, vocabulary, zlab(), {}, layers=((True, True), (False, False)))


def gemma_dflash(folder, vocabulary):
    return successor(folder, vocabulary, zlab(), {}, layers=((True, True), (False, False)), embedding_scale=13.875)


def dflash2(folder, vocabulary):
    config = nested(vocabulary, speculators_model_type="dflash2", selector_rank=dflash.RANK)
    weights = dflash.dflash2_weights(HIDDEN, vocabulary, 2)
    return successor(folder, vocabulary, config, weights, layers=((True, False),) * 2)


def zlab_dflash2(folder, vocabulary):
    config = zlab(is_causal=False, input_embedding_scale=2.0)
    config["dflash_config"] |= {"selector_rank": dflash.RANK, "conv_kernel_size": 2, "conv_group_size": dflash.GROUP}
    weights = dflash.dflash2_weights(HIDDEN, vocabulary, 2)
    return successor(folder, vocabulary, config, weights, layers=((True, False), (False, False)), embedding_scale=2)


def dspine(folder, vocabulary):
    config = zlab(input_embedding_scale=1.0)
    config["dflash_config"] |= {
        "draft_block_causal": True,
        "selected_prefix_code_bridge": {"code_size": dflash.CODE, "rank": dflash.RANK, "eps": 1e-6},
        "selected_prefix_feature_layers": [1, 2],
        "selected_prefix_feature_write_mode": "independent",
        "selected_prefix_feature_writes": True,
        "selected_prefix_last_write_refine": {"head_topk": dflash.CANDIDATES, "kind": "exact_sender"},
        "selected_prefix_terminal": False,
    }
    weights = dflash.dspine_weights(HIDDEN, vocabulary, 2)
    return successor(folder, vocabulary, config, weights, layers=((True, True), (False, True)))


def dspark(folder, vocabulary):
    config = nested(vocabulary, speculators_model_type="dspark", markov_rank=dflash.RANK)
    weights = dflash.dspark_weights(HIDDEN, vocabulary, vocabulary)
    return successor(folder, vocabulary, config, weights, layers=((True, True),) * 2, first_row=0)


def redhat_dspark(folder, vocabulary):
    size = vocabulary * 3 // 4
    changes = {"speculators_model_type": "dspark", "markov_rank": dflash.RANK, "sample_from_anchor": False}
    weights = dflash.dspark_weights(HIDDEN, vocabulary, size) | dflash.random_modules({"lm_head": (size, HIDDEN)})
    weights["d2t"] = torch.randperm(vocabulary)[:size].sort().values - torch.arange(size)
    config = nested(vocabulary, draft_vocab_size=size, **changes)
    return successor(folder, vocabulary, config, weights, layers=((True, True),) * 2)


def set_up(folder, make_drafter, vocabulary, *, trees=False):
    """Returns the reference target, the reference drafter, and the arguments that start the engine with both."""
    if make_drafter is clustered_assistant:
        model = small_gemma(vocab_size=vocabulary, vocab_size_per_layer_input=vocabulary)
    else:
        model = gemma(vocab_size=vocabulary, layer_types=[SLIDING, SLIDING, SLIDING, FULL])
    if vocabulary == FEW:
        model.model.norm.weight.data /= 8
    (folder / "drafter").mkdir()
    reference = make_drafter(folder / "drafter", vocabulary)
    drafter = {"model": str(folder / "drafter")}
    if not trees:
        drafter["num_speculative_tokens"] = 4 if isinstance(reference, Assistant) else dflash.BLOCK
    return model, reference, {"model": save(model, folder / "target"), "drafter": drafter}
