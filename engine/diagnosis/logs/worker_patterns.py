"""The failure patterns for splitting a model between GPUs, and for the processes that drive them."""

from .pattern import FailurePattern

_TP = "[{sglang:if}--tp-size|--tensor-parallel-size]"
_PP = "[{sglang:if}--pp-size|--pipeline-parallel-size]"

_SPLITTING = (
    FailurePattern(
        "shards_not_aligned",
        (
            "size is not aligned with the quantized weight shape",
            "is not divisible by weight quantization block_",
            "is not divisible by min_thread_",
            "is not divisible by group_size",
            "is not divisible by the INT4 pack factor",
            "size_k must divisible by BLOCK_SIZE_K",
            "TP shards of whole quant blocks",
        ),
        "[{one_gpu:if}A quantised matrix is not a whole number of its kernel's blocks|A quantised matrix "
        "cannot be split between {gpus} GPUs in whole blocks|A quantised matrix cannot be split between that "
        "many GPUs in whole blocks].",
        "[{one_gpu:if}Upgrade the engine, or use another quantisation of the model.|{sglang:if}Lower "
        "--tp-size, or split by layers with --pp-size. For an MoE model, try --ep-size.|Lower "
        "--tensor-parallel-size, or split by layers with --pipeline-parallel-size. For an MoE model, try "
        "--enable-expert-parallel.]",
    ),
    FailurePattern(
        "size_not_divisible",
        ("AssertionError: {heads} is not divisible by {gpus}",),
        "One of the model's sizes[ ({heads})] cannot be shared evenly between [{gpus}|that many] GPUs.",
        f"Choose a {_TP} that divides it[ ({{divisors}})], or split by layers with {_PP}.",
    ),
    FailurePattern(
        "split_mode_unsupported",
        (
            "does not support split buffers",
            "GGML_ASSERT(!(split && ",
            "ggml-backend-meta.cpp:{row}: GGML_ASSERT({asserted:if}",  # --split-mode tensor's own code
            "SPLIT_MODE_TENSOR not implemented for architecture",
            "SPLIT_MODE_TENSOR requires flash_attn{needs_flash:if}",
        ),
        "[{needs_flash:if}Splitting by tensors needs flash attention, which is off|{asserted:if}The code "
        "that splits tensors between GPUs failed with this model and these settings|This model or device "
        "cannot be split between GPUs by rows or tensors].",
        "[{needs_flash:if}Add -fa on, or use|Use] --split-mode layer.",
        explains=("context_not_created",),
    ),
    FailurePattern(
        "pipeline_unsupported",
        (
            "Pipeline parallelism is not supported for this model",
            "Pipeline parallelism is only supported for",
        ),
        "The engine cannot split this architecture by layers.",
        f"Use {_TP} in place of {_PP}, or upgrade the engine.",
    ),
    FailurePattern(
        "too_few_gpus",
        (
            "is larger than the number of available GPUs",
            "The number of required GPUs exceeds the total number of available GPUs",
            "to less than max local gpu count",
            "Cannot provide a placement group",
            "CUDA error: invalid device ordinal",
            "invalid value for main_gpu",
            "Duplicate GPU detected : rank{shared:if}",
        ),
        "[{shared:if}Two workers were given the same GPU|The settings ask for more GPUs than the process can "
        "use, or for one that is not there][: {asked_gpus}, and it sees {seen_gpus}].",
        "Check CUDA_VISIBLE_DEVICES, and a container's --gpus. Or lower [{ggml:if}--main-gpu|"
        "{sglang:if}--tp-size|--tensor-parallel-size or --pipeline-parallel-size].",
        ("World size ({asked_gpus}) is larger than the number of available GPUs ({seen_gpus})",),
        warns=True,
    ),
    FailurePattern(
        "gpus_unbalanced",
        ("The memory capacity is unbalanced",),
        "The GPUs have unequal free memory: another process holds one, or they differ in size.",
        "Find the process with nvidia-smi and stop it, or choose equal GPUs with CUDA_VISIBLE_DEVICES. "
        "`llm serve MODEL --device cuda:0,cuda:1` splits by layers, so its GPUs may differ.",
    ),
    FailurePattern(
        "no_peer_access",
        ("peer access is not supported between these two devices",),
        "The GPUs cannot read each other's memory, as is usual for GeForce cards.",
        "[{ggml:if}Build with GGML_CUDA_NO_PEER_COPY=ON|{sglang:if}Add --enable-p2p-check or "
        "--disable-custom-all-reduce, and set NCCL_P2P_DISABLE=1|Add --disable-custom-all-reduce, and set "
        "NCCL_P2P_DISABLE=1].",
        explains=("nccl_error",),
    ),
    FailurePattern(
        "custom_all_reduce_failed",
        ("custom_all_reduce.cuh:{row} 'invalid argument'",),
        "The engine's own all-reduce kernel could not share memory between the GPUs.",
        "Add --disable-custom-all-reduce, so that NCCL does the work.",
    ),
    FailurePattern(
        "nccl_error",
        ("unhandled cuda error", "ncclUnhandledCudaError"),
        "A CUDA call failed in NCCL, and this line does not say which.",
        "Run again with NCCL_DEBUG=INFO, and read the first NCCL WARN line.",
        vague=True,
    ),
)
_PROCESSES = (
    FailurePattern(
        "heads_not_divisible",
        ("must be divisible by tensor parallel size",),
        "The model's[ {heads}] attention heads cannot be shared evenly between [{gpus}|that many] GPUs.",
        "Choose a --tensor-parallel-size that divides them[ ({divisors})]; the KV heads may rule out "
        "some. Or use --pipeline-parallel-size[ {gpus}] instead.",
        ("attention heads ({heads})", "tensor parallel size ({gpus})"),
    ),
    FailurePattern(
        "cuda_before_fork",
        ("Cannot re-initialize CUDA in forked subprocess",),
        "The parent process used CUDA before it forked its workers. Asking whether CUDA is available "
        "is enough.",
        "Set VLLM_WORKER_MULTIPROC_METHOD=spawn, and make no call to torch.cuda before the engine starts.",
    ),
    FailurePattern(
        "no_main_guard",
        ("An attempt has been made to start a new process before the",),
        "Each worker imports the script, which then starts the engine again.",
        'Put the script\'s work under `if __name__ == "__main__":`.',
    ),
    FailurePattern(
        "shared_memory_too_small",
        ("Error while creating shared memory segment", "posix_fallocate failed : No space left on device"),
        "/dev/shm is too small for the workers. Docker gives it 64 MB by default.",
        "Run the container with --shm-size=10g or --ipc=host.",
        explains=("nccl_system_error", "disk_full"),
        warns=True,
    ),
    FailurePattern(
        "nccl_system_error",
        ("unhandled system error", "ncclSystemError"),
        "A system call failed in NCCL, and the log does not say which. A small /dev/shm is one cause "
        "of several.",
        "Run again with NCCL_DEBUG=INFO. In Docker, try --shm-size=10g.",
    ),
    FailurePattern(
        "internal_port_in_use",
        ("The server socket has failed to listen on any local network address",),
        "torch's internal port[ {port}] is taken. This is not the HTTP port, so --port will not help.",
        "Stop the process that holds it, often an earlier worker, or set VLLM_PORT or MASTER_PORT to "
        "a free one.",
        ("port: {port}", "[::]:{port}"),
        explains=("address_in_use",),
    ),
)
PATTERNS = (*_SPLITTING, *_PROCESSES)
