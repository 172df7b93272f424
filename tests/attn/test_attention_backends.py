"""Each backend gives the oracle's answers or refuses, and the best that can take a call is chosen."""

import contextlib
import inspect
import itertools
import sys
from typing import NamedTuple

import pytest
import torch

import lampwork as lw
from lampwork.attn import choice
from lampwork.attn.backends import flash, natten
from lampwork.attn.backends.base import Feature, Needs
from tests.attn import oracle, stand_ins, stand_ins_flash

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
FLASH = ("flash2", "flash3")
LIBRARIES = (*FLASH, "natten")


class Case(NamedTuple):
    options: dict = {}
    refused_by: tuple = ()
    batch: int = 2
    queries: int = 9
    keys: int = 13
    """Or the page size."""
    heads: tuple = (2, 2)
    dims: tuple = (32, 32)
    dtype: torch.dtype = torch.float16
    pages: int = 0
    learns: bool = True


def packed(query_lengths, key_lengths, refused_by=(), padding=0, maxima=None, heads=(2, 2), **options):
    varlen = lw.Varlen.from_lengths(query_lengths, key_lengths)
    if maxima:
        varlen = lw.Varlen(varlen.query_offsets.long(), varlen.key_offsets.long(), *maxima)
    sizes = sum(query_lengths) + padding, sum(key_lengths) + padding
    return Case({"varlen": varlen, **options}, refused_by, 1, *sizes, heads)


def paged(page_size, refused_by, queries=3, batch=3, **options):
    table = torch.tensor([[3, 1], [2, -7], [99, 99]])
    lengths = torch.tensor([page_size + 5, 2, 0])
    options |= {"block_table": table, "key_lengths": lengths}
    return Case(options, refused_by, batch, queries, page_size, (4, 2), pages=4, learns=False)


LENGTHS = torch.tensor([7, 0])
CASES = {
    "plain": Case(),
    "bfloat16": Case(dtype=torch.bfloat16),
    "float32": Case({}, FLASH, dtype=torch.float32),
    "causal": Case({"causal": True}, keys=9),
    "top left": Case({"causal": "top_left"}, FLASH),
    "top left, more queries": Case({"causal": "top_left"}, FLASH, queries=20),
    "bottom right": Case({"causal": "bottom_right"}, ("natten",)),
    "bottom right, more queries": Case({"causal": "bottom_right"}, ("natten",), queries=20),
    "window": Case({"window": (3, 1)}, ("natten",)),
    "causal window": Case({"causal": "bottom_right", "window": (2, 4)}, ("natten",)),
    "top-left window": Case({"causal": "top_left", "window": (2, 0)}, LIBRARIES),
    "window open to the right, more queries": Case({"window": (2, None)}, ("natten",), queries=20, keys=5),
    "window wider than the keys": Case({"window": (None, 6)}, ("natten",), queries=20, keys=5),
    "window wider than an int32": Case({"window": (2**40, 1)}, ("natten",)),
    "mask": Case({"mask": torch.arange(9 * 13).view(9, 13) % 3 > 0}, LIBRARIES),
    "soft cap": Case({"softcap": 1.5}, ("natten", "sdpa")),
    "scale": Case({"scale": 0.3}),
    "zero scale": Case({"scale": 0.0, "causal": True}, keys=9),
    "negative scale": Case({"scale": -0.2, "causal": True}, keys=9),
    "grouped heads": Case(heads=(6, 2)),
    "one query": Case(queries=1, heads=(4, 1)),
    "value dim": Case({}, FLASH, dims=(32, 16)),
    "odd dim": Case({}, ("flash3", "natten"), dims=(20, 20)),
    "large dim": Case({}, (*FLASH, "triton"), dims=(264, 264)),
    "no batch": Case(batch=0),
    "no queries": Case(queries=0),
    "no keys": Case(keys=0),
    "packed": packed([5, 1, 8], [3, 9, 8]),
    "packed, some empty": packed([0, 4, 3, 0, 2], [0, 6, 0, 5, 1]),
    "packed, all empty": packed([0, 0], [0, 0], padding=3),
    "packed, no keys": packed([2, 3], [0, 0], padding=3),
    "packed, padded": packed([5, 2], [3, 9], padding=4),
    "packed, int64 and loose maxima": packed([5, 2], [3, 9], maxima=(2**40, 2**40)),
    "packed, at most one query": packed([1, 0, 1], [4, 3, 2], padding=1, heads=(4, 2)),
    "packed, causal": packed([5, 0, 8], [5, 0, 8], causal=True),
    "packed, top left": packed([5, 1, 8], [3, 9, 8], FLASH, causal="top_left"),
    "packed, bottom right": packed([5, 1, 8], [3, 9, 8], ("natten",), causal="bottom_right"),
    "packed, window": packed([12, 1], [3, 4], ("natten",), window=(1, None)),
    "key lengths": Case({"key_lengths": LENGTHS, "causal": "bottom_right"}, ("natten",), learns=False),
    "key lengths, window": Case({"key_lengths": LENGTHS, "window": (1, None)}, ("natten",), queries=30, learns=False),
    "key lengths, gradients": Case({"key_lengths": LENGTHS}, LIBRARIES),
    "pages": paged(256, ("natten",), causal="bottom_right"),
    "pages, window": paged(256, ("natten",), queries=520, window=(1, None)),
    "small pages": paged(16, ("flash2", "natten")),
    "pages, packed": paged(256, ("natten",), 8, 1, varlen=lw.Varlen.from_lengths([2, 4, 1]), causal="bottom_right"),
}

