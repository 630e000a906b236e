"""Bodies drawn from the routes' own schemas, valid and then damaged: none may get a 5xx."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from served import CHAT, COMPLETIONS, FUNCTION, MESSAGES, PARAMETERS, RESPONSES, TOOL, events_of, user

from snugllm.engine.server.app import ENDPOINTS

SEEDED = settings(suppress_health_check=list(HealthCheck), max_examples=60)
CALL = {"id": "c", "function": {"name": "stock", "arguments": "{}"}}
TURNS = [
    *user([{"type": "text", "text": "a"}]),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "4"},
]
BLOCKS = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "stock", "input": {"bin": 1}}]},
    *user([{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "4"}]}]),
]
ITEMS = [
    {"type": "function_call", "call_id": "c", "name": "stock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "4"},
]
SCHEMA = {"type": "json_schema", "schema": PARAMETERS}
ANTHROPIC = {"messages": user("a") + BLOCKS, "tools": [{"name": "stock", "input_schema": {}}]}
VALID = {
    CHAT: {
        "messages": TURNS,
        "tools": [{"function": {"name": "stock"}}],
        "guided_json": PARAMETERS,
        "max_tokens": 3,
    },
    COMPLETIONS: {"prompt": [[9, 9], "a"], "echo": True, "logprobs": 1, "max_tokens": 3},
    RESPONSES: {
        "input": user("a") + ITEMS,
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": SCHEMA},
        "max_output_tokens": 3,
    },
    MESSAGES: ANTHROPIC | {"tool_choice": {"type": "any"}, "max_tokens": 3},
    f"{MESSAGES}/count_tokens": ANTHROPIC,
    "/tokenize": {"messages": TURNS, "tools": [TOOL]},
    "/detokenize": {"tokens": [9, 200]},
    "/v1/embeddings": {"input": ["red", "green"], "dimensions": 4},
    "/v1/rerank": {"query": "red", "documents": ["a", {"text": "b"}]},
    "/v1/score": {"text_1": "red", "text_2": ["a", "b"]},
}
# The first takes a form, and the others are further names of a route.
JSON_ROUTES = sorted(ENDPOINTS.keys() - {"/v1/audio/transcriptions", "/rerank", "/v2/rerank", "/score"})
ODD = st.sampled_from(
    [None, True, -1, 0, 2**70, 1e308, 0.5, "", "text", "\0", "\ud800", [], [[]], [None], {}, {"type": {}}]
)


def field_values(route):
    """For each field, the values that its schema allows."""
    schema = ENDPOINTS[route].body_type.model_json_schema()

    def bounded(node):
        """Unknown keys are ignored, and drawing them would take most of the time."""
        if "$ref" in node:
            return bounded(schema["$defs"][node["$ref"].rpartition("/")[2]])
        node = {key: value for key, value in node.items() if key not in ("default", "discriminator")}
        if "properties" in node:
            properties = {name: bounded(each) for name, each in node["properties"].items()}
            return node | {"properties": properties, "additionalProperties": False}
        if "items" in node:
            return node | {"items": bounded(node["items"]), "maxItems": 2}
        members = node.get("anyOf") or node.get("oneOf")
        return {"anyOf": list(map(bounded, members))} if members else node | {"maxProperties": 2}

    return {
        name: st.deferred(lambda each=each: from_schema(bounded(each)))
        for name, each in schema["properties"].items()
    }


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def check(server, route, body):
    response = server.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), response.text
    streamed = response.headers["content-type"] == "text/event-stream"
    for answer in events_of(response.text) if streamed else [response.json()]:
        error = answer != "[DONE]" and answer.get("error")
        assert not error or error["type"] in ("invalid_request_error", "not_found_error")


@pytest.mark.parametrize("route", JSON_ROUTES)
def test_no_body_gets_a_5xx(server, tiny_engine, pooling_engines, route):
    task = {"embeddings": "embed", "rerank": "score", "score": "score"}.get(route.rpartition("/")[2])
    server.serve(pooling_engines.get(task, tiny_engine)._loaded).post(route, **VALID[route])
    values = field_values(route)

    @SEEDED
    @given(st.data())
    def by_schema(data):
        names = data.draw(st.lists(st.sampled_from(sorted(values)), min_size=1, max_size=3))
        check(server, route, VALID[route] | {name: data.draw(values[name]) for name in names})

    @SEEDED
    @given(st.sampled_from([*places(VALID[route]), *((name,) for name in values)][1:]), ODD, st.booleans())
    def damaged(path, value, stream):
        body = node = json.loads(json.dumps(VALID[route] | {"stream": stream}))
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
        check(server, route, body)

    by_schema()
    damaged()


def test_no_method_or_path_gets_a_5xx(babbling):
    for route in babbling.app.routes:
        for method in ("GET", "HEAD", "POST", "PUT", "OPTIONS"):
            path = route.path.replace("{name:path}", "%00%ff/a")
            assert babbling.http.request(method, f"{path}?a=%ff").status_code in (200, 400, 404, 405)
    assert CHAT in babbling.http.get("/chat").json()["error"]["message"]
    assert babbling.http.get(CHAT).headers["allow"] == "POST"
