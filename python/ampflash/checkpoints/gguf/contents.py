"""The metadata and tensors of one GGUF file, which may be split into several numbered parts."""

from typing import Any, TypeVar

from pydantic import Field

from ampflash.checkpoints.gguf.file_names import first_part, is_part, part_name
from ampflash.checkpoints.gguf.store import Store
from ampflash.checkpoints.gguf.tensor_types import BY_NAME
from ampflash.errors import StartupError
from ampflash.schema import Schema, parse

_Settings = TypeVar("_Settings", bound=Schema)
_MAX_ROPE_PAIRS = 2**10


class _General(Schema):
    architecture: str = Field(default="", alias="general.architecture")
    kind: str = Field(default="model", alias="general.type")
    part: int = Field(default=0, alias="split.no")  # counted from 0
    parts: int = Field(default=1, ge=0, le=2**10, alias="split.count")  # 0 after llama-gguf-split --merge
    tensors: int | None = Field(default=None, alias="split.tensors.count")


class Contents:
    def __init__(self, store: Store, file: str) -> None:
        self.store, self.files = store, [first_part(file)]
        self.origin = str(store.root / self.files[0])
        first = self._part(self.files[0], 1)
        self.architecture, self.kind = first.architecture, first.kind
        for number in range(2, first.parts + 1):
            if (name := part_name(self.files[0], number, first.parts)) is None:
                raise StartupError(
                    f"{self.origin} is the first of {first.parts} parts, so its name must end in "
                    f"-00001-of-{first.parts:05}.gguf for the others to be found. Restore the parts' names."
                )
            self._part(name, number)
            self.files.append(name)
        headers = [store.header(name) for name in self.files]
        self.metadata = headers[0].metadata
        self.tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        self.unsupported = {name: kind for header in headers for name, kind in header.unsupported.items()}
        if first.parts > 1 and first.tensors not in (None, found := len(self.tensors) + len(self.unsupported)):
            raise StartupError(
                f"{self.origin} and its other parts hold {found} different tensors, not the {first.tensors} that it "
                "announces. They may come from different uploads; download them all again."
            )

    def settings(self, schema: type[_Settings], prefix: str | None = None) -> _Settings:
        """Validates the metadata keys that start with `prefix`, which is the architecture's name by default."""
        prefix = f"{prefix or self.architecture}."
        values: dict[str, Any] = {
            key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)
        }
        return parse(schema, values, f"{self.origin} ({prefix}*)")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise StartupError(f"{self.origin} has no tensor {name}, so it is not a whole model.")
        return self.tensors[name].shape

    def rope_divisors(self, head_dim: int) -> tuple[float, ...] | None:
        """What each RoPE frequency is divided by. None if the file has no such list, or is truncated before it."""
        if (tensor := self.tensors.get("rope_freqs.weight")) is None:
            return None
        if (tensor.dtype, tensor.shape) != ("F32", (min(head_dim // 2, _MAX_ROPE_PAIRS),)):
            raise StartupError(
                f"{self.origin} has rope_freqs as {tensor.dtype} {list(tensor.shape)}, but heads of {head_dim} "
                f"dimensions need F32 [{head_dim // 2}]. Convert the model again."
            )
        return self.store.floats(tensor)

    def check_types(self) -> None:
        if self.unsupported:
            kinds = sorted(set(self.unsupported.values()))
            raise StartupError(
                f"{self.origin} has tensors of the type{'s' * (len(kinds) > 1)} {', '.join(kinds[:16])}, such as "
                f"{next(iter(self.unsupported))!r}. ampflash reads {', '.join(BY_NAME)}: use a file such as Q4_K_M, "
                "IQ4_XS or Q8_0."
            )

    def _part(self, file: str, number: int) -> _General:
        path = self.store.root / file
        if not self.store.has(file):
            advice = f"It is part {number} of the model; finish the download" if is_part(file) else "Check the path"
            raise StartupError(f"{path} is missing. {advice}.")
        general = parse(_General, self.store.header(file).metadata, str(path))
        if general.part + 1 != number:
            raise StartupError(f"{path} holds part {general.part + 1}, not part {number}. Restore the parts' names.")
        return general
