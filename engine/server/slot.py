"""The model behind the routes. A server listens while the model loads, and answers 503 until it has."""

from ..errors import NotReady
from ..planning.plan import Plan
from ..service.loaded import LoadedModel

LOADING = ("The model is still loading.", "Wait until /health answers 200.")


class ModelSlot:
    def __init__(self, announced: Plan, service: LoadedModel | None = None) -> None:
        self._announced, self.service = announced, service

    @property
    def plan(self) -> Plan:
        return self.service.plan if self.service else self._announced

    def ready(self) -> LoadedModel:
        if self.service is None:
            raise NotReady(*LOADING)
        self.service.check_ready()
        return self.service
