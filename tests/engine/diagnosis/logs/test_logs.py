"""The logs are written here. Only their error lines are the programs' own words."""

# ruff: noqa: E501

import gzip
import io
import json
import re
import shlex
import textwrap
import tracemalloc
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm.engine.diagnosis.logs import decoding, read_log, verdict
from snugllm.engine.diagnosis.logs.memory_patterns import BY_STAGE, KILLED
from snugllm.engine.diagnosis.logs.reader import PATTERNS
from support import refused

INFO = "INFO 03-05 10:11:12 [core.py:58] "
VLLM = f"""\
{INFO}vLLM API server version 0.9.1
{INFO}Initializing a V1 LLM engine (v0.9.1) with config: model='acme/coder-8b', speculative_config=None, \
tokenizer='acme/coder-8b', dtype=torch.bfloat16, max_seq_len=65536, tensor_parallel_size=1, seed=0
{INFO}Starting to load model acme/coder-8b...
"""
LOADED = f"{VLLM}{INFO}Model loading took 8.49 GiB and 4.1 seconds\n"
CAPTURING = (
    f"{LOADED}{INFO}Capturing cudagraphs for decoding. If out-of-memory error occurs during cudagraph capture, "
    "consider decreasing `gpu_memory_utilization`. If you are running out of memory, reduce `max_num_seqs`.\n"
)
HEALTHY = f"""\
{CAPTURING}{INFO}Free memory on device (23.2/23.64 GiB) on startup. Desired GPU memory utilization is (0.9, 21.28 GiB).
box:71:71 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file: No such file or directory
WARNING 03-05 10:11:12 [topk.py:59] FlashInfer is not available. Falling back to the PyTorch-native sampler.
{INFO}Graph capturing finished in 21 secs, took 0.50 GiB
INFO:     Application startup complete.
"""
SGLANG = (
    "[2025-06-01 09:00:00] server_args=ServerArgs(model_path='acme/big', context_length=None, "
    "mem_fraction_static=0.84, tp_size=1)\n[2025-06-01 09:00:04 TP0] Load weight begin. avail mem=23.10 GB\n"
)
GO = "time=2025-06-01T09:00:00.000Z level=INFO source=server.go:431 "
OLLAMA = f'{GO}msg="starting llama server" cmd="ollama runner --ctx-size 131072 --parallel 2 --port 35253"\n'
LLAMA_CPP = "llama_model_loader: loaded meta data with 30 key-value pairs\nllama_context: n_ctx     = 32768\n"
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 224.00 MiB. GPU 0 has a total capacity of "
    "11.72 GiB of which 57.00 MiB is free."
)
TOO_LONG = (
    "ValueError: To serve at least one request with the models's max seq len (65536), (8.00 GiB KV cache is "
    "needed, which is larger than the available KV cache memory (6.48 GiB)."
)
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above."
SYMBOL = "ImportError: /env/site-packages/vllm/_C.abi3.so: undefined symbol: _ZN5torch3jit11parseSchema"
UNSUPPORTED = "ValueError: Model architectures ['LlamaForCausalLM'] are not supported for now."
FP8_CACHE = VLLM.replace("seed=0", "kv_cache_dtype=fp8_e4m3")
NO_FP8 = """ValueError("type fp8e4nv not supported in this architecture. The supported fp8 dtypes are ('fp8e4b15', 'fp8e5')")"""
NOT_ALIGNED = "ValueError: The input size is not aligned with the quantized weight shape. This can be caused by too large tensor parallel size."
NO_FLASH = "V cache quantization requires flash_attn"
MALLOC = "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 4096.00 MiB on device 0: cudaMalloc failed: out of memory\n"


def not_loaded(error, before=""):
    wrappers = "llama_load_model_from_file: failed to load model\nmain: exiting due to model loading error\n"
    return f"main: loading model\n{before}llama_model_load: error loading model: {error}\n{wrappers}"


def not_parsed(error):
    return not_loaded(
        "llama_model_loader: failed to load model from m.gguf", f"gguf_init_from_file: {error}\n"
    )


def no_context(error, program=LLAMA_CPP):
    return f"{program}llama_init_from_model: {error}\ncommon_init_from_params: failed to create context with model 'm.gguf'\n"


def raised(error, function="run", package="vllm"):
    frame = f'  File "/env/site-packages/{package}/core.py", line 7, in {function}\n    work()\n'
    return f"Traceback (most recent call last):\n{frame}{error}\n"


class Pipe:
    """Cannot seek, and gives a little at a time."""

    def __init__(self, content, most=1000):
        self._content, self._most = io.BytesIO(content), most

    def read(self, size):
        return self._content.read(min(size, self._most))


def read(log):
    return read_log(Pipe(log.encode() if isinstance(log, str) else log))


