"""What a stage runs for speculation, beside its own step."""

from collections.abc import Callable
from functools import partial

from ..models.spec import GatedDeltaNet, ModelSpec
from ..planning.plan import Plan, Stage
from .decoder import Decoder
from .mtp_head import MtpHead

Operations = Callable[[int], None]  # for a number of tokens


def speculation_steps(spec: ModelSpec, plan: Plan, decoder: Decoder, stage: Stage) -> dict[str, Operations]:
    steps: dict[str, Operations] = {}
    recurs = any(isinstance(spec.layers[index].mixer, GatedDeltaNet) for index in stage.layers)
    if recurs and plan.capacity.draft_tokens:
        steps["roll_back"] = decoder.roll_back
    if plan.capacity.mtp and decoder.samples:
        head, first = MtpHead(spec, decoder.weights), [decoder.embed] * stage.embeds
        steps["follow"] = partial(_in_turn, [*first, head.follow])
        steps["draft"] = partial(_in_turn, [*first, head.draft, decoder.sample])
    elif plan.capacity.mtp and stage.embeds:
        steps["embed"] = decoder.embed
    return steps


def _in_turn(parts: list[Operations], tokens: int) -> None:
    for part in parts:
        part(tokens)
