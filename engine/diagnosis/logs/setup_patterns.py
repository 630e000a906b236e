"""The failure patterns for the installation, the model's files and the command line."""

from .pattern import FailurePattern

_IMPORT_SYMPTOMS = ("unknown_architecture", "no_gpu")

_INSTALLATION = (
    FailurePattern(
        "cuda_runtime_mismatch",
        ("libcudart.so.{cuda}: cannot open shared object file",),
        "A package was built for CUDA {cuda}, whose runtime is not installed: torch is built for another.",
        "Install the build of torch for CUDA {cuda}, or the engine's build for your torch's CUDA.",
        explains=_IMPORT_SYMPTOMS,
    ),
    FailurePattern(
        "abi_mismatch",
        (".so: undefined symbol", ".so.{version}: undefined symbol", ": undefined symbol: _Z"),
        "[{ggml:if}The program and a library that it loads come from different releases|{package} was built "
        "against another torch, CUDA or C++ ABI than is installed|An extension was built against another "
        "torch, CUDA or C++ ABI than is installed].",
        "[{ggml:if}Install the program and its libraries again, together, and check LD_LIBRARY_PATH for "
        "older copies.|{package:if}Install the torch that {package} was built for, or its build for your "
        "torch.|Install the torch that it was built for, or its build for your torch.]"
        "[{ggml:if}| A fresh environment, with all of them installed in one command, is surest.]",
        ("Error: {library:text}: undefined symbol", "Error('{library:text}: undefined symbol"),
        explains=_IMPORT_SYMPTOMS,
    ),
    FailurePattern(
        "illegal_instruction",
        (
            "Illegal instruction (core dumped)",
            "Fatal Python error: Illegal instruction",
            "signal: illegal instruction",
            "SIGILL: illegal instruction",
            "exit status 0xc000001d",  # Windows' STATUS_ILLEGAL_INSTRUCTION
        ),
        "The program ran an instruction that this CPU lacks, most often of AVX2 or AVX-512.",
        "[{ollama:if}Upgrade Ollama|Install a build for this CPU, or compile one on this machine]. In a "
        "virtual machine, pass the host's CPU type through.",
        vague=True,  # an abort can also end this way, after an error that says more
    ),
    FailurePattern(
        "no_c_compiler",
        ("Failed to find C compiler",),
        "Triton compiles a helper at first use, and there is no C compiler.",
        "Install one (`apt install build-essential`), or set CC to its path.",
        explains=_IMPORT_SYMPTOMS,
    ),
    FailurePattern(
        "no_python_headers",
        ("Python.h: No such file or directory",),
        "Triton compiles a helper at first use, and Python's headers are missing.",
        "Install them for the Python that runs the engine: `apt install python3[.{python}]-dev`.",
        ("/python3.{python}",),
        explains=_IMPORT_SYMPTOMS,
    ),
    FailurePattern(
        "no_nvcc",
        (
            "Could not find nvcc and default cuda_home",
            "nvcc: not found",
            "nvcc: No such file or directory",
            "No such file or directory: 'nvcc'",
            "No such file or directory: '/usr/local/cuda/bin/nvcc'",
        ),
        "FlashInfer compiles kernels at start-up, and the CUDA compiler, nvcc, is not installed.",
        "Install flashinfer-cubin and flashinfer-jit-cache at exactly the version of flashinfer-python, or "
        "the CUDA toolkit. VLLM_USE_FLASHINFER_SAMPLER=0 may avoid the need.",
        explains=_IMPORT_SYMPTOMS,
    ),
    FailurePattern(
        "transformers_too_old",
        ("but Transformers does not recognize this architecture",),
        "The installed transformers does not know the model's type[, {model_type}].",
        "[{transformers:if}Run `pip install --upgrade transformers`|Upgrade the engine, which brings the "
        "transformers that it works with; upgrading transformers alone can break it].",
        ("has model type '{model_type:text}'",),
    ),
    FailurePattern(
        "transformers_too_new",
        ("has no attribute all_special_tokens_extended", "has no attribute 'all_special_tokens_extended"),
        "transformers 5 removed all_special_tokens_extended, which this vLLM still reads.",
        "Upgrade vLLM, or run `pip install transformers==4.57.6`.",
    ),
    FailurePattern(
        "unknown_architecture",
        (
            "Model architectures ~ are not supported for now",
            "unknown model architecture",
            "unsupported model architecture",
            "Error: unsupported architecture",
        ),
        "This release of the engine does not know the architecture[ {architecture}].",
        "Upgrade the engine.",
        ("Model architectures ['{architecture:text}'", "model architecture: '{architecture:text}'"),
    ),
    FailurePattern(
        "compiler_pass_not_copied",
        ("Cannot unpickle PostGradPassManager",),
        "torch.compile tried to copy one of vLLM's compiler passes, which this release of vLLM forbids.",
        "Upgrade vLLM, with the torch that it pins. Until then --enforce-eager skips compiling.",
    ),
)
_MODEL = (
    FailurePattern(
        "gated_model",
        (
            "You are trying to access a gated repo",
            "Cannot access gated repo for url",
            "GatedRepoError: {status}",
            "403 Client Error ~ huggingface.co",
        ),
        "The repository[ {repository}] is gated[{no_token:if}, and no valid token reached the process|"
        "{no_access:if}, and the token's account has not been granted access].",
        "[{no_access:if}Request access on the model's page, and wait until it is granted|Set HF_TOKEN where "
        "the engine runs, or run `hf auth login`, for an account that has been granted access on the model's "
        "page].",
        (
            "Error: {status} Client Error",
            ". {status} Client Error",
            "huggingface.co/{repository:text}/resolve",
        ),
    ),
    FailurePattern(
        "path_not_found",
        ("Repo id must be in the form 'repo_name' or", "Repo id must use alphanumeric chars"),
        "The process cannot see the folder[ {path}], so it took the path for a hub id.",
        "Correct the path, and make it absolute. In Docker, mount the folder and give its path inside the "
        "container.",
        ("'namespace/repo_name': '{path:text}'", "max length is 96: '{path:text}'"),
    ),
    FailurePattern(
        "model_not_found",
        ("is not a local folder and is not a valid model identifier", "failed to open GGUF file"),
        "There is no such model[ as {missing}], or the process may not see it.",
        "Check the spelling, and in Docker that the path is mounted."
        "[{llamacpp:if}|{ollama:if}| A private repository needs HF_TOKEN.]",
        ("OSError: {missing:text} is not a local folder", "failed to open GGUF file '{missing:text}'"),
    ),
    FailurePattern(
        "model_not_found",
        ("pull model manifest: file does not exist",),
        "The registry has no model with that name and tag.",
        "Check both at ollama.com/library. A GGUF repository on Hugging Face is named hf.co/OWNER/NAME.",
    ),
    FailurePattern(
        "corrupt_weights",
        ("Error while deserializing header",),
        "A safetensors file is damaged[{pointer:if}: it is probably a Git LFS pointer, not the weights|"
        "{partial:if}: its download is incomplete].",
        "[{pointer:if}Run `git lfs install` and `git lfs pull` in the model's folder, or download|Delete the "
        "model's files and download] it again.",
        (
            "header: header too large{pointer:if}",
            "header: metadata incomplete{partial:if}",
            "header: incomplete{partial:if}",
        ),
    ),
    FailurePattern(
        "weights_mismatch",
        (
            "Following weights were not initialized from checkpoint",
            "There is no module or parameter named",
            *(
                f"KeyError: '{{tensor:text}}{ending}'"
                for ending in ("weight", "_scale", "_scale_inv", ".qzeros", ".g_idx", ".weight_packed")
            ),
        ),
        "The checkpoint's tensors are not those that the engine expects of this model and quantisation.",
        "Upgrade the engine, and leave out any option that chooses a quantisation or its kernels. If it "
        "still fails, use another publisher's checkpoint.",
    ),
    FailurePattern(
        "no_chat_template",
        ("default chat template is no longer allowed", "tokenizer.chat_template is not set"),
        "A chat request came for a model[, {model},] that has no chat template, which usually means "
        "a base model.",
        "Use its instruct version, send plain text to /v1/completions, or give --chat-template. The version "
        "of transformers is not the cause.",
    ),
    FailurePattern(
        "context_above_limit",
        ("is greater than the derived max_model_len", "is greater than the derived context_length"),
        "The context asked for[, {context} tokens,] is longer than the model's config allows[, which "
        "is {limit}].",
        "Set [{sglang:if}--context-length|--max-model-len] [{limit}|to the config's length] or less, "
        "or configure the RoPE scaling that the model card describes. Overriding the check risks wrong "
        "output and CUDA errors.",
        (
            "User-specified max_model_len ({context})",
            "User-specified context_length ({context})",
            "derived max_model_len (~={limit}",
            "derived context_length ({limit}",
        ),
    ),
    FailurePattern(
        "mistral_tokenizer",
        ("TypeError: not a string",),
        "A Hugging Face tokenizer loader found no tokenizer.model[ in {model}]. That happens with "
        "Mistral's own format, which has tekken.json instead.",
        "Give vLLM --tokenizer-mode mistral --config-format mistral --load-format mistral."
        "[{ray:if} Upgrade Ray too, since Ray Serve also loads the tokenizer.] `llm serve` needs no flags.",
    ),
    FailurePattern(
        "remote_code_not_pickled",
        ("Can't pickle <class 'transformers_modules", "No module named 'transformers_modules"),
        "The model's config class comes from its own code, which cannot be sent to vLLM's worker processes.",
        "Upgrade vLLM. Or drop --trust-remote-code, if your transformers knows the architecture.",
        plannable=True,
    ),
    FailurePattern(
        "remote_code_needed",
        ("contains custom code which must be executed", "requires you to execute the configuration file"),
        "The model needs its own Python code, which the engine was not allowed to run.",
        "If you have read that code and trust it, add --trust-remote-code.",
    ),
)
_LAUNCH = (
    FailurePattern(
        "address_in_use",
        (
            "address already in use",
            "bind: Only one usage of each socket address",
            "Error: listen tcp ~: bind:",
            "couldn't bind HTTP server socket",
        ),
        "[Port {port}|The port] is taken[{ollama:if}, most likely by Ollama's own service].",
        "[{ollama:if}Use the Ollama that is running, or stop it with `systemctl stop ollama` or from "
        "the tray: it restarts if killed|Stop the process that holds it, or choose another --port].",
        ("bind on address ('~', {port})", "listen tcp ~:{port}: bind", "port: {port}"),
    ),
    FailurePattern(
        "bad_argument",
        (
            "error: unrecognized arguments:",
            "error: argument --",
            "error: invalid argument: -",
            "error while handling argument '",
            "error while handling environment variable '",
        ),
        "The command line has an option or a value that this release does not take.",
        "Check it against the program's --help: options are renamed and removed between releases.",
    ),
    FailurePattern(
        "options_conflict",
        (
            "--enable-auto-tool-choice requires --tool-call-parser{parser:if}",
            "max_num_batched_tokens ({batched}) is smaller than max_model_len ({context})",
        ),
        "[{parser:if}--enable-auto-tool-choice was given without a parser|Without chunked prefill, one step "
        "must hold the whole context].",
        "[{parser:if}Add the --tool-call-parser that the model's card names|Add --enable-chunked-prefill, or "
        "make --max-num-batched-tokens at least --max-model-len].",
    ),
    FailurePattern(
        "float16_unsupported",
        ("does not support float16. Reason:",),
        "The model overflows in float16, so the engine refuses that dtype.",
        "Use --dtype bfloat16, or --dtype float32 on a GPU older than Ampere.",
    ),
    FailurePattern(
        "unknown_parser",
        (
            "invalid tool call parser: {parser:text} (chose from",
            "invalid reasoning parser: {parser:text} (chose from",
            "Reasoning parser '{parser:text}' not found",
            "argument --tool-call-parser: invalid choice: '{parser:text}'",
            "argument --reasoning-parser: invalid choice: '{parser:text}'",
        ),
        "This release has no such parser[ as {parser}].",
        "Upgrade [{program}|the engine], or choose one of the parsers that the line lists.",
        explains=("bad_argument",),
    ),
    FailurePattern(
        "load_timed_out",
        ("timed out waiting for llama runner to start", "timed out waiting for llama-server to start"),
        "[{cancelled:if}The client|Ollama] stopped waiting for the model to load. The log does not say "
        "whether it was slow or stuck.",
        "Raise [{cancelled:if}the client's timeout|OLLAMA_LOAD_TIMEOUT, to 30m for example]. If it still "
        "times out, set OLLAMA_DEBUG=1 to see where it stops.",
        ("to start: context canceled{cancelled:if}",),
        vague=True,
    ),
    FailurePattern(
        "disk_full",
        ("[Errno 28] No space left on device",),
        "A disk is full.",
        "Free some space, or point HF_HOME at a larger disk.",
    ),
)
PATTERNS = (*_INSTALLATION, *_MODEL, *_LAUNCH)
