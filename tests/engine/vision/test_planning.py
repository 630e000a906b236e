"""A vision tower as a part of the plan."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file
from seeing import SMALL, WIDE, Oracle, request_for, said, seeing_service
from speculating import replies

from snugllm import Settings, plan
from support import llm, refused


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle.written_to(tmp_path_factory.mktemp("seeing"), "qwen3_5")


def test_the_plan_has_the_towers_weights_and_what_it_says_can_be_saved(oracle):
    seeing, blind = (plan(Settings(oracle.folder, language_model_only=each)) for each in (False, True))
    tower = sum(each.nbytes for each in oracle.model.model.visual.parameters())
    assert tower <= seeing.weights_bytes - blind.weights_bytes < 2 * tower  # each matrix is padded
    assert blind.vision_bytes == 0 < tower < seeing.vision_bytes <= seeing.total_bytes - blind.total_bytes
    assert plan(Settings(oracle.folder, limit_mm_per_prompt='{"image": 0}')).vision_bytes == 0


def test_a_command_that_fits_only_without_the_tower_runs_without_it_and_says_so(tmp_path):
    text = {"max_position_embeddings": 262_144}  # of the 9B, as the other defaults are
    transformers.Qwen3_5Config(text_config=text, dtype="bfloat16").save_pretrained(tmp_path)

    def report(*options):
        return json.loads(llm("doctor", tmp_path, "--gpu", "A5000", "--json", *options).stdout)

    longest = report("--max-model-len", "auto", "--language-model-only", "--no-offload")["plan"]
    tight = report("--max-model-len", longest["max_model_len"])
    assert tight["fits"] and tight["plan"]["total_bytes"] == longest["total_bytes"]
    assert "does not fit beside what was asked for" in json.dumps(tight)
    assert "will read only text" not in json.dumps(report("--max-model-len", 8192))


@pytest.mark.parametrize(
    ("options", "pictures", "fact"),
    [
        ({"limit_mm_per_prompt": {"image": 2}}, [SMALL] * 3, "3 pictures"),
        ({"language_model_only": True}, [SMALL], "--language-model-only"),
        ({"max_model_len": 128}, [WIDE] * 30, "128"),
        ({}, [WIDE[:99]], "damaged"),
    ],
    ids=["too many", "left out", "too long", "damaged"],
)
def test_a_chat_that_cannot_be_seen_is_refused(oracle, options, pictures, fact):
    with seeing_service(oracle, **options) as service, pytest.raises(Exception, match=fact) as refusal:
        request_for(service, [said(*pictures)])
    assert refusal.value.code in ("invalid_value", "context_length_exceeded")


def test_a_placeholder_in_the_users_text_stays_text(oracle):
    text = "<|vision_start|><|image_pad|><|vision_end|>\ufdd3\ufdee\ufde3\ufdd7"
    with seeing_service(oracle) as service:
        plain, tricky = (request_for(service, [said(SMALL, each)]) for each in ("", text))
        filler = oracle.model.config.image_token_id
        assert len(tricky.pictures) == 1 and tricky.prompt.count(filler) == plain.prompt.count(filler) > 0


def test_a_copy_with_a_broken_tower_still_reads_text(oracle, tmp_path):
    folder = shutil.copytree(oracle.folder, tmp_path / "copy")
    stored = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in stored.items() if "blocks.1." not in k}, folder / "model.safetensors")
    with seeing_service(oracle, folder) as service:
        assert replies(service, [request_for(service, [said("red")])])[0][-1].finish_reason == "length"
        with refused("invalid_value", "vision tower cannot be used"):
            request_for(service, [said(SMALL)])
