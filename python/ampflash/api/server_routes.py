"""The routes that concern the server itself, and take no prompt: health, metrics, models and the prefix cache."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from ampflash.api import admission
from ampflash.api.metrics import Metrics
from ampflash.api.options import ServerOptions
from ampflash.generation.generator import Generator
from ampflash.version import installed_version


def add_server_routes(app: FastAPI, generator: Generator, options: ServerOptions) -> None:
    runner, names = generator.runner, options.served_model_name
    metrics = Metrics(runner, names[0])
    generator.observers.append(metrics.record)
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ampflash",
        "root": runner.spec.target.checkpoint.source,
        "parent": None,
        "max_model_len": generator.prompts.context,
        "max_output_tokens": generator.max_output_tokens,
        "input_modalities": ["text", "image"] if runner.spec.vision else ["text"],
    }

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "HEAD", "POST"])
    async def health() -> Response:
        return Response(status_code=503 if runner.failure else 200)

    @app.get("/version")
    def version() -> Response:
        return JSONResponse({"version": installed_version() or "unknown"})

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models(request: Request) -> Response:
        admission.check_key(request, options.api_key)
        return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        admission.check_key(request, options.api_key)
        return JSONResponse({"id": admission.served_name({"model": name}, names), **card})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        admission.check_key(request, options.api_key)
        # Running requests would put their prompts back in the cache. So, as in vLLM, the reset fails while there are
        # any, unless it is forced.
        forced = request.query_params.get("reset_running_requests", "").lower() in ("true", "1")
        if success := forced or not runner.unfinished:
            runner.forget_prefixes()
        return JSONResponse({"success": success})
