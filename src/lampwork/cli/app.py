"""The command's arguments and exit status. torch is imported only by a subcommand that needs it."""

import contextlib
import enum
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from lampwork.cli import terminal
from lampwork.cli.terminal import Announce, BadInput, Outcome
from lampwork.packaging.container import ONLY_FUNCTION, checked_path
from lampwork.support import config
from lampwork.support.errors import LampworkError
from lampwork.support.version import VERSION
from lampwork.targets.cpu.instruction_sets import choose_instruction_set

if TYPE_CHECKING:
    from lampwork.cli.models import Model


class _Commands(TyperGroup):
    """Bad usage gets one sentence, as bad input does."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _usage_in_a_sentence():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        with _usage_in_a_sentence():
            return super().invoke(ctx)


@contextlib.contextmanager
def _usage_in_a_sentence() -> Iterator[None]:
    try:
        yield
    except typer.TyperException as error:
        terminal.refuse(" ".join(error.format_message().split()))


def _checked(check: Callable[[Any], object]) -> Callable[[Any], Any]:
    """A callback, so that a bad value is refused before any long work."""

    def callback(value: Any) -> Any:
        try:
            if value is not None:
                check(value)
        except ValueError as error:
            terminal.refuse(str(error))
        return value

    return callback


def _has_a_folder(path: Path) -> Path:
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent} to write {path.name} in")
    return path


def _destination(*names: str, help: str, check: Callable[[Path], object] = _has_a_folder) -> Any:
    return Option(*names, dir_okay=False, callback=_checked(check), help=help)


_MODEL_HELP = "A Hugging Face id or folder, a torch.export .pt2 file, or file.py:function returning (model, args)."
ModelName = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
PackagePath = Annotated[Path, Argument(metavar="PACKAGE", callback=_checked(checked_path), help="A .lwp file.")]
AsJson = Annotated[bool, Option("--json", help="Print the outcome as JSON.")]
Settings = Annotated[
    list[str] | None, Option("--option", metavar="NAME=VALUE", help="An option of lw.compile, such as freeze=true.")
]
Tolerance = Annotated[
    float | None, Option(min=0, help="The difference from eager that passes, over a tensor's largest magnitude.")
]
Threads = Annotated[int | None, Option(min=1, max=4096, help="By default, one for each core.")]
Fullgraph = Annotated[bool, Option("--fullgraph", help="Make a graph break an error.")]
DynamicOption = Annotated[bool, Option("--dynamic", help="Compile for inputs of every size.")]

app = typer.Typer(cls=_Commands, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def main(ctx: typer.Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Lampwork compiles PyTorch models. Start with `lampwork demo`.

    The exit status is 0, 1 for a failed check, or 2 for bad usage or input.
    """
    if version or ctx.invoked_subcommand is None:
        typer.echo(f"lampwork {VERSION}" if version else ctx.get_help())
        raise typer.Exit(0 if version else terminal.BAD_INPUT)


@app.command()
def demo(settings: Settings = None, as_json: AsJson = False) -> None:
    """Compile a small built-in transformer, and time it beside eager."""
    with _subcommand(settings, as_json) as (announce, finish):
        from lampwork.cli.demo import demo

        finish(demo(announce))


@app.command()
def bench(
    model: ModelName,
    inductor: Annotated[bool, Option("--inductor", help="Time torch.compile too.")] = False,
    kernels: Annotated[bool, Option("--kernels", help="Time each kernel.")] = False,
    threads: Threads = None,
    fullgraph: Fullgraph = False,
    dynamic: DynamicOption = False,
    tolerance: Tolerance = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model, compare it with eager, and time both."""
    with _subcommand(settings, as_json) as (announce, finish):
        from lampwork.cli.bench import bench

        opened, how = _open(announce, model, threads), _compile_arguments(fullgraph, dynamic)
        finish(bench(announce, opened.call, opened.eager, how, tolerance=tolerance, inductor=inductor, kernels=kernels))


@app.command()
def check(model: ModelName, tolerance: Tolerance = None, settings: Settings = None, as_json: AsJson = False) -> None:
    """Run the test kit's five checks on a model.

    They are: one graph, repeated blocks, group offload, dynamic sizes, and a package. Each compares with eager.
    """
    with _subcommand(settings, as_json) as (announce, finish):
        from lampwork.cli.examine import check

        finish(check(announce, _open(announce, model), tolerance))


@app.command()
def explain(
    model: ModelName,
    html: Annotated[Path | None, _destination(help="Also write the full report, as one HTML file.")] = None,
    bisect: Annotated[bool, Option("--bisect", help="If the result differs from eager's, find where.")] = False,
    fullgraph: Fullgraph = False,
    dynamic: DynamicOption = False,
    tolerance: Tolerance = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show graph breaks, recompiles and what is left to torch."""
    with _subcommand(settings, as_json) as (announce, finish):
        from lampwork.cli.examine import explain

        finish(
            explain(announce, _open(announce, model), _compile_arguments(fullgraph, dynamic), html, bisect, tolerance)
        )


class WeightFormat(str, enum.Enum):
    int8 = "int8"
    int4 = "int4"


GeneratorName = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face id or folder, or a generator's .lwp file.")
]
Quantize = Annotated[WeightFormat | None, Option(help="What to quantize the weights to.")]
MaxLength = Annotated[int | None, Option(min=2, help="The most tokens of a prompt and its reply.")]
CacheTokens = Annotated[int | None, Option(min=2, help="The most tokens of all sequences together.")]