GRIDS = {
    "line": ((13,), {"window": 5}),
    "line, even window and stride": ((14,), {"window": 4, "stride": 3}),
    "line, dilated and causal": ((17,), {"window": 3, "dilation": 3, "causal": True}),
    "line, causal with stride": ((11,), {"window": 4, "stride": 2, "causal": True}),
    "whole plane": ((3, 4), {"window": (3, 4)}),
    "plane": ((7, 9), {"window": (3, 4), "stride": (2, 1), "dilation": (1, 2), "scale": 0.3}),
    "volume": ((4, 5, 6), {"window": (2, 3, 3), "dilation": (1, 1, 2), "causal": (True, False, False)}),
    "window of 1 on one axis": ((4, 3, 5), {"window": (3, 1, 2)}),
    "window of 1 on two axes": ((1, 6, 3), {"window": (1, 3, 1), "scale": 0.0}),
    "window of 1 on every axis": ((3, 4), {"window": 1}),
}


def operands_of(case, device):
    (heads, key_heads), (dim, value_dim), rows = case.heads, case.dims, case.pages or case.batch
    shapes = (case.batch, case.queries, heads, dim), (rows, case.keys, key_heads, dim)
    shapes = *shapes, (rows, case.keys, key_heads, value_dim)
    return [torch.randn(shape).to(device, case.dtype).requires_grad_(case.learns) for shape in shapes]


def options_of(case, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor | lw.Varlen) else x for name, x in case.options.items()}


def assert_agrees(ours, theirs, operands):
    """Two functions of the operands, to a tuple of tensors. The second is given float64, on the CPU."""
    exact = [operand.detach().to("cpu", torch.float64).requires_grad_(operand.requires_grad) for operand in operands]
    results, expected = ours(*operands), theirs(*exact)
    assert [result.dtype for result in results] == [operands[0].dtype, torch.float32][: len(results)]
    if operands[0].requires_grad:
        upstream = [torch.randn(result.shape).to(result) for result in results]
        grads = torch.autograd.grad(results, operands, upstream)
        expected_grads = torch.autograd.grad(expected, exact, [grad.to("cpu", torch.float64) for grad in upstream])
        results, expected = (*results, *grads), (*expected, *expected_grads)
    tolerance = TOLERANCES[operands[0].dtype]
    torch.testing.assert_close(
        [x.to("cpu", torch.float64) for x in results], list(expected), atol=tolerance, rtol=tolerance
    )


def check_case(case, name, device, with_lse):
    def ours(*operands):
        results = lw.attention(*operands, **options_of(case, device), return_lse=with_lse, backend=name)
        return results if with_lse else (results,)

    assert_agrees(
        ours, lambda *exact: oracle.attention(*exact, **case.options)[: 1 + with_lse], operands_of(case, device)
    )


