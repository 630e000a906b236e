"""The failure patterns for the GPU and its driver, and for formats and kernels that the GPU cannot run."""

from dataclasses import replace

from .pattern import FailurePattern

_GPU = (
    FailurePattern(
        "bfloat16_unsupported",
        ("Bfloat16 is only supported on GPUs with compute capability", "bf16' requires .target sm_80"),
        "bfloat16 needs compute capability 8.0[, and the {gpu} has {capability:tenths}].",
        "[{gemma:if}Add --dtype float32, since Gemma overflows in float16|Add --dtype half].",
        ("Your {gpu:text} GPU has compute capability {capability}",),
    ),
    FailurePattern(
        "no_kernel_image",
        (
            "no kernel image is available for execution on the device",
            "is not compatible with the current PyTorch installation",
            "has no device code compatible with CUDA arch",
        ),
        "[{ggml:if}{program}|torch or one of its extensions] was built without kernels for this GPU"
        "[ (sm_{sm})].",
        "[{ggml:if}Install a build for it, or build with CMAKE_CUDA_ARCHITECTURES=native. A GPU below "
        "compute capability 7.5 needs a build with CUDA 12|Install a torch that is built for it (for the RTX "
        "50 series, cu128 or later), and upgrade the engine and its extensions to match. A GPU older than "
        "the build needs an older torch].",
        warns=True,
    ),
    FailurePattern(
        "compiler_lacks_gpu",
        (
            "fatal : Value 'sm_{target:word}' is not defined for option 'gpu-name'",
            "Unsupported gpu architecture 'compute_{target:word}'",
        ),
        "Kernels are compiled at start-up, and the CUDA compiler does not know this GPU[ (sm_{target})].",
        "Install a CUDA toolkit that does: 12.8 or later for the RTX 50 series, and 12 below compute "
        "capability 7.5. Triton has its own compiler, so set TRITON_PTXAS_PATH to the toolkit's ptxas.",
    ),
    FailurePattern(
        "driver_too_old",
        (
            "The NVIDIA driver on your system is too old",
            "the provided PTX was compiled with an unsupported toolchain",
            "CUDA driver version is insufficient for CUDA runtime version",
        ),
        "The driver[ supports CUDA {driver_cuda}, which] is older than the CUDA that the packages "
        "were built for.",
        "Upgrade the driver, or install [{ggml:if}|torch and ]the engine as built for "
        "[CUDA {driver_cuda}|the CUDA version that nvidia-smi shows].",
        ("(found version {driver})",),
        explains=("no_gpu",),
        warns=True,
    ),
    FailurePattern(
        "quantization_unsupported",
        (
            "is not supported for the current GPU",
            "Quantization scheme is not supported for",
            "Only types = [] are supported",
            "Current platform does not support NVFP4 quantization",
            "requires GPU compute capability >=",
        ),
        "The checkpoint's quantisation[ ({method})] needs a newer GPU"
        "[: compute capability {least_capability}, and this one has {this_capability}].",
        "Use a newer GPU, or the model in another format, such as GPTQ or GGUF.",
        (
            "quantization method {method:text} is not",
            "Minimum capability: {least_capability}",
            "Min capability: {least_capability}",
            "Required capability: {least_capability}",
            "Current capability: {this_capability}",
        ),
    ),
    FailurePattern(
        "no_gpu",
        (
            "Failed to infer device type",
            "No CUDA GPUs are available",
            "Found no NVIDIA driver on your system",
            "libcuda.so.1: cannot open shared object file",
        ),
        "The process sees no GPU. In a container, the driver's libraries are usually missing.",
        "Check that nvidia-smi works in the same place. For Docker, install the NVIDIA container toolkit and "
        "pass --gpus all. With vLLM, VLLM_LOGGING_LEVEL=DEBUG shows why.",
    ),
    FailurePattern(
        "device_unsupported",
        ("is not supported with device type",),
        "This release of vLLM's V1 engine refuses the device, as it does plug-ins that present themselves as "
        "the CPU.",
        "Unset VLLM_USE_V1 or set it to 0, or install the release of vLLM that the device's plug-in names. "
        "`llm serve MODEL --device cpu` runs on the CPU.",
    ),
    FailurePattern(
        "driver_mismatch",
        (
            "system has unsupported display driver / cuda driver combination",
            "forward compatibility was attempted on non supported HW",
        ),
        "The driver's kernel module and the CUDA driver library are of different versions.",
        "Reboot if the driver was upgraded. In a container, take the cuda-compat folder out of the library "
        "path, so that the host's library is used.",
        explains=("no_gpu",),
        warns=True,
    ),
    FailurePattern(
        "rocm_unsupported",
        (
            "ROCm error: invalid device function",
            "HIP error: invalid device function",
            "has no device code compatible with HIP arch",
            "rocBLAS error: Cannot read ~TensileLibrary",
            "error: Cannot read ~TensileLibrary",
            "Could not initialize Tensile library",
        ),
        "The program or its ROCm libraries have no kernels for this AMD GPU.",
        "Install a build for this GPU[{ggml:if}, or one that uses Vulkan]. Setting HSA_OVERRIDE_GFX_VERSION "
        "to a supported GPU of the same generation can also work; a wrong value causes this error.",
    ),
    FailurePattern(
        "gpu_too_old",
        (
            "FlashAttention only supports Ampere GPUs or newer{flash:if}",
            "SGLang only supports sm75 and above",
            "FlashInfer requires GPUs with sm75 or higher",
            "FlashInfer requires sm75+",
            "does not support 16-bit storage{vulkan:if}",
        ),
        "[{flash:if}FlashAttention needs compute capability 8.0, and this GPU is older|{vulkan:if}The GPU's "
        "Vulkan driver lacks 16-bit storage|The engine's kernels need compute capability 7.5, and this GPU "
        "is older].",
        "[{vulkan:if}Upgrade the driver, or run on the CPU|{flash:if}{transformers:if}Load the model with "
        'attn_implementation="sdpa"|{flash:if}Choose another --attention-backend, and uninstall flash-attn '
        "if the model still calls it|Use a newer GPU, or a GGUF file with llama.cpp].",
    ),
    FailurePattern(
        "kernel_too_large",
        ("OutOfResources: out of resource: shared memory",),
        "A Triton kernel is tuned for a GPU with more on-chip shared memory[: it needs {on_chip} bytes, and "
        "this one has {on_chip_limit}]. This is neither VRAM nor /dev/shm.",
        "Upgrade the engine, or avoid the kernel with another --attention-backend or another quantisation.",
        ("Required: {on_chip}, Hardware limit: {on_chip_limit}",),
    ),
)
_QUANTISATION = (
    FailurePattern(
        "fp8_unsupported",
        (
            "fp8e4nv not supported in this architecture",
            "fp8e4nv data type is not supported on CUDA arch",
            "Conversion from/to f8e4m3nv is only supported on compute capability",
            "_scaled_mm is only supported on CUDA devices with compute capability",
        ),
        "[{amd:if}Triton lacks this FP8 format, e4m3fn, on this AMD GPU|FP8 kernels, such as Triton's, need "
        "compute capability 8.9 (the RTX 40 series, L4 or H100), and this GPU is older].",
        "[{fp8_cache:if}Leave out --kv-cache-dtype. If the weights are FP8 too, use|Use] a newer GPU, or a "
        "GPTQ, AWQ or 16-bit checkpoint.",
        # Only AMD's back end has these lists.
        ("fp8 dtypes are ('fp8e5',){amd:if}", "fp8 dtypes are ('fp8e4b8'{amd:if}"),
    ),
    FailurePattern(
        "no_moe_backend",
        (
            "MoE backend supports the deployment configuration",
            "does not support the deployment configuration since{chosen:if}",
        ),
        "[{chosen:if}The chosen MoE backend does not support|No MoE backend supports] this combination of "
        "model, quantisation, GPU and settings.",
        "[{chosen:if}Leave out --moe-backend and any variable that chooses one|VLLM_LOGGING_LEVEL=DEBUG "
        "shows each backend's reason]. Upgrade the engine, or use another quantisation of the model.",
    ),
    FailurePattern(
        "no_quantized_kernel",
        ("Failed to find a kernel that can implement the {scheme:word} linear layer",),
        "None of the engine's kernels runs this checkpoint's[ {scheme}] layers on this GPU.",
        "The lines below give each kernel's reason. If it is the compute capability, use a newer GPU or "
        "another quantisation. If it is a size, lower --tensor-parallel-size.",
    ),
    FailurePattern(
        "no_quantized_kernel",
        (
            "No compiled cutlass_scaled_mm for",
            "No compiled nvfp4 ",
            "Int8 not supported for this architecture",
        ),
        "This build of the engine has no kernel for the checkpoint's quantisation on this GPU.",
        "Install a build for this GPU, if the format runs on it. Or use a GPTQ, AWQ or 16-bit checkpoint.",
    ),
    FailurePattern(
        "quantization_mismatch",
        (
            "does not match the quantization method specified in the",
            "ValueError: Cannot find the config file for",
        ),
        "--quantization names a method that the checkpoint does not use[: its config says {stored}].",
        "Leave out --quantization. The engine reads the method from the checkpoint.",
        ("specified in the model config ({stored:text})",),
    ),
    FailurePattern(
        "unknown_quantization",
        ("Unknown quantization method: {method:text}. Must be one of",),
        "This release of the engine does not know the quantisation method[ {method}].",
        "Upgrade the engine, or use a checkpoint with one of the methods that the line lists.",
    ),
    FailurePattern(
        "quantization_dtype",
        ("is not supported for quantization method {method:text}. Supported dtypes",),
        "The kernels for this quantisation[ ({method})] do not take the model's dtype.",
        "Set --dtype[ {dtype}| to one that the line lists].",
        ("Supported dtypes: [torch.{dtype:word}",),
    ),
)
_CONTEXT_SYMPTOMS = ("context_not_created", "bad_argument")
_KV_TYPE = FailurePattern(
    "kv_cache_type_unsupported",
    (
        "does not divide n_embd_head_{blocks:if}",
        "n_embd_head_k % ggml_blck_size(type_k) == 0{blocks:if}",
        "n_embd_head_v % ggml_blck_size(type_v) == 0{blocks:if}",
        "model does not support different K{unequal:if}",
        "FP8 cache is not supported for architecture",
        "Unsupported cache type: ",
        "fp8_e5m2 kv-cache is not supported with fp8 checkpoints{scales:if}",
        "with FP8 KV cache not yet supported",
        "KV cache is not supported by the Triton",
        "KV cache is not supported with MLA",
        "kv-cache on this device",
        "does not support quantized kv-cache",
        "is not supported with --kv-cache-dtype",
        "backend only supports kv-cache-dtype of",
        "Error: --kv-cache-dtype {cache_type:word} requires",
        "Error: --kv-cache-dtype={cache_type:word} requires",
        "Error: --kv-cache-dtype {cache_type:word} is not supported",
    ),
    "[{blocks:if}The model's head size is not a multiple of the quantised KV cache's block|"
    "{unequal:if}This model needs one type for the K and V caches|"
    "{scales:if}The checkpoint's FP8 scales are for an e4m3 KV cache, and e5m2 was asked for|"
    "The KV cache's type is not supported with this model, GPU or attention backend].",
    "[{unequal:if}Give -ctk and -ctv the same type|{scales:if}Use --kv-cache-dtype fp8_e4m3, or leave it out|"
    "{ollama:if}Set OLLAMA_KV_CACHE_TYPE=f16|{llamacpp:if}Use an f16 cache: leave out -ctk and -ctv|"
    "Leave out --kv-cache-dtype, or choose another --attention-backend].",
    explains=(*_CONTEXT_SYMPTOMS, "device_unsupported"),
)
_KV_CACHE = (
    FailurePattern(
        "v_cache_needs_flash_attention",
        (
            "V cache quantization requires flash_attn",
            "quantized V cache was requested, but this requires Flash Attention",
            "quantized V cache requires flash_attn",
        ),
        "A quantised V cache needs flash attention, which is off[{forced_off:if} because this model or "
        "device cannot use it].",
        "[{forced_off:if}{ollama:if}Set OLLAMA_KV_CACHE_TYPE=f16|{ollama:if}Set OLLAMA_FLASH_ATTENTION=1, or "
        "OLLAMA_KV_CACHE_TYPE=f16|{forced_off:if}Use an f16 cache (-ctv f16)|Turn flash attention on (-fa "
        "on, or -fa in older builds), or use an f16 cache (-ctv f16)]."
        "[{ollama:if}| A program that embeds llama.cpp has its own settings for this.]",
        ("- forcing off{forced_off:if}", "not supported, set to disabled{forced_off:if}"),
        explains=_CONTEXT_SYMPTOMS,
    ),
    _KV_TYPE,
    # An attention kernel says this of any dtype that it lacks, so the log must show an FP8 cache too.
    replace(
        _KV_TYPE,
        signs=("query and key must have the same dtype", "only support fp16 and bf16 data type"),
        needs="fp8_cache",
    ),
    FailurePattern(
        "no_flash_attention_kernel",
        (
            "Unsupported KV type combination for head_size",
            "fattn.cu:{row}: fatal error",
        ),
        "This build has no flash attention kernel for this KV cache type, head size and GPU.",
        "[{ollama:if}Set OLLAMA_KV_CACHE_TYPE=f16, and then if need be OLLAMA_FLASH_ATTENTION=0|Give -ctk "
        "and -ctv one type, f16 or q8_0. If f16 fails too, turn flash attention off (-fa off)].",
    ),
    FailurePattern(
        "no_attention_backend",
        ("Sinks are only supported in FlashAttention 3",),
        "The model has attention sinks, and this backend runs them only on Hopper GPUs, such as the H100.",
        "Upgrade vLLM, or choose its Triton attention backend.",
    ),
    FailurePattern(
        "no_attention_backend",
        ("No valid attention backend found for", "is not valid for this configuration. Reason{chosen:if}"),
        "[{chosen:if}The chosen attention backend does not support|No attention backend supports] this "
        "combination of model, GPU and KV cache type. The line gives the reasons.",
        "[{cache_refused:if}The KV cache's type is among them, so first leave out --kv-cache-dtype|"
        "{chosen:if}Leave out --attention-backend and VLLM_ATTENTION_BACKEND|Change a setting that they "
        "name. If each names the compute capability, the model needs a newer GPU].",
        ("kv_cache_dtype not supported{cache_refused:if}",),
    ),
)
PATTERNS = (*_GPU, *_QUANTISATION, *_KV_CACHE)
