"""The options of `llm doctor`."""

from typing import Annotated

import typer

from ...engine.errors import BadSetting
from ...engine.settings import Settings, flag
from ..options import ModelArgument, Options, with_shared_options

_INCOMPATIBLE = {"--gpu": ["--gpu-memory"], "--verify": ["--gpu", "--gpu-memory", "--engine"]}


@with_shared_options
def doctor(
    options: Options,
    model: ModelArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help='Plan for another GPU, such as 4090 or "A100 80GB".')
    ] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan for a GPU with this much VRAM, as in 24GiB.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Load the model, run the worst case, and measure it.")
    ] = False,
    log: Annotated[
        str | None, typer.Option(metavar="FILE", help="Explain another engine's start-up log; - is stdin.")
    ] = None,
    engine: Annotated[
        str, typer.Option(metavar="NAME", help="vllm, to estimate settings for vLLM.", show_default=False)
    ] = "snugllm",
) -> None:
    """Say what fits and how to run it, before any download. With no MODEL, check this machine."""
    from ...engine.hardware.gpu_catalog import named_gpu, sized_gpu
    from ..doctor.model import look_at_model
    from ..doctor.report import conclude, errors_as_json
    from ..doctor.screen import Screen

    with errors_as_json(as_json):
        engine = engine.strip().lower()
        if engine not in ("snugllm", "vllm"):
            raise BadSetting(f"--engine is {engine[:60]!r}.", "Choose from snugllm and vllm.")
        given = {
            "--gpu": gpu is not None,
            "--gpu-memory": gpu_memory is not None,
            "--verify": verify,
            "--engine": engine == "vllm",
        }
        _check([*(name for name in given if given[name]), *map(flag, options)], model, log)
        screen = None if as_json else Screen()
        other_gpu = None if gpu is None else named_gpu(gpu)
        if gpu_memory is not None:
            other_gpu = sized_gpu(gpu_memory)
        if log is not None:
            from ..doctor.log import look_at_log

            result = look_at_log(log, screen)
        elif model is None:
            from ..doctor.machine import look_at_machine

            result = look_at_machine(screen)
        elif engine == "vllm":
            from ..doctor.vllm import look_for_vllm

            result = look_for_vllm(model, options, other_gpu, screen)
        else:
            result = look_at_model(Settings(model, **options), other_gpu, screen)
            if verify and result["fits"]:
                from ..doctor.verify import verified

                chosen = result["model"]["name"] if result["quantisations"] else model
                result = verified(Settings(chosen, **options), result, screen)
    conclude(result, as_json)


def _check(flags: list[str], model: str | None, log: str | None) -> None:
    if log is not None and (flags or model is not None):
        unused = flags[0] if flags else "MODEL"
        raise BadSetting(f"--log reads a log, and has no use for {unused}.", "Give it alone.")
    if flags and model is None:
        raise BadSetting(f"{flags[0]} needs a model to plan.", f"Use `llm doctor MODEL {flags[0]} ...`.")
    for first, others in _INCOMPATIBLE.items():
        if first in flags and (clashing := [other for other in others if other in flags]):
            raise BadSetting(f"{first} and {clashing[0]} do not go together.", "Give one.")
