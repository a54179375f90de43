"""Reads a message's content from the typed parts of any of the three APIs: chat completions, Responses, Anthropic."""

import base64
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator

from ampflash.chat.notes import as_text, described, left_out, readable_fields
from ampflash.schema import Json, Schema

_TEXT_FILE = re.compile(r"data:(?:text/|application/(?:json|xml|yaml))[^,]*;base64,")


class Part(Schema):
    type: Literal["text", "image", "audio", "video"]
    text: str = ""
    image_url: str = ""  # empty if the request names the image only by the id of a file stored at OpenAI or Anthropic


def read_content(content: object) -> object:
    """Converts content parts to one string, or to a list of Parts if any is an image, audio or video.

    Content that is neither a list nor a dict is returned unchanged.
    """
    return merged(list(_parts(content))) if isinstance(content, list | dict) else content


def merged(parts: Sequence[Part]) -> str | list[Part]:
    runs: list[Part] = []
    for kind, group in groupby(parts, key=lambda part: part.type):
        run = list(group)
        runs += [_text("\n".join(part.text for part in run))] if kind == "text" else run
    return runs if any(part.type != "text" for part in runs) else "".join(part.text for part in runs)


Content = Annotated[str | list[Part], BeforeValidator(read_content)]


def _text(text: str) -> Part:
    return Part.model_construct(type="text", text=text)


def _parts(content: object) -> Iterator[Part]:
    match content:
        case Part():
            yield content
        case str():
            yield _text(content)
        case list():
            for each in content:
                yield from _parts(each)
        case dict():
            yield from _typed_parts(content)
        case _ if content is not None:
            yield _text(as_text(content))


def _typed_parts(part: Json) -> Iterator[Part]:
    match part.get("type"):
        case "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" if "text" in part:
            yield from _parts(part["text"])
        case "image" | "image_url" | "input_image" | "computer_screenshot":
            yield Part(type="image", image_url=_image_url(part))
        case "audio" | "audio_url" | "input_audio":
            yield Part(type="audio")
        case "video" | "video_url" | "input_video":
            yield Part(type="video")
        case "refusal":
            yield from _parts(part.get("refusal"))
        case "document" if "source" in part:
            yield from _parts([part.get("title"), part.get("context"), _document(part.get("source"))])
        case "search_result" if {"source", "content"} <= part.keys():
            yield from _parts([part.get("title"), part.get("source"), part.get("content")])
        case "file" | "input_file" if part.keys() & {"file", "file_data", "file_id", "file_url"}:
            yield _text(_file(part["file"] if isinstance(part.get("file"), dict) else part))
        case None if part.keys() - {"cache_control"} == {"text"}:
            yield from _parts(part["text"])
        case None:  # untyped data, such as a tool's result that was not turned into a string
            yield _text(as_text(part))
        case _ if isinstance(inner := part.get("content"), list | dict):
            rest = readable_fields(part | {"content": None})
            yield from _parts([described(part | {"content": None}) if rest else None, inner])
        case _:
            yield _text(described(part))


def _image_url(part: Json) -> str:
    match part:
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"type": "url", "url": str(url)}}:
            return url
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
    return ""


def _document(source: object) -> object:
    match source:
        case {"type": "text", "data": content} | {"type": "content", "content": content}:
            return content
        case {"type": "base64", "media_type": str(kind), "data": str(data)}:
            return _decoded(f"data:{kind};base64,{data}") or left_out(f"a document of the type {kind}")
        case {"url": str(url)}:
            return left_out(f"the document at {url}", "this server fetches no documents")
    return left_out("a document")


def _file(file: Json) -> str:
    name = file.get("filename") or file.get("file_url") or file.get("file_id") or "without a name"
    text = _decoded(str(file.get("file_data")))
    return f"File {name}:\n{text}" if text else left_out(f"the file {name}")


def _decoded(url: str) -> str | None:
    """The decoded content of a data URL, or None unless it is a text file."""
    header = _TEXT_FILE.match(url)
    try:
        return base64.b64decode(url[header.end() :]).decode("utf-8-sig") if header else None
    except ValueError:
        return None