# fmt: off
# The code, the log, and what the cause and the fix must say between them.
FAILURES = [
    ("kv_cache_too_small", LOADED + raised(TOO_LONG) + raised(WRAPPER), ["65536", "8.00 GiB", "6.48 GiB", "len 52992"]),
    ("kv_cache_too_small", TOO_LONG.replace("models's", "model's") + " Based on the available memory, the estimated maximum model length is 53072.", ["--max-model-len 53072"]),
    ("kv_cache_too_small", raised("ValueError: The model's max seq len (29000) is larger than the maximum number of tokens that can be stored in KV cache (23648)."), ["29000", "--max-model-len 23648"]),
    ("no_kv_cache_memory", f"{INFO}non-default args: {{'gpu_memory_utilization': 0.2}}\n" + raised("ValueError: No available memory for the cache blocks."), ["utilization to 0.3,"]),
    ("no_kv_cache_memory", f"{INFO}non-default args: {{'gpu_memory_utilization': 0.95}}\n" + raised("ValueError: No available memory for the cache blocks."), ["already 0.95", "quantised"]),
    ("no_kv_cache_memory", SGLANG + raised("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."), ["Raise --mem-fraction-static to 0.9", "no share will do"]),
    ("gpu_memory_in_use", VLLM + raised("ValueError: Free memory on device cuda:0 (9.5/23.5 GiB) on startup is less than desired GPU memory utilization (0.9, 21.15 GiB)."), ["14.00 GiB", "nvidia-smi", "lower --gpu-memory-utilization to 0.39"]),
    ("weights_out_of_memory", raised(OOM, "load_model"), ["224 MiB", "57 MiB", "11.72 GiB", "quantised"]),
    ("weights_out_of_memory", raised(OOM, "from_pretrained", "transformers"), ["quantised"]),
    ("weights_out_of_memory", LLAMA_CPP + MALLOC + "llama_model_load: error loading model: unable to allocate CUDA0 buffer\n", ["4.00 GiB", "-ngl"]),
    ("profile_out_of_memory", LOADED + raised(OOM), ["8.49 GiB", "--max-model-len to 32768"]),
    ("graph_out_of_memory", CAPTURING + raised(OOM), ["--enforce-eager"]),
    ("graph_out_of_memory", SGLANG + raised(OOM) + raised("Exception: Capture cuda graph failed: CUDA out of memory."), ["--disable-cuda-graph", "from 0.84 to 0.79"]),
    ("sampler_out_of_memory", CAPTURING + raised(OOM) + raised("RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy requests."), ["1024", "--max-num-seqs to 128"]),
    ("serving_out_of_memory", HEALTHY + raised(OOM), ["It started", "try 0.85"]),
    ("too_many_sequences", raised("ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (127)."), ["--max-num-seqs 127"]),
    ("out_of_memory", OOM, ["224 MiB"]),
    ("context_out_of_memory", LLAMA_CPP + MALLOC + "llama_init_from_model: failed to allocate buffer for kv cache\n", ["4.00 GiB", "-c from 32768 to 16384"]),
    ("context_out_of_memory", OLLAMA + "Error: model requires more system memory (74.1 GiB) than is available (30.2 GiB)\n", ["74.10 GiB", "30.20 GiB", "num_ctx from 131072", "2 slots"]),
    ("allocation_failed", OLLAMA + MALLOC + "Error: llama runner process has terminated: exit status 2\n", ["num_gpu"]),
    ("context_not_created", OLLAMA + "Error: llama runner process has terminated: error:failed to create context with model 'x'\n", ["num_ctx"]),
    ("bfloat16_unsupported", raised("ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0. Your Tesla T4 GPU has compute capability 7.5."), ["Tesla T4 has 7.5", "--dtype half"]),
    ("bfloat16_unsupported", VLLM.replace("coder", "gemma") + raised("ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0."), ["--dtype float32"]),
    ("no_kernel_image", "x.py:2: UserWarning:\nRTX 5090 with CUDA capability sm_120 is not compatible with the current PyTorch installation.\n" + raised("RuntimeError: CUDA error: no kernel image is available for execution on the device"), ["sm_120", "cu128"]),
    ("driver_too_old", "x.py:2: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 12080).\n" + raised("RuntimeError: Failed to infer device type"), ["CUDA 12.8"]),
    ("driver_too_old", raised("RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."), ["nvidia-smi"]),
    ("quantization_unsupported", raised("ValueError: The quantization method awq is not supported for the current GPU. Minimum capability: 75. Current capability: 70."), ["awq", "75", "70"]),
    ("quantization_unsupported", raised("RuntimeError: ('Quantization scheme is not supported for ', 'the current GPU. Min capability: 80. ', 'Current capability: 75.')"), ["80", "75"]),
    ("no_gpu", raised("RuntimeError: Failed to infer device type"), ["--gpus all"]),
    ("no_gpu", f"{INFO}No platform detected, vLLM is running on UnspecifiedPlatform\n", ["--gpus all"]),
    ("cuda_runtime_mismatch", raised("ImportError: libcudart.so.12: cannot open shared object file: No such file or directory"), ["CUDA 12"]),
    ("abi_mismatch", raised(SYMBOL.replace("vllm/_C.abi3", "flash_attn_2_cuda.cpython-312")), ["flash_attn was"]),
    ("abi_mismatch", "ERROR 03-05 10:11:12 registry.py:2] Error in inspecting model architecture 'Llama'\n" + raised(SYMBOL) + raised(UNSUPPORTED), ["vllm was"]),
    ("no_c_compiler", raised("RuntimeError: Failed to find C compiler. Please specify via CC environment variable."), ["build-essential"]),
    ("no_python_headers", "/tmp/main.c:5:10: fatal error: Python.h: No such file or directory\n" + raised("subprocess.CalledProcessError: Command '['gcc', '-I/usr/include/python3.10']' returned non-zero exit status 1."), ["python3.10-dev"]),
    ("no_nvcc", raised("RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"), ["flashinfer-cubin"]),
    ("no_nvcc", "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found\n" + raised("RuntimeError: Ninja build failed."), []),
    ("transformers_too_old", raised("KeyError: 'qwen9'") + "\nDuring handling of the above exception, another exception occurred:\n\n" + raised("ValueError: The checkpoint you are trying to load has model type `qwen9` but Transformers does not recognize this architecture."), ["qwen9", "Upgrade the engine"]),
    ("transformers_too_new", raised("AttributeError: Qwen2Tokenizer has no attribute all_special_tokens_extended"), ["4.57.6"]),
    ("unknown_architecture", raised(UNSUPPORTED), ["LlamaForCausalLM"]),
    ("unknown_architecture", "llama_model_load: error loading model: error loading model architecture: unknown model architecture: 'qwen9'\n", ["qwen9"]),
    ("gated_model", raised("huggingface_hub.errors.GatedRepoError: 401 Client Error.\n\nCannot access gated repo for url https://huggingface.co/acme/x/resolve/main/config.json."), ["acme/x", "no valid token", "HF_TOKEN"]),
    ("gated_model", raised("OSError: You are trying to access a gated repo.\nMake sure to have access to it.\n403 Client Error. (Request ID: 1)"), ["not been granted", "Request access"]),
    ("path_not_found", raised("HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/my models/é'."), ["/my models/é", "mount"]),
    ("model_not_found", raised("OSError: acme/x is not a local folder and is not a valid model identifier listed on the hub"), ["acme/x", "HF_TOKEN"]),
    ("model_not_found", LLAMA_CPP + "gguf_init_from_file: failed to open GGUF file 'x.gguf'\n", ["x.gguf"]),
    ("bad_argument", VLLM + "vllm serve: error: argument --dtype: invalid choice: 'bf16'\n", ["--help"]),
    ("bad_argument", "api_server.py: error: unrecognized arguments: --disable-log-requests\n", ["--help"]),
    ("out_of_memory", "CUDA out of memory. GPU 0 has a total capacity of 12.00 GiB of which 0 bytes is free. Including non-PyTorch memory, this process has 4.50 GiB memory in use.", ["Other processes held 7.50 GiB"]),
    ("corrupt_weights", raised("SafetensorError: Error while deserializing header: HeaderTooLarge"), ["git lfs"]),
    ("corrupt_weights", raised("SafetensorError: Error while deserializing header: incomplete metadata"), ["incomplete", "Delete"]),
    ("no_chat_template", HEALTHY + raised("ValueError: As of transformers v4.44, default chat template is no longer allowed, so you must provide a chat template") + 'INFO:     "POST /v1/completions HTTP/1.1" 200 OK\n', ["--chat-template"]),
    ("context_above_limit", raised("ValueError: User-specified max_model_len (131072) is greater than the derived max_model_len (max_position_embeddings=32768 or model_max_length=None in model's config.json)."), ["131072", "--max-model-len 32768"]),
    ("heads_not_divisible", raised("ValueError: Total number of attention heads (40) must be divisible by tensor parallel size (3)."), ["1, 2, 4, 5, 8, 10"]),
    ("cuda_before_fork", raised("RuntimeError: Cannot re-initialize CUDA in forked subprocess."), ["=spawn"]),
    ("no_main_guard", raised("RuntimeError:\n        An attempt has been made to start a new process before the"), ["__main__"]),
    ("shared_memory_too_small", "box:7:7 [0] shm.cc:72 NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)\n" + raised("RuntimeError: NCCL error: unhandled system error"), ["--shm-size"]),
    ("nccl_system_error", raised("RuntimeError: NCCL error: unhandled system error"), ["NCCL_DEBUG=INFO"]),
    ("nccl_hang", f"{INFO}vLLM is using nccl==2.21.5\n" * 2, ["NCCL_P2P_DISABLE=1"]),
    ("address_in_use", HEALTHY + "ERROR:    [Errno 98] error while attempting to bind on address ('0.0.0.0', 8000): address already in use\n", ["Port 8000", "--port"]),
    ("address_in_use", "Error: listen tcp 127.0.0.1:11434: bind: Normalerweise darf jede Socketadresse nur einmal\n", ["11434", "systemctl stop ollama"]),
    ("internal_port_in_use", raised("RuntimeError: The server socket has failed to listen on any local network address. port: 29500, message: address already in use"), ["29500", "will not help"]),
    ("mistral_tokenizer", "ray.exceptions.RayTaskError(RuntimeError): ray::ServeReplica:app.initialize()\nRuntimeError: " + raised("TypeError: not a string", "LoadFromFile", "sentencepiece"), ["--tokenizer-mode mistral"]),
    ("compiler_pass_not_copied", raised("torch._dynamo.exc.BackendCompilerFailed: backend='vllm' raised:\nValueError: Cannot unpickle PostGradPassManager"), ["--enforce-eager"]),
    ("remote_code_not_pickled", CAPTURING + raised("_pickle.PicklingError: Can't pickle <class 'transformers_modules.x.DeepseekV2Config'>: it's not the same object"), ["--trust-remote-code"]),
    ("device_unsupported", raised("NotImplementedError: VLLM_USE_V1=1 is not supported with device type=cpu."), ["VLLM_USE_V1"]),
    ("remote_code_needed", raised("ValueError: The repository acme/x contains custom code which must be executed to correctly load the model."), ["--trust-remote-code"]),
    ("disk_full", raised("OSError: [Errno 28] No space left on device"), ["HF_HOME"]),
    ("killed", "Error: llama runner process has terminated: signal: killed\n", ["dmesg"]),
    ("illegal_instruction", "Error: llama runner process has terminated: exit status 0xc000001d\n", ["CPU lacks", "Upgrade Ollama"]),
    ("illegal_instruction", "Error: llama runner process has terminated: signal: illegal instruction (core dumped)\n", []),
    ("illegal_instruction", LLAMA_CPP + "Illegal instruction (core dumped)\n", ["compile one"]),
    ("model_not_found", "pulling manifest\nError: pull model manifest: file does not exist\n", ["name and tag"]),
    ("allocation_failed", LLAMA_CPP + "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)\n", ["Metal", "-c from 32768"]),
    ("options_conflict", raised("TypeError: Error: --enable-auto-tool-choice requires --tool-call-parser"), ["Add the --tool-call-parser"]),
    ("options_conflict", raised("ValueError: max_num_batched_tokens (2048) is smaller than max_model_len (32768)."), ["--enable-chunked-prefill"]),
    ("float16_unsupported", raised("ValueError: The model type 'gemma3' does not support float16. Reason: Numerical instability."), ["--dtype bfloat16"]),
    ("killed", VLLM + "Killed\n", ["dmesg"]),
    ("cause_not_shown", LOADED + raised(WRAPPER), ["whole log"]),
    ("host_out_of_memory", VLLM + raised("RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes."), ["RAM", "64.00 GiB"]),
    ("gguf_damaged", not_loaded("tensor 'blk.2.ffn_up.weight' data is not within the file bounds, model is corrupted or incomplete"), ["cut short", "Download it again"]),
    ("gguf_damaged", not_loaded("tensor 'blk.9.attn_q.weight' data is not within the file bounds", "loading m.gguf.part1of2\n"), ["one piece", "`cat`"]),
    ("gguf_damaged", not_parsed("failed to read key-value pairs"), ["Download it again"]),
    ("not_gguf", not_parsed("invalid magic characters 'vers'"), ["LFS pointer", "git lfs pull"]),
    ("not_gguf", not_parsed("invalid magic characters: '<!DO', expected 'GGUF'"), ["web page", "/resolve/"]),
    ("not_gguf", not_parsed("invalid magic characters: 'PK??', expected 'GGUF'"), ["not GGUF. Give the path"]),
    ("not_gguf", not_parsed("invalid magic number 67676a74"), ["older GGML"]),
    ("not_gguf", not_parsed("failed to read magic"), ["empty"]),
    ("gguf_unreadable", "transferring model data\nError: invalid file magic\n", ["upgrade Ollama"]),
    ("gguf_split", not_loaded("llama_model_loader: failed to load GGUF split from m-00002-of-00003.gguf", "gguf_init_from_file: failed to open GGUF file 'm-00002-of-00003.gguf'\n"), ["one is missing"]),
    ("gguf_split", not_loaded("invalid split file: m.gguf"), ["joined", "--merge"]),
    ("not_a_language_model", not_loaded("unknown model architecture: ''"), ["names no architecture", "will not help"]),
    ("not_a_language_model", not_loaded("unknown model architecture: 'flux'"), ["image or video"]),
    ("not_a_language_model", not_loaded("CLIP cannot be used as main model, use it with --mmproj instead"), ["projector", "--mmproj"]),
    ("projector_mismatch", "mtmd_init_from_file: error: mismatch between text model (n_embd = 2048) and mmproj (n_embd = 2560)\n", ["--mmproj"]),
    ("gguf_too_new", not_loaded("done_getting_tensors: wrong number of tensors; expected 292, got 291"), ["most likely newer", "Upgrade llama.cpp, or the program that embeds it"]),
    ("gguf_too_new", "Error: pull model manifest: 412:\nThe model you are attempting to pull requires a newer version of Ollama.\n", ["Upgrade Ollama."]),
    ("gguf_too_new", not_loaded("unknown (magic, version) combination: 46554747, 00000003; is this really a GGML file?"), ["is newer"]),
    ("gguf_tokenizer_unknown", not_loaded("error loading model vocabulary: unknown pre-tokenizer type: 'acme-bpe'"), ["acme-bpe", "Upgrade", "rebuild"]),
    ("gguf_type_unknown", not_parsed("tensor 'blk.0.ffn_down_exps.weight' has invalid ggml type 39 (NONE)\ngguf_init_from_file: failed to read tensor info"), ["(39)", "fork"]),
    ("gguf_mismatch", not_loaded("missing tensor 'blk.0.ssm_in.weight'"), ["Upgrade", "convert"]),
    ("gguf_mismatch", not_loaded("check_tensor_dims: tensor 'blk.0.attn_k.weight' has wrong shape; expected 64, 64, got 64, 16, 1, 1"), []),
    ("gguf_mismatch", not_loaded("key acme.rope.sections has wrong type arr but expected type u32"), []),
    ("gguf_unsupported", VLLM + raised("ValueError: GGUF model with architecture acme2 is not supported yet."), ["vLLM cannot", "(acme2)", "llm doctor FILE"]),
    ("v_cache_needs_flash_attention", no_context(NO_FLASH), ["-fa on", "-ctv f16"]),
    ("v_cache_needs_flash_attention", no_context("failed to initialize the context: quantized V cache was requested, but this requires Flash Attention", OLLAMA), ["OLLAMA_FLASH_ATTENTION=1"]),
    ("v_cache_needs_flash_attention", no_context(NO_FLASH, OLLAMA + "llama_init_from_model: flash_attn is not compatible with Grok - forcing off\n"), ["cannot use it. Set OLLAMA_KV_CACHE_TYPE=f16."]),
    ("kv_cache_type_unsupported", no_context("K cache type q8_0 with block size 32 does not divide n_embd_head_k=80"), ["head size", "-ctk"]),
    ("kv_cache_type_unsupported", no_context("model does not support different K (q8_0) and V (f16) cache types"), ["same type"]),
    ("kv_cache_type_unsupported", 'error while handling argument "-ctk": Unsupported cache type: q3_0\n', ["f16"]),
    ("kv_cache_type_unsupported", raised("ValueError: fp8_e5m2 kv-cache is not supported with fp8 checkpoints."), ["fp8_e4m3"]),
    ("kv_cache_type_unsupported", SGLANG + raised("ValueError: --kv-cache-dtype=nvfp4 requires Blackwell SM100 or SM120."), ["Leave out --kv-cache-dtype"]),
    ("kv_cache_type_unsupported", FP8_CACHE + raised("RuntimeError: query and key must have the same dtype"), ["Leave out --kv-cache-dtype"]),
    ("unknown_error", VLLM + raised("RuntimeError: query and key must have the same dtype"), []),
    ("no_attention_backend", raised("ValueError: No valid attention backend found for cuda with head_size=576. Reasons: {FLASHMLA_SPARSE: [kv_cache_dtype not supported]}."), ["leave out --kv-cache-dtype"]),
    ("no_attention_backend", raised("ValueError: Selected backend FLASH_ATTN is not valid for this configuration. Reason: ['compute capability not supported']"), ["Leave out --attention-backend"]),
    ("fp8_unsupported", LOADED + raised(f"triton.compiler.errors.CompilationError: at 1:0:\ndef quantise(\n^\n{NO_FP8}") + raised(WRAPPER), ["8.9", "Use a newer GPU, or a GPTQ, AWQ or 16-bit"]),
    ("fp8_unsupported", FP8_CACHE + raised(NO_FP8), ["Leave out --kv-cache-dtype"]),
    ("no_quantized_kernel", raised("ValueError: Failed to find a kernel that can implement the WNA16 linear layer. Reasons:"), ["WNA16"]),
    ("quantization_mismatch", raised("ValueError: Quantization method specified in the model config (gptq) does not match the quantization method specified in the `quantization` argument (awq)."), ["says gptq"]),
    ("unknown_quantization", raised("ValueError: Unknown quantization method: acme4. Must be one of ['awq', 'gptq']."), ["acme4"]),
    ("quantization_dtype", raised("ValueError: torch.bfloat16 is not supported for quantization method awq. Supported dtypes: [torch.float16]"), ["(awq)", "--dtype float16."]),
    ("gpu_too_old", raised("RuntimeError: FlashAttention only supports Ampere GPUs or newer."), ["8.0", "--attention-backend"]),
    ("gpu_too_old", not_loaded("Unsupported device", "ggml_vulkan: device Vulkan0 does not support 16-bit storage.\n"), ["Vulkan"]),
    ("kernel_too_large", SGLANG + raised("triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 65536."), ["131072", "65536", "neither VRAM"]),
    ("no_kernel_image", OLLAMA + "CUDA error: no kernel image is available for execution on the device\n", ["Ollama was built", "CUDA 12"]),
    ("rocm_unsupported", OLLAMA + "rocBLAS error: Cannot read /opt/rocm/TensileLibrary.dat: No such file or directory for GPU arch : gfx1010\n", ["Vulkan", "HSA_OVERRIDE_GFX_VERSION"]),
    ("driver_mismatch", "ggml_cuda_init: failed to initialize CUDA: system has unsupported display driver / cuda driver combination\n", ["Reboot"]),
    ("abi_mismatch", "Error: llama runner process has terminated: error:/opt/rocm/lib/libhipblas.so.2: undefined symbol: rocblas_sgbmv_64\n", ["different releases"]),
    ("shards_not_aligned", VLLM.replace("size=1", "size=4") + raised(NOT_ALIGNED) + raised(WRAPPER), ["4 GPUs", "Lower --tensor-parallel-size", "--pipeline-parallel-size"]),
    ("shards_not_aligned", raised(NOT_ALIGNED.replace("input", "output")), ["that many GPUs"]),
    ("shards_not_aligned", VLLM + raised(NOT_ALIGNED), ["another quantisation"]),
    ("shards_not_aligned", SGLANG.replace("size=1", "size=32") + raised("ValueError: Weight output_partition_size = 576 is not divisible by weight quantization block_n = 128."), ["32 GPUs", "--tp-size"]),
    ("size_not_divisible", SGLANG + raised("AssertionError: 16 is not divisible by 3"), ["--tp-size", "1, 2, 4, 8, 16"]),
    ("split_mode_unsupported", not_loaded("device CUDA0 does not support split buffers"), ["--split-mode layer"]),
    ("split_mode_unsupported", no_context("SPLIT_MODE_TENSOR requires flash_attn to be enabled"), ["-fa on"]),
    ("pipeline_unsupported", raised("NotImplementedError: Pipeline parallelism is not supported for this model."), ["--tensor-parallel-size"]),
    ("too_few_gpus", raised("ValueError: World size (4) is larger than the number of available GPUs (2) in this node."), ["4, and it sees 2", "CUDA_VISIBLE_DEVICES"]),
    ("gpus_unbalanced", SGLANG + raised("ValueError: The memory capacity is unbalanced. Some GPUs may be occupied by other processes."), ["another process", "differ in size"]),
    ("no_peer_access", SGLANG + raised("RuntimeError: CUDA error: peer access is not supported between these two devices"), ["--enable-p2p-check"]),
    ("nccl_error", raised("RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)"), ["NCCL_DEBUG=INFO"]),
    ("unknown_parser", VLLM + raised("KeyError: 'invalid tool call parser: acme_xml (chose from { hermes, mistral })'"), ["acme_xml", "Upgrade vLLM", "the line lists"]),
    ("unknown_parser", "launch_server.py: error: argument --reasoning-parser: invalid choice: 'acme' (choose from 'qwen3')\n", ["acme"]),
    ("bad_argument", 'error while handling argument "--flash-attn": error: unknown value\n', ["--help"]),
    ("load_timed_out", OLLAMA + "Error: timed out waiting for llama runner to start - progress 0.40 -\n", ["OLLAMA_LOAD_TIMEOUT"]),
    ("host_out_of_memory", not_loaded("unable to allocate CUDA_Host buffer"), ["RAM"]),
    ("weights_out_of_memory", not_loaded("unable to allocate Vulkan0 buffer", "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory\n"), ["--cpu-moe"]),
    ("context_out_of_memory", no_context("failed to allocate buffer for kv cache", LLAMA_CPP + "ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 92160000000\n"), ["in RAM", "free some RAM"]),
    ("unknown_error", LLAMA_CPP + "llama_model_load: error loading model: missing tensor 'output.weight'\n", ["llama.cpp's"]),
    ("fp8_unsupported", raised(NO_FP8.replace("'fp8e4b15', 'fp8e5'", "'fp8e5',")), ["AMD"]),
    ("bfloat16_unsupported", "ptxas /tmp/a.ptx, line 372; error : Feature '.bf16' requires .target sm_80 or higher\n", ["--dtype half"]),
    ("compiler_lacks_gpu", "ptxas fatal : Value 'sm_121a' is not defined for option 'gpu-name'\n", ["(sm_121a)", "TRITON_PTXAS_PATH"]),
    ("compiler_lacks_gpu", "nvcc fatal : Unsupported gpu architecture 'compute_120'\n" + raised("RuntimeError: Ninja build failed."), ["(sm_120)"]),
    ("no_quantized_kernel", raised("NotImplementedError: No compiled cutlass_scaled_mm for a compute capability less than CUDA device capability: 121"), ["This build"]),
    ("no_moe_backend", raised("NotImplementedError: No NvFp4 MoE backend supports the deployment configuration."), ["No MoE backend", "DEBUG"]),
    ("no_moe_backend", raised("ValueError: NvFp4 MoE backend 'FLASHINFER_CUTLASS' does not support the deployment configuration since kernel does not support current device."), ["Leave out --moe-backend"]),
    ("no_attention_backend", raised("AssertionError: Sinks are only supported in FlashAttention 3"), ["Hopper"]),
    ("no_flash_attention_kernel", "Unsupported KV type combination for head_size 576.\n/src/ggml/src/ggml-cuda/fattn-common.cuh:690: fatal error\n", ["-fa off"]),
    ("no_flash_attention_kernel", OLLAMA + "C:\\a\\ggml-cuda\\fattn.cu:96: fatal error\n", ["OLLAMA_KV_CACHE_TYPE"]),
    ("split_mode_unsupported", "/src/ggml/src/ggml-backend-meta.cpp:537: GGML_ASSERT(ret.axis != GGML_BACKEND_SPLIT_AXIS_UNKNOWN) failed\n", ["splits tensors", "--split-mode layer"]),
    ("too_few_gpus", raised("RuntimeError: NCCL error: invalid usage\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000"), ["same GPU"]),
    ("custom_all_reduce_failed", CAPTURING + "Failed: Cuda error /csrc/custom_all_reduce.cuh:310 'invalid argument'\n", ["--disable-custom-all-reduce"]),
    ("nccl_error", raised("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed."), []),
    ("weights_mismatch", VLLM + "ERROR [executor.py:870] KeyError: 'layers.0.ffn.experts.w13_input_scale'\n", ["Upgrade"]),
    ("weights_out_of_memory", VLLM + raised(OOM), ["--cpu-offload-gb", "--offload"]),
    ("weights_out_of_memory", not_loaded("unable to allocate backend buffer", MALLOC), ["4.00 GiB"]),
    ("load_timed_out", OLLAMA + "Error: timed out waiting for llama runner to start: context canceled\n", ["The client stopped", "client's timeout"]),
    ("gguf_unsupported", VLLM + raised("OSError: It looks like the config file at 'm.gguf' is not a valid JSON file."), ["for a JSON config"]),
    ("cause_not_shown", "#3 0x00005634a2c3d7f2 in ggml_abort ()\n", []),
    ("cause_not_shown", f'{GO}msg="Load failed" error="llama-server process has terminated: signal: aborted"\n', ["journalctl"]),
    ("context_out_of_memory", "Failed to initialize the context: failed to allocate compute pp buffers\n", ["the context length or the batch size", "fewer layers on the GPU"]),
    ("no_quantized_kernel", raised("RuntimeError: Int8 not supported for this architecture"), ["This build"]),
    # These resemble a known failure, and are not it.
    ("unknown_error", raised("RuntimeError: Invalid magic number; corrupt file?", package="torch"), []),
    ("unknown_error", not_loaded("unable to allocate backend buffer"), []),
    ("unknown_error", VLLM + raised("KeyError: 'model.layers.0.self_attn.attn'"), []),
]
# fmt: on


