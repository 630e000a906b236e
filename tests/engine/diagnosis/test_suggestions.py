import json
import shlex

import pytest
import torch
import transformers

from snugllm import Settings, plan
from snugllm.engine.diagnosis.catalogue import CATALOGUE
from snugllm.engine.diagnosis.suggestions import catalogue_model, stored_bytes, suggest
from snugllm.engine.hardware.gpu_catalog import other_machine
from support import llm

GENERATORS = [each for each in CATALOGUE if each.builds]


def on(gpu, ram):
    return suggest(other_machine(gpu, None, ram, display=True), ("chat", "coding"))


@pytest.mark.parametrize("entry", GENERATORS, ids=lambda entry: entry.repository)
def test_a_shape_has_the_parameters_that_transformers_builds_and_the_size_of_its_published_files(entry):
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**entry.config)
        )
    assert catalogue_model(entry).parameters == theirs.num_parameters()
    for build in entry.builds:
        # A Q4_K_M or Q5_K_M file has up to a third of its weights in Q6_K. Some have a draft layer too.
        most = 1.16 if build.tag.endswith("_M") else 1.025
        assert 0.97 < build.size_bytes / stored_bytes(catalogue_model(entry, build)) < most, build


def test_retrieval_is_offered_models_of_their_published_sizes():
    on_cpu, on_gpu = (
        suggest(other_machine(gpu, None, "16GiB", display=True), ["retrieval"]) for gpu in (None, "3060")
    )
    # As the hub counts them.
    published = {"Qwen/Qwen3-Embedding-0.6B": 2 * 595_776_512, "BAAI/bge-reranker-v2-m3": 4 * 567_755_777}
    assert {each.name: each.download_bytes for each in on_gpu} == published
    assert [each.task for each in on_cpu] == ["embed", "embed", "score", "score"]
    for each in on_cpu[1::2]:  # which the tests download
        real = plan(Settings(each.name))
        assert real.max_model_len == each.max_model_len
        assert real.weights_bytes == pytest.approx(each.download_bytes, rel=0.01)


def test_a_larger_machine_is_offered_more_and_nothing_is_offered_that_its_memory_could_not_hold():
    ranks, order = [], [each.repository for each in CATALOGUE]
    for gpu, ram, gib in (
        (None, "8GiB", 8),
        ("3060", "8GiB", 12),
        ("3060", "32GiB", 32),
        ("4090", "8GiB", 24),
    ):
        found = on(gpu, ram)
        assert {each.use for each in found} == {"chat", "coding"}
        assert all(each.download_bytes < gib << 30 for each in found)
        assert all(each.max_model_len >= 32_768 for each in found if each.use == "coding")
        assert ("experts in RAM" in found[0].placement) == (ram == "32GiB")
        ranks.append(order.index(found[0].name.partition(":")[0]))
    assert ranks == sorted(set(ranks), reverse=True)
    assert on(None, "1GiB") == []


def test_a_ceiling_is_the_bandwidth_over_what_a_token_reads():
    best = on("4090", "8GiB")[0]
    # 16 layers cache 2 * 4 heads of 256 in 16 bits. The embedding table, a twentieth, is not read.
    read_bytes = 0.95 * best.download_bytes + best.max_model_len * 16 * 2 * 4 * 256 * 2
    read_bytes += 48 * 48 * 128 * 128 * 4  # the other layers' states
    assert best.ceiling_tokens_per_second == pytest.approx(1008e9 / read_bytes, rel=0.04)


def test_the_doctor_suggests_for_another_machine_offline():
    asked, offline = ("doctor", "--gpu", "3060", "--ram", "32GiB"), {"HF_HUB_OFFLINE": "1"}
    report, text = json.loads(llm(*asked, "--json", environment=offline).stdout), llm(*asked).stdout
    assert "3060" in report["device"]["name"] and report["suggestions"]
    for each in report["suggestions"]:
        assert (
            each["command"] in text and each["max_model_len"] >= 512 and "ceiling_tokens_per_second" in each
        )
        _, command, name = shlex.split(each["command"])
        assert command in ("chat", "serve") and Settings(name).model == each["name"]
    assert "--dtype needs a model" in llm(*asked, "--dtype", "float16").stderr
