"""Each side's distance from transformers' float32, in the top 20 logprobs along one text."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from snugllm import Engine, Sampling, Settings

from .sides import heading, row
from .workload import MODEL


def accuracy(model: str = MODEL, tokens: int = 256) -> None:
    exact, rounded = (AutoModelForCausalLM.from_pretrained(model, dtype=t) for t in ("float32", "bfloat16"))
    prompt = AutoTokenizer.from_pretrained(model)("The history of the lighthouse", return_tensors="pt")
    text = exact.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, repetition_penalty=1.2)
    with torch.no_grad():
        truth, theirs = (each(text).logits[0].float().log_softmax(-1) for each in (exact, rounded))
    print(f"{model}, {len(truth)} positions\n")
    heading("", "Mean error", "Largest")
    prefixes = [text[0, : end + 1].tolist() for end in range(len(truth))]
    for dtype in ("float32", "bfloat16"):
        with Engine(Settings(model, dtype=dtype)) as engine:
            deltas = [next(engine.complete(each, Sampling(max_tokens=1, logprobs=20))) for each in prefixes]
        tops = [delta.top_logprobs[0] for delta in deltas]
        ids = torch.tensor([list(top) for top in tops])
        sides = {"snugllm": torch.tensor([list(top.values()) for top in tops])}
        sides |= {"transformers": theirs.gather(1, ids)} if dtype == "bfloat16" else {}
        for side, found in sides.items():
            errors = (found - truth.gather(1, ids)).abs()
            row(f"{side}, {dtype}", f"{errors.mean():.2g}", f"{errors.max():.2g}")
