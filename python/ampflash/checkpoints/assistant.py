"""Describes Gemma-4's assistant (MTP), a drafter that has no KV cache of its own and attends to the target's."""

from dataclasses import replace

from ampflash.checkpoints.decoder import Count, Size
from ampflash.checkpoints.fit import refuse_misfit
from ampflash.checkpoints.gemma4 import Gemma4Config, kv_source_layer
from ampflash.schema import Json, Schema, parse
from ampflash.specs import AssistantSpec, Checkpoint, TargetSpec

# The default for num_speculative_tokens.
_DEFAULT_DEPTH = 8


class _AssistantConfig(Schema):
    """The defaults are those of transformers' Gemma4AssistantConfig."""

    text_config: Gemma4Config
    backbone_hidden_size: Size = 1536
    use_ordered_embeddings: bool = False
    num_centroids: Size = 2048
    centroid_intermediate_top_k: Count = 32
    tie_word_embeddings: bool = True


def read_assistant(origin: str, config: Json, checkpoint: Checkpoint, target: TargetSpec) -> AssistantSpec:
    assistant = parse(_AssistantConfig, config, origin)
    text = assistant.text_config.model_copy(update={"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0})
    decoder = text.decoder(origin, prefix="model.")
    own_layers, target_layers = decoder.attention_layers().values(), target.decoder.attention_layers()
    owners = [kv_source_layer(layer, target_layers) for layer in own_layers]
    refuse_misfit(
        checkpoint.source,
        target,
        [
            ("family", "gemma4", target.decoder.family),
            ("hidden size", assistant.backbone_hidden_size, target.decoder.hidden_size),
            ("vocabulary size", text.vocab_size, target.vocab_size),
        ],
        ["it reads the keys of a sliding layer, and the target has none"] if -1 in owners else [],
    )
    layers = tuple(
        replace(layer, keys_from=owner, window=target_layers[owner].window)
        for layer, owner in zip(own_layers, owners, strict=True)
    )
    return AssistantSpec(
        checkpoint=checkpoint,
        decoder=replace(decoder, layers=layers),
        depth=_DEFAULT_DEPTH,
        tied_head=assistant.tie_word_embeddings,
        clusters=assistant.num_centroids if assistant.use_ordered_embeddings else 0,
        kept_clusters=assistant.centroid_intermediate_top_k,
    )
