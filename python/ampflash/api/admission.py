"""What a request must pass before a dialect reads it: the key, the size of its body, and the model's name."""

import secrets
from collections.abc import Sequence

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from ampflash.api.errors import Refusal
from ampflash.schema import Json

MAX_BODY_BYTES = 32 * 2**20


def check_key(request: Request, keys: Sequence[str]) -> None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    # Starlette decodes headers as Latin-1, so encoding them that way gives back the bytes that were sent.
    matches = [secrets.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offered for key in keys]
    if keys and not any(matches):
        raise Refusal(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"The request body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal(400, "The connection closed before the body was complete.") from None
    return bytes(body)


def parse_body(raw: bytes) -> Json:
    try:
        body = from_json(raw.decode("utf-8-sig"), allow_inf_nan=False)  # gives up past 200 levels of nesting
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested more than 200 levels deep")
        raise Refusal(400, f"The request body cannot be read as UTF-8 JSON: {reason}.") from None
    if not isinstance(body, dict):
        raise Refusal(400, "The request body must be a JSON object.")
    return body


def served_name(body: Json, names: Sequence[str]) -> str:
    name = body.get("model") or names[0]
    if name not in names:
        raise Refusal(404, f"The model `{name!s:.200}` does not exist. This server has: {', '.join(names)}.", "model")
    return str(name)
