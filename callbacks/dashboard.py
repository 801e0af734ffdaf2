"""The metric store as TensorBoard event files, with a ready layout."""

import re
import struct
import time
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from facemill.imports import hiding
from facemill.training.run import Callback, Run

with hiding("torch"):  # tensorboardX would load it into an MXNet job, and before the threads are set
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter
    from tensorboardX.summary import Summary, custom_scalars

SUFFIX = ".facemill"


def _layout(sets: list[str]) -> dict[str, dict[str, Any]]:
    def chart(*tags: str) -> list[Any]:
        return ["Multiline", [f"^{re.escape(tag)}$" for tag in tags]]

    def each_set(*figures: str) -> list[Any]:
        return chart(*(f"{name}/{figure}" for name in sets for figure in figures))

    verification = {"Accuracy-Flip": each_set("accuracy_flip", "accuracy_highest"), "XNorm": each_set("xnorm")}
    return {
        **({"Verification": verification} if sets else {}),
        "Training": {
            "Loss": chart("loss", "loss_without_margin"),
            "Accuracy": chart("accuracy"),
            "Learning rate": chart("lr"),
            "Gradient norm": chart("gradient_norm"),
        },
        "Speed": {
            "Images per second": chart("speed", "speed_per_rank"),
            "Share of time waiting for data": chart("data_wait_share"),
            "Batches ready": chart("loader_queue"),
            "Peak memory (GB)": chart("peak_memory_gb"),
        },
    }


def _rewind(path: Path, step: int) -> None:
    """Cut an event file at its first event after `step`. A record is a length, a checksum, an Event, a checksum."""
    data, end = path.read_bytes(), 0
    while end + 12 <= len(data):
        after = end + 16 + struct.unpack_from("<Q", data, end)[0]
        try:
            if not end + 16 < after <= len(data) or Event.FromString(data[end + 12 : after - 4]).step > (step or -1):
                break
        except DecodeError:
            break
        end = after
    with path.open("r+b") as file:
        file.truncate(end)


class Dashboard(Callback):
    """Writes each event at once, so what a checkpoint covers is on the disk before the checkpoint is."""

    def start(self, run: Run) -> None:
        folder = run.folder / "log_tensorboard"
        folder.mkdir(exist_ok=True)
        earlier = sorted(folder.glob(f"*{SUFFIX}"))
        for path in earlier:
            _rewind(path, run.step)
        self.file = RecordWriter(str(folder / f"events.out.tfevents.{int(time.time())}.{len(earlier):04d}{SUFFIX}"))
        self._write(0, file_version="brain.Event:2")
        if run.resumed:  # tells a TensorBoard that is already open to forget the later steps
            self._write(run.step + 1, session_log=SessionLog(status=SessionLog.START))
        else:
            self._write(0, summary=custom_scalars(_layout(list(run.validation))))
            self.after_step(run)

    def _write(self, step: int, **content: Any) -> None:
        self.file.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self.file.flush()

    def after_step(self, run: Run) -> None:
        if run.metrics.row:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in run.metrics.row.items()]
            self._write(run.step, summary=Summary(value=values))

    def finish(self, run: Run) -> None:
        self.file.close()