def check_grid(sizes, options, name, device, dtype, learns=True):
    operands = [torch.randn(2, *sizes, heads, 32).to(device, dtype).requires_grad_(learns) for heads in (4, 2, 2)]
    assert_agrees(
        lambda *operands: (lw.neighborhood_attention(*operands, **options, backend=name),),
        lambda *exact: (oracle.neighborhood_attention(*exact, **options),),
        operands,
    )


def refusal(name, is_refused=True):
    pattern = f"backend '{name}' cannot take this call: it.* These can: .*reference$"
    return pytest.raises(ValueError, match=pattern) if is_refused else contextlib.nullcontext()


# Answers


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_output_and_its_gradients(backend, case):
    with refusal(backend.name, backend.name in case.refused_by):
        check_case(case, *backend, with_lse=False)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_log_sum_exp_and_its_gradients(backend, case):
    refused_by = (*case.refused_by, "sdpa", *(FLASH if "softcap" in case.options else ()))
    with refusal(backend.name, backend.name in refused_by):
        check_case(case, *backend, with_lse=True)


def test_a_soft_capped_log_sum_exp_without_gradients(backend):
    with refusal(backend.name, backend.name in ("natten", "sdpa")):
        check_case(Case({"softcap": 1.5}, learns=False), *backend, with_lse=True)


@pytest.mark.parametrize("cuts", [(5,), (0, 4, 9)], ids=str)
def test_merged_parts_train_as_the_whole(backend, cuts):
    def merged(query, key, value):
        parts = zip(key.tensor_split(cuts, 1), value.tensor_split(cuts, 1), strict=True)
        results = [lw.attention(query, *part, return_lse=True, backend=backend.name) for part in parts]
        return lw.merge_attention(*zip(*results, strict=True))

    with refusal(backend.name, backend.name == "sdpa"):
        assert_agrees(merged, oracle.attention, operands_of(Case(heads=(4, 2)), backend.device))


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[..., 1:33], id="misaligned"),
        pytest.param(lambda x: x[..., ::2], id="gaps"),
        pytest.param(lambda x: x[..., 32:].transpose(1, 2), id="heads first"),
        pytest.param(lambda x: x[:1, ..., :32].expand(2, -1, -1, -1), id="expanded"),
    ],
)
def test_views(backend, view):
    assert_agrees(
        lambda *operands: (lw.attention(*map(view, operands), backend=backend.name),),
        lambda *exact: oracle.attention(*map(view, exact))[:1],
        operands_of(Case(queries=4, keys=4, heads=(4, 4), dims=(64, 64)), backend.device),
    )


@pytest.mark.parametrize(("sizes", "options"), GRIDS.values(), ids=GRIDS)
def test_neighbourhoods(backend, sizes, options):
    with refusal(backend.name, backend.name in FLASH):
        check_grid(sizes, options, *backend, torch.float16)


@pytest.mark.parametrize("returns_lse", [True, False], ids=["always the lse", "never the lse"])
@pytest.mark.parametrize("name", ["plain", "causal window", "packed, some empty", "pages, packed"])
def test_older_builds_of_flash3(name, returns_lse):
    with stand_ins.installed("flash3", stand_ins_flash.older_flash3(returns_lse)):
        check_case(CASES[name], "flash3", "cpu", with_lse=True)


@pytest.mark.parametrize(("name", "message"), [("soft cap", "soft-capped"), ("key lengths, gradients", "key_lengths")])
@pytest.mark.parametrize("backend", [("flash2", "cpu")], indirect=True, ids=["flash2"])
def test_a_graph_traced_without_gradients_refuses_those_it_cannot_give(backend, name, message):
    class Attend(torch.nn.Module):
        def forward(self, operands, options):
            return lw.attention(*operands, **options, return_lse=True, backend=backend.name)

    case = CASES[name]
    program = torch.export.export(Attend(), (operands_of(case._replace(learns=False), "cpu"), case.options))
    _, lse = program.module()(operands_of(case, "cpu"), case.options)
    with pytest.raises(ValueError, match=f"has no gradient .*{message}"):
        lse.sum().backward()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dim", [192, 200, 256])
@pytest.mark.parametrize("learns", [True, False])
def test_deterministic_gradients_of_large_dims(backend, deterministic, dim, learns):
    with refusal(backend.name, backend.name == "flash3" and learns and dim > 192):
        check_case(Case(dims=(dim, dim), learns=learns), *backend, with_lse=False)


