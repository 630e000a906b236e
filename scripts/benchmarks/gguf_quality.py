"""The KL divergence of a GGUF file from its BF16 original, in our engine and in llama.cpp.

Both see the same tokens, and each is compared with its own BF16 where llama-perplexity scores.
"""

import re
import struct
import tempfile
from pathlib import Path

from torch import Tensor

from snugllm import Settings

from .llama_cpp_files import TYPES, gguf_file, tool
from .quantisation_quality import TOPICS, logprobs, prose
from .sides import heading, row
from .workload import MODEL, output_of

CONTEXT = 512


def gguf_quality(
    llama_cpp: str = "llama.cpp", model: str = MODEL, formats: tuple[str, ...] = TYPES, chunks: int = 8
) -> None:
    checkout, scored = Path(llama_cpp), slice(CONTEXT // 2, CONTEXT - 1)

    def theirs(kind: str, *flags: object) -> str:
        shared = ("-m", gguf_file(checkout, model, kind), "-c", CONTEXT, "--kl-divergence-base", base)
        return output_of(tool(checkout, "llama-perplexity"), *shared, *flags)

    def ours(kind: str) -> Tensor:
        sizes = {"max_model_len": len(texts) * CONTEXT + 16, "max_num_seqs": len(texts)}
        return logprobs(Settings(gguf_file(checkout, model, kind), **sizes), texts).view(
            CONTEXT, len(texts), -1
        )[scored]

    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder, "text"), Path(folder, "logits")
        text.write_text("\n\n".join(map(prose, TOPICS)), "utf-8")
        theirs("BF16", "-f", text, "--chunks", chunks)
        with open(base, "rb") as stored:  # a signature, three sizes, and then the tokens
            *_, count = struct.unpack("<8s3i", stored.read(20))
            texts = [list(struct.unpack(f"<{CONTEXT}i", stored.read(4 * CONTEXT))) for _ in range(count)]
        exact = ours("BF16")
        print(f"{model}: mean KL divergence over {exact[..., 0].numel():,} tokens\n")
        heading("File", "snugllm", "llama.cpp", "Ratio")
        for kind in formats:
            we = float((exact.exp() * (exact - ours(kind))).sum(-1).mean())
            they = float(re.findall(r"Mean +KLD: +([\d.]+)", theirs(kind, "--kl-divergence"))[0])
            row(kind, f"{we:.3g}", f"{they:.3g}", f"{we / they:.2f}")
