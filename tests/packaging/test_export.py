import copy
import json
import re
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

import lampwork as lw
from lampwork.packaging import container
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from tests.diffusion import dit
from tests.packaging.models import Batch, Counter, Pair

X = torch.randn(4, 8)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.words.weight
        self.plain = torch.arange(8.0)

    def forward(self, batch, extras, *, mode="sum", unused=None):
        hidden = self.words(batch.ids) * batch.gain + self.plain + extras["pair"][1]
        total = hidden.sum() if mode == "sum" else hidden.amax()
        return Pair(self.head(hidden), [hidden.t(), None, 3]), {"total": total.item(), "again": Batch(batch.ids, total)}


def nested_call():
    return Batch(torch.tensor([1, 5, 2]), torch.rand(1)), {"pair": (7, torch.randn(8))}


def assert_nested(found, expected):
    assert (type(found[0]), type(found[1]["again"]), type(found[1]["total"])) == (Pair, Batch, float)
    found[1]["again"], expected[1]["again"] = vars(found[1]["again"]), vars(expected[1]["again"])
    assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_nested_inputs_and_outputs(packaged):
    model = Nested()
    package = packaged(model, nested_call(), {"mode": "max"})
    batch, extras = nested_call()
    assert_nested(package(batch, extras, mode="max"), model(batch, extras, mode="max"))
    assert_nested(package(extras=extras, mode="max", batch=batch, unused=None), model(batch, extras, mode="max"))
    for arguments, keywords, message in [
        ((batch, extras), {}, "input mode was fixed at 'max' when the model was exported, and cannot be 'sum'"),
        ((batch,), {"mode": "max"}, "input extras is missing"),
        ((batch, extras, 1), {}, "takes 2 arguments (batch, extras), not 3"),
        ((batch, extras), {"mode": "max", "other": 1}, "without an input other"),
        ((batch, extras), {"mode": "max", "unused": X}, "input unused was fixed at None"),
        ((batch, {"pear": 1}), {"mode": "max"}, "input extras must have the keys ['pair'], not ['pear']"),
        ((batch, {"pair": [7]}), {"mode": "max"}, "input extras['pair'] must be a tuple of 2 items"),
        ((X, extras), {"mode": "max"}, "input batch must be a tests.Batch"),
        ((Batch([1], X), extras), {"mode": "max"}, "input batch.ids must be a torch tensor or a NumPy array"),
        ((Batch(X, X), extras), {"mode": "max"}, "input batch.ids must be int64, not float32"),
        ((Batch(batch.ids[None], batch.gain), extras), {"mode": "max"}, "batch.ids must have 1 dimensions, not 2"),
        ((Batch(batch.ids[:2], batch.gain), extras), {"mode": "max"}, "must have size 3 in dimension 0, not 2"),
        ((Batch(batch.ids.to("meta"), X), extras), {"mode": "max"}, "batch.ids must be a dense tensor on the CPU"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            package(*arguments, **keywords)
    with pytest.raises(IndexError):
        package(Batch(batch.ids + 9, batch.gain), extras, mode="max")


def test_tied_weights_are_stored_once_as_safetensors(packaged):
    model = Nested()
    with zipfile.ZipFile(packaged(model, nested_call()).path) as archive:
        stored = safetensors.torch.load(archive.read("weights.safetensors"))
        assert "source/loader.c" in archive.namelist()
    assert_close(stored, {"words.weight": model.words.weight, "plain": model.plain})


def related(x, y, z, count):
    return x.view(-1, 2, 8).sum(1) + y[1:, None] * count, z.cumsum(0)[x.sum(0) > 0], x.shape[0] // 2


def related_call(n, count=3):
    return torch.randn(2 * n, 8), torch.randn(n + 1), torch.randn(8, n), count


def test_dynamic_sizes_and_their_relations(packaged):
    n = Dim("n", max=50)
    package = packaged(related, related_call(4), dynamic_shapes=({0: 2 * n}, {0: n + 1}, {1: n}, Dim.DYNAMIC))
    for call in (related_call(4), related_call(1, 9), related_call(50), related_call(0)):
        assert_close(package(*call), related(*call))
    x, y, z, count = related_call(4)
    for call, message in [
        ((x[:6], y, z, count), "input x must have size 8 in dimension 0, to match the other sizes, not 6"),
        (related_call(51), "input z must have in dimension 1 a size of at most 50, not 51"),
        ((x, y, z, 1.5), "input count must be an integer"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            package(*call)


def test_a_relation_that_tracing_found_is_checked(packaged):
    def function(x, y):
        return x * 2 if x.shape[0] > y.shape[0] else x

    package = packaged(function, (X, X[:2].clone()), dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    assert_close(package(X[:3], X[:2]), X[:3] * 2)
    with pytest.raises(ValueError, match=r"must satisfy .*x\.shape\[0\]"):
        package(X[:3], X)


def test_a_size_that_is_squeezed_may_not_be_one(packaged):
    package = packaged(lambda x: x.squeeze() + 1, (X,), dynamic_shapes=({0: Dim("n")},))
    with pytest.raises(ValueError, match="at least 2, not 1"):
        package(X[:1])


def test_a_size_may_not_be_less_than_an_index_needs(packaged):
    def model(a, b, c, d):
        return a[1] + b[:2].sum(0) + c[-1] + torch.cat([d, torch.ones(2, 8)])[1]

    package = packaged(model, (X,) * 4, dynamic_shapes=[{0: Dim.AUTO}, {0: Dim.AUTO}, {0: Dim("c")}, {0: Dim("d")}])
    least = [X[:2], X[:2], X[:1], X[:0]]
    assert package(*least).tolist() == model(*least).tolist()
    for number, name in enumerate("abc"):
        with pytest.raises(ValueError, match=f"input {name} .* at least {len(least[number])}, not"):
            package(*least[:number], least[number][1:], *least[number + 1 :])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, image, total):
        total += image.sum((0, 1))
        with torch.no_grad():
            image = self.norm(image)
        with torch.autocast("cpu"):
            return self.conv(image).float()


@pytest.mark.parametrize("form", ["module", "program", "functional program"])
def test_a_model_in_training_mode_that_writes_to_an_input(packaged, form, monkeypatch):
    model, example = Stateful(), (torch.randn(2, 3, 5, 5), torch.zeros(5, 5))
    if form == "module":
        package = packaged(model, example)
    else:
        program = torch.export.export(model, example, dynamic_shapes=({0: Dim("n")}, None))
        program = program.run_decompositions({}) if form == "functional program" else program
        monkeypatch.setattr(ShapeEnv, "__init__", lambda *_, **__: pytest.fail("a second shape environment was made"))
        package = packaged(program)
    assert model.norm.num_batches_tracked == 0
    ours, eagers = np.zeros((5, 10), np.float32)[::-1, ::2], torch.zeros(5, 5)
    for _ in range(2):
        image = torch.randn(2, 5, 5, 3).permute(0, 3, 1, 2)
        assert_close(torch.from_numpy(package(image.numpy(), ours)), model(image, eagers), atol=0.02, rtol=0.02)
    assert_close(torch.from_numpy(ours.copy()), eagers)
    with pytest.raises(ValueError, match="total is written, so it must not overlap input image"):
        package(image, image[0, 0])


def test_each_instance_has_its_own_buffers(packaged):
    first = packaged(Counter(), (torch.ones(2),))
    results = [first(torch.ones(2)) for _ in range(3)]
    assert [float(one[0]) for one in results] == [1, 2, 3]
    assert lw.load(first.path)(torch.ones(2))[0] == 1


def needs_torch(x, scale):
    chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return F.dropout(chosen, 0.5) + torch.linalg.svdvals(x).sum() * scale.mul_(2)


def test_what_is_left_to_torch(packaged):
    package = packaged(needs_torch, (X, torch.ones(1)), dynamic_shapes=({0: Dim("n")}, None))
    for x in (torch.rand(8, 3).t(), -torch.rand(5, 8)):
        outcomes = []
        for function, convert in ((needs_torch, lambda x: x), (package, lambda x: x), (package, torch.Tensor.numpy)):
            torch.manual_seed(0)
            result = function(
                convert(x.contiguous() if function is needs_torch else x), convert(scale := torch.ones(1))
            )
            outcomes.append((torch.as_tensor(result), scale))
        assert_close(outcomes[1:], outcomes[:1] * 2)
    with pytest.raises(lw.UnsupportedError, match="svd"):
        packaged(needs_torch, (X, torch.ones(1)), strict=True)


def test_one_tensor_given_twice_is_two_inputs(packaged):
    assert_close(packaged(lambda a, b: a - b, (X, X))(X, X * 3), X * -2)


def test_a_method_keeps_its_modules_names(packaged):
    model = nn.Sequential(nn.Linear(8, 2))
    package = packaged(model.forward, (X,))
    package.load_weights({"0.bias": model[0].bias.add_(1)})
    assert_close(package(X), model(X))


def test_attention_and_half_precision(packaged):
    def function(x, varlen):
        return lw.attention(x, x, x, varlen=varlen, causal=True)

    x = torch.randn(1, 12, 2, 8, dtype=torch.bfloat16)
    package, varlen = packaged(function, (x, lw.Varlen.from_lengths([5, 7]))), lw.Varlen.from_lengths([8, 1, 0, 3])
    assert_close(package(x, varlen), function(x, varlen))
    with pytest.raises(ValueError, match="query_offsets end at 20, but the query has 12 tokens"):
        package(x, lw.Varlen.from_lengths([10, 10]))


def test_a_package_as_a_diffusers_forward(packaged):
    model, (latents, steps, labels) = dit()
    expected = model(latents, steps, labels)
    model.forward = packaged(model, (latents,), {"timestep": steps, "class_labels": labels})
    found = model(latents, steps, class_labels=labels, return_dict=True)
    assert type(found) is type(expected)
    assert_close(found.sample, expected.sample)


def test_load_weights_checks_everything_first(packaged):
    model, call = Nested(), nested_call()
    package, other = packaged(model, call), copy.deepcopy(model)
    other.words.weight.mul_(2)
    good = other.words.weight
    for bad, message in [
        ({"word.weight": good}, "did you mean 'words.weight'?"),
        ({"plain": torch.ones(9)}, "weight plain must be float32 (8,), not float32 (9,)"),
        ({"plain": np.ones(8)}, "weight plain must be float32 (8,), not float64 (8,)"),
        ({"plain": [1] * 8}, "weight plain must be a torch tensor or a NumPy array"),
        ({"head.weight": good + 1}, "head.weight is tied"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            package.load_weights({"words.weight": good} | bad)
        assert_nested(package(*call), model(*call))
    given = {name: weight.t().contiguous().t() for name, weight in other.state_dict().items()}
    package.load_weights(given)
    given["words.weight"].zero_()
    assert_nested(package(*call), other(*call))
    assert_nested(lw.load(package.path)(*call), model(*call))


def test_a_name_stays_text(packaged):
    key = '"*/ \\ ??/ %s%n {} é\n'
    package = packaged(lambda x: {key: x[key] + 1}, ({key: X},))
    assert_close(package({key: X}), {key: X + 1})
    with pytest.raises(ValueError, match=re.escape(f"input x[{key!r}] must be float32")):
        package({key: X.double()})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_weights_in_float8(dtype, packaged):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factors", torch.randn(8).to(dtype))

        def forward(self, x):
            return x * self.factors.float()

    package = packaged(model := Scale(), (X,))
    assert_close(package(X), model(X))
    with zipfile.ZipFile(package.path) as archive:
        (stored,) = safetensors.torch.load(archive.read(container.WEIGHTS)).values()
    assert (stored.dtype, stored.float().tolist()) == (dtype, model.factors.float().tolist())
    package.load_weights((other := Scale()).state_dict())
    assert_close(package(X), other(X))


def test_a_failed_export_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    (path := tmp_path / "model.lwp").write_text("earlier")
    with pytest.raises(lw.PackageError, match="float8"):
        lw.export(lambda x: x.clone(), (X.to(torch.float8_e5m2),), path=path, targets="baseline")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(container.os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        lw.export(torch.relu, (X,), path=path, targets="baseline")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.lwp", "earlier")]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"path": "model.so"}, ValueError, r"must end in \.lwp"),
        ({"path": "no/such/folder/model.lwp"}, FileNotFoundError, "no folder"),
        ({"targets": ["sse"]}, ValueError, "targets must be some of"),
        ({"args": X}, TypeError, "args must be a tuple"),
        ({"stict": True}, TypeError, "did you mean 'strict'"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, keywords, error, message):
    with pytest.raises(error, match=message):
        lw.export(lambda x: pytest.fail("it was traced"), **{"args": (X,), "path": tmp_path / "a.lwp"} | keywords)


def test_every_target_is_built_and_the_best_is_chosen(tmp_path):
    path = lw.export(torch.tanh, (X,), path=tmp_path / "model.lwp")
    with zipfile.ZipFile(path) as archive:
        offered = json.loads(archive.read("manifest.json"))["targets"]
    runnable = [target.name for target in runnable_instruction_sets()]
    assert set(runnable) <= set(offered)
    assert lw.load(path).target == runnable[0]
    for target in runnable:
        with lw.options(cpu_target=target):
            package = lw.load(path, threads=3)
        assert package.target == target
        assert_close(package(X), X.tanh())
