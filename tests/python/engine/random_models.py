"""Small random models made by transformers, which is also the reference for them."""

import copy

import numpy as np
import torch
import transformers


def randomised(model, seed=0):
    """Randomises all weights, norms included, so that each affects the output. Rounds them to bf16."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if "q_norm" in name or "k_norm" in name:
                # Gemma has no 1 / sqrt(d) in attention, so shrink the Q and K norms' weights to keep scores near 1.
                tensor.uniform_(0.5, 1.5).mul_(len(tensor) ** -0.25 if "gemma" in model.config.model_type else 1)
            elif tensor.ndim <= 1:
                tensor.uniform_(0.5, 1.5)
            else:
                tensor.normal_(0, tensor.shape[1] ** -0.5)
            tensor.copy_(tensor.bfloat16())
    return model.eval()


def gemma_config(**changes):
    settings = {
        "vocab_size": 1000,
        "hidden_size": 192,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 24,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 2048,
    } | changes
    return transformers.Gemma4TextConfig(num_hidden_layers=len(settings["layer_types"]), **settings)


def gemma(**changes):
    model = randomised(transformers.Gemma4ForCausalLM(gemma_config(**changes)))
    # A bf16 model rounds this factor. The fp32 reference must use the same one.
    model.model.embed_tokens.embed_scale = model.model.embed_tokens.embed_scale.bfloat16().float()
    return model


def small_gemma(**changes):
    """A model like Gemma-4 E2B: per-layer embeddings, and last layers that share a KV cache and have a wider MLP."""
    settings = {
        "layer_types": [
            "sliding_attention",
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "full_attention",
        ],
        "num_key_value_heads": 1,
        "attention_k_eq_v": False,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": 1000,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    }
    return gemma(**settings | changes)


def plain(family, **changes):
    settings = {
        "vocab_size": 1000,
        "hidden_size": 192,
        "intermediate_size": 384,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 2048,
    } | changes
    return randomised(
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    )


def with_weights_in(model, dtype):
    """A copy of the model in `dtype`. As with `from_pretrained`, the RoPE frequencies stay in fp32."""
    converted = copy.deepcopy(model)
    for parameter in converted.parameters():
        parameter.data = parameter.data.to(dtype)
    return converted


def save(model, folder, dtype=torch.bfloat16):
    with_weights_in(model, dtype).save_pretrained(folder)
    return folder


def random_prompt(length, vocab_size=1000, seed=0):
    return np.random.default_rng(seed).integers(5, vocab_size, length).tolist()


def logprobs_of(model, prompt, reply):
    """The reference model's logprobs for the tokens in the reply's top-logprob lists."""
    with torch.no_grad():
        tokens = torch.tensor([prompt + reply.ids[:-1]], device=model.device)
        logits = model(tokens, logits_to_keep=len(reply.ids)).logits[0]
    ids = torch.tensor([[token for token, _ in each.top] for each in reply.tokens])
    return logits.float().log_softmax(-1).cpu().gather(1, ids)


def assert_as_close_as_bf16(model, prompt, reply):
    """Checks that the engine's error against fp32 is at most twice that of transformers running in bf16."""
    found = torch.tensor([[logprob for _, logprob in token.top] for token in reply.tokens])
    exact = logprobs_of(model, prompt, reply)
    allowed = 2 * (logprobs_of(with_weights_in(model, torch.bfloat16), prompt, reply) - exact).abs().max()
    assert allowed < 0.25, "the model is too noisy to judge by"
    assert (found - exact).abs().max() <= allowed
