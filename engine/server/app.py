"""The routes."""

import asyncio
import hmac
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..errors import Error, ModelNotFound, brief
from ..service import Service
from .openai import ChatExchange, CompletionExchange
from .policy import Policy
from .schemas import Chat, Completion, Generate
from .wire import Json, Unauthorised, body_limit_bytes, error_object, error_response, json_response, read_body


def build_app(service: Service, policy: Policy) -> FastAPI:
    app = FastAPI(title="snugllm", openapi_url=None)

    @app.exception_handler(Error)
    async def explain(_: Request, error: Error) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def explain_routing(request: Request, error: HTTPException) -> Response:
        routes = "GET /health and /v1/models, and POST /v1/chat/completions and /v1/completions"
        message = f"{error.detail}: {request.method} {brief(request.url.path)}. This server has {routes}."
        response = json_response(error_object(message, error.status_code), error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_ready()
        return json_response({"status": "ok"})

    async def authorise(request: Request) -> None:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if policy.api_keys and not (
            scheme.lower() == "bearer"
            and any(
                hmac.compare_digest(offered.strip().encode("latin-1"), key.encode())
                for key in policy.api_keys
            )
        ):
            raise Unauthorised(
                "The API key is missing or wrong.", "Send the header `Authorization: Bearer KEY`."
            )

    names = list(policy.model_names) or [service.plan.model]
    app.include_router(_openai_routes(service, names), prefix="/v1", dependencies=[Depends(authorise)])
    return app


def _openai_routes(service: Service, names: list[str]) -> APIRouter:
    router, created = APIRouter(), int(time.time())
    # Templates and tokenisers run off the event loop, and one at a time, which bounds their memory.
    preparing = ThreadPoolExecutor(1, "snugllm-requests")

    def served(name: str | None) -> str:
        for known in names:
            if not name or name.lower() == known.lower():
                return known
        raise ModelNotFound(f"The model {brief(name)} is not served here.", f"Ask for {' or '.join(names)}.")

    def card(name: str) -> Json:
        facts = {"created": created, "owned_by": "snugllm", "max_model_len": service.plan.max_model_len}
        return {"id": name, "object": "model", **facts}

    async def generate(request: Request, schema: type[Generate], exchange: Any) -> Response:
        service.check_ready()
        body = await read_body(request, schema, body_limit_bytes(service.plan.max_model_len))
        body.refuse_unsupported()
        arguments = (service, served(body.model), body)
        response: Response = (await asyncio.wrap_future(preparing.submit(exchange, *arguments))).response()
        return response

    @router.get("/models")
    @router.get("/models/")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(card(served(name)))

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, Chat, ChatExchange)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, Completion, CompletionExchange)

    return router
