"""Reads Dynamo's guards and sources as assumptions and paths. Whatever is not listed here is inexpressible."""

from __future__ import annotations

import ast
import builtins
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder, match_on_id_for_tensor
from torch._dynamo.output_graph import OutputGraph
from torch._functorch._aot_autograd.utils import saved_tensors_hooks_are_inlineable, top_saved_tensors_hooks
from torch._guards import Guard, Source

from lampwork.frontend.dynamo.missing_guards import guarded_values
from lampwork.frontend.dynamo.records import Assumption, Path, user_line
from lampwork.support.pytorch.differences import guard_subject, reads_context_variable
from lampwork.support.pytorch.literals import Inexpressible

ASPECTS = {
    "TYPE_MATCH": "type",
    "ID_MATCH": "identity",
    "BUILTIN_MATCH": "identity",
    "CLASS_MATCH": "identity",
    "FUNCTION_MATCH": "identity",
    "MODULE_MATCH": "identity",
    "CLOSURE_MATCH": "code",
    "CONSTANT_MATCH": "value",
    "EQUALS_MATCH": "value",
    "BOOL_MATCH": "value",
    "NONE_MATCH": "value",
    "NOT_NONE_MATCH": "presence",
    "WEAKREF_ALIVE": "presence",
    "SEQUENCE_LENGTH": "length",
    "EMPTY_NN_MODULE_HOOKS_DICT": "length",
    "DICT_KEYS_MATCH": "keys",
    "MAPPING_KEYS_CHECK": "mapping_keys",
    "NO_HOOKS": "no_hooks",
    "HASATTR": "attribute",
    "NOT_PRESENT_IN_GENERIC_DICT": "own_attribute",
    "DICT_CONTAINS": "member",
    "DICT_NOT_CONTAINS": "member",
    "SET_CONTAINS": "member",
    "SET_NOT_CONTAINS": "member",
    "FAKE_SCRIPT_TYPE_MATCH": "group",
    "OPAQUE_OBJ_GUARD_FN_MATCH": "group",
}
# Every entry checks torch's global settings, and that no mode is active (a default device is one).
_SETTINGS = {"GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE"}

_OUR_OWN = {"OBSERVED", "SIGN_OF_ZERO"}
"""The guards that we add for Dynamo's own dispatch. An entry expresses each in another way."""

_LABELS = (  # they say something about their base, and have its value
    sources.NNModuleSource,
    sources.OptimizerSource,
    sources.SkipGuardSource,
)
_ATTRIBUTES = {
    sources.CodeSource: "__code__",
    sources.ClosureSource: "__closure__",
    sources.TypeDictSource: "__dict__",
    sources.TypeMROSource: "__mro__",
    sources.NamedTupleFieldsSource: "_fields",
}
_OPERATIONS = {
    sources.TypeSource: "type",
    sources.FloatTensorSource: "as_tensor",
    sources.DataclassFieldsSource: "fields",
    sources.WeakRefCallSource: "referent",
}
_ITEMS = {
    sources.GetItemSource: "item",
    sources.DictGetItemSource: "dict_item",
    sources.DictSubclassGetItemSource: "dict_item",
    sources.ListGetItemSource: "list_item",
    sources.ConstDictKeySource: "key_at",
}

_OPERATORS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "negative",
}  # fmt: skip
_FUNCTIONS = {
    "max": "max", "min": "min", "abs": "abs", "round": "round", "float": "float", "torch.sym_float": "float",
    "math.floor": "floor", "math.ceil": "ceil", "math.trunc": "trunc", "math.isnan": "isnan",
    "math.sqrt": "sqrt", "torch._sym_sqrt": "sqrt", "torch.sym_max": "max", "torch.sym_min": "min",
}  # fmt: skip


