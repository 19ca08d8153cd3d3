"""The `compiled-grad` command. Each command imports its work when it runs, so that help answers at once."""

from pathlib import Path
from typing import Annotated, Literal, get_args

import typer

from .errors import reported

app = typer.Typer(
    help="""Check, differentiate, compile and run tensor graphs.

    SOURCE is a .cg file, - for standard input, or model.py:function with an --input for each argument.
    The exit status is 0 on success, 1 for a fault in the program or a file, and 2 for one in the command.""",
    epilog="Example: compiled-grad run model.cg -i '2xf32=1 2' -i weights.npy",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SOURCE = "A .cg file, - for standard input, or model.py:function"
_INPUT = (
    "An argument: a literal such as '2x2xf32=1 2 3 4', or a .npy, .npz or .safetensors file. Repeat for each."
)
TargetName = Literal["cpu", "vulkan", "cuda"]
_TARGETS = get_args(TargetName)
_EXPORTED = (*_TARGETS, "hip", "metal")

Source = Annotated[str, typer.Argument(help=f"{_SOURCE}.", metavar="SOURCE")]
Runnable = Annotated[str, typer.Argument(help=f"{_SOURCE}; or a .vmfb module.", metavar="SOURCE")]
Inputs = Annotated[list[str] | None, typer.Option("--input", "-i", help=_INPUT, metavar="VALUE")]
Wrt = Annotated[
    list[str] | None,
    typer.Option(
        help="An argument to differentiate by. Repeat for each. [default: the parameters, or else all]",
        metavar="NAME",
    ),
]
Target = Annotated[TargetName | None, typer.Option(help="[default: cpu, or a module's first]")]
FunctionName = Annotated[str | None, typer.Option(help="Which of a module's functions.", metavar="NAME")]
StateFile = Annotated[Path | None, typer.Option(help="A safetensors file with the state to start from.")]
TextFile = Annotated[Path | None, typer.Option("--output", "-o", help="Write to a file instead of stdout.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _show(text: str, path: Path | None = None) -> None:
    data = (text.rstrip("\n") + "\n").encode()  # as a graph must be, though a pipe on Windows is not UTF-8
    if path is None:
        typer.echo(data, nl=False)
    else:
        from ..files.atomic import write_whole

        write_whole(path, data)


@app.command(epilog="Example: compiled-grad check model.py:loss -i 8x4xf32 -i 8xi64")
@reported
def check(source: Source, inputs: Inputs = None) -> None:
    """Parse or trace a program, and print its signature."""
    from .sources import load

    _show(load(source, inputs or []).signature())


@app.command(epilog="Example: compiled-grad grad model.cg --wrt w")
@reported
def grad(source: Source, inputs: Inputs = None, wrt: Wrt = None, output: TextFile = None) -> None:
    """Print the forward and backward graphs, and their guards."""
    from .sources import load
    from .stages import format_pair

    _show(format_pair(load(source, inputs or [], wrt or []).pair()), output)


@app.command(epilog="Example: compiled-grad explain model.cg --picture model.svg")
@reported
def explain(
    source: Source,
    inputs: Inputs = None,
    wrt: Wrt = None,
    json: Json = False,
    picture: Annotated[
        Path | None,
        typer.Option(help="Also draw the graph: as .dot, or with Graphviz as .svg, .png or .pdf."),
    ] = None,
) -> None:
    """Report saved values, aliases, copies and guards."""
    from .findings import as_json
    from .pictures import draw
    from .sources import load

    program = load(source, inputs or [], wrt or [])
    findings = program.findings()
    if picture:
        draw(program.graph, picture)
    _show(as_json(findings) if json else str(findings))


@app.command(epilog="Example: compiled-grad opt model.cg --pass expand --pass simplify")
@reported
def opt(
    source: Source,
    inputs: Inputs = None,
    passes: Annotated[
        list[str] | None,
        typer.Option("--pass", "-p", help="A pass to run. Repeat for each. [default: all]", metavar="NAME"),
    ] = None,
    print_after_all: Annotated[
        bool, typer.Option("--print-after-all", help="Print after each pass.")
    ] = False,
    mlir: Annotated[bool, typer.Option("--mlir", help="End with the MLIR that IREE is given.")] = False,
    target: Target = None,
    output: TextFile = None,
) -> None:
    """Run passes on a graph, and print the result."""
    if mlir and passes:
        raise typer.BadParameter("MLIR is emitted after all passes, so leave out --pass", param_hint="--mlir")
    from .sources import load
    from .stages import format_stages

    texts = format_stages(
        load(source, inputs or []).graph, passes or [], target or "cpu", mlir, print_after_all
    )
    _show(texts, output)


@app.command(
    epilog="Example: compiled-grad compile model.cg -o model.vmfb --target cpu --target vulkan --grad"
)
@reported
def compile(
    source: Runnable,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The module to write, or a library's folder.")
    ],
    inputs: Inputs = None,
    emit: Annotated[
        Literal["vmfb", "c", "wasm"],
        typer.Option(help="A module for IREE's runtime, a C library, or WebAssembly with an ES module."),
    ] = "vmfb",
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeat it, or use commas, for several. [default: cpu]", metavar="|".join(_EXPORTED)
        ),
    ] = None,
    cpu: Annotated[str, typer.Option(help="portable, host, or a CPU's name.", metavar="NAME")] = "portable",
    grad: Annotated[bool, typer.Option("--grad", help="Add a backward function.")] = False,
    wrt: Wrt = None,
    weights: Annotated[Path | None, typer.Option(help="Keep the state in this .safetensors file.")] = None,
    system: Annotated[
        Literal["linux", "android", "macos", "windows", "mingw"] | None,
        typer.Option(help="What a C library is for. [default: this system]"),
    ] = None,
    name: Annotated[str | None, typer.Option(help="A library's name. [default: that of SOURCE]")] = None,
    special_sizes: Annotated[
        list[str] | None,
        typer.Option(
            help="Values of a dynamic size that get a trace of their own. Repeat for each size.",
            metavar="NAME=0,1",
        ),
    ] = None,
) -> None:
    """Compile a program into a module for IREE's runtime, or into a library that needs no runtime.

    Given a module, this builds it again from the graphs and the state that it holds.
    """
    targets = [name for names in target or ["cpu"] for name in names.split(",")]
    if unknown := [name for name in targets if name.partition(":")[0] not in _EXPORTED]:
        raise typer.BadParameter(
            f"{unknown[0]!r} is not one of {', '.join(_EXPORTED)}", param_hint="--target"
        )
    if wrt and not grad:
        raise typer.BadParameter("it needs --grad", param_hint="--wrt")
    if (is_module := source.endswith(".vmfb")) and (grad or inputs):
        raise typer.BadParameter("a module takes neither --grad nor --input", param_hint="SOURCE")
    if is_module and special_sizes:
        raise typer.BadParameter("a module keeps those that it was made with", param_hint="--special-sizes")
    from ..exporting.manifest import unseal
    from ..exporting.output import Output
    from ..exporting.source import read_source
    from .sources import load, name_of
    from .values import read_sizes

    special = read_sizes(special_sizes or [])
    if emit != "vmfb":
        name = name_of(source) if name is None else name
        if is_module and not weights and (beside := unseal(source)[1]["weights"]):
            weights = output / Path(beside).name
    wanted = Output(output, emit, targets, cpu, weights, system, name).checked()
    if is_module:
        wanted.write(read_source(source))
    else:
        wanted.write(load(source, inputs or [], (wrt or []) if grad else None).bundle(special))


