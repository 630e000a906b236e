"""The doctor's findings as plain data: what `--json` prints. Keys may be added, and never removed."""

from dataclasses import asdict
from typing import Any

from ..engine.errors import Error
from ..engine.families.model import open_model
from ..engine.planning.advice import recommend, refusal
from ..engine.planning.choice import Choice, choose
from ..engine.planning.solver import pose, solve
from ..engine.settings import Settings

Report = dict[str, Any]

_PLAN_KEYS = (
    *("weights_bytes", "kv_cache_bytes", "activation_bytes", "runtime_bytes", "total_bytes"),
    *("kv_bytes_per_token", "kv_cache_tokens", "sequence_bytes"),
    *(
        "max_model_len",
        "max_num_seqs",
        "max_num_batched_tokens",
        "backend",
        "dtype",
        "kv_cache_dtype",
        "quantization",
        "runtime_measured",
        "estimated",
    ),
)


def finding(error: Error, severity: str = "error") -> dict[str, str]:
    return {"code": error.code, "severity": severity, "message": error.message, "fix": error.fix}


def machine_report(choice: Choice | None = None) -> Report:
    choice = choice or choose(Settings("any"))
    device = choice.device
    return {
        "schema": 1,
        "device": {
            key: getattr(device, key) for key in ("kind", "name", "total_bytes", "free_bytes", "label")
        },
        **dict.fromkeys(("model", "fits", "plan", "recommended")),
        "findings": [asdict(notice) for notice in choice.notices],
    }


def model_report(settings: Settings) -> Report:
    model = open_model(settings)
    problem, checkpoint = pose(model, settings, "serve"), model.checkpoint
    plan, advice = solve(problem), recommend(problem)
    report = machine_report(Choice(problem.device, problem.backend, problem.notices))
    report["model"] = {
        "name": checkpoint.name,
        "architecture": model.spec.architecture,
        "parameters": model.parameters,
        "max_model_len": model.spec.max_model_len,
    }
    report["fits"] = problem.fits(plan)
    report["plan"] = {key: getattr(plan, key) for key in _PLAN_KEYS}
    if advice:
        report["recommended"] = {
            "gpu_memory_utilization": advice.gpu_memory_utilization,
            "max_model_len": advice.plan.max_model_len,
            "max_num_seqs": advice.plan.max_num_seqs,
            "longest_model_len": advice.longest_model_len,
            "command": advice.command,
        }
    if not report["fits"]:
        report["findings"].append(finding(refusal(problem, plan, advice)))
    unrunnable = "error" if checkpoint.tensors else "warning"  # a lone config is there to be planned
    for check, severity in ((checkpoint.check_runnable, unrunnable), (checkpoint.download_bytes, "error")):
        try:
            check()
        except Error as error:
            report["findings"].append(finding(error, severity))
    return report