@pytest.mark.parametrize(("code", "log", "words"), FAILURES, ids=[case[0] for case in FAILURES])
def test_each_failure_has_one_cause_and_its_numbers(code, log, words):
    diagnosis = read(log)
    (finding,) = diagnosis.findings
    assert (diagnosis.state, finding.code, finding.severity) == ("failed", code, "error")
    said = f"{finding.cause} {finding.fix}"
    assert [word for word in words if word not in said] == []
    assert not set(said) & set("[]{}|")
    assert finding.line[:25] in " ".join(log.split("\n")[finding.line_number - 1].split())


@pytest.mark.parametrize("width", [61, 80])
@pytest.mark.parametrize("wrap", ["mid-word", "between words"])
def test_wrapping_changes_no_cause_or_fix(wrap, width):
    for _, log, _ in FAILURES[width % 2 :: 2]:
        expected, found = read(log).findings[0], read(wrapped(log, width, wrap == "mid-word")).findings[0]
        assert (found.code, found.cause, found.fix) == (expected.code, expected.cause, expected.fix)


def test_every_rule_is_tried_and_documented():
    codes = {rule.code for rule in (*PATTERNS, *BY_STAGE.values(), KILLED, verdict.CAUSE_NOT_SHOWN)}
    page = (Path(__file__).parents[4] / "docs/reference/doctor.md").read_text()
    assert codes <= {case[0] for case in FAILURES} <= set(re.findall(r"`(\w+)`", page))


