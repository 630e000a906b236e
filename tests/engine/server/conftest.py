from contextlib import ExitStack, closing
from functools import cache

import pytest
from pooled import write_encoder, write_pipeline
from served import TEMPLATES, listening, scripted_service, write_scripted_model

from snugllm import Engine, Settings


@pytest.fixture(scope="session")
def server():
    with listening() as server:
        yield server


@pytest.fixture(scope="session")
def scripted_folder(tiny, tmp_path_factory):
    return cache(
        lambda name: write_scripted_model(tiny, tmp_path_factory.mktemp("script") / "m", TEMPLATES[name])
    )


@pytest.fixture
def scripted(server, scripted_folder):
    """Serves a script behind one of `TEMPLATES`, through the real service, engine loop and parsers."""

    def serve(template="json", settings=None, **policy):
        service = stack.enter_context(closing(scripted_service(scripted_folder(template), **settings or {})))
        stack.callback(service.loop.runner.going.set)
        return server.serve(service, **policy)

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def real(server, real_engine):
    return server.serve(real_engine._service, model_names=["m", "other"])


@pytest.fixture(scope="session")
def tiny_engine(scripted_folder):
    """Random weights behind the scripted tokenizer, with a cache of four contexts."""
    with Engine(Settings(scripted_folder("json"), max_model_len=512, threads=1)) as engine:
        yield engine


@pytest.fixture
def babbling(server, tiny_engine):
    return server.serve(tiny_engine._service)


@pytest.fixture(scope="session")
def pooling_engines(tmp_path_factory):
    embedder = write_pipeline(write_encoder(tmp_path_factory.mktemp("embedder")), "mean", "Normalize")
    reranker = write_encoder(
        tmp_path_factory.mktemp("reranker"), kind="AutoModelForSequenceClassification", num_labels=1
    )
    with Engine(Settings(embedder)) as embeds, Engine(Settings(reranker)) as scores:
        yield {"embed": embeds, "score": scores}
