"""The metric store as text: log lines, a progress bar, metrics.jsonl and result.log."""

import json
import logging
import math
import time
from datetime import timedelta
from pathlib import Path

from facemill.terminal import progress
from facemill.training.run import Callback, Run
from facemill.training.text_log import log_lines, rewind

log = logging.getLogger(__name__)


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


class LogLines(Callback):
    """InsightFace's `Iter:` line with more fields after the loss, and a bar on a terminal."""

    def start(self, run: Run) -> None:
        self.bar = progress(what="training", unit="step", total=run.last_step, initial=run.step)

    def after_step(self, run: Run) -> None:
        self.bar.update()
        row = dict.fromkeys(("loss", "loss_without_margin", "accuracy", "gradient_norm"), math.nan) | run.metrics.row
        if "speed" in row:
            log.info(
                "Iter:%d Rank:%.2f it/sec Total:%.2f it/sec [%d][loss]:%.2f acc:%.3f lr:%.3g grad:%.3g eta:%s "
                "mem:%.1fGB queue:%d wait:%.0f%% no-margin:%.2f",
                run.step,
                row["speed_per_rank"],
                row["speed"],
                run.epoch,
                row["loss"],
                row["accuracy"],
                row["lr"],
                row["gradient_norm"],
                timedelta(seconds=round(row["eta_seconds"])),
                row["peak_memory_gb"],
                row["loader_queue"],
                100 * row["data_wait_share"],
                row["loss_without_margin"],
            )
            self.bar.set_postfix(loss=f"{row['loss']:.2f}", refresh=False)

    def finish(self, run: Run) -> None:
        self.bar.close()


class JsonLines(Callback):
    """One object for each step at which anything was put into the store."""

    def start(self, run: Run) -> None:
        self.path = run.folder / "metrics.jsonl"
        rewind(self.path, run.step, self._step)

    @staticmethod
    def _step(line: str) -> float:
        try:
            return float(json.loads(line)["step"])
        except (ValueError, OverflowError, KeyError, TypeError, RecursionError):
            return math.inf  # what a crash left of a line

    def after_step(self, run: Run) -> None:
        if run.metrics.row:
            figures = {name: value if math.isfinite(value) else None for name, value in run.metrics.row.items()}
            place = {"step": run.step, "epoch": run.epoch, "images": run.seen, "time": round(time.time(), 3)}
            _append(self.path, json.dumps(place | {"loss": run.metrics.medians().get("loss")} | figures) + "\n")


class EpochRows(Callback):
    """result.log: the means of each epoch, and the latest of the other figures."""

    SHOWN = ("speed", "peak_memory_gb", "loader_queue", "data_wait_share", "eta_seconds")

    def start(self, run: Run) -> None:
        self.path = run.folder / "result.log"
        rewind(self.path, run.step)

    def after_step(self, run: Run) -> None:
        if run.progress.epoch_ended or run.finished:
            latest = {k: v for k, v in run.metrics.latest.items() if k in self.SHOWN or k.endswith("/accuracy_flip")}
            figures = run.metrics.take_means() | {"lr": run.rate} | latest
            fields = " ".join(f"{name}:{value:.5g}" for name, value in figures.items())
            record = logging.makeLogRecord({"msg": f"Epoch:{run.epoch} Iter:{run.step} {fields}"})
            _append(self.path, log_lines(0, record))
