"""Which draft tokens are worth making, and which of those are worth a row of the next step."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import NamedTuple

from ..planning.plan import Capacity, StepCost
from ..scheduling.sequence import Chunk, Sequence
from .costs import Costs
from .drafter import Drafter, Guess, Wish
from .model_drafter import ModelDrafter
from .ngram import NgramDrafter

# A row must promise this many times what it costs. Beside a model's drafts, its cost has been measured.
_MARGIN, _MEASURED_MARGIN = 1.25, 1.0
_LEAST_GAIN = 1.05  # for which a model starts to draft
_SURE = 0.85  # n-grams that are this likely leave a model nothing to add


class _Draft(NamedTuple):
    chance: float  # that it is accepted, with all before it
    sequence: Sequence
    token: int


_Drafts = dict[Sequence, list[_Draft]]


class Proposer:
    """With n-grams alone it reads no clock, so the same requests in the same order give the same steps."""

    def __init__(self, capacity: Capacity, cost: StepCost, model: ModelDrafter | None = None) -> None:
        self._capacity, self.costs, self.model = capacity, Costs(cost), model
        self._ngrams = NgramDrafter()
        self.drafters: list[Drafter] = [self._ngrams, *filter(None, [model])]

    def forget(self, sequence: Sequence) -> None:
        for drafter in self.drafters:
            drafter.forget(sequence)

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        """As `Drafter.observe`, for a step that took so long."""
        if self.model and all(chunk.decodes or chunk.drafts for chunk in chunks):
            drafts = sum(len(chunk.drafts) for chunk in chunks)
            self.costs.time_step([chunk.end for chunk in chunks], drafts, seconds)
        for drafter in self.drafters:
            drafter.observe(chunks)

    def would_propose(self, wishes: Mapping[Sequence, Wish]) -> bool:
        """It runs no model, so a step may be under way."""
        return bool(self._spare_rows(wishes)) and (
            self._model_pays(wishes) or bool(self._chosen(wishes, self._looked_up(wishes), 0.0))
        )

    def propose(self, wishes: Mapping[Sequence, Wish]) -> dict[Sequence, list[int]]:
        """For a step that decodes these sequences."""
        if not self._spare_rows(wishes):
            return {}
        drafts, spent = self._looked_up(wishes), 0.0
        unsure = any(not found or found[0].chance < _SURE for found in drafts.values())
        if unsure and self._model_pays(wishes):
            made, spent = self._made(wishes)
            drafts = {each: max(made[each], found, key=_expected) for each, found in drafts.items()}
        return self._chosen(wishes, drafts, spent)

    def _spare_rows(self, wishes: Mapping[Sequence, Wish]) -> int:
        return max(0, self._capacity.speculating_rows - len(wishes)) * bool(wishes)

    def _looked_up(self, wishes: Mapping[Sequence, Wish]) -> _Drafts:
        drafts: _Drafts = {each: [] for each in wishes}
        for guesses in self._ngrams.rounds(wishes, self._capacity.draft_tokens):
            _add(drafts, guesses, wishes)
        return drafts

    def _model_pays(self, wishes: Mapping[Sequence, Wish]) -> bool:
        """Whether one round should, at its usual acceptance."""
        if not self.model or len(wishes) > min(self.model.most_sequences, self._spare_rows(wishes)):
            return False
        contexts = [len(each.tokens) for each in wishes]
        plain, drafted = self.costs.of_step(contexts, 0), self.costs.of_step(contexts, len(wishes))
        has_room = any(len(each.tokens) + 1 < wish.most_tokens for each, wish in wishes.items())
        return has_room and (1 + self.model.acceptance.usual) * plain > _LEAST_GAIN * (
            drafted + self.costs.of_round
        )

    def _made(self, wishes: Mapping[Sequence, Wish]) -> tuple[_Drafts, float]:
        """Rounds go on while the next should raise the tokens expected for the time. It gives their cost."""
        assert self.model
        drafts: _Drafts = {each: [] for each in wishes}
        contexts, costs, spent = [len(each.tokens) for each in wishes], self.costs, 0.0
        most = min(self._capacity.draft_tokens, self._spare_rows(wishes) // len(wishes))
        with closing(self.model.rounds(wishes, most)) as rounds:
            began = time.perf_counter()
            for guesses in rounds:
                costs.time_round(time.perf_counter() - began)
                spent += costs.of_round
                if not (newest := _add(drafts, guesses, wishes)):
                    break
                rows, expected = (
                    sum(map(len, drafts.values())),
                    len(wishes) + sum(map(_expected, drafts.values())),
                )
                cost = spent + costs.of_step(contexts, rows)
                more = spent + costs.of_round + costs.of_step(contexts, rows + len(newest)) - cost
                if self.model.acceptance.usual * _expected(newest) * cost <= more * expected:
                    break
                began = time.perf_counter()
        return drafts, spent

    def _chosen(
        self, wishes: Mapping[Sequence, Wish], drafts: _Drafts, spent: float
    ) -> dict[Sequence, list[int]]:
        """The likeliest rows, as many as give the most tokens expected for the step's cost."""
        ranked = sorted(
            (draft for found in drafts.values() for draft in found), key=lambda draft: -draft.chance
        )
        contexts, margin = [len(each.tokens) for each in wishes], _MEASURED_MARGIN if self.model else _MARGIN
        plain, expected = self.costs.of_step(contexts, 0), float(len(wishes))
        best, best_rate = 0, expected / (spent + plain)
        for count, draft in enumerate(ranked[: self._spare_rows(wishes)], 1):
            expected += draft.chance
            rate = expected / (spent + plain + margin * (self.costs.of_step(contexts, count) - plain))
            best, best_rate = (count, rate) if rate > best_rate else (best, best_rate)
        chosen: dict[Sequence, list[int]] = {}
        for draft in ranked[:best]:  # the sort is stable, so each sequence's are in order
            chosen.setdefault(draft.sequence, []).append(draft.token)
        return chosen


def _add(drafts: _Drafts, guesses: Mapping[Sequence, Guess], wishes: Mapping[Sequence, Wish]) -> list[_Draft]:
    """Those that their replies have room for. A step gives one more token than it accepts."""
    added = []
    for sequence, (token, chance) in guesses.items():
        earlier = drafts[sequence]
        if len(sequence.tokens) + len(earlier) + 1 < wishes[sequence].most_tokens:
            earlier.append(_Draft(chance * (earlier[-1].chance if earlier else 1), sequence, token))
            added.append(earlier[-1])
    return added


def _expected(drafts: Iterable[_Draft]) -> float:
    return sum(draft.chance for draft in drafts)
