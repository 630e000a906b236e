"""The flags of `vllm serve` and llama.cpp that snugllm lacks. Each is either ignored with a note or refused.

vLLM gains flags with every release, so one that is not listed is judged by the words in its name.
"""

import re
from dataclasses import dataclass
from typing import Literal

Arity = Literal["switch", "one", "many"]


@dataclass(frozen=True)
class VllmFlag:
    arity: Arity
    reason: str  # why it has no effect, or why it is refused
    # For a refused flag, patterns of the values that are accepted because they match what snugllm does.
    only: tuple[str, ...] | None = None
    fix: str = "Leave it out."

    def harmless(self, values: list[str]) -> bool:
        return self.only is None or all(
            any(re.fullmatch(pattern, value.lower().removesuffix(".0")) for pattern in self.only)
            for value in values
        )


def _rows(reason: str, flags: str, *, refused: bool, fix: str = VllmFlag.fix) -> dict[str, VllmFlag]:
    """Parses `name` (a switch), `name=` (one value), `name=...` (several), `name=a|b` (accepted values)."""
    rows = {}
    for entry in flags.split():
        name, valued, values = entry.partition("=")
        arity: Arity = "many" if values == "..." else "one" if valued else "switch"
        only = {"switch": ("false",), "many": (), "one": tuple(filter(None, values.split("|")))}[arity]
        rows[f"--{name}"] = VllmFlag(arity, reason, only if refused else None, fix)
    return rows


