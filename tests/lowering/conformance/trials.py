"""Runs one of torch's OpInfos through Lampwork, and compares with eager."""

import dataclasses
import functools
import itertools
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor

import lampwork as lw
from lampwork.support.trees import leaves, map_leaves
from tests.agreement import assert_same, layouts, twin
from tests.lowering.conformance import exceptions

DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "uint8", "bool")
MOST_SAMPLES_READ = 400
MOST_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Mode:
    dtype: str
    dynamic: bool = False
    kind: str = "forward"  # or "backward", or "in place"

    def __str__(self):
        return f"{self.kind} {self.dtype} {'dynamic' if self.dynamic else 'static'}"


MODES = [
    *(Mode(dtype, dynamic) for dynamic in (False, True) for dtype in DTYPES),
    *(Mode("float32", dynamic, "backward") for dynamic in (False, True)),
    Mode("float32", kind="in place"),
]


@dataclass
class Verdict:
    operator: str
    mode: str
    agreed: int = 0
    rounding: int = 0
    """Samples outside `assert_close`'s tolerance, though about as near to the float64 result as eager's is."""
    untraced: int = 0
    """Samples that Dynamo cannot capture, and that therefore run eagerly."""
    in_torch: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@functools.cache
def opinfos():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal import common_methods_invocations as database

    # The wrapper would seed inside the graph. The trial seeds outside it.
    database.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    return {info.full_name: info for info in database.op_db if not info.name.startswith("jiterator")}


def turned(tensor):
    """The same values, with the axes lying in memory in the opposite order."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not tensor.is_contiguous():
        return tensor
    order = list(reversed(range(tensor.dim())))
    return tensor.detach().permute(order).contiguous().permute(order).requires_grad_(tensor.requires_grad)


def choose_samples(info, mode, count, device):
    """Spread over the list, and different for each mode. Some are given other layouts."""
    torch.manual_seed(0)
    found = info.sample_inputs(device, getattr(torch, mode.dtype), requires_grad=mode.kind == "backward")
    samples = [
        sample
        for sample in itertools.islice(found, MOST_SAMPLES_READ)
        if all(x.numel() <= MOST_ELEMENTS for x in leaves((sample.input, sample.args)) if isinstance(x, Tensor))
        and not (mode.kind == "in place" and sample.broadcasts_input)
    ]
    shift = MODES.index(mode)
    chosen = sorted({(n * len(samples) // count + shift) % len(samples) for n in range(count)}) if samples else []
    calls = []
    for turn, sample in enumerate((samples[place] for place in chosen), shift):
        changes_layout = "strided" not in info.name and not info.name.startswith(("sparse", "resize", "view"))
        sample = sample.noncontiguous() if changes_layout and turn % 4 == 1 else sample
        call = ((sample.input, *sample.args), sample.kwargs)
        calls.append(map_leaves(turned, call) if changes_layout and turn % 4 == 3 else call)
    return calls


def evaluate(function, calls, mode, dtype=None):
    """Each call's results, followed by its gradients or by its arguments, which it may have written to."""

    def own(x):
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            return x
        if not (dtype and x.is_floating_point()):
            return twin(x)
        memory = x.detach().new_empty(0).set_(x.untyped_storage()).to(dtype, copy=True)  # so the strides stay
        return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)

    calls = map_leaves(own, calls)
    torch.manual_seed(0)
    results = function(calls)
    if mode.kind != "backward":
        return list(zip(results, calls, strict=True))
    outputs = [x for x in leaves(results) if isinstance(x, Tensor) and x.requires_grad]
    inputs = [x for x in leaves(calls) if isinstance(x, Tensor) and x.requires_grad]
    weights = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in outputs]
    found = torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs else [None] * len(inputs)
    # A gradient's layout is no promise of eager's: it follows that of the gradients that come in.
    gradients = (None if x is None else x.to_dense().clone(memory_format=torch.contiguous_format) for x in found)
    return [
        (result, [next(gradients) for x in leaves(call) if isinstance(x, Tensor) and x.requires_grad])
        for result, call in zip(results, calls, strict=True)
    ]


def is_only_rounding(actual, expected, exact):
    """Whether each result is within the tolerance of float64's, or at most twice as far from it as eager's."""
    assert layouts(actual) == layouts(expected)
    for got, wanted, true in zip(*map(leaves, (actual, expected, exact)), strict=True):
        if not isinstance(wanted, Tensor) or not wanted.is_floating_point() or not wanted.numel():
            assert_same(got, wanted)
            continue
        rounded = true.to(wanted.dtype)
        settled = (got == wanted) | (got.isnan() & wanted.isnan()) | (got == rounded)
        ours, eagers = ((x.double() - true).abs().masked_fill(settled, 0).max() for x in (got, wanted))
        scale = true.masked_fill(~true.isfinite(), 0).abs().max()
        if not ours <= 2 * eagers.nan_to_num(0, 0) + 4 * torch.finfo(wanted.dtype).eps * scale:
            return False
    return True


def run(name, mode, count, device="cpu"):
    info, verdict = opinfos()[name], Verdict(name, str(mode))
    dtype = getattr(torch, mode.dtype)
    operator = info.inplace_variant if mode.kind == "in place" else info.op
    supported = info.supported_backward_dtypes(device) if mode.kind == "backward" else info.supported_dtypes(device)
    if operator is None or dtype not in supported or (mode.kind == "backward" and not info.supports_autograd):
        return verdict

    def each(calls):
        return [operator(*args, **kwargs) for args, kwargs in calls]

    def eager_accepts(call):
        try:
            evaluate(each, [call], mode)
        except Exception:
            return False
        return True

    def judge(calls):
        """Many samples share one graph, and one run of the C compiler, unless something goes wrong."""
        lw.reset()
        compiled = lw.compile(each, fullgraph=True, dynamic=mode.dynamic)
        expected = evaluate(each, calls, mode)
        try:
            actual = evaluate(compiled, calls, mode)
        except Exception as error:
            if len(calls) > 1:
                for call in calls:
                    judge([call])
            elif isinstance(error, lw.UnsupportedError) and "fullgraph" in str(error):
                verdict.untraced += 1
            else:
                verdict.failures.append(f"{describe(calls[0])}: {type(error).__name__}: {error}")
            return
        verdict.in_torch = sorted({*verdict.in_torch, *lw.explain(compiled).fallback_ops})
        for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            got, wanted = (exceptions.comparable(name, side) for side in (got, wanted))
            try:
                assert_same(got, wanted)
                verdict.agreed += 1
            except AssertionError as difference:
                try:
                    exact = exceptions.comparable(name, evaluate(each, calls, mode, torch.float64)[place])
                    assert is_only_rounding(got, wanted, exact)
                    verdict.rounding += 1
                except Exception:
                    verdict.failures.append(f"{describe(calls[place])}: {difference}")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if calls := list(filter(eager_accepts, choose_samples(info, mode, count, device))):
            judge(calls)
    return verdict


def describe(call):
    def brief(x):
        is_strided = isinstance(x, Tensor) and x.layout == torch.strided
        return f"{str(x.dtype)[6:]}{list(x.shape)}/{list(x.stride())}" if is_strided else x

    return str(map_leaves(brief, call)).replace("'", "")


def as_json(verdict):
    return dataclasses.asdict(verdict)
