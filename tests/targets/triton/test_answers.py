"""The generated kernels give eager's answers, on what the CPU's kernels are tested with."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from benchmarks import workloads
from benchmarks.measure import TOLERANCE, error_in_norm, relative_error
from lampwork.runtime.gpu import faults
from lampwork.support.trees import map_leaves
from tests.agreement import assert_agrees, assert_native, assert_same, outcomes
from tests.attn import test_attention_backends as attention
from tests.compiler import test_architectures as architectures
from tests.compiler.fuzz.judge import check
from tests.compiler.fuzz.test_random_programs import batches
from tests.lowering.cases import CASES
from tests.lowering.conformance import trials
from tests.lowering.conformance.test_sample import NATIVE, modes_of
from tests.targets.triton.samples import sample


def each(name, items, every):
    return pytest.mark.parametrize(("device", name), sample(list(items), every), indirect=["device"])


def on_the_cpu(tree):
    """With the same strides and sharing."""
    storages = {}

    def move(x):
        if not isinstance(x, torch.Tensor):
            return x
        storage = storages.setdefault(x.untyped_storage().data_ptr(), x.untyped_storage().cpu())
        moved = torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
        return moved.requires_grad_(x.requires_grad)

    return map_leaves(move, tree)


@each("name", CASES, 3)
def test_a_case(device, name):
    """Eager runs on the CPU, since on a GPU a bad index would end the process's context."""
    draws = name == "random_draws_keep_program_order"
    with device if draws else torch.device("cpu"):
        function, eager_calls = CASES[name]()
        expected = outcomes(function, eager_calls)
    with device:
        function, calls = CASES[name]()
        compiled = lw.compile(function, fullgraph=not draws, on_limit="error")

        def to_the_end(*arguments):
            result = compiled(*arguments)
            torch.get_device_module(device).synchronize()
            faults.raise_any()
            return result

        actual = outcomes(to_the_end, calls)
    assert_same(on_the_cpu((actual, calls)), on_the_cpu((expected, eager_calls)))
    assert "@triton.jit" in lw.explain(compiled).source


@each("name", NATIVE, 5)
def test_an_operator(device, name):
    modes = modes_of(name)
    verdict = trials.run(name, modes[NATIVE.index(name) * 7 % len(modes)], 3, device.type)
    assert verdict.failures == []


@each("number", range(4), 4)
def test_random_programs(device, number):
    batch = batches(0)[-number]
    with device:
        check(*batch)


@each("name", attention.CASES, 7)
def test_attention(device, name):
    if "triton" not in (case := attention.CASES[name]).refused_by:
        attention.check_case(case, "triton", device, with_lse=True)
    else:
        with attention.refusal("triton"):
            attention.check_case(case, "triton", device, with_lse=True)


LONG = {
    "causal, grouped": attention.Case({"causal": "bottom_right"}, batch=1, queries=300, keys=450, heads=(2, 1)),
    "window": attention.Case({"window": (260, 70)}, batch=1, queries=600, keys=600, heads=(1, 1), dims=(64, 64)),
    "decoding": attention.Case({"key_lengths": torch.tensor([700])}, batch=1, queries=1, keys=900, heads=(4, 1)),
    "packed": attention.packed([150, 0, 290], [150, 0, 290], padding=5, heads=(1, 1), causal=True),
    "bfloat16": attention.Case({}, batch=9, queries=999, keys=999, heads=(2, 2), dims=(128, 128), dtype=torch.bfloat16),
}


@each("name", LONG, 2)
def test_attention_over_many_blocks(device, name):
    case = LONG[name] if device.type == "cuda" else LONG[name]._replace(batch=1, queries=min(LONG[name].queries, 445))
    attention.check_case(case, "triton", device, with_lse=True)


@each("name", attention.GRIDS, 6)
def test_neighbourhoods(device, name):
    attention.check_grid(*attention.GRIDS[name], "triton", device, torch.float16)


def resnet():
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    model = transformers.ResNetForImageClassification(config)
    return workloads.FirstOutput(model, "pixel_values"), [(torch.randn(2, 3, 20, 28),), (torch.randn(3, 3, 33, 20),)]


MODELS = {name: getattr(architectures, name) for name in ("encoder", "decoder", "diffusion_transformer", "unet")}
MODELS["resnet"] = resnet


