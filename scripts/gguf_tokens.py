"""Compares the tokens of GGUF vocabularies with llama.cpp's, and exits with 1 if any differ.

    python scripts/gguf_tokens.py PATH/TO/llama.cpp
    python scripts/gguf_tokens.py PATH/TO/llama.cpp --llama-tokenize PATH/TO/llama-tokenize MODEL.gguf

The first checks the cases in llama.cpp's `models/ggml-vocab-*.gguf.inp` against its `.out` files. The second
also gives harder text to llama.cpp's program, for those vocabularies and for any other GGUF files.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from snugllm.engine.checkpoint.formats.gguf.format import GgufFormat
from snugllm.engine.checkpoint.formats.gguf.vocabulary import checked_scheme
from snugllm.engine.checkpoint.sources.source import Folder
from snugllm.engine.errors import Error, Unsupported
from snugllm.engine.text.options import TextOptions
from snugllm.engine.text.tokenizer.gguf import GgufTokenizer

Case = tuple[str, list[int]]
SEPARATOR = "\n__ggml_vocab_test__\n"
FRAGMENTS = (
    *("the", "The", "THE", "camelCase", "HTTPServer", "snake_case", "I'm", "DON'T", "we'll", "'ve", "O'Neil"),
    *(
        "1",
        "42",
        "2048",
        "3.14159",
        "1,000,000",
        "0x1F",
        "\u00bd",
        "\u0663\u0664",
        "x\u00b2",
        "\u2167",
        "caf\u00e9",
    ),
    *(" ", " ", " ", " ", "  ", "    ", " " * 19, " " * 40, "\t", "\t\t", "\u00a0", "\u3000", "\u200b"),
    *(
        "\n",
        "\n\n",
        "\r\n",
        " \n ",
        "\n" * 35,
        ".",
        ", ",
        "...",
        "?!",
        "://",
        "/\n/",
        "->",
        "{}",
        "();",
        "\\",
    ),
    *("$", "#", '"', "`", "\u2014", "\u201cq\u201d", "\u20ac", "\u3002", "\uff01", "\x01", "\x7f", "\ufffd"),
    *("e\u0301", "Stra\u00dfe", "\u00fcber", "\u041f\u0440\u0438\u0432\u0435\u0442", "\u03b1\u03b2\u0393"),
    *("\u4f60\u597d\u4e16\u754c", "\u3053\u3093\u30ab\u30bf", "\ud55c\uad6d\uc5b4", "\u10d2\u10d0\u10db"),
    *("\u0928\u092e\u0938\u094d\u0924\u0947", "\u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35", "\u0645\u064e\u0631"),
    *("\U0001f600", "\U0001f469\u200d\U0001f4bb", "\u2764\ufe0f", "\U0001d400\U0001d41b", "\U00020000"),
)
# Characters on which llama.cpp departs from the original tokenizer, which we follow. They are left out.
_MARKS = "[\u0301\u064e\u0947\u094d\u0e31\u0e35\ufe0f]"
DEPARTURES = {
    "deepseek-llm": "\u3000",  # which the pattern lists as punctuation
    "phi3": "[\u00a0\u3000]",  # it strips only ASCII space after a control token
    "tekken": _MARKS,  # some releases end a word at a combining mark
    "gpt-4o": _MARKS,
}


def recorded_cases(file: Path) -> Iterator[Case]:
    texts, tokens = Path(f"{file}.inp"), Path(f"{file}.out")
    if texts.exists() and tokens.exists():
        inputs = texts.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        for text, line in zip(inputs, tokens.read_text().splitlines(), strict=True):
            yield text, [int(token) for token in line.split()]


def hard_cases(file: Path, program: Path, tokenizer: GgufTokenizer) -> Iterator[Case]:
    pick, controls = random.Random(0).choices, [*tokenizer.control_ids]
    mixed = "".join(pick([*FRAGMENTS, *controls[:3], *controls[-3:]], k=5000))
    for name in (checked_scheme(tokenizer.keys).name, tokenizer.keys.text("general.architecture", "")):
        mixed = re.sub(DEPARTURES.get(name, "(?!)"), "", mixed)
    for text in (mixed, Path(argparse.__file__).read_text()):
        command = [program, "--model", file, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
        result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        yield text, json.loads(result.stdout)


def difference(tokenizer: GgufTokenizer, text: str, expected: list[int]) -> str | None:
    found = tokenizer.encode(text, add_special_tokens=False)
    if found == expected:
        return None
    pairs = enumerate(zip(found, expected, strict=False))
    at = max(0, next((index for index, (a, b) in pairs if a != b), min(len(found), len(expected))) - 2)
    ours, theirs = (
        [tokenizer.bytes_of(token).decode(errors="backslashreplace") for token in ids[at : at + 7]]
        for ids in (found, expected)
    )
    return f"  from token {at}: ours {ours}, llama.cpp's {theirs}"


def check(file: Path, program: Path | None) -> bool | None:
    """Whether all tokens are equal. None if there was nothing to compare."""
    source, stored = Folder(file.parent), GgufFormat(file.name)
    try:
        tokenizer = GgufTokenizer(file.name, source, stored, sys.maxsize, TextOptions())
    except Error as error:
        print(f"{file.name}: refused. {error.message}")
        return None if isinstance(error, Unsupported) else False
    cases = [*recorded_cases(file), *(hard_cases(file, program, tokenizer) if program else ())]
    differences = [found for case in cases if (found := difference(tokenizer, *case))]
    tally = f"{len(cases) - len(differences)} of {len(cases)} texts are equal"
    print(f"{file.name} ({checked_scheme(tokenizer.keys).name}): {tally}", *differences, sep="\n")
    return not differences if cases else None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="llama.cpp's source")
    parser.add_argument("files", type=Path, nargs="*", help="more GGUF files; needs --llama-tokenize")
    parser.add_argument("--llama-tokenize", type=Path, help="llama.cpp's program of that name")
    arguments = parser.parse_intermixed_args()
    if arguments.files and not arguments.llama_tokenize:
        parser.error("more files need --llama-tokenize")
    files = [*sorted(arguments.checkout.glob("models/ggml-vocab-*.gguf")), *arguments.files]
    results = {check(file, arguments.llama_tokenize) for file in files} - {None}
    if not results:
        parser.error(f"found nothing to compare in {arguments.checkout / 'models'}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