_NO_EFFECT = {
    "tool calls are always recognised": "enable-auto-tool-choice",
    "a tool_choice of none always hides the tools": "exclude-tools-when-tool-choice-none",
    "reasoning is always split from the answer": "enable-reasoning",
    "chunked prefill is always on": """enable-chunked-prefill max-num-partial-prefills=
        max-long-partial-prefills= long-prefill-token-threshold= disable-chunked-mm-input""",
    "a request's log line never has its text": """enable-log-requests enable-log-outputs max-log-len=
        disable-uvicorn-access-log disable-access-log-for-endpoints= uvicorn-log-level= log-error-stack""",
    "statistics are at /metrics, not in the log": """disable-log-stats enable-server-load-tracking
        enable-mfu-metrics kv-cache-metrics""",
    "usage always counts cached tokens": "enable-prompt-tokens-details",
    "a preempted sequence is always recomputed": "swap-space= preemption-mode=",
    "the planner lays out the KV cache": """block-size= use-v2-block-manager prefix-caching-hash-algo=
        disable-hybrid-kv-cache-manager calculate-kv-scales mamba-cache-mode= mamba-ssm-cache-dtype=""",
    "the plan chooses where each weight is kept": """distributed-executor-backend= cpu-offload-params=...
        offload-backend= offload-group-size= offload-num-in-group= offload-prefetch-step=
        offload-params=...""",
    "the engine is one process": """disable-custom-all-reduce
        disable-frontend-multiprocessing enable-expert-parallel worker-use-ray engine-use-ray
        api-server-count= tokenizer-pool-size=""",
    "the scheduler has no such setting": """async-scheduling num-scheduler-steps= scheduler-delay-factor=
        disable-async-output-proc multi-step-stream-outputs stream-interval= performance-mode=
        max-num-scheduled-tokens= max-num-active-seqs= watermark= num-lookahead-slots=""",
    "the kernels and CUDA graphs are built in": """compilation-config= optimization-level=
        max-seq-len-to-capture= max-context-len-to-capture= cuda-graph-sizes=... cudagraph-capture-sizes=...
        attention-backend= max-cudagraph-capture-size= attention-config= disable-cascade-attn moe-backend=
        model-impl= gdn-prefill-backend= mamba-backend= linear-backend= kernel-config=""",
    "structured output always uses llguidance": """guided-decoding-backend= structured-outputs-config=
        guided-decoding-disable-fallback guided-decoding-disable-any-whitespace""",
    "n-grams of every length are looked up": "ngram-prompt-lookup-max= ngram-prompt-lookup-min=",
    "pictures are encoded one at a time, and --max-image-tokens sets their size": """mm-processor-kwargs=
        mm-processor-cache-gb= mm-processor-cache-type= mm-encoder-tp-mode= disable-mm-preprocessor-cache
        skip-mm-profiling media-io-kwargs=""",
    "pictures come only as data: URLs": "allowed-local-media-path= allowed-media-domains=...",
    "weights are streamed into place, and only those that are needed are fetched": """use-tqdm-on-load
        max-parallel-loading-workers= safetensors-load-strategy= model-loader-extra-config=
        ignore-patterns=...""",
    "the chat template always gets content as a string": "chat-template-content-format=",
    "only --allowed-origins says who may call": "allow-credentials allowed-methods= allowed-headers=",
    "the server has no API documentation pages": "disable-fastapi-docs enable-offline-docs",
    "a request may ask for up to 20 logprobs": "max-logprobs=",
    "there are no LoRA adapters": "max-loras= max-lora-rank= max-cpu-loras= lora-dtype= fully-sharded-loras",
    "there is nothing to allow or validate": """allow-deprecated-quantization fail-on-environ-validation
        enable-tokenizer-info-endpoint""",
}
# reason: (flags, fix)
_REFUSED = {
    "a model runs on one machine, split only by layers": (
        "decode-context-parallel-size=1 prefill-context-parallel-size=1 nnodes=1 node-rank=0 headless",
        "Leave it out; `llm doctor MODEL` says what fits on this one.",
    ),
    "a server has one engine": (
        "data-parallel-size=1 data-parallel-size-local=1",
        "Start one for each --device, or use the Ray Serve application in docs/guides/python.md.",
    ),
    "LoRA adapters are not supported": (
        "enable-lora lora-modules=...",
        "Merge the adapter into the weights, and serve those.",
    ),
    "the server does not speak TLS": (
        "ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh",
        "Put a reverse proxy in front of it.",
    ),
    "the server listens on TCP only": ("uds=", "Use --host and --port."),
    "the routes have no prefix": ("root-path=/", "Have the proxy strip it."),
    "the server loads no plug-ins": (
        """middleware=... tool-parser-plugin= reasoning-parser-plugin= logits-processors=... tool-server=
        worker-extension-cls= otlp-traces-endpoint=""",
        "Leave it out, or mount snugllm.create_app in an app of your own.",
    ),
    "the KV cache stays on the device": ("kv-transfer-config= kv-offloading-size=0", VllmFlag.fix),
    "the KV cache gets what the budget leaves": (
        "kv-cache-memory-bytes= kv-cache-memory= num-gpu-blocks-override=",
        "Set the budget with --memory-limit.",
    ),
    "a prompt is text or token ids": ("enable-prompt-embeds", VllmFlag.fix),
    "pooling follows the checkpoint's sentence-transformers files": (
        "pooler-config= override-pooler-config=",
        "Leave it out, or edit 1_Pooling/config.json in a copy of the model.",
    ),
    "the config and the tokenizer always come with the weights": (
        "tokenizer= tokenizer-revision= code-revision= hf-config-path= skip-tokenizer-init",
        "Put the files in one folder, and serve that.",
    ),
    "requests share the engine, and have no priorities": ("scheduling-policy=fcfs", VllmFlag.fix),
    "a model keeps its sliding windows": ("disable-sliding-window", VllmFlag.fix),
    "the engine cannot sleep": ("enable-sleep-mode", "Leave it out; stop the server to free its memory."),
    "responses keep to the protocol's standard format": (
        """response-role=assistant return-tokens-as-token-ids enable-force-include-usage
        enable-request-id-headers logprobs-mode=raw_logprobs""",
        VllmFlag.fix,
    ),
    "a request cannot set the template": ("trust-request-chat-template", "Give one with --chat-template."),
}

_GROUPS = [_rows(reason, flags, refused=False) for reason, flags in _NO_EFFECT.items()]
_GROUPS += [_rows(reason, flags, refused=True, fix=fix) for reason, (flags, fix) in _REFUSED.items()]
VLLM_ONLY = {name: row for rows in _GROUPS for name, row in rows.items()}

