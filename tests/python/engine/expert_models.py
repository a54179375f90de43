"""Small random models with experts, and a comparison with transformers that allows for near ties in routing."""

import torch
import transformers
from qwen3_5_models import FULL, LINEAR, qwen3_5_settings, randomised_qwen3_5
from random_models import gemma, logprobs_of, with_weights_in

EXPERTS, CHOSEN = 8, 4
# Scores have a deviation of about 2, and bf16 activations move them by about 0.02.
TIE_MARGIN = 0.08


def with_lively_experts(model):
    """Scales the stacks of experts like other matrices, and the routers so that the chosen experts' weights differ."""
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if ".experts." in name:
                tensor.copy_((torch.randn_like(tensor) * tensor.shape[2] ** -0.5).bfloat16())
            elif name.endswith("router.scale"):
                tensor.copy_((tensor * len(tensor) ** 0.5).bfloat16())
            elif name.endswith(("router.proj.weight", "mlp.gate.weight")):
                tensor.mul_(2)
    return model


def gemma_with_experts(**changes):
    """As in the 26B, both MLP widths are odd multiples of 64, which two ranks split unevenly."""
    sizes = {"num_experts": EXPERTS, "top_k_experts": CHOSEN, "moe_intermediate_size": 192, "intermediate_size": 320}
    return with_lively_experts(gemma(enable_moe_block=True, **sizes | changes))


def qwen_with_experts(**changes):
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": 64}
    sizes |= {"shared_expert_intermediate_size": 128}
    settings = qwen3_5_settings(**{"layer_types": [LINEAR, FULL]} | sizes | changes)
    del settings["intermediate_size"]
    config = transformers.Qwen3_5MoeTextConfig(**settings)
    return with_lively_experts(randomised_qwen3_5(transformers.Qwen3_5MoeForCausalLM(config)))


def routing_gaps(model, tokens):
    """For each token, the least gap in any layer between the scores of its last chosen expert and the next best."""
    gaps = []

    def note(router, _, outputs):
        is_gemma = "Gemma" in type(router).__name__
        chosen = model.config.top_k_experts if is_gemma else model.config.num_experts_per_tok
        best = (outputs[0].log() if is_gemma else outputs[0]).topk(chosen + 1).values
        gaps.append(best[:, -2] - best[:, -1])

    hooks = [each.register_forward_hook(note) for each in model.modules() if type(each).__name__.endswith("Router")]
    with torch.no_grad():
        model(torch.tensor([tokens], device=model.device), logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return torch.stack(gaps).amin(0).cpu()


def assert_as_close_as_bf16_off_ties(model, prompt, reply):
    """Like `assert_as_close_as_bf16`, but skips the tokens for which rounding may swap the last chosen expert."""
    is_clear = routing_gaps(model, prompt + reply.ids[:-1])[len(prompt) - 1 :] > TIE_MARGIN
    assert is_clear.sum() >= len(is_clear) / 3, "too few tokens are left to judge by"
    found = torch.tensor([[logprob for _, logprob in token.top] for token in reply.tokens])
    exact = logprobs_of(model, prompt, reply)
    allowed = 2 * (logprobs_of(with_weights_in(model, torch.bfloat16), prompt, reply) - exact)[is_clear].abs().max()
    assert allowed < 0.25, "the model is too noisy to judge by"
    assert (found - exact)[is_clear].abs().max() <= allowed
