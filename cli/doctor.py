"""`llm doctor`: the report, for a person or as JSON."""

import json

import typer
from rich.table import Table

from ..engine.checkpoint.suggestions import DEFAULT_MODELS
from ..engine.errors import BadSetting, DoesNotFit, Error
from ..engine.settings import Settings, flag
from ..engine.units import format_size
from .options import Options
from .report import Report, finding, machine_report, model_report
from .terminal import LABELS, console, counted, styled


def run_doctor(model: str | None, options: Options, as_json: bool) -> None:
    try:
        if model is None and options:
            raise BadSetting(f"{flag(next(iter(options)))} needs a model to plan.", "Use `llm doctor MODEL`.")
        report = machine_report() if model is None else model_report(Settings(model, **options))
    except Error as error:
        if as_json:
            print(json.dumps(machine_report() | {"findings": [finding(error)]}, indent=2))
        raise
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if any(found["severity"] == "error" for found in report["findings"]):
        raise typer.Exit(1)


def _show(report: Report) -> None:
    out, device, model, advice = console(), report["device"], report["model"], report["recommended"]
    memory = f"{format_size(device['free_bytes'])} free of {format_size(device['total_bytes'])}"
    machine = styled(f"{device['name']} ({device['label'].replace('cpu', 'CPU')}), {memory}")
    if model is None:
        out.print(machine)
        _show_findings(report)
        out.print(styled(f"\nTo see what fits, name a model: llm doctor {DEFAULT_MODELS[0]}"))
        return

    verdict = ("fits", "bold green") if report["fits"] else ("does not fit", "bold red")
    out.print(
        styled(
            (model["name"], "bold"),
            " ",
            verdict,
            " with these settings" if advice and not report["fits"] else "",
        )
    )
    size = (
        f"{model['parameters'] / 1e9:.1f}B"
        if model["parameters"] >= 1e9
        else f"{model['parameters'] / 1e6:.0f}M"
    )
    out.print(styled(f"{model['architecture']}, {size} parameters, up to {model['max_model_len']:,} tokens"))
    out.print(machine, end="\n\n")
    out.print(_memory_table(report["plan"]), soft_wrap=False)
    _show_findings(report)
    if advice:
        context = f"a context of {advice['max_model_len']:,} tokens"
        if advice["longest_model_len"] > advice["max_model_len"]:
            context += f" (up to {advice['longest_model_len']:,} would fit)"
        out.print(styled(f"\n{'To serve it' if report['fits'] else 'This fits,'} with {context}:"))
        out.print(styled("  ", (advice["command"], "bold")), soft_wrap=True)


def _show_findings(report: Report) -> None:
    for found in report["findings"]:
        console().print(styled("\n", LABELS[found["severity"]], found["message"]))
        if found["fix"] and not (report["recommended"] and found["code"] == DoesNotFit.code):
            console().print(styled(found["fix"]))


def _memory_table(plan: Report) -> Table:
    cache, growing = f"{plan['kv_cache_tokens']:,} tokens", plan["kv_bytes_per_token"]
    cache += f" at {format_size(growing)} each" * bool(growing)
    if (windows := plan["kv_cache_bytes"] - plan["kv_cache_tokens"] * growing) > 4096:
        cache += f", and {format_size(windows)} for windows" if growing else ", of which windows are held"
    step = f"{plan['max_num_batched_tokens']:,} tokens a step, {counted(plan['max_num_seqs'], 'sequence')}"
    runtime = (
        "as measured here, with a margin" if plan["runtime_measured"] else "estimated until the first start"
    )
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column()
    table.add_column(justify="right", no_wrap=True)
    table.add_column(style="dim")
    for label, key, detail in (
        ("Weights", "weights_bytes", plan["quantization"] or plan["dtype"]),
        ("Cache", "kv_cache_bytes", cache),
        ("Activations", "activation_bytes", step),
        ("Runtime", "runtime_bytes", runtime),
        (
            "Total",
            "total_bytes",
            "an estimate, " * plan["estimated"] + f"for a context of {plan['max_model_len']:,} tokens",
        ),
    ):
        table.add_row(label, format_size(plan[key]), detail, style="bold" if label == "Total" else None)
    return table
