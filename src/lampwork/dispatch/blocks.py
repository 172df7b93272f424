"""`compile_repeated_blocks`: all the blocks of a class share a dispatcher, and so their graphs."""

from __future__ import annotations

import difflib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lampwork.dispatch.api import make_request
from lampwork.dispatch.dispatcher import DISPATCHER, Request
from lampwork.dispatch.modules import ClassDispatcher, eager_class
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.state import opaque_to_dynamo
from lampwork.support.trees import leaves

_Model = TypeVar("_Model", bound=nn.Module)
_Kind = type[nn.Module] | str


def compile_repeated_blocks(
    model: _Model, blocks: _Kind | Iterable[_Kind] | None = None, **compile_arguments: Any
) -> _Model:
    """Compiles the `forward` of each repeated block, in place. The blocks' hooks, and all else, stay eager.

    blocks: classes, or their names. By default the model's `_repeated_blocks`, or else its outermost modules that have
        a sibling of their own class.
    compile_arguments: as for `compile`. `recompile_limit` counts the graphs of each class.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile_repeated_blocks takes a module, not {model!r}")
    request = make_request(**compile_arguments)
    by_class: defaultdict[type[nn.Module], list[nn.Module]] = defaultdict(list)
    for block in find_blocks(model, blocks):
        by_class[eager_class(type(block))].append(block)
    dispatchers = {kind: _BlockDispatcher(kind, request, _varying_numbers(same)) for kind, same in by_class.items()}
    for kind, same in by_class.items():
        for block in same:
            block.__class__ = dispatchers[kind].subclass
            if (own := vars(block).get("forward")) is not None:  # as a library's hooks leave it
                block.forward = functools.partial(dispatchers[kind].call, own)
    return model


def find_blocks(model: nn.Module, blocks: _Kind | Iterable[_Kind] | None = None) -> list[nn.Module]:
    """The outermost blocks, in the order of the model's modules."""
    if blocks is None:
        declared = next((kinds for one in model.modules() if (kinds := getattr(one, "_repeated_blocks", None))), ())
        found = _outermost(model, _is_one_of(declared)) or _repeated(model, 1) or _repeated(model, 0)
        if not found:
            raise ValueError(f"found no repeated blocks in {type(model).__name__}; name their classes in `blocks`")
        return found
    kinds = [blocks] if isinstance(blocks, str | type | nn.Module) else list(blocks)
    for kind in kinds:
        if not (isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, nn.Module))):
            raise TypeError(f"blocks must be module classes or their names, not {kind!r}")
        if not any(map(_is_one_of([kind]), model.modules())):
            name, present = getattr(kind, "__name__", kind), sorted({type(one).__name__ for one in model.modules()})
            nearest = difflib.get_close_matches(str(name), present, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(present)}"
            raise ValueError(f"{type(model).__name__} has no block of the class {name!r}; {hint}")
    if not kinds:
        raise ValueError("blocks is empty")
    return _outermost(model, _is_one_of(kinds)) or [model]


def _is_one_of(kinds: Sequence[Any]) -> Callable[[nn.Module], bool]:
    return lambda module: any(
        type(module).__name__ == k if isinstance(k, str) else isinstance(module, k) for k in kinds
    )


def _outermost(model: nn.Module, is_block: Callable[[nn.Module], bool]) -> list[nn.Module]:
    found = (
        block for child in model.children() for block in ([child] if is_block(child) else _outermost(child, is_block))
    )
    return list(dict.fromkeys(found))


def _repeated(model: nn.Module, least_children: int) -> list[nn.Module]:
    """Stages that hold repeated blocks of their own, as a ResNet's do, differ too much to share a graph."""

    def is_candidate(module: nn.Module) -> bool:
        has_forward = type(module).forward is not nn.Module.forward
        return has_forward and len(list(module.children())) >= least_children and any(True for _ in module.parameters())

    def kind_of(module: nn.Module) -> Any:
        return eager_class(type(module)), tuple((name, weight.shape) for name, weight in module.named_parameters())

    twins: set[nn.Module] = set()
    for parent in model.modules():
        kinds = {child: kind_of(child) for child in parent.children() if is_candidate(child)}
        counts = Counter(kinds.values())
        twins.update(child for child, kind in kinds.items() if counts[kind] > 1)
    return _outermost(model, twins.__contains__)


