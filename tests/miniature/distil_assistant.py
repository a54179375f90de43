"""Makes `drafter-assistant`, by teaching it target-autoround's next-token distributions on Python's standard library.

python tests/miniature/distil_assistant.py
"""

import json
import random
import sysconfig
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

HERE = Path(__file__).parent
TARGET = HERE / "target-autoround"
SEED, UPDATES, BATCH = 0, 1200, 8
PROMPT, REPLY = 48, 96  # tokens
UNROLLED = 3  # draft steps that are trained in sequence, each from the previous step's hidden state
WIDTH = 96
SLIDING, FULL = "sliding_attention", "full_attention"


def load_target(text_config):
    """Unpacks GPTQ's layout: eight 4-bit codes a word along the inputs, with a zero point of 8."""
    stored = load_file(TARGET / "model.safetensors")
    weights = {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if kind == "qweight":
            codes = (tensor[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
            weights[f"{module}.weight"] = ((codes - 8) * stored[f"{module}.scales"].float().repeat_interleave(128, 0)).T
        elif kind not in ("scales", "qzeros"):
            weights[name] = tensor
    target = transformers.Gemma4TextModel(transformers.Gemma4TextConfig(**text_config))
    target.load_state_dict({name.removeprefix("model.language_model."): each for name, each in weights.items()})
    for parameter in target.parameters():
        parameter.data = parameter.data.bfloat16()
    return target.eval().requires_grad_(requires_grad=False)


def new_assistant(text_config, embedding):
    shape = {
        "hidden_size": WIDTH,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": None,
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=text_config | shape, backbone_hidden_size=text_config["hidden_size"]
    )
    assistant = transformers.Gemma4AssistantForCausalLM(config)
    # Initialise the LM head from the principal components of the target's, which saves most of the training.
    centred = embedding - embedding.mean(0)
    components = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:WIDTH].T
    assistant.lm_head.weight.data[:] = components / components.std() * 0.15
    for layer in assistant.model.layers:
        layer.self_attn.q_norm.weight.data.fill_(0.25)  # keeps scores small, as Gemma has no 1 / sqrt(d) factor
    return assistant


def batches():
    """Chats whose question is a piece of code, and whose reply is the code that follows it."""
    tokenizer = Tokenizer.from_file(str(TARGET / "tokenizer.json"))

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    opening = encode("<bos><|turn>user\nContinue this Python code:\n")
    turn = encode("<turn|>\n<|turn>model\n<|channel>thought\n<channel|>```python\n")
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    lines = [line for path in files for line in path.read_text(encoding="utf-8").splitlines()]

    def chat():
        cut = random.randrange(100, len(lines) - 100)
        before = encode("\n".join(lines[cut - 12 : cut]))[len(opening) + len(turn) - PROMPT :]
        tokens = opening + before + turn + encode("\n".join(lines[cut : cut + 24]))[:REPLY]
        return tokens if len(tokens) == PROMPT + REPLY else chat()

    while True:
        yield torch.tensor([chat() for _ in range(BATCH)])


def loss_of(assistant, target, tokens):
    """The distillation loss of drafting UNROLLED tokens from every position of the replies at once."""
    outputs = target(tokens, use_cache=False, return_shared_kv_states=True)
    cap = target.config.final_logit_softcapping
    first = PROMPT - 3  # also train on the code fence that ends the prompt
    logits = (outputs.last_hidden_state[:, first:] @ target.embed_tokens.weight.T).float()
    wanted = (cap * torch.tanh(logits / cap)).softmax(-1)
    anchors = torch.arange(first, tokens.shape[1] - UNROLLED + 1)
    behind = (anchors[:, None] - torch.arange(tokens.shape[1]))[None, None]
    masks = {FULL: behind > 0, SLIDING: (behind > 0) & (behind < target.config.sliding_window)}
    state, loss = outputs.last_hidden_state[:, anchors - 1], 0
    for step in range(UNROLLED):
        # The class's own forward pass allows only one position, so its parts are called here.
        hidden = assistant.model(
            inputs_embeds=assistant.pre_projection(
                torch.cat([target.embed_tokens(tokens[:, anchors + step]), state], -1)
            ),
            attention_mask=masks,
            position_ids=anchors[None],
            shared_kv_states=dict(outputs.shared_kv_states),
            use_cache=False,
        ).last_hidden_state
        state = assistant.post_projection(hidden)
        found = assistant.lm_head(hidden).float().log_softmax(-1)
        loss -= (wanted[:, step : step + len(anchors)] * found).sum(-1).mean()
    return loss / UNROLLED


def main():
    random.seed(SEED)
    torch.manual_seed(SEED)
    torch.set_num_threads(1)
    text_config = json.loads((TARGET / "config.json").read_text())["text_config"]
    target = load_target(text_config)
    assistant = new_assistant(text_config, target.embed_tokens.weight.float())
    matrices = [each for name, each in assistant.named_parameters() if "proj" in name]
    others = [each for name, each in assistant.named_parameters() if "proj" not in name]
    optimizers = [
        torch.optim.Muon(matrices, lr=4e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=4e-3, betas=(0.9, 0.98), weight_decay=0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda update: min((update + 1) / 20, 1, 2 - 2 * update / UPDATES))
        for each in optimizers
    ]
    for update, tokens in zip(range(UPDATES), batches(), strict=False):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(assistant, target, tokens)
        assistant.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(assistant.parameters(), 1)
        for each in (*optimizers, *schedules):
            each.step()
        if update % 20 == 0:
            print(f"update {update}: cross-entropy {loss.item():.3f}", flush=True)
    assistant.bfloat16().save_pretrained(HERE / "drafter-assistant")


if __name__ == "__main__":
    main()
