"""What is saved, and when it is freed."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import lampwork as lw
from tests.training.checks import close, gradients, llama, on_our_kernels, saved_bytes

ROWS = 101
LAYERS = {
    "gelu": (lambda: nn.GELU(), (ROWS, 16), 1),
    "layer norm": (lambda: nn.LayerNorm(16), (ROWS, 16), 1.2),
    "dropout": (lambda: nn.Sequential(nn.SiLU(), nn.Dropout(0.3)), (ROWS, 16), 1.04),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(inplace=True)), (ROWS, 3, 16), 1.02),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_the_input_of_cheap_work_is_saved(name, dynamic):
    make, shape, copies = LAYERS[name]
    model, x = nn.Sequential(nn.Linear(16, 16), make(), nn.Linear(16, 1)), torch.randn(shape)
    fast = lw.compile(model, strict=True, dynamic=dynamic)
    close(gradients(model, lambda: fast(x).sum()), gradients(model, lambda: model(x).sum()))
    saved = [saved_bytes(functools.partial(call, x), x, *model.parameters()) for call in (fast, model)]
    assert saved[0] <= x.nbytes * copies < saved[1]


def test_what_eager_does_not_save_may_be_changed_before_the_backward_pass():
    def gradient(function):
        torch.manual_seed(0)
        weight, x, shift = torch.randn(8, 8, requires_grad=True), torch.randn(50, 8), torch.randn(8)
        loss, hidden = function(weight, x, shift)
        with torch.no_grad():
            shift += 1
            hidden.zero_()
        return torch.autograd.grad(loss, weight)

    def function(weight, x, shift):
        hidden, other = x @ weight, x @ weight.T
        return ((hidden * 2).sin() + (other.cos() + shift).square()).sum(), hidden

    close(gradient(lw.compile(function, strict=True)), gradient(function))


def test_a_norms_weight_that_is_changed_through_data_before_the_backward_pass():
    def run(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
        loss = compile(model)(torch.randn(50, 8)).square().sum()
        model[1].weight.data.mul_(2)
        return torch.autograd.grad(loss, list(model.parameters()))

    close(run(lw.compile), run(lambda model: model))


@torch.library.custom_op("lampwork_tests::observe", mutates_args=())
def observe(x: torch.Tensor) -> torch.Tensor:
    observe.look()
    return x.clone()


observe.register_fake(torch.empty_like)
observe.register_autograd(lambda _, grad: observe(grad))


@pytest.mark.parametrize("retains", [False, True])
def test_a_saved_tensor_is_freed_during_the_backward_pass(retains):
    weights, x = [torch.randn(8, 8, requires_grad=True) for _ in range(3)], torch.randn(50, 8)
    observe.look = lambda: None
    loss = lw.compile(lambda: ((observe(x @ weights[0]) @ weights[1]).sin() @ weights[2]).sin().sum())()
    saved = [StorageWeakRef(one.untyped_storage()) for one in loss.grad_fn.saved_tensors if one.shape == x.shape]
    alive = []
    observe.look = lambda: alive.append(sum(not one.expired() for one in saved))
    loss.backward(retain_graph=retains)
    assert len(saved) == 4
    assert alive == [4] if retains else alive[0] <= 2


@pytest.mark.parametrize("hook", [None, "tensor", "after", "node"])
def test_gradients_accumulate_as_in_eager(hook):
    def run(compile):
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), []
        call, weight = compile(model), model[0].weight
        node = torch.autograd.graph.get_gradient_edge(weight).node
        if hook == "tensor":
            weight.register_hook(lambda grad: grad * 2)
        elif hook == "after":
            weight.register_post_accumulate_grad_hook(lambda one: seen.append(one.grad.clone()))
        elif hook == "node":
            node.register_prehook(lambda grads: (grads[0] * 3,))
        for x in torch.randn(3, 5, 8):
            call(x).square().sum().backward()
            seen.append(torch.autograd.grad(call(x).sum(), weight))
            call(x).sum().backward(inputs=[model[2].weight])
        return seen, [one.grad for one in model.parameters()]

    close(run(lw.compile), run(lambda model: model))


@pytest.mark.parametrize(
    ("kept", "products"), [(CheckpointPolicy.MUST_SAVE, 2), (CheckpointPolicy.PREFER_RECOMPUTE, 0)]
)
def test_a_selective_policy_is_honoured(kept, products):
    def policy(_, operator, *args, **keywords):
        return kept if operator is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE

    model, x = (
        nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 16), nn.Tanh()),
        torch.randn(64, 16),
    )
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def loss():
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts).sum()

    fast = lw.compile(loss, strict=True)
    close(gradients(model, fast), gradients(model, loss))
    assert saved_bytes(fast, x, *model.parameters()) - torch.get_rng_state().nbytes == products * x.nbytes


@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_transformers_gradient_checkpointing(is_reentrant):
    model, ids = llama(attention_dropout=0.1), torch.randint(96, (4, 32))
    whole = saved_bytes(lambda: lw.compile(model)(ids, labels=ids), *model.parameters())
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    fast = lw.compile(model, strict=True)
    close(gradients(model, lambda: fast(ids, labels=ids).loss), gradients(model, lambda: model(ids, labels=ids).loss))
    with on_our_kernels():
        fast(ids, labels=ids).loss.backward()
    assert saved_bytes(lambda: fast(ids, labels=ids), *model.parameters()) < whole / 2


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot make a leaf")
def test_a_checkpoint_that_makes_a_leaf_as_t5_does():
    def layer(x):
        bias = torch.zeros(16)
        bias.requires_grad = True
        return model(x + bias), bias

    def loss():
        hidden, bias = checkpoint(layer, x, use_reentrant=False)
        return (hidden + bias).square().sum()

    model, x = nn.Linear(16, 16), torch.randn(4, 16)
    close(gradients(model, lw.compile(loss, fullgraph=True)), gradients(model, loss))
    _, bias = found = lw.compile(lambda: checkpoint(layer, x, use_reentrant=False))()
    found[0].sum().backward()
    close(bias.grad, 4 * model.weight.sum(0))


LOSSES = {
    "mean": lambda logits, y: F.cross_entropy(logits.view(-1, logits.size(-1)), y.view(-1)),
    "shifted": lambda logits, y: F.cross_entropy(
        logits[..., :-1, :].float().flatten(0, 1), y[:, 1:].flatten(), reduction="sum"
    ),
    "ignoring": lambda logits, y: F.cross_entropy(logits.reshape(-1, 500), y.flatten(), ignore_index=7) * 3,
}


@pytest.mark.parametrize(("name", "dynamic"), [("mean", True), ("shifted", False), ("ignoring", False)])
def test_the_logits_of_a_loss_are_not_kept(name, dynamic):
    model, x, y = (
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 500)),
        torch.randn(3, 99, 4),
        torch.randint(5, 12, (3, 99)),
    )
    loss = lambda x, y: LOSSES[name](model(x), y)  # noqa: E731
    fast = lw.compile(loss, strict=True, dynamic=dynamic)
    for targets in (y, torch.full_like(y, 7 if name == "ignoring" else -100)):
        found = (gradients(model, functools.partial(call, x, targets)) for call in (fast, loss))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert saved_bytes(lambda: fast(x, y)) < 3 * 99 * 500 * 4 / 10
    with pytest.raises(IndexError, match="out of bounds"):
        fast(x, y + 495)


def test_logits_that_are_changed_on_the_way_to_the_loss():
    layer, x, y = nn.Linear(4, 500), torch.randn(20, 4), torch.randint(1, 400, (20,))

    def loss():
        logits = layer(x)
        logits[:, 0] = 5
        return (
            F.cross_entropy(logits, y)
            + F.cross_entropy(layer(x)[:, 1:], y)
            + F.cross_entropy(layer(x), y, label_smoothing=0.1)
        )

    close(gradients(layer, lw.compile(loss, strict=True)), gradients(layer, loss))


@pytest.mark.parametrize("format", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_lora_over_quantized_weights_keeps_no_floats_of_them(format):
    import peft

    base, ids = lw.quantize(llama(), format), torch.randint(96, (1, 4))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    fast = lw.compile(model, strict=True)
    ours, eagers = (gradients(model, lambda call=call: call(ids, labels=ids).loss) for call in (fast, model))
    for grad, expected in zip(ours[1], eagers[1], strict=True):
        assert grad is expected is None or (grad - expected).norm() < 0.05 * expected.norm()
    assert saved_bytes(lambda: fast(ids, labels=ids), *model.parameters()) < 64 * 128 * 4
