"""The HTTP routes."""

import re
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ampflash.api import admission, anthropic, chat_completions, completions, responses, tokenization
from ampflash.api.errors import Refusal, StreamedRefusal
from ampflash.api.exchange import Exchange
from ampflash.api.options import ServerOptions
from ampflash.api.origins import OriginPolicy
from ampflash.api.page import add_page
from ampflash.api.sending import ExchangeResponse, while_connected
from ampflash.api.server_routes import add_server_routes
from ampflash.api.sleep_routes import add_sleep_routes
from ampflash.api.unsupported import refuse_unsupported
from ampflash.api.workers import Kind, Workers
from ampflash.errors import Error
from ampflash.generation.generator import Generator
from ampflash.generation.prompts import Prompts
from ampflash.key_scope import API_KEY
from ampflash.schema import Json

# Guesses whether a request body has images, to choose the thread pool that prepares it. The body's size would not tell,
# since a short URL can name an image that is slow to fetch or decode.
_IMAGE_PART = re.compile(rb'"(?:image_url|image)"')

_Dialect = Callable[[Json, str, Prompts], Exchange]
_OPENAI_DIALECTS: dict[str, _Dialect] = {
    "/v1/chat/completions": chat_completions.ChatExchange,
    "/v1/completions": completions.CompletionExchange,
    "/v1/responses": responses.ResponsesExchange,
}


def build_app(generator: Generator, options: ServerOptions, crowded: Callable[[], bool] = lambda: False) -> FastAPI:
    """Builds the app. Its thread pools are in `app.state.workers`, for the caller to close.

    `crowded` returns whether the server is short of file descriptors, in which case POST requests get a 429.
    """
    names = options.served_model_name
    app = FastAPI(
        openapi_url=None,
        exception_handlers={Error: _refuse, HTTPException: _refuse_route},
        root_path=options.root_path.rstrip("/"),
    )
    app.add_middleware(
        CORSMiddleware,
        allow_origins=["*"],
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )
    # Middleware added last runs first. OriginCheck thus rejects disallowed origins before they reach the CORS
    # middleware, which can therefore allow "*".
    app.add_middleware(admission.OriginCheck, OriginPolicy(options))
    app.state.workers = workers = Workers()
    limit = admission.ReplyLimit(options.max_num_queued_reqs)
    add_page(app)
    add_server_routes(app, generator, options)
    add_sleep_routes(app, generator.runner.sleeper, options, workers)

    def post(path: str, answer: Callable[[Json, str], Response], *, generates: bool = False) -> None:
        """Adds a POST route. With `generates`, the route refuses requests while the queue of replies is full.

        `answer` can be slow, so it runs on a worker thread. It gets the parsed body and the model's name.
        """

        def admit(raw: bytes) -> Response:
            body = admission.parse_body(raw)
            return answer(body, admission.served_name(body, names))

        @app.post(path)
        async def route(request: Request) -> Response:
            API_KEY.set(admission.check_key(request, options.api_key))
            # Read the whole body first, because a client that is still sending would not see a 429 raised below.
            raw = await admission.read_body(request)
            if crowded():
                raise Refusal(429, "The server has too many open connections. Try again later.")
            if generates:
                # If the queue is full, refuse now, before the cost of tokenizing. The limit is checked again later,
                # once the request's number of replies is known.
                limit.check(1)
            kind: Kind = "images" if _IMAGE_PART.search(raw) else "text"
            return await while_connected(request.receive, workers.run(kind, len(raw), partial(admit, raw)))

    def generating(dialect: _Dialect) -> Callable[[Json, str], Response]:
        def answer(body: Json, model: str) -> Response:
            refuse_unsupported(body)
            try:
                exchange = dialect(_with_flags(body, options), model, generator.prompts)
                return ExchangeResponse(exchange, generator, workers, limit)
            except StreamedRefusal as refusal:
                return Response(refusal.events, media_type="text/event-stream")

        return answer

    def rendering(dialect: _Dialect) -> Callable[[Json, str], Response]:
        return lambda body, model: JSONResponse(tokenization.rendered(dialect(body, model, generator.prompts)))

    for path, dialect in _OPENAI_DIALECTS.items():
        post(path, generating(dialect), generates=True)
        post(f"{path}/render", rendering(dialect))
    post("/v1/messages", generating(anthropic.MessagesExchange), generates=True)
    post("/v1/messages/count_tokens", lambda body, _: JSONResponse(anthropic.count_tokens(body, generator.prompts)))
    post("/v1/responses/input_tokens", lambda body, _: JSONResponse(responses.count_tokens(body, generator.prompts)))
    post("/tokenize", lambda body, _: JSONResponse(tokenization.tokenize(body, generator.prompts)))
    post("/detokenize", lambda body, _: JSONResponse(tokenization.detokenize(body, generator.prompts)))
    return app


def _with_flags(body: Json, options: ServerOptions) -> Json:
    """Applies --return-tokens-as-token-ids and --enable-force-include-usage, by setting fields of the request."""
    if options.return_tokens_as_token_ids and body.get("return_tokens_as_token_ids") is None:
        body = body | {"return_tokens_as_token_ids": True}
    if options.enable_force_include_usage:
        body = body | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    return body


async def _refuse(request: Request, error: Error) -> Response:
    return Refusal.of(error).response(request.url.path)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    response = await _refuse(
        request, Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    )
    response.headers.update(error.headers or {})
    return response
