"""Reads a conversation's images, and expands each image placeholder in the prompt into that image's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ampflash.chat.content import Part
from ampflash.chat.conversation import Conversation
from ampflash.chat.messages import Message
from ampflash.chat.notes import left_out, warn_once
from ampflash.errors import RequestError
from ampflash.specs.vision import Image, VisionSpec


def _ends_with_a_persons_message(messages: Sequence[Message]) -> bool:
    """Whether the last message was written by a person.

    The role does not tell, since tool results and their images can also arrive as user messages.
    """
    last, after_result = messages[-1], len(messages) > 1 and messages[-2].role == "tool"
    return last.role == "user" and last.tool_call_id is None and not after_result


@dataclass(frozen=True)
class ImagePlacer:
    vision: VisionSpec | None
    allowed_hosts: Sequence[str]

    def read(self, conversation: Conversation) -> tuple[Conversation, list[Image]]:
        """Decodes the conversation's images, and replaces each unreadable one by a short text note.

        It raises instead if the unreadable image is in the last message, and a person wrote that message. Raising for
        other messages would fail every later turn too, because clients resend the whole conversation.
        """
        messages = list(conversation.messages)
        images: list[Image] = []
        for index in reversed(range(len(messages))):  # newest first, so that the image limit drops the oldest
            message = messages[index]
            if isinstance(message.content, str):
                continue
            parts = []
            for part in reversed(message.content):
                try:
                    images += [] if part.type == "text" else [self._read(part, message.role, len(images))]
                except RequestError as error:
                    if index == len(messages) - 1 and _ends_with_a_persons_message(messages):
                        raise
                    warn_once(str(error))
                    part = Part(type="text", text=left_out(f"some {part.type}" if part.type != "image" else "an image"))
                parts.append(part)
            messages[index] = message.with_parts(parts[::-1])
        return conversation.model_copy(update={"messages": messages}), images[::-1]

    def place(self, tokens: list[int], images: Sequence[Image]) -> tuple[list[int], list[Image]]:
        if not images or (vision := self.vision) is None:
            return tokens, []
        if (places := tokens.count(vision.image_token)) != len(images):
            raise RequestError(
                f"The chat template gives {len(images)} image(s) {places} places in the prompt. Start the server "
                "without --chat-template, or with one that shows images in user messages and tool results.",
                "messages",
            )
        enclosing = vision.enclosing_tokens or ()
        expanded: list[int] = []
        placed: list[Image] = []
        for token in tokens:
            if token != vision.image_token:
                expanded.append(token)
                continue
            expanded += enclosing[:1]
            placed.append(replace(images[len(placed)], first=len(expanded)))
            expanded += (*[token] * placed[-1].tokens, *enclosing[1:])
        return expanded, placed

    def _read(self, part: Part, role: str, already_read: int) -> Image:
        if part.type != "image":
            raise RequestError(f"`messages` has {part.type}, but this server reads text and images only.", "messages")
        if (vision := self.vision) is None:
            raise RequestError(
                "`messages` has an image, but this server reads text only: its model has no vision tower that ampflash "
                "runs, or it was started with --language-model-only or an image limit of 0.",
                "messages",
            )
        if role not in ("user", "tool"):
            raise RequestError("Only user messages and tool results may hold images.", "messages")
        if not part.image_url:
            raise RequestError("Each image needs a URL or base64 data; stored files are not supported.", "messages")
        if already_read >= vision.max_images:
            raise RequestError(
                f"At most {vision.max_images} image(s) may be provided in one prompt. "
                "--limit-mm-per-prompt sets the limit.",
                "messages",
            )
        from ampflash.images.pixels import read_image  # imported late: slow, and needed only for images
        from ampflash.images.sources import read_url

        return read_image(read_url(part.image_url, self.allowed_hosts), vision)
