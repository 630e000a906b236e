"""The options of `llm doctor`."""

from typing import Annotated, Any

import typer

from ...engine.errors import BadSetting
from ...engine.settings import Settings, flag
from ..options import ModelArgument, MoreModels, Options, with_shared_options

_DESCRIBE_A_MACHINE = ("--gpu", "--gpu-memory", "--ram", "--no-display")
_INCOMPATIBLE = {
    "--gpu": ["--gpu-memory"],
    "--verify": ["--gpu", "--gpu-memory", "--ram", "--engine"],
    "--tune": ["--gpu", "--gpu-memory", "--ram", "--engine", "--verify"],
    "--engine": ["--ram"],
}


@with_shared_options
def doctor(
    context: typer.Context,
    options: Options,
    model: ModelArgument = None,
    more: MoreModels = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help='Plan for other GPUs: 4090, "A100 80GB" or 3090,3060.')
    ] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan for a GPU with this much VRAM, as in 24GiB.")
    ] = None,
    ram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan for a machine with this much RAM, as in 32GiB.")
    ] = None,
    no_display: Annotated[
        bool, typer.Option("--no-display", help="The consumer GPU that --gpu names drives no display.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Load the model, run the worst case, and measure it.")
    ] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Tune the GPU's kernels for the model, then load and time it.")
    ] = False,
    log: Annotated[
        str | None, typer.Option(metavar="FILE", help="Explain another engine's start-up log; - is stdin.")
    ] = None,
    engine: Annotated[
        str, typer.Option(metavar="NAME", help="vllm, to estimate settings for vLLM.", show_default=False)
    ] = "snugllm",
) -> None:
    """Say what fits and how to run it, before any download. With no MODEL, check and suggest."""
    from ...engine.hardware.gpu_catalog import other_machine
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
            "--ram": ram is not None,
            "--no-display": no_display,
            "--verify": verify,
            "--tune": tune,
            "--engine": engine == "vllm",
        }
        _check(
            [*(name for name in given if given[name]), *map(flag, options)],
            model if model is not None else context.obj and context.obj.path,
            log,
        )
        screen = None if as_json else Screen()
        elsewhere = other_machine(gpu, gpu_memory, ram, display=not no_display)
        if log is not None:
            from ..doctor.log import look_at_log

            result = look_at_log(log, screen)
        elif more or context.obj:
            from ..doctor.several import look_at_models

            if alone := [name for name in ("--verify", "--tune", "--engine") if given[name]]:
                raise BadSetting(f"{alone[0]} is for one model at a time.", "Give one MODEL, and no list.")
            typed = [] if model is None else [model, *(more or ())]
            result = look_at_models(typed, context.obj, options, elsewhere, screen)
        elif model is None and elsewhere:
            from ..doctor.suggestions import look_at_other_machine

            result = look_at_other_machine(elsewhere, screen)
        elif model is None:
            from ..doctor.machine import look_at_machine

            result = look_at_machine(screen)
        elif engine == "vllm":
            from ..doctor.vllm import look_for_vllm

            result = look_for_vllm(model, options, elsewhere, screen)
        else:
            result = look_at_model(Settings(model, **options), elsewhere, screen)
            if (verify or tune) and _worth_loading(result):
                from ..doctor.tune import tuned
                from ..doctor.verify import verified

                chosen = result["model"]["name"] if result["quantisations"] else model
                result = (verified if verify else tuned)(Settings(chosen, **options), result, screen)
    conclude(result, as_json)


def _worth_loading(result: dict[str, Any]) -> bool:
    """A guess is measured too, if it is within the budget."""
    return bool(
        result["fits"] or (result["fits"] is None and result["recommended"] and not result["ways_out"])
    )


def _check(flags: list[str], model: str | None, log: str | None) -> None:
    if log is not None and (flags or model is not None):
        unused = flags[0] if flags else "MODEL"
        raise BadSetting(f"--log reads a log, and has no use for {unused}.", "Give it alone.")
    if model is None and (idle := [each for each in flags if each not in _DESCRIBE_A_MACHINE]):
        raise BadSetting(f"{idle[0]} needs a model to plan.", f"Use `llm doctor MODEL {idle[0]} ...`.")
    if "--no-display" in flags and "--gpu" not in flags:
        raise BadSetting("--no-display describes the GPU that --gpu names.", "Add --gpu, or leave it out.")
    for first, others in _INCOMPATIBLE.items():
        if first in flags and (clashing := [other for other in others if other in flags]):
            raise BadSetting(f"{first} and {clashing[0]} do not go together.", "Give one.")
