"""`llm doctor MODEL`: all that can be said of a model on a device without loading it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..checkpoint.formats.gguf.chat_templates import NO_TEMPLATE, chat_templates
from ..errors import Error, Unsupported
from ..events import Notice
from ..hardware import bandwidth
from ..hardware.device import Device
from ..models.model import Model, open_model
from ..planning.advice.capacity_table import CapacityOption, capacity_table, split_capacity_table
from ..planning.advice.certainty import doubt
from ..planning.advice.remedies import Remedy, as_asked, find_remedies
from ..planning.advice.verdict import at_once, refusal
from ..planning.advice.wording import plan_notices
from ..planning.plan import Plan
from ..planning.problem import Problem, pose
from ..planning.quantisations import Candidate, compare
from ..planning.solver import SHORT_CONTEXT, USEFUL_CONTEXT, solve
from ..planning.speed import LOCALITIES, Speed
from ..settings import TEXT_SETTINGS, Settings
from .machine.c_compiler import compiler_notice

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str = ""

    @classmethod
    def of(cls, found: Error | Notice, severity: Severity = "error") -> "Finding":
        severity = found.severity if isinstance(found, Notice) else severity
        return cls(found.code, severity, found.message, found.fix)


@dataclass(frozen=True)
class Examination:
    problem: Problem
    plan: Plan  # for the settings asked for, even if they do not fit
    shortfall: Finding | None
    remedies: list[Remedy]  # for the shortfall
    recommended: Remedy | None
    bytes_a_second: int | None
    measured_under_load: bool
    capacity_table: list[CapacityOption]
    findings: list[Finding]  # besides the shortfall
    quantisations: Sequence[Candidate]  # if the model's name left the choice open
    doubt: Finding | None = None  # the plan is a guess. This is also the shortfall, if there is one
    speeds: Sequence[Speed] = ()  # estimates for each of LOCALITIES, if the plan fits and its device is rated

    @property
    def fits(self) -> bool | None:
        return None if self.doubt else not self.shortfall

    @property
    def runnable(self) -> bool:
        """Whether the model could run, once its files are downloaded."""
        return not any(finding.code == Unsupported.code for finding in self.findings)


def examine(settings: Settings, *elsewhere: Device) -> Examination:
    model = open_model(settings)
    text_notices = _text_notices(model, settings)
    compared = compare(model, lambda each: pose(each, settings, "serve", *elsewhere), every=True)
    problem = compared.problem
    rate = bandwidth.bytes_a_second(problem.device)
    plan = solve(problem := replace(problem))  # afresh, with what has just been measured
    if problem.host and plan.capacity.stages and not bandwidth.known_bytes_a_second(problem.host):
        bandwidth.bytes_a_second(problem.host)
        plan = solve(problem := replace(problem))
    fits, generates = problem.fits(plan), model.task == "generate"
    notices = (*text_notices, *problem.notices, *(plan_notices(problem, plan) if fits else ()))
    table = (
        split_capacity_table(problem, plan)
        if fits and plan.capacity.stages
        else capacity_table(problem, rate)
        if generates
        else []
    )
    is_timed = fits and generates and rate and not plan.estimated and problem.backend in ("cpu", "cuda")
    remedies = [] if fits else find_remedies(problem)
    short_context = _short_context(problem, plan) if fits and generates else ()
    guess = Finding.of(unknown, "warning") if (unknown := doubt(problem, plan)) else None
    return Examination(
        problem=problem,
        plan=plan,
        shortfall=None if fits else guess or Finding.of(refusal(problem, plan, remedies)),
        remedies=remedies,
        recommended=as_asked(problem, plan) if fits else at_once(remedies),
        bytes_a_second=rate,
        measured_under_load=bandwidth.measured_under_load(problem.device),
        capacity_table=table,
        findings=[*map(Finding.of, notices), *_obstacles(problem), *short_context],
        quantisations=compared.candidates,
        doubt=guess,
        speeds=[problem.speed(plan.capacity, locality) for locality in LOCALITIES] if is_timed else [],
    )


def _text_notices(model: Model, settings: Settings) -> Sequence[Notice]:
    """Refuses what `llm serve` would. Only these options make it worth importing Jinja and the parsers."""
    if all(getattr(settings, name) == getattr(Settings, name) for name in TEXT_SETTINGS):
        return ()
    from ..text.options import text_options_for

    return text_options_for(model, settings).notices


def _short_context(problem: Problem, plan: Plan) -> Iterator[Finding]:
    """Warns if the model fits only because the planner chose a very short context."""
    limit = problem.spec.max_model_len
    if problem.options.max_model_len or plan.max_model_len >= min(SHORT_CONTEXT, limit):
        return
    tokens = min(USEFUL_CONTEXT, limit)
    remedies = find_remedies(replace(problem, settings=replace(problem.settings, max_model_len=tokens)))
    fix = "A smaller model would have more."
    if remedy := at_once([remedy for remedy in remedies if remedy.plan.max_model_len == tokens]):
        fix = f"Try --max-model-len {tokens} {remedy.action} ({remedy.cost})."
    yield Finding("short_context", "warning", f"There is room for only {plan.max_model_len:,} tokens.", fix)


def _obstacles(problem: Problem) -> Iterator[Finding]:
    try:
        problem.model.check_runnable()
    except Error as error:  # a config without weights can still be planned, so that is only a warning
        yield Finding.of(error, "error" if problem.model.checkpoint.tensors else "warning")
    keys = problem.model.checkpoint.gguf_keys
    if (
        keys
        and problem.model.task == "generate"
        and not problem.settings.chat_template
        and not chat_templates(keys)
    ):
        yield Finding("no_chat_template", "warning", f"{problem.name} {NO_TEMPLATE[0]}", NO_TEMPLATE[1])
    if problem.device.absent:
        return
    try:
        problem.model.checkpoint.download_bytes()
    except Error as error:
        yield Finding.of(error)
    if problem.backend == "cuda" and (lack := compiler_notice()):
        yield Finding.of(lack)
