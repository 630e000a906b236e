"""How the estimate for vLLM does on a table of real start-ups. docs/reference/measurements.md has the method.

    python -P scripts/vllm_accuracy.py TSV MODELS_FOLDER [MODELS_FOLDER ...]

A folder of models has a config for each, in a folder named `owner--name`. The exit code is 1 if a failed
start is called safe, or under 70% of the good ones are.
"""

import argparse
import csv
from pathlib import Path

from snugllm import Settings
from snugllm.engine.diagnosis.vllm.estimate import estimate_vllm
from snugllm.engine.hardware.device import absent_gpu
from snugllm.engine.hardware.gpu_catalog import matches
from snugllm.engine.models.model import open_model
from snugllm.engine.units import GIB

COUNTS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens")


def gpu_of(row):
    """By the size that the log printed, or else by a name that means one size."""
    listed = matches(row["gpu"])
    sizes = {float(row["total_gib"])} if row["total_gib"] else {gpu.usable_gib for gpu in listed}
    if len(sizes) != 1:
        return None
    return absent_gpu(row["gpu"], int(sizes.pop() * GIB), listed[0].capability if listed else None)


def run_of(row, folder, gpu):
    settings = Settings(
        folder,
        gpu_memory_utilization=float(row["gpu_memory_utilization"] or 0) or None,
        dtype=row["dtype"] or "auto",
        kv_cache_dtype=row["kv_cache_dtype"] or "auto",
        **{name: row[name] or None for name in COUNTS},
    )
    return estimate_vllm(open_model(settings), settings, gpu, int(row["tensor_parallel_size"] or 1)).asked


def judge(row, folders):
    """`safe` or `unsafe`, or else what the row lacks; and figures beside the log's."""
    folder = next(filter(Path.is_dir, (x / row["model"].replace("/", "--") for x in folders)), None)
    if not folder:
        return "no config", ""
    gpu = gpu_of(row)
    run = run_of(row, folder, gpu or absent_gpu("", 24 * GIB))  # weights and a sequence need no GPU
    sizes = {
        "weights": (run.weights_bytes, row["weights_gib"]),
        "sequence": (run.sequence_bytes, row["kv_needed_gib"]),
    }
    if gpu and row["gpu_memory_utilization"]:
        verdict = "safe" if run.safe else "unsafe"
        sizes["KV cache"] = (run.kv_cache_bytes, row["kv_available_gib"])
    elif row["outcome"] == "failed" and row["kv_available_gib"]:
        fits = run.sequence_bytes <= float(row["kv_available_gib"]) * GIB
        verdict = f"{'safe' if fits else 'unsafe'} by KV cache"
    else:
        verdict = "no share" if gpu else "no GPU"
    return verdict, ", ".join(
        f"{k} {ours / GIB:.2f} ({float(log):.2f})" for k, (ours, log) in sizes.items() if log
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tsv", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    verdicts = {"started": [], "failed": []}
    print("line, outcome, verdict, model, our GiB (the log's)")
    with arguments.tsv.open(encoding="utf-8-sig", newline="") as table:
        for number, row in enumerate(csv.DictReader(table, delimiter="\t"), 2):
            verdict, figures = judge(row, arguments.folders)
            verdicts[row["outcome"]].append(verdict)
            print(
                f"{number:3} {row['outcome']:8}{verdict:20}{row['model'].partition('/')[2][:34]:35}{figures}"
            )
    safe, judged = {}, {}
    for outcome, found in verdicts.items():
        safe[outcome] = sum(verdict.startswith("safe") for verdict in found)
        judged[outcome] = sum("safe" in verdict for verdict in found)
        print(f"{outcome}: {len(found)} rows, {judged[outcome]} judged, {safe[outcome]} called safe")
    return int(safe["failed"] > 0 or safe["started"] < 0.7 * max(1, judged["started"]))


if __name__ == "__main__":
    raise SystemExit(main())
