"""Vision towers against transformers, from a picture's file to the reply's logprobs."""

from pathlib import Path

import placed
import pytest
import torch
import transformers
from seeing import CHATS, FAMILIES, QUESTION, WIDE, Oracle, check, picture, request_for, said, seeing_service
from speculating import replies, started

from snugllm.engine.planning.plan import Stage

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module", params=FAMILIES)
def oracle(request, tmp_path_factory):
    return Oracle.written_to(tmp_path_factory.mktemp(request.param), request.param)


def test_pictures_and_text_in_one_batch_match_transformers_across_chunks(oracle):
    with seeing_service(oracle) as service:
        check(service, oracle, CHATS)


def test_a_later_turn_encodes_nothing_again_and_another_picture_reuses_nothing(oracle):
    later = [*CHATS[0], said("green", role="assistant"), said("and blue")]
    other = [said(picture(150, 40, 7), QUESTION)]
    with seeing_service(oracle) as service:
        pictures = service.loop.pictures
        check(service, oracle, [CHATS[0]])
        check(service, oracle, [[said("black", WIDE)]])  # whose embeddings are still there
        check(service, oracle, [CHATS[0]])
        pictures._free.append(pictures.rows.popitem()[1])
        check(service, oracle, [later])  # which has only the prefix cache
        assert pictures.encoded == 1
        check(service, oracle, [other])
        assert pictures.encoded == 2


def test_a_preempted_sequence_sees_its_pictures_again(oracle, monkeypatch):
    with seeing_service(oracle, enable_prefix_caching=False) as service:
        scheduler, preempted = service.loop.scheduler, set()

        def preempting(usual=scheduler.next_batch):
            for sequence in [*scheduler.running]:
                stage = (sequence, bool(sequence.generated))
                if sequence.computed > 20 and stage not in preempted:
                    preempted.add(stage)
                    scheduler._preempt(sequence)
            return usual()

        monkeypatch.setattr(scheduler, "next_batch", preempting)
        check(service, oracle, CHATS[:2])
        assert scheduler.preemptions >= 3


def test_a_stream_goes_on_between_the_towers_layers(oracle, monkeypatch):
    with seeing_service(oracle) as service:
        order, tower, runner = [], service.loop.pictures._tower, service.loop.runner
        monkeypatch.setattr(
            tower, "_run", lambda each, usual=tower._run: (order.append("layer"), usual(each))
        )
        monkeypatch.setattr(runner, "run", lambda *a, f=runner.run, **k: order.append("step") or f(*a, **k))
        work = service.loop.pictures.work
        monkeypatch.setattr(service.loop.pictures, "work", lambda running, _: work(running, 0))
        replies(service, [request_for(service, CHATS[2], 200), request_for(service, CHATS[0])])
        assert order.count("layer") == 4 and "layer layer" not in " ".join(order)


@pytest.mark.slow
def test_the_triton_kernels_see(oracle, machine):
    machine()
    with seeing_service(oracle, threads=None, max_num_seqs=1, max_model_len=128) as service:
        assert service.plan.backend == "cuda"
        check(service, oracle, [[said(WIDE, "red")]], 3)


@pytest.mark.slow
def test_a_model_on_two_devices_sees(oracle, machine):
    machine()
    layers = oracle.model.config.text_config.num_hidden_layers
    split = 0 if oracle.family == "gemma4_small" else 1  # whose layers share one KV cache
    stages = Stage("cpu", 0, split), Stage("cuda:0", split, layers, embeds=False)
    with placed.placed(*stages), seeing_service(oracle, threads=None, max_num_seqs=1) as service:
        check(service, oracle, [[said(WIDE, "red")]], 3)


@pytest.mark.parametrize(
    "sizes",
    [
        [(700, 200)],
        *(pytest.param(each, marks=pytest.mark.slow) for each in ([(300, 1000)], [(640, 480), (90, 400)])),
    ],
)
def test_smolvlm_gives_transformers_greedy_tokens(sizes, request):
    """The quick case is one tile. The others have as many as its processor makes."""
    is_quick = not request.node.get_closest_marker("slow")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    if is_quick:
        processor.image_processor.size = {"longest_edge": 512}
    chat = [said(*(picture(*size, kind="JPEG") for size in sizes), "What colours are here?")]
    options = {"max_model_len": 4096, "max_num_batched_tokens": 100, "threads": None, "dtype": "float32"}
    with started(SMOLVLM, max_image_tokens=64 if is_quick else None, **options) as service:
        check(service, Oracle("smolvlm", Path(), model, processor), [chat], 12)
