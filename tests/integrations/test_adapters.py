"""Tiny models from transformers and diffusers, against the attention that each library ships."""

import copy
import pickle
import subprocess
import sys
import textwrap

import diffusers
import pytest
import torch
import transformers
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend, dispatch_attention_fn
from diffusers.models.attention_processor import Attention
from torch.testing import assert_close

import lampwork as lw
from lampwork.attn import api
from lampwork.integrations.post_import import when_imported

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
# Weights large enough that the softmax is far from uniform, so that a wrong mask or scale shows.
ENCODER = {**SIZES, "vocab_size": 64, "initializer_range": 0.2, "pad_token_id": 0}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": None}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}

TOKENS = torch.randint(2, 64, (2, 11), generator=torch.Generator().manual_seed(0))
RIGHT_PADDED = (torch.arange(11) < torch.tensor([[11], [7]])).long()
LEFT_PADDED = RIGHT_PADDED.flip(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The problems that reached the operator."""
    problems, operator = [], api.operators.call

    def spy(problem, backend):
        problems.append(problem)
        return operator(problem, backend)

    monkeypatch.setattr(api.operators, "call", spy)
    return problems


def twins(model_type, options, auto=transformers.AutoModel):
    """With the library's eager attention, and with ours."""
    eager, ours = (
        auto.from_config(transformers.AutoConfig.for_model(model_type, **options), attn_implementation=name).eval()
        for name in ("eager", "lampwork")
    )
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def language_twins(model_type, **options):
    return twins(model_type, {**DECODER, **options}, transformers.AutoModelForCausalLM)


def assert_same_outputs(eager, ours, *args, kept=None, **inputs):
    """What padding attends to is nobody's concern."""
    expected, actual = (model(*args, **inputs)[0] for model in (eager, ours))
    kept = ... if kept is None else kept.bool()
    assert_close(actual[kept], expected[kept], **CLOSE)
    return expected[kept], actual[kept]


def assert_same_gradients(eager, ours, *args, **inputs):
    outputs = assert_same_outputs(eager, ours, *args, **inputs)
    upstream = torch.randn_like(outputs[0]) / 10
    for output in outputs:
        output.backward(upstream)
    expected, actual = ({name: x.grad for name, x in model.named_parameters()} for model in (eager, ours))
    assert_close(actual, expected, **CLOSE)


def assert_same_generation(eager, ours, padding, **options):
    options |= {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (model.generate(TOKENS, attention_mask=padding, **options) for model in (eager, ours))
    assert_close(actual.logits, expected.logits, **CLOSE)
    assert torch.equal(actual.sequences, expected.sequences)


def compiled(model, how, graphs):
    if how == "lampwork":
        return lw.compile(model, fullgraph=True, strict=True)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(model, fullgraph=True, backend=backend)


def assert_compiled_whole(model, how, expected, *args, kept=..., **inputs):
    graphs = []
    fast = compiled(model, how, graphs)
    with torch.no_grad():
        assert_close(fast(*args, **inputs)[0][kept], expected[kept], **CLOSE)
    if how == "lampwork":
        assert "attention" in lw.explain(fast).source
    else:
        assert "lampwork.attention" in graphs[0].code
        assert "scaled_dot_product" not in graphs[0].code


# transformers


def test_bert_with_padding(calls):
    assert_same_gradients(*twins("bert", ENCODER), TOKENS, attention_mask=RIGHT_PADDED)
    assert [call.mask.shape for call in calls] == [(2, 1, 1, 11)] * 2


def test_vision_model(calls):
    models = twins("vit", {**SIZES, "image_size": 12, "patch_size": 4, "initializer_range": 0.2})
    assert_same_outputs(*models, torch.randn(2, 3, 12, 12))
    assert [(call.mask, call.causal) for call in calls] == [(None, "none")] * 2


def test_each_way_to_choose_it(calls, tmp_path):
    eager, _ = twins("bert", ENCODER)
    eager.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="lampwork")
    switched = copy.deepcopy(eager)
    switched.set_attn_implementation("lampwork")
    for model in (loaded, switched):
        assert_same_outputs(eager, model, TOKENS, attention_mask=RIGHT_PADDED)
    assert len(calls) == 4


@pytest.mark.parametrize("padding", [None, LEFT_PADDED], ids=["unpadded", "padded"])
def test_llama_is_causal_by_option_and_keeps_its_heads_grouped(calls, padding):
    assert_same_gradients(*language_twins("llama"), TOKENS, attention_mask=padding, kept=padding)
    assert len(calls) == 2
    for call in calls:
        assert call.causal != "none"
        assert call.key.shape[2] == 2
        assert call.mask is None if padding is None else call.mask.shape == (2, 1, 1, 11)


@pytest.mark.parametrize("padding", [torch.ones_like(TOKENS), LEFT_PADDED], ids=["unpadded", "padded"])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_generation(calls, model_type, cache, padding):
    window = {} if model_type == "llama" else {"sliding_window": 4}
    assert_same_generation(*language_twins(model_type, **window), padding, cache_implementation=cache)
    assert len(calls) == 2 * 4


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("window", [None, 4])
def test_a_prompt_in_chunks(calls, window, cache):
    models = language_twins("mistral", sliding_window=window)
    assert_same_generation(*models, LEFT_PADDED, cache_implementation=cache, prefill_chunk_size=3)
    assert [call.query.shape[1] for call in calls[:8:2]] == [3, 3, 3, 2]


def test_a_sliding_window_needs_no_mask(calls):
    assert_same_gradients(*language_twins("mistral", sliding_window=4), TOKENS)
    assert [(call.mask, call.window) for call in calls] == [(None, [3, 0])] * 2


def test_a_window_on_both_sides(calls):
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    models = twins("modernbert", {**ENCODER, **ids, "local_attention": 4})
    assert_same_outputs(*models, TOKENS, attention_mask=RIGHT_PADDED, kept=RIGHT_PADDED)
    assert [call.window for call in calls] == [[-1, -1], [2, 2]]


def test_chunks_are_not_taken_for_a_window(calls):
    options = {"attention_chunk_size": 4, "intermediate_size_mlp": 48, "num_local_experts": 2}
    assert_same_outputs(*language_twins("llama4_text", **options), TOKENS)
    assert [call.mask.shape for call in calls] == [(2, 1, 11, 11)] * 2


def test_gemma2_caps_and_scales_its_scores(calls):
    models = language_twins("gemma2", attn_logit_softcapping=1.5, query_pre_attn_scalar=4, sliding_window=4)
    assert_same_gradients(*models, TOKENS)
    assert [(call.softcap, call.scale, call.mask) for call in calls] == [(1.5, 0.5, None)] * 2


def test_attention_sinks(calls):
    models = language_twins("gpt_oss", sliding_window=4, num_local_experts=2, num_experts_per_tok=1)
    assert_same_gradients(*models, TOKENS, attention_mask=LEFT_PADDED)
    assert models[1].model.layers[0].self_attn.sinks.grad.abs().min() > 0
    assert len(calls) == 2


def test_t5_learns_its_position_bias(calls):
    models = twins("t5", {**T5, "decoder_start_token_id": 0}, transformers.AutoModelForSeq2SeqLM)
    assert_same_gradients(*models, TOKENS, attention_mask=RIGHT_PADDED, decoder_input_ids=TOKENS[:, :5])
    assert len(calls) == 6
    assert_same_generation(*models, RIGHT_PADDED)


def test_a_callers_own_mask_is_not_made_causal(calls):
    mask = torch.randn(2, 1, 11, 11)
    assert_same_outputs(*language_twins("llama"), TOKENS, attention_mask=mask)
    assert [call.causal for call in calls] == ["none"] * 2


@pytest.mark.parametrize("offsets", [False, True], ids=["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("window", [None, 3])
def test_packed_sequences_do_not_see_each_other(calls, window, offsets):
    eager, ours = language_twins("mistral", sliding_window=window)
    inputs = {"position_ids": torch.cat([torch.arange(4), torch.arange(7)])[None], "use_cache": offsets}
    if offsets:
        ends = torch.tensor([0, 4, 11], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 7, "max_length_k": 7}
    expected = torch.cat([eager(part).logits for part in TOKENS[:1].split([4, 7], 1)], 1)
    assert_close(ours(TOKENS[:1], **inputs).logits, expected, **CLOSE)
    assert [call.is_ragged for call in calls] == [offsets] * 2


def test_a_model_that_never_says_whether_it_is_causal(calls):
    assert_same_outputs(*twins("splinter", ENCODER), TOKENS)
    assert [call.causal for call in calls] == ["none"] * 2


def test_a_model_that_has_only_its_own_attention_keeps_its_masks(calls):
    models = twins("bloom", {"vocab_size": 64, "hidden_size": 32, "n_head": 4, "initializer_range": 0.2})
    assert_same_outputs(*models, TOKENS)
    assert_same_outputs(*models, TOKENS, attention_mask=LEFT_PADDED)
    assert calls == []


@pytest.mark.parametrize(
    ("model_type", "options", "inputs"),
    [
        ("llama", {**DECODER, "attention_dropout": 0.5}, {}),
        ("mistral", {**DECODER, "attention_dropout": 0.5, "sliding_window": 4}, {"attention_mask": RIGHT_PADDED}),
        ("t5", {**T5, "dropout_rate": 0.5}, {"decoder_input_ids": TOKENS[:, :5]}),
    ],
)
def test_dropout_goes_to_torch(calls, model_type, options, inputs):
    outputs, kept = [], inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
    for model in twins(model_type, options):
        torch.manual_seed(1)
        outputs.append(model.train()(TOKENS, **inputs)[0])
    assert_close(outputs[1][kept], outputs[0][kept], **CLOSE)
    assert calls == []
    assert not torch.allclose(model.eval()(TOKENS, **inputs)[0], outputs[1], **CLOSE)
    assert calls


def test_what_it_cannot_do_is_refused():
    _, model = language_twins("gemma2", attention_dropout=0.1)
    with pytest.raises(ValueError, match="does not support output_attentions"):
        model(TOKENS, output_attentions=True)
    with pytest.raises(ValueError, match="does not support block_indices"):
        model(TOKENS, block_indices=TOKENS)
    with pytest.raises(ValueError, match="must be given together"):
        model(TOKENS[:1], cu_seq_lens_q=torch.tensor([0, 11]))
    with pytest.raises(ValueError, match="dropout together with a soft cap"):
        model.train()(TOKENS)


@pytest.mark.parametrize("how", ["lampwork", "torch"])
def test_a_language_model_compiles_whole(how):
    eager, ours = language_twins("mistral", sliding_window=4, num_hidden_layers=1)
    inputs = {"attention_mask": LEFT_PADDED, "use_cache": False}
    assert_compiled_whole(ours, how, eager(TOKENS, **inputs).logits, TOKENS, kept=LEFT_PADDED.bool(), **inputs)


def test_a_compiled_layer_follows_the_mask_that_it_is_given():
    eager, ours = language_twins("mistral", sliding_window=4, num_hidden_layers=1)
    ours.model.layers[0] = lw.compile(ours.model.layers[0], fullgraph=True, strict=True)
    own = torch.rand(2, 1, 11, 11) < 0.7
    with torch.no_grad():
        expected = eager(TOKENS, attention_mask=torch.where(own, 0, -torch.inf), use_cache=False).logits
        assert_close(ours(TOKENS, attention_mask=own, use_cache=False).logits, expected, **CLOSE)
        for padding in (LEFT_PADDED, RIGHT_PADDED):
            assert_same_outputs(eager, ours, TOKENS, attention_mask=padding, kept=padding, use_cache=False)
        assert_close(ours(TOKENS, attention_mask=own, use_cache=False).logits, expected, **CLOSE)


# diffusers


def flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **sizes
    )
    shapes = {"hidden_states": (2, 9, 4), "encoder_hidden_states": (2, 5, 16), "pooled_projections": (2, 8)}
    shapes |= {"timestep": (2,), "img_ids": (9, 3), "txt_ids": (5, 3)}
    return model.eval(), {name: torch.randn(shape) for name, shape in shapes.items()}


def test_flux(calls):
    eager, inputs = flux()
    ours = copy.deepcopy(eager)
    ours.set_attention_backend("lampwork")
    eager.set_attention_backend("native")  # some versions of diffusers have just changed the default of all models
    assert_same_gradients(eager, copy.deepcopy(ours), **inputs)
    assert len(calls) == 2
    ours.reset_attention_backend()
    expected = ours(**inputs).sample
    assert len(calls) == 2
    with attention_backend("lampwork"):
        assert_close(ours(**inputs).sample, expected, **CLOSE)
    assert len(calls) == 4


def test_flux_compiles_whole():
    model, inputs = flux()
    expected = model(**inputs).sample
    model.set_attention_backend("lampwork")
    assert_compiled_whole(model, "torch", expected, **inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": RIGHT_PADDED.bool()},
        {"attn_mask": torch.linspace(-2, 2, 66).reshape(1, 1, 6, 11)},
        {"is_causal": True, "scale": 0.7},
        {"dropout_p": 0.5},
    ],
    ids=["padding", "bias", "causal", "dropout"],
)
def test_the_options_of_diffusers_mean_what_they_do_for_its_own_backend(calls, options):
    query, key, value = torch.randn(2, 6, 4, 8), *torch.randn(2, 2, 11, 2, 8)
    outputs = []
    for backend in ("native", "lampwork"):
        torch.manual_seed(1)
        outputs.append(dispatch_attention_fn(query, key, value, enable_gqa=True, backend=backend, **options))
    assert_close(outputs[1], outputs[0])
    assert len(calls) == ("dropout_p" not in options)


def test_diffusers_may_ask_for_the_log_sum_exp_but_not_for_context_parallelism():
    x = torch.randn(2, 6, 4, 8)
    _, lse = dispatch_attention_fn(x, x, x, scale=1.0, attention_kwargs={"return_lse": True}, backend="lampwork")
    assert_close(lse, torch.einsum("bqhd,bkhd->bqhk", x, x).logsumexp(-1))
    with pytest.raises(ValueError, match="context parallelism"):
        dispatch_attention_fn(x, x, x, backend="lampwork", parallel_config=object())


def test_unet(calls):
    eager = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    ).eval()
    ours = copy.deepcopy(eager)
    ours.set_attn_processor(lw.diffusers_processor())
    inputs = torch.randn(2, 4, 8, 8), 5, torch.randn(2, 11, 12)
    assert_same_gradients(eager, ours, *inputs, encoder_attention_mask=RIGHT_PADDED)
    assert len(calls) == len(ours.attn_processors)


