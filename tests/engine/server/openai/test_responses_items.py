"""Every input item that OpenAI's SDK can send, and the tools that items add and remove."""

from openai.types.responses import Response, ResponseInputItemParam, ToolParam
from sdk_support import members
from served import FUNCTION, RESPONSES, call, user

STOCK = {"type": "function", **FUNCTION}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {}}}}


def prompt(server, *items, **fields):
    server.openai.responses.create(model="m", input=[*user("Hi"), *items], **fields)
    return server.script.prompt


def test_each_item_and_tool_is_served_unless_it_needs_stored_state(scripted):
    server, refused = scripted(), {}
    for item in [*members(ResponseInputItemParam), {"type": "hologram"}]:
        response = server.http.post(RESPONSES, json={"input": [*user("Hi"), item], "max_output_tokens": 1})
        if response.status_code != 200:
            refused[item["type"]] = response.json()["error"]["message"]
    assert refused.keys() == {"item_reference", "compaction_trigger"}, refused
    assert all(f"does not support {kind}" in message for kind, message in refused.items())
    for tool in members(ToolParam):
        server.post(RESPONSES, input="Hi", tools=[tool], max_output_tokens=1)


def test_a_tool_search_makes_a_round_trip(scripted):
    server = scripted()
    server.script.say(call(query="parts").replace("stock", "tool_search"))
    (search,) = Response.model_validate(server.post(RESPONSES, input="Hi", tools=[SEARCH])).output
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"query": "parts"},
    )
    server.script.say(call(sku="A7"))
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [STOCK]}
    items = [*user("Hi"), search.to_dict(), found]
    with server.openai.responses.stream(model="m", input=items, tools=[SEARCH]) as stream:
        assert stream.get_final_response().output[0].name == "stock"
    assert FUNCTION["description"] in server.script.prompt and '{"query": "parts"}' in server.script.prompt


def test_an_update_sets_the_effort_the_format_and_the_tools(scripted):
    server, update = scripted("three efforts"), {"type": "configuration_update"}
    lower = update | {"reasoning": {"effort": "low"}}
    assert prompt(server, lower, reasoning={"effort": "high"}).startswith("Effort: low.")
    added = update | {"tools": {"add": [{"definition": STOCK}]}}
    removed = update | {"tools": {"remove": [{"type": "function", "name": "stock"}]}}
    assert "stock" in prompt(server, added) and "stock" not in prompt(server, added, removed)
    assert "stock" not in prompt(server, update | {"tools": {"replace": []}}, tools=[STOCK])
    bound = update | {"text": {"format": {"type": "json_schema", "name": "n", "schema": {"const": 7}}}}
    assert server.openai.responses.create(model="m", input=[*user("Hi"), bound]).output_text.strip() == "7"


def test_the_use_of_one_of_openais_tools_is_shown_as_a_call_and_its_result(scripted):
    used = {"type": "shell_call", "call_id": "c1", "action": {"commands": ["ls"]}}
    text = prompt(scripted(), used, {"type": "shell_call_output", "call_id": "c1", "output": "a.txt"})
    assert (
        '{"name": "shell", "arguments": {"action": {"commands": ["ls"]}}}' in text and "tool\na.txt" in text
    )
