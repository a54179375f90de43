"""A message's content, given as typed parts in the spelling of any of the three APIs."""

from itertools import groupby
from typing import Annotated, Literal, NoReturn

from pydantic import BeforeValidator

from ampflash.schema import Schema

_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGES = ("image", "image_url", "input_image")


class Part(Schema):
    type: Literal["text", "image"]
    text: str = ""
    image_url: str = ""


def refuse_content(kind: object) -> NoReturn:
    raise ValueError(f"content of the type {kind!r:.40} is not supported; this server reads text and images only")


def read_content(content: object) -> object:
    """One string, unless there are images. Anything but a list is left for the caller to judge."""
    if not isinstance(content, list):
        return content
    parts: list[Part] = []
    for kind, group in groupby(map(_read_part, content), key=lambda part: part.type):
        run = list(group)
        parts += run if kind == "image" else [Part(type="text", text="\n".join(part.text for part in run))]
    return parts if any(part.type == "image" for part in parts) else "".join(part.text for part in parts)


Content = Annotated[str | list[Part], BeforeValidator(read_content)]


def _read_image(part: dict[str, object]) -> Part:
    match part:
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"type": "url", "url": str(url)}}:
            return Part(type="image", image_url=url)
        case {"source": {"type": "base64", "data": str(data)}}:
            return Part(type="image", image_url=f"data:;base64,{data}")
    raise ValueError("each image needs a URL or base64 data; stored files are not supported")


def _read_part(part: object) -> Part:
    if isinstance(part, Part):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if isinstance(part, dict) and kind in _IMAGES:
        return _read_image(part)
    if kind not in _TEXTS:
        refuse_content(kind)
    text = part.get("refusal" if kind == "refusal" else "text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError("each text part needs a string in `text`")
    return Part(type="text", text=text)