def _varying_numbers(blocks: Sequence[nn.Module]) -> tuple[str, ...]:
    """The attributes, such as a layer's index, that would give each block a graph of its own if they were static."""

    def numbers(block: nn.Module) -> Iterator[tuple[str, float]]:
        for path, module in block.named_modules(prefix="self"):
            yield from ((f"{path}.{name}", x) for name, x in vars(module).items() if type(x) in (int, float))

    shapes = {tuple(weight.shape for weight in block.parameters()) for block in blocks}
    values = Counter(name for name, _ in {pair for block in blocks for pair in numbers(block)})
    return tuple(sorted(name for name, count in values.items() if count > len(shapes)))


class _BlockDispatcher(ClassDispatcher):
    def __init__(self, base: type[nn.Module], request: Request, varying: tuple[str, ...]) -> None:
        self.varying = varying
        self._layout_is_lost: dict[tuple[Any, ...], bool] = {}
        super().__init__(base, request)

    def members(self) -> dict[str, Any]:
        call, eager_forward = self.call, self.base.forward

        @functools.wraps(eager_forward)
        @opaque_to_dynamo
        def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return call(eager_forward.__get__(block), *args, **kwargs)

        return {"forward": forward, DISPATCHER: self}

    @opaque_to_dynamo
    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The first block's tokens are often laid out unlike the others'. One copy or view spares it a graph.

        That is right only if the layout does not reach the block's result, which one eager call finds out.
        """
        if torch.compiler.is_dynamo_compiling():
            return forward(*args, **kwargs)
        originals = {id(x): x for x in (*args, *kwargs.values()) if type(x) is Tensor and _is_oddly_laid(x)}
        if not originals or not self.options.enabled:
            return self.dispatch(forward, args, kwargs)
        transposed = (*(_order_of(x) for x in args), *((name, _order_of(x)) for name, x in kwargs.items()))
        if not all(x.is_contiguous() for x in originals.values()):
            if transposed not in self._layout_is_lost:
                result = forward(*args, **kwargs)
                self._layout_is_lost[transposed] = _owes_nothing_to(result, originals.values())
                return result
            if not self._layout_is_lost[transposed]:
                return self.dispatch(forward, args, kwargs)
        copies = {key: x.view(x.shape) if x.is_contiguous() else x.contiguous() for key, x in originals.items()}
        result = self.dispatch(
            forward,
            tuple(copies.get(id(x), x) for x in args),
            {name: copies.get(id(x), x) for name, x in kwargs.items()},
        )
        for key, copy in copies.items():
            may_be_written = copy.is_inference() or copy._version
            if may_be_written and not originals[key].is_contiguous():
                with torch.inference_mode(copy.is_inference()):
                    (originals[key].data if copy.is_inference() else originals[key]).copy_(copy)
            result = originals[key] if result is copy else result
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _BlockDispatcher, (self.base, self.request, self.varying)


def _order_of(argument: Any) -> tuple[int, ...] | None:
    return argument.dim_order() if type(argument) is Tensor and _is_oddly_laid(argument) else None


def _owes_nothing_to(result: Any, arguments: Iterable[Tensor]) -> bool:
    memories = {aten.memory_of(x) for x in arguments}
    tensors = (x for x in leaves(result) if isinstance(x, Tensor))
    return all(x.layout == torch.strided and x.is_contiguous() and aten.memory_of(x) not in memories for x in tensors)


def _is_oddly_laid(x: Tensor) -> bool:
    """Transposed, or cut from a batch of one. Images that have their channels last have them so in every block."""
    if x.layout != torch.strided or x.is_nested or x.dim() != 3:
        return False
    if x.is_contiguous():
        return x.stride(0) != x.shape[1] * x.shape[2]
    return x.transpose(1, 2).is_contiguous() or x.transpose(0, 1).is_contiguous()
