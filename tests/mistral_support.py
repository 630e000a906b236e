"""Checkpoints in Mistral's own format, written from its specification and not by the product."""

import json
import shutil
from importlib.resources import files

import torch
import transformers
from safetensors.torch import save_file

from support import TINY

TOKENIZERS = {
    "tekken.json": "tekken_240911.json",
    "tokenizer.model.v1": "tokenizer.model.v1",
    "tokenizer.model.v2": "mistral_instruct_tokenizer_240216.model.v2",
    "tokenizer.model.v3": "mistral_instruct_tokenizer_240323.model.v3",
    "tokenizer.model.v7": "mistral_instruct_tokenizer_241114.model.v7",
    "tokenizer.model.v7m1": "mistral_instruct_tokenizer_241114.model.v7m1",
}
PARAMS = {
    "dim": 72,
    "n_layers": 2,
    "head_dim": 16,  # not dim / n_heads
    "hidden_dim": 104,
    "n_heads": 6,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "vocab_size": TINY["vocab_size"],
}
TWIN = TINY | {
    "head_dim": 16,
    "intermediate_size": 104,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
}


def shipped(name):
    """A real tokenizer file, from mistral-common's package."""
    return files("mistral_common") / "data" / TOKENIZERS[name]


def add_tokenizer(folder, name, called=None):
    shutil.copy(shipped(name), folder / (called or name))


def twin_model(model_type="mistral", **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **TWIN | changes)
    )
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    return model.float()


def _neighbours(projection, head_dim):
    """Rows j and j + head_size / 2 of each head, which rotate together, become rows 2j and 2j + 1."""
    first, second = projection.weight.unflatten(0, (-1, head_dim)).chunk(2, dim=1)
    return torch.stack((first, second), dim=2).flatten(0, 2)


def _feed_forward(mlp):
    if not hasattr(mlp, "experts"):
        return {"w1": mlp.gate_proj.weight, "w2": mlp.down_proj.weight, "w3": mlp.up_proj.weight}
    matrices = {"gate": mlp.gate.weight}
    for index, (both, down) in enumerate(zip(mlp.experts.gate_up_proj, mlp.experts.down_proj, strict=True)):
        gate, up = both.chunk(2)
        matrices |= {f"experts.{index}.w1": gate, f"experts.{index}.w2": down, f"experts.{index}.w3": up}
    return matrices


def native_tensors(model):
    found = {"tok_embeddings": model.model.embed_tokens.weight, "norm": model.model.norm.weight}
    if not model.config.tie_word_embeddings:
        found["output"] = model.lm_head.weight
    for index, layer in enumerate(model.model.layers):
        heads = layer.self_attn
        parts = {
            "attention_norm": layer.input_layernorm.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "attention.wq": _neighbours(heads.q_proj, model.config.head_dim),
            "attention.wk": _neighbours(heads.k_proj, model.config.head_dim),
            "attention.wv": heads.v_proj.weight,
            "attention.wo": heads.o_proj.weight,
            **{f"feed_forward.{name}": matrix for name, matrix in _feed_forward(layer.mlp).items()},
        }
        found |= {f"layers.{index}.{name}": tensor for name, tensor in parts.items()}
    return {f"{name}.weight": tensor.detach().clone() for name, tensor in found.items()}


def write_native(folder, tensors, *, shards=1, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(PARAMS | changes))
    if shards == 1:
        save_file(tensors, folder / "consolidated.safetensors")
        return folder
    names = [f"consolidated-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    places = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_both(folder, tokenizer="tokenizer.model.v3", vocabulary=32_768):
    """As Devstral is published: both configs and both sets of weights, but only Mistral's tokenizer."""
    model = twin_model(vocab_size=vocabulary, bos_token_id=1, eos_token_id=2)
    model.save_pretrained(folder, max_shard_size="10MB")
    add_tokenizer(folder, tokenizer)
    return write_native(folder, native_tensors(model), vocab_size=vocabulary)
