"""From data to a model file."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from uzaleat.compute import open_backend
from uzaleat.config_file import train_options
from uzaleat.corpora import source_of
from uzaleat.graph.plan import Backend
from uzaleat.modelfile import CheckpointWriter
from uzaleat.modelfile.run import Comparison
from uzaleat.monitor import Monitor
from uzaleat.options import Paths, TrainOptions
from uzaleat.system.stopwatch import Stopwatch
from uzaleat.training.callbacks import Callback
from uzaleat.training.callbacks.checkpoint import Checkpoints
from uzaleat.training.callbacks.comparison import BeforeAndAfter
from uzaleat.training.callbacks.progress import GpuAdvice, JsonLog, LossCurve, ProgressReport, Samples
from uzaleat.training.callbacks.reference import ReferenceScores
from uzaleat.training.callbacks.replay import Replay
from uzaleat.training.callbacks.stopping import UntilLearned
from uzaleat.training.callbacks.validation import BestWeights, Validator
from uzaleat.training.cluster.follower import Follower, OnlyWarnings, join
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.cluster.leader import Leader
from uzaleat.training.cluster.network import Network
from uzaleat.training.commands import repeat_command, repeat_paths
from uzaleat.training.loop import Trainer
from uzaleat.training.plan.announcement import announce
from uzaleat.training.plan.memory import warn_if_over
from uzaleat.training.plan.resuming import unfinished_precision
from uzaleat.training.plan.setup import Planner
from uzaleat.training.verdict import verdict_of

RANK_VARIABLES = "PMI_RANK", "OMPI_COMM_WORLD_RANK"  # MPICH's and Open MPI's


@dataclass(frozen=True)
class TrainResult:
    """Of the whole run, however often it was resumed."""

    steps: int
    tokens: int
    loss: float | None
    val_loss: float | None  # this and the next two are of the weights that `model` holds
    val_bits_per_byte: float | None
    val_accuracy: float | None  # on questions with options, pairs, thumbs or labelled texts
    tokens_per_s: float
    seconds: float
    parameters: int | None  # a plugin that keeps its own weights does not tell
    device: str
    gpu_calls: int  # these two count since the run was last resumed
    cpu_fallbacks: int
    objective: str  # the built-in one, such as "next", "masked", "choice", "dpo", "kto" or "classify"
    command: str  # that repeats it in a new file, from the weights that it began with
    model: str  # the file, wherever its folder now is
    best_step: int | None  # that the file's weights are from, if they are not the last
    stopped: str | None  # why it ended before its length was over
    verdict: str  # how it went, and what to try next
    ranks: int = 1
    bytes_sent: int = 0  # by rank 0, in its steps since the run was last resumed
    rank: int = 0  # of the process that has this result
    val_metrics: dict[str, float] = field(default_factory=dict)  # the objective's others, such as reward_accuracy
    learned: bool | None = None  # whether it would write the answers of a small set of dialogues
    comparison: Comparison | None = None  # of a fine-tuned model with the one that the run began with


def train(
    data: Paths = (), *, monitor: Monitor | None = None, began: float | None = None, **options: Any
) -> TrainResult:
    """Trains the model in the file `model`, or resumes it. The options are the flags of `uzaleat train`.

    `time` counts from `began`, a reading of `time.monotonic`; by default, from this call.
    Ctrl-C saves the run and then raises KeyboardInterrupt.
    """
    began = time.monotonic() if began is None else began
    asked, monitor = train_options({"data": data, **options}), monitor or Monitor()
    if asked.cluster:
        return _in_cluster(asked, monitor, began)
    if "1" in map(os.environ.get, RANK_VARIABLES):
        monitor.warning("mpiexec has started several ranks, and each trains alone; add --cluster to join them")
    return _run(asked, None, ProcessGroup(), monitor, began)


def _in_cluster(asked: TrainOptions, monitor: Monitor, began: float) -> TrainResult:
    network = Network()
    monitor = OnlyWarnings(monitor, network) if network.rank else monitor
    asked, backend = join(network, asked, monitor)
    if network.rank:
        theirs: TrainResult = Follower(network, asked, backend, monitor).follow()
        return replace(theirs, rank=network.rank)
    leader = Leader(network, asked.sync_every or 1, monitor)
    try:
        result = _run(asked, backend, leader, monitor, began)
    except BaseException as failure:
        leader.end(failure=failure)
        raise
    leader.end(result)
    return result


def _run(
    asked: TrainOptions, backend: Backend | None, group: ProcessGroup, monitor: Monitor, began: float
) -> TrainResult:
    (source := source_of(asked.data, asked)).download(monitor)
    source.find()  # a missing file is named before anything is made
    if len((path := asked.model_path).parts) == 2 and not (
        path.is_absolute() or path.suffix == ".uleat" or path.parent.exists() or asked.from_
    ):
        monitor.warning(f"--model is the file to write, so {path} starts from nothing; for one on the hub, use --from")
    with Stopwatch(began) as stopwatch, CheckpointWriter(asked.model_path) as writer, ExitStack() as stack:
        backend = backend or open_backend(asked, monitor, True, unfinished_precision(asked))
        planner = Planner(asked, backend, monitor, stack, group=group)
        planner.load(plan := planner.plan())
        announce(plan, asked, monitor)
        header, runtime, run = plan.header, plan.runtime, plan.run
        group.begin(header, runtime, plan.objective.task, writer)
        trainer = Trainer(plan, group, monitor, writer, stopwatch)
        best = BestWeights(trainer)
        built_in = [
            JsonLog(),
            GpuAdvice(),
            LossCurve(),
            ReferenceScores(),
            Replay(),
            Validator(best),
            UntilLearned(trainer, best),
            BeforeAndAfter(trainer, best),
            Samples(),
            ProgressReport(),
        ]
        others = [one.build(Callback) for one in run.config.callbacks]
        others += [one for one in asked.callback if isinstance(one, Callback)]
        trainer.train([*built_in, Checkpoints(trainer, best)], others)
    warn_if_over(asked, plan.peak_mb, monitor)
    if run.config.warmup >= max(run.step, 2) and not run.stopped:
        monitor.warning(f"--warmup {run.config.warmup:g} lasted the whole run, so the learning rate only rose")
    if run.has_diverged(header.sizes.vocab):
        monitor.warning(
            f"the loss has ended far above that of blind guessing; "
            f"train a new --model with a lower --lr than {run.config.lr:g}"
        )
    validation = run.validation
    return TrainResult(
        steps=run.step,
        tokens=run.tokens,
        loss=run.loss,
        val_loss=validation.get("loss"),
        val_bits_per_byte=validation.get("bits_per_byte"),
        val_accuracy=validation.get("accuracy"),
        tokens_per_s=run.tokens_per_s,
        seconds=run.seconds,
        parameters=header.parameters,
        device=run.device,
        gpu_calls=backend.gpu_calls + runtime.metrics.gpu_calls,
        cpu_fallbacks=backend.cpu_fallbacks + runtime.metrics.cpu_fallbacks,
        objective=plan.objective.task,
        command=repeat_command(run, next(repeat_paths(writer.shown))),
        model=str(writer.shown),
        best_step=run.chosen.step if run.chosen else None,
        stopped=run.stopped,
        verdict=verdict_of(run, header.sizes.vocab).text,
        ranks=group.ranks,
        bytes_sent=group.bytes_sent,
        val_metrics=validation.get("metrics", {}),
        learned=run.learned,
        comparison=run.comparison,
    )