def wrapped(log, width, mid_word=True):
    def rows(line):
        if mid_word:
            return [line[start : start + width] for start in range(0, len(line), width)]
        return textwrap.wrap(line, width)

    return "".join("\n".join(rows(line)) + "\n" for line in log.splitlines())


def each(form):
    return lambda log: "".join(form(line) + "\n" for line in log.splitlines())


def prefixed(prefix):
    return each(lambda line: prefix + line)


DRESSES = {
    "colours": prefixed("\x1b[1;36m(EngineCore_DP0 pid=71)\x1b[0;0m "),
    "pasted colours": prefixed("\ufffd[1;36m(VllmWorker rank=1 pid=71)\ufffd[0;0m "),
    "ranks": prefixed("[rank0]: "),
    "ray": prefixed("(ServeReplica:app:LLMDeployment:acme--x pid=43, ip=10.0.0.3) "),
    "compose": prefixed("llm-1  | 2025-06-01T09:00:00.685300953Z (APIServer pid=1) "),
    "journald": prefixed("Jun  5 12:36:11 box python[25973]: "),
    "journald in ISO": prefixed("2025-06-05T12:36:11+0000 box python[25973]: "),
    "kubernetes": prefixed("2025-06-01T09:00:00.68Z stderr F "),
    "docker's JSON": each(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "journald's JSON": each(lambda line: json.dumps({"_PID": "7", "MESSAGE": line})),
    "progress bars": prefixed("Fetching:  10%|#   | 1/10\rFetching:  50%|##  | 5/10\r"),
    "CRLF": lambda log: log.replace("\n", "\r\n"),
    "CR": lambda log: log.replace("\n", "\r"),
    "gzip": lambda log: gzip.compress(log[:99].encode()) + gzip.compress(log[99:].encode("utf-8")),
    "gzip, cut short": lambda log: gzip.compress(log.encode("utf-16"))[:-8],
    "junk": lambda log: b"\x00\xff\x80\x07" + log.encode(),
    **{
        name: lambda log, name=name: log.replace("\n", "\r\n").encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
}


@pytest.mark.parametrize("dress", DRESSES)
def test_how_a_log_was_saved_changes_nothing(dress):
    for log in (LOADED + raised(TOO_LONG) + raised(WRAPPER), LOADED + raised("KeyError: 'ü'"), HEALTHY):
        plain, dressed = read(log), read(DRESSES[dress](log))
        assert dressed.program == ("Ray Serve" if dress == "ray" else "vLLM")
        assert repr(dressed).replace("Ray Serve", "vLLM").replace('"', "'") == repr(plain).replace('"', "'")


STARTS = ("", "Loading |██▏ |" * 400, "显存不足" * 9)
ODD_STARTS = [("utf-8", "\0" * 300), *((name, "\x1b[1;36m=\x1b[0m" * 40) for name in ("utf-8", "utf-16"))]


@pytest.mark.parametrize(
    ("encoding", "start"),
    [*product(("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"), STARTS), *ODD_STARTS],
    ids=lambda value: ascii(value[:9]),
)
def test_a_log_keeps_its_characters_however_it_starts_and_though_it_is_cut_short(encoding, start):
    content = f"{start}\n{LOADED}{raised('KeyError: ü 显存')}\n█".encode(encoding)[:-1]
    assert read(content).findings[0].line == "KeyError: ü 显存"


@pytest.mark.parametrize("zeros", range(300, 304))
def test_a_short_log_is_read_after_the_zeros_that_rotation_leaves(zeros):
    assert read(bytes(zeros) + raised("KeyError: 'ü'").encode()).findings[0].line == "KeyError: 'ü'"


def test_a_message_wrapped_under_prefixes_is_found():
    log = prefixed("llm-1  | ERROR 03-05 10:11:12 [core.py:9] ")(wrapped(raised(TOO_LONG), 50))
    assert "--max-model-len 52992" in read(log).findings[0].fix


@pytest.mark.parametrize("mid_word", [True, False])
def test_a_wrapped_line_is_quoted_whole(mid_word):
    log = wrapped(LOADED + raised(TOO_LONG), 72, mid_word)
    finding = read(log).findings[0]
    assert finding.line == TOO_LONG
    assert log.split("\n")[finding.line_number - 1].startswith("ValueError")


def test_quoted_code_is_not_the_line():
    source = '    raise ValueError("No available memory for the cache blocks. "\n'
    error = "ValueError: No available memory for the cache blocks."
    assert read(raised(source + error)).findings[0].line == error
    assert read(raised(source)).code == "no_kv_cache_memory"  # cut off there
    assert read(LOADED + raised("")).code == "cause_not_shown"
    guard = '  File "a.py", line 3, in f\n    if "CUDA out of memory" in text(e):\n'
    assert read(raised(guard + "NameError: name 'text' is not defined")).code == "unknown_error"


def test_unknown_errors_come_innermost_first_and_memory_is_not_blamed():
    cause = "\nThe above exception was the direct cause of the following exception:\n\n"
    chain = raised("zmq.error.Again: Resource unavailable") + cause + raised("RuntimeError: no handshake")
    diagnosis = read(CAPTURING + chain * 2 + raised(WRAPPER))
    assert [x.line for x in diagnosis.findings] == [
        "zmq.error.Again: Resource unavailable",
        "RuntimeError: no handshake",
    ]
    assert {x.code for x in diagnosis.findings} == {"unknown_error"}
    assert "memory" not in repr(diagnosis) and diagnosis.command is None


@pytest.mark.parametrize(
    "name", ["OSError", "Exception", "StopIteration", "queue.Empty", "_pickle.PickleError"]
)
def test_an_exception_is_known_by_its_shape(name):
    assert read(LOADED + raised(f"{name}: no")).findings[0].line == f"{name}: no"


def test_lines_are_neither_lost_nor_joined():
    longest = f"{INFO}Starting to load model acme/a-model-with-a-long-name...\n"
    assert read(longest + "Killed\n").code == "killed"
    assert read(longest + "/bin/sh: 1: nvcc: not found\n").code == "no_nvcc"
    assert read(f"{INFO}Loaded. ERROR 03-05 10:11:12 [core.py:9] {TOO_LONG}").code == "kv_cache_too_small"


def test_a_failed_inspection_is_not_an_unknown_architecture():
    inspecting = "ERROR 03-05 10:11:12 registry.py:2] Error in inspecting model architecture 'Llama'\n"
    diagnosis = read(
        inspecting + raised("ModuleNotFoundError: No module named 'einops'") + raised(UNSUPPORTED)
    )
    assert (diagnosis.code, diagnosis.findings[0].line_number) == ("unknown_error", 5)


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (
            no_context("failed to initialize the context: n_seq_max must be <= 256"),
            "n_seq_max must be <= 256",
        ),
        (not_parsed("duplicate tensor name 'x' for tensor 3"), "for tensor 3"),
    ],
)
def test_an_unfamiliar_reason_is_quoted_and_not_the_line_that_reports_it(log, line):
    (finding,) = read(log).findings
    assert finding.code == "unknown_error" and finding.line.endswith(line)


