"""What the recordings on one GPU share: a memory pool, and the stream that warms up and captures."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lampwork.runtime.executable import Run
from lampwork.runtime.replay.context import warming_up
from lampwork.support.garbage import collector_paused
from lampwork.support.pytorch.cuda_graphs import clear_cublas_workspaces


class Gpu:
    """What the recordings on one GPU share. It and its pool live as long as any of them."""

    _shared: ClassVar[weakref.WeakValueDictionary[torch.device, Gpu]] = weakref.WeakValueDictionary()
    _sharing = threading.Lock()

    def __init__(self, device: torch.device, cuda: Any) -> None:
        """`cuda` is `torch.cuda`, or what stands in for it."""
        self.device, self._cuda = device, cuda
        self._side, self._pool = cuda.Stream(device), cuda.graph_pool_handle()
        self._lock = threading.Lock()
        self._last_turn: Any = None
        """An event. The next turn may be on another stream, and must wait for it."""
        self._last_graph: Any = None
        """A pool is given up with its last graph, and cannot then be captured into."""

    @classmethod
    def shared(cls, device: torch.device) -> Gpu:
        with cls._sharing:
            return cls._shared.get(device) or cls._shared.setdefault(device, cls(device, torch.cuda))

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Whether the pool is the caller's for the block. It does not wait: a split operator may be what asks."""
        if self._cuda.is_current_stream_capturing() or not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            stream = self._cuda.current_stream(self.device)
            if self._last_turn is not None:
                stream.wait_event(self._last_turn)
            try:
                yield True
            finally:
                self._last_turn = stream.record_event()
        finally:
            self._lock.release()

    def warm_up(self, run: Run, inputs: Sequence[Any]) -> Sequence[Any]:
        """Runs on the stream that will capture, so that tuning is over and the libraries have their handles."""
        stream = self._cuda.current_stream(self.device)
        self._side.wait_stream(stream)
        token = warming_up.set(True)
        try:
            with self._cuda.stream(self._side):
                outputs = run(*inputs)
        finally:
            warming_up.reset(token)
            stream.wait_stream(self._side)
        for output in outputs:
            if isinstance(output, Tensor) and output.is_cuda and output.layout == torch.strided:
                output.record_stream(stream)  # or the side stream could reuse its memory too soon
        return outputs

    def synchronize(self) -> None:
        self._cuda.synchronize(self.device)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Any]:
        """Unlike `torch.cuda.graph` it does not empty the allocator's cache for each piece."""
        graph = self._cuda.CUDAGraph()
        try:
            with collector_paused(), _workspaces_in_the_pool(), self._cuda.stream(self._side):
                with torch.inference_mode(False):  # it makes the generator's state, which every replay writes to
                    graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    yield graph
                finally:
                    with warnings.catch_warnings():
                        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a piece may only allocate
                        graph.capture_end()
        except BaseException:
            self._pool = self._cuda.graph_pool_handle()  # the graph that failed may have been the old one's only user
            raise
        self._last_graph = graph


@contextlib.contextmanager
def _workspaces_in_the_pool() -> Iterator[None]:
    """Has cuBLAS allocate its workspace during the capture, as scratch memory of the pool, and forget it afterwards.

    A graph has the workspace's address built in. One from outside the pool would not last: destroying any graph frees
    the workspaces of the stream that captured it, and Inductor's own captures free them all.
    """
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()