class GuardReader:
    def __init__(self, output: OutputGraph, local: Callable[[str], Path]) -> None:
        self._output, self._local = output, local
        self._paths: dict[Source, Path] = {}

    def assumptions(self) -> Iterator[Assumption]:
        if self._output.torch_function_mode_stack:
            raise Inexpressible("a TorchFunctionMode is active")
        for guard in self._output.guards:
            kind = guard.create_fn_name()
            if kind == "SHAPE_ENV":
                yield from self._shape_assumptions()
            elif kind == "AUTOGRAD_SAVED_TENSORS_HOOKS":
                # Hooks matter to a graph only if they were traced into it. Any others are applied as it runs.
                if saved_tensors_hooks_are_inlineable(top_saved_tensors_hooks()):
                    raise Inexpressible("hooks on saved tensors are traced into the graph")
            elif kind not in _SETTINGS | _OUR_OWN and (assumption := self._assumption(kind, guard)):
                yield assumption
        # Dynamo has no guard for these; the way in which it looks into them checks their keys.
        for source in sorted(self._output.guard_on_key_order, key=lambda source: source.name):
            if not sources.is_from_skip_guard_source(source):
                yield Assumption("keys", self.path(source))

    def _assumption(self, kind: str, guard: Guard) -> Assumption | None:
        (source, keywords), line = guard_subject(guard), user_line(guard.user_stack)
        if kind == "TENSOR_MATCH":
            if match_on_id_for_tensor(guard):
                return Assumption("very_tensor", self.path(source), (), line)
            layout = self._output.input_source_to_sizes_strides[source]
            return Assumption("tensor", self.path(source), (_static(layout["size"]), _static(layout["stride"])), line)
        if kind == "DUPLICATE_INPUT":
            if sources.is_from_skip_guard_source(other := keywords["source_b"]):
                return None  # a name inside the standard library, which Dynamo takes to be constant
            return Assumption("alias", self.path(source), (self.path(other),), line)
        if kind not in ASPECTS:
            raise Inexpressible(f"it has a {kind} guard")
        details = tuple(keywords[name] for name in ("attr", "key") if name in keywords)
        return Assumption(ASPECTS[kind], self.path(source), details, line)

    def path(self, source: Source) -> Path:
        if (path := self._paths.get(source)) is None:
            path = self._paths[source] = self._parse(source)
        return path

    def global_path(self, name: str) -> Path:
        output = self._output
        if name in output.import_sources:
            return Path("module", (), (output.import_sources[name],))
        if name not in output.global_scope:
            return Path("builtins").then("dict_item", name)
        if name not in output.installed_globals:
            return Path("globals").then("dict_item", name)
        value = output.global_scope[name]
        if value is vars(builtins):
            return Path("builtins")
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return Path("module", (), (value.__name__,))
        # The globals of a function that belongs to no module, such as the `__new__` of a named tuple.
        for source, owner in guarded_values(output, GuardBuilder.CLOSURE_MATCH, GuardBuilder.CLASS_MATCH):
            if isinstance(owner, type) and getattr(owner.__new__, "__globals__", None) is value:
                return self.path(source).then("attr", "__new__").then("attr", "__globals__")
            if getattr(owner, "__globals__", None) is value and sources.get_global_source_name(source) != name:
                return self.path(source).then("attr", "__globals__")
        raise Inexpressible(f"it uses {name}, which only Dynamo can supply")

    def _parse(self, source: Any) -> Path:
        kind = type(source)
        if kind is sources.LocalSource:
            return self._local(source.local_name)
        if kind is sources.GlobalSource:
            return self.global_path(source.global_name)
        if kind is sources.ImportSource:
            return Path("module", (), (source.module_name,))
        if isinstance(source, _LABELS):
            return self.path(source.base)
        if isinstance(source, sources.AttrSource | sources.GradSource):
            return self.path(source.base).then("attr", source.member)
        if kind is sources.GenericAttrSource:
            return self.path(source.base).then("plain_attr", source.member)
        if kind in _ATTRIBUTES:
            return self.path(source.base).then("attr", _ATTRIBUTES[kind])
        if kind in _OPERATIONS:
            return self.path(source.base).then(_OPERATIONS[kind])
        if kind in _ITEMS:
            if isinstance(source.index, Source):
                return Path(_ITEMS[kind], (self.path(source.base), self.path(source.index)))
            index = source.unpack_slice() if getattr(source, "index_is_slice", False) else source.index
            return self.path(source.base).then(_ITEMS[kind], index)
        if reads_context_variable(source):
            return self.path(source.base).then("in_context", *[source.default_value] * source.has_default)
        if kind is sources.DefaultsSource:
            return self.path(source.base).then("attr", source.field).then("item", source.idx_key)
        if kind is sources.TensorPropertySource:
            return self.path(source.base).then(source.prop.method_name(), *([] if source.idx is None else [source.idx]))
        if kind is sources.CallMethodItemSource and isinstance(source.base, sources.FloatTensorSource):
            return self.path(source.base.base)
        raise Inexpressible(f"it reads a value through a {kind.__name__}")

    def _shape_assumptions(self) -> Iterator[Assumption]:
        shape_env = self._output.shape_env
        if not shape_env.var_to_sources:
            return
        named: dict[str, Source] = {}

        def name(source: Source) -> str:
            named[word := f"source{len(named)}"] = source
            return word

        fakes = shape_env.tracked_fakes or []
        (conditions,) = shape_env.produce_guards_verbose(
            [one.fake for one in fakes],
            [one.source for one in fakes],
            input_contexts=[one.symbolic_context for one in fakes],
            source_ref=name,
            langs=("python",),
        )
        for condition in conditions.exprs:
            yield Assumption("truth", self._expression(ast.parse(condition, mode="eval").body, named))

    def _expression(self, node: ast.expr, named: dict[str, Source]) -> Path:
        def apply(operation: str | None, *operands: ast.expr) -> Path:
            if operation is None:
                raise Inexpressible(f"a size is guarded by `{ast.unparse(node)}`")
            return Path(operation, tuple(self._expression(operand, named) for operand in operands))

        match node:
            case ast.Name(word) if word in named:
                return self.path(named[word])
            case ast.Constant(value):
                return Path("literal", (), (value,))
            case ast.UnaryOp(op, operand):
                return apply(_OPERATORS.get(type(op)), operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return apply(_OPERATORS.get(type(op)), left, right)
            case ast.Compare(left, [op, *ops], [middle, *rest]):
                return apply("and", ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, rest))
            case ast.BoolOp(op, operands):
                return apply(_OPERATORS[type(op)], *operands)
            case ast.Call(function, operands, []):
                return apply(_FUNCTIONS.get(ast.unparse(function)), *operands)
        return apply(None)


def _static(sizes: Any) -> tuple[int | None, ...]:
    """Each size that is fixed, and None for each that the shape guards take care of."""
    if sizes is None:
        raise Inexpressible("a tensor has no strides")
    return tuple(size.node.maybe_as_int() if isinstance(size, torch.SymInt) else size for size in sizes)
