"""Chooses the mode of `llm chat`, and runs it."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress

from ...engine.checkpoint.sources.suggestions import DEFAULT_MODELS
from ...engine.errors import BadRequest
from ...engine.sampling import Sampling, with_defaults
from ...engine.settings import Settings, flag
from ...tui.conversation import ChatSession
from ...tui.history.attachments import read_picture
from ...tui.history.last_model import last_model, remember_model
from ...tui.history.records import Record
from ...tui.history.store import History
from ..options import Options
from ..terminal import note, tell
from . import reading


def run_chat(
    model: str | None,
    options: Options,
    prompt: str | None,
    system: str | None,
    sampling: Sampling,
    *,
    images: Sequence[str],
    thinking: bool | None,
    plain: bool,
    resume: bool,
    saves: bool,
) -> None:
    prompt, system = reading.argument_text(prompt), reading.argument_text(system)
    pictures = [*map(read_picture, images)]
    conversing = prompt is None and (plain or reading.is_interactive())
    question = "" if conversing else "\n\n".join(filter(None, (reading.piped_text(), prompt)))
    if not (conversing or question.strip() or pictures):
        fix = "Give -p PROMPT, pipe some text in, or run in a terminal."
        raise BadRequest("There is nothing to answer.", fix)

    with closing(History(saves=saves)) as history:
        record = history.latest() if resume else Record()
        record.system = record.system if system is None else system
        record.sampling = with_defaults(sampling, record.sampling)
        record.thinking = record.thinking if thinking is None else thinking
        if conversing and not plain and _has_screen():
            from .screen import run_screen

            run_screen(model, options, record, history, pictures)
            return

        from ...engine.service.remote import ChatService, find_remote
        from ..launch import Launch
        from .plain import Dialogue, answer, report_unsaved

        if model is None and record.model:
            model = record.model
        if conversing and (name := model or last_model()):
            options = _as_picked(name, options)
        wanted = model if model is not None else last_model() or DEFAULT_MODELS[0]
        remote = find_remote(Settings(wanted, **options), tell)
        source = remote or Launch(model, options, "chat")
        conversation = ChatSession(record, history if conversing or resume else None, report_unsaved)
        # Refuses an over-long prompt, a base model or an unseen picture before the weights are read. The
        # request is made again afterwards, because loading may shorten the context.
        first = conversation.question(question, pictures)
        conversation.prompt(source.frontend if isinstance(source, Launch) else source, first)
        if remote and saves:
            remember_model(remote.plan.model)
        service = source.load(remembers=saves) if isinstance(source, Launch) else source
        assert isinstance(service, ChatService)
        # A pipe that closes early, as with `head`, is not a failure.
        with suppress(BrokenPipeError), closing(service):
            if conversing:
                Dialogue(service, conversation, history, pictures).run()
            else:
                answer(service, conversation, first)


def _as_picked(model: str, flags: Options) -> Options:
    from ...tui.preferences import Preferences

    options = {**Preferences(saves=False).restored(model, flags).options}
    if picked := [f"{flag(name)} {value}" for name, value in options.items() if name not in flags]:
        note((f"As chosen in the model picker: {' '.join(picked)}", "dim"))
    return options


def _has_screen() -> bool:
    streams = (sys.stdout, sys.stderr)
    return all(stream and stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"
