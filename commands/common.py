"""What all commands share: options, and ending with one clear message."""

import functools
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from facemill.engines.launch import Launch
from facemill.errors import FacemillError
from facemill.evaluation.rates import FAR, far_name
from facemill.networks.pixels import Convention, PixelOptions
from facemill.settings import FIELDS, RENAMED, flag, kind
from facemill.terminal import printable

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)


class Output(click.Path):
    """A path that is checked before the work, and not after it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
            self.fail(f"cannot write to {nearest}", param, ctx)
        return path


OUTPUT_FILE, OUTPUT_FOLDER = Output(dir_okay=False), Output(file_okay=False)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def options(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


REPEATED = ("freeze", "callbacks")  # a second such flag adds to the first


def _joined(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) if values else None


def _setting_option(name: str) -> Decorator:
    field, wanted = FIELDS[name], kind(name)
    text = field.metadata["help"]
    if field.default not in (None, ()) and "implied" not in field.metadata:
        shown = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        text += f"  [default: {shown}]"
    if wanted is bool:
        opposite = flag(field.metadata.get("opposite", f"no_{name}"))
        return click.option(f"{flag(name)}/{opposite}", default=None, help=text)
    choices = [*field.metadata.get("choices", ()), field.metadata.get("own")]
    metavar = "|".join(filter(None, choices)) or {int: "N", float: "X", str: "TEXT"}.get(wanted, "A,B")
    if name in REPEATED:
        return click.option(flag(name), metavar=metavar, help=text, multiple=True, callback=_joined)
    return click.option(flag(name), metavar=metavar, help=text)


setting_options = options(*map(_setting_option, FIELDS))


def _image_size(_: Any, __: Any, value: str | None) -> tuple[int, ...] | None:
    sides = (value or "").replace("x", ",").split(",")
    if value and not (len(sides) <= 2 and all(side.isdecimal() and int(side) for side in sides)):
        raise click.BadParameter("must be height,width")
    return (int(sides[0]), int(sides[-1])) if value else None


def pixel_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """For wherever a MODEL goes. The command receives the three options as one PixelOptions, `pixels`."""

    @functools.wraps(function)
    def with_pixels(input_mean: str | None, input_std: str | None, bgr: bool | None, **others: Any) -> Any:
        return function(pixels=PixelOptions.parse(input_mean, input_std, bgr), **others)

    return options(*map(_setting_option, ("input_mean", "input_std", "bgr")))(with_pixels)


def echo_convention(convention: Convention) -> None:
    click.echo(f"Model input: {convention}")


model_option = click.option(
    "--model", required=True, help="prefix,epoch, a prefix, a run or step folder, or a model file."
)
size_option = click.option("--image-size", callback=_image_size, help="Height,width, if the model does not say.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
json_option = click.option("--json", "json_path", type=OUTPUT_FILE, help="Also write every figure to this file.")
engine_option = click.option("--engine", type=click.Choice(["auto", "mxnet", "torch"]), default="auto")
engine_options = options(
    engine_option,
    click.option("--device", type=click.Choice(["auto", "cpu", "gpu"]), default="auto"),
    click.option("--gpu", type=int, help="Which GPU, if there is one; below 0 means the CPU."),
    click.option("--precision", type=click.Choice(["fp32", "fp16", "bf16"]), default="fp32", show_default=True),
    click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True),
    size_option,
    pixel_options,
)
align_options = options(
    click.option("--align", is_flag=True, help="Find the face in each photo and align it."),
    click.option("--detector", type=FILE, help="YuNet's .onnx file; else it is fetched once from Hugging Face."),
)
resize_option = click.option("--resize", is_flag=True, help="Scale images of another size; they must be aligned.")
crop_options = options(align_options, resize_option)
depth_option = click.option("--person-depth", type=click.IntRange(1), help=FIELDS["person_depth"].metadata["help"])
far_option = click.option(
    "--far",
    type=click.FloatRange(1e-12, 0.5),
    help=f"The false accept rate of the threshold to deploy.  [default: {far_name(FAR)}]",
)
flip_option = click.option("--flip", is_flag=True, help="Add each image's mirror: a little better, half as fast.")


def _explain(error: BaseException) -> tuple[str, int]:
    """The message and the exit status."""
    if isinstance(error, click.NoSuchOption) and (new := RENAMED.get(error.option_name[2:].replace("-", "_"))):
        return f"error: {error.option_name} is called {flag(new)} here", 2
    if isinstance(error, click.ClickException):
        message = error.format_message()
        return message if message.startswith("Usage:") else f"error: {message}", 2
    if isinstance(error, FacemillError):
        return f"error: {printable(error)}", 1
    if isinstance(error, OSError) and error.filename:
        return f"error: {printable(error.filename)}: {error.strerror}", 1
    if isinstance(error, click.Abort | KeyboardInterrupt):
        return "interrupted", 130
    return "".join(traceback.format_exception(error)), 1


def _without_local_rank(arguments: list[str]) -> list[str]:
    """`python -m torch.distributed.launch` puts this flag first. The same number is in the environment."""
    return arguments[1:] if arguments and arguments[0].startswith(("--local-rank=", "--local_rank=")) else arguments


def run_command(command: click.Command) -> NoReturn:
    """Run a command. If it fails under a launcher, one rank speaks and the whole job ends."""
    logging.basicConfig(format="%(message)s")
    launch = Launch.detect()
    if launch.rank:
        logging.getLogger("facemill").setLevel(logging.ERROR)
    if launch.size == 1:  # end as on Ctrl-C, so that half-written output is removed
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(command.main(_without_local_rank(sys.argv[1:]), standalone_mode=False))
    except (Exception, KeyboardInterrupt) as error:
        message, status = _explain(error)
    # Most errors strike all ranks. The later ranks wait their turn, and the launcher ends them once one has left.
    time.sleep(min(4 + 3 * launch.rank, 30) if launch.rank else 0)
    sys.stdout.flush()
    print(f"rank {launch.rank}: {message}" if launch.rank else message, file=sys.stderr, flush=True)
    os._exit(status)  # a tidy exit would wait for collectives that no other rank will join, or for a read that hangs
