"""`lampwork chat`, `serve` and `export --generate`. With a package, none of them needs torch."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import lampwork as lw
from lampwork.cli import terminal
from lampwork.cli.packages import inspect
from lampwork.cli.terminal import Announce, BadInput, Outcome, quiet, refusing
from lampwork.generation.generator import Generator
from lampwork.packaging.container import SUFFIX
from lampwork.store.files import unused_path
from lampwork.support.errors import require_package

_SECONDS_TO_FINISH = 5
"""What running requests get when the server is stopped."""


def open_generator(announce: Announce, name: str, threads: int | None, **how: Any) -> Generator:
    """`how` has keywords of `generator`, of which those that are None were not given."""
    how = {key: value for key, value in how.items() if value is not None}
    if not name.endswith(SUFFIX):
        _require_pretrained(name)
        announce(f"Compiling {name}")
        with quiet(), refusing(f"{name} cannot be loaded", besides=(lw.LampworkError,)):
            return lw.generator(name, threads=threads, **how)
    if how:
        raise BadInput(f"--{min(how).replace('_', '-')} was settled when {name} was exported")
    announce(f"Loading {name}")
    if not isinstance(loaded := lw.load(name, threads), Generator):
        raise BadInput(f"{name} does not generate text; make one that does with `lampwork export --generate`")
    return loaded


def _require_pretrained(name: str) -> None:
    require_package("transformers", "generate")
    from lampwork.cli.hub import require_model

    require_model(name)


def export(announce: Announce, name: str, path: Path | None, targets: Sequence[str], **how: Any) -> Outcome:
    generator = open_generator(announce, name, None, **how)
    announce("Exporting")
    with refusing("the model cannot be exported", besides=(lw.LampworkError, OSError)):
        written = generator.export(path or unused_path(Path(generator.name).name, SUFFIX), targets=targets or None)
    return inspect(Path(written))


def chat(generator: Generator, system: str | None, settings: Mapping[str, Any]) -> None:
    """A model with no chat template continues each line by itself."""
    if generator.description.text is None or getattr(generator.description.source, "kind", None) == "waveform":
        raise BadInput(f"{generator.name} does not take text, or has no tokenizer")
    if system and not generator.can_chat:
        raise BadInput(f"{generator.name} has no chat template, so it takes no --system")
    opening, turns = [{"role": "system", "content": system}] if system else [], list[dict[str, str]]()
    is_at_a_terminal = sys.stdin.isatty()
    if is_at_a_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` its editing and history)
        typer.echo("Ctrl-C stops a reply, /reset forgets the conversation, and Ctrl-D leaves.", err=True)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if (line := input("> " if is_at_a_terminal else "")).strip() == "/reset":
                turns = []
            elif line.strip():
                turns = _answer(generator, opening, turns, line, settings)


def _answer(
    generator: Generator, opening: list[Any], turns: list[Any], line: str, settings: Mapping[str, Any]
) -> list[Any]:
    """Returns the turns so far. The oldest are forgotten if there is no room for them."""
    for first in range(0, len(turns) + 1, 2):
        asked = [*turns[first:], {"role": "user", "content": line}]
        try:
            stream = generator.stream([*opening, *asked] if generator.can_chat else line, **settings)
            break
        except ValueError as error:
            fault = error
    else:
        terminal.complain(str(fault))
        return turns
    if first:
        terminal.complain(f"the conversation is too long, so its first {first // 2} turns are forgotten", "warning")
    pieces = []
    with stream, contextlib.suppress(KeyboardInterrupt):
        for piece in stream:
            pieces.append(piece)
            terminal.write(piece)
    terminal.write("\n")
    return [*asked, {"role": "assistant", "content": "".join(pieces)}]


def listen(host: str, port: int) -> socket.socket:
    """Before any model is loaded, so that a port in use is found at once."""
    for package in ("uvicorn", "starlette", "pydantic", "python_multipart", "soundfile", "soxr"):
        require_package(package, "serve")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"cannot listen on {host}:{port}: {os.strerror(n) if (n := getattr(error, 'errno', 0) or 0) > 0 else error}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a client would wait 40 ms for a small event
    return listener


def open_to_serve(announce: Announce, name: str, threads: int | None, max_queue: int, **how: Any) -> Any:
    if not name.endswith(SUFFIX):
        _require_pretrained(name)
        from lampwork.generation.building.pretrained import embeds

        with quiet(), refusing(f"{name} cannot be loaded", besides=(lw.LampworkError,)):
            if embeds(name):
                from lampwork.server.embedding import Embedder

                announce(f"Compiling {name}")
                return Embedder(name, **{"quantize": how["quantize"]} if how["quantize"] else {})
    generator = open_generator(announce, name, threads, **how)
    generator.max_queue = max_queue
    return generator


def serve(models: Sequence[Any], listener: socket.socket, api_key: str | None) -> None:
    import uvicorn

    from lampwork.server.gate import is_local
    from lampwork.server.routes import make_app

    host, port = listener.getsockname()[:2]
    with refusing("the models cannot be served together"):
        app = make_app(models, api_key, is_local(host))
    if api_key is None and not is_local(host):
        terminal.complain("anyone who can reach this port can use it; --api-key asks for a key", "warning")
    terminal.write(
        f"Serving {', '.join(one.name for one in models)} at http://{f'[{host}]' if ':' in host else host}:{port}/v1\n"
    )
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH, ws="none")
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
