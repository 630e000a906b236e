"""The model behind the routes. A server listens while the model loads, and answers 503 until it has."""

from ..errors import NotReady
from ..planning.plan import Plan
from ..service.service import Service


class ModelSlot:
    def __init__(self, announced: Plan, service: Service | None = None) -> None:
        self._announced, self.service = announced, service

    @property
    def plan(self) -> Plan:
        return self.service.plan if self.service else self._announced

    def ready(self) -> Service:
        if self.service is None:
            raise NotReady("The model is still loading.", "Wait until /health answers 200.")
        self.service.check_ready()
        return self.service
