import ctypes
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from typer.testing import CliRunner

import lampwork as lw
from lampwork.cli import bench, demo
from lampwork.cli.app import app
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from tests import libraries
from tests.redis_server import free_port

pytestmark = pytest.mark.usefixtures("own_folder")

BEST = runnable_instruction_sets()[0].name
SCRIPT = """
import torch
from torch import nn

print("noise from the script")

def net():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2))).eval(), (torch.randn(2, 8),)

def wide():
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64, bias=False))
    return model, (torch.randn(2, 64),)

def rows():
    return [torch.randn(50, 64), {"input": torch.randn(50, 64)}]

def branching():
    def model(x):
        return x + 1 if x.sum() > 0 else x - 1
    return model, (torch.ones(3),)

def unfit():
    return nn.Linear(8, 8), (torch.randn(3),)

def bare():
    return nn.Linear(8, 8)

def failing():
    raise KeyError("weights")
"""


@pytest.fixture(autouse=True)
def _brief(monkeypatch, own_folder):
    monkeypatch.setattr(bench, "ROUNDS", 1)
    monkeypatch.setattr(bench, "LEAST_SECONDS", 0)
    monkeypatch.setattr(demo, "LAYERS", 1)
    Path("mon modèle.py").write_text(SCRIPT)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    def both(x, y):
        return {"sum": x + y, "difference": x - y}

    path = tmp_path_factory.mktemp("package") / "both.lwp"
    return lw.export(both, (torch.ones(2, 3), torch.ones(2, 3)), path=path, targets=[BEST])


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def as_json(*arguments, status=0):
    outcome = run(*arguments, "--json")
    assert outcome.exit_code == status, outcome.output
    return json.loads(outcome.stdout)


def assert_refused(arguments, cause):
    outcome = run(*arguments)
    lines = outcome.stderr.replace("noise from the script\n", "").splitlines()
    assert (outcome.exit_code, outcome.stdout, len(lines)) == (2, "", 1), outcome.output
    assert lines[0].startswith("error: ")
    assert cause in lines[0]


def scaling_by(factor):
    return lambda graph, _: lambda *inputs: [output * factor for output in graph(*inputs)]


def test_the_demo_runs_natively_and_agrees():
    result = as_json("demo")
    assert result["relative_error"] < 1e-4
    assert result["kernels"] > 0
    assert result["fallback_ops"] == []
    assert result["speedup"] == pytest.approx(result["eager_ms"] / result["compiled_ms"])


@pytest.mark.parametrize(
    ("factor", "status", "verdict"), [(1.0, 0, "agrees"), (1.001, 1, "DIFFERS"), (math.nan, 1, "DIFFERS")]
)
def test_the_demo_checks_the_result(factor, status, verdict):
    with lw.options(backend=scaling_by(factor)):
        outcome = run("demo")
    assert outcome.exit_code == status
    assert verdict in outcome.stdout
    assert "Speed-up" in outcome.stdout


@pytest.mark.parametrize(
    ("variable", "cause"), [("LAMPWORK_CPU_TARGET", "must be one of"), ("LAMPWORK_CC", "lampwork[cc]")]
)
def test_a_bad_setting_in_the_environment(monkeypatch, variable, cause):
    monkeypatch.setenv(variable, "no-such-thing")
    assert_refused(["demo"], cause)


def test_bench_takes_options_and_times_kernels():
    result = as_json("bench", "mon modèle.py:net", "--kernels", "--option", "cpu_target=baseline")
    assert (result["target"], result["agrees"], result["inputs"]) == ("baseline", True, {"args[0]": [2, 8]})
    assert sum(one["launches"] for one in result["kernel_times"]) == result["kernels"]


def test_check_passes_fails_and_skips():
    assert [one["status"] for one in as_json("check", "mon modèle.py:net")["checks"]] == ["passed"] * 5
    checks = as_json("check", "mon modèle.py:branching", status=1)["checks"]
    assert [one["status"] for one in checks] == ["failed", "skipped", "skipped", "failed", "failed"]
    assert "mon modèle.py:19" in checks[0]["reason"]


def test_explain_gives_line_cause_and_remedy():
    outcome = run("explain", "mon modèle.py:branching", "--html", "le rapport.html")
    assert outcome.exit_code == 0
    for text in (outcome.stdout, Path("le rapport.html").read_text()):
        assert "mon modèle.py:19" in text
        assert "torch.cond" in text
    (only,) = as_json("explain", "mon modèle.py:branching")["graph_breaks"]
    assert only["line"].endswith("mon modèle.py:19")


