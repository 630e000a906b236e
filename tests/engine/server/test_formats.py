"""gpt-oss's and GLM's formats on each protocol, whole and streamed, through the real SDKs."""

import json

import pytest
from served import FUNCTION, PARAMETERS, TOOL, user
from typer.testing import CliRunner

from snugllm import Engine, Settings
from snugllm.cli.main import app
from snugllm.engine.service import startup

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
GLM_CALL = "<arg_key>sku</arg_key><arg_value>007</arg_value><arg_key>bin</arg_key><arg_value>3</arg_value>"
ARGUMENTS = {"sku": "007", "bin": 3}
CALLS = {
    "harmony": f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>commentary "
    f"to=functions.stock <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}<|call|>Never.",
    "glm": f"<think>Hm.</think>Wait.<tool_call>stock{GLM_CALL}</tool_call>",
}
ANSWERS = {
    "harmony": f"{THOUGHT}<|channel|>final<|message|>Four.<|return|>Never.",
    "glm": "<think>Hm.</think>Four.",
}
HISTORY = {
    "harmony": f"analysis<|message|>Hm.\n\nWait.{NEXT} to=functions.stock<|channel|>commentary json"
    f"<|message|>{json.dumps(ARGUMENTS)}<|call|><|start|>functions.stock to=assistant",
    "glm": f"<think>Hm.</think>Wait.<tool_call>stock{GLM_CALL}</tool_call>",
}


def chat(server, history, stream, effort):
    """Each protocol returns the reasoning, text and calls, and adds them and results to the history."""
    fields = {"model": "m", "messages": history, "tools": [TOOL], "reasoning_effort": effort}
    if stream:
        with server.openai.chat.completions.stream(**fields) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = server.openai.chat.completions.create(**fields).choices
    message, calls = choice.message, choice.message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    history += [
        message.model_dump(),
        *({"role": "tool", "tool_call_id": c.id, "content": "4"} for c in calls),
    ]
    return message.reasoning, message.content, [json.loads(c.function.arguments) for c in calls]


def responses(server, history, stream, effort):
    fields = {"model": "m", "input": history, "tools": [{"type": "function", **FUNCTION}]}
    if stream:
        with server.openai.responses.stream(**fields, reasoning={"effort": effort}) as events:
            response = events.get_final_response()
    else:
        response = server.openai.responses.create(**fields, reasoning={"effort": effort})
    calls = [item for item in response.output if item.type == "function_call"]
    history += [item.model_dump() for item in response.output]
    history += [{"type": "function_call_output", "call_id": c.call_id, "output": "4"} for c in calls]
    return response.output[0].content[0].text, response.output_text, [json.loads(c.arguments) for c in calls]


def messages(server, history, stream, effort):
    fields = {"model": "m", "max_tokens": 400, "messages": history, "thinking": {"type": "adaptive"}}
    fields |= {"tools": [{"name": "stock", "input_schema": PARAMETERS}], "output_config": {"effort": effort}}
    if stream:
        with server.anthropic.messages.stream(**fields) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**fields)
    thought, text, *calls = message.content
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    history.append({"role": "assistant", "content": message.content})
    history += [user([{"type": "tool_result", "tool_use_id": c.id, "content": "4"}])[0] for c in calls]
    return thought.thinking, text.text, [c.input for c in calls]


@pytest.mark.parametrize("name", CALLS)
def test_an_agent_reasons_calls_a_tool_and_answers(scripted, name):
    server = scripted(name)
    for ask in (chat, responses, messages):
        for stream in (False, True):
            history = user("Count 007.")
            server.script.say(CALLS[name])
            assert ask(server, history, stream, "low") == ("Hm.", "Wait.", [ARGUMENTS])
            server.script.say(ANSWERS[name])
            assert ask(server, history, stream, "low") == ("Hm.", "Four.", [])
            assert HISTORY[name] in server.script.prompt
            ask(server, history + user("Thanks."), stream, "low")
            assert "Four." in server.script.prompt
            assert name != "harmony" or "Hm." not in server.script.prompt


def test_each_protocols_effort_is_one_of_the_three_that_gpt_oss_knows(scripted):
    server = scripted("harmony")
    server.script.say(ANSWERS["harmony"])
    for ask in (chat, responses, messages):
        for effort, shown in {"none": "low", "low": "low", "medium": "medium", "max": "high"}.items():
            ask(server, user("Hi"), False, effort)
            assert f"Reasoning: {shown}\n" in server.script.prompt


def test_the_python_api_splits_harmonys_reasoning_off(scripted, scripted_folder, monkeypatch):
    service = scripted("harmony").service
    service.loop.runner.say(ANSWERS["harmony"])
    monkeypatch.setattr(startup.PreparedGenerator, "load", lambda _: service)
    with Engine(Settings(scripted_folder("harmony"), max_model_len=512)) as engine:
        deltas = list(engine.chat(user("Hi")))
    assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == ("Hm.", "Four.")


def test_llm_chat_prints_harmonys_reasoning_apart(scripted, scripted_folder, monkeypatch):
    service = scripted("harmony").service
    service.loop.runner.say(ANSWERS["harmony"])
    monkeypatch.setattr(startup.PreparedGenerator, "load", lambda _: service)
    monkeypatch.setattr("snugllm.cli.launch.gc.freeze", lambda: None)
    monkeypatch.setattr("snugllm.cli.chat.reading.piped_text", str)
    done = CliRunner().invoke(app, ["chat", str(scripted_folder("harmony")), "-p", "Hi", "--no-save"])
    assert done.stdout == "Four.\n" and "Hm." in done.stderr