@pytest.mark.parametrize("how", ["lampwork", "torch"])
def test_the_processor_compiles_whole(how):
    block, x = Attention(16, heads=2, dim_head=8, norm_num_groups=4, residual_connection=True), torch.randn(1, 16, 3, 3)
    expected = block(x)[0]
    block.set_processor(pickle.loads(pickle.dumps(lw.diffusers_processor())))
    assert_compiled_whole(block, how, expected, x)


def test_the_processor_refuses_joint_attention():
    block = Attention(16, heads=2, dim_head=8, added_kv_proj_dim=16, processor=lw.diffusers_processor())
    with pytest.raises(ValueError, match="added_kv_proj_dim"):
        block(torch.randn(1, 4, 16), torch.randn(1, 3, 16))


# Registration


def test_either_order_of_imports():
    """One library comes before Lampwork and the other after, each way round."""
    script = textwrap.dedent("""
        import importlib, sys
        first, second = sys.argv[1:]
        importlib.import_module(first)
        import lampwork
        assert second not in sys.modules
        loader = importlib.import_module(second).__spec__.loader
        assert type(loader).__name__ == "SourceFileLoader"

        from diffusers.models.attention_dispatch import attention_backend
        from transformers import AttentionInterface, AttentionMaskInterface
        with attention_backend("lampwork"):
            assert "lampwork" in AttentionInterface() and "lampwork" in AttentionMaskInterface()
    """)
    modules = ["transformers.modeling_utils", "diffusers.models.attention_dispatch"]
    runs = [subprocess.Popen([sys.executable, "-c", script, *order]) for order in (modules, modules[::-1])]
    assert [run.wait() for run in runs] == [0, 0]


