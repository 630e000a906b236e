"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..errors import Error, brief
from ..service.service import Service
from .anthropic.messages import CountExchange, MessageExchange
from .endpoint import Exchange
from .failures import NoRoute, WrongMethod, route_path, speaks_anthropic
from .guards import HEALTH_PATHS, Guards
from .handler import Desk
from .metrics import CONTENT_TYPE
from .openai.chat_completions import ChatExchange
from .openai.completions import CompletionExchange
from .openai.responses import ResponseExchange
from .openai.tokenize import DetokenizeExchange, TokenizeExchange
from .plan_report import memory_report
from .policy import Policy
from .wire import Deferred, Json, error_response, json_response

EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponseExchange,
    "/v1/messages": MessageExchange,
    "/v1/messages/count_tokens": CountExchange,
    "/tokenize": TokenizeExchange,
    "/detokenize": DetokenizeExchange,
}


def build_app(service: Service, policy: Policy) -> FastAPI:
    app, desk = FastAPI(title="snugllm", openapi_url=None), Desk(service, policy)
    app.add_middleware(Guards, policy=policy)

    @app.exception_handler(Error)
    async def explain(request: Request, error: Error) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def explain_routing(request: Request, error: HTTPException) -> Response:
        kind = WrongMethod if error.status_code == 405 else NoRoute
        found = f"{error.detail}: {request.method} {brief(route_path(request.scope))}."
        fix = f"This server has GET /health, /v1/models, /metrics and /plan, and POST {', '.join(EXCHANGES)}."
        response = error_response(kind(found, fix), request.scope)
        response.headers.update(error.headers or {})
        return response

    def handler(kind: type[Exchange]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            return Deferred(partial(desk.handle, kind, request))

        return handle

    for path, kind in EXCHANGES.items():
        app.post(path)(handler(kind))
    _add_models(app, desk)
    _add_status(app, desk)
    return app


def _add_models(app: FastAPI, desk: Desk) -> None:
    created = int(time.time())

    def card(name: str, request: Request) -> Json:
        context = desk.service.plan.max_model_len
        if speaks_anthropic(request.scope):
            facts = {"created_at": datetime.fromtimestamp(created, UTC).isoformat(), "lifecycle": "active"}
            return {"id": name, "type": "model", "display_name": name, "max_input_tokens": context, **facts}
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "snugllm",
            "max_model_len": context,
        }

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models(request: Request) -> Response:
        cards = [card(name, request) for name in desk.names]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return json_response(card(desk.served(name), request))


def _add_status(app: FastAPI, desk: Desk) -> None:
    async def health() -> Response:
        desk.service.check_ready()
        return json_response({"status": "ok"})

    for path in HEALTH_PATHS:
        app.api_route(path, methods=["GET", "HEAD", "POST"])(health)

    @app.get("/version")
    async def our_version() -> Response:
        return json_response({"version": version("snugllm")})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(desk.metrics.text(), media_type=CONTENT_TYPE)

    @app.get("/plan")
    async def plan() -> Response:
        return json_response(await asyncio.to_thread(memory_report, desk.service))
