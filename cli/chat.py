"""`llm chat`: one answer, or a conversation line by line."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from ..engine.errors import BadRequest
from ..engine.sampling import Sampling, with_defaults
from ..engine.service import Request, Service
from . import reading
from .conversation import Conversation
from .launch import load, planned
from .options import Options
from .terminal import ReplyWriter, complain, counted, note

# For a model that states no temperature. At the API's default of 1, small models ramble.
_STEADY = Sampling(temperature=0.6, top_p=0.9)

_HELP = """\
/clear     start a new conversation
/help      show this
/exit      leave (or Ctrl-D)
Ctrl-C     stop a reply and keep the conversation
Alt-Enter  break the line; a paste is one message"""


def run_chat(
    model: str | None,
    options: Options,
    prompt: str | None,
    plain: bool,
    system: str | None,
    sampling: Sampling,
) -> None:
    prompt, system = reading.argument_text(prompt), reading.argument_text(system)
    conversing = prompt is None and (plain or reading.is_interactive())
    question = "" if conversing else "\n\n".join(filter(None, (reading.piped_text(), prompt)))
    if not conversing and not question.strip():
        raise BadRequest(
            "There is nothing to answer.", "Give -p PROMPT, pipe some text in, or run in a terminal."
        )

    # A reader that has had enough, as `head` does, is no failure.
    with suppress(BrokenPipeError), closing(planned(model, options, "chat")) as service:
        if sampling.temperature is None and service.generation.defaults.temperature is None:
            sampling = with_defaults(with_defaults(sampling, service.generation.defaults), _STEADY)
        conversation = Conversation(service, system, sampling)
        # Refuses an over-long prompt or a base model before the weights are read. The request is made
        # again afterwards, because loading may shorten the context.
        conversation.ask(question)
        load(service)
        if not conversing:
            _reply(service, conversation.ask(question)[0], [])
        elif reading.is_interactive():
            note(("Type a message, or /help.", "dim"))
            _converse(service, conversation, reading.typed_messages())
        else:
            _converse(service, conversation, reading.piped_lines())


def _converse(service: Service, conversation: Conversation, messages: Iterator[str]) -> None:
    for message in messages:
        match message.strip().lower():
            case "":
                pass
            case "/exit" | "/quit" | "/bye":
                return
            case "/help" | "/?":
                note(_HELP)
            case "/clear":
                conversation.turns.clear()
                note(("Started a new conversation.", "dim"))
            case command if re.fullmatch(r"/[a-z]+|/(clear|exit|help) .*", command):
                note(f"There is no command {command}. Try /help.")
            case _:
                _turn(service, conversation, message)


def _turn(service: Service, conversation: Conversation, question: str) -> None:
    said: list[str] = []
    try:
        request, dropped = conversation.ask(question)
        if dropped:
            note(
                (
                    f"The context is full: the model no longer sees the oldest {counted(dropped, 'turn')}.",
                    "yellow",
                )
            )
        _reply(service, request, said)
    except BadRequest as error:
        complain(error)
        return
    except KeyboardInterrupt:
        note(("Stopped.", "dim"))
    conversation.turns.append((question, "".join(said)))
    if reading.is_interactive():
        note()


def _reply(service: Service, request: Request, said: list[str]) -> None:
    """Print the reply as it comes. `said` keeps what was printed, even if this is interrupted."""
    with closing(ReplyWriter(sys.stdout)) as writer, closing(service.stream(request)) as deltas:
        for delta in deltas:
            said.append(delta.text)
            writer.write(delta.text)
    if delta.finish_reason == "length":
        limited = request.max_tokens == request.sampling.max_tokens
        note(
            (f"The reply was cut off by {'--max-tokens' if limited else 'the end of the context'}.", "yellow")
        )
