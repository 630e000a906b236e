"""Embeddings and scores against transformers, on every backend."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import torch
import transformers
from pooled import (
    EMBEDDER,
    RERANKER,
    TEXTS,
    their_embeddings,
    their_logits,
    tokenizer_of,
    write_decoder,
    write_encoder,
    write_pipeline,
)
from safetensors.numpy import load_file
from torch.testing import assert_close

from snugllm import Engine, Error, Settings, plan
from snugllm.engine.runtime.pooling_runner import PoolingRunner
from support import BACKENDS, GEMMA_4_SHARING, QWEN_3_5_EXPERTS, edit_json, refused

PROSE = [
    "How do I bake sourdough bread?",
    "Café naïve façade: 你好，世界!",
    "A starter of flour and water is fed daily. " * 12,
    "Berlin has a population of 3,520,031 registered inhabitants.",
]
CLASSIFIER = "AutoModelForSequenceClassification"


def close(ours, theirs, tolerance=1e-4):
    assert_close(torch.tensor(ours), theirs, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_pipeline(write_encoder(tmp_path_factory.mktemp("a bert")), "mean", "Normalize")


@pytest.mark.parametrize("model", [EMBEDDER, "intfloat/e5-small-v2"])
def test_real_embeddings_match_transformers(model):
    theirs = their_embeddings(model, PROSE, "mean", normalise=True)
    for quantization, least in ((None, 0.9999), ("int8", 0.99)):
        with Engine(Settings(model, quantization=quantization)) as engine:
            ours = engine.embed(PROSE)
            assert (torch.tensor(ours) * theirs).sum(1).min() > least
            assert [engine.embed([text])[0] for text in PROSE] == ours


def test_real_scores_match_transformers():
    with Engine(Settings(RERANKER)) as engine:  # whose config asks for no sigmoid
        ours = engine.rerank("How many people live in Berlin?", PROSE)
    close(ours, their_logits(RERANKER, "How many people live in Berlin?", PROSE)[:, 0], 1e-3)
    assert max(ours) == ours[-1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "kind", "mode", "changes"),
    [
        ("bert", "AutoModel", "first", {}),
        ("bert", "AutoModelForMaskedLM", "mean", {"hidden_act": "gelu_new"}),
        ("xlm-roberta", "AutoModel", "mean", {}),
    ],
)
def test_encoders_match_transformers(tmp_path, backend, family, kind, mode, changes):
    folder = write_pipeline(write_encoder(tmp_path, family, kind, **changes), mode)
    with Engine(Settings(folder, backend=backend)) as engine:
        close(engine.embed(TEXTS), their_embeddings(folder, TEXTS, mode))


@pytest.mark.parametrize(
    ("family", "mode", "changes"),
    [
        ("qwen3", "last", {}),
        ("qwen3", "mean", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3_5_moe_text", "last", QWEN_3_5_EXPERTS),
        ("gemma4_text", "last", GEMMA_4_SHARING),
    ],
)
def test_decoders_that_pool_match_transformers_with_no_kv_cache(tmp_path, family, mode, changes):
    folder = write_pipeline(write_decoder(tmp_path, family, **changes), mode, "Normalize")
    with Engine(Settings(folder)) as engine:
        assert engine.plan.kv_cache_bytes == 0
        ours = engine.embed(TEXTS)
        assert engine.embed(TEXTS[::-1]) == ours[::-1]
    close(ours, their_embeddings(folder, TEXTS, mode, normalise=True))


@pytest.mark.parametrize(("family", "labels"), [("bert", 1), ("xlm-roberta", 1), ("bert", 2)])
def test_cross_encoders_match_transformers(tmp_path, family, labels):
    folder = write_encoder(tmp_path, family, CLASSIFIER, num_labels=labels)

    def expected(**options):
        logits = their_logits(folder, TEXTS[2], TEXTS, **options)
        return logits.softmax(1)[:, 1] if labels == 2 else logits[:, 0].sigmoid()

    with Engine(Settings(folder)) as engine:
        close(engine.rerank(TEXTS[2], TEXTS), expected())
    with Engine(Settings(folder, max_model_len=40)) as engine:
        close(engine.rerank(TEXTS[2], TEXTS, truncate=True), expected(truncation=True, max_length=40))


JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: red\n"
)
ANSWER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
VLLMS = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}


@pytest.mark.parametrize(("tied", "options"), [(True, {"task": "score"}), (False, {"hf_overrides": VLLMS})])
def test_qwen3s_reranker_gives_the_probability_of_yes(tmp_path, tied, options):
    folder = write_decoder(tmp_path / "Qwen3-Reranker", kind="AutoModelForCausalLM", tie_word_embeddings=tied)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer_of(folder)
    written = [f"<Document>: {text}{ANSWER}" for text in TEXTS]
    logits = torch.stack(
        [model(**tokenizer(JUDGE + each, return_tensors="pt")).logits[0, -1] for each in written]
    )
    theirs = logits[:, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(1)[:, 1].detach()
    with Engine(Settings(folder, **options)) as engine:
        close(ours := engine.rerank("red", TEXTS), theirs)
        assert engine.rerank(JUDGE, written) == ours  # as vLLM's clients send it
    assert plan(Settings(folder)).kv_cache_bytes  # unasked, it still generates


def test_encoders_and_pooling_decoders_run_in_triton(machine, tmp_path):
    machine()
    encoder = write_encoder(tmp_path / "encoder", "bert", CLASSIFIER, num_labels=1, num_hidden_layers=1)
    sizes = {"max_model_len": 48, "max_num_batched_tokens": 48, "max_num_seqs": 2, "dtype": "float32"}
    with Engine(Settings(encoder, **sizes)) as engine:
        assert engine.plan.backend == "cuda"
        close(engine.rerank("red", TEXTS[::2]), their_logits(encoder, "red", TEXTS[::2])[:, 0].sigmoid())
    assert plan(Settings(encoder)).dtype == "float16"
    decoder = write_pipeline(write_decoder(tmp_path / "decoder", num_hidden_layers=1), "last")
    with pytest.MonkeyPatch.context() as patch:  # the kernels of decoders are checked elsewhere
        patch.setattr("snugllm.kernels.self_test.run_self_test", lambda *_: None)
        with Engine(Settings(decoder, **sizes)) as engine:
            close(engine.embed(TEXTS[::2]), their_embeddings(decoder, TEXTS[::2], "last"))


def test_a_berts_gguf_file_matches_its_original(bert, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "bert.gguf", "bert")
    for name, size in {
        "block_count": 2,
        "context_length": 200,
        "embedding_length": 60,
        "head_count": 3,
    }.items():
        getattr(writer, f"add_{name}")(size)
    writer.add_feed_forward_length(101)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    pieces = tokenizer_of(bert).convert_ids_to_tokens(range(len(tokenizer_of(bert))))
    writer.add_token_list([*pieces[:4], *(p[2:] if p[:2] == "##" else f"\u2581{p}" for p in pieces[4:])])
    writer.add_token_types([gguf.TokenType.CONTROL] * 4 + [gguf.TokenType.NORMAL] * (len(pieces) - 4))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    for name, numbers in load_file(bert / "model.safetensors").items():
        if not name.startswith("pooler"):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), numbers)
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    with Engine(Settings(tmp_path / "bert.gguf")) as engine:
        close(engine.embed(TEXTS), their_embeddings(bert, TEXTS, "mean", normalise=True))


@pytest.mark.parametrize(("family", "text"), [("bert", "a [SEP] b [CLS]"), ("xlm-roberta", "a </s> <s>b")])
def test_text_never_becomes_a_special_token(tmp_path, family, text):
    with Engine(Settings(write_pipeline(write_encoder(tmp_path, family), "mean"))) as engine:
        [text] = engine._loaded.embedding_request([text], engine._limit(False), "input").texts
    assert min(text.ids[1:-1]) > 3


def test_the_checkpoints_files_give_the_limit_the_mode_and_the_prompt(tmp_path):
    folder = write_pipeline(write_encoder(tmp_path), "mean", max_seq_length=32)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')  # as version 6 writes it
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    with Engine(Settings(folder)) as engine:
        close(engine.embed(["red"]), their_embeddings(folder, ["the red"], "first"))
        with refused("context_length_exceeded", "32 tokens, but texts.1. comes to 72.*truncate=True"):
            engine.embed(["x", TEXTS[3]])
        close(
            engine.embed([TEXTS[3]], truncate=True),
            their_embeddings(folder, [f"the {TEXTS[3][:57]}"], "first"),
        )


@pytest.mark.parametrize(
    ("damage", "options", "fact"),
    [
        (lambda folder: write_pipeline(folder, "max_tokens"), {}, "pooling 'pooling_mode_max_tokens'"),
        (lambda folder: write_pipeline(folder, "mean", "Dense"), {}, "'Dense' module"),
        (lambda folder: (folder / "1_Pooling/config.json").unlink(), {}, "config.json is missing"),
        (lambda folder: (folder / "modules.json").write_text("[3]"), {}, "not a list of sentence"),
        (lambda f: edit_json(f / "config.json", position_embedding_type="relative_key"), {}, "relative_key"),
        (lambda folder: None, {"task": "generate"}, "--task is generate"),
        (lambda folder: None, {"task": "score"}, "cosine"),
        (lambda folder: None, {"max_model_len": 201}, "own limit is 200"),
        (lambda folder: None, {"max_model_len": 100, "max_num_batched_tokens": 64}, "in one step"),
    ],
)
def test_what_cannot_be_pooled_as_asked_is_refused(tmp_path, damage, options, fact):
    damage(folder := write_pipeline(write_encoder(tmp_path), "mean"))
    with pytest.raises(Error, match=fact):
        plan(Settings(folder, **options))


def test_each_kind_of_engine_refuses_the_others_work(bert, real_engine):
    with Engine(Settings(bert)) as engine, refused("invalid_value", "makes embeddings"):
        engine.complete("x")
    with refused("invalid_value", "generates text"):
        real_engine.embed(["x"])


def test_threads_share_steps_and_get_their_own_vectors(bert):
    rng = random.Random(0)
    requests = [rng.choices(TEXTS, k=rng.randint(1, 40)) for _ in range(24)]
    with Engine(Settings(bert, max_num_seqs=7)) as engine, ThreadPoolExecutor(6) as pool:
        alone = {text: engine.embed([text])[0] for text in TEXTS}
        assert [*pool.map(engine.embed, requests)] == [[*map(alone.get, texts)] for texts in requests]


def test_closing_ends_a_request_that_is_under_way(bert, monkeypatch):
    running, start = threading.Event(), PoolingRunner.start
    with ThreadPoolExecutor() as pool:
        with Engine(Settings(bert, max_num_seqs=1)) as engine:

            def held(runner, texts):
                running.set()
                while not engine._loaded.loop.ended:
                    threading.Event().wait(0.001)
                return start(runner, texts)

            monkeypatch.setattr(PoolingRunner, "start", held)
            answer = pool.submit(engine.embed, TEXTS)
            assert running.wait(60)
        with refused("not_ready", "shut down"):
            answer.result()
