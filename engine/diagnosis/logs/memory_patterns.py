"""The failure patterns for running out of VRAM or RAM."""

from dataclasses import replace

from .pattern import FailurePattern

_TORCH = (
    "Tried to allocate {asked:size}",
    "has a total capacity of {total:size} of which {free:size} is free",
    "has a total capacty of {total:size} of which {free:size} is free",
    "; {total:size} total capacity; ~ allocated; {free:size} free",
    "this process has {own:size} memory in use",
)
_ASKED = (
    "[ It needed {asked:size} more, with {free:size} free of {total:size}.| It needed {asked:size} more.]"
    "[ Other processes held {held_by_others:size}.]"
)
_LOWER = "lower [{sglang:if}--mem-fraction-static|--gpu-memory-utilization][ from {share} to {lower_share}]"
_SMALLER = "a quantised or smaller model, or more GPUs"

KILLED = FailurePattern(
    "killed",
    (),
    "The process was killed from outside, and the log cannot say by what.",
    "`dmesg` shows whether the kernel did it for want of RAM. Check the container's limits too.",
)
OUT_OF_MEMORY = FailurePattern(
    "out_of_memory",
    (
        "CUDA out of memory",
        "HIP out of memory",
        "CUDA error: out of memory",
        "XPU out of memory",
        "ROCm error: out of memory",
    ),
    f"The GPU ran out of memory.{_ASKED}",
    f"Check with nvidia-smi that no other process holds the GPU. Then shorten the context, or use "
    f"{_SMALLER}.",
    _TORCH,
    plannable=True,
)
_WEIGHTS = FailurePattern(
    "weights_out_of_memory",
    (
        "Failed to load model - not enough GPU memory",
        *(f"unable to allocate {backend}{{device}}" for backend in ("CUDA", "ROCm", "Vulkan", "SYCL")),
        "unable to allocate CUDA_Split buffer",
    ),
    f"The weights do not fit in the GPU's free memory.{_ASKED}",
    f"Use {_SMALLER}[{{ollama:if}}, or offload fewer layers with num_gpu|{{llamacpp:if}}, or offload fewer "
    "layers with -ngl, or keep an MoE model's experts in RAM with --cpu-moe|{vllm:if}, or keep some weights "
    "in RAM with --cpu-offload-gb]. A shorter context will not help. If nvidia-smi shows another process on "
    "the GPU, stop that first. `llm serve MODEL --offload` keeps in RAM what does not fit.",
    (*_TORCH, "allocating {asked:size} on device"),
    explains=("out_of_memory", "allocation_failed"),
    plannable=True,
)
_PROFILE = FailurePattern(
    "profile_out_of_memory",
    (),
    f"The weights[ ({{weights:size}})] loaded, but the GPU ran out of memory in the profiling run or the "
    f"KV cache[ for a context of {{context}} tokens].{_ASKED}",
    "Lower [{sglang:if}--context-length|--max-model-len][ to {half_context} or less], and "
    f"[{{sglang:if}}--chunked-prefill-size|--max-num-batched-tokens]. If that is not enough, {_LOWER}.",
    _TORCH,
    explains=("out_of_memory",),
    plannable=True,
)
_GRAPHS = FailurePattern(
    "graph_out_of_memory",
    ("Capture cuda graph failed: CUDA out of memory", "Capture cuda graph failed: CUDA error: out of memory"),
    f"The GPU ran out of memory while capturing CUDA graphs, which come on top of the weights and the "
    f"KV cache.{_ASKED}",
    "Add [{sglang:if}--disable-cuda-graph|--enforce-eager]. To keep the graphs, "
    f"{_LOWER}, or lower [{{sglang:if}}--cuda-graph-max-bs|--max-num-seqs].",
    _TORCH,
    explains=("out_of_memory", _PROFILE.code, _WEIGHTS.code),
    plannable=True,
)
_SAMPLER = FailurePattern(
    "sampler_out_of_memory",
    ("CUDA out of memory occurred when warming up",),
    "The KV cache left no room for the sampler's warm-up[ with {sequences} sequences].",
    f"Lower --max-num-seqs[ to {{fewer_sequences}}], or {_LOWER}.",
    ("with {sequences} dummy requests", *_TORCH),
    explains=("out_of_memory", _PROFILE.code, _GRAPHS.code, _WEIGHTS.code),
    plannable=True,
)
# torch's message is the same whenever it comes, so the stage that the log had reached decides.
BY_STAGE = {
    "loading": _WEIGHTS,
    "profiling": _PROFILE,
    "capturing": _GRAPHS,
    "sampling": _SAMPLER,
    "ready": replace(
        OUT_OF_MEMORY,
        code="serving_out_of_memory",
        cause=f"It started, and later ran out of the GPU's memory under load.{_ASKED}",
        fix="Leave more room for a batch: [{ollama:if}lower num_ctx|{llamacpp:if}lower -c or -ub|"
        "{transformers:if}shorten the input or the batch|{sglang:if}lower --mem-fraction-static|"
        "lower --gpu-memory-utilization or --max-num-batched-tokens][ (the share was {share}; try "
        "{lower_share})].",
    ),
}
_GGML_FIX = (
    "Lower [{llamacpp:if}-c|{ollama:if}num_ctx|the context length][ from {context} to {half_context} or less]"
    "[{llamacpp:if}{slots:if} and -np|{slots:if} and OLLAMA_NUM_PARALLEL][{compute:if} or the batch size], "
    "turn on flash attention, or [{in_ram:if}free some RAM|{llamacpp:if}offload fewer layers with -ngl|"
    "{ollama:if}offload fewer layers with num_gpu|put fewer layers on the GPU]."
)

