"""Packages from the inductor backend. A build is slow, so the default run has one, and one test that uses it."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import lampwork as lw
from tests.packaging import c_caller
from tests.packaging.models import Batch, Pair
from tests.packaging.shipped import define, ops
from tests.packaging.zips import WEIGHTS, manifest_of, members_of, with_manifest

DEVICES = ["cpu", *([pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else [])]
BOTH_INSIDE = threading.Barrier(2, timeout=600)


def meet(x):
    BOTH_INSIDE.wait()
    return x + 1


define("meet(Tensor x) -> Tensor", meet, torch.empty_like)
define("lying(Tensor x) -> Tensor", lambda x: x[1:].clone(), torch.empty_like)
define("same(Tensor(a) x) -> Tensor(a)", lambda x: x.view_as(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.table.weight
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, batch, total, *, shift, mode="sum"):
        self.calls += 1
        scores = self.head(self.table(batch.ids)) * ops.checked(batch.gain)[:, None]
        total += scores.sum(0)
        summed = torch.ops.carried.running_sum(batch.gain.cpu(), 1.0)
        made = scores + self.calls + shift
        return {
            "pair": Pair(made, made),
            "rows": len(batch.ids.shape) * batch.ids.shape[0],
            "summed": summed,
            "sum": batch.gain.sum(),
        }


def batch_of(rows, device):
    return Batch(torch.arange(rows, device=device) % 7, (torch.arange(2.0 * rows, device=device) % 3)[::2])


def export(model, args, folder, backend="inductor", **options):
    return Path(lw.export(model, args, path=folder / "model.lwp", backend=backend, **options))


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("device", DEVICES)
def test_a_package_from_inductor(device, loaded_library, bare_python, tmp_path, subtests):
    model, rows = Model().to(device), Dim("rows", max=9000)
    for parameter in model.parameters():
        parameter.copy_(parameter.mul(2).round())  # so that arithmetic is exact
    with loaded_library() as library:
        path = export(
            model,
            (batch_of(5, device), torch.zeros(7, device=device)),
            tmp_path,
            kwargs={"shift": 3},
            dynamic_shapes={"batch": [{0: rows}, {0: rows}], "total": None, "shift": Dim.DYNAMIC},
            op_libraries=[library],
            backend="inductor" if device == "cpu" else "auto",
        )
    model.calls.zero_()
    package = lw.load(path)

    def assert_agrees(rows=6, shift=4):
        batch, totals = batch_of(rows, device), [torch.ones(14, device=device)[::2] for _ in range(2)]
        results = package(batch, totals[0], shift=shift)
        assert_close((results, totals[0]), (model(batch, totals[1], shift=shift), totals[1]), rtol=0, atol=0)
        return results

    with subtests.test("sizes, numbers and writes"):
        for size, shift in ((5, 3), (1, 1), (5000, 0)):
            results = assert_agrees(size, shift)
        assert type(results["pair"]) is Pair
        assert results["pair"].first.data_ptr() != results["pair"].second.data_ptr()

    with subtests.test("inputs are checked before anything runs"):
        batch, total = batch_of(7, device), torch.zeros(7, device=device)
        for arguments, message in [
            ((Batch(batch.ids, batch.gain[:3]), total), "batch.gain must have size 7 in dimension 0"),
            ((Batch(batch.ids.int(), batch.gain), total), "batch.ids must be int64, not int32"),
            ((batch_of(9001, device), total), "at most 9000"),
            ((batch_of(0, device), total), "at least 1"),
            ((batch, total.to("meta")), "total must be a dense tensor on"),
            ((batch, batch.gain), "total is written, so it must not overlap input batch.gain"),
            ((batch, total[:1].expand(7)), "total is written, so it must not be broadcast"),
        ]:
            with pytest.raises(ValueError, match=message):
                package(*arguments, shift=3)
        assert_agrees()

    with subtests.test("tied weights are stored once, and are replaced together"):
        assert manifest_of(path)["weight_order"] == ["table.weight", "head.bias", "calls"]
        assert not any(
            model.table.weight.cpu().numpy().tobytes() in content
            for name, content in members_of(path).items()
            if name != WEIGHTS
        )
        package.load_weights({"head.weight": model.table.weight.add_(1)})
        assert_agrees()

    with subtests.test("NumPy"):
        batch, total, expected_total = batch_of(3, "cpu"), torch.zeros(7).numpy(), torch.zeros(7, device=device)
        results = package(Batch(batch.ids.numpy(), batch.gain.numpy()), total, shift=2)
        expected = model(batch_of(3, device), expected_total, shift=2)
        assert results["pair"].first.tolist() == expected["pair"].first.tolist()
        assert (type(results["summed"]), total.tolist()) == (type(total), expected_total.tolist())

    with subtests.test("threads lose no write, and each instance has its own buffers"):
        package, before = lw.load(path, threads=1), torch.get_num_threads()
        model.table.weight.sub_(1)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: package(batch_of(4, device), torch.zeros(7, device=device), shift=2), range(40)))
        model.calls.fill_(40)
        assert_agrees()
        assert torch.get_num_threads() == before

    with subtests.test("an operator's error"), pytest.raises(ArithmeticError, match="a negative value"):
        package(Batch(batch.ids.to(device), -batch.gain.to(device)), torch.zeros(7, device=device), shift=2)

    needs = manifest_of(path)["torch"]
    for change, message in [
        ({"version": "2.0.1"}, "Inductor binds it to torch 2.0.1, and this is torch 2"),
        ({"inductor": needs["inductor"] | {"cpu_features": ["avx9000"]}}, "needs a CPU with avx9000"),
        ({"inductor": needs["inductor"] | {"device": "cuda", "capability": [1, 0]}}, "sees none|capability 1.0"),
    ]:
        with subtests.test(message), pytest.raises(lw.PackageError, match=message):
            lw.load(with_manifest(path, tmp_path / "other.lwp", torch=needs | change))

    with subtests.test("without torch"):
        script = """
            import json, sys, lampwork as lw
            try:
                lw.load(sys.argv[1])
            except lw.PackageError as error:
                print(json.dumps(str(error)))
        """
        assert f"not installed, to run code that Inductor built for torch {torch.__version__}" in bare_python(
            script, path
        )

    with subtests.test("from C"):
        program = c_caller.build(Path(__file__).with_name("caller.c"), path, tmp_path / "c", ["gcc"])
        with (
            c_caller.running(program) as c,
            pytest.raises(lw.PackageError, match="inductor backend, so it needs Python"),
        ):
            c.open(path)


def test_what_inductor_cannot_do_is_refused_by_name(tmp_path):
    with pytest.raises(lw.PackageError, match="shipped::same returns one of its arguments"):
        export(lambda x: ops.same(x) + 1, (torch.ones(3),), tmp_path)
    with pytest.raises(lw.PackageError, match="only the native backend.* quantize"):
        export(torch.sin, (torch.ones(3),), tmp_path, quantize="int8")
    with pytest.raises(ValueError, match="built by the native backend, by triton or by inductor, not by 'eager'"):
        lw.export(torch.sin, (torch.ones(3),), path=tmp_path / "model.lwp", backend="eager")
    with pytest.raises(lw.PackageError, match="not on meta"):
        lw.export(torch.sin, (torch.ones(3, device="meta"),), path=tmp_path / "model.lwp")
    with pytest.raises(lw.PackageError, match="native backend runs on the CPU, and the model has tensors on meta"):
        lw.export(torch.sin, (torch.ones(3, device="meta"),), path=tmp_path / "model.lwp", backend="native")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_new_process_needs_only_the_package_and_no_compiler(loaded_library, tmp_path):
    def model(x):
        summed = torch.ops.carried.running_sum(x * 2, 1.0)
        torch.ops.carried.add_index(summed)
        return summed - 1

    with loaded_library() as library:
        path = export(
            model,
            (torch.ones(4),),
            tmp_path,
            dynamic_shapes=[{0: Dim("n")}],
            op_libraries=[library],
            targets=["baseline"],
        )
    script = "import sys, torch, lampwork as lw; print(lw.load(sys.argv[1])(torch.arange(9.0)).tolist())"
    done = subprocess.run([sys.executable, "-c", script, path], env={"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == model(torch.arange(9.0)).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_two_threads_are_inside_at_once_and_a_wrong_fake_kernel_is_named(device, tmp_path):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: ops.meet(x * 2), lambda x: ops.lying(x), (x,))

    x = torch.ones(3, device=device)
    package = lw.load(export(model, (x,), tmp_path))
    with ThreadPoolExecutor(2) as pool:
        assert [one.tolist() for one in pool.map(package, (x, x * 2))] == [[3, 3, 3], [5, 5, 5]]
    with pytest.raises(RuntimeError, match=r"shipped::lying gave torch.float32 \[2\], but its fake kernel"):
        package(-x)


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, image, pairs):
        features = self.conv(self.norm(image)).flatten(2).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(features, features, features)
        noise = torch.rand(3, device=image.device) + torch.tensor([1.0, 2.0, 3.0], device=image.device)
        return attended, noise, pairs.view(-1, 2).sum(1), pairs[pairs > 1], self.norm.running_mean, image


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_training_mode_draws_relations_and_other_layouts(device, tmp_path):
    def inputs(rows):
        return torch.randn(rows, 3, 6, 6, device=device), torch.arange(2.0 * rows + 2, device=device)

    model, (image, pairs) = Trained().to(device), inputs(4)
    example = image.contiguous(memory_format=torch.channels_last), pairs
    package = lw.load(export(model, example, tmp_path, dynamic_shapes=[{0: Dim.AUTO}] * 2))
    for rows in (4, 7):
        given = inputs(rows)
        torch.manual_seed(rows)
        results = package(*given)
        torch.manual_seed(rows)
        assert_close(results, model(*given))
        assert results[-1].data_ptr() != given[0].data_ptr()
    with pytest.raises(ValueError, match=r"must satisfy .*pairs.shape\[0\]"):
        package(image, pairs[:-1])