@pytest.mark.parametrize(
    "adapter", ["diffusers_backend", "diffusers_processor", "transformers_attention", "transformers_masks"]
)
def test_an_adapter_may_be_imported_before_its_library(adapter):
    checks = {
        "diffusers": "from diffusers.models.attention_dispatch import AttentionBackendName as names; names('lampwork')",
        "transformers": "from transformers import AttentionInterface; AttentionInterface()['lampwork']",
    }
    script = f"import lampwork.integrations.{adapter}\n{checks[adapter.partition('_')[0]]}"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "could not register" not in run.stderr


def test_importing_lampwork_imports_no_library():
    script = "import sys, lampwork; assert not {'torch', 'transformers', 'diffusers'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_failure_to_register_does_not_break_the_import(tmp_path):
    (tmp_path / "diffusers/models").mkdir(parents=True)
    (tmp_path / "diffusers/__init__.py").touch()
    (tmp_path / "diffusers/models/attention_dispatch.py").write_text("print('imported')")
    script = "import lampwork as lw, diffusers.models.attention_dispatch; print('survived')\n"
    script += "lw.register_attention('diffusers')"
    run = subprocess.run([sys.executable, "-Werror", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.split() == ["imported", "survived"]
    assert "Lampwork could not register with diffusers.models.attention_dispatch" in run.stderr
    assert run.stderr.splitlines()[-1].startswith("ImportError")


def test_hooks_on_one_module_run_after_it_and_only_if_it_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "watched.py").write_text("import os; value = os.environ['WATCHED']")
    seen = []
    for _ in range(2):
        when_imported("watched", lambda: seen.append(sys.modules["watched"].value))
    with pytest.raises(KeyError):
        __import__("watched")
    assert seen == []
    monkeypatch.setenv("WATCHED", "done")
    __import__("watched")
    loader = sys.modules.pop("watched").__loader__
    assert seen == ["done", "done"]
    assert type(loader).__name__ == "SourceFileLoader"


def test_registering_again_changes_nothing():
    names = list(AttentionBackendName)
    lw.register_attention()
    assert list(AttentionBackendName) == names
    assert pickle.loads(pickle.dumps(AttentionBackendName("lampwork"))) is AttentionBackendName.LAMPWORK
    with pytest.raises(ValueError, match="no attention adapter for 'timm'"):
        lw.register_attention("timm")