PATTERNS = (
    FailurePattern(
        "kv_cache_too_small",
        (
            "is larger than the maximum number of tokens that can be stored in KV cache",
            "KV cache is needed, which is larger than the available KV cache memory",
        ),
        "One sequence[ of {context} tokens] does not fit in the KV cache that the weights leave room for"
        "[: it needs {needed:size}, and there is {available:size}|, which holds {held}].",
        "[Set --max-model-len {held} or less|Lower --max-model-len]."
        "[ To keep the context, try --gpu-memory-utilization {enough_share}, which leaves less for graphs.|"
        " Raising --gpu-memory-utilization also makes room, but risks running out later.]",
        (
            "max seq len ({context})",
            "stored in KV cache ({held})",
            "({needed:size} KV cache is needed",
            "available KV cache memory ({available:size})",
            "estimated maximum model length is {held}",
        ),
        plannable=True,
    ),
    FailurePattern(
        "no_kv_cache_memory",
        (
            "No available memory for the cache blocks",
            "Not enough memory. Please try to increase --mem-fraction-static",
        ),
        "The weights[ ({weights:size})] and the engine's overhead use up its whole share of the GPU"
        "[ ({share})], and leave nothing for the KV cache.",
        f"[The share is already {{high_share}}, so use {_SMALLER}.|"
        "{sglang:if}Raise --mem-fraction-static to {higher_share}.|{sglang:if}Raise --mem-fraction-static.|"
        "Raise --gpu-memory-utilization to {higher_share}, and add --enforce-eager.|"
        "Raise --gpu-memory-utilization, and add --enforce-eager.]"
        f"[{{high_share:if}}| If it then runs out of memory, no share will do: use {_SMALLER}.]",
        plannable=True,
    ),
    FailurePattern(
        "gpu_memory_in_use",
        ("on startup is less than desired GPU memory utilization",),
        "Other processes hold[ {others:size} of] the GPU's memory, so the share asked for[ "
        "({share})] is not free[: only {free_gib} of {total_gib} GiB is]. This does not mean that the "
        "model is too big.",
        "Find them with nvidia-smi and stop them; one is often an earlier vLLM."
        "[ Or lower --gpu-memory-utilization to {free_share}.|{others:if}| Or lower "
        "--gpu-memory-utilization.]",
        ("({free_gib}/{total_gib} GiB)", "desired GPU memory utilization ({share}"),
    ),
    FailurePattern(
        "too_many_sequences",
        ("exceeds available Mamba cache blocks",),
        "Each sequence needs a block of the KV cache for its recurrent state[, and there are {blocks} for "
        "{sequences}|, and there are too few].",
        "[Set --max-num-seqs {blocks} or less|Lower --max-num-seqs].",
        ("max_num_seqs ({sequences})", "Mamba cache blocks ({blocks})"),
        plannable=True,
    ),
    _WEIGHTS,
    # Older builds of llama.cpp say this of RAM too, so the log must show that a GPU refused.
    replace(_WEIGHTS, signs=("unable to allocate backend buffer",), needs="gpu_refused"),
    _GRAPHS,
    _SAMPLER,
    OUT_OF_MEMORY,
    FailurePattern(
        "host_out_of_memory",
        (
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "unable to allocate CPU",
            "unable to allocate CUDA_Host buffer",
            "mmap failed: Cannot allocate memory",
        ),
        "RAM ran out[, at a request for {asked:size}]. This is not a GPU's memory.",
        "Free some RAM, raise any container's limit or ulimit, or use a shorter context or a smaller model.",
        ("you tried to allocate {asked:size}",),
    ),
    FailurePattern(
        "context_out_of_memory",
        (
            "failed to allocate buffer for kv cache",
            "failed to allocate compute buffers{compute:if}",
            "failed to allocate compute pp buffers{compute:if}",
            "failed to allocate compute tg buffers",
        ),
        "The buffers for the context[ of {context} tokens][ in {slots} slots] do not fit[{in_ram:if} in RAM]"
        "[: {asked:size} could not be allocated].",
        _GGML_FIX,
        ("allocating {asked:size} on device", "cpu_buffer_type_alloc_buffer: failed{in_ram:if}"),
        plannable=True,
        explains=("allocation_failed", "out_of_memory", "context_not_created"),
    ),
    FailurePattern(
        "context_out_of_memory",
        ("model requires more system memory", "model request too large for system"),
        "The model with its context[ of {context} tokens][ in {slots} slots] needs "
        "[{required:size} of memory, and {spare:size} is available|more memory than is available].",
        "Lower num_ctx[ from {context} to {half_context} or less][{slots:if} and OLLAMA_NUM_PARALLEL], free "
        "some memory, or use a smaller model.",
        ("system memory ({required:size}) than is available ({spare:size})",),
        warns=True,
    ),
    FailurePattern(
        "allocation_failed",
        ("cudaMalloc failed: out of memory", "ErrorOutOfDeviceMemory"),
        "The GPU had no room for a buffer[ of {asked:size}].",
        _GGML_FIX,
        ("allocating {asked:size} on device",),
        explains=("context_not_created", "out_of_memory"),
    ),
    FailurePattern(
        "allocation_failed",
        ("kIOGPUCommandBufferCallbackErrorOutOfMemory",),
        "Metal ran out of the memory that macOS lets the GPU use.",
        _GGML_FIX,
        explains=("context_not_created",),
    ),
    replace(KILLED, signs=("process has terminated: signal: killed",), vague=True),
    FailurePattern(
        "context_not_created",
        ("failed to create context with model",),
        "The weights loaded, but the context[ of {context} tokens] could not be made. This line does not say "
        "why.",
        "Look for the reason in the lines above it. If it is memory, lower [{llamacpp:if}-c|num_ctx].",
        vague=True,
    ),
)
