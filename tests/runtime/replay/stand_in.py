"""A stand-in for `torch.cuda` on CPU tensors, which holds its caller to the rules of CUDA graphs and streams.

A capture notes ATen calls and computes nothing. A replay makes those calls on the addresses that were noted.
A pool gives memory out again as soon as no tensor owns it. The Python of a custom operator runs while it is captured,
and never at a replay.
"""

import contextlib
import functools
import threading
import weakref

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from lampwork.attn import capture
from lampwork.runtime.replay.layouts import Layout
from lampwork.support.pytorch.aten import is_built_in, without_ownership, written

aten = torch.ops.aten
WAITS_FOR_THE_GPU = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
COPIES_TO_THE_HOST = ("tolist", "numpy", "cpu")  # on a CPU tensor these call no operator
USES_CUBLAS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
COMMUNICATES = ("c10d", "_c10d_functional")
WORKSPACE_BYTES = 256
ONLY_ALLOCATES = {aten.empty, aten.empty_like, aten.empty_strided}
UNWRITTEN = 0xFF  # NaN, in every floating-point type


class Violation(BaseException):
    """What a GPU would let pass, and get wrong. No `except Exception` hides it."""


class Stream:
    def __init__(self):
        self.follows = {self: 0}
        """For each stream, how much of its work comes before whatever is queued here next."""

    def work(self):
        self.follows[self] += 1
        return self.record_event()

    def record_event(self):
        return dict(self.follows)

    def wait_event(self, event):
        self.follows |= {stream: max(count, self.follows.get(stream, 0)) for stream, count in event.items()}

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def require_after(self, event, what):
        if any(self.follows.get(stream, 0) < count for stream, count in event.items()):
            raise Violation(f"a stream did not wait for {what}")


class Pool:
    def __init__(self):
        self.blocks = []
        """Each is its bytes, its stream, and a weak reference to its tenant."""
        self.graphs, self.was_used, self.last_replay = weakref.WeakSet(), False, {}

    @property
    def size(self):
        return sum(len(memory) for memory, _, _ in self.blocks)

    def allocate(self, size, stream):
        free = [block for block in self.blocks if len(block[0]) >= size and block[1] is stream and block[2].expired()]
        if not free:
            self.blocks.append([torch.full((size,), UNWRITTEN, dtype=torch.uint8), stream, None])
        block = min(free, key=lambda block: len(block[0]), default=self.blocks[-1])
        storage = without_ownership(block[0].untyped_storage()[:size])
        block[2] = StorageWeakRef(storage)
        return storage


def waits_for_the_gpu(operator, args):
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not WAITS_FOR_THE_GPU.isdisjoint(operator.tags)


