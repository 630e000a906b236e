"""The model picker. It shows each model's plan before anything is downloaded or loaded."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.widgets import Input, OptionList, Static

from ...engine.checkpoint.sources.suggestions import DEFAULT_MODELS
from ...engine.diagnosis.cached_models import cached_models, model_stores
from ...engine.errors import Error, HubFailure, ModelNotFound
from ...engine.settings import Settings
from ...engine.units import format_size
from .. import background
from ..entry import short_name
from ..history.attachments import typed_path
from ..model_manager import ModelChoice, ModelManager, NotForChat, PlanPreview
from ..text import one_line, printable
from ..widgets.plan import PlanView
from ..widgets.stepper import Stepper
from .dialogs import ListDialog

STEPPED = {"max_model_len": "Context", "kv_cache_dtype": "KV cache", "quantization": "Quantisation"}

_TYPING_SECONDS = 0.5  # so that the hub is not asked about every prefix of a name
_FACTS_CELLS = 40
_VERDICT_CELLS = 18
_LEAST_NAME_CELLS = 22  # SmolLM2-135M-Instruct, which fewer would not tell from its siblings


def _matches(name: str, typed: str) -> bool:
    return all(word in name.lower() for word in typed.lower().split())


def _place(name: str) -> str:
    path = os.path.expanduser(name)
    return "folder" if os.path.isdir(path) else "file" if os.path.isfile(path) else "download"


class Picker(ListDialog[ModelChoice]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "load")]
    AUTO_FOCUS = "Input"

    def __init__(
        self,
        models: ModelManager,
        restored: Callable[[str], ModelChoice],
        choices: list[ModelChoice],
        failure: Error | None,
        typed: str = "",
    ) -> None:
        """`choices` are listed first, with their own options. `failure` is why the first did not load."""
        super().__init__()
        self._models, self._restored, self._failure = models, restored, failure
        self._first = next(iter(choices), None)
        self._chosen = {choice.model: choice.options for choice in reversed(choices)}
        self._cached, self._stores = cached_models(), model_stores()
        own = [each.model for each in choices] or [name for name in DEFAULT_MODELS if name in self._cached]
        self._known = [*dict.fromkeys((*own, *self._cached, *DEFAULT_MODELS))]
        self._names: list[str] = []
        self._longest: dict[str, PlanPreview | Error] = {}
        self._shown: tuple[ModelChoice, PlanPreview | Error] | None = None
        self._wanted: ModelChoice | None = None  # set if Enter came before the plan was ready
        self._input = Input(printable(typed), "Filter, or give a hub id, folder or GGUF file", compact=True)
        self._list = OptionList(id="models", compact=True)
        self._remedies = OptionList(id="remedies", compact=True)
        self._list.can_focus = False
        self._columns = Static(id="columns", classes="hint")

    def compose(self) -> ComposeResult:
        keys = {"Enter": "load", "↑↓": "model", "Tab ←→": "change the plan", "Esc": "back"}
        with self.frame("Choose a model", keys, classes="tall wide"):
            yield self._input
            yield self._columns
            yield self._list
            with Vertical(id="plan"):
                yield PlanView()
                with Horizontal():
                    yield from (Stepper(option, label) for option, label in STEPPED.items())
                yield Static(id="verdict")
                yield self._remedies

    def on_mount(self) -> None:
        self._models.forget_models()
        self._filter(self._input.value)
        for name in self._known:
            self._survey(name)
        self._suggest()

    def holds(self, key: str) -> bool:
        return self._wanted is not None

    def on_resize(self) -> None:
        self.call_after_refresh(self._relabel)

    def on_input_changed(self, event: Input.Changed) -> None:
        self._filter(event.value.strip())

    def _filter(self, typed: str) -> None:
        if typed and _place(typed) == "download" and os.path.exists(dropped := typed_path(typed)):
            typed = str(dropped)
        self._names = [name for name in self._known if _matches(name, typed)]
        self._names.sort(key=lambda name: name.lower() != typed.lower())
        if typed and typed.lower() not in map(str.lower, self._names):
            self._names.insert(len(self._names) if _place(typed) == "download" else 0, typed)
        self._list.set_options(map(self._label, self._names))
        self._list.highlighted = 0

    def _relabel(self) -> None:
        weights = "" if self._is_narrow else f"{'Weights':>10}"
        heading = f"{set_cell_size('Model', self._name_cells)}{weights}  {'Fits up to':<16}"
        self._columns.update(heading)
        for at, name in enumerate(self._names):
            self._list.replace_option_prompt_at_index(at, self._label(name))

    @property
    def _is_narrow(self) -> bool:
        """If so, a row has only the model's name and whether it fits."""
        return self._list.size.width - _FACTS_CELLS - 1 < _LEAST_NAME_CELLS

    @property
    def _name_cells(self) -> int:
        return max(10, self._list.size.width - (_VERDICT_CELLS if self._is_narrow else _FACTS_CELLS) - 1)

    def _label(self, name: str) -> Content:
        found, size, verdict = self._longest.get(name), "", ("…" * (name in self._known), "dim")
        where = self._stores.get(name, "cached") if name in self._cached else _place(name)
        if isinstance(found, PlanPreview):
            size, longest = format_size(found.plan.weights_bytes), f"{found.max_model_len:,} tokens"
            verdict = (longest, "") if found.fits else ("does not fit", "italic")
            where = "server" if found.served else where
        elif isinstance(found, NotForChat):
            verdict = ("not for chat", "dim")
        elif found:
            is_missing = isinstance(found, HubFailure | ModelNotFound)
            verdict = ("unavailable" if is_missing else "cannot run", "dim")
        shown = one_line(name, 4096)
        while cell_len(shown) > self._name_cells:  # keep a path's end, which says most
            shown = "…" + shown[2:]
        if self._is_narrow:
            return Content.assemble(f"{set_cell_size(shown, self._name_cells)}  ", verdict)
        name_and_size = f"{set_cell_size(shown, self._name_cells)}{size:>10}  "
        return Content.assemble(name_and_size, (f"{verdict[0]:<18}", verdict[1]), (where, "dim"))

    def _choice(self, name: str) -> ModelChoice:
        return ModelChoice(name, self._chosen[name]) if name in self._chosen else self._restored(name)

    @property
    def _highlighted(self) -> ModelChoice:
        return self._choice(self._names[self._list.highlighted or 0])

    async def _preview(self, choice: ModelChoice, *, longest: bool) -> PlanPreview | Error:
        try:
            folder = self._cached.get(choice.model)
            preview = partial(self._models.preview, choice, folder, longest=longest)
            return await background.run(preview)
        except Error as error:
            return error

    @work(group="survey")
    async def _survey(self, name: str) -> None:
        choice = self._choice(name)
        found = await self._preview(choice, longest=True)
        if choice == self._choice(name):
            self._longest[name] = found
            self._relabel()

    @work(group="survey")
    async def _suggest(self) -> None:
        """Lists what `llm doctor` suggests."""
        with suppress(Error):  # each model's own plan says why
            for name in await background.run(self._models.suggested):
                if name not in self._known:
                    self._add(name)
                    self._survey(name)

    def _add(self, name: str) -> None:
        """Appends a model, so that the highlighted row does not move."""
        self._known.append(name)
        if name not in self._names and _matches(name, self._input.value):
            self._names.append(name)
            self._list.add_option(self._label(name))

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_list is self._list:
            self._wanted = self._wanted if self._wanted == self._highlighted else None
            self._plan()

    def on_stepper_changed(self, event: Stepper.Changed) -> None:
        choice = self._highlighted
        self._chosen[choice.model] = {**choice.options, event.option: event.value}
        self._plan()

    @work(exclusive=True, group="plan")
    async def _plan(self) -> None:
        choice = self._highlighted
        if not self._shown or self._shown[0].model != choice.model:
            self._shown = None
            self._show(choice, None)
            await asyncio.sleep(_TYPING_SECONDS * (choice.model not in self._known))
        self._shown = choice, await self._preview(choice, longest=False)
        self._show(*self._shown)
        if isinstance(self._shown[1], PlanPreview):
            self._survey(choice.model)
        if self._wanted == choice:
            self.action_load()

    def _show(self, choice: ModelChoice, found: PlanPreview | Error | None) -> None:
        self.query_one("#plan").border_title = Content(short_name(choice.model))
        preview = found if isinstance(found, PlanPreview) else None
        view, remedies = self.query_one(PlanView), preview.remedies if preview else ()
        view.visible = preview is not None
        view.display = not isinstance(found, Error) and not (preview and preview.served)
        if preview and view.display:
            view.show(preview.problem, preview.plan)
        self._offer(choice.settings, preview)
        self.query_one("#verdict", Static).update(self._verdict(choice, found))
        self._remedies.display = bool(remedies)
        self._remedies.set_options(Content(f"• {one_line(remedy.label, 400)}") for remedy in remedies)
        self._remedies.highlighted = 0 if remedies else None
        if remedies and self._failure and choice == self._first:
            self._failure = None
            self._remedies.focus()

    def _verdict(self, choice: ModelChoice, found: PlanPreview | Error | None) -> Content:
        if found is None:
            return Content.styled("Planning…", "dim")
        if isinstance(found, Error):
            return Content.styled(printable(str(found)), "$text-error")
        if refusal := found.refusal:
            fix = "Enter applies a remedy:" if found.remedies else refusal.fix
            return Content.assemble((printable(refusal.message), "$text-error"), " ", printable(fix))
        if self._failure and choice == self._first:
            return Content.styled(printable(str(self._failure)), "$text-error")
        if served := found.served:
            has = "has it loaded" if served.noted.loaded else "loads it on demand"
            context = f", with {served.max_model_len:,} tokens of context. Enter uses it."
            return Content.assemble((f"✓ The server at {served.server.url} {has}", "$text-success"), context)
        download = f"downloads {format_size(found.download_bytes)} and " * bool(found.download_bytes)
        notices = "".join(f" {notice.message}" for notice in found.problem.notices)
        action = f" Enter {download}loads it."
        return Content.assemble(("✓ It fits.", "$text-success"), action, (printable(notices), "dim"))

    def _offer(self, settings: Settings, preview: PlanPreview | None) -> None:
        limit = preview.problem.spec.max_model_len if preview else 1 << 15
        lengths = {*(1 << power for power in range(9, limit.bit_length())), limit}
        lengths |= {settings.max_model_len} if isinstance(settings.max_model_len, int) else set()
        kinds = [
            kind for kind in ("int8", "int4") if not preview or kind in preview.problem.model.conversions
        ]
        offers: dict[str, dict[object, str]] = {
            "max_model_len": {None: "auto", **{n: f"{n:,}" for n in sorted(lengths)}, "auto": "longest"},
            "kv_cache_dtype": {name: name for name in ("auto", "fp8", "float32")},
            "quantization": {None: "as stored", **{kind: kind for kind in kinds}},
        }
        for option, labels in offers.items():
            self.query_one(f"#{option}", Stepper).offer(labels, getattr(settings, option))

    def on_input_submitted(self) -> None:
        self.action_load()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        """A click on a model only shows its plan."""
        preview = self._shown[1] if self._shown else None
        if event.option_list is self._remedies and isinstance(preview, PlanPreview):
            if choice := preview.remedies[event.option_index].choice:
                self._chosen[choice.model] = choice.options
                self._input.focus()
            self._plan()  # if the remedy was to stop a program, it may have stopped by now

    def action_load(self) -> None:
        choice, shown = self._highlighted, self._shown
        self._wanted = None
        if not shown or shown[0] != choice:
            self._wanted = choice
        elif isinstance(shown[1], PlanPreview) and shown[1].fits:
            self.leave(choice.settled_on(shown[1].problem.model))
        elif self._remedies.display:
            self._remedies.focus()
        else:
            self._plan()
