"""vLLM's routes for sleep mode, with its parameters and replies."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ampflash.api import admission
from ampflash.api.options import ServerOptions
from ampflash.api.workers import Workers
from ampflash.engine.sleep import Sleeper

_LEVELS = ("0", "1", "2")


def add_sleep_routes(app: FastAPI, sleeper: Sleeper, options: ServerOptions, workers: Workers) -> None:
    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        admission.check_key(request, options.api_key)
        # vLLM reads only the query, but llama-swap's vllm-wrapper sends the level in a JSON body.
        raw = await admission.read_body(request)
        given = await workers.run("text", len(raw), partial(admission.parse_body, raw or b"{}"))
        given |= request.query_params
        level: Any = given.get("level", 1)  # `sleeper.sleep` validates it
        work = partial(sleeper.sleep, int(level) if level in _LEVELS else level, given.get("mode", "abort"))
        return JSONResponse({"status": "sleeping", "level": await workers.run("sleep", 0, work)})

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        admission.check_key(request, options.api_key)
        tags = request.query_params.getlist("tags") or None
        is_awake = await workers.run("sleep", 0, partial(sleeper.wake_up, tags))
        return JSONResponse({"status": "awake" if is_awake else "sleeping", "tags": tags})

    @app.get("/is_sleeping")
    async def is_sleeping(request: Request) -> Response:
        admission.check_key(request, options.api_key)
        return JSONResponse({"is_sleeping": sleeper.level is not None})
