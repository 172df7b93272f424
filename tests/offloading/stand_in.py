"""A GPU made of CPU tensors, which notes each breach of PyTorch's rules for streams and pinned memory.

- Device memory holds floats negated, so a model that computes with a resting weight gets another answer.
- A copy on a side stream is made as late as is allowed, and until then its target holds NaN.
- The compute stream is as far behind Python as is allowed, so memory that it uses stays taken until the host has waited
  for a later event.
- An allocation of pinned memory is rounded up to a power of two.
"""

import contextlib
import threading
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._dynamo import trace_rules

from lampwork.offloading import api, transfers
from lampwork.support.pytorch.state import opaque_to_dynamo
from lampwork.support.pytorch.subclasses import is_wrapper, map_parts

_to, _clone, _new_empty = Tensor.to, Tensor.clone, Tensor.new_empty


@dataclass(eq=False)
class Allocation:
    size: int
    is_used_by_compute: bool = False
    is_recorded: bool = False
    freed_at: int | None = None


@dataclass(eq=False)
class Copy:
    source: Tensor
    snapshot: Tensor
    target: Tensor | None
    allocation: Allocation
    is_known_done: bool = False

    def make(self):
        if self.target is not None:
            with torch.inference_mode(self.target.is_inference()):
                self.target.data.copy_(_translated(self.snapshot))
        self.target = None


def _translated(tensor):
    return tensor.neg() if tensor.is_floating_point() else _clone(tensor)


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


class Event:
    def __init__(self, stream):
        self.stream, self.time, self.copies = stream, stream.gpu.tick(), list(stream.copies)
        self.own, stream.since_event = stream.since_event, []

    def synchronize(self):
        gpu = self.stream.gpu
        if self.stream is gpu.compute:
            gpu.computed_until = max(gpu.computed_until, self.time)
        for copy in self.copies:
            copy.make()
            gpu.check_source(copy)
            copy.is_known_done = True
        with gpu.lock:
            self.stream.copies = [copy for copy in self.stream.copies if copy not in self.copies]
        self.copies = []


class Stream:
    def __init__(self, gpu):
        self.gpu, self.copies, self.since_event, self.awaited = gpu, [], [], None

    def record_event(self):
        return Event(self)

    def synchronize(self):
        if self.awaited:
            self.awaited.synchronize()
        Event(self).synchronize()

    def wait_event(self, event):
        self.gpu.note("wait")
        self.awaited = event
        for copy in event.copies:
            copy.make()
        for copy in event.own:
            copy.allocation.is_used_by_compute = True


