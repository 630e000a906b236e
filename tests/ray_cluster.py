"""Deploys a Serve config on a Ray of its own, uses it, and prints what it saw. test_ray_serve.py runs it.

It must be started in a new network namespace, from which nothing can leave whatever Ray tries.
"""

import fcntl
import json
import os
import socket
import struct
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import yaml

# Serve gives each replica a port on every address, and has no setting for it.
SITE = """
import sys
if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from ray._common import tls_utils
    add = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, at: add(server, at.replace("[::]", "127.0.0.1"))
"""


def keep_to_loopback(home):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == []
    with socket.socket() as any_socket:
        set_flags, up = 0x8914, 1
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
    # Without this file Ray asks the clouds' metadata services where it is, even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    (home / "sitecustomize.py").write_text(SITE)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        PYTHONPATH=os.pathsep.join(filter(None, (str(home), os.environ.get("PYTHONPATH")))),
        SNUGLLM_API_KEY="sesame",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # the node's address is then loopback, with no search
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_memory_monitor_refresh_ms="0",
    )


def use(url):
    import openai

    client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0, timeout=120)
    asked = {"model": "tiny", "prompt": [5, 6, 7], "temperature": 0, "extra_body": {"ignore_eos": True}}

    def two_at_once(max_tokens):
        """A replica takes one request at a time, so these are one from each."""
        with ExitStack() as stack:
            streams = [
                stack.enter_context(client.completions.create(stream=True, max_tokens=max_tokens, **asked))
                for _ in range(2)
            ]
            return ["".join(next(stream).choices[0].text for _ in range(4)) for stream in streams]

    with suppress(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
        raise AssertionError("A wrong key was let in")
    # Replies that would take hours: only hanging up on the first two makes room for the next two.
    streamed = [*two_at_once(1_000_000), *two_at_once(1_000_000)]
    return {"streamed": streamed, "whole": client.completions.create(max_tokens=32, **asked).choices[0].text}


def main(home, ray_folder):
    keep_to_loopback(home)
    import ray
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = ServeDeploySchema.model_validate(yaml.safe_load((home / "serve.yaml").read_text()))
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # of which Ray would ask a metadata service too
        include_dashboard=False,
        object_store_memory=80 << 20,
        _temp_dir=ray_folder,
    )
    try:
        serve.start(http_options={"host": config.http_options.host, "port": config.http_options.port})
        _get_global_client().deploy_apps(config)  # as `serve run` does
        while (status := serve.status().applications["llm"]).status in ("NOT_STARTED", "DEPLOYING"):
            time.sleep(0.2)
        assert status.status == "RUNNING", status
        seen = use(f"http://127.0.0.1:{config.http_options.port}/llm/v1")
        listening = {found.laddr.ip for found in psutil.net_connections() if found.status == "LISTEN"}
        replicas = serve.status().applications["llm"].deployments["snugllm"].replica_states
        (home / "seen.json").write_text(json.dumps(seen | {"listening": [*listening], "replicas": replicas}))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