@pytest.mark.parametrize(
    "line",
    [
        "/src/llama.cpp/ggml/src/ggml-cuda/cpy.cu:574: unsupported type combination",
        "D:\\a\\llama.cpp\\src\\llama-graph.cpp:88: fatal error",
        "Aborted (core dumped)",
    ],
)
def test_an_abort_after_a_good_start_is_not_healthy(line):
    diagnosis = read(f"{LLAMA_CPP}main: server is listening on http://127.0.0.1:8080\n{line}\n")
    assert (diagnosis.state, diagnosis.findings[0].line) == ("failed", line)


def test_an_error_that_llama_cpp_calls_normal_is_passed_over():
    normal = "failed to initialize the context: a requires ctx_other to be set (this warning is normal during memory fitting)"
    assert read(f"{LLAMA_CPP}llama_init_from_model: {normal}\n").state == "unfinished"


def test_an_assertion_without_a_message_is_quoted_with_its_statement():
    log = raised("AssertionError").replace("work()", "assert rows == size\n           ^^^^^^^^^^^^")
    assert read(log).findings[0].line == "AssertionError: assert rows == size"


def test_llama_cpps_timestamps_part_its_lines_and_give_their_level():
    line = "llama_model_load: error loading model: unknown model architecture: 'acme'"
    log = f"0.00.140.210 E {line}\n0.00.140.222 E cmn  common_init_: failed to load model 'models/acme-Q8_0.gguf'\n"
    assert [x.line for x in read(log).findings] == [line]
    started = "0.01.615.158 I srv  server_on_li: listening on http://127.0.0.1:8080\n"
    assert read(f"{started}0.02.000.001 I slot prompt: why CUDA out of memory?\n").state == "healthy"


