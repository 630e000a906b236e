"""Native Mistral checkpoints, run against their Hugging Face twins."""

import pytest
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_support import native_tensors, twin_model, write_both, write_native
from torch.testing import assert_close

from snugllm import Engine, Sampling, Settings
from support import our_logits, random_tokens, their_logits

TOKENS = random_tokens(80)  # longer than the window, and than the rotary scaling's original length
ORIGINAL = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 32.0, "beta_fast": 4.0, "beta_slow": 0.5} | ORIGINAL
NATIVE_YARN = {"factor": 32, "beta": 4, "alpha": 0.5} | ORIGINAL
# The twin's family and config, and what params.json says for the same.
TWINS = {
    "plain": ("mistral", {}, {}),
    "tied": ("mistral", {"tie_word_embeddings": True}, {"tied_embeddings": True}),
    "windows": (
        "ministral",
        {"sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]},
        {"sliding_window": [None, 24]},
    ),
    "yarn": ("mistral", {"rope_parameters": YARN}, {"yarn": NATIVE_YARN}),
    "scaled_queries": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
        {"yarn": NATIVE_YARN | {"apply_scale": False}, "llama_4_scaling": {"beta": 0.3} | ORIGINAL},
    ),
    "experts": (
        "mixtral",
        {"num_local_experts": 4, "num_experts_per_tok": 2},
        {"moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    ),
}


def assert_same_logits(folder, twin):
    ours = our_logits(folder, TOKENS, 70, dtype="float32", max_model_len=128)
    assert_close(ours, their_logits(twin, TOKENS)[69:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", TWINS)
def test_a_native_checkpoint_gives_its_twins_logits(tmp_path, kind):
    family, config, params = TWINS[kind]
    model = twin_model(family, **config)
    model.save_pretrained(tmp_path / "twin")
    native = write_native(tmp_path / "native", native_tensors(model), shards=2, **params)
    assert_same_logits(native, tmp_path / "twin")


def test_native_fp8_gives_the_logits_of_its_dequantised_twin(tmp_path):
    model, scales = twin_model(), {}
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            scale = module.weight.detach().abs().max() / 448
            module.weight.data = (module.weight.data / scale).to(torch.float8_e4m3fn).float() * scale
    model.save_pretrained(tmp_path / "twin")
    tensors = native_tensors(model)
    for name, matrix in tensors.items():
        if name.startswith("layers.") and matrix.dim() == 2:
            scale, module = matrix.abs().max() / 448, name.removesuffix(".weight")
            tensors[name] = (matrix / scale).to(torch.float8_e4m3fn)
            scales |= {f"{module}.qscale_weight": scale, f"{module}.qscale_act": torch.tensor(0.1)}
    quantization = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    native = write_native(tmp_path / "native", tensors | scales, quantization=quantization)
    assert_same_logits(native, tmp_path / "twin")


def add_vision(folder):
    """Nests the text model in a vision model, in both formats."""
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        vision_config=tower, text_config=text.config.to_dict(), tie_word_embeddings=False
    )
    whole = transformers.Mistral3ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    tensors = native_tensors(text) | {"vision_encoder.ln_pre.weight": torch.ones(16)}
    write_native(folder, tensors, vocab_size=text.config.vocab_size, vision_encoder=tower)


@pytest.mark.parametrize("load_format", ["hf", "mistral"])
@pytest.mark.parametrize("config_format", ["hf", "mistral"])
@pytest.mark.parametrize("kind", ["text", "vision"])
def test_either_config_goes_with_either_weights(tmp_path, kind, config_format, load_format):
    folder, messages = write_both(tmp_path), [{"role": "user", "content": "Hello"}]
    tokenizer = MistralTokenizer.from_file(folder / "tokenizer.model.v3")
    prompt = tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder)
    reply = twin.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    if kind == "vision":
        add_vision(folder)
    settings = Settings(folder, dtype="float32", config_format=config_format, load_format=load_format)
    with Engine(settings) as engine:
        deltas = [*engine.chat(messages, Sampling(temperature=0, max_tokens=12))]
        assert [token for delta in deltas for token in delta.token_ids] == reply.tolist()
        assert "".join(delta.text for delta in deltas) == tokenizer.decode(reply.tolist())
