import json

import pytest
import torch
import transformers
from speech import WHISPER

from snugllm import Settings, plan
from snugllm.engine.service.startup import prepare
from support import llm, refused

TURBO = {
    "d_model": 1280,
    "num_mel_bins": 128,
    "vocab_size": 51_866,
    "encoder_layers": 32,
    "decoder_layers": 4,
}
TURBO |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("attention_heads", 20), ("ffn_dim", 5120))
}


def test_the_planned_weights_are_those_that_transformers_builds(tmp_path):
    config = transformers.WhisperConfig(**TURBO, dtype="float16")
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        count = transformers.WhisperForConditionalGeneration(config).num_parameters()
    planned = plan(Settings(tmp_path))
    assert planned.dtype == "float32" and 0 <= planned.weights_bytes - 4 * count < 4096


def test_it_cannot_chat_embed_or_be_quantised():
    with refused("unsupported", "transcribes speech.*llm serve"):
        prepare(Settings(WHISPER), "chat")
    with refused("bad_setting", "--quantization cannot apply"):
        plan(Settings(WHISPER, quantization="int8"))
    with refused("bad_setting", "--task is embed"):
        plan(Settings(WHISPER, task="embed"))


@pytest.mark.slow
@pytest.mark.parametrize("model", [WHISPER, "openai/whisper-base"])
def test_the_worst_case_stays_inside_the_plan(model):
    total = json.loads(llm("doctor", model, "--verify", "--json").stdout)["verified"]["lines"][-1]
    assert total["planned_bytes"] / 3 < total["measured_bytes"] < total["planned_bytes"] - (256 << 20)
