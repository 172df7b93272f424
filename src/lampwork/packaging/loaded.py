"""A loaded package, its sessions and their functions."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lampwork.packaging import arrays, trees
from lampwork.packaging.container import ONLY_FUNCTION
from lampwork.packaging.invocation import InC, Weights
from lampwork.packaging.opened import Opened
from lampwork.packaging.weights import copies
from lampwork.support.cores import usable_cores
from lampwork.support.errors import PackageError


def checked_threads(threads: int | None) -> int | None:
    if not (threads is None or (type(threads) is int and 0 < threads < 2**15)):
        raise ValueError(f"threads must be a whole number, at least 1, not {threads!r}")
    return threads


class Function:
    """Callable like the one that was exported, with torch tensors or NumPy arrays. It gives what it is given."""

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name, self._described = session, name, session._opened.functions[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.call_flat(trees.flatten_call(self._described, args, kwargs))
        return trees.rebuild(self._described["results"], outputs)

    @property
    def input_names(self) -> list[str]:
        return [port["name"] for port in self._described["inputs"]]

    @property
    def output_names(self) -> list[str]:
        return [port["name"] for port in self._described["outputs"]]

    def call_flat(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Takes a value for each of `input_names` and returns an array for each of `output_names`, as the C does."""
        if len(inputs := list(inputs)) != len(self._described["inputs"]):
            raise ValueError(f"the model's inputs are {', '.join(self.input_names)}, and {len(inputs)} were given")
        return self._session._run(self._name, inputs)

    def _on_integers(self) -> Callable[[Sequence[list[int]], int, int], None] | None:
        """An `IntegerCall` on the session's present buffers, unless the function needs torch."""
        session, opened = self._session, self._session._opened
        if not isinstance(engine := opened.engines[self._name], InC):
            return None
        call = engine.integer_call(session._bound[1][self._name])

        def run(inputs: Sequence[list[int]], rows: int, output: int) -> None:
            opened.require_unchanged()
            call(inputs, rows, output, session._threads_now())
            opened.require_unchanged()

        return run


class Session:
    """A package's functions, with buffers of its own. Each function is an attribute, and a call runs `forward`."""

    def __init__(self, opened: Opened, threads: int | None, state: Weights | None = None) -> None:
        self._opened, self._threads, self._cores = opened, threads, usable_cores()
        self._turn = threading.Lock() if opened.contents.manifest["writes_weights"] else contextlib.nullcontext()
        self._take(self._first_state() if state is None else state)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._only_function(*args, **kwargs)

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_") or name not in self._opened.functions:
            raise AttributeError(f"the package has no function {name!r}")
        return Function(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._opened.functions]

    @property
    def functions(self) -> dict[str, Function]:
        return {name: Function(self, name) for name in self._opened.functions}

    @property
    def threads(self) -> int | None:
        return self._threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._threads = checked_threads(threads)

    @property
    def input_names(self) -> list[str]:
        return self._only_function.input_names

    @property
    def output_names(self) -> list[str]:
        return self._only_function.output_names

    def call_flat(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._only_function.call_flat(inputs)

    def reset(self) -> None:
        """Gives the buffers the values that they were exported with."""
        self._require_sessions()
        with self._turn:
            self._take(self._first_state())

    def fork(self) -> Session:
        """A session whose buffers start as copies of this one's."""
        self._require_sessions()
        with self._turn:
            return Session(self._opened, self._threads, copies(self._state))

    @property
    def _only_function(self) -> Function:
        if ONLY_FUNCTION not in self._opened.functions:
            raise TypeError(f"call one of the package's functions by its name: {', '.join(self._opened.functions)}")
        return Function(self, ONLY_FUNCTION)

    @property
    def _buffers(self) -> dict[str, tuple[int, int]]:
        """The address and the bytes of each that functions write to, until the next `reset`."""
        return {name: (address, info.size) for name, (info, address, _) in self._state.items()}

    def _require_sessions(self) -> None:
        if not self._opened.has_sessions:
            raise PackageError("sessions need a package from the native backend of this version; export it again")

    def _first_state(self) -> Weights:
        opened = self._opened
        with opened.lock:
            opened.require_unchanged()
            return copies({name: opened.weights[name] for name in opened.state}, opened.blank)

    def _take(self, state: Weights) -> None:
        with self._opened.lock:
            shared = self._opened.weights
            bound = {name: engine.bind(shared | state) for name, engine in self._opened.engines.items()}
            self._state, self._bound = state, (shared, bound)

    def _threads_now(self) -> int:
        torch = sys.modules.get("torch")
        return self._threads or (torch.get_num_threads() if torch else self._cores)

    def _run(self, name: str, inputs: list[Any]) -> Sequence[Any]:
        opened, torch = self._opened, sys.modules.get("torch")
        has_arrays = any(hasattr(one, "__array_interface__") for one in inputs)
        is_torchs = torch and (not has_arrays or any(isinstance(one, torch.Tensor) for one in inputs))
        library = arrays.torch_arrays() if is_torchs else arrays.numpy_arrays()
        with self._turn:
            opened.require_unchanged()
            if self._bound[0] is not opened.weights:
                self._take(self._state)
            outputs = opened.engines[name](self._bound[1][name], inputs, library, self._threads_now())
            opened.require_unchanged()
        return outputs


class Package(Session):
    """What `load` gives. It is itself a session."""

    @property
    def path(self) -> Path | None:
        return self._opened.path

    @property
    def target(self) -> str:
        return self._opened.target

    @property
    def needs_torch(self) -> bool:
        return any(one["torch"] is not None for one in self._opened.functions.values())

    def session(self) -> Session:
        """It shares the weights, and its buffers start as they were exported."""
        self._require_sessions()
        return Session(self._opened, self._threads)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces some weights by copies of these, by their names in the `state_dict`. A running call has the old.

        All sessions get them. A buffer that calls write to changes here, and in sessions that start or reset later.
        """
        if not isinstance(weights, Mapping):
            raise TypeError(f"load_weights takes a mapping from names to tensors, not a {type(weights).__name__}")
        opened = self._opened
        replacements = opened.replacements(weights)
        own = copies({name: new for name, new in replacements.items() if name in opened.state})
        with self._turn:
            with opened.lock:
                opened.require_unchanged()
                opened.weights, opened.blank = opened.weights | replacements, opened.blank - replacements.keys()
            self._take(self._state | own)

    def __repr__(self) -> str:
        return f"Package({str(self.path)!r}, target={self.target!r})"
