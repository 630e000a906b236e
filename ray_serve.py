"""A Ray Serve application with an engine in each replica: `snugllm.ray_serve:build`.

Called `ray.py`, this file would hide Ray from any Python that was started in the repository's root.
"""

import difflib
import inspect
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import ray
from ray import serve

from .engine.api import Engine, create_app
from .engine.errors import BadSetting, DoesNotFit, brief
from .engine.models.model import open_model
from .engine.planning.quantisations import pose_best
from .engine.planning.solver import solve
from .engine.settings import Settings, gpu_count
from .engine.units import MIB, format_size

__all__ = ["build"]

_USUAL_SEQUENCES = 32


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the fields of `Settings` and the keywords of `create_app`."""
    settings, keywords = _read(args)
    has_gpus = ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and has_gpus)
    deployment = serve.deployment(
        name="snugllm",
        ray_actor_options={
            "num_cpus": settings.threads or 1,
            "num_gpus": on_gpu * (gpu_count(settings) or 1),
        },
        # Serve's own default of five would leave most of a batch empty. The rest wait in its queue.
        max_ongoing_requests=2 * (settings.max_num_seqs or _USUAL_SEQUENCES),
    )(serve.ingress()(_Replica))
    return deployment.bind(settings, keywords)


def _read(args: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    given = {str(key).replace("-", "_"): value for key, value in args.items()}
    of_settings = [field.name for field in fields(Settings)]
    of_app = list(inspect.signature(create_app).parameters)[1:]
    for name in given.keys() - {*of_settings, *of_app}:
        close = difflib.get_close_matches(name, [*of_settings, *of_app], 1, 0.75)
        fix = f"Did you mean {close[0]}?" if close else "Give fields of Settings and keywords of create_app."
        raise BadSetting(f"args has the unknown key {brief(name)}.", fix)
    if "model" not in given:
        raise BadSetting("args names no model.", "Add `model:` with a hub id or a folder.")
    settings = Settings(**{name: given[name] for name in of_settings if name in given})
    if settings.device.startswith("cuda:"):
        raise BadSetting(f"device is {settings.device}, but Ray gives each replica its GPU.", "Use cuda.")
    return settings, {name: given[name] for name in of_app if name in given}


class _Replica:
    def __init__(self, settings: Settings, keywords: dict[str, Any]) -> None:
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        replicas = serve.get_replica_context().world_size
        # Serve logs `args`, so a key is better kept out of them.
        self._keywords: dict[str, Any] = {"api_key": os.environ.get("SNUGLLM_API_KEY") or None} | keywords
        self._engine = Engine(
            _confined(settings, context.get_assigned_resources(), node["Resources"], replicas)
        )

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._engine, **self._keywords)

    def check_health(self) -> None:
        """Serve replaces a replica whose engine has stopped."""
        self._engine._service.check_ready()

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()


def _confined(
    settings: Settings, assigned: Mapping[str, float], node: Mapping[str, float], replicas: int
) -> Settings:
    """The settings, with those that were left unset kept within what is this replica's."""
    cores, gpus = assigned.get("CPU", 0), assigned.get("GPU", 0)
    if not gpus and settings.device == "cuda":
        raise BadSetting("Ray gave this replica no GPU.", "Add `num_gpus: 1` to its ray_actor_options.")
    if not gpus and settings.device == "auto":
        settings = replace(settings, device="cpu")
    if settings.device == "cpu" and not settings.threads:
        settings = replace(settings, threads=max(1, int(cores)))
    if settings.memory_limit or settings.gpu_memory_utilization:
        return settings

    problem = pose_best(open_model(settings), settings, "serve")
    if problem.device.kind == "cpu":
        # Not a share of what is free now: a neighbour's cache takes memory only as it fills.
        neighbours = min(replicas, node["CPU"] // cores) if cores else replicas
        share_bytes = int(assigned.get("memory") or node["memory"] / max(1, neighbours))
    else:
        share_bytes = int(problem.device.total_bytes * min(1, gpus or 1))
    if solve(problem).total_bytes <= share_bytes:
        return settings
    settings = replace(settings, memory_limit=max(MIB, share_bytes))
    problem = replace(problem, settings=settings)
    if not problem.fits(plan := solve(problem)):
        raise DoesNotFit(
            f"{problem.name} needs {format_size(plan.total_bytes)} for a context of {plan.max_model_len:,} "
            f"tokens, and this replica's share of {plan.device} is {format_size(share_bytes)}.",
            "Use fewer replicas on this machine, or ask for more in ray_actor_options.",
        )
    return settings