@each("name", MODELS, 4)
@pytest.mark.usefixtures("without_gradients")
def test_a_small_model_at_two_sizes(device, name):
    model, calls = MODELS[name]()
    compiled = lw.compile(model.to(device), fullgraph=True, strict=True)
    for call in calls[: 2 if device.type == "cuda" else 1]:
        inputs = [x.to(device) for x in call]
        for _ in range(3):  # one by one, as a new CUDA graph, and as that graph again
            assert relative_error(compiled(*inputs), model(*inputs)) < TOLERANCE
            if device.type == "cpu":
                break


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_products_of_each_kind(device, dtype):
    def products(x, row, weight, image, filters, grouped, depthwise):
        image = F.conv2d(image, filters, stride=(1, 2), padding=(1, 2), dilation=(1, 2)).relu()
        mixed = F.conv2d(image, grouped, groups=2) + F.conv2d(image, depthwise, padding=1, groups=16)
        return F.gelu(x @ weight.T), row @ weight.T, row[:, :19] @ weight, x @ x.mT, x[..., :1] @ row[:, :1], mixed

    shapes = (2, 17, 40), (1, 40), (19, 40), (2, 8, 5, 9), (16, 8, 3, 3), (16, 8, 1, 1), (16, 1, 3, 3)
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    exact = products(*(x.double() for x in inputs))
    compiled = lw.compile(products, fullgraph=True, strict=True)
    for ours, wanted in zip(compiled(*inputs), exact, strict=True):
        assert error_in_norm(ours.double(), wanted) < max(2 * torch.finfo(dtype).eps, 1e-6)
    assert lw.explain(compiled).library_ops == []


def test_rows_that_vary_have_kernels_for_few_and_for_many(device):
    weight = torch.randn(24, 24, device=device)
    calls = [(torch.randn(rows, 24, device=device), weight) for rows in (5, 128, 129, 300)]
    compiled = assert_native(lambda x, weight: x @ weight, *calls)
    assert lw.explain(compiled).source.count("def lw_matmul") == 2


def test_long_reductions_are_split_at_any_size(device):
    def reductions(x):
        return x.sum(), x.amax(0), (x > 3).any(), x.var()

    compiled = assert_native(reductions, *[(torch.randn(rows, 37, device=device),) for rows in (2003, 5)], atol=1e-3)
    assert lw.explain(compiled).kernels > 5


def test_a_kernel_may_have_several_results(device):
    def add_and_norm(x, y):
        total = x + y
        return total, F.layer_norm(total, (40,))

    assert lw.explain(assert_native(add_and_norm, tuple(torch.randn(2, 33, 40, device=device)))).kernels == 1


def test_sums_into_one_place_repeat_exactly_under_deterministic_algorithms(device):
    inputs = torch.zeros(3, 5, device=device), torch.arange(40, device=device) % 3, torch.randn(40, 5, device=device)
    assert "atomic_add" in lw.explain(assert_native(lambda x, at, y: x.index_add(0, at, y), inputs)).source
    torch.use_deterministic_algorithms(True)
    try:
        assert "atomic" not in lw.explain(assert_native(lambda x, at, y: x.index_add(0, at, y), inputs)).source
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("is_autocast", [False, True], ids=["float32", "autocast"])
def test_training(device, is_autocast):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv, self.norm = nn.Embedding(9, 32), nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6)
            self.layer, self.last = nn.TransformerEncoderLayer(32, 2, 48, dropout=0.0), nn.RMSNorm(32)

        def forward(self, ids):
            x = F.dropout(self.norm(self.conv(self.table(ids))), 0.2)
            return F.cross_entropy(self.last(self.layer(x)).flatten(0, 1), ids.flatten())

    def gradients(function):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled=is_autocast):
            loss = function(ids)
        return torch.cat(
            [loss.detach()[None], *(x.flatten() for x in torch.autograd.grad(loss, list(model.parameters())))]
        )

    model, ids = Model().to(device), torch.randint(9, (3, 6), device=device)
    compiled = lw.compile(model, fullgraph=True)
    assert error_in_norm(gradients(compiled), gradients(model)) < (5e-2 if is_autocast else 1e-5)
    assert lw.explain(compiled).kernels > 10


def test_sizes_from_data_loops_and_tensors_on_the_cpu(device):
    def function(x, factor, on_the_cpu):
        grown = torch.while_loop(lambda y: y.sum() < 99, lambda y: (y * 2,), (x.abs(),))[0]
        return x[x > 0].cumsum(0) * factor, grown, x.median(), (x * on_the_cpu).cpu() + 1

    calls = [
        (torch.randn(n, device=device), factor, torch.tensor(factor)) for n, factor in ((9, 1.5), (14, 2.5), (3, 0.5))
    ]
    with torch.no_grad():
        assert_agrees(function, *calls, strict=False)