class Watching(TorchDispatchMode):
    def __init__(self, handle):
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with self:
            if (result := operator.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
            if not is_built_in(operator) and operator.namespace not in COMMUNICATES:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        if operator.is_view or operator is aten._unsafe_view.default:
            return operator(*args, **kwargs or {})
        return self.handle(operator, args, kwargs or {})


class Graph:
    def __init__(self, cuda):
        self.cuda, self.calls, self.is_complete, self.is_spoilt = cuda, [], False, False
        self.outer_workspaces = []
        """Weak references to those of cuBLAS that it uses and that lie outside its pool."""

    def __del__(self):
        if self.is_complete:
            self.cuda.workspaces.pop(self.stream, None)

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        if cuda.current_stream() is cuda.default or cuda.is_current_stream_capturing():
            raise RuntimeError("a capture needs a stream of its own, which is not the default one")
        if pool.was_used and not pool.graphs:
            raise Violation("the pool was given up with its last graph")
        if capture_error_mode != "thread_local":
            raise Violation("what another thread does could spoil this capture")
        self.pool, self.stream, pool.was_used = pool, cuda.current_stream(), True
        pool.graphs.add(self)
        cuda.local.capture = self

    def capture_end(self):
        self.cuda.local.capture = None
        if self.is_spoilt:
            raise RuntimeError("the capture failed because of an earlier error")
        self.is_complete = True
        self.cuda.captures += 1

    def refuse(self, what):
        self.is_spoilt = True
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")

    def note(self, operator, args, kwargs):
        if waits_for_the_gpu(operator, args):
            self.refuse(operator)
        if operator.namespace in COMMUNICATES:
            raise Violation(f"destroy_process_group would hang while a graph holds {operator}")
        if operator.overloadpacket in USES_CUBLAS:
            self._use_workspace()
        computes = operator.overloadpacket not in ONLY_ALLOCATES
        if computes and (operator, self.stream) not in self.cuda.warm:
            raise Violation(f"{operator} was not warmed up on this stream")
        meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        result = operator(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if (targets := written(operator, args, kwargs)) and not isinstance(result, tuple):
            result, outputs = None if result is None else targets[0], None
        else:
            result = outputs = tree_map_only(Tensor, self._allocate, result)
        if computes:
            self._add(operator, args, kwargs, outputs)
        return result

    def note_kernel(self, function, args, kwargs):
        if (metas := self.cuda.kernel_results.get((function, self.stream))) is None:
            raise Violation(f"{function.__name__} was not warmed up on this stream")
        self._add(function, args, kwargs, outputs := tree_map_only(Tensor, self._allocate, metas))
        return outputs

    def _add(self, function, args, kwargs, outputs):
        self.calls.append((function, *tree_map_only(Tensor, self._by_address, (args, kwargs, outputs))))

    def _use_workspace(self):
        if self.stream not in self.cuda.workspaces:
            self.cuda.workspaces[self.stream] = self.pool.allocate(WORKSPACE_BYTES, self.stream)
        workspace = self.cuda.workspaces[self.stream]
        if self._is_pooled(workspace):
            self._add(
                Tensor.fill_, (Layout(torch.uint8, (WORKSPACE_BYTES,), (1,), 0).on(workspace), UNWRITTEN), {}, None
            )
        else:
            self.outer_workspaces.append(StorageWeakRef(workspace))

    def _is_pooled(self, storage):
        return any(memory.data_ptr() == storage.data_ptr() for memory, _, _ in self.pool.blocks)

    def _allocate(self, meta):
        return Layout.of(meta).on(self.pool.allocate(meta.untyped_storage().nbytes(), self.stream))

    def _by_address(self, tensor):
        """Memory outside the pool is kept, so that a stale address gives a stale value rather than a crash."""
        storage = tensor.untyped_storage()
        with torch.inference_mode(False):
            return Layout.of(tensor).on(without_ownership(storage) if self._is_pooled(storage) else storage)

    def replay(self):
        if not self.is_complete or self.cuda.is_current_stream_capturing():
            raise RuntimeError("this graph cannot be replayed now")
        if any(workspace.expired() for workspace in self.outer_workspaces):
            raise Violation("a matmul would write to a workspace that was freed")
        stream = self.cuda.current_stream()
        stream.require_after(self.pool.last_replay, "the last replay in its pool")
        stream.require_after(self.cuda.last_warm_up, "a warm-up")
        self.pool.last_replay = stream.work()
        self.cuda.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.calls:
                result = operator(*args, **kwargs)
                if outputs is not None:
                    for output, value in zip(tree_leaves(outputs), tree_leaves(result), strict=True):
                        if output is not None:
                            output.copy_(value)


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Cuda:
    def __init__(self):
        self.default, self.local, self.pools = Stream(), threading.local(), []
        self.default.work()  # its owner's inputs
        self.warm, self.last_warm_up = set(), {}
        self.workspaces, self.kernel_results = {}, {}
        self.captures = self.replays = 0

    def install(self, monkeypatch):
        """Takes the place of what is not reached through `torch.cuda`."""
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.workspaces.clear, raising=False)
        monkeypatch.setattr(capture, "is_capturing", lambda tensor: self.is_current_stream_capturing())
        for name in COPIES_TO_THE_HOST:
            monkeypatch.setattr(Tensor, name, self._refused_in_capture(getattr(Tensor, name)))
        return self

    def _refused_in_capture(self, method):
        def refusing(*args, **kwargs):
            if self.is_current_stream_capturing():
                self.local.capture.refuse(method.__name__)
            return method(*args, **kwargs)

        return refusing

    def kernel(self, function):
        """Makes one launch of a function that stands in for a library's kernel, and so may read its tensors."""

        @functools.wraps(function)
        def launch(*args, **kwargs):
            with _disable_current_modes():
                if self.is_current_stream_capturing():
                    return self.local.capture.note_kernel(function, args, kwargs)
                result = function(*args, **kwargs)
                self.kernel_results[function, self.current_stream()] = tree_map_only(Tensor, _on_meta, result)
                return result

        return launch

    def Stream(self, device=None):
        return Stream()

    def CUDAGraph(self):
        return Graph(self)

    def graph_pool_handle(self):
        self.pools.append(Pool())
        return self.pools[-1]

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    def is_current_stream_capturing(self):
        return getattr(self.local, "capture", None) is not None

    def synchronize(self, device=None):
        if self.is_current_stream_capturing():
            raise RuntimeError("synchronising is not permitted while a stream is capturing")

    @contextlib.contextmanager
    def calling_on(self, stream):
        """Makes a stream current and watches nothing, since Lampwork runs eagerly under a dispatch mode."""
        outer, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = outer

    @contextlib.contextmanager
    def stream(self, stream):
        outer = self.current_stream()
        queued = outer.record_event()

        def handle(operator, args, kwargs):
            if self.is_current_stream_capturing():
                return self.local.capture.note(operator, args, kwargs)
            stream.require_after(queued, "the stream that made its inputs")
            self.warm.add((operator, stream))
            if operator.overloadpacket in USES_CUBLAS:
                self.workspaces.setdefault(stream, torch.UntypedStorage(WORKSPACE_BYTES))
            self.last_warm_up = stream.work()
            return operator(*args, **kwargs)

        try:
            with self.calling_on(stream), Watching(handle):
                yield
        finally:
            outer.work()  # whatever its owner queues next
