"""Tiny models that embed or score, written by transformers, and its answers for them."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from support import TINY, randomised, write_tokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["red", "the user and the assistant talk " * 4, "green, blue and black things", "a b c " * 23, "x"]
SWITCHES = {"first": "cls_token", "mean": "mean_tokens", "last": "lasttoken"}
_SIZES = {"vocab_size": 80, "hidden_size": 60, "intermediate_size": 101, "num_attention_heads": 3}
_SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 200}


def write_pipeline(folder, mode, *modules, **settings):
    """As sentence-transformers 2 to 5 write it."""
    kinds = ("Transformer", "Pooling", *modules)
    listed = [
        {"path": f"{at}_{kind}" * bool(at), "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    switches = {
        f"pooling_mode_{name}": name == SWITCHES.get(mode, mode)
        for name in (*SWITCHES.values(), "max_tokens")
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps(switches))
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return folder


def _word_piece():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase, ",", "[", "]", "the", "and"]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(pieces[:4])
    return tokenizer


def _unigram():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_lowercase, *"\u2581,</>", "\u2581the"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0 * (at > 3)) for at, piece in enumerate(pieces)], 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(pieces[:4])
    return tokenizer


def write_encoder(folder, family="bert", kind="AutoModel", **changes):
    torch.manual_seed(0)
    own = {"type_vocab_size": 1} if family != "bert" else {}
    config = transformers.AutoConfig.for_model(family, **_SIZES | own | changes)
    model = randomised(getattr(transformers, kind).from_config(config))
    for name, parameter in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            parameter.data += 1
    model.save_pretrained(folder)
    inner = _word_piece() if family == "bert" else _unigram()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)
    return folder


def write_decoder(folder, family="qwen3", kind="AutoModel", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | {"head_dim": 16} | changes)
    randomised(getattr(transformers, kind).from_config(config)).save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def tokenizer_of(source):
    return transformers.PreTrainedTokenizerFast.from_pretrained(source)


@torch.no_grad()
def their_embeddings(source, texts, mode, normalise=False):
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(source, dtype=torch.float32),
        tokenizer_of(source),
    )
    states = (model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0] for text in texts)
    rows = torch.stack([{"first": each[0], "mean": each.mean(0), "last": each[-1]}[mode] for each in states])
    return torch.nn.functional.normalize(rows) if normalise else rows


@torch.no_grad()
def their_logits(source, query, documents, **options):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32)
    options |= {"return_token_type_ids": model.config.type_vocab_size > 1, "return_tensors": "pt"}
    tokenizer = tokenizer_of(source)
    return torch.cat([model(**tokenizer(query, each, **options)).logits for each in documents])