def test_a_gguf_file_that_ran_out_of_memory_is_planned():
    named = "llama_model_loader: loaded meta data with 30 key-value pairs and 291 tensors from /my models/m.gguf (version GGUF V3 (latest))\n"
    log = no_context("failed to allocate buffer for kv cache", named + "llama_context: n_ctx = 32768\n")
    assert read(log).command == "llm doctor '/my models/m.gguf' --max-model-len 32768"


def test_rays_outer_error_is_passed_over():
    inner = json.dumps({"levelname": "ERROR", "message": "ray.exceptions.RayTaskError(KeyError): ray::ServeReplica:a", "exc_text": raised("KeyError: 'rope'")})  # fmt: skip
    diagnosis = read(f"starting\n{inner}\n")
    assert diagnosis.program == "Ray Serve"
    assert [(x.line, x.line_number) for x in diagnosis.findings] == [("KeyError: 'rope'", 2)]


def test_distinct_faults_are_listed_once_each():
    port = raised("OSError: [Errno 98] Address already in use")
    diagnosis = read(LOADED + raised(TOO_LONG) * 3 + port * 2)
    assert [x.code for x in diagnosis.findings] == ["kv_cache_too_small", "address_in_use"]


@pytest.mark.parametrize(
    ("program", "log"),
    [
        ("vLLM", HEALTHY),
        ("vLLM", wrapped(HEALTHY, 64)),
        ("vLLM", HEALTHY + f"{INFO}Received request 1: prompt: 'why CUDA out of memory? KeyError: 1'\n"),
        ("vLLM", HEALTHY + raised("KeyboardInterrupt") + raised("RuntimeError: Event loop is closed")),
        ("vLLM", HEALTHY + "Exception ignored in: <function f>\n" + raised("AttributeError: 'NoneType'")),
        (
            "vLLM",
            HEALTHY + raised("ValueError: too long") + 'INFO:  "POST /v1/chat/completions HTTP/1.1" 200 OK',
        ),
        ("vLLM", HEALTHY + raised("ValueError: too long") + 'INFO:  "POST /v1/completions HTTP/1.1" 400 Bad'),
        ("vLLM", raised("ImportError: no plug-in") + HEALTHY.replace(VLLM, "")),
        ("vLLM", prefixed("WARNING 03-05 10:11:12 [x.py:1] ")(raised(SYMBOL)) + HEALTHY),
        ("vLLM", f"{INFO}vLLM is using nccl==2.21.5\n{HEALTHY}"),
        (
            "Ray Serve",
            f"(ServeController pid=3) {INFO}\n{LOADED}INFO 2025-06-01 09:00:00,1 serve 9 -- Application 'a' is ready at http://x/.",
        ),
        ("SGLang", SGLANG + "[2025-06-01 09:01:00] The server is fired up and ready to roll!\n"),
        ("Ollama", f'{OLLAMA}{LLAMA_CPP}{GO}msg="llama runner started in 0.75 seconds"\n'),
        (
            "Ollama",
            f'{GO}msg="Listening on 127.0.0.1:11434"\n{GO.replace("INFO", "ERROR")}msg="no update" error="timeout"\n[GIN] 2025/06/01 - 09:00:02 | 200 | 1ms\n',
        ),
        ("llama.cpp", LLAMA_CPP + "main: server is listening on http://127.0.0.1:8080\n"),
        (
            "transformers",
            "Loading checkpoint shards:  50%|#  | 1/2\rLoading checkpoint shards: 100%|##| 2/2\n",
        ),
    ],
    ids=lambda value: value[:9],
)
def test_a_healthy_log_is_called_healthy(program, log):
    diagnosis = read(log)
    assert (diagnosis.state, diagnosis.code, diagnosis.program) == ("healthy", "healthy", program)
    assert {x.severity for x in diagnosis.findings} == {"info"}


