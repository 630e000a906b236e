"""What quantising costs: the mean KL divergence from bfloat16 along English text."""

import re
import shutil
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from snugllm import Engine, Sampling, Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.scheduler import Scheduler
from snugllm.engine.scheduling.sequence import Sequence

from .sides import heading, row
from .workload import MIB, MODEL

TOPICS = ("objects", "naming", "exceptions", "execmodel", "types", "import", "assignment", "calls")


def prose(topic: str) -> str:
    """From Python's language reference, which every installation has, without its code and tables."""
    paragraphs = (" ".join(part.split()) for part in topics[topic].split("\n\n"))
    return "\n\n".join(p for p in paragraphs if len(p) > 120 and not re.search(r"::=|>>>|---|\*\*\*|===", p))


def logprobs(settings: Settings, texts: list[list[int]]) -> torch.Tensor:
    """After every token of each text, as the engine gives them when it dequantised."""
    model, planned, rows = open_model(settings), plan(settings), []
    with closing(NativeRunner(model.spec, planned)) as runner:
        runner.load(model.checkpoint.source, model.checkpoint.tensors)
        scheduler, sequences = Scheduler(planned.capacity), [Sequence(text[:1]) for text in texts]
        for sequence in sequences:
            scheduler.add(sequence)
        for position in range(1, len(texts[0]) + 1):
            chunks = scheduler.next_batch()
            runner.run(chunks, [Sampler(Sampling(temperature=0), [], 1) for _ in chunks])
            scheduler.commit(chunks)
            rows.append(torch.as_tensor(runner.buffers["logits"][: len(texts)]).log_softmax(-1))
            for sequence, text in zip(sequences, texts, strict=True):
                sequence.tokens.extend(text[position : position + 1])
    return torch.cat(rows)


def as_llama_cpp_rounds(source: Path, folder: Path, bits: int) -> int:
    """Writes the numbers of Q8_0 or Q4_0, with the embedding in Q8_0. Says how many bytes they take."""
    total_bytes = 0
    for path in source.iterdir():
        if path.suffix != ".safetensors":
            shutil.copy(path, folder)
            continue
        tensors = load_file(path)
        for name, weight in tensors.items():
            if weight.dim() == 1:
                total_bytes += 4 * len(weight)
                continue
            blocks, narrow = weight.float().view(-1, 32), bits == 4 and ".layers." in name
            largest = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
            scale = largest / -8 if narrow else largest.abs() / 127
            quantised = (blocks / scale).nan_to_num(0).round().clamp(max=7 if narrow else 127)
            tensors[name] = (quantised * scale.half().float()).view_as(weight)
            total_bytes += len(blocks) * (18 if narrow else 34)
        save_file(tensors, folder / path.name)
    return total_bytes


def quality(model: str = MODEL, tokens: int = 384) -> None:
    Engine(Settings(model, max_model_len=64)).close()  # downloads it
    source = open_model(Settings(model)).checkpoint.source.path
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [tokenizer.encode(prose(topic)[:6000])[:tokens] for topic in TOPICS]
    texts = [text for text in texts if len(text) == tokens]
    sizes = {"max_model_len": len(texts) * tokens + 16, "max_num_seqs": len(texts)}
    settings = Settings(model, dtype="bfloat16", **sizes)
    exact = logprobs(settings, texts)
    print(f"{model}, {len(exact):,} tokens\n")
    heading("", "Mean KL", "Same top token", "Weights, MiB")

    def report(label: str, settings: Settings, size_bytes: int = 0) -> None:
        found = logprobs(settings, texts)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        same = (exact.argmax(-1) == found.argmax(-1)).float().mean()
        size_bytes = size_bytes or plan(settings).weights_bytes
        row(label, f"{divergence:.2g}", f"{same:.1%}", f"{size_bytes / MIB:.1f}")

    for bits in (8, 4):
        report(f"`--quantization int{bits}`", replace(settings, quantization=f"int{bits}"))
        with tempfile.TemporaryDirectory() as folder:
            size_bytes = as_llama_cpp_rounds(source, Path(folder), bits)
            report(f"Rounded as Q{bits}_0", Settings(folder, dtype="float32", **sizes), size_bytes)
    report("`--kv-cache-dtype fp8`", replace(settings, kv_cache_dtype="fp8"))
