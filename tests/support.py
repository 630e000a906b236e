"""Tiny checkpoints written by transformers, and ways to run the product on them."""

import gc
import json
import os
import random
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from snugllm import Error, Sampling, Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.scheduler import Scheduler
from snugllm.engine.scheduling.sequence import Sequence
from snugllm.kernels.interface import SamplingBatch

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLM = str(Path(sys.executable).with_name("llm"))
MIB, GIB = 1 << 20, 1 << 30
VOCABULARY = 331
BACKENDS = ("reference", "cpu")
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
QWEN_3_5 = {
    # A tiny head's result can be nearly 0. With the usual epsilon its norm then magnifies rounding, until
    # transformers' float32 is 0.002 from its own float64. test_hybrids.py also runs a real model's epsilon.
    "rms_norm_eps": 0.01,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 36,
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
QWEN_3_5_EXPERTS = QWEN_3_5 | _EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 24}
GEMMA_4 = {
    "rms_norm_eps": 0.01,  # likewise, for the narrow input of each layer
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 17,
    "vocab_size_per_layer_input": 340,
    "hidden_size_per_layer_input": 0,
}
GEMMA_4_EXPERTS = GEMMA_4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}
GEMMA_4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_SHARING = GEMMA_4 | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
}
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "torch_dtype": "bfloat16",
}


def write_tokenizer(folder, template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        ["the user and the assistant talk of red green blue and black things"], trainer
    )
    tokenizer.add_tokens(["<think>"])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|end|>"
    )
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def randomised(model, std=0.15):
    """Fresh norms are all 1 and biases all 0, which would hide a mistake in either."""
    for name, parameter in model.named_parameters():
        mean = float("norm" in name or "scale" in name)
        if mean and model.config.model_type.startswith(("qwen3_5", "qwen3_next")):
            # Most add 1, and gains of 2 are chaotic.
            mean = parameter.mean().item()
        torch.nn.init.normal_(parameter, mean=mean, std=std)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            torch.nn.init.uniform_(buffer, 0.5, 1.5)
        elif name.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(buffer, std=0.15)
    return model


def write_model(folder, family="llama", *, dtype=torch.float32, shard_size="1GB", std=0.15, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | changes)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config), std)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def edit_json(path, *, remove=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in remove} | changes))


@contextmanager
def refused(code, fact):
    """Expects an `Error` with this public code, whose text has a match for the pattern `fact`."""
    with pytest.raises(Error, match=fact) as refusal:
        yield refusal
    assert refusal.value.code == code, refusal.value


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(2, VOCABULARY), k=count)


def random_draws(rows, width):
    logits = (torch.randn(rows, width) * 3).bfloat16().float()  # coarse, so that there are ties

    def among(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,))]

    counts = among(0, 1, 300)
    ids = torch.cat([torch.randperm(width)[:count] for count in counts])
    # Masks that leave half the tokens, a few or one, with any bits past the last token.
    allowed = torch.rand(rows, -(-width // 32) * 32) < among(0.5, 0.01, 0.0)[:, None]
    allowed[:, width:], allowed[range(rows), torch.randint(width, (rows,))] = True, True
    masks = (allowed.view(rows, -1, 32).long() << torch.arange(32)).sum(2).int()
    return logits, SamplingBatch(
        temperature=among(0.0, 1e-5, 0.7, 1.0, 2.0),
        top_k=among(0, 0, 1, 40, 1002).int(),
        top_p=among(1.0, 1.0, 0.9, 0.3, 0.0),
        min_p=among(0.0, 0.0, 0.05, 1.0),
        uniform=torch.cat((torch.zeros(8), torch.rand(rows - 8))),
        top_count=among(0, 1, 20).int(),
        edit_starts=torch.tensor([0, *counts.cumsum(0)]).int(),
        edits=torch.stack((ids, torch.rand(len(ids)) + 0.5, torch.randn(len(ids))), 1),
        mask_starts=(torch.arange(rows) * masks.shape[1]).where(among(False, True), -1).int(),
        masks=masks.flatten(),
    )


def their_logits(model, tokens, dtype=torch.float32):
    with torch.no_grad():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, experts_implementation="eager"
        )
        return loaded(torch.tensor([tokens])).logits[0].to(torch.promote_types(dtype, torch.float32))


@contextmanager
def loaded_runner(model, **options):
    opened, planned = open_model(Settings(model, **options)), plan(Settings(model, **options))
    with closing(NativeRunner(opened.spec, planned)) as runner:
        runner.load(opened.checkpoint.source, opened.checkpoint.tensors)
        yield runner, planned


def our_logits(model, tokens, prompt_length, **options):
    """The logits after the prompt and after each later token, which is fed as if it had been sampled."""
    with loaded_runner(model, **options) as (runner, planned):
        scheduler, sequence, rows = Scheduler(planned.capacity), Sequence(tokens[:prompt_length]), []
        scheduler.add(sequence)
        while sequence.pending:
            chunks = scheduler.next_batch()
            picks = runner.run(chunks, [Sampler(Sampling(), [], 1) for chunk in chunks if chunk.samples])
            scheduler.commit(chunks)
            if picks:
                rows.append(torch.as_tensor(runner.buffers["logits"][0]).clone())
                sequence.tokens.extend(tokens[sequence.computed : sequence.computed + 1])
        return torch.stack(rows)


def lines_in(action):
    """How many lines of Python it runs, which is a measure of work that no other program disturbs."""
    lines, earlier = [], sys.gettrace()

    def trace(frame, event, _):
        lines.append(event == "line")
        return trace

    gc.disable()  # a finaliser's lines would count
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
        gc.enable()
    return sum(lines)


def llm(*arguments, stdin=b"", environment=None, prefix=()):
    command = [*prefix, LLM, *map(str, arguments)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, env=os.environ | (environment or {}), timeout=300
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def serving(*arguments):
    """`llm serve` on a free port of loopback: its process and its URL."""
    with subprocess.Popen(
        [LLM, "serve", *map(str, arguments), "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server, next(line.split()[-1] for line in server.stderr if line.startswith("Ready"))
        finally:
            server.terminate()
            assert "Traceback" not in (log := server.stderr.read()), log
