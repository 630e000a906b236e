"""Plans, loads and frees the chat screen's model. These calls block, so they run in the background."""

import gc
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..engine.diagnosis.suggestions import suggest
from ..engine.errors import Error, Unsupported
from ..engine.events import Notice, Progress
from ..engine.models.model import Model, open_model
from ..engine.models.tasks import DOES
from ..engine.planning.advice.remedies import find_remedies
from ..engine.planning.advice.verdict import refusal
from ..engine.planning.plan import Plan
from ..engine.planning.problem import Problem, pose
from ..engine.planning.quantisations import compare
from ..engine.planning.solver import solve
from ..engine.service.memory import release_memory
from ..engine.settings import Settings
from ..engine.text.chat.request import Chat
from ..engine.units import MIB

if TYPE_CHECKING:
    from ..engine.service.remote import ChatService, ServedModel

# Memory for Textual, Pygments and a long transcript, which `-p` and the doctor do not need.
SCREEN_BYTES = 64 * MIB
Options = Mapping[str, Any]  # fields of `Settings`


@dataclass(frozen=True)
class ModelChoice:
    model: str
    options: Options = field(hash=False)

    @property
    def settings(self) -> Settings:
        return Settings(self.model, **self.options)

    def settled_on(self, model: Model) -> "ModelChoice":
        """With the name of the very file, where this one left the quantisation open."""
        return replace(self, model=model.checkpoint.name) if model.checkpoint.is_gguf else self


@dataclass(frozen=True)
class OfferedRemedy:
    label: str
    choice: ModelChoice | None  # None if the remedy is for the user to stop another program


@dataclass(frozen=True)
class PlanPreview:
    problem: Problem
    plan: Plan
    download_bytes: int
    refusal: Error | None = None
    remedies: tuple[OfferedRemedy, ...] = ()
    served: "ServedModel | None" = None  # if set, the chat would use this, and not the plan

    @property
    def fits(self) -> bool:
        return self.served is not None or self.problem.fits(self.plan)

    @property
    def max_model_len(self) -> int:
        return (self.served or self.plan).max_model_len


class NotForChat(Unsupported):
    """The model embeds, reranks or transcribes."""


class Cancelled(BaseException):
    """Not an `Exception`, so that no handler on the way up treats it as a failure."""


class Loading:
    """One attempt to load a model, which the screen polls and may cancel."""

    def __init__(self, choice: ModelChoice) -> None:
        self.choice, self.progress = choice, Progress("Planning")
        self.planned: tuple[Problem, Plan] | None = None
        self.notices: list[Notice] = []
        self.is_cancelled = False

    @property
    def settled(self) -> ModelChoice:
        return self.choice.settled_on(self.planned[0].model) if self.planned else self.choice

    def report(self, progress: Progress) -> None:
        if self.is_cancelled:
            raise Cancelled
        self.progress = progress

    def take_plan(self, problem: Problem, plan: Plan) -> None:
        is_first, self.planned = self.planned is None, (problem, plan)
        if is_first:
            self.report(Progress("Opening the tokenizer"))

    def cancel(self) -> None:
        self.is_cancelled = True
        # Xet reports progress from a thread of its own, where raising stops nothing.
        xet = sys.modules.get("huggingface_hub.utils._xet")
        if self.progress.stage.startswith("Downloading") and hasattr(xet, "abort_xet_session"):
            xet.abort_xet_session()  # type: ignore[union-attr]


