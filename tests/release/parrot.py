"""A real Llama checkpoint with one thing to say: it thinks, answers, and calls a tool.

Its layers add nothing, so each token depends only on the one before it.
"""

import json

import numpy as np
from release.surface import write_config
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

THOUGHT, ANSWER = "Hmm.", "Fine."
POISON = "~"  # a prompt that ends in it gives logits that are not numbers
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_CALL = '\n{"name": "stock", "arguments": {"input": "A7"}}\n'
_SCRIPT = ("<think>", THOUGHT, "</think>", ANSWER, "<tool_call>", _CALL, "</tool_call>", "<|im_end|>")
_SIZE = 32


def write_parrot(folder):
    folder.mkdir(parents=True)
    script, tokenizer = _write_tokenizer(folder)
    vocab_size = tokenizer.get_vocab_size()
    embedding, head = np.zeros((2, vocab_size, _SIZE), np.float32)
    embedding[:, 0] = 1  # any token outside the script starts it
    for place, token in enumerate(script):
        head[token, place], embedding[token] = 10, np.eye(_SIZE)[place + 1]
    embedding[tokenizer.token_to_id(POISON)] = np.nan
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        "mlp.gate_proj",
        "mlp.up_proj",
        "mlp.down_proj",
    ]
    norms = ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm")
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    tensors |= {f"model.layers.0.{name}.weight": np.zeros((_SIZE, _SIZE), np.float32) for name in matrices}
    tensors |= {f"model.{name}.weight": np.ones(_SIZE, np.float32) for name in norms}
    save_file(tensors, folder / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    return write_config(
        folder,
        model_type="llama",
        vocab_size=vocab_size,
        hidden_size=_SIZE,
        intermediate_size=_SIZE,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=2048,
        torch_dtype="float32",
        eos_token_id=1,
    )


def _write_tokenizer(folder):
    """A token for each byte, and one for each piece of the script."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    script = [splitter.pre_tokenize_str(piece)[0][0] for piece in _SCRIPT]
    special = ["<|im_start|>", "<|im_end|>"]
    entries = [*dict.fromkeys((*special, *sorted(splitter.alphabet()), *script))]
    tokenizer = Tokenizer(models.BPE({entry: index for index, entry in enumerate(entries)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _SCRIPT[::2]])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return [*map(entries.index, script)], tokenizer
