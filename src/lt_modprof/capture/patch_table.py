"""Everything that we change in the user's process. `Patches` refuses what is not declared here.

A target that begins with `torch.` is a full path. Any other begins with the kind of object that is changed.
docs/production.md lists the same, and a test holds the two together.
"""

from dataclasses import dataclass
from enum import Enum, unique
from fnmatch import fnmatchcase
from typing import Literal

Lifetime = Literal["process", "run", "window"]  # the longest that it stays in place


@dataclass(frozen=True)
class Declaration:
    targets: tuple[str, ...]
    lifetime: Lifetime
    reason: str
    fallback: str  # what happens where a target is missing


@unique
class Patch(Enum):
    def covers(self, name: str) -> bool:
        """Whether one of its targets is an attribute of this name."""
        return any(fnmatchcase(name, target.rpartition(".")[2]) for target in self.value.targets)

    # What cannot be taken back.

    FORK_HOOK = Declaration(
        targets=("os.register_at_fork",),
        lifetime="process",
        reason="A forked child would hang or crash at its exit, once the profiler has been used.",
        fallback="A system without it does not fork.",
    )
    ALLOCATOR_OBSERVER = Declaration(
        targets=("torch._C._cuda_attach_out_of_memory_observer",),
        lifetime="process",
        reason="Backward runs in C++, so its traceback does not say where memory ran out.",
        fallback="Running out of memory in backward names no module.",
    )
    CANCELLED_WARM_UP = Declaration(
        targets=("torch.autograd.profiler._prepare_profiler", "torch.autograd.profiler.profile._start_trace"),
        lifetime="process",  # and only in one where the user has a profiler
        reason="A profiler whose warm-up a window has cancelled would crash when it starts.",
        fallback="A torch without them has no warm-up to cancel.",
    )
    WORKER_RANGES = Declaration(
        targets=("torch.profiler.record_function.__enter__", "torch.profiler.record_function.__exit__"),
        lifetime="process",  # a DataLoader worker's
        reason="The profiler cannot run in a worker, so the worker times the user's ranges itself.",
        fallback="A warning, and workers go unreported.",
    )
    WORKER_FETCHER = Declaration(
        targets=("torch.utils.data._DatasetKind.create_fetcher", "fetcher.fetch", "fetcher.collate_fn"),
        lifetime="process",  # a DataLoader worker's
        reason="Times a worker's items and collation.",
        fallback="Workers go unreported.",
    )

    # Lightning.

    TRAINER_PROFILER = Declaration(
        targets=("trainer.profiler",),
        lifetime="run",
        reason="Only the profiler hears of fetches, the step's parts and other callbacks' hooks.",
        fallback="It is public, and always there.",
    )
    LOGGER_METHODS = Declaration(
        targets=("logger.log_metrics", "logger.save", "logger.after_save_checkpoint"),
        lifetime="run",
        reason="No hook lies around a logger's work.",
        fallback="That time counts as other.",
    )
    MONITOR_CHECKS = Declaration(
        targets=(
            "EarlyStopping._run_early_stopping_check",
            "ModelCheckpoint._monitor_candidates",
            "ModelCheckpoint._save_topk_checkpoint",
        ),
        lifetime="run",
        reason="One that monitors a key of ours must act only on a new value, and on all ranks alike.",
        fallback="It reads the last value, as it does for any key.",
    )
    LIGHTNING_WAITS = Declaration(
        targets=(
            "_TrainingEpochLoop._broadcast_sigterm_tensor",
            "_LoggerConnector.log_metrics",
            "_ResultCollection.metrics",
        ),
        lifetime="window",
        reason="These wait for the GPU, and the user must not be told to mend that.",
        fallback="Their waits count as the user's.",
    )

    # Hugging Face.

    TRAINER_ENTRIES = Declaration(
        targets=("Trainer.train", "Trainer.evaluate", "Trainer.predict", "Trainer.evaluation_loop"),
        lifetime="process",  # from the first ModuleProfilerCallback on
        reason="Callbacks are not told which Trainer calls them, and hear of no exception.",
        fallback="A warning, and nothing is profiled.",
    )
    TRAINER_METHODS = Declaration(
        targets=(
            "trainer._run_epoch",
            "trainer.get_batch_samples",
            "trainer._prepare_input*",
            "trainer.training_step",
            "trainer.prediction_step",
            "trainer.compute_loss",
            "trainer.evaluation_loop",
            "trainer._save_checkpoint",
            "trainer.log",
            "accelerator.backward",
            "accelerator.clip_grad_norm_",
        ),
        lifetime="run",
        reason="Callbacks hear nothing of fetches, forward, backward or an evaluation's start.",
        fallback="That part of the step has no name.",
    )
    CALLBACK_HOOKS = Declaration(
        targets=("callback.on_*",),
        lifetime="run",
        reason="No hook lies around another callback's or a tracker's work.",
        fallback="That time counts as other.",
    )

    # Loops without a trainer.

    MODEL_MODES = Declaration(
        targets=("model.train",),
        lifetime="run",
        reason="A switch to evaluation mode shows that an evaluation begins, which is no part of a step.",
        fallback="It is public, and always there.",
    )
    PLAIN_LOOP_CALLS = Declaration(
        targets=("torch.save", "torch.distributed.destroy_process_group"),
        lifetime="run",
        reason="A checkpoint is no part of a step, and the ranks must exchange their last window in time.",
        fallback="A build of torch without the second has no other ranks.",
    )

    # Under `lt-modprof run`.

    NEW_MODULES = Declaration(
        targets=(
            "torch.nn.modules.module.register_module_module_registration_hook",
            "torch.nn.modules.module.register_module_parameter_registration_hook",
            "torch.nn.Module.__setstate__",
        ),
        lifetime="process",
        reason="The job names no model, so we look for it among the modules that it has made.",
        fallback="They are public, and always there.",
    )
    TRAINING_SIGNS = Declaration(
        targets=(
            "torch.autograd._engine_run_backward",
            "torch.optim.Optimizer.profile_hook_step",
            "torch.amp.GradScaler.step",
            "torch.compile",
            "os.register_at_fork",
            "torch.utils.data.DataLoader.__iter__",
        ),
        lifetime="process",
        reason="The job marks no steps, so we find them from these calls.",
        fallback="Without the first, each step of an optimizer is a batch.",
    )
    LAUNCHED_TRAINERS = Declaration(
        targets=tuple(
            f"Trainer.{name}" for name in ("fit", "validate", "test", "train", "evaluate", "predict")
        ),
        lifetime="process",
        reason="A Trainer gets our callback when it is called.",
        fallback="They are public, and always there.",
    )
    SCRIPT_EXIT = Declaration(
        targets=("sys.exit",),
        lifetime="run",
        reason="It tells which rank gave up, also where a pipe hides the exit status from the launcher.",
        fallback="It is public, and always there.",
    )

    # Optimizers and DataLoaders.

    OPTIMIZERS_IN_USE = Declaration(
        targets=("torch.optim.Optimizer.zero_grad", "torch.optim.optimizer.register_optimizer_step_pre_hook"),
        lifetime="run",
        reason="A plain loop does not name the optimizers whose state takes memory.",
        fallback="They are public, and always there.",
    )
    LOADER_FETCHES = Declaration(
        targets=("torch.utils.data.dataloader._BaseDataLoaderIter.__next__",),
        lifetime="run",
        reason="Without Lightning, nothing tells of the wait for a batch.",
        fallback="The wait for data is known in windows only.",
    )
    LOADER_WORKERS = Declaration(
        targets=("torch.utils.data.DataLoader.__iter__", "loader.worker_init_fn"),
        lifetime="run",
        reason="With dataloader_workers=True, has each new worker time itself.",
        fallback="They are public, and always there.",
    )

    # With several ranks.

    COLLECTIVES = Declaration(
        targets=(
            "ProcessGroup.*reduce*",
            "ProcessGroup.*gather*",
            "ProcessGroup.all*to*all*",
            "ProcessGroup.barrier",
            "ProcessGroup.broadcast",
            "ProcessGroup.scatter",
            "ProcessGroup.send",
            "ProcessGroup.recv*",
            "Work.wait",
            "Stream.wait_event",
            "torch.distributed._broadcast_coalesced",
            "torch.autograd._engine_run_backward",
        ),
        lifetime="run",
        reason="All ranks have the same step time. Only their waits for each other show which comes last.",
        fallback="That wait is not timed, and a straggler may be missed.",
    )
    COLLECTIONS = Declaration(
        targets=("gc.callbacks",),
        lifetime="run",
        reason="A rank that collects garbage holds up all others.",
        fallback="It is public, and always there.",
    )

    # torch.compile.

    COMPILE_CALLBACKS = Declaration(
        targets=(
            "torch._dynamo.callback.callback_handler.start_callbacks",
            "torch._dynamo.callback.callback_handler.end_callbacks",
        ),
        lifetime="run",
        reason="Times compilation, and takes a window's patches out of dynamo's sight meanwhile.",
        fallback="Where dynamo is not loaded, what it compiles in a window is compiled again after it.",
    )
    RECOMPILES = Declaration(
        targets=(
            "torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons",
            "torch._dynamo.utils.add_compilation_metrics_to_chromium",
        ),
        lifetime="run",
        reason="Notes the guard that failed, and what compiling again took.",
        fallback="No recompile is reported.",
    )
    CODE_GENERATION = Declaration(
        targets=(
            "torch._TorchCompileInductorWrapper.__call__",
            "torch._inductor.compile_fx._compile_fx_inner",
            "torch._inductor.pattern_matcher.Match.erase_nodes",
            "torch._inductor.scheduler.Scheduler.enter_context",
            "torch._inductor.codegen.wrapper.PythonWrapperCodegen.writeline",
            "torch._inductor.output_code.CompiledFxGraph.__init__",
            "torch._inductor.output_code.CompiledFxGraph.post_compile",
        ),
        lifetime="run",
        reason="Only while it compiles does Inductor know which modules a kernel serves.",
        fallback="A compiled region is one row.",
    )
    COMPILE_CACHE = Declaration(
        targets=(
            "torch._inductor.codecache.FxGraphCache._save_graph",
            "torch._inductor.codecache.FxGraphCache._lookup_graph",
            "torch._inductor.output_code.CompiledFxGraph.__setstate__",
        ),
        lifetime="run",
        reason="Stores with each new entry which modules its kernels serve, and passes over those without.",
        fallback="A region from such an entry is one row.",
    )
    GRAPH_CALLS = Declaration(
        targets=("torch._inductor.output_code.CompiledFxGraph.__call__", "generated_function.__code__"),
        lifetime="window",
        reason="Puts a range around each compiled graph, and around each call in it.",
        fallback="A compiled region is one row.",
    )
    EAGER_STANCE = Declaration(
        targets=("torch.compiler.set_stance",),
        lifetime="window",
        reason="With force_eager=True, compiled code runs uncompiled.",
        fallback="It is public, and always there.",
    )

    # Modules.

    MODULE_CALLS = Declaration(
        targets=("torch.nn.Module.__call__", "torch.nn.Module.__getattribute__"),
        lifetime="window",
        reason="Puts a range around each call. Hooks would be copied with a module, and cause recompiles.",
        fallback="They are public, and always there.",
    )
    METRIC_CALLS = Declaration(
        targets=("Metric.__getattribute__",),
        lifetime="window",
        reason="torchmetrics' update() and compute() do not go through __call__.",
        fallback="Every class has it.",
    )
    USER_RANGES = Declaration(
        targets=("torch.profiler.record_function.__enter__",),
        lifetime="window",
        reason="A range that is open when the profiler stops must be ended, or it can crash the process.",
        fallback="It is public, and always there.",
    )
    BACKWARD_START = Declaration(
        targets=("torch.autograd._engine_run_backward",),
        lifetime="window",
        reason="Autograd's graph shows which operators use the parameters of a module that is never called.",
        fallback="Those operators belong to the module that is running.",
    )
    PIPELINE_STAGES = Declaration(
        targets=("torch.distributed.pipelining.stage._PipelineStageBase.forward_one_chunk",),
        lifetime="window",
        reason="Tells which stages of a pipeline run in this process.",
        fallback="Only their different modules show that ranks are a pipeline's stages.",
    )

    # The profiler.

    OTHER_PROFILERS = Declaration(
        targets=(
            "torch.autograd.profiler.profile._prepare_trace",
            "torch.autograd.profiler.emit_nvtx.__enter__",
            "torch.autograd.profiler.emit_itt.__enter__",
        ),
        lifetime="window",
        reason="Two profilers at once crash the process, so ours gives way.",
        fallback="The window is skipped.",
    )
    PROFILERS_IN_USE = Declaration(
        targets=("torch.autograd.profiler.profile.__init__", "torch.profiler.profile.step"),
        lifetime="run",
        reason="torch does not tell whether the user's profiler is warming up.",
        fallback="They are public, and always there.",
    )
    GRAPH_CAPTURES = Declaration(
        targets=("torch.cuda.CUDAGraph.capture_end",),
        lifetime="run",
        reason="With a CUDA graph in the process, CUPTI must stay attached.",
        fallback="It is public, and always there.",
    )
    ROCM_GRAPHS = Declaration(
        targets=("torch.cuda.CUDAGraph.capture_begin", "torch.cuda.CUDAGraph.replay"),
        lifetime="window",
        reason="On ROCm 7.2.0, replaying a graph under the profiler can deadlock.",
        fallback="They are public, and always there.",
    )
    OWN_PROFILER = Declaration(
        targets=("torch.profiler.profiler._warn_once", "profiler.use_device"),
        lifetime="window",
        reason="Ours must not use up a warning that is given once, nor wait for a stuck GPU as it stops.",
        fallback="A torch without them does neither.",
    )
    RECORDING_SWITCH = Declaration(
        targets=("torch.autograd._enable_record_function",),
        lifetime="window",
        reason="Stops recording in the middle of a step whose events would fill the memory.",
        fallback="The window ends at the next module call.",
    )
    CUPTI_TEARDOWN = Declaration(
        targets=("os.environ.TEARDOWN_CUPTI",),
        lifetime="window",
        reason="Has Kineto detach CUPTI, which would slow every later launch.",
        fallback="CUPTI stays attached.",
    )
