"""The range names we write, and what each event name in a trace means."""

import re
from functools import lru_cache
from urllib.parse import quote, unquote

from lt_modprof.profiles.schema import ROOT, CallbackKind

OUR_PREFIX = "modprof::"
MODULE_PREFIX = "modprof::module "
FETCH_RANGE = "modprof::fetch"
TRANSFER_RANGE = "modprof::transfer"
PREPARE_PREFIX = "modprof::prepare "  # and the method's name
BACKWARD_RANGE = "modprof::backward"
OPTIMIZER_RANGE = "modprof::optimizer"
LIBRARY_PREFIX = "modprof::library "
OWN_WORK_RANGE = f"{LIBRARY_PREFIX}lt_modprof"  # a long stretch that only a recorded step has
DDP_RANGE = "DistributedDataParallel.forward"
GRAPH_PREFIX = "modprof::graph "
SITE_PREFIX = "modprof::site "
CALLBACK_PREFIX = "modprof::callback "  # and the class's name
LOGGER_PREFIX = "modprof::logger "
STEP_PREFIX = "ProfilerStep#"
NODE_PREFIX = "autograd::engine::evaluate_function: "
TORCH_MODULE_PREFIX = "nn.Module: "
LIGHTNING_MODULE_PREFIX = "[pl][module]"
LIGHTNING_ACTION_PREFIX = "[pl][profile]"
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

WORKER_BATCH = "(whole batch)"
WORKER_ITEMS = "(fetch items)"
WORKER_COLLATE = "(collate)"


class Kind(int):
    """Of two host events that cover the same time, the lower kind is the outer one.

    It is no enum: before Python 3.12, looking up an enum's members took a tenth of a window's analysis.
    """

    STEP: "Kind"
    OPTIMIZER: "Kind"
    BACKWARD: "Kind"
    FETCH: "Kind"
    TRANSFER: "Kind"
    PREPARATION: "Kind"  # the user's own code between the fetch and the step
    CALLBACK: "Kind"  # or a logger
    VALIDATION: "Kind"
    MODULE: "Kind"
    LIGHTNING_MODULE: "Kind"
    TORCH_MODULE: "Kind"
    RANGE: "Kind"  # anyone's record_function
    COMPILE: "Kind"
    GRAPH: "Kind"  # a call of a compiled graph
    SITE: "Kind"  # a statement in it
    NODE: "Kind"
    COMMUNICATION: "Kind"
    OPERATOR: "Kind"
    RUNTIME: "Kind"
    FRAME: "Kind"
    GPU: "Kind"
    RECORDING: "Kind"  # the time for which the profiler ran
    IGNORED: "Kind"


for _number, _name in enumerate(Kind.__annotations__):
    setattr(Kind, _name, Kind(_number))


