"""Phrases that are not failures: which program wrote the log, how far it came, and with what settings."""

# The first of these that appears anywhere is the log's program, so Ray Serve comes before the vLLM it wraps.
PROGRAMS = {
    "Ray Serve": ("ray::ServeReplica", "/ray/serve/_private/", "Started a local Ray instance"),
    "SGLang": (
        "server_args=ServerArgs(",
        "/sglang/srt/",
        "--mem-fraction-static",
        "Capture cuda graph",
        "fired up and ready to roll",
    ),
    "Ollama": (
        "llama runner ",
        "OLLAMA_MAX_LOADED_MODELS",
        "Error: listen tcp",
        "model requires more system memory",
        "msg='Listening on",
        "starting llama server",
        "version of Ollama",
        "pulling manifest",
        "Error: invalid file magic",
        "Error: 500 Internal Server Error: unable to load model",
    ),
    "vLLM": (
        "vLLM API server",
        "Starting vLLM server",
        "-packages/vllm/",
        "/vllm/entrypoints/",
        "LLM engine (v",
        "Automatically detected platform",
        "Engine core initialization failed",
        "vLLM is using nccl",
        "'gpu_memory_utilization'",
    ),
    "llama.cpp": (
        "llama_model_load",
        "ggml_backend_cuda_",
        "llama_init_from_",
        "common_init_from_params",
        "llama_context: n_ctx",
        "main: server is listening",
        "llama_new_context_with_model",
        "llama_load_model_from_file",
        "llama_server: listening on",
        "load_model: loading model",
        "gguf_init_from_",
        "ggml_cuda_init: ",
        "/ggml/src/ggml",
        "llama.cpp: loading model from",
        "error while handling argument '",
    ),
    "transformers": ("-packages/transformers/", "Loading checkpoint shards", "Loading weights: 100%"),
}
PREFIXES = {
    "Ray Serve": r"\(Serve(?:Controller|Replica)",
    "vLLM": r"\((?:EngineCore|APIServer|VllmWorker)",
    "Ollama": r" source=\w{1,20}\.go:| ollama\[\d",
}
# After a fault or a good start, one of these opens a new attempt.
STARTS = (
    "vLLM API server version",
    "non-default args: {'",
    "Initializing a V{engine} LLM engine",
    "Initializing an LLM engine",
    "server_args=ServerArgs(",
    "msg='server config'",
    "INFO server config env=",
    "msg='starting llama server'",
    "llama_model_loader: loaded meta data",
)
# These prove a good start: any failure before them was overcome.
READY = (
    "Application startup complete",
    "Uvicorn running on",
    "The server is fired up and ready to roll",
    "Application '~' is ready at",
    "Deployed app '~' successfully",
    "llama runner started in",
    "msg='Listening on",
    "server is listening on http",
    "llama_server: listening on",
    "server_on_li: listening on",  # the function's name is cut to 12 letters
    "llama-server started in",
    "llama_perf_context_print",
    "llama_print_timings",
)
# These show the engine at work, but may come from one worker while another fails.
WORKING = (
    "init engine (profile, create kv cache, warmup model) took",
    "Starting vLLM API server",
    "Processed prompts: 100%",
    "completions HTTP/1.1' 200",
    "Avg generation throughput",
    "update_slots: all slots are idle",
)
# After a good start, these show that the server is still there. Ollama also answers while no model will
# load, and vLLM prints a traceback for a request that it refuses.
ANSWERING = (
    "[GIN] {year}/{month}/{day} - {hour}:{minute}:{second} | 200 |",
    "completions HTTP/1.1' 400",
    "completions HTTP/1.1' 404",
)
# All that transformers says of a good start.
LOADED = (
    "Loading checkpoint shards: 100%",
    "Loading weights: 100%",
    "All model checkpoint weights were used",
)
STAGES = {
    "connecting": ("vLLM is using nccl==",),
    "loading": (
        "Starting to load model",
        "Load weight begin",
        ", in load_model",
        ", in from_pretrained",
        "Loading safetensors checkpoint shards",
        "Loading checkpoint shards: 0%",
    ),
    "profiling": (
        "Loading model weights took",
        "Model loading took",
        "Load weight end",
        ", in profile_run",
        ", in determine_available_memory",
        ", in initialize_kv_cache",
    ),
    "capturing": (
        "Capturing cudagraphs for decoding",
        "Capturing the model for CUDA graphs",
        "Capturing CUDA graph",
        "Capture cuda graph begin",
        ", in capture_model",
    ),
    "sampling": (", in _dummy_sampler_run",),
    "finishing": ("Graph capturing finished", "Capture cuda graph end"),
    "ready": ("/generation/utils.py', line {row}, in generate",),
}
FACTS = (
    "with config: model='{model:text}'",
    "non-default args: ~'model': '{model:text}'",
    "non-default args: ~'model_tag': '{model:text}'",
    "args: Namespace(~model_tag='{model:text}'",
    "ServerArgs(model_path='{model:text}'",
    "Starting to load model {model:text}...",
    "load_model: loading model '{model:text}'",
    "key-value pairs and {tensors} tensors from {model:text} (version GGUF",
    "kv_cache_dtype=fp8{fp8_cache:if}",
    "kv_cache_dtype='fp8{fp8_cache:if}",
    "'kv_cache_dtype': 'fp8{fp8_cache:if}",
    ", tp_size={gpus}",
    "max_seq_len={context}",
    "max_model_len={context}",
    "'max_model_len': {context}",
    "Using max model len {context}",
    "context_length={context}",
    "--ctx-size {context}",
    ": n_ctx = {context}",
    "llama_context: n_seq_max = {slots}",
    "--parallel {slots}",
    "gpu_memory_utilization={share}",
    "'gpu_memory_utilization': {share}",
    "x gpu_memory_utilization ({share})",
    "Desired GPU memory utilization is ({share}",
    "mem_fraction_static={share}",
    "tensor_parallel_size={gpus}",
    "'tensor_parallel_size': {gpus}",
    "total_gpu_memory={total:size}",
    "total_gpu_memory ({total:size})",
    "Free memory on device ~/{total:size}) on startup",
    "Loading model weights took {weights:size}",
    "Model loading took {weights:size}",
    "Load weight end. ~ mem usage={weights:size}",
    "with CUDA capability sm_{sm}",
    "cudaMalloc failed: out of memory{gpu_refused:if}",
    "ErrorOutOfDeviceMemory{gpu_refused:if}",
)
# Hints that vLLM found no GPU, which it logs as if all were well.
NO_PLATFORM = (
    "No platform detected, vLLM is running on UnspecifiedPlatform",
    "NVML Shared Library Not Found",
)
# vLLM then calls the architecture unsupported, whatever the cause.
NOT_INSPECTED = ("Error in inspecting model architecture", "failed to be inspected")
# llama.cpp's errors, which have no class to know them by.
CRASHES = (
    "error loading model: ",
    "GGML_ASSERT",
    "gguf_init_from_",
    "failed to initialize the context: ",
    "ROCm error: ",
    "rocBLAS error: ",
)
TRACEBACKS = ("Traceback (most recent call last)",)
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
IGNORED = ("Exception ignored in",)
HARMLESS = "is normal during memory fitting"  # llama.cpp logs this as an error
# These say that something failed, but not what.
WRAPPERS = (
    "Engine core initialization failed",
    "EngineCore failed to start",
    "EngineCore encountered ",
    "EngineDeadError",
    "Engine process failed to start",
    "WorkerProc hit an exception",
    "WorkerProc failed to start",
    "WorkerProc initialization failed",
    "llama runner process has terminated: exit status",
    "llama runner process has terminated: signal",
    "msg='llama runner terminated'",
    "msg='llama-server terminated'",
    "llama-server process has terminated: exit status",
    "llama-server process has terminated: signal",
    "model runner has unexpectedly stopped",
    "llama runner process no longer running",
    " in ggml_abort (",
    "unable to create llama context",
    "llama_model_loader: failed to load model",
    "error: unable to load model",
    "Failed to load model from file",
    "Failed to create llama_context",
    "Scheduler hit an exception",
    "Received sigquit from a child process",
    "Application startup failed",
    "Failed to update the deployments",
    "The deployment failed to start",
    "Deploying application ~ failed",
    "exiting due to model loading error",
    "failed to be inspected",
    "Error raised in subprocess",
    "Error: Traceback (most recent call last)",
    "Error: Command '[~ returned non-zero exit status",
    "ray.exceptions.RayTaskError",
    "ray.exceptions.ActorDiedError",
    "exc.BackendCompilerFailed",
    "ChildFailedError",
)