@pytest.mark.parametrize("backend", [("flash3", "cpu")], indirect=True, ids=["flash3"])
def test_a_compiled_call_chooses_again_when_determinism_is_asked_for(backend, request):
    fast = lw.compile(lambda *operands: lw.attention(*operands, backend="flash3"), backend="eager")
    operands = operands_of(Case(dims=(256, 256)), "cpu")
    fast(*operands).sum().backward()
    request.getfixturevalue("deterministic")
    with pytest.raises(ValueError, match="largest dim with deterministic gradients is 192, not 256"):
        fast(*operands)


# NATTEN itself, whose flex kernels run forward on a CPU


@pytest.fixture
def real_natten(monkeypatch):
    module = pytest.importorskip("natten", minversion="0.21.5")
    monkeypatch.setattr(module, "HAS_LIBNATTEN", True)  # only the adapter reads this copy of the flag
    with stand_ins.installed("natten", module):
        yield module


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
@pytest.mark.parametrize(("sizes", "options"), GRIDS.values(), ids=GRIDS)
def test_natten_itself_has_the_oracles_neighbourhoods(real_natten, sizes, options):
    check_grid(sizes, options, "natten", "cpu", torch.float32, learns=False)


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
@pytest.mark.parametrize("options", [{}, {"scale": 0.0}, {"scale": -0.2}], ids=str)
def test_natten_itself_has_the_oracles_output_and_log_sum_exp(real_natten, options):
    check_case(Case(options, heads=(4, 2), dtype=torch.float32, learns=False), "natten", "cpu", with_lse=True)


@pytest.mark.parametrize(
    "name", ["natten", *(pytest.param(name, marks=pytest.mark.cuda) for name in FLASH if torch.cuda.is_available())]
)
def test_a_stand_in_has_the_real_signatures(name):
    def defaults(function):
        return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]

    stand_in = stand_ins.BUILDERS[name]()
    real = pytest.importorskip(stand_in.__name__, minversion=getattr(stand_in, "__version__", None))
    for function_name, function in inspect.getmembers(stand_in, inspect.isfunction):
        assert defaults(function) == defaults(getattr(real, function_name))[: len(defaults(function))], function_name


# The choice


@pytest.fixture
def verdict_on(monkeypatch):
    """Chooses as on a GPU of some compute capability, with all three libraries."""

    def verdict_on(capability, *features, wanted=None, dtype=torch.float16, dim=64, page_size=0):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
        choice.forget_verdicts()
        return choice.verdict(wanted, torch.device("cuda", 0), dtype, dim, dim, page_size, *features)

    with contextlib.ExitStack() as stack:
        for name, build in stand_ins.BUILDERS.items():
            stack.enter_context(stand_ins.installed(name, build(), on_cpu=False))
        yield verdict_on


@pytest.mark.parametrize(
    ("capability", "order"),
    [
        (52, ["sdpa"]),
        (75, ["natten", "sdpa"]),
        (80, ["flash2", "natten", "sdpa"]),
        (89, ["flash2", "natten", "sdpa"]),
        (90, ["flash3", "natten", "flash2", "sdpa"]),
        (100, ["natten", "flash2", "sdpa"]),
        (103, ["natten", "flash2", "sdpa"]),
        (120, ["flash2", "natten", "sdpa"]),
    ],
)
def test_each_library_that_goes_leaves_the_next_best(verdict_on, capability, order):
    with contextlib.ExitStack() as stack:
        for name in order[:-1]:
            assert verdict_on(capability) == name
            stack.enter_context(stand_ins.installed(name, None, on_cpu=False))
        assert verdict_on(capability) == order[-1]