def test_the_last_attempt_decides():
    failed, other = LOADED + raised(TOO_LONG) + raised(WRAPPER), VLLM + raised("KeyError: 'rope'")

    def story(log):
        diagnosis = read(log)
        return diagnosis.state, *(f"{x.severity} {x.code}" for x in diagnosis.findings)

    assert story(failed + HEALTHY) == ("healthy", "info healthy", "info kv_cache_too_small")
    assert story(HEALTHY + failed) == ("failed", "error kv_cache_too_small")
    assert story(failed + other) == ("failed", "error unknown_error", "info kv_cache_too_small")
    assert story(failed + VLLM) == ("failed", "error kv_cache_too_small", "info restarted")
    assert story(HEALTHY + VLLM) == ("unfinished", "warning unfinished")
    neighbour = "webui-1  | INFO:     Application startup complete.\n"
    assert story(prefixed("llm-1    | ")(failed) + neighbour) == ("failed", "error kv_cache_too_small")


def test_logs_that_show_nothing():
    assert (read("").state, read("").code) == ("unrecognised", "empty_log")
    assert read("Shopping\nmilk\nMemory: 3 GiB\n").code == "unrecognised"
    assert read(bytes(range(256)) * 40).code == "unrecognised"
    assert "capturing CUDA graphs" in read(CAPTURING).findings[0].cause
    with refused("bad_setting", "damaged gzip"):
        read(b"\x1f\x8b\x08" + b"\xff" * 99)


