"""The one start-up sequence: `prepare(settings, purpose).load()` gives a running `Service`.

The cheapest steps come first, so that whatever can be refused is refused before weights are downloaded or
read. Between the two halves, a chat checks its prompt, and a server begins to listen.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.sources.source import Folder
from ..errors import Unsupported
from ..events import OnNotice, OnProgress, ignore, log_notice
from ..hardware.reservations import Reservation, reserving
from ..models.download import fetch_tower, fetch_weights, tower_download_bytes
from ..models.model import Model, open_model
from ..models.tasks import DOES
from ..planning.advice.wording import plan_notices
from ..planning.plan import Plan
from ..planning.problem import Problem, Purpose, pose
from ..planning.quantisations import compare
from ..runtime.model_runner import ModelRunner, NativeRunner
from ..runtime.pooling_runner import PoolingRunner
from ..runtime.profile import Runner
from ..runtime.tuning import TunedGpu, tune
from ..settings import Settings
from ..text.options import TextOptions, text_options_for
from ..text.pooling_inputs import PoolingInputs
from .frontend import Frontend, open_frontend
from .loaded import LoadedModel
from .loop import EngineLoop
from .pooling import PoolingService, open_inputs
from .pooling_loop import PoolingLoop
from .replanning import OnPlan, Replanner
from .service import Service
from .share import Share
from .transcriber import PreparedTranscriber


@dataclass(frozen=True)
class Listener:
    on_progress: OnProgress = ignore
    on_notice: OnNotice = log_notice
    on_plan: OnPlan = ignore  # of the first plan, and of any that replaces it


@dataclass(frozen=True)
class Process:
    """What the size of this process says of the engine's overhead. By default, nothing."""

    owned: bool = False  # it is one of our commands, not another program
    beside_bytes: int = 0  # the RAM of whatever else it holds, such as the chat screen
    fresh: bool = True  # no model has been loaded in it
    share: Share | None = None  # if it has other models

    def posed(self, model: Model, settings: Settings, purpose: Purpose) -> Problem:
        problem = pose(model, settings, purpose).beside(self.beside_bytes)
        return self.share.as_planned(problem) if self.share else problem


_QUIET, _GUEST = Listener(), Process()


def prepare(
    settings: Settings, purpose: Purpose, listener: Listener = _QUIET, process: Process = _GUEST
) -> "PreparedGenerator":
    """As `prepare_any`, for a caller that needs a model that generates."""
    model = open_model(settings)
    if model.task != "generate":
        raise Unsupported(
            f"{model.checkpoint.name} {DOES[model.task]}, and cannot continue a text.",
            "Choose a chat model, or give this one to `llm serve`.",
        )
    prepared = prepare_any(model, settings, purpose, listener, process)
    assert isinstance(prepared, PreparedGenerator)
    return prepared


def prepare_any(
    model: Model, settings: Settings, purpose: Purpose, listener: Listener = _QUIET, process: Process = _GUEST
) -> "Prepared":
    """Plans, and opens the tokenizer."""
    text = _checked_text_options(model, settings)
    with reserving(owns_process=process.owned) as reservation:
        problem = compare(model, lambda each: process.posed(each, settings, purpose)).problem
        model = problem.model
        for notice in (*text.notices, *problem.notices):
            listener.on_notice(notice)
        planner = Replanner(problem, listener.on_notice, listener.on_plan, process.share)
        reservation.resize(planner.plan.bytes_on("cpu"))
    for notice in plan_notices(planner.problem, planner.plan):
        listener.on_notice(notice)
    model.check_runnable()
    download_bytes = sum(each.checkpoint.download_bytes() for each in (model, model.draft) if each)
    download_bytes += tower_download_bytes(model) if planner.plan.capacity.pictures else 0
    listener.on_plan(planner.problem, planner.plan)
    start = Start(planner, listener, process, download_bytes, reservation)
    if model.task == "transcribe":
        return PreparedTranscriber(start)
    if model.spec.pooling:
        return PreparedPooler(start, open_inputs(model, listener.on_progress))
    return PreparedGenerator(start, open_frontend(model, planner.plan, text, listener.on_progress))