@pytest.mark.parametrize(
    ("capability", "features", "needs", "chosen"),
    [
        (90, ["CAUSAL", "TOP_LEFT"], {}, "natten"),
        (90, ["NEIGHBORHOOD"], {}, "natten"),
        (90, [], {"dtype": torch.float32}, "natten"),
        (90, [], {"dim": 20}, "flash2"),
        (90, ["MASK"], {}, "sdpa"),
        (90, ["MASK", "LSE"], {}, "reference"),
        (90, ["SOFTCAP", "LSE"], {}, "flash3"),
        (90, ["SOFTCAP", "LSE", "GRADIENTS"], {}, "reference"),
        (90, ["GRADIENTS"], {"dim": 256}, "flash3"),
        (90, ["GRADIENTS", "DETERMINISM"], {"dim": 192}, "flash3"),
        (90, ["GRADIENTS", "DETERMINISM"], {"dim": 256}, "flash2"),
        (100, ["WINDOW"], {}, "flash2"),
        (80, ["PAGED"], {"page_size": 256}, "flash2"),
        (80, ["PAGED"], {"page_size": 16}, "sdpa"),
        (75, [], {"dtype": torch.bfloat16}, "sdpa"),
    ],
)
def test_the_choice_follows_the_options(verdict_on, capability, features, needs, chosen):
    assert verdict_on(capability, *features, **needs) == chosen


@pytest.mark.parametrize(
    ("version", "capability", "features", "dim", "chosen"),
    [
        ("0.21.5", 90, [], 256, "natten"),
        ("0.21.5", 90, ["CAUSAL"], 64, "flash2"),
        ("0.21.5", 90, ["PACKED"], 64, "flash2"),
        ("0.21.6", 90, ["CAUSAL", "PACKED", "GRADIENTS"], 128, "natten"),
        ("0.21.6", 90, [], 96, "flash2"),
        ("0.21.6", 90, ["GRADIENTS"], 256, "flash2"),
        ("0.21.6", 90, ["GRADIENTS", "DETERMINISM"], 64, "flash2"),
        ("0.21.6", 90, [], 512, "natten"),  # which flash2 cannot take
        ("0.21.5", 100, ["CAUSAL", "PACKED", "GRADIENTS"], 128, "natten"),
        ("0.21.5", 100, [], 96, "flash2"),
        ("0.21.5", 100, ["GRADIENTS", "DETERMINISM"], 64, "flash2"),
        ("0.21.6", 103, ["GRADIENTS", "DETERMINISM"], 96, "natten"),
        ("0.21.6", 100, [], 256, "flash2"),
    ],
)
def test_natten_goes_before_flash2_only_with_a_kernel_made_for_the_gpu(
    verdict_on, version, capability, features, dim, chosen
):
    sys.modules["natten"].__version__ = version
    with stand_ins.installed("flash3", None, on_cpu=False):
        assert verdict_on(capability, *features, dim=dim) == chosen