@app.command()
def accuracy(
    model: ModelName,
    format: Annotated[WeightFormat, Option(help="What to quantize to.")] = WeightFormat.int8,
    inputs: Annotated[str | None, Option(metavar="FILE.py:FUNCTION", help="Returns the calls to measure on.")] = None,
    calibration: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="Returns calls to calibrate with.")
    ] = None,
    keep_float: Annotated[list[str] | None, Option(metavar="PATTERN", help="Modules to leave as they are.")] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show what quantizing costs, in all and layer by layer."""
    with _subcommand(settings, as_json) as (announce, finish):
        from lampwork.cli.accuracy import accuracy

        finish(accuracy(announce, _open(announce, model), format.value, inputs, calibration, keep_float or ()))


@app.command()
def export(
    model: ModelName,
    output: Annotated[
        Path | None,
        _destination(
            "--output",
            "-o",
            help="The .lwp file. By default a new one here, named after the model.",
            check=lambda path: _has_a_folder(checked_path(path)),
        ),
    ] = None,
    target: Annotated[list[str] | None, Option(help="An instruction set to build for. By default all.")] = None,
    static: Annotated[bool, Option("--static", help="Fix a Hugging Face model's batch and lengths.")] = False,
    generate: Annotated[bool, Option("--generate", help="Write a generator, for `chat` and `serve`.")] = False,
    quantize: Quantize = None,
    max_length: MaxLength = None,
    cache_tokens: CacheTokens = None,
    tolerance: Tolerance = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as one file, and compare that with eager."""
    settings = [*(settings or ()), *([f"quantize={quantize.value}"] if quantize else ())]
    with _subcommand(settings, as_json) as (announce, finish):
        if generate:
            from lampwork.cli import generation

            finish(
                generation.export(
                    announce, model, output, target or (), max_length=max_length, cache_tokens=cache_tokens
                )
            )
        elif max_length or cache_tokens:
            raise BadInput("--max-length and --cache-tokens go with --generate")
        else:
            from lampwork.cli.exporting import export

            finish(export(announce, _open(announce, model), output, target or (), static, tolerance))


@app.command()
def chat(
    model: GeneratorName,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens of a reply.")] = 1024,
    temperature: Annotated[float | None, Option(min=0, help="By default the model's. 0 is greedy.")] = None,
    seed: int | None = None,
    quantize: Quantize = None,
    max_length: MaxLength = None,
    threads: Threads = None,
    settings: Settings = None,
) -> None:
    """Talk to a model, a line at a time."""
    from lampwork.cli import generation

    with _with_options(settings):
        with terminal.working() as announce:
            opened = generation.open_generator(
                announce, model, threads, quantize=quantize and quantize.value, max_length=max_length
            )
        generation.chat(opened, system, {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed})


@app.command()
def serve(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Hugging Face ids or folders, or generators' .lwp files.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="LAMPWORK_API_KEY", help="What clients must send as their key.")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="How many requests may wait. The next gets 429.")] = 256,
    quantize: Quantize = None,
    max_length: MaxLength = None,
    cache_tokens: CacheTokens = None,
    threads: Threads = None,
    settings: Settings = None,
) -> None:
    """Serve models over HTTP, with OpenAI's routes."""
    from lampwork.cli import generation

    how = {"quantize": quantize and quantize.value, "max_length": max_length, "cache_tokens": cache_tokens}
    if not api_key and (api_key is not None or "LAMPWORK_API_KEY" in os.environ):  # it must not leave the server open
        terminal.refuse("the API key is empty")
    with _with_options(settings), generation.listen(host, port) as listener:
        with terminal.working() as announce:
            opened = [generation.open_to_serve(announce, name, threads, max_queue, **how) for name in models]
        generation.serve(opened, listener, api_key)


