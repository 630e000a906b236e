"""The kernels against the reference, and whole models against transformers."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from snugllm import Engine, Sampling, Settings, plan
from snugllm.engine.families.model import open_model
from snugllm.engine.planning.choice import choose, usable_dtypes
from snugllm.engine.planning.device import Device
from snugllm.engine.runtime.profile import warm_up
from snugllm.engine.runtime.runner import Runner
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.scheduler import Scheduler
from snugllm.engine.scheduling.sequence import Sequence
from snugllm.kernels.cuda.selfcheck import Checks
from snugllm.kernels.interface import Batch, Heads, Resources, Unavailable
from snugllm.kernels.registry import BUILT_IN, open_backend
from snugllm.kernels.trial import HeadShape, Trial

from .checkpoints import TINY, write_random
from .report import Row, checked

HEAD_SIZES, GROUPS = (64, 80, 96, 128, 256), (1, 3, 4, 7)
_ON_CARD = {"device": "cuda", "backend": "cuda"}


def _card() -> tuple[Device, tuple[str, ...]]:
    device = choose(Settings("any", **_ON_CARD)).device
    return device, usable_dtypes(device, BUILT_IN["cuda"])


def kernels(dtype: str, _: Path) -> Iterator[Row]:
    device, dtypes = _card()
    if dtype not in dtypes:
        yield Row(f"Kernels, {dtype}", "The card does not have this type")
        return
    shapes = [HeadShape(2 * group, 2, size, group > 3) for size, group in product(HEAD_SIZES, GROUPS)]
    # The indexing is the same in every type, so the others take each size and each group once.
    shapes = shapes if dtype == "float16" else [shapes[at] for at in (3, 6, 9, 12, 19)]
    trial = Trial(device.label, device.uuid, dtype, dtype, False, 1001, 20_011, (101, 2048), ())
    try:
        with closing(Checks(trial)) as checks:
            checks.rows()
            checks.linear()
            checks.sampling()
            for shape in shapes:
                checks.attention(shape)
    except Unavailable as failure:
        yield Row(f"Kernels, {dtype}", failure.cause, "FAIL")
        return
    name, share = max(checks.worst.items(), key=lambda item: item[1])
    tried = f"{len(checks.worst)} operations, {len(shapes)} head shapes"
    yield Row(f"Kernels, {dtype}", f"{tried}; worst: {name}, {share:.0%} of its tolerance", "pass")


def far_pages(_: Path) -> Iterator[Row]:
    """The same three tokens through the first page and the last of a cache of more than 2**31 numbers."""
    device, pages, size = _card()[0], (1 << 19) + 8, 128
    if device.spare_bytes < 5 << 30:
        yield Row("64-bit offsets", "Not run: it takes 5 GiB of the card")
        return
    backend = open_backend("cuda", Resources(1, Path(), lambda _: None, device.label, device.uuid))
    with closing(backend), backend.card.active():
        count = 2 * pages * 16 * size
        cache = backend.allocate(2 * (count + 16 * size), sparse=True).view(torch.float16)
        # To halve the memory, the values are the keys' buffer moved on by a page.
        keys, values = (cache[skip : skip + count].view(2, pages, 16, size) for skip in (0, 16 * size))
        scratch, outputs = backend.allocate(1 << 20, sparse=False), []
        qkv, rotary = (torch.randn(3, width).to(backend.card.device) for width in (6 * size, size))
        heads = Heads(2, 2, size, 0.1, None, rotary, keys, values)
        for page in (0, pages - 2):
            numbers = ([0, 1, 2], [0, 0, 0], [0, 3], [[page]])
            batch = Batch(*(torch.tensor(n, dtype=torch.int32, device=backend.card.device) for n in numbers))
            rows, out = qkv.half(), qkv[:, : 2 * size].half() * torch.nan
            backend.rotate_and_cache(rows, heads, batch)
            backend.attend(rows, heads, batch, scratch=scratch.zero_(), out=out)
            outputs.append(
                torch.cat((out.flatten(), keys[1, page].flatten(), values[1, page].flatten())).cpu()
            )
        alone = rows[0, -2 * size :].cpu()  # the first token sees only itself, so it gets its own values
    holds = torch.equal(*outputs) and torch.equal(outputs[1][: 2 * size], alone)
    yield checked("64-bit offsets", f"The last page of {count:,} numbers gives what the first does", holds)


def _generate(
    folder: Path, prompts: list[list[int]], **options: object
) -> tuple[list[list[int]], torch.Tensor]:
    """Greedily, all at once. Sequence i gets 3 + i tokens, so that the batch shrinks through the graphs."""
    settings = Settings(folder, max_model_len=128, max_num_seqs=4, max_num_batched_tokens=48, **_ON_CARD)
    model, planned = open_model(Settings(folder)), plan(replace(settings, **options))
    with closing(Runner(model.spec, planned)) as runner:
        warm_up(runner, model.spec, planned)
        runner.load(model.checkpoint.source, model.checkpoint.tensors)
        scheduler, logits = Scheduler(planned.capacity), {Sequence(prompt): [] for prompt in prompts}
        lengths = {sequence: 3 + index for index, sequence in enumerate(logits)}
        for sequence in logits:
            scheduler.add(sequence)
        while chunks := scheduler.next_batch():
            sampled = [chunk.sequence for chunk in chunks if chunk.samples]
            picks = runner.run(chunks, [Sampler(Sampling(temperature=0), [], 1) for _ in sampled])
            scheduler.commit(chunks)
            with runner.backend.card.active():
                rows = runner.buffers["logits"].cpu()
            for sequence, pick, row in zip(sampled, picks, rows, strict=False):
                sequence.tokens.append(pick.token)
                logits[sequence].append(row)
                if sequence.generated == lengths[sequence]:
                    scheduler.remove(sequence)
    return [list(s.tokens) for s in logits], torch.stack([row for rows in logits.values() for row in rows])


def models(scratch: Path) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    def theirs(folder: Path, texts: list[list[int]], dtype: str) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        with torch.no_grad():
            rows = (model(torch.tensor([text[:-1]])).logits[0] for text in texts)
            return torch.cat(
                [row[len(prompt) - 1 :] for row, prompt in zip(rows, prompts, strict=True)]
            ).float()

    prompts = [[(7 * at * length) % 1000 for at in range(length)] for length in (70, 1, 19)]
    llama = write_random(scratch / "llama", TINY, 0.15)
    qwen = TINY | {"model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": True}
    qwen |= {"use_sliding_window": True, "sliding_window": 23, "max_window_layers": 1}
    for name, folder in (("llama", llama), ("windowed qwen3", write_random(scratch / "qwen", qwen, 0.15))):
        texts, ours = _generate(folder, prompts, dtype="float32")
        error = float((ours - theirs(folder, texts, "float32")).abs().max())
        yield checked(f"Tiny {name}, float32", f"Logits within {error:.1e} of transformers'", error < 1e-4)

    dtype = _card()[1][0]
    texts, ours = _generate(llama, prompts, dtype=dtype)
    exact = theirs(llama, texts, "float32")
    errors = [float((found - exact).abs().mean()) for found in (ours, theirs(llama, texts, dtype))]
    result = "Mean distance from float32: {:.4f}; transformers' {:.4f}".format(*errors)
    yield checked(f"Tiny llama, {dtype}", result, errors[0] <= errors[1])

    (texts, ours), (eager_texts, eager) = (
        _generate(llama, prompts, dtype="float32", enforce_eager=eager) for eager in (False, True)
    )
    error = float((ours - eager).abs().max())  # padding changes the order of cuBLAS's sums
    holds = texts == eager_texts and error < 2e-5
    yield checked("Graphs against eager", f"{len(ours)} tokens, logits within {error:.1e}", holds)

    for backend in ("cuda", "reference"):
        options = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 32, "dtype": "float32"}
        with Engine(Settings(llama, device="cuda", backend=backend, **options)) as engine:
            sampling = Sampling(temperature=0, max_tokens=len(texts[2]) - len(prompts[2]), ignore_eos=True)
            reply = [token for delta in engine.complete(prompts[2], sampling) for token in delta.token_ids]
        result = f"Starts on {engine.plan.device}, and gives the same {len(reply)} tokens"
        yield checked(f"Engine, {backend} back end", result, prompts[2] + reply == texts[2])
