"""Callbacks that the tests add to real runs, as a user would."""

import errno
import os
import resource
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np

from facemill.callbacks import Callback


class RecordRanks(Callback):
    """Each rank's own weights at the end, and its centres at the start."""

    def start(self, run):
        centres = run.trainer.head.centres
        both = [centres.read(kind, centres.owned.start, centres.owned.stop) for kind in centres.kinds]
        np.save(run.folder / f"start-{run.step}-{run.world.rank}.npy", both)

    def finish(self, run):
        np.savez(run.folder / f"rank{run.world.rank}.npz", **run.trainer.backbone.weights())


class StopAt4(Callback):
    def after_step(self, run):
        if run.step == 3 and run.world.rank == run.world.size - 1:
            run.stop("the test")


class Counter(Callback):
    count = 0

    def after_step(self, run):
        self.count += 1
        run.metrics.put("counted", self.count)

    def state(self):
        return self.count

    def restore(self, state):
        self.count = state


class Failing(Callback):
    def after_step(self, run):
        if run.step == 2 and run.world.rank == run.world.size - 1:
            raise ZeroDivisionError("a user's mistake")


class Poison(Callback):
    """The last rank's embeddings are NaN in the steps listed in $POISON."""

    def start(self, run):
        backbone, poisoned = run.trainer.backbone, os.environ["POISON"].split(",")
        forward = backbone.forward
        if run.world.rank == run.world.size - 1:
            backbone.forward = lambda *given: forward(*given) * (np.nan if str(run.step + 1) in poisoned else 1)


class BreakVerification(Callback):
    """The last rank cannot build a network for verification at step 2."""

    def start(self, run):
        embedder = run.engine.embedder

        def failing(model):
            if run.step == 2 and run.world.rank == run.world.size - 1:
                raise MemoryError("no room to verify")
            return embedder(model)

        run.engine.embedder = failing


class FillDisk(Callback):
    """After step 3, rank 0 can write no file over 100 kB."""

    def after_step(self, run):
        if run.step == 3 and run.world.rank == 0:
            while not (run.folder / "model_average-0000.params").exists():
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


class RecordAlways(Callback):
    """Everything that a rank trains, as bytes, at the start and after each step."""

    def start(self, run):
        backbone, centres = run.trainer.backbone, run.trainer.head.centres
        held = [*backbone.weights().values(), *run.trainer.optimizer.slot("momentum").values()]
        held.append(np.array(run.trainer.head.rule.state().data))
        held += [centres.read(kind, centres.owned.start, centres.owned.stop) for kind in centres.kinds]
        (run.folder / f"state-{run.step}-{run.world.rank}").write_bytes(b"".join(each.tobytes() for each in held))

    after_step = start


class Verification(Counter):
    """With the name of a built-in callback."""


class Dashboard(Counter):
    pass


def on_last_rank(run):
    return run.world.rank == run.world.size - 1


class RunCommand(Callback):
    """Runs $COMMAND after step 3."""

    def after_step(self, run):
        if run.step == 3 and run.world.rank == 0:
            subprocess.run(os.environ["COMMAND"], shell=True, check=True)


class BreakReading(Callback):
    """After step 3 the last rank's reads fail or, with $HANG, take that many seconds."""

    def after_step(self, run):
        def read(index):
            time.sleep(float(os.environ.get("HANG", 0)))
            raise OSError(errno.ESTALE, "Stale file handle")

        if run.step == 3 and on_last_rank(run):
            run.dataset.read = read


class BreakStep(Callback):
    """The last rank runs out of memory in step 4, in the method of the trainer that $METHOD names."""

    def start(self, run):
        part, name = os.environ["METHOD"].split(".")
        method = getattr(getattr(run.trainer, part), name)

        def failing(*given, **more):
            if run.step == 3 and on_last_rank(run):
                raise MemoryError("no room for the step")
            return method(*given, **more)

        setattr(getattr(run.trainer, part), name, failing)


class SlowStep(Callback):
    def after_step(self, run):
        time.sleep(1 if run.step >= 3 else 0)


class RuinAt4(Callback):
    """The update of step 4 leaves weights at which every activation overflows."""

    def after_step(self, run):
        if run.step == 3:
            run.trainer.recipe = replace(run.recipe, backbone_lr=1e30)
        if run.step == 4:
            run.trainer.recipe = run.recipe


class LosesItsState(Counter):
    """From step 3 on, its state is no JSON data."""

    def state(self):
        return self.count if self.count < 3 else {self.count}


class KillAt7(Callback):
    def after_step(self, run):
        if run.step == 7 and on_last_rank(run):
            os.kill(os.getpid(), signal.SIGKILL)


class ImportsTorchLate(Callback):
    def after_step(self, run):
        import torch

        print("torch says", int(torch.ones(3).sum()))
