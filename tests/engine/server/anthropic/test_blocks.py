"""Every content block that Anthropic's SDK can send, and the tools that blocks add and remove."""

from anthropic.types.beta import BetaContentBlockParam
from sdk_support import members
from served import MESSAGES, PARAMETERS, user

STOCK = {"name": "stock", "description": "Count a part", "input_schema": PARAMETERS, "defer_loading": True}
FIND = {"name": "find", "description": "Find a tool", "input_schema": {"type": "object"}}
REFERENCE = {"type": "tool_reference", "tool_name": "stock"}


def prompt(server, *turns, tools=(FIND, STOCK), **fields):
    messages = [*user("Hi"), *turns]
    server.anthropic.beta.messages.create(model="m", max_tokens=1, messages=messages, tools=tools, **fields)
    return server.script.prompt


def change(kind, **tool):
    tool = tool or {"type": "tool_reference", "name": "stock"}
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


def test_each_block_is_served_unless_it_is_an_attachment(scripted):
    server, refused = scripted(), {}
    for block in [*members(BetaContentBlockParam), {"type": "hologram"}]:
        role = "user" if block["type"] == "tool_result" else "assistant"
        messages = [*user("Hi"), {"role": role, "content": [block]}, *user("Go on.")]
        response = server.http.post(MESSAGES, json={"messages": messages, "max_tokens": 1})
        if response.status_code != 200:
            refused[block["type"]] = response.json()["error"]["message"]
    assert refused.keys() == {"image", "document", "container_upload"}, refused
    assert "is the assistant's" in refused.pop("image")
    assert all("takes only text" in message for message in refused.values())


def test_additions_and_removals_change_the_tools_on_offer(scripted):
    server, added = scripted(), change("tool_addition")
    assert "Count a part" not in prompt(server)
    assert "Count a part" in prompt(server, added)
    assert "Count a part" not in prompt(server, added, change("tool_removal"))
    defined = change("tool_addition", type="tool_definition", definition=STOCK)
    assert "Count a part" in prompt(server, defined, tools=[FIND])


def test_a_reference_loads_its_tool_and_names_it(scripted):
    server, use = scripted(), {"type": "tool_use", "id": "c1", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [REFERENCE]}
    found = {"type": "tool_search_tool_search_result", "tool_references": [REFERENCE]}
    hosted = [
        use | {"type": "server_tool_use"},
        result | {"type": "tool_search_tool_result", "content": found},
    ]
    for turns in (
        [{"role": "assistant", "content": [use]}, *user([result])],
        [{"role": "assistant", "content": hosted}, *user("Go on.")],
    ):
        text = prompt(server, *turns)
        assert "Count a part" in text and "tool\nThe tool stock is now available." in text


def test_a_system_turn_sets_the_effort_or_lasts_until_the_user_speaks(scripted):
    server, thinks = scripted("three efforts"), {"thinking": {"type": "adaptive"}}
    lower = {"role": "system", "output_config": {"effort": "low"}}
    assert prompt(server, lower, output_config={"effort": "max"}, **thinks).startswith("Effort: low.")
    note = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert "Hurry." in prompt(server, note)
    assert "Hurry." not in prompt(server, note, {"role": "assistant", "content": "Yes."}, *user("And?"))


def test_a_compaction_stands_for_the_turns_before_it(scripted):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "They met."}]}
    text = prompt(scripted(), summary, *user("And?"), system="Be brief.", tools=[])
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nThey met.\nAnd?")
