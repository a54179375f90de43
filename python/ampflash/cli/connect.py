"""`ampflash connect`: prints the settings that point a client at a server."""

import sys
from collections.abc import Sequence
from contextlib import closing

from pydantic import Field, PositiveInt

from ampflash.cli.client_settings import CLIENTS, KEY_VARIABLE, Served
from ampflash.cli.parser import Parser
from ampflash.cli.remote_flags import add_remote_flags, remote_of
from ampflash.errors import Error
from ampflash.schema import Schema
from ampflash.terminal.connection import Connection


class _Model(Schema):
    id: str
    max_model_len: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    input_modalities: tuple[str, ...] = ()


class _Models(Schema):
    data: list[_Model] = Field(min_length=1)


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="ampflash connect",
        usage="%(prog)s CLIENT [flags]",
        description="Asks a running server for its model and limits, and prints a client's settings for it, ready to "
        "paste. No file is changed, and the API key is not printed.",
    )
    parser.add_argument("client", choices=CLIENTS, metavar="CLIENT", help=", ".join(CLIENTS))
    add_remote_flags(parser)
    given = parser.read(arguments)
    served = ask_server(*remote_of(given))
    settings = CLIENTS[given["client"]](served)
    print(settings.text, flush=True)
    key_note = f" The API key is read from {KEY_VARIABLE}, so export that first." if served.needs_key else ""
    print(f"\n{settings.instructions}{key_note}", file=sys.stderr)


def ask_server(url: str, api_key: str | None, model_name: str | None = None) -> Served:
    with closing(Connection(url, api_key)) as connection:
        models = {model.id: model for model in connection.get("models", _Models).data}
    if unfit := [name for name in models if not name.isprintable()]:
        raise Error(f"The model's name {unfit[0]!r} cannot be pasted. Start the server with --served-model-name.")
    if (model := models.get(model_name or next(iter(models)))) is None:
        raise Error(f"{connection.name} has no model {model_name}. Pass one of {', '.join(models)} as --model-name.")
    if model.max_model_len is None:
        raise Error(f"{connection.name} does not tell its context. Pass the --url of an ampflash server itself.")
    return Served(
        url=str(connection.url).rstrip("/"),
        names=tuple(dict.fromkeys([model.id, *models])),
        context=model.max_model_len,
        output_cap=model.max_output_tokens,
        takes_images="image" in model.input_modalities,
        needs_key=bool(api_key),
    )
