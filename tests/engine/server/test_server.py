"""A real model, through OpenAI's and Anthropic's own clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version
from typing import Literal

import openai
import psutil
import pytest
import transformers
from pydantic import BaseModel
from served import CHAT, COMPLETIONS, user

from snugllm import Settings
from snugllm.engine.server.app import build_app
from snugllm.engine.server.policy import Policy
from snugllm.engine.server.slot import ModelSlot
from snugllm.engine.service.startup import prepare
from support import REAL_MODEL, their_logits

QUESTION = user("What is the capital of France?")
ASK = {"model": "m", "messages": QUESTION, "temperature": 0}


class Capital(BaseModel):
    city: Literal["Rome", "Paris"]


def test_models_are_listed_and_found(real):
    assert [(model.id, model.max_model_len) for model in real.openai.models.list()] == [
        ("m", 1024),
        ("other", 1024),
    ]
    assert real.openai.models.retrieve("OTHER").id == real.anthropic.models.retrieve("other").id == "other"
    with pytest.raises(openai.NotFoundError, match="Ask for m or other"):
        real.openai.chat.completions.create(**ASK | {"model": "gpt-4"})
    assert real.http.get("/version").json() == {"version": version("snugllm")}


def test_every_protocol_gives_the_same_answer_streamed_or_whole(real):
    whole = real.openai.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
    [choice] = type(whole).model_validate(whole.to_dict()).choices
    text, scores = choice.message.content, choice.logprobs.content
    assert "Paris" in text and choice.finish_reason == "stop" and len(scores) == whole.usage.completion_tokens
    assert b"".join(bytes(entry.bytes) for entry in scores[:-1]).decode() == text
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in scores)

    options = {"n": 2, "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    with real.openai.chat.completions.stream(**ASK, **options) as stream:
        rebuilt = stream.get_final_completion()
    assert [(each.message.content, each.logprobs.content) for each in rebuilt.choices] == [(text, scores)] * 2
    assert rebuilt.usage.prompt_tokens_details.cached_tokens == 32
    with real.openai.responses.stream(model="m", input=QUESTION, temperature=0) as stream:
        assert stream.get_final_response().output_text == text
    with real.anthropic.messages.stream(
        model="m", messages=QUESTION, max_tokens=50, extra_body={"temperature": 0}
    ) as stream:
        assert "".join(stream.text_stream) == text


def test_the_sdks_parse_structured_output(real):
    expected = Capital(city="Paris")
    assert (
        real.openai.chat.completions.parse(**ASK, response_format=Capital).choices[0].message.parsed
        == expected
    )
    response = real.openai.responses.parse(model="m", input=QUESTION, temperature=0, text_format=Capital)
    message = real.anthropic.messages.parse(
        model="m", messages=QUESTION, max_tokens=50, output_format=Capital, extra_body={"temperature": 0}
    )
    assert response.output_parsed == message.parsed_output == expected


def test_the_sdks_parse_a_required_call(real):
    tools, fields = (
        [openai.pydantic_function_tool(Capital)],
        {"tool_choice": "required", "parallel_tool_calls": False},
    )
    with real.openai.chat.completions.stream(**ASK, tools=tools, **fields) as stream:
        [choice] = stream.get_final_completion().choices
    assert (
        isinstance(choice.message.tool_calls[0].function.parsed_arguments, Capital)
        and choice.finish_reason == "tool_calls"
    )
    response = real.openai.responses.parse(model="m", input=QUESTION, temperature=0, tools=tools, **fields)
    assert isinstance(response.output[0].parsed_arguments, Capital)
    tool = {"name": "Capital", "input_schema": Capital.model_json_schema()}
    named = {
        "tools": [tool],
        "tool_choice": {"type": "tool", "name": "Capital"},
        "extra_body": {"temperature": 0},
    }
    with real.anthropic.messages.stream(model="m", messages=QUESTION, max_tokens=50, **named) as stream:
        message = stream.get_final_message()
    assert Capital.model_validate(message.content[0].input) and message.stop_reason == "tool_use"


def test_choices_differ_and_a_seed_repeats_them(real):
    options = {"model": "m", "prompt": ["Once", "Twice"], "n": 2, "seed": 1, "max_tokens": 6}
    first, second = (
        [choice.text for choice in real.openai.completions.create(**options).choices] for _ in range(2)
    )
    assert first == second and len(set(first)) == 4


def test_completions_take_text_or_ids_and_echo_them_with_logprobs(real):
    options = {"model": "m", "temperature": 0, "logprobs": 2, "echo": True, "max_tokens": 6}
    options["extra_body"] = {"return_token_ids": True}
    [choice] = real.openai.completions.create(prompt="1, 2, 3,", **options).choices
    assert choice.text == "1, 2, 3, 4, 5," == "".join(choice.logprobs.tokens)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text[offset:].startswith(token)
    stream = real.openai.completions.create(prompt=choice.prompt_token_ids, stream=True, **options)
    chunks = [chunk.choices[0] for chunk in stream]
    assert [token for chunk in chunks for token in chunk.token_ids] == choice.token_ids
    for name, values in choice.logprobs:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values


def test_an_echoed_prompt_is_scored_as_transformers_scores_it(babbling, scripted_folder):
    body = {"prompt": "aé b", "echo": True, "logprobs": 0, "max_tokens": 0, "return_token_ids": True}
    reply = babbling.post(COMPLETIONS, **body)
    [choice] = reply["choices"]
    ids, scores = choice["prompt_token_ids"], choice["logprobs"]
    expected = their_logits(scripted_folder("json"), ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-4)
    assert scores["tokens"] == ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert scores["text_offset"] == [0, 0, 1, 2, 2, 3]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "aé b",
        "length",
        0,
    )
    bare = babbling.post(COMPLETIONS, **body, add_special_tokens=False)["choices"][0]
    assert bare["prompt_token_ids"] == ids[1:]


def test_an_answer_does_not_depend_on_what_else_is_running(real):
    def ask(seed):
        body = {"prompt": "Once upon a time" * (seed + 1), "seed": seed, "logprobs": 1, "max_tokens": 8}
        return real.post(COMPLETIONS, **body)["choices"][0]["logprobs"]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12)))[::5] == [ask(seed) for seed in range(0, 12, 5)]


def test_tokens_are_those_of_transformers(real):
    theirs, text = transformers.AutoTokenizer.from_pretrained(REAL_MODEL), "Hi 🦩<|im_end|> there"
    reply = real.post("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (
        ids := theirs.encode(text),
        len(ids),
        1024,
    )
    assert reply["token_strs"][-2:] == ["<|im_end|>", " there"]
    assert real.post("/detokenize", tokens=ids) == {"prompt": text}
    for fields in ({}, {"add_generation_prompt": False}):
        expected = theirs.apply_chat_template(QUESTION, **{"add_generation_prompt": True} | fields)
        assert real.post("/tokenize", messages=QUESTION, **fields)["tokens"] == expected["input_ids"]
    for body in ({"prompt": "a" * 90_000}, {"messages": user("a" * 90_000)}, {"prompt": "1" * 30_000}):
        assert real.post("/tokenize", 400, **body)["error"]["code"] == "context_length_exceeded"


def test_metrics_and_the_plan_tell_what_happened(scripted):
    server = scripted()
    usages = [server.post(CHAT, messages=QUESTION, max_tokens=limit)["usage"] for limit in (2, 50)]
    server.post(CHAT, 400)
    metrics = server.metrics()
    assert metrics["vllm:prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert metrics["vllm:prefix_cache_hits_total"] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert (metrics["vllm:generation_tokens_total"], metrics["vllm:inter_token_latency_seconds_count"]) == (
        8,
        6,
    )
    for name in (
        "vllm:request_success_total stop",
        "vllm:request_success_total length",
        "snugllm:request_failure_total 400",
    ):
        assert metrics[name] == 1
    report = server.http.get("/plan").json()
    assert (
        report["plan"]["total_bytes"] == metrics["snugllm:planned_bytes"] == server.service.plan.total_bytes
    )
    assert report["measured"]["total_bytes"] == pytest.approx(psutil.Process().memory_info().rss, rel=0.05)
    assert server.serve(server.service).metrics()["vllm:time_to_first_token_seconds_count"] == 0


def test_health_is_200_only_while_ready(server, tiny):
    prepared = prepare(Settings(tiny), "serve")
    slot = ModelSlot(prepared.frontend.plan)
    server.app = build_app(slot, Policy(model_names="m"))
    assert server.http.get("/health").status_code == 503
    server.post(COMPLETIONS, 503, prompt="a")
    assert server.metrics()["vllm:num_requests_running"] == 0
    with closing(prepared.load()) as slot.service:
        assert server.http.get("/health").status_code == server.http.post("/ping").status_code == 200
    assert server.http.get("/health").status_code == 503
