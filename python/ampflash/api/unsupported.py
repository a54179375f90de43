"""Request fields that would change the answer and that the engine cannot honour. Neutral values pass."""

from collections.abc import Mapping

from ampflash.errors import RequestError
from ampflash.schema import Json

_PLAIN_TEXT = {"type": "text"}
# Null, zero, false and empty are neutral for every field, unless its entry lists other values.
_EMPTY: tuple[object, ...] = (0, "", [], {})
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "thinking_token_budget": (-1,),
    "prompt_logprobs": (),
    "response_format": (_PLAIN_TEXT, {}),
    "text.format": (_PLAIN_TEXT, {}),
    "modalities": (["text"], []),
    "function_call": ("none",),
    "truncation": ("disabled",),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "logit_bias", "bad_words", "use_beam_search"), _EMPTY),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), _EMPTY),
    **dict.fromkeys(("output_format", "output_config.format", "logits_processors", "prompt_embeds", "suffix"), _EMPTY),
    **dict.fromkeys(("functions", "documents", "chat_template"), _EMPTY),
    **dict.fromkeys(("previous_response_id", "conversation", "background"), _EMPTY),
}


def refuse_unsupported(body: Json) -> None:
    for field, neutral in _NEUTRAL.items():
        value: object = body
        for key in field.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and value not in neutral:
            raise RequestError(f"`{field}` is not supported with the value {value!r:.60}. Leave it out.", field)
    if body.get("best_of") not in (None, 1, body.get("n")):
        raise RequestError("`best_of` is not supported. Ask for `n` replies and choose among them.", "best_of")