class ModelManager:
    def __init__(self) -> None:
        self.service: ChatService | None = None
        self.choice: ModelChoice | None = None  # what the service was loaded from
        self._one_at_a_time = threading.Lock()
        self._has_started = False
        self._retired: list[ChatService] = []
        self._opened: dict[str, Model] = {}

    def preview(self, choice: ModelChoice, folder: str | None, *, longest: bool) -> PlanPreview:
        """Plans as if the loaded model had been freed. Given a cached `folder`, it does not ask the hub.

        With `longest`, it plans the longest context in place of the chosen one, and looks for no remedies.
        """
        from ..engine.service.remote import find_served  # slow to import

        settings = replace(choice.settings, max_model_len="auto") if longest else choice.settings
        if (model := self._opened.get(choice.model)) is None:
            source = replace(settings, model=folder) if folder and not settings.revision else settings
            model = open_model(source)
            if not model.checkpoint.is_gguf:  # whose name says which file it is
                model = replace(model, checkpoint=replace(model.checkpoint, name=choice.model))
            self._opened[choice.model] = model
        if model.task != "generate":
            fix = "Choose a chat model, or give this one to `llm serve`."
            raise NotForChat(f"{choice.model} {DOES[model.task]}, and cannot continue a text.", fix)
        model.check_runnable()
        problem = compare(model, partial(self._posed, settings=settings)).problem
        plan, download_bytes = solve(problem), problem.model.checkpoint.download_bytes()
        served = find_served(choice.settled_on(problem.model).settings)
        if served or problem.fits(plan) or longest:
            return PlanPreview(problem, plan, download_bytes, served=served)
        remedies = find_remedies(problem)
        offers = tuple(
            OfferedRemedy(
                f"{remedy.action} ({remedy.cost})",
                None if remedy.stopped else ModelChoice(choice.model, _options(remedy.settings)),
            )
            for remedy in remedies
        )
        return PlanPreview(problem, plan, download_bytes, refusal(problem, plan, remedies), offers)

    def suggested(self) -> list[str]:
        """As if the loaded model had been freed."""
        return [each.name for each in suggest(uses=("chat", "coding"), adjusted=self._without_loaded_model)]

    def forget_models(self) -> None:
        self._opened = {}

    def load(self, loading: Loading) -> "ChatService":
        if self._one_at_a_time.locked():
            loading.report(Progress("Waiting for the last attempt to stop"))
        with self._one_at_a_time:
            if self.service or self._retired:
                self.close()
                release_memory()
            try:
                service = self._started(loading)
            except (Error, Cancelled) as error:
                # Drop the traceback, whose frames keep the half-loaded model alive.
                failure = error.with_traceback(None)
                failure.__context__ = failure.__cause__ = None
            else:
                self.service, self.choice = service, loading.settled
                # Start-up's objects are long-lived, so the garbage collector need not scan them.
                gc.freeze()
                return service
            if loading.planned:
                release_memory()
            raise failure

    def used_bytes(self, service: "ChatService") -> dict[str, int]:
        """By device. On a GPU it is the figure from start-up, as asking the driver is slow."""
        return {
            device: (use.now_bytes() if device == "cpu" else use.when_full_bytes)
            or service.plan.bytes_on(device)
            for device, use in service.memory.items()
        }

    def close(self) -> None:
        self.retire()
        while self._retired:
            self._retired.pop().close()
        gc.unfreeze()

    def retire(self) -> None:
        """Takes the model out of use without blocking. The next load frees it."""
        self._retired += [self.service] if self.service else []
        self.service = self.choice = None

    def _started(self, loading: Loading) -> "ChatService":
        from ..engine.service.remote import find_remote
        from ..engine.service.startup import Listener, Process, prepare  # slow to import

        loading.report(Progress("Planning"))
        chat = Chat([{"role": "user", "content": "?"}])
        if remote := find_remote(loading.choice.settings, loading.notices.append):
            remote.prompts.chat(chat, remote.model.spec.max_model_len)
            loading.report(Progress("Ready"))
            return remote
        listener = Listener(loading.report, loading.notices.append, loading.take_plan)
        process = Process(owned=True, beside_bytes=SCREEN_BYTES, fresh=not self._has_started)
        prepared = prepare(loading.choice.settings, "chat", listener, process)
        frontend = prepared.frontend
        frontend.prompts.chat(chat, frontend.model.spec.max_model_len)  # refuses a base model
        self._has_started = True
        service = prepared.load()
        try:
            loading.report(Progress("Ready"))
        except Cancelled:
            service.close()
            raise
        return service

    def _posed(self, model: Model, settings: Settings) -> Problem:
        return self._without_loaded_model(pose(model, settings, "chat").beside(SCREEN_BYTES))

    def _without_loaded_model(self, problem: Problem) -> Problem:
        service, devices = self.service, dict(problem.devices)
        if service is None:
            return problem
        for label, used_bytes in self.used_bytes(service).items():
            if device := devices.get(label):
                runtime_bytes = service.memory[label].runtime_bytes or 0  # mostly kept after unloading
                freed = max(0, used_bytes - runtime_bytes)
                free_bytes = min(device.total_bytes, device.free_bytes + freed)
                spare_bytes = min(free_bytes, device.spare_bytes + freed)
                devices[label] = replace(device, free_bytes=free_bytes, spare_bytes=spare_bytes)
        return problem.with_devices(devices)


def _options(settings: Settings) -> dict[str, Any]:
    unset = vars(Settings(settings.model))
    return {name: value for name, value in vars(settings).items() if value != unset[name]}
