"""Builds ServerOptions from the flags and the environment variables."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ampflash.api.options import ServerOptions
from ampflash.api.tls import Tls
from ampflash.errors import StartupError


def server_options(given: Mapping[str, Any], model: str) -> ServerOptions:
    """Builds the server's options. Refuses empty flag values, which usually come from unset shell variables.

    If accepted, an empty --api-key would turn authentication off, and an empty --host would listen on all addresses.
    """
    # Docker Compose files often pass VLLM_API_KEY as an empty string. That counts as unset.
    variable = os.environ.get("VLLM_API_KEY")
    settings: dict[str, Any] = {
        "host": os.environ.get("AMPFLASH_HOST") or ServerOptions.host,
        "served_model_name": [model],
        "api_key": [variable] if variable else [],
    } | {field.name: given[field.name] for field in fields(ServerOptions) if field.name in given}
    # HTTP strips the whitespace around a header's value, so strip the keys too. Otherwise a key with a trailing newline
    # could never match.
    settings["api_key"] = [key.strip() for key in settings["api_key"]]
    options = ServerOptions(**settings)
    if not all(options.api_key):
        source = "--api-key" if "api_key" in given else "VLLM_API_KEY"
        raise StartupError(f"{source} holds an empty key. Give it a key, or leave it out.")
    if not options.host:
        raise StartupError("--host is empty. Pass 0.0.0.0 to let other machines in, or leave it out.")
    if not all(options.served_model_name):
        raise StartupError("--served-model-name holds an empty name. Give it a name, or leave it out.")
    if not 0 <= options.port < 2**16:
        raise StartupError(f"--port must be from 0 to 65535, not {options.port}.")
    if options.max_num_queued_reqs < 1:
        raise StartupError(f"--max-num-queued-reqs must be at least 1, not {options.max_num_queued_reqs}.")
    if not options.shutdown_timeout >= 0:
        raise StartupError(f"--shutdown-timeout must be 0 or more seconds, not {options.shutdown_timeout}.")
    Tls(options)  # to report a bad certificate before the model loads
    return options
