"""Speed and training statistics."""

import resource

from facemill.training.run import Callback, Run

JUDGE_EVERY = 500  # steps between looks at whether the run is learning


class Statistics(Callback):
    """Puts the step's figures into the metric store, every `log_every` steps, and says if the run is not learning."""

    def start(self, run: Run) -> None:
        self._mark(run)

    def _mark(self, run: Run) -> None:
        self.seen, self.busy, self.waited = run.seen, run.stepper.busy, run.loader.waited

    def after_step(self, run: Run) -> None:
        if run.every(run.settings.log_every):
            self._put(run)
        if run.finished or (run.every(JUDGE_EVERY) and run.epoch >= 2):  # before that, many classes are still unmet
            run.stepper.settle()
            classes = len(run.dataset.classes)
            sampled = max(classes * run.trainer.sampler.ratio, min(classes, run.recipe.batch))
            run.health.warn_if_not_learning(run.step, sampled)

    def _put(self, run: Run) -> None:
        seconds = run.stepper.busy - self.busy
        speed = (run.seen - self.seen) / seconds
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        figures = run.metrics.medians() | {
            "lr": run.rate,
            "speed": speed,
            "speed_per_rank": speed / run.world.size,
            "eta_seconds": max(0, run.recipe.total - run.seen) / speed,
            "peak_memory_gb": (run.engine.peak_gpu_memory() or host) / 1e9,
            "loader_queue": run.loader.depth,
            "data_wait_share": (run.loader.waited - self.waited) / seconds,
        }
        for name, value in figures.items():
            run.metrics.put(name, value)
        self._mark(run)