@app.command()
def run(
    package: PackagePath,
    inputs: Annotated[
        list[str] | None,
        Argument(help=".npy files, in order or as NAME=FILE; or .npz or .safetensors files of named arrays."),
    ] = None,
    output: Annotated[Path | None, _destination("--output", "-o", help="A .npy, .npz or .safetensors file.")] = None,
    scripts: Annotated[list[Path] | None, Option("--import", help="A .py file that registers operators.")] = None,
    function: Annotated[str, Option(help="Which one, if the package has several.")] = ONLY_FUNCTION,
    threads: Threads = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Run a package on arrays from files."""
    with _subcommand(settings, as_json) as (announce, finish):
        from lampwork.cli.packages import run

        finish(run(announce, package, inputs or (), output, scripts or (), threads, function))


@app.command()
def inspect(package: PackagePath, as_json: AsJson = False) -> None:
    """Describe and verify a package, without loading its code."""
    with _subcommand(None, as_json, runs_code=False) as (_, finish):
        from lampwork.cli.packages import inspect

        finish(inspect(package))


@app.command()
def profile(
    job_id: Annotated[str | None, Argument(help="By default, LAMPWORK_JOB_ID.")] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show which sizes a job has seen vary."""
    with _subcommand(settings, as_json, runs_code=False) as (_, finish):
        from lampwork.cli.stored import profile

        finish(profile(job_id))


class CacheAction(str, enum.Enum):
    show = "show"
    clear = "clear"


@app.command()
def cache(
    action: Annotated[CacheAction, Argument(help="`clear` removes compiled code.")] = CacheAction.show,
    profiles: Annotated[bool, Option("--profiles", help="Clear the shape profiles too.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show or clear the disk cache."""
    with _subcommand(settings, as_json, runs_code=False) as (_, finish):
        from lampwork.cli.stored import cache

        finish(cache(action is CacheAction.clear, profiles))


@app.command()
def doctor(settings: Settings = None, as_json: AsJson = False) -> None:
    """Check the compiler, CPU, torch, cache, Redis and attention."""
    with _subcommand(settings, as_json, runs_code=False) as (announce, finish):
        from lampwork.cli.doctor import doctor

        finish(doctor(announce))


@contextlib.contextmanager
def _subcommand(
    settings: list[str] | None, as_json: bool, runs_code: bool = True
) -> Iterator[tuple[Announce, Callable[[Outcome], None]]]:
    """Runs the block under the options, with a display of progress, and then shows its outcome."""
    outcomes: list[Outcome] = []
    with _with_options(settings, runs_code), terminal.working() as announce:
        yield announce, outcomes.append
    (outcome,) = outcomes
    terminal.show(outcome, as_json)
    if not outcome.passed:
        raise typer.Exit(terminal.FAILED_CHECK)


@contextlib.contextmanager
def _with_options(settings: list[str] | None, runs_code: bool = True) -> Iterator[None]:
    """Bad input ends the command with one sentence."""
    try:
        with config.options(**_parsed(settings or [], runs_code)):
            yield
    except (BadInput, LampworkError) as error:
        terminal.refuse(str(error))
    except OSError as error:
        terminal.refuse(f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error))


def _parsed(settings: list[str], runs_code: bool) -> dict[str, str]:
    chosen = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if name in ("fullgraph", "dynamic"):
            raise BadInput(f"{name} has a flag of its own, --{name}")
        if not equals:
            raise BadInput("--option takes NAME=VALUE, such as freeze=true")
        chosen[name] = value
    try:
        resolved = config.resolve(**chosen)
        if runs_code:
            choose_instruction_set(resolved.cpu_target)
    except (TypeError, ValueError) as error:
        raise BadInput(str(error)) from None
    return chosen


def _compile_arguments(fullgraph: bool, dynamic: bool) -> dict[str, bool | None]:
    """Without `--dynamic` a size may still become dynamic, which False would forbid."""
    return {"fullgraph": fullgraph, "dynamic": dynamic or None}


def _open(announce: Announce, name: str, threads: int | None = None) -> "Model":
    announce(f"Loading {name}")
    from lampwork.cli.models import open_model

    return open_model(name, threads)
