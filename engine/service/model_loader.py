"""Plans a server's models, and loads each through the usual start-up sequence, in its own room."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..hardware.processes import resident_bytes
from ..hardware.reservations import Reservation
from ..planning.advice.joint_verdict import joint_refusal, joint_remedies
from ..planning.joint import Footprint, JointPlan, Sizes, combined, room_beside
from ..planning.lineup import Member, Options, budgets_for, plan_together, settled
from ..text.options import text_options_for
from .loaded import LoadedModel
from .memory import release_memory
from .multiplexer import Entry
from .share import Share
from .startup import Listener, Process, prepare_any


class ModelLoader:
    def __init__(self, general: Options, listener: Listener) -> None:
        self.general, self.listener = general, listener
        self.process = Footprint()  # a library or a CUDA context stays, once any model has needed it
        self.budgets: dict[str, int] = {}  # as they were last found
        self.promised: list[Entry] = []  # planned together and not yet loaded: their room is kept
        self._paid: dict[str, int] = {}  # as in `Share`
        self._reservation = Reservation(owns_process=True)

    def plan(self, members: Sequence[Member], loaded: Sequence[Entry] | None = None) -> JointPlan:
        """As if nothing else were loaded. Raises if they cannot run together. `loaded` is None at first."""
        held = None if loaded is None else self._held(loaded)
        joint = plan_together(members, self.general, held=held, resting=self.process.shared)
        for problem in joint.problems:
            if problem.model.task == "generate":
                text_options_for(problem.model, problem.settings)
        if not joint.fits:
            raise joint_refusal(
                members, joint, joint_remedies(members, self.general, joint) if held is None else ()
            )
        for problem in joint.problems:
            problem.model.check_runnable()
        return joint

    def fit(self, entry: Entry, loaded: Sequence[Entry]) -> Sizes:
        """The entry keeps its plan, and so its context, unless other programs have taken the room for it."""
        budgets = budgets_for([entry.member.pose(self.general)], self.general, self._held(loaded))
        needed = combined([self.process, entry.footprint])
        if not needed.within({device: budgets.get(device, 0) for device in entry.footprint.own}):
            joint = self.plan([entry.member], loaded)
            entry.plan, entry.footprint = joint.plans[0], joint.footprints[0]
        self.budgets = self.budgets | budgets
        return budgets

    def load(self, entry: Entry, loaded: Sequence[Entry], budgets: Sizes) -> LoadedModel:
        member, self.promised = entry.member, [each for each in self.promised if each is not entry]
        problem = member.pose(self.general)
        others = combined([self.process, *(each.footprint for each in (*loaded, *self.promised))])
        share = Share(
            planned={device: entry.footprint.bytes_on(device) for device in entry.footprint.own},
            most=room_beside(others, problem, {**dict.fromkeys(problem.devices, 0), **budgets}),
            paid=self._paid,
            resident_bytes=resident_bytes(),
        )
        process = Process(owned=True, fresh=False, share=share)
        prepared = prepare_any(member.model, problem.settings, "serve", self.listener, process)
        service = prepared.load()
        entry.plan, entry.footprint = service.plan, Footprint.of(prepared.start.planner.problem, service.plan)
        self.process = combined([self.process, Footprint(shared=entry.footprint.shared)])
        for device, use in service.memory.items():
            estimate = replace(problem.estimator, device=use.device).idle_process_bytes()
            self._paid = {device: min(estimate, use.runtime_bytes or estimate)} | self._paid
        prepared.start.reservation.resize(entry.footprint.own.get("cpu", 0))
        self._reservation.resize(self.process.bytes_on("cpu"))
        return service

    def release(self) -> None:
        gc.collect()  # which only runs a service's finaliser, and so frees its engine for the next collection
        release_memory()

    def _held(self, loaded: Sequence[Entry]) -> Mapping[str, int]:
        """What the process has taken by now. A GPU's is as each model measured it at its start."""
        held = dict(self._paid)
        for service in filter(None, (entry.service for entry in loaded)):
            for device, use in service.memory.items():
                overhead_bytes = max(0, (use.runtime_bytes or 0) - self._paid[device])
                held[device] += use.buffer_bytes + overhead_bytes
        return held | {"cpu": resident_bytes()}


def entries_of(members: Sequence[Member], joint: JointPlan) -> list[Entry]:
    return list(map(Entry, settled(members, joint), joint.plans, joint.footprints))
