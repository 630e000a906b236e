"""The routes."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..errors import Error, brief
from ..service.catalogue import Catalogue
from .anthropic.messages import CountTokensEndpoint, MessagesEndpoint
from .endpoint import Endpoint
from .failures import NoRoute, WrongMethod, route_path, speaks_anthropic
from .guards import HEALTH_PATHS, Guards
from .handler import RequestHandler
from .metrics import CONTENT_TYPE
from .models import OneModel, Served, SeveralModels
from .openai.chat_completions import ChatCompletionsEndpoint
from .openai.completions import CompletionsEndpoint
from .openai.responses import ResponsesEndpoint
from .openai.tokenize import DetokenizeEndpoint, TokenizeEndpoint
from .openai.transcriptions import TranscriptionsEndpoint
from .policy import Policy
from .pooling.embeddings import EmbeddingsEndpoint
from .pooling.scoring import RerankEndpoint, ScoreEndpoint
from .request_log import RequestLog
from .slot import ModelSlot
from .wire import Deferred, Json, error_response, json_response

ENDPOINTS: dict[str, type[Endpoint]] = {
    "/v1/chat/completions": ChatCompletionsEndpoint,
    "/v1/completions": CompletionsEndpoint,
    "/v1/responses": ResponsesEndpoint,
    "/v1/messages": MessagesEndpoint,
    "/v1/messages/count_tokens": CountTokensEndpoint,
    "/v1/audio/transcriptions": TranscriptionsEndpoint,
    "/v1/embeddings": EmbeddingsEndpoint,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankEndpoint),
    **dict.fromkeys(("/v1/score", "/score"), ScoreEndpoint),
    "/tokenize": TokenizeEndpoint,
    "/detokenize": DetokenizeEndpoint,
}


def build_app(served: ModelSlot | Catalogue, policy: Policy) -> FastAPI:
    models = (
        OneModel(ENDPOINTS, served, policy.model_names)
        if isinstance(served, ModelSlot)
        else SeveralModels(ENDPOINTS, served)
    )
    app, handler = FastAPI(title="snugllm", openapi_url=None), RequestHandler(models, policy)
    app.add_middleware(Guards, policy=policy)
    app.add_middleware(RequestLog, unlogged_paths=HEALTH_PATHS)

    @app.exception_handler(Error)
    async def explain(request: Request, error: Error) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def explain_routing(request: Request, error: HTTPException) -> Response:
        kind = WrongMethod if error.status_code == 405 else NoRoute
        found = f"{error.detail}: {request.method} {brief(route_path(request.scope))}."
        fix = f"This server has GET /health, /v1/models, /metrics and /plan, and POST {', '.join(ENDPOINTS)}."
        response = error_response(kind(found, fix), request.scope)
        response.headers.update(error.headers or {})
        return response

    def add_endpoint(path: str, kind: type[Endpoint]) -> None:
        @app.post(path)
        async def handle(request: Request) -> Response:
            return Deferred(partial(handler.handle, kind, request))

    for path, kind in ENDPOINTS.items():
        add_endpoint(path, kind)
    _add_models(app, handler)
    _add_status(app, handler)
    return app


def _add_models(app: FastAPI, handler: RequestHandler) -> None:
    created = int(time.time())

    def entry(served: Served, request: Request) -> Json:
        name, context = served.name, served.plan and served.plan.max_model_len
        if speaks_anthropic(request.scope):
            facts = {"created_at": datetime.fromtimestamp(created, UTC).isoformat(), "lifecycle": "active"}
            return {"id": name, "type": "model", "display_name": name, "max_input_tokens": context, **facts}
        extras: Json = {"owned_by": "snugllm", "max_model_len": context}
        extras["max_images"] = served.plan and served.plan.capacity.pictures
        extras |= {"loaded": served.service is not None} if isinstance(handler.models, SeveralModels) else {}
        return {"id": name, "object": "model", "created": created, **extras}

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models(request: Request) -> Response:
        entries = [entry(each, request) for each in await asyncio.to_thread(handler.models.offered)]
        return json_response({"object": "list", "data": entries, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return json_response(entry(await asyncio.to_thread(handler.models.describe, name), request))


def _add_status(app: FastAPI, handler: RequestHandler) -> None:
    async def health() -> Response:
        handler.models.check_ready()
        return json_response({"status": "ok"})

    for path in HEALTH_PATHS:
        app.api_route(path, methods=["GET", "HEAD", "POST"])(health)

    @app.get("/version")
    async def our_version() -> Response:
        return json_response({"version": version("snugllm")})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(handler.metrics.text(), media_type=CONTENT_TYPE)

    @app.get("/plan")
    async def plan() -> Response:
        return json_response(await asyncio.to_thread(handler.models.report))