_SOLVED = "the plan solves placement"
_EXPERTS = f"{_SOLVED}, and moves experts to RAM if the GPU lacks room; --cpu-offload-gb limits that"
_OFFLOAD = "Use --offload or --cpu-offload-gb N, and the plan chooses which weights go to RAM."
_LAYERS = VllmFlag(
    "one",
    f"{_SOLVED}, and keeps on the GPU all that fits; --offload lets the rest go to RAM",
    ("all", "auto", "-1", "99", "[1-9][0-9]{2,}"),  # the usual ways to say all of them
    "Use --offload or --cpu-offload-gb N; for no GPU at all, --device cpu.",
)
# llama.cpp's flags for placing weights. Every command takes them.
LLAMA_CPP_ONLY = {
    "--n-gpu-layers": _LAYERS,
    "--gpu-layers": _LAYERS,
    "--cpu-moe": VllmFlag("switch", _EXPERTS),
    "--n-cpu-moe": VllmFlag("one", _EXPERTS),
    "--moe-cache-mib": VllmFlag("one", "the experts on the GPU get what --memory-limit leaves"),
    "--n-cpu-ffn": VllmFlag(
        "one", f"{_SOLVED}, and moves dense weights to RAM only with --offload", ("0",), _OFFLOAD
    ),
    "--override-tensor": VllmFlag("one", _EXPERTS, (r"([^,=]*exps[^,=]*=cpu,?)+",), _OFFLOAD),
    "--split-mode": VllmFlag(
        "one", f"{_SOLVED}, and splits a model by layers between the GPUs that --device lists"
    ),
    "--tensor-split": VllmFlag(
        "one",
        f"{_SOLVED}, so each GPU's share follows its free memory",
        (),
        "List the GPUs, as in --device cuda:0,cuda:1.",
    ),
    "--main-gpu": VllmFlag("one", "--device chooses the GPU", ("0",), "Use --device cuda:N."),
    "--ubatch-size": VllmFlag("one", "--max-num-batched-tokens sets the size of a step"),
    "--fit": VllmFlag("one", "the plan always fits the settings to the memory"),
}

# Words in the name of a flag that only tunes vLLM's own workings, which changes no reply.
_TUNING = re.compile(
    r"\b(backends?|\w*kernels?|(cuda)?graphs?|compil\w+|autotun\w+|warm-?up|fus(e|ed|ion)|flash\w*|triton|cutlass"
    r"|\w*gemm|marlin|inductor|ops?|attn|attention|mamba|\w*ssm|gdn|kda|mla|moe|experts?|indexer|fp64|prefill"
    r"|decode|schedul\w+|async|blocks?|prefix-cach\w+|kv-(cache|sharing|events)|prefetch|safetensors"
    r"|e?plb|ep|sp|dbo|d?cp|dp|all2all|all-?reduce|nccl|numa|shm|ipc|ray|workers?|distributed|master|sharded"
    r"|mm|video|log|logs|logging|metrics|stats|trac(e|es|ing)|profil\w+|h11|uvicorn"
    r"|jit|swa|spec|sleep|allocator|tqdm|watchdog|histogram|prefix-match|fault-tolerance|ubatch\w*)\b"
)
# These outweigh them. To ignore such a flag could expose the server, or serve another model.
_CONSEQUENTIAL = re.compile(
    r"\b(ssl|tls|auth\w*|keys?|secret|certs?|allow\w*|trust\w*|loras?|adapters?|plugins?|middleware|cls|only"
    r"|model|weights|tokenizer|template|quant\w*|parallel|context|ctx|length|return|transfer)\b"
)


def only_tunes(flag: str) -> bool:
    """Whether a flag that no list has can be ignored, judging by its name."""
    return flag.startswith("--") and bool(_TUNING.search(flag)) and not _CONSEQUENTIAL.search(flag)


SHORT = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-dpl": "--data-parallel-size-local",
    "-pcp": "--prefill-context-parallel-size",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
    "-ngl": "--n-gpu-layers",
    "-cmoe": "--cpu-moe",
    "-ncmoe": "--n-cpu-moe",
    "-ncffn": "--n-cpu-ffn",
    "-ot": "--override-tensor",
    "-ts": "--tensor-split",
    "-sm": "--split-mode",
    "-mg": "--main-gpu",
    "-ub": "--ubatch-size",
}
# Flags that are a key of another, which takes a JSON object.
OVERRIDES = {
    "--rope-scaling": ("--hf-overrides", "rope_scaling"),
    "--rope-theta": ("--hf-overrides", "rope_theta"),
    "--speculative-model": ("--speculative-config", "model"),
    "--num-speculative-tokens": ("--speculative-config", "num_speculative_tokens"),
}
# Flags that say what --task does, the vaguest first.
TASK_FLAGS = ("--runner", "--convert", "--task")
# Flags that huggingface_hub reads as environment variables.
VARIABLES = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}
# Flags that are accepted when their value equals that of another flag.
MAY_REPEAT = {"--tokenizer": "--model", "--tokenizer-revision": "--revision", "--code-revision": "--revision"}
# Values of our own options that only select one of vLLM's loaders for the same files.
SAME_FILES = {
    "--load-format": ("fastsafetensors", "runai_streamer", "instanttensor"),
    "--tokenizer-mode": ("slow",),
}


# With these values, they do what --disable-log-requests does.
SILENCERS = {
    "--enable-log-requests": ("false",),
    "--disable-uvicorn-access-log": ("true",),
    "--uvicorn-log-level": ("warning", "error", "critical"),
}