@app.command(epilog="Example: compiled-grad run model.vmfb --function predict -i x.npy -o y.npy")
@reported
def run(
    source: Runnable,
    inputs: Inputs = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            help="A .npy file for each result, or a .npz or .safetensors for all.",
            metavar="FILE",
        ),
    ] = None,
    function: FunctionName = None,
    target: Target = None,
    state: StateFile = None,
    save_state: Annotated[Path | None, typer.Option(help="Write the state here after the call.")] = None,
) -> None:
    """Run a program or a module once.

    A backward takes the arguments of its forward, which runs first, and then its own.
    """
    from ..ir.context import printable
    from .calls import Invocation
    from .values import format_literal, save

    call = Invocation(source, inputs or [], function, target, state)
    results = call()
    if outputs:
        save(results, outputs)
    elif results:
        _show("\n".join(f"{printable(name)}: {format_literal(value)}" for name, value in results.items()))
    if save_state:
        call.module.save_state(save_state)


@app.command(epilog="Example: compiled-grad bench model.vmfb --function predict -i 64x784xf32=1")
@reported
def bench(
    source: Runnable,
    inputs: Inputs = None,
    function: FunctionName = None,
    target: Target = None,
    state: StateFile = None,
    runs: Annotated[int, typer.Option(min=1, help="How many calls to time.")] = 100,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each kernel, with its source line.")
    ] = False,
    json: Json = False,
) -> None:
    """Time calls from Python, with their copies in and out."""
    from .calls import Invocation, time_calls
    from .sources import load

    if profile and (json or state or function):
        raise typer.BadParameter("it takes neither --json, --state nor --function", param_hint="--profile")
    if profile:
        return _show(load(source, inputs or [], runs=True).profile(target or "cpu"))
    _show(time_calls(Invocation(source, inputs or [], function, target, state), runs, json))


@app.command(epilog="Example: compiled-grad inspect model.vmfb --json")
@reported
def inspect(module: Annotated[Path, typer.Argument(help="A .vmfb module.")], json: Json = False) -> None:
    """List a module's targets, functions and state. Runs none of it."""
    from .listings import describe_module

    _show(describe_module(module, json))


@app.command(epilog="Example: compiled-grad devices")
@reported
def devices() -> None:
    """Try each target on this machine, and say why any cannot run."""
    from .listings import describe_target

    for target in _TARGETS:
        _show(f"{target}: {describe_target(target)}")
