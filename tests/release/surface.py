"""Running the command as its entry point does, and comparing JSON with the release's."""

import gc
import io
import json
import os
import sys
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

HERE = Path(__file__).parent
HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLM = Path(sys.executable).with_name("llm")
GIB = 1 << 30
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "torch_dtype": "bfloat16",
}
# Keys whose values a program compares, so that those are part of a shape.
_NAMING = {"schema", "type", "object", "role", "status", "finish_reason", "stop_reason", "reason", "part"}
_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def write_config(folder, **values):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


@cache
def entry_point(name):
    return distribution("snugllm").entry_points.select(group="console_scripts")[name].load()


def llm(*words, stdin=b"", program="llm"):
    """The whole command in this process, where it costs no imports. Gives `code`, `out` and `err`."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    code, thresholds = 0, gc.get_threshold()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as piped, patch.dict(os.environ):
        piped.buffer.write(stdin)
        piped.seek(0)
        try:
            with patch.multiple(sys, argv=[program, *map(str, words)], stdin=piped, stdout=out, stderr=err):
                entry_point(program)()
        except SystemExit as ending:
            code = ending.code or 0
        finally:  # the command takes the process for its own
            gc.set_threshold(*thresholds)
            gc.unfreeze()
    return SimpleNamespace(code=code, out=out.buffer.getvalue().decode(), err=err.buffer.getvalue().decode())


def doctor(*words, code=None, stdin=b""):
    done = llm("doctor", *words, "--json", stdin=stdin)
    assert done.out and code in (None, done.code), done.err
    return json.loads(done.out)


def chat(*words, stdin=b""):
    """On the reference backend, which has nothing to compile."""
    done = llm("chat", *words, "--backend", "reference", stdin=stdin)
    assert done.code == 0, done.err
    return done


def codes(report):
    return {finding["code"] for finding in report["findings"]}


def shape(value, path=""):
    """A line for each key, such as `choices[].index: number`. An item's type is in its brackets."""
    if isinstance(value, dict):
        lines = [shape(inner, f"{path}.{key}".lstrip(".")) for key, inner in value.items()]
    elif isinstance(value, list):
        lines = [
            shape(item, f"{path}[{item.get('type', '') if isinstance(item, dict) else ''}]") for item in value
        ]
    elif path.rpartition(".")[2] in _NAMING and value is not None:
        return {path, f"{path} = {value}"}
    else:
        lines = []
    return {path, path if value is None else f"{path}: {_KINDS[type(value)]}"}.union(*lines)


def assert_shape(name, value):
    """It has all that the release's had."""
    released = (HERE / "shapes" / f"{name}.txt").read_text().splitlines()
    missing = sorted(set(released) - shape(value))
    assert released and not missing, f"{name} has lost {missing}"


def within(released, now):
    """`now`, without the keys that have been added since."""
    if isinstance(released, dict) and isinstance(now, dict):
        return {key: within(inner, now[key]) for key, inner in released.items() if key in now}
    if isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        return [*map(within, released, now)]
    return now
