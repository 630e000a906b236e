"""The failure patterns for GGUF files, in any engine."""

from .pattern import FailurePattern

_UPGRADE = "Upgrade [{ollama:if}Ollama|{llamacpp:if}llama.cpp, or the program that embeds it|the engine]"
_IMAGE_MODELS = ("flux", "sd1", "sdxl", "sd3", "wan", "ltxv", "hyvid", "lumina2", "qwen_image")
_MAGIC = "invalid magic characters"

_FILE = (
    FailurePattern(
        "gguf_damaged",
        (
            "data is not within the file bounds",
            "exceeds remaining file size",
            "failed to read key-value pairs",
            "failed to read tensor data",
            "error loading model: unexpectedly reached end of file",
            "found tensors with invalid data",
            "digest mismatch, file must be downloaded again",
        ),
        "The GGUF file is cut short or damaged[{piece:if}: it is one piece of a larger file].",
        "[{piece:if}Join the pieces in order with `cat`, and load the result|{ollama:if}Remove the model "
        "with `ollama rm`, and pull or download it again|Download it again, and compare its size and SHA-256 "
        "with the publisher's].",
        (".gguf.part{piece}of",),
    ),
    FailurePattern(
        "not_gguf",
        (
            _MAGIC,
            "from_file: invalid magic number",  # torch.load has the same words
            "unknown (magic, version) combination: 6767{ggml_file:if}",
            ": failed to read magic{empty:if}",
        ),
        "The file is not GGUF[{pointer:if}: it is a Git LFS pointer|{ggml_file:if}: it has the older GGML "
        "format|{page:if}: it is a web page|{empty:if}: it is empty, or it is a folder].",
        "[{pointer:if}Run `git lfs pull` in its folder, or download the file itself|{page:if}Download the "
        "file itself: on Hugging Face its address has /resolve/, not /blob/|Give the path of a GGUF file of "
        "the model, and download one if need be].",
        (
            *(
                f"{_MAGIC}{colon} '{start}{{{meaning}:if}}"
                for colon in ("", ":")
                for start, meaning in [
                    ("vers", "pointer"),
                    ("<", "page"),
                    ("tjgg", "ggml_file"),
                    ("lmgg", "ggml_file"),
                ]
            ),
            "invalid magic number 6767{ggml_file:if}",
            "invalid magic number 73726576{pointer:if}",  # "vers", as a little-endian number
        ),
    ),
    FailurePattern(
        "gguf_unreadable",
        ("Error: invalid file magic", "Error: unsupported content type: unknown"),
        "Ollama cannot parse the file. It says this both of a file that is not GGUF, and of one with a "
        "quantisation or an architecture that it does not know.",
        "Check that the file begins with the letters GGUF and has its full size. If so, upgrade Ollama.",
    ),
    FailurePattern(
        "gguf_split",
        (
            "failed to load GGUF split from{part_missing:if}",
            "illegal split file",
            "invalid split file",
            "invalid split count",
        ),
        "The model is split into several GGUF files, and [{part_missing:if}one is missing or unreadable|they "
        "were renamed or joined, or the one given is not the first].",
        "Put all the parts in one folder under their own names, and load the one named -00001-of-. To make "
        "one file, use `llama-gguf-split --merge`, not `cat`.",
        explains=("model_not_found",),
    ),
    FailurePattern(
        "not_a_language_model",
        (
            "model architecture: ''{nameless:if}",
            "model architecture: 'clip'{projector:if}",
            "CLIP cannot be used as main model{projector:if}",
            *(f"model architecture: '{name}'" for name in _IMAGE_MODELS),
        ),
        "The file [{nameless:if}names no architecture, as with a GGUF of an image or video model|"
        "{projector:if}is a vision projector, not the model itself|holds an image or video model].",
        "Upgrading will not help. Use a language model's GGUF[{projector:if}, and give this file to "
        "--mmproj].",
        explains=("unknown_architecture",),
    ),
    FailurePattern(
        "projector_mismatch",
        ("mismatch between text model (n_embd",),
        "The vision projector belongs to another model.",
        "Give --mmproj the file from the model's own repository, or leave it out.",
    ),
)
_ENGINE = (
    FailurePattern(
        "gguf_too_new",
        (
            "wrong number of tensors; expected{count:if}",
            "but this software only supports up to version",
            "unknown (magic, version) combination: 46554747",  # "GGUF", to a build that predates it
            "unknown projector type",
            "requires a newer version of Ollama",
            "is not supported by your version of Ollama",
        ),
        "The file is [{count:if}most likely ]newer than the engine[{count:if}: it has tensors that the "
        "engine does not use].",
        f"{_UPGRADE}.[{{count:if}}{{llamacpp:if}} If the file came from Ollama's library, it may load only "
        "there: download one that was made for llama.cpp.]",
    ),
    FailurePattern(
        "gguf_tokenizer_unknown",
        ("unknown pre-tokenizer type: '{tokenizer:text}'", "unknown tokenizer: '{tokenizer:text}'"),
        "The build is older than the model's tokenizer[, {tokenizer}].",
        f"{_UPGRADE}[{{llamacpp:if}}, and rebuild it].",
    ),
    FailurePattern(
        "gguf_type_unknown",
        (
            "has invalid ggml type {type}",
            "REMOVED, use Q4_0 with runtime repacking{removed:if}",
            "Unsupported GGUF quantization type",
        ),
        "The file has a quantisation type[ ({type})] that this build [{removed:if}no longer reads|does not "
        "know: a newer one, or a fork's own].",
        "[{removed:if}Download the model as Q4_0.|Upgrade the engine, or use the fork that the model's page "
        "names, or download a common quantisation such as Q4_K_M.]",
    ),
    FailurePattern(
        "gguf_mismatch",
        (
            "missing tensor 'blk.",
            "missing tensor 'token_embd",
            "missing tensor 'output_norm",
            "_tensor: tensor '{tensor:text}' not found",
            "check_tensor_dims: tensor '{tensor:text}' not found",
            "has wrong shape; expected",
            "key not found in model: ",
            "has wrong array length; expected",
            "has wrong type {stored:word} but expected type",
        ),
        "The file's tensors or metadata are not what this build expects of the architecture. Either they "
        "are from different releases, or the file was converted wrongly or for another program.",
        f"{_UPGRADE}. If it still fails, download a recent GGUF from another publisher, or convert the model "
        "again.",
    ),
    FailurePattern(
        "gguf_unsupported",
        (
            "GGUF model with architecture {architecture:word} is not supported yet",
            "ValueError: Architecture {architecture:word} not supported",
            "Unknown gguf model_type",
            "failed to map GGUF parameters",
            "Can't get gguf config for",
            ".gguf' is not a valid JSON file{as_config:if}",
        ),
        "[{program}|The engine] [{as_config:if}took the GGUF file for a JSON config|cannot read a GGUF "
        "file of this architecture][ ({architecture})].",
        "Use the model's safetensors, or upgrade the engine and transformers. llama.cpp reads far more GGUF "
        "architectures, and `llm doctor FILE` says whether `llm serve` runs this one.",
    ),
)
PATTERNS = (*_FILE, *_ENGINE)
