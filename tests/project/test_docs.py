"""Each page's Python examples run, in order, among the names that its prose takes for granted."""

import contextlib
import importlib.util
import math
import re
import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.lowering.table import TABLE
from lampwork.targets.cpu.target import CpuTarget
from lampwork.targets.listing import Listing
from tests import diffusion, libraries
from tests.generation import models as generation_models
from tests.training import checks

pytestmark = pytest.mark.usefixtures("own_folder")

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "CHANGELOG.md"]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def can_run(example):
    lacks_timm = "timm" in example and not importlib.util.find_spec("timm")  # `make architectures` has it
    return not lacks_timm and ("cuda" not in example or torch.cuda.is_available())


def language_model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))


def for_attention(monkeypatch):
    import diffusers
    import transformers

    language_model().save_pretrained("llama")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    flux = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes)
    registry = diffusers.models.attention_dispatch._AttentionBackendRegistry
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    names = dict.fromkeys(["query", "key", "value"], torch.randn(1, 128, 2, 8))
    names |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "name": "llama"}
    yield names | {"flux": flux, "unet": diffusion.unet()[0]}


def for_contributing(monkeypatch):
    monkeypatch.setattr(TABLE, "lowerings", dict(TABLE.lowerings))
    names = yield {"math": math}
    passes = CpuTarget.first_passes
    monkeypatch.setattr(CpuTarget, "first_passes", (*passes[:2], names["cancel_negations"], *passes))
    x, fast = torch.tensor([-2, 0, 3, math.nan]), lw.compile(lambda x: x.neg().neg().angle(), strict=True)
    torch.testing.assert_close(fast(x), x.angle(), equal_nan=True)
    (program,) = map(Listing.unpack, lw.explain(fast).listings)
    assert not any("primitive=neg" in statement.text for statement in program.ir), [one.text for one in program.ir]


def for_large_models(monkeypatch):
    Path("checkpoint").mkdir()
    safetensors.torch.save_model(saved := mlp(), "checkpoint/model.safetensors")
    opened = []
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        names = {"Model": lambda width: opened.append(mlp(width)) or opened[0], "config": 4, "other": mlp()}
        names = yield names | {"net": mlp(), "DistributedDataParallel": nn.parallel.DistributedDataParallel}
        with torch.no_grad():
            torch.testing.assert_close(opened[0](names["x"]), saved(names["x"]))
    finally:
        torch.distributed.destroy_process_group()


def for_caching(monkeypatch):
    yield {"model": nn.GELU()}


def for_training(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setattr(torch, "compile", torch.compile)  # Lightning wraps it on import
    checks.llama().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(96, (4, 8))]
    try:
        names = yield {"rows": rows}
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    for report in map(lw.explain, (names["step"], names["loss_of"], names["prepared"], names["task"].network)):
        assert (report.kernels > 0, report.fallback_ops, report.graph_breaks) == (True, [], [])


def for_recipes(monkeypatch):
    """Tiny models take the place of those that the page would download."""
    import sentence_transformers
    import transformers

    language_model().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    libraries.embedder().save("sentence-transformers/all-MiniLM-L6-v2")
    libraries.pipeline().save_pretrained("google/ddpm-cifar10-32")
    inputs = {"input_ids": torch.arange(3, 8)[None]}
    names = yield {"inputs": inputs, "images": torch.randn(2, 3, 64, 64)}
    llm = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert names["tokens"].equal(llm.generate(**inputs, max_new_tokens=4))
    embedder = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    expected = embedder.encode(["a short one", "and a somewhat longer sentence"])
    torch.testing.assert_close(names["embeddings"], expected)
    compiled = [names[name] for name in ("llm", "embedder", "classifier", "adapted", "small") if name in names]
    for report in map(lw.explain, (*compiled, names["pipeline"].unet)):
        assert (report.kernels > 0, report.fallback_ops, report.graph_breaks, report.ran_eagerly) == (True, [], [], [])


def for_generation(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    generation_models.build("llama").save_pretrained(name)
    generation_models.tokenizer().save_pretrained(name)
    yield {}
    assert len(lw.load("chat.lwp").generate([5, 6], max_new_tokens=1).tokens) == 1


for_README = for_generation


def for_debugging(monkeypatch):
    names = yield {}
    names["TestDiT"]().test_compiles_repeated_blocks()


def for_any_page(monkeypatch):
    yield {}


@pytest.mark.filterwarnings("ignore::lampwork.PerformanceWarning")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, monkeypatch):
    setting = globals().get(f"for_{page.stem}".replace("-", "_"), for_any_page)(monkeypatch)
    names = {"torch": torch, "nn": nn, "F": F, "Tensor": torch.Tensor, "lw": lw}
    names |= {"model": mlp(), "x": torch.randn(2, 4), "y": torch.randn(2, 4)} | next(setting)
    with contextlib.closing(setting):
        for number, example in enumerate(examples(page)):
            if can_run(example):
                Path(f"example_{number}.py").write_text(example)
                names = runpy.run_path(f"example_{number}.py", names)
        with contextlib.suppress(StopIteration):
            setting.send(names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
