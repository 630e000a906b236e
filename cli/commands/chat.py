"""The options of `llm chat`."""

from typing import Annotated

import typer

from ..options import ModelArgument, Options, with_shared_options


@with_shared_options
def chat(
    options: Options,
    model: ModelArgument = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="Answer this and stdin, then exit.")
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Send this picture with the first message. Repeatable."),
    ] = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="Chat line by line, not full screen. Works in a pipe too.")
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", min=0, max=2, help="The sampling temperature; 0 is greedy.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The longest reply.")] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Turn a reasoning model's thinking on or off.")
    ] = None,
    resume: Annotated[bool, typer.Option("--continue", help="Resume the last conversation.")] = False,
    no_save: Annotated[bool, typer.Option("--no-save", help="Do not save this chat.")] = False,
) -> None:
    """Talk to a model. With no MODEL: the last one used, or else SmolLM2."""
    from ...engine.sampling import Sampling
    from ..chat.run import run_chat

    sampling = Sampling(temperature=temperature, max_tokens=max_tokens)
    run_chat(
        model,
        options,
        prompt,
        system,
        sampling,
        images=image or (),
        thinking=think,
        plain=plain,
        resume=resume,
        saves=not no_save,
    )