def test_accuracy_gives_the_cost_of_each_layer():
    assert "int8" in run("accuracy", "mon modèle.py:wide").stdout
    given = "--inputs", "mon modèle.py:rows", "--calibration", "mon modèle.py:rows"
    found = as_json("accuracy", "mon modèle.py:wide", "--format", "int4", *given, "--keep-float", "0")
    (layer,), (whole,) = found["layers"], found["results"].values()
    assert (found["calls"], layer["name"], layer["format"]) == (2, "2", "int4")
    assert 0.01 < layer["error_of_weights"] < layer["error"] < 0.1
    assert whole == pytest.approx(layer["error"], rel=0.02)

    assert_refused(["accuracy", "mon modèle.py:net"], "no layer that ran")
    assert_refused(["accuracy", "mon modèle.py:wide", "--keep-float", "head"], "matches no module")
    assert_refused(["accuracy", "mon modèle.py:wide", "--inputs", "rows"], "must name a function")
    assert_refused(
        ["accuracy", "mon modèle.py:wide", "--inputs", "mon modèle.py:failing"], "must return a list of calls"
    )


def test_explain_bisects_a_wrong_result():
    with lw.options(backend=scaling_by(2)):
        finding = as_json("explain", "mon modèle.py:net", "--bisect", status=1)["finding"]
    assert finding["operator"] == "linear"
    assert Path(finding["reproducer"]).exists()


def test_a_pt2_file_is_a_model():
    torch.export.save(torch.export.export(torch.nn.Linear(4, 4), (torch.ones(2, 4),)), "saved.pt2")
    assert as_json("bench", "saved.pt2", "--fullgraph")["agrees"]
    Path("saved.lwp").write_text("the user's own")
    exported = as_json("export", "saved.pt2", "--target", BEST)
    assert (exported["path"], exported["agrees"]) == ("saved_2.lwp", True)
    assert Path("saved.lwp").read_text() == "the user's own"


def small_transformers_model(kind):
    import transformers as t

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    if kind == "language":
        return t.LlamaForCausalLM(t.LlamaConfig(vocab_size=64, **sizes))
    if kind == "vision":
        return t.ViTModel(t.ViTConfig(image_size=16, patch_size=8, **sizes))
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    return t.WhisperForConditionalGeneration(t.WhisperConfig(d_model=16, max_source_positions=8, **halves))


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("language", {"input_ids": [None, None], "attention_mask": [None, None]}),
        ("vision", {"pixel_values": [None, 3, 16, 16]}),
        ("speech", {"input_features": [None, 80, 16], "decoder_input_ids": [None, None]}),
    ],
)
def test_a_hugging_face_folder_exports_with_open_sizes(kind, inputs):
    small_transformers_model(kind).save_pretrained("un dossier")
    exported = as_json("export", "un dossier", "--target", BEST)
    assert (exported["path"], exported["agrees"], exported["torch"]) == ("un dossier.lwp", True, None)
    assert {one["name"]: one["shape"] for one in exported["inputs"]} == inputs


def save_timm_model(folder):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)


@pytest.mark.parametrize(
    ("save", "inputs", "result"),
    [
        (lambda folder: libraries.embedder().save(folder), ["input_ids", "attention_mask"], [None, 16]),
        (lambda folder: libraries.pipeline().save_pretrained(folder), ["sample", "timestep"], [None, 3, 8, 8]),
        (save_timm_model, ["x"], [None, 1000]),
    ],
    ids=["sentence-transformers", "diffusers", "timm"],
)
def test_the_folders_of_other_libraries_export(save, inputs, result):
    save("model")
    exported = as_json("export", "model", "--target", BEST)
    assert (exported["agrees"], exported["torch"]) == (True, None)
    assert ([one["name"] for one in exported["inputs"]], exported["outputs"][0]["shape"]) == (inputs, result)


@pytest.mark.parametrize(
    "inputs", [["x.npy", "y.npy"], ["y=y.npy", "x.npy"], ["named.npz"], ["unnamed.npz"], ["named.safetensors"]]
)
@pytest.mark.parametrize(("output", "read"), [("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file)])
def test_run_reads_and_writes_each_format(package, inputs, output, read):
    x, y = np.random.default_rng(0).random((2, 2, 3), dtype=np.float32)
    np.save("x.npy", np.asfortranarray(x)), np.save("y.npy", y.astype(">f4"))
    np.savez_compressed("named.npz", y=y, x=x), np.savez("unnamed.npz", x, y)
    safetensors.numpy.save_file({"x": x, "y": y}, "named.safetensors", metadata={"by": "a test"})
    names = [one["name"] for one in as_json("run", package, *inputs, "-o", output)["outputs"]]
    np.testing.assert_array_equal([read(output)[name] for name in names], [x + y, x - y])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["x.npy"], "inputs are x, y"),
        (["x.npy", "z=x.npy"], "no input 'z'"),
        (["x=x.npy", "x=x.npy"], "given twice"),
        (["x.npy", "gone.npy"], "gone.npy: No such file"),
        (["x.npy", "wide.npy"], "float64"),
        (["x.npy", "pickled.npy"], "pickled.npy is not"),
        (["x.npy", "x.csv"], "must end in"),
        *((["x.npy", f"bad{suffix}"], f"bad{suffix} is not") for suffix in (".npy", ".npz", ".safetensors")),
        (["x.npy", "x.npy", "-o", "out.npy"], "holds one array"),
        (["x.npy", "x.npy", "-o", "nowhere/out.npz"], "no folder nowhere"),
    ],
)
def test_run_refuses_malformed_inputs(package, arguments, cause):
    np.save("x.npy", np.ones((2, 3), "float32")), np.save("wide.npy", np.ones((2, 3)))
    np.save("pickled.npy", np.array([{}]))
    for suffix in (".npy", ".npz", ".safetensors"):
        Path("bad" + suffix).write_bytes(b"\x93NUMPY not quite")
    assert_refused(["run", package, *arguments], cause)


