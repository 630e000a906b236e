"""The embedding, rerank and score routes, through OpenAI's client where it has them."""

import pytest
import torch
from pooled import TEXTS, their_embeddings, their_logits, tokenizer_of
from torch.testing import assert_close


@pytest.fixture
def embedder(server, pooling_engines):
    return server.serve(pooling_engines["embed"]._loaded)


@pytest.fixture
def reranker(server, pooling_engines):
    return server.serve(pooling_engines["score"]._loaded)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}])
def test_openais_client_gets_transformers_embeddings(embedder, options):
    folder = embedder.service.plan.model
    theirs = their_embeddings(folder, TEXTS, "mean")[:, : options.get("dimensions")]
    ids = tokenizer_of(folder)(TEXTS).input_ids
    for given, count in ((TEXTS, 5), (ids, 5), (TEXTS[0], 1), (ids[0], 1)):
        answer = embedder.openai.embeddings.create(model="m", input=given, **options)
        assert [each.index for each in answer.data] == [*range(count)]
        ours = torch.tensor([each.embedding for each in answer.data])
        assert_close(ours, torch.nn.functional.normalize(theirs[:count]), atol=1e-5, rtol=0)
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids[:count]))


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(reranker, route):
    theirs = their_logits(reranker.service.plan.model, "red", TEXTS)[:, 0].sigmoid()
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    results = reranker.post(route, query="red", documents=documents, top_n=3)["results"]
    assert [each["index"] for each in results] == theirs.topk(3).indices.tolist()
    assert [each["document"]["text"] for each in results] == [TEXTS[each["index"]] for each in results]
    assert_close(torch.tensor([each["relevance_score"] for each in results]), theirs.topk(3).values)
    bare = reranker.post(route, query="red", documents=TEXTS, return_documents=False)["results"]
    assert [set(each) for each in bare] == [{"index", "relevance_score"}] * 5


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents")])
def test_score_takes_one_query_or_one_for_each_document(reranker, names):
    theirs = torch.cat([their_logits(reranker.service.plan.model, query, TEXTS[:2])[:, 0] for query in "ab"])
    for queries, expected in (("a", theirs[:2]), (["a", "b"], theirs[::3])):
        answer = reranker.post(
            "/v1/score", use_activation=False, **dict(zip(names, (queries, TEXTS[:2]), strict=True))
        )
        assert_close(torch.tensor([each["score"] for each in answer["data"]]), expected)


def test_an_embedder_scores_by_cosine(embedder):
    vectors = their_embeddings(embedder.service.plan.model, TEXTS, "mean", normalise=True)
    answer = embedder.post("/score", text_1=TEXTS[0], text_2=TEXTS)
    assert_close(torch.tensor([each["score"] for each in answer["data"]]), vectors @ vectors[0])


def test_a_long_text_is_cut_only_when_asked(embedder):
    for long in ("a " * 300, "a " * 300_000):
        assert embedder.post("/v1/embeddings", 400, input=long)["error"]["code"] == "context_length_exceeded"
        for asked, tokens in (({"truncate_prompt_tokens": -1}, 200), ({"truncate_prompt_tokens": 9}, 9)):
            cut, short = embedder.post("/v1/embeddings", input=long, **asked), "a " * (tokens - 2)
            assert cut["data"] == embedder.post("/v1/embeddings", input=short)["data"]


@pytest.mark.parametrize(
    ("task", "route", "body", "fact"),
    [
        ("embed", "/v1/embeddings", {}, "input is missing"),
        ("embed", "/v1/embeddings", {"input": []}, "input is empty"),
        ("embed", "/v1/embeddings", {"input": ["a", ""]}, "input[1] is empty"),
        ("embed", "/v1/embeddings", {"input": ["a", 3]}, "input[1] is 3"),
        ("embed", "/v1/embeddings", {"input": [1, "a"]}, "token ids"),
        ("embed", "/v1/embeddings", {"input": {"a": 1}}, "input is {"),
        ("embed", "/v1/embeddings", {"input": [[5, 80]]}, "check_embedding_ctx_length"),
        ("embed", "/v1/embeddings", {"input": ["a"] * 2049}, "the limit is 2,048"),
        ("embed", "/v1/embeddings", {"input": "a", "dimensions": 61}, "have 60"),
        ("embed", "/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "base64"),
        ("embed", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 201}, "limit of 200"),
        ("embed", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "adds 2 tokens"),
        ("embed", "/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no prompt called"),
        ("embed", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "embeddings"),
        ("score", "/v1/embeddings", {"input": "a"}, "scores pairs"),
        ("score", "/rerank", {"query": "", "documents": ["a"]}, "query is empty"),
        ("score", "/rerank", {"query": "a", "documents": []}, "documents is empty"),
        ("score", "/rerank", {"query": "a", "documents": [{"image": "a"}]}, "documents[0] is"),
        ("score", "/rerank", {"query": "a", "documents": ["a", "a " * 197]}, "documents[1] comes to 201"),
        ("score", "/rerank", {"query": "a", "documents": ["a"], "instruction": "b"}, "no instruction"),
        ("score", "/score", {"text_1": ["a", "b"], "text_2": ["a"] * 3}, "2 queries for 3"),
    ],
)
def test_bad_input_is_refused_by_its_cause(server, pooling_engines, task, route, body, fact):
    assert fact in server.serve(pooling_engines[task]._loaded).post(route, 400, **body)["error"]["message"]
    assert server.post("/rerank", query="a", documents=["b"])["results"]