@pytest.mark.parametrize("capability", [90, 100])
def test_natten_itself_has_the_tuned_kernels_that_we_expect(real_natten, monkeypatch, request, capability):
    checks = sys.modules["natten.backends.configs.checks"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
    for name, value in {
        "HAS_LIBNATTEN": True,
        "is_cuda": lambda _: True,
        "get_device_cc": lambda _: capability,
    }.items():
        monkeypatch.setattr(checks, name, value)
    can_run = checks.can_run_cutlass_hopper_fmha if capability == 90 else checks.can_run_cutlass_blackwell_fmha
    for training in ((), (Feature.GRADIENTS,), (Feature.GRADIENTS, Feature.DETERMINISM)):
        if Feature.DETERMINISM in training:
            request.getfixturevalue("deterministic")
        for dim, pattern in itertools.product(range(8, 272, 8), ((), (Feature.CAUSAL,), (Feature.PACKED,))):
            x = torch.zeros(1, 4, 2, dim, dtype=torch.float16, requires_grad=bool(training))
            needs = Needs(torch.device("cuda"), x.dtype, dim, dim, 0, (*training, *pattern))
            expected = can_run(x, x, x, is_causal=Feature.CAUSAL in pattern, is_varlen=Feature.PACKED in pattern)
            assert natten.has_tuned_kernel(needs) == expected, needs


@pytest.mark.parametrize(
    ("wanted", "capability", "features", "needs", "reason", "able"),
    [
        ("flash3", 80, [], {}, "it does not run on sm80", "flash2, natten, sdpa"),
        ("native", 80, [], {}, "it runs on cpu, not cuda", "flash2, natten, sdpa"),
        ("flash2", 80, [], {"dtype": torch.float32}, "it does not take torch.float32", "natten, sdpa"),
        ("natten", 75, [], {"dtype": torch.bfloat16}, "it does not take torch.bfloat16 on sm75", "sdpa"),
        ("flash2", 80, [], {"dim": 512}, "its largest dim is 256, not 512", "natten, sdpa"),
        ("flash2", 80, [], {"dim": 0}, "its smallest dim is 1, not 0", "sdpa"),
        ("flash3", 90, [], {"dim": 20}, "its dims are multiples of 8, not 20 and 20", "flash2, sdpa"),
        ("flash2", 90, ["PAGED"], {"page_size": 16}, "its page size is a multiple of 256, not 16", "flash3, sdpa"),
        ("natten", 80, ["WINDOW", "MASK"], {}, "it does not support a sliding window or a mask", "sdpa"),
        (
            *("flash2", 80, ["KEY_LENGTHS", "GRADIENTS"], {}),
            *("it does not support key_lengths without pages with gradients", "sdpa"),
        ),
    ],
)
def test_a_refusal_names_its_reason_and_the_able(verdict_on, wanted, capability, features, needs, reason, able):
    expected = f"the attention backend {wanted!r} cannot take this call: {reason}. These can: {able}, reference"
    assert verdict_on(capability, *features, wanted=wanted, **needs) == expected


# Libraries that cannot be used


@pytest.fixture
def library_with_source(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:

        def install(name, source):
            stack.enter_context(stand_ins.installed(name, None))
            module = stand_ins.MODULES[name][-1]
            (tmp_path / f"{module}.py").write_text(source)
            monkeypatch.syspath_prepend(tmp_path)
            del sys.modules[module]

        yield install


def assert_out_of_the_way(name, obstacle):
    operands = operands_of(Case(), "cpu")
    assert obstacle in lw.attention_backends()[name]
    with pytest.raises(ValueError, match=f"'{name}' cannot take this call: .*{obstacle}.* These can: .*sdpa"):
        lw.attention(*operands, backend=name)
    assert lw.attention(*operands).shape == operands[0].shape


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_missing_library(name):
    with stand_ins.installed(name, None):
        assert_out_of_the_way(name, "is not installed")


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        ("raise ImportError('undefined symbol')", "is broken: ImportError: undefined symbol"),
        ("import its_own_extension", "is broken: ModuleNotFoundError: No module named 'its_own_extension'"),
        ("raise OSError('no libcudart')", "is broken: OSError: no libcudart"),
        ("raise SystemExit('no driver')", "is broken: SystemExit: no driver"),
    ],
)
def test_a_library_that_raises_on_import(library_with_source, name, source, obstacle):
    library_with_source(name, source)
    assert_out_of_the_way(name, obstacle)


@pytest.mark.parametrize(
    ("name", "source", "obstacle"),
    [
        ("flash2", "__version__ = '2.6.3'", "flash-attn 2.6.3 is too old; 2.7.0 or later is needed"),
        ("flash2", "", "flash-attn has no version"),
        ("flash3", "def flash_attn_func(q, k, v, softmax_scale=None): ...", "FlashAttention 3 is too old"),
        ("flash3", "", "FlashAttention 3 is broken: AttributeError"),
        ("natten", "__version__ = '0.17.5'", "NATTEN 0.17.5 is too old; 0.21.5 or later is needed"),
        ("natten", "__version__ = '0.100.0'; HAS_LIBNATTEN = False", "NATTEN was built without its CUDA kernels"),
    ],
)
def test_a_library_that_is_unfit(library_with_source, name, source, obstacle):
    library_with_source(name, source)
    assert_out_of_the_way(name, obstacle)


def test_a_library_is_imported_once_and_only_when_needed(library_with_source, capsys):
    library_with_source("flash2", "print('imported'); raise RuntimeError('no driver')")
    with refusal("flash2"):
        lw.attention(*operands_of(CASES["float32"], "cpu"), backend="flash2")
    assert capsys.readouterr().out == ""
    assert lw.attention_backends()["flash2"] == lw.attention_backends()["flash2"]
    with pytest.raises(ImportError, match="flash-attn is broken: RuntimeError: no driver"):
        _ = flash.LIBRARY2.module
    assert capsys.readouterr().out.count("imported") == 1