class StandIn:
    """It takes the place of the module `torch.cuda`, and of the methods of a tensor that concern devices."""

    def __init__(self, monkeypatch):
        self.compute, self.sides, self._current = Stream(self), [], threading.local()
        self.breaches, self.log, self.peak_bytes, self.computed_until, self._time = [], [], 0, 0, 0
        self._on_device, self._pinned, self._allocations = {}, {}, []
        self.lock = threading.RLock()

        def method(name):
            @opaque_to_dynamo
            def patched(tensor, *args, **kwargs):
                if torch.overrides.has_torch_function_unary(tensor):
                    return torch.overrides.handle_torch_function(patched, (tensor,), tensor, *args, **kwargs)
                return getattr(self, f"_{name}")(tensor, *args, **kwargs)

            return patched

        # Torch remembers these tables, which must not have the patches in them.
        trace_rules.get_tensor_method(), torch.overrides.get_overridable_functions()
        for name in ("to", "clone", "new_empty", "pin_memory", "is_pinned", "record_stream"):
            monkeypatch.setattr(Tensor, name, method(name), raising=False)
        for module in (api, transfers):
            monkeypatch.setattr(
                module, "get_device_module", lambda device: self if device.type == "cuda" else torch.cpu
            )

    def tick(self):
        with self.lock:
            self._time += 1
            return self._time

    def note(self, what):
        self.log.append(what)

    def holds(self, tensor):
        return _memory(tensor) in self._on_device

    @property
    def pinned_bytes(self):
        return sum(1 << (size - 1).bit_length() for size in self._pinned.values())

    def check_source(self, copy):
        is_at_risk = copy.allocation.is_used_by_compute and not copy.is_known_done
        if is_at_risk and not torch.equal(copy.source, copy.snapshot):
            self.breaches.append("pinned memory was written while a copy might be reading it")

    def finish(self):
        """Returns the breaches, each once."""
        for stream in (self.compute, *self.sides):
            stream.synchronize()
        return sorted(set(self.breaches))

    # ---- as torch.cuda

    def is_available(self):
        return True

    def current_device(self):
        return 0

    def Stream(self, device):
        self.sides.append(Stream(self))
        return self.sides[-1]

    def current_stream(self, device=None):
        return getattr(self._current, "stream", self.compute)

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self._current.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._current.stream = outer

    # ---- as a tensor

    def _to(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], str | torch.device) and is_wrapper(tensor):
            return map_parts(lambda part: self._to(part, *args, **kwargs), tensor)
        if not (args and isinstance(args[0], str | torch.device)) or type(tensor) not in (Tensor, torch.nn.Parameter):
            return _to(tensor, *args, **kwargs)
        inward = torch.device(args[0]).type == "cuda"
        if inward == self.holds(tensor):
            return tensor.clone() if kwargs.get("copy") else tensor
        if not inward:
            self.compute.synchronize()
            return _translated(tensor)
        target, stream = _translated(tensor), self.current_stream()
        allocation = self._allocate(target, stream)
        if kwargs.get("non_blocking"):
            if not self._is_pinned(tensor):
                self.breaches.append("a copy that should not block is from memory that is not pinned")
            copy = Copy(
                tensor, _clone(tensor), target.fill_(torch.nan if target.is_floating_point() else 0), allocation
            )
            if stream is self.compute:
                copy.make()
        else:
            copy = Copy(*[torch.empty(0)] * 2, None, allocation)
        with self.lock:
            stream.copies.append(copy)
        stream.since_event.append(copy)
        return target

    def _clone(self, tensor, **kwargs):
        copy = _clone(tensor, **kwargs)
        if type(tensor) is Tensor and self.holds(tensor):
            self._allocate(copy, self.compute)
        return copy

    def _pin_memory(self, tensor):
        return tensor if self._is_pinned(tensor) else self._pin(_clone(tensor))

    def _new_empty(self, tensor, *args, pin_memory=False, **kwargs):
        made = _new_empty(tensor, *args, **kwargs)
        return self._pin(made) if pin_memory else made

    def _is_pinned(self, tensor):
        return any(0 <= _memory(tensor) - start < size for start, size in self._pinned.copy().items())

    def _pin(self, tensor):
        self.note("pin")
        self._pinned[_memory(tensor)] = tensor.untyped_storage().nbytes()
        weakref.finalize(tensor.untyped_storage(), self._pinned.pop, _memory(tensor), None)
        return tensor

    def _record_stream(self, tensor, stream):
        self._on_device[_memory(tensor)].is_recorded |= stream is self.compute

    def _allocate(self, tensor, stream):
        allocation = self._on_device[_memory(tensor)] = Allocation(tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), self._free, _memory(tensor))
        if stream is not self.compute:
            with self.lock:
                self._allocations = [*filter(self._is_taken, self._allocations), allocation]
                self.peak_bytes = max(self.peak_bytes, sum(one.size for one in self._allocations))
        return allocation

    def _is_taken(self, allocation):
        return allocation.freed_at is None or (allocation.is_recorded and allocation.freed_at > self.computed_until)

    def _free(self, address):
        allocation = self._on_device.pop(address)
        allocation.freed_at = self.tick()
        if allocation.is_used_by_compute and not allocation.is_recorded:
            self.breaches.append("memory of a side stream was freed while the compute stream might be using it")
