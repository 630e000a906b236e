"""GGUF files from tiny Llamas, by the `gguf` package's writer, tensor names and quantisers."""

import hashlib
import json

import gguf
import numpy as np
from safetensors.torch import load_file

from support import write_model

# Rows are whole blocks of 32.
BLOCKS_OF_32 = {"hidden_size": 96, "intermediate_size": 160}

OLLAMA_LIBRARY = "registry.ollama.ai/library"


def tiny_llama(folder, **changes):
    return write_model(folder, **BLOCKS_OF_32 | changes)


def interleaved(rows, heads):
    """From half-split RoPE to the order in which llama.cpp keeps a Llama's queries and keys."""
    half = len(rows) // heads // 2
    return rows[
        [2 * half * head + at + side * half for head in range(heads) for at in range(half) for side in (0, 1)]
    ]


def write_gguf(path, folder, quant=None, *, architecture="llama", most_tensors=0, edit=lambda writer: None):
    """`folder` is from `tiny_llama`. `quant` names a type, such as Q8_0, or is a function of a tensor's name.

    With `most_tensors` it is split, and the first part is returned. `edit` may add keys and tensors.
    """
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most_tensors)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    _add_tokenizer(writer, folder, config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for theirs, tensor in load_file(folder / "model.safetensors").items():
        name, numbers = names.get_name(theirs, (".weight", ".bias")), tensor.float().numpy()
        for part, key in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
            numbers = interleaved(numbers, config[key]) if part in name else numbers
        kind = quant(name) if callable(quant) else quant
        kind = gguf.GGMLQuantizationType[kind if kind and numbers.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(numbers), kind), raw_dtype=kind)
    edit(writer)
    path.parent.mkdir(parents=True, exist_ok=True)
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def _add_tokenizer(writer, folder, size):
    stored = json.loads((folder / "tokenizer.json").read_text())
    tokens = {at: (f"[PAD{at}]", gguf.TokenType.UNUSED) for at in range(size)}
    tokens |= {at: (text, gguf.TokenType.NORMAL) for text, at in stored["model"]["vocab"].items()}
    for added in stored["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([text for text, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def pull(home, manifest, **layers):
    """As `ollama pull` lays a model out."""
    store, listed = home / ".ollama" / "models", []
    for kind, content in layers.items():
        put(store / "blobs" / f"sha256-{(digest := hashlib.sha256(content).hexdigest())}", content)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)})
    return put(store / "manifests" / manifest, json.dumps({"schemaVersion": 2, "layers": listed}).encode())
