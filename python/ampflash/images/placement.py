"""Puts a conversation's images where the chat template has left a placeholder for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ampflash.engine.specs.vision import Image, VisionSpec
from ampflash.errors import RequestError


@dataclass(frozen=True)
class ImagePlacer:
    vision: VisionSpec | None
    allowed_hosts: Sequence[str]

    def place(self, tokens: list[int], urls: Sequence[str]) -> tuple[list[int], list[Image]]:
        if not urls:
            return tokens, []
        vision = self._check(tokens, urls)
        from ampflash.images.pixels import read_image  # slow to import, and text does not need these
        from ampflash.images.sources import read_url

        placed: list[int] = []
        images: list[Image] = []
        for token in tokens:
            if token != vision.image_token:
                placed.append(token)
                continue
            image = read_image(read_url(urls[len(images)], self.allowed_hosts), vision)
            images.append(replace(image, first=len(placed) + 1))
            placed += (vision.begin_token, *[token] * image.tokens, vision.end_token)
        return placed, images

    def _check(self, tokens: list[int], urls: Sequence[str]) -> VisionSpec:
        if (vision := self.vision) is None:
            raise RequestError(
                "`messages` has an image, but this server reads text only: its model has no vision tower that ampflash "
                "runs, or it was started with --language-model-only or an image limit of 0.",
                "messages",
            )
        if len(urls) > vision.max_images:
            raise RequestError(
                f"At most {vision.max_images} image(s) may be provided in one prompt, not {len(urls)}. "
                "--limit-mm-per-prompt sets the limit.",
                "messages",
            )
        if (places := tokens.count(vision.image_token)) != len(urls):
            raise RequestError(
                f"The prompt has {places} places for {len(urls)} image(s): the chat template drops some, or the text "
                "spells out the model's image placeholder.",
                "messages",
            )
        return vision