_GPU_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_RUNTIME_CATEGORIES = {"cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "xpu_driver"}
# Those of torch's and ours that hold no work of their own.
_SKIPPED_CATEGORIES = {
    "", "ac2g", "cpu_instant_event", "cuda_event", "cuda_profiler_range", "cuda_sync", "dataloader_worker",
    "external_correlation", "fwdbwd", "gpu_user_annotation", "overhead", "user_annotation", "xpu_sync",
}  # fmt: skip
OPERATOR_CATEGORIES = {"cpu_op", "operator"}
_FSDP_HOOKS = ("FSDP::", "FullyShardedDataParallel._", "FullyShardedDataParallel.rate_limiter")
_DDP_HOOKS = ("torch::distributed::reducer", "torch.distributed.ddp.reducer")
_KIND_BY_PREFIX: tuple[tuple[str | tuple[str, ...], Kind], ...] = (
    (NODE_PREFIX, Kind.NODE),
    (MODULE_PREFIX, Kind.MODULE),
    (GRAPH_PREFIX, Kind.GRAPH),
    (SITE_PREFIX, Kind.SITE),
    (LIGHTNING_MODULE_PREFIX, Kind.LIGHTNING_MODULE),
    (STEP_PREFIX, Kind.STEP),
    ((FETCH_RANGE, "enumerate(DataLoader)#"), Kind.FETCH),
    (TRANSFER_RANGE, Kind.TRANSFER),
    (PREPARE_PREFIX, Kind.PREPARATION),
    (BACKWARD_RANGE, Kind.BACKWARD),
    ((CALLBACK_PREFIX, LOGGER_PREFIX), Kind.CALLBACK),
    ((OPTIMIZER_RANGE, "Optimizer.step#", "Optimizer.zero_grad#"), Kind.OPTIMIZER),
    (("c10d::", "_c10d_functional::", "nccl:", "gloo:", "record_param_comms"), Kind.COMMUNICATION),
    (_FSDP_HOOKS + _DDP_HOOKS, Kind.COMMUNICATION),
    (LIBRARY_PREFIX, Kind.RANGE),
)
_LIGHTNING_ACTIONS = (
    (re.compile(r"\[Strategy\].*\.training_step$"), Kind.LIGHTNING_MODULE),
    (re.compile(r"\[Strategy\].*\.backward$"), Kind.BACKWARD),
    (re.compile(r"\.train_dataloader_next$"), Kind.FETCH),
    (re.compile(r"\.batch_to_device$"), Kind.TRANSFER),
    (re.compile(rf"\.({'|'.join(BATCH_HOOKS)})$"), Kind.PREPARATION),
    (re.compile(r"\.(val_next|on_validation_model_zero_grad|validation_step)$"), Kind.VALIDATION),
    (re.compile(r"\[Callback\]"), Kind.CALLBACK),
)
_BARE_NODE = re.compile(r"(?!aten::).*(Backward\d*|AccumulateGrad|CopySlices|CopyBackwards)$")
_BOOKKEEPING = re.compile(
    r"Occupancy|EventQuery|StreamIsCapturing|StreamWaitEvent|LastError|DeviceGetAttribute"
)
_BLOCKING = re.compile(
    r"(cuda|hip|cu)((Stream|Event|Device|Ctx)Synchronize|Memcpy(WithStream|[DH]to[DH])?(_v2)?|Free(Host)?)"
)
ATTENTION_KERNEL = r"attention|flash_?(fwd|bwd|attn)|fmha|attn_(fwd|bwd)|_attn|_sdpa_"
_COMPILED_SHELL = re.compile(
    rf"Torch-Compiled Region|({NODE_PREFIX})?CompiledFunction(Backward)?$|## Call CompiledFxGraph"
    rf"|Pregraph bytecode|AOTDispatcher |{GRAPH_PREFIX}"
)
# The ranges that torch and we open, and that have no kind of their own.
_NOT_THE_USERS = re.compile(
    rf"{OUR_PREFIX}|(Distributed|FullySharded)?DataParallel\.|Optimizer\.\w+#|enumerate\(DataPipe\)#"
    r"|(aten|autograd|torch)::|TorchDynamo |## process_group:|graph_\d+_inductor_wrapper_call$"
    r"|fused_(all_gather_(scaled_)?matmul|(scaled_)?matmul_reduce_scatter)$"
)
# By library, or by the function's own name: template arguments and fused kernels name collectives too.
_COLLECTIVE_KERNEL = re.compile(
    r"(void )?(nccl|rccl|msccl|hccl|oneccl|(nv|roc)shmem|k?userbuffers_"
    r"|(deep_ep|dpsk::ep|hybrid_ep|pplx|mori)::|c10d::(symmetric_memory|nvshmem_extension|intra_node_comm)::"
    r"|(\w+::|\(anonymous namespace\)::)*(multimem|mnnvl)_"
    r"|(?!triton_|[^<]*(gemm|matmul|norm))[^<(]*(\(anonymous namespace\)[^<(]*)?"
    r"((?-i:(?<![A-Za-z])(all|ALL)|All)_?(reduce|gather|to_?all)|reduce_?scatter|cross_device_reduce))",
    re.IGNORECASE,
)


def escape(text: str) -> str:
    """Kineto writes text into JSON unescaped, and turns backslashes into slashes."""
    return quote(text, safe=" !#$&'()*+,/:;<=>?@[]^{|}", errors="replace")


def module_range(path: str) -> str:
    return MODULE_PREFIX + escape(path)


def graph_range(index: int) -> str:
    return f"{GRAPH_PREFIX}{index}"


def site_range(index: int) -> str:
    return f"{SITE_PREFIX}{index}"


def index_in(range_name: str) -> int:
    """Of a graph's or a site's range. -1 if it has none."""
    number = range_name.rpartition(" ")[2]
    return int(number) if number.isdecimal() and len(number) < 19 else -1


def classify(category: str, name: str) -> Kind:
    category = category.lower()
    if category in _GPU_CATEGORIES:
        return Kind.GPU
    if category in _RUNTIME_CATEGORIES:
        return Kind.RUNTIME
    if category == "trace":
        return Kind.RECORDING
    if category == "python_function":
        return Kind.TORCH_MODULE if name.startswith(TORCH_MODULE_PREFIX) else Kind.FRAME
    if category != "user_annotation" and category not in OPERATOR_CATEGORIES:
        return Kind.IGNORED
    for prefixes, kind in _KIND_BY_PREFIX:
        if name.startswith(prefixes):
            return kind
    if name.startswith(LIGHTNING_ACTION_PREFIX):
        return next((kind for pattern, kind in _LIGHTNING_ACTIONS if pattern.search(name)), Kind.IGNORED)
    if name.endswith("(dynamo_timed)"):
        return Kind.COMPILE
    return Kind.RANGE if category == "user_annotation" else Kind.OPERATOR


def is_unknown_category(category: str) -> bool:
    return classify(category, "") is Kind.IGNORED and category.lower() not in _SKIPPED_CATEGORIES


def module_of(kind: Kind, name: str) -> tuple[str, str]:
    """The module's name and, where the range tells it, its class."""
    if kind is Kind.MODULE:
        return unquote(name.removeprefix(MODULE_PREFIX)), ""
    if kind is Kind.TORCH_MODULE:
        torch_label = name.removeprefix(TORCH_MODULE_PREFIX)
        return torch_label, torch_label.rpartition("_")[0] or torch_label
    if name.startswith(LIGHTNING_ACTION_PREFIX):
        return ROOT, "LightningModule"
    class_path, _, path = name.removeprefix(LIGHTNING_MODULE_PREFIX).partition(": ")
    return without_wrappers(path), class_path.rpartition(".")[2]


def callback_of(name: str) -> tuple[CallbackKind, str]:
    """Whose range this is, by class."""
    if name.startswith(LOGGER_PREFIX):
        return "logger", unquote(name.removeprefix(LOGGER_PREFIX))
    if name.startswith(CALLBACK_PREFIX):
        return "callback", unquote(name.removeprefix(CALLBACK_PREFIX))
    # Lightning's are like "[Callback]main.<locals>.EMA{'decay': 0.9}.on_train_batch_end".
    state_key = name.partition("[Callback]")[2].rpartition(".")[0]
    return "callback", state_key.partition("{")[0].rpartition(".")[2] or state_key


def is_users_range(name: str) -> bool:
    """Of a range of `Kind.RANGE`."""
    return not _NOT_THE_USERS.match(name) and not is_compiled_shell(name)


COMPILED_SEGMENT = "_orig_mod"
WRAPPER_SEGMENTS = {COMPILED_SEGMENT, "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}


def without_wrappers(path: str) -> str:
    return ".".join(segment for segment in path.split(".") if segment not in WRAPPER_SEGMENTS)


def is_bare_node(name: str) -> bool:
    """Before torch 1.10, no `evaluate_function` range surrounded a backward node."""
    return _BARE_NODE.match(name) is not None


def is_bookkeeping(runtime_call: str) -> bool:
    """A call that neither launches work nor waits for it. Half of a trace's runtime calls can be such."""
    return _BOOKKEEPING.search(runtime_call) is not None


def library_of(name: str) -> str | None:
    """Whose code a range holds, if that is not the user's."""
    if name.startswith(LIBRARY_PREFIX):
        return name.removeprefix(LIBRARY_PREFIX)
    if name.startswith(_FSDP_HOOKS):
        return "FSDP"
    return "DDP" if name.startswith(_DDP_HOOKS) else None


def is_graph_launch(runtime_call: str) -> bool:
    return "GraphLaunch" in runtime_call


def copy_made_by(hip_call: str, kind: object) -> str | None:
    """The name of a copy between host and device. `kind` is the call's hipMemcpyKind."""
    if "HtoD" in hip_call or str(kind) == "1":
        return "Memcpy HtoD (Host -> Device)"
    if "DtoH" in hip_call or str(kind) == "2":
        return "Memcpy DtoH (Device -> Host)"
    return None


def is_blocking_call(runtime_call: str) -> bool:
    return _BLOCKING.fullmatch(runtime_call) is not None


def is_attention_kernel(name: str) -> bool:
    return re.search(ATTENTION_KERNEL, name.lower()) is not None


@lru_cache(maxsize=4096)
def is_collective_kernel(name: str) -> bool:
    return _COLLECTIVE_KERNEL.match(name) is not None


def is_compiled_region(name: str) -> bool:
    return name.startswith("Torch-Compiled Region") or name == "CompiledFunction"


def is_compiled_shell(name: str) -> bool:
    """One of the layers around compiled code. What runs inside counts as operators of their own."""
    return _COMPILED_SHELL.match(name) is not None
