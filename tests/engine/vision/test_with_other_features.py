"""Pictures together with drafters, quantisation, prompt logprobs and cancelling."""

import base64
import queue
from dataclasses import replace

import openai
import pytest
import torch
from drafted import always_draft, write_head
from seeing import (
    CHATS,
    MOST_TOKENS,
    QUESTION,
    TALL,
    WIDE,
    Oracle,
    check,
    embeddings,
    request_for,
    said,
    seeing_service,
)
from speculating import replies

from support import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4"])
def oracle(request, tmp_path_factory):
    return Oracle.written_to(tmp_path_factory.mktemp(request.param), request.param)


def test_an_mtp_head_does_not_change_a_reply_about_pictures(tmp_path):
    oracle = Oracle.written_to(tmp_path, "qwen3_5")
    write_head(tmp_path, oracle.model.model.language_model)
    with seeing_service(oracle) as service:
        assert service.plan.drafter == "mtp"
        always_draft(service)
        check(service, oracle, CHATS, 20)
        assert service.loop.stats.draft_tokens > 20


def test_a_draft_model_does_not_change_a_reply_about_pictures(oracle):
    with seeing_service(oracle, draft_model=oracle.folder) as service:
        always_draft(service)
        check(service, oracle, CHATS, 30)
        assert service.loop.stats.draft_tokens > 20


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantising_the_model_leaves_its_tower_as_it_was(oracle, quantization):
    with seeing_service(oracle) as service:
        expected = embeddings(service, WIDE)
    with seeing_service(oracle, quantization=quantization) as service:
        assert embeddings(service, WIDE).tolist() == expected.tolist()


def test_prompt_logprobs_with_a_picture_match_transformers(oracle):
    inputs = oracle.inputs(CHATS[0])
    with torch.no_grad():
        logprobs = oracle.model(**inputs).logits[0, :-1].log_softmax(1)
    with seeing_service(oracle) as service:
        request = replace(request_for(service, CHATS[0]), prompt_logprobs=0)
        [deltas] = replies(service, [request])
    theirs = logprobs.gather(1, torch.tensor(request.prompt)[1:, None])[:, 0].tolist()
    ours = [each.logprob for delta in deltas for each in delta.prompt_logprobs]
    assert ours == pytest.approx(theirs, abs=2e-4)


def test_a_request_cancelled_between_the_towers_layers_leaves_nothing_behind(oracle, monkeypatch):
    with seeing_service(oracle) as service:
        loop, pictures, cancelled = service.loop, service.loop.pictures, queue.SimpleQueue()
        monkeypatch.setattr(pictures, "work", lambda running, _, usual=pictures.work: usual(running, 0))
        for shown in (WIDE, TALL, WIDE):
            job = service._job(request_for(service, [said(shown, QUESTION)]), lambda _: None)

            def cancelling(recording, job=job, usual=pictures._tower._run):
                usual(recording)
                loop.cancel(job)
                cancelled.put(job)

            with monkeypatch.context() as patched:
                patched.setattr(pictures._tower, "_run", cancelling)
                loop.submit(job)
                assert cancelled.get(timeout=60) is job
        assert pictures.encoded == 0
        check(service, oracle, CHATS)
        assert loop.stats.held_pages == 0


def test_each_of_several_models_gives_every_choice_about_a_picture(oracle, tiny):
    url = "data:image/png;base64," + base64.b64encode(WIDE).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    asked = {"messages": [{"role": "user", "content": content}], "n": 2, "temperature": 0, "max_tokens": 3}
    _, _, theirs = oracle.reply(CHATS[0], 3)
    options = (
        "--served-model-name",
        "blind",
        "seeing",
        "--on-demand",
        "--max-model-len",
        256,
        "--threads",
        1,
    )
    with serving(tiny, oracle.folder, *options, "--max-image-tokens", MOST_TOKENS) as (_, address):
        create = openai.OpenAI(base_url=address, api_key="none").chat.completions.create
        choices = create(model="seeing", logprobs=True, extra_body={"ignore_eos": True}, **asked).choices
        found = [[each.logprob for each in choice.logprobs.content] for choice in choices]
        assert found == [pytest.approx(theirs, abs=2e-4)] * 2
        with pytest.raises(openai.BadRequestError, match="only text"):
            create(model="blind", **asked)
