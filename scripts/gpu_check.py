"""Checks snugllm on an NVIDIA GPU, and measures it. Offline, in under ten minutes, with one table.

    python scripts/gpu_check.py --results FOLDER    on a GPU
    python scripts/gpu_check.py --no-gpu            in Triton's interpreter, and compiling for several GPUs
    python scripts/gpu_check.py --no-gpu --quick    a selection of that, which the tests run

It runs from a checkout, installed or not. It needs torch, Triton, transformers, psutil and nvidia-ml-py,
and on a GPU up to 36 GB in the temporary folder (TMPDIR). The exit code is 1 if a check fails.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "scripts"))

from gpucheck.children import Children, Failed  # noqa: E402
from gpucheck.report import Results, Row, table  # noqa: E402

NEEDED = {name: name for name in ("torch", "triton", "transformers", "psutil")} | {"pynvml": "nvidia-ml-py"}
PARTS = ("kernels", "models", "compile", "sizes", "speed")
CAPABILITIES, RARER_CAPABILITIES = (80, 86, 89, 90, 120), (75, 100)
MOST_SECONDS = {"gpu": 570, "none": 3600}
LATER_SECONDS = {"compile": 0, "sizes": 130, "speed": 240}  # that are kept for a part on a GPU
# What it is called, the function, its arguments, and the variables that it runs under.
Job = tuple[str, str, tuple[object, ...], dict[str, str]]


def use_checkout(scratch: Path) -> None:
    """The root is the package, whatever its folder is called."""
    (scratch / "packages").mkdir()
    (scratch / "packages" / "snugllm").symlink_to(ROOT)
    paths = [str(scratch / "packages"), str(ROOT / "scripts")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*paths, os.environ.get("PYTHONPATH"))))
    os.environ |= {"SNUGLLM_HOME": str(scratch / "home"), "HF_HUB_OFFLINE": "1"}


def correctness_jobs(
    options: argparse.Namespace, for_models: dict[str, str], for_kernels: dict[str, str]
) -> Iterator[Job]:
    parts, quick = options.only, options.quick
    if "models" in parts:
        yield "Tiny models", "correctness.models", (quick,), for_models
        yield "Tiny models of other kinds", "correctness.kinds", (quick,), for_models
    if "kernels" in parts:
        for dtype in ("float16", "bfloat16", "float32"):
            yield f"Kernels, {dtype}", "operations.kernels", (dtype, quick), for_kernels
        yield "64-bit offsets", "operations.far_offsets", (), for_kernels


def run_jobs(jobs: list[Job], children: Children, scratch: Path, workers: int, results: Results) -> None:
    def run(job: Job) -> None:
        label, name, arguments, environment = job
        try:
            for row in children.stream(
                name, *arguments, Path(tempfile.mkdtemp(dir=scratch)), environment=environment
            ):
                results.add(Row(*row))
        except Failed as failure:
            results.add(Row(label, str(failure), "FAIL"))

    with ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(run, jobs))
        finally:
            children.stop()


def without_a_gpu(options: argparse.Namespace, scratch: Path, results: Results) -> None:
    from gpucheck.stand_in import FakeGpu, StandIn

    results.add(Row("GPU", "None: kernels are interpreted on the CPU, or compiled and not run"))
    # Races are not looked for in models, whose warm-up has all its sequences write to one page.
    plain, strict = (
        StandIn(finds_races=races).environment() | {"OMP_NUM_THREADS": "1"}
        for races in (False, not options.quick)
    )
    jobs = [*correctness_jobs(options, plain, strict)]
    capabilities = sorted(CAPABILITIES + RARER_CAPABILITIES * options.all_builds)
    for index, capability in enumerate(capabilities if "compile" in options.only else ()):
        share = (index, len(capabilities)) if options.quick else (0, 1)
        gpu = FakeGpu(capability=divmod(capability, 10))
        environment = StandIn([gpu], processors=128, triton="compile").environment()
        jobs.append(
            (
                f"Compiles for sm_{capability}",
                "compiling.builds",
                (capability, options.all_builds, *share),
                environment,
            )
        )
        if not options.quick:
            arguments = (capability, options.all_builds)
            jobs.append(
                (f"Tuning's variations for sm_{capability}", "compiling.variations", arguments, environment)
            )
    if "compile" in options.only:
        environment = StandIn([FakeGpu(capability=(8, 9))], processors=128, triton="compile").environment()
        jobs.append(("Instructions a weight", "counting.instructions", (options.quick,), environment))
    run_jobs(
        jobs,
        Children(MOST_SECONDS["none"], results.folder),
        scratch,
        min(8, len(os.sched_getaffinity(0))),
        results,
    )


def on_a_gpu(options: argparse.Namespace, scratch: Path, results: Results) -> None:
    from gpucheck.benchmark import benchmark
    from gpucheck.device import the_gpu
    from snugllm import Error
    from snugllm.engine.units import format_size

    try:
        device = the_gpu()
    except Error as error:
        results.add(Row("GPU", f"{error.message} Without a GPU, use --no-gpu.", "FAIL"))
        return
    memory = f"{format_size(device.free_bytes)} free of {format_size(device.total_bytes)}"
    facts = "{}, sm_{}{}, driver {}, {}".format(device.name, *device.capability, device.driver, memory)
    results.add(Row("GPU", facts))
    deadline = time.monotonic() + MOST_SECONDS["gpu"]

    def children(part: str) -> Children:
        """No part may take the time of those after it."""
        later = sum(LATER_SECONDS[each] for each in options.only if PARTS.index(each) > PARTS.index(part))
        return Children(deadline - time.monotonic() - later, results.folder)

    # Most of this is compiling. Each process takes a context, and one of them 4 GiB more.
    workers = max(1, min(8, device.cores // 2, (device.spare_bytes >> 30) - 5))
    if "kernels" in options.only:  # alone, since it reads the GPU's free memory
        run_jobs([("Memory and graphs", "driver.checks", (), {})], children("kernels"), scratch, 1, results)
    run_jobs([*correctness_jobs(options, {}, {})], children("models"), scratch, workers, results)
    if "sizes" in options.only:
        from gpucheck.real_sizes import FORMATS

        jobs: list[Job] = [(name, "real_sizes.matmuls", (name, options.rehearsal), {}) for name in FORMATS]
        jobs.insert(0, ("Attention of one token", "real_sizes.attention", (options.rehearsal,), {}))
        run_jobs(jobs, children("sizes"), scratch, min(workers, max(1, device.spare_bytes >> 32)), results)
        run_jobs(
            [("Kernels' times", "real_sizes.times", (options.rehearsal,), {})],
            children("sizes"),
            scratch,
            1,
            results,
        )
    if "speed" in options.only:
        try:
            for row in benchmark(device, children("speed"), scratch, rehearsal=options.rehearsal):
                results.add(row)
        except Failed as failure:
            results.add(Row("Speed and memory", str(failure), "FAIL"))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-gpu", action="store_true", help="all that can be checked without a GPU")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, help="compile is for --no-gpu, and sizes and speed for a GPU"
    )
    parser.add_argument(
        "--all-builds",
        action="store_true",
        help="also compile for sm_75 and sm_100, and rarer formats and types",
    )
    parser.add_argument(
        "--quick", action="store_true", help="fewer shapes and models, and each variant for one GPU"
    )
    parser.add_argument("--rehearsal", action="store_true", help="measure a tiny model, to try this script")
    parser.add_argument(
        "--results", type=Path, metavar="FOLDER", help="keep each row there as it comes, and the logs"
    )
    options = parser.parse_args()
    for unavailable in {*(options.only or ())} & ({"sizes", "speed"} if options.no_gpu else {"compile"}):
        parser.error(f"{unavailable} does not run {'with' if options.no_gpu else 'without'} --no-gpu")
    options.only = options.only or PARTS
    if options.all_builds and not (options.no_gpu and "compile" in options.only):
        parser.error("--all-builds is for the compile part of --no-gpu")
    if options.quick and (options.all_builds or not options.no_gpu):
        parser.error("--quick is for --no-gpu, without --all-builds")
    if sys.platform != "linux":
        parser.error("Triton needs Linux or WSL2")

    began, missing = time.monotonic(), [package for name, package in NEEDED.items() if not find_spec(name)]
    results = Results(options.results)
    if missing:
        results.add(Row("Packages", f"Missing: run `pip install {' '.join(missing)}`", "FAIL"))
    else:
        results.add(Row("Packages", ", ".join(f"{name} {version(name)}" for name in [*NEEDED][:3])))
        with tempfile.TemporaryDirectory(prefix="snugllm-gpu-check-") as scratch:
            use_checkout(Path(scratch))
            (without_a_gpu if options.no_gpu else on_a_gpu)(options, Path(scratch), results)
    results.add(Row("Time", f"{time.monotonic() - began:.0f} s"))
    print(table(results.rows))
    return any(row.verdict == "FAIL" for row in results.rows)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
