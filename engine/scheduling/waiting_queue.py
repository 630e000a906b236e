"""The sequences that are not running, in a line for each request."""

from collections import Counter, OrderedDict

from .sequence import Sequence


class WaitingQueue:
    """Requests take turns. `running` counts the running sequences of each, by group."""

    def __init__(self) -> None:
        self._lines: OrderedDict[object, OrderedDict[Sequence, None]] = OrderedDict()
        self.uncached: dict[Sequence, int] = {}  # the tokens that each had to compute when it came
        self._shortest: Sequence | None = None  # kept until a change, since finding it reads every line

    def __len__(self) -> int:
        return len(self.uncached)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.uncached

    def add(self, sequence: Sequence, uncached: int, *, first: bool = False) -> None:
        line = self._lines.setdefault(sequence.group, OrderedDict())
        line[sequence], self.uncached[sequence] = None, uncached
        if first:
            line.move_to_end(sequence, last=False)
            self._lines.move_to_end(sequence.group, last=False)
        self.reconsider()

    def remove(self, sequence: Sequence, *, had_turn: bool = False) -> None:
        line = self._lines[sequence.group]
        del line[sequence], self.uncached[sequence]
        if not line:
            del self._lines[sequence.group]
        elif had_turn:
            self._lines.move_to_end(sequence.group)
        self.reconsider()

    def reconsider(self) -> None:
        """To be called when a sequence stops running."""
        self._shortest = None

    def head(self, running: Counter[object]) -> Sequence:
        """The next of the first request that has the fewest running. It reads few lines, since few run."""
        idle = next((group for group in self._lines if group not in running), None)
        group = min(self._lines, key=running.__getitem__) if idle is None else idle
        return next(iter(self._lines[group]))

    def shortest(self, running: Counter[object]) -> Sequence:
        """Among the requests that have as few running as the head's."""
        if self._shortest is None:
            firsts = (next(iter(line)) for line in self._lines.values())
            self._shortest = min(firsts, key=lambda first: (running[first.group], self.uncached[first]))
        return self._shortest
