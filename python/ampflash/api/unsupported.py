"""Refuses request fields that would change the answer but that the engine does not implement."""

from collections.abc import Mapping

from ampflash.errors import RequestError
from ampflash.schema import Json

_EMPTY: tuple[object, ...] = (0, "", [], {})
# For each unsupported field, the values that change nothing and so are accepted. Null is always accepted.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "modalities": (["text"], []),
    "function_call": ("none",),
    "truncation": ("disabled",),
    **dict.fromkeys(("bad_words", "use_beam_search", "logits_processors", "prompt_embeds", "suffix"), _EMPTY),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _EMPTY),
    **dict.fromkeys(("grammar", "json_schema"), _EMPTY),  # llama.cpp's fields
    **dict.fromkeys(("functions", "documents", "chat_template"), _EMPTY),
    **dict.fromkeys(("previous_response_id", "conversation", "background"), _EMPTY),
}


def refuse_unsupported(body: Json) -> None:
    for field, neutral in _NEUTRAL.items():
        if (value := body.get(field)) is not None and value not in neutral:
            is_form = field.startswith(("guided_", "grammar", "json_schema"))
            advice = "Use `structured_outputs`." if is_form else "Leave it out."
            raise RequestError(f"`{field}` is not supported with the value {value!r:.60}. {advice}", field)
    if body.get("best_of") not in (None, 1, body.get("n")):
        raise RequestError("`best_of` is not supported. Ask for `n` replies and choose among them.", "best_of")