def test_inspect_loads_no_code(package, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", None)
    described = as_json("inspect", package)
    assert (described["format"], described["targets"], described["torch"]) == (2, [BEST], None)
    assert "x: float32[2, 3]" in run("inspect", package).stdout


def test_profile_and_cache(tmp_path):
    where = "--option", f"cache_dir={tmp_path / 'cache'}"
    fast = lw.compile(lambda x: x + 1, job_id="nightly", cache_dir=tmp_path / "cache")
    fast(torch.ones(2, 3)), fast(torch.ones(2, 4))
    assert as_json("profile", "nightly", *where)["functions"][0]["sources"]["x"]["size"] == [2, None]
    assert as_json("cache", *where)["usage"]["libraries"]["files"] >= 2
    assert as_json("cache", "clear", *where)["freed"] > 0
    assert 'LAMPWORK_DYNAMIC_SOURCES="x"' in run("profile", "nightly", *where).stdout
    as_json("cache", "clear", "--profiles", *where)
    assert_refused(["profile", "nightly", *where], "no profile is stored")


def test_the_doctor_finds_a_sound_machine_sound(redis_url):
    checks = as_json("doctor", "--option", f"remote={redis_url}", "--option", "remote_secret=s")["checks"]
    sound = {one["name"] for one in checks if one["status"] == "ok"}
    assert sound >= {"C compiler", "torch", "Cache", "Redis", "Attention: native"}


def test_the_doctor_says_how_to_mend_each_fault():
    remote = f"remote=redis://:hunter2@127.0.0.1:{free_port()}"
    foreign = "avx2" if BEST == "neon" else "neon"
    settings = "cc=false", f"cpu_target={foreign}", "cache_dir=mon modèle.py/cache", remote
    result = as_json("doctor", *(f"--option={setting}" for setting in settings), status=1)
    mended = [one["name"] for one in result["checks"] if one["status"] == "failed" and one["remedy"]]
    assert mended == ["C compiler", "CPU", "Cache", "Redis"]
    assert "hunter2" not in str(result)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bensh"], "bensh"),
        (["--nope"], "--nope"),
        (["bench"], "MODEL"),
        (["bench", "m", "--threads", "0"], "--threads"),
        (["bench", "m", "--option", "stritc=1"], "did you mean 'strict'"),
        (["bench", "m", "--option", "strict=perhaps"], "true or false"),
        (["bench", "m", "--option", "strict"], "NAME=VALUE"),
        (["bench", "gone.py:net"], "no file gone.py"),
        (["bench", "gone.pt2"], "gone.pt2: No such file"),
        (["bench", "./no such/folder"], "no file or folder"),
        (["bench", "."], "config.json"),
        (["bench", "empty.pt2"], "not a program"),
        (["bench", "empty.lwp"], "is a package"),
        (["bench", "mon modèle.py"], "name the function"),
        (["bench", "mon modèle.py:nte"], "no function 'nte'"),
        (["bench", "mon modèle.py:failing"], "KeyError"),
        (["bench", "mon modèle.py:bare"], "must return (model, args)"),
        (["bench", "mon modèle.py:unfit"], "before it is compiled"),
        (["export", "m", "-o", "model.so"], "must end in .lwp"),
        (["export", "mon modèle.py:net", "--target", "z80"], "z80"),
        (["export", "mon modèle.py:branching"], "cannot be exported"),
        (["inspect", "empty.lwp"], "not a package"),
        (["inspect", "\x1b[2J[bold].lwp"], "?[2J[bold].lwp: No such file"),
        (["cache", "burn"], "burn"),
        (["profile"], "name the job"),
    ],
)
def test_bad_input_is_one_sentence_and_status_2(arguments, cause):
    Path("empty.lwp").touch(), Path("empty.pt2").touch()
    assert_refused(arguments, cause)


def test_no_network_through_a_pipe():
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hub").absolute()), "NO_COLOR": "1"}
    command = [sys.executable, "-m", "lampwork", "explain", "nobody/nothing"]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines() == [
        "error: nobody/nothing is not in the local cache, and Hugging Face cannot be reached to download it"
    ]