class Prepared(Protocol):
    """A model that is known to fit, and of which no weight has been read."""

    @property
    def start(self) -> "Start": ...

    def load(self) -> LoadedModel: ...


@dataclass(frozen=True)
class Start:
    """The steps of loading that every task shares."""

    planner: Replanner
    listener: Listener
    process: Process
    download_bytes: int
    reservation: Reservation

    @property
    def model(self) -> Model:
        return self.planner.problem.model

    @property
    def plan(self) -> Plan:
        """The one in force. Loading may replace it."""
        return self.planner.plan

    def download(self) -> tuple[Folder, Checkpoint]:
        """Checks the kernels first."""
        self.planner.self_test(self.listener.on_progress)
        folder, checkpoint = fetch_weights(self.model, self.listener.on_progress)
        self.planner.look_again()
        return folder, checkpoint

    @contextmanager
    def measured_runner(self) -> Iterator[ModelRunner | Runner]:
        """With its buffers empty. It is closed if filling them fails."""
        runner = self.planner.measured_runner(
            self.listener.on_progress, owns_process=self.process.owned, remember=self.typical
        )
        self.reservation.resize(self.plan.bytes_on("cpu"))
        try:
            yield runner
        except BaseException:
            runner.close()
            self.reservation.release()
            raise

    @property
    def typical(self) -> bool:
        """Whether the overhead of this start predicts that of the next."""
        process, device = self.process, self.planner.problem.device
        shares_ram = process.beside_bytes and device.in_ram
        # A download and transformers' libraries leave RAM taken.
        littered = device.kind == "cpu" and (self.download_bytes or "transformers" in sys.modules)
        return process.owned and process.fresh and not (shares_ram or littered)


@dataclass(frozen=True)
class PreparedGenerator:
    start: Start
    frontend: Frontend  # it can check a request already

    def tune(self) -> list[TunedGpu]:
        """Before `load`, which then uses the winners. It needs no weights."""
        planner, on_progress = self.start.planner, self.start.listener.on_progress
        planner.self_test(on_progress)
        return tune(planner.problem, planner.plan, on_progress)

    def load(self) -> Service:
        """Checks the kernels, downloads the weights, measures the overhead, and reads the weights in."""
        start, planner = self.start, self.start.planner
        draft = start.model.draft and fetch_weights(start.model.draft, start.listener.on_progress)
        tower = fetch_tower(start.model, start.listener.on_progress) if start.plan.capacity.pictures else None
        folder, checkpoint = start.download()
        with start.measured_runner() as runner:
            assert not isinstance(runner, PoolingRunner)
            runner.load(folder, checkpoint.tensors)
            if isinstance(runner, NativeRunner) and runner.tower:  # which a new plan may have gained
                home = tower or fetch_tower(start.model, start.listener.on_progress) or folder
                runner.load_tower(home, runner.tower.vision.tensors(checkpoint))
            if draft and isinstance(runner, NativeRunner) and runner.draft:
                runner.draft.load(draft[0], draft[1].tensors)
            cost = planner.step_cost(runner)
        frontend, memory = replace(self.frontend, plan=planner.plan), planner.memory_use(runner)
        loop = EngineLoop(runner, planner.plan, cost)
        return Service(frontend, loop, memory, planner.problem.settings.seed, start.reservation)


@dataclass(frozen=True)
class PreparedPooler:
    start: Start
    inputs: PoolingInputs

    def load(self) -> PoolingService:
        start, spec = self.start, self.start.model.spec
        folder, checkpoint = start.download()
        with start.measured_runner() as runner:
            assert isinstance(runner, PoolingRunner) and spec.pooling
            runner.load(folder, checkpoint.tensors, self.inputs.answer_ids)
        loop = PoolingLoop(runner, start.plan, spec.pooling.labels or spec.hidden_size)
        memory = start.planner.memory_use(runner)
        return PoolingService(start.model, start.plan, self.inputs, loop, memory, start.reservation)


def _checked_text_options(model: Model, settings: Settings) -> TextOptions:
    """Refuses what no amount of memory would cure."""
    if model.fallback and model.fallback.obstacle:
        raise model.fallback.obstacle
    return text_options_for(model, settings)
