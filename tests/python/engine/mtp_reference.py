"""A reference for Qwen3.5's MTP layer, which transformers does not load. It keeps no cache.

Written after vLLM's `Qwen3_5MultiTokenPredictor` and its proposer: the tokens are shifted by one against the target's
hidden states, the positions are not, and each further step feeds the layer's normed output back.
"""

import copy
from functools import cache, partial

import torch
from qwen3_5_models import FULL, randomised_qwen3_5
from random_models import with_weights_in
from safetensors.torch import load_file, save_file
from seeing_model import reference_inputs


class MtpLayer(torch.nn.Module):
    def __init__(self, text_model):
        super().__init__()
        config = copy.deepcopy(text_model.config)
        config.layer_types, config.num_hidden_layers = [FULL], 1
        self.body = type(text_model)(config)
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(self.body.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(self.body.norm)
        self.config = config

    def forward(self, embeddings, states, positions):
        inputs = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], -1))
        return self.body(inputs_embeds=inputs, position_ids=positions, use_cache=False).last_hidden_state


class Mtp:
    def __init__(self, text_model):
        self.layer = randomised_qwen3_5(MtpLayer(text_model), seed=2).to(text_model.device)
        # Cached, because the branches of a draft tree share their first steps.
        self.in_type, self.rows = cache(partial(with_weights_in, self.layer)), cache(self._rows)

    def tensors(self):
        """The layer's weights, named as in Qwen's checkpoints."""
        weights = self.layer.state_dict().items()
        return {
            f"mtp.{name.removeprefix('body.')}": w.cpu().bfloat16() for name, w in weights if "embed_tokens" not in name
        }

    def add_to(self, folder):
        file = folder / "model.safetensors"
        save_file(load_file(file) | self.tensors(), file)
        return folder

    def read(self, target, tokens):
        """The target's embeddings, final states and RoPE positions ([axis][batch][token]) for a text."""
        ids = torch.tensor([tokens], device=target.device)
        positions = torch.arange(len(tokens), device=target.device).expand(3, 1, -1)
        return target.get_input_embeddings()(ids), target.model(ids, use_cache=False).last_hidden_state, positions

    def draft_logits(self, target, tokens, drafts):
        paths = (tuple(drafts[:depth]) for depth in range(len(drafts)))
        outputs = torch.cat([self.rows(target, tuple(tokens), path)[-1] for path in paths], 1)
        return target.lm_head(outputs)[0].float().cpu()

    def _rows(self, target, tokens, path):
        """The layer's inputs up to the end of `path`, and its output for the last of them."""
        if path:
            *before, output = self.rows(target, tokens, path[:-1])
            embedding = target.get_input_embeddings()(torch.tensor([path[-1:]], device=target.device))
            embeddings, states = torch.cat([before[0], embedding], 1), torch.cat([before[1], output], 1)
            positions = torch.cat([before[2], before[2][..., -1:] + 1], -1)
        else:
            embeddings, states, positions = self.read(target, tokens)
            embeddings, states, positions = embeddings[:, 1:], states[:, :-1], positions[..., :-1]
        return embeddings, states, positions, self.in_type(target.dtype)(embeddings, states, positions)[:, -1:]


class SeeingMtp(Mtp):
    """The reference for a target whose prompts hold these pictures."""

    def __init__(self, model, pictures):
        super().__init__(model.model.language_model)
        self.pictures = pictures

    def read(self, target, tokens):
        given = {}
        text_model = target.model.language_model
        with text_model.register_forward_pre_hook(lambda _, __, kwargs: given.update(kwargs), with_kwargs=True):
            states = target.model(**reference_inputs(target, tokens, self.pictures)).last_hidden_state
        return given["inputs_embeds"], states, given["position_ids"][-3:]