def test_the_command_plans_what_failed():
    memory = f"{INFO}total_gpu_memory (23.64GiB) x gpu_memory_utilization (0.80) = 18.91GiB\n"
    log = (LOADED + memory + raised(TOO_LONG)).replace("acme/", "/my models/$x/").replace("size=1", "size=2")
    diagnosis = read(log)
    assert shlex.split(diagnosis.command) == [
        *("llm", "doctor", "/my models/$x/coder-8b", "--gpu-memory", "23.64GiB", "--max-model-len", "65536"),
        *("--engine", "vllm", "--tensor-parallel-size", "2"),
    ]
    assert "--gpu-memory-utilization 0.87" in diagnosis.findings[0].fix  # 1.52 GiB is 6.4% of the GPU


@pytest.mark.parametrize(
    "form",
    [
        "hf_{}",
        "sk-{}",
        "https://me:{}@host/x",
        "--api-key {}",
        "api_key='{}'",
        "'api_key': ['{}']",
        "HF_TOKEN={}",
        "Authorization: Bearer {}",
        "https://host/x?a=1&X-Amz-Signature={}&b=2",
    ],
)
def test_secrets_are_masked(form):
    secret = "Zq7" * 11
    log = LOADED + raised(
        f"OSError: the request was refused, with max_tokens=5 and {form.format(secret)} \x07"
    )
    for text in (log, wrapped(log, 70)):
        line = read(text).findings[0].line
        assert "Zq7" not in line and "***" in line and "max_tokens=5" in line and line.isprintable()


@settings(max_examples=25)
@given(before=st.integers(0, 700), after=st.integers(0, 300), one_line=st.booleans())
def test_where_a_fault_falls_among_the_pages_changes_nothing(before, after, one_line):
    filler = "warming up, nothing to see" + (" " if one_line else "\n")
    log = filler * before + "\n" + wrapped(raised(TOO_LONG), 60) + filler * after
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CHUNK_BYTES", 4096)
        (finding,) = read(log).findings
    assert "--max-model-len 52992" in finding.fix
    assert finding.line_number <= log[: log.index("ValueError")].count("\n") + 2 < finding.line_number + 3


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([x for case in FAILURES for x in case[1].split("\n")]) | st.text(max_size=9)),
    st.data(),
)
def test_any_mixture_gets_a_printable_answer(lines, data):
    log = data.draw(st.sampled_from(["\n", "\r", " ", ""])).join(lines)
    log = re.sub(r"\d+", data.draw(st.sampled_from([r"\g<0>", "0", "-1", "9" * 30])), log)
    findings = read(log).findings
    assert findings
    for finding in findings:
        assert (finding.cause + finding.fix + finding.line).isprintable()


def test_a_long_line_is_read_in_bounded_memory():
    content = b"x".ljust(128) * (3 << 15) + TOO_LONG.encode() + b" y" * 4096
    stream = Pipe(gzip.compress(content, 1), 1 << 20)
    tracemalloc.start()
    (finding,) = read_log(stream).findings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (finding.code, finding.line_number) == ("kv_cache_too_small", 1)
    assert "KV cache is needed" in finding.line and len(finding.line) < 500
    assert peak < len(content) * 2 // 3


@pytest.mark.parametrize(
    "line",
    ["bash: vllm: command not found", "run.sh: line 3: vllm: command not found", "vllm serve: error: no"],
)
def test_a_command_that_never_ran_is_a_failure(line):
    found = read(f"{line}\n")
    assert (found.state, found.findings[0].line) == ("failed", line)


@pytest.mark.parametrize("following", ["main: exiting", "srv    load_model: failed", "vllm serve: error: no"])
def test_the_longest_line_is_not_joined_to_a_new_message(following):
    line = "llama_model_load: error loading model architecture: unknown model architecture: 'qwen9'"
    assert read(f"{line}\n{following}\n").findings[0].line == line
