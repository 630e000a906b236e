"""Tiny models that see, written by transformers, and what its processors and models make of a chat."""

import io
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from speculating import replies, started, tokens

from snugllm import Sampling
from snugllm.engine.text.chat.request import Chat
from support import GEMMA_4, GEMMA_4_SHARING, QWEN_3_5, TINY, randomised, write_tokenizer

_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}PICTURE{% else %}{{ p.text }}{% endif %}{% endfor %}"
    "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_VIT = {"hidden_size": 48, "intermediate_size": 70, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
_MROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
MOST_TOKENS = 70  # the least that Gemma 4's processor takes


def _qwen3_5(ids):
    vision = _VIT | {"depth": 2, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 36}
    config = transformers.Qwen3_5Config(
        text_config=TINY | QWEN_3_5 | {"rope_parameters": _MROPE},
        vision_config=vision,
        **{f"{name}_token_id": ids[f"{name}_token"] for name in ("image", "vision_start", "vision_end")},
    )
    size = {"shortest_edge": 4 * 8**2, "longest_edge": MOST_TOKENS * 8**2}
    return config, transformers.Qwen2VLImageProcessorPil(
        patch_size=4, size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.5, 0.4, 0.3]
    )


def _gemma3(ids):
    text = TINY | {"head_dim": 8, "sliding_window": 11, "query_pre_attn_scalar": 8}
    config = transformers.Gemma3Config(
        text_config=text | {"num_hidden_layers": 6},  # the sixth has no window
        vision_config=_VIT | _LAYERS | {"image_size": 32, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_token_index": ids[f"{name}_token"] for name in ("image", "boi", "eoi")},
    )
    return config, transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, image_seq_length=16)


def _gemma4(ids, *, is_small=False):
    """The small ones clamp, and have per-layer embeddings. The others standardise, and look both ways."""
    text = GEMMA_4_SHARING if is_small else GEMMA_4 | {"use_bidirectional_attention": "vision"}
    vision = _VIT | _LAYERS | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256}
    config = transformers.Gemma4Config(
        text_config=TINY | text,
        vision_config=vision | {"use_clipped_linears": is_small, "standardize": not is_small},
        **{f"{name}_token_id": ids[f"{name}_token"] for name in ("image", "boi", "eoi")},
    )
    return config, transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=MOST_TOKENS)


_QWENS = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
_QWENS |= {"vision_end_token": "<|vision_end|>"}
_GEMMA3S = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
_GEMMA3S |= {"eoi_token": "<end_of_image>"}
_GEMMA4S = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4S |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
FAMILIES = {
    "qwen3_5": (_qwen3_5, _QWENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma3": (_gemma3, _GEMMA3S, "<start_of_image>"),
    "gemma4": (_gemma4, _GEMMA4S, "<|image|>"),
    "gemma4_small": (lambda ids: _gemma4(ids, is_small=True), _GEMMA4S, "<|image|>"),
}


def _processor(family, pictures, tokenizer):
    """Theirs for video needs torchvision, so it is left out."""
    parts = {"image_processor": pictures, "tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        if family == "gemma3":
            return transformers.Gemma3Processor(**parts, image_seq_length=16)
        if family == "qwen3_5":
            return transformers.Qwen3VLProcessor(**parts)
        return transformers.Gemma4Processor(**parts, feature_extractor=None, video_processor=None)


class Oracle:
    def __init__(self, family, folder, model, processor):
        self.family, self.folder, self.model, self.processor = family, folder, model.eval(), processor

    @classmethod
    def written_to(cls, folder, family):
        torch.manual_seed(0)
        make, names, placeholder = FAMILIES[family]
        write_tokenizer(folder, _TEMPLATE.replace("PICTURE", placeholder))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
        config, pictures = make({name: tokenizer.convert_tokens_to_ids(each) for name, each in names.items()})
        if family != "qwen3_5":  # llama.cpp's converter would cut it to this
            config.text_config.vocab_size = len(tokenizer)
        model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
        for parameter in model.parameters():  # llama.cpp's converter stores some in 16 bits
            parameter.data = parameter.data.half().float()
        for name, buffer in model.named_buffers():
            if name.endswith(("_min", "_max", "std_bias", "std_scale")):
                buffer.uniform_(0.8, 1.6).mul_(-1 if name.endswith("_min") else 1)
        for each in (model, tokenizer, pictures):
            each.save_pretrained(folder)
        return cls(family, folder, model, _processor(family, pictures, tokenizer))

    def inputs(self, messages):
        found = [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [[Image.open(io.BytesIO(each)) for each in found]] if found else None
        return self.processor(
            text=[text], images=images, add_special_tokens=False, padding=False, return_tensors="pt"
        )

    @torch.no_grad()
    def reply(self, messages, count):
        """Greedy: the prompt's length, the tokens and their logprobs."""
        inputs = self.inputs(messages)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        made = self.model.generate(**inputs, max_new_tokens=count, eos_token_id=None, **options)
        logprobs, tokens = torch.cat(made.logits).log_softmax(1).max(1)
        return inputs["input_ids"].shape[1], tokens.tolist(), logprobs.tolist()


def picture(width, height, seed=0, kind="PNG"):
    """Blotches, so that each patch is unlike the others at any scale."""
    coarse = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height), Image.BICUBIC).save(file := io.BytesIO(), kind)
    return file.getvalue()


def said(*parts, role="user"):
    kinds = {str: "text", bytes: "image"}
    return {"role": role, "content": [{"type": kinds[type(part)], kinds[type(part)]: part} for part in parts]}


def request_for(service, messages, count=6):
    sampling = Sampling(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    return service.chat_request(Chat(messages), sampling)


WIDE, TALL, SMALL = picture(150, 40), picture(37, 90, 1), picture(9, 11, 2)
QUESTION = "Which of these things are red?"
CHATS = [
    [said(WIDE, QUESTION)],
    [said("talk of", TALL, SMALL, "and"), said("green", role="assistant"), said(WIDE, "blue")],
    [said("the user and the assistant talk")],
]


def seeing_service(oracle, model=None, **options):
    """Its steps are shorter than a picture, unless a picture's tokens must all see each other."""
    step = {"gemma3": 24, "gemma4": 80}.get(oracle.family, 16)
    sizes = {"max_model_len": 400, "max_image_tokens": MOST_TOKENS, "max_num_batched_tokens": step}
    return started(model or oracle.folder, **sizes | options)


def check(service, oracle, chats, count=6):
    requests = [request_for(service, messages, count) for messages in chats]
    for messages, request, deltas in zip(chats, requests, replies(service, requests), strict=True):
        length, theirs, logprobs = oracle.reply(messages, count)
        assert (len(request.prompt), tokens(deltas)) == (length, theirs)
        assert [each for delta in deltas for each in delta.logprobs] == pytest.approx(logprobs, abs=2e-4)


def embeddings(service, shown):
    """What the tower makes of a picture."""
    request, work = request_for(service, [said(shown)]), service.loop.pictures
    assert replies(service, [request])[0][-1].finish_reason == "length"
    [placed] = request.pictures
    return np.array(
        work._tower._layers.buffers["embeddings"][work.rows[placed.digest] :][: placed.tile_tokens]
    )
