"""A tiny Gemma 3 that sees, with a token a byte, and pictures for it that are good or bad."""

import base64
import io
import struct
import zlib

import numpy as np
import torch
import transformers
from PIL import Image
from served import TEMPLATES, write_scripted_model
from tokenizers import Tokenizer

from support import TINY, randomised

PICTURE_TOKENS = 4 + 6  # with the markers and line breaks around them


def write_seeing_model(folder, template="json"):
    torch.manual_seed(0)
    text = TINY | {"head_dim": 8, "query_pre_attn_scalar": 8, "max_position_embeddings": 8192}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text | {"layer_types": ["full_attention"] * 2},
        vision_config=vision | {"patch_size": 4, "image_size": 16, "vision_use_head": False},
        mm_tokens_per_image=4,
    )
    randomised(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(
        folder / "weights"
    )
    model = write_scripted_model(folder / "weights", folder / "seeing", TEMPLATES[template])
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(["<start_of_image>", "<end_of_image>"])
    tokenizer.save(str(model / "tokenizer.json"))
    return model


def noise(seed, side=24, kind="PNG"):
    """As a PNG it has three bytes a pixel."""
    pixels = np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, compress_level=0)
    return file.getvalue()


def bomb():
    """A small PNG that claims 40,000 by 40,000 pixels."""
    content = noise(0)
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def in_base64(content):
    return base64.b64encode(content).decode()
