"""What a user can do with autograd around a compiled call."""

import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lampwork as lw
from tests.frontend.scenarios import agree, each_route, outcome, ramp


def chain(w):
    hidden = w * 2
    return hidden, (hidden * hidden).sum()


def residuals(w):
    first = w.sin()
    second = first + first.cos() * w
    return first, second, (second + second.tanh() * w + first).sum()


def view_that_is_used(w):
    hidden = w.sin()
    flat = hidden.view(2, 2)
    return hidden, flat, flat.cos().sum() + hidden.exp().sum()


def view_of_an_argument(w):
    row = w[:2]
    return row, (row * w[2:]).sum()


def pieces(w):
    left, right = w.sin().chunk(2)
    return left, (left * right).sum()


def written_argument(w):
    before = w * 3
    w.mul_(2)
    return w, (w + before).sin().sum()


def checkpointed(w):
    inner, outer = checkpoint(lambda x: ((y := x.sin()), y.exp() * x), w, use_reentrant=False)
    return inner, outer * 2, outer.sum()


def reverse(results, x):
    for hidden in results[:-1]:
        hidden.register_hook(lambda grad: grad * -3)
    results[-1].backward()
    return x.grad


def retain(results, x):
    for hidden in results[:-1]:
        hidden.retain_grad()
    results[-1].backward()
    return [hidden.grad for hidden in results[:-1]], x.grad


def ask(results, x):
    return torch.autograd.grad(results[-1], results[:-1], allow_unused=True)


@pytest.mark.parametrize("use", [reverse, retain, ask])
@pytest.mark.parametrize(
    "function", [chain, residuals, view_that_is_used, view_of_an_argument, pieces, written_argument, checkpointed]
)
def test_an_output_that_feeds_another(function, use):
    agree(lambda wrap: use(wrap(function)((x := ramp(4, grad=True)) / 4), x), fullgraph=True, strict=True)


def test_the_same_with_sizes_that_vary():
    def story(wrap):
        fast = wrap(lambda w: ((trunk := w.sin().t()).exp(), trunk.cos().sum()))
        return [reverse(fast((x := ramp(rows, 3, grad=True)) / 9), x) for rows in (2, 5)]

    with lw.counters.expect(graphs=1):
        agree(story, dynamic=True, strict=True)


@each_route
def test_grad_cam_through_a_forward_hook(route):
    def story(wrap):
        model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
        model[1].register_forward_hook(lambda module, inputs, output: seen.append(output))
        return torch.autograd.grad(wrap(model)(ramp(1, 3)).sum(), seen)

    agree(story, route)


@pytest.mark.parametrize("trunk", [lambda w: w + 1, torch.sin], ids=["saves nothing", "saves"])
def test_backward_through_each_of_many_outputs(trunk):
    def heads(w):
        shared = trunk(w)
        return [(shared * n).sin().sum() for n in range(10)]

    def story(wrap):
        x = ramp(3, grad=True)
        return [outcome(loss.backward) for loss in wrap(heads)(x)], x.grad

    agree(story, strict=True)


def test_a_checkpoint_beside_an_output_with_no_gradient():
    def story(wrap):
        layer = nn.Linear(8, 8)

        def step(x):
            logits = checkpoint(lambda x: torch.dropout(layer(x), 0.5, True), x, use_reentrant=False) * 2
            return logits.sum(), logits, logits.exp()

        wrap(step)(ramp(4, 8) / 32)[0].backward()
        return layer.weight.grad

    agree(story, strict=True)


def test_bert_with_gradient_checkpointing():
    import transformers

    def story(wrap):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes)).train()
        model.gradient_checkpointing_enable()
        wrap(model)(torch.randint(50, (2, 6)), labels=torch.tensor([0, 1])).loss.backward()
        return [weight.grad for weight in model.parameters()]

    agree(story)


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, grad):
        return grad


@pytest.mark.parametrize(
    "transform", [torch.func.grad, torch.func.jacrev, lambda f: torch.func.vmap(torch.func.grad(f))]
)
@pytest.mark.filterwarnings("ignore")
def test_a_custom_backward_under_a_transform(transform):
    agree(lambda wrap: wrap(transform(lambda x: (3 * RoundThrough.apply(x)).sum()))(ramp(3) / 3))


@each_route
def test_a_gradient_that_is_not_materialised_arrives_as_none(route):
    class Fork(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(context, first, second):
            return first * 2 if second is None else (first * 2 + second * 3) / 2

    agree(
        lambda wrap: torch.autograd.grad(wrap(lambda t: Fork.apply(t)[0] + 1)(x := ramp(3, grad=True)).sum(), x), route
    )


class Settings:
    strength = 1.0


def strength():
    return Settings.strength


def scaled_by(read):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, owner):
            context.owner = owner
            return x.clone()

        @staticmethod
        def backward(context, grad):
            return grad * read(context), None

    return Scaled.apply


@torch.library.custom_op("semantics::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


scaled.register_fake(torch.empty_like)
scaled.register_autograd(lambda context, grad: grad * strength())


def hooked(x, _):
    (y := x * 1).register_hook(lambda grad: grad * strength())
    return y


@each_route
@pytest.mark.parametrize(
    "apply",
    [
        scaled_by(lambda context: Settings.strength),
        scaled_by(lambda context: strength()),
        scaled_by(lambda context: context.owner.strength),
        lambda x, _: scaled(x),
        hooked,
    ],
    ids=["class", "helper", "argument", "operator", "hook"],
)
def test_a_backward_reads_state_when_it_runs(apply, route, monkeypatch):
    def story(wrap):
        settings, x = Settings(), ramp(2, grad=True)
        monkeypatch.setattr(Settings, "strength", 1.0)
        loss = wrap(lambda t: apply(t, settings) * 2)(x).sum()
        Settings.strength = 0.25
        return torch.autograd.grad(loss, x)

    agree(story, route)


def test_a_backward_with_an_effect_has_it_each_time():
    def story(wrap):
        counter = itertools.count(1)
        fast, x = wrap(lambda t: scaled_by(lambda _: next(counter))(t, None) * 2), ramp(2, grad=True)
        return [torch.autograd.grad(fast(x).sum(), x) for _ in range(3)]

    agree(story)


def test_a_pure_custom_backward_stays_in_the_graph():
    def story(wrap):
        x = ramp(3, grad=True)
        return torch.autograd.grad(wrap(lambda t: RoundThrough.apply(t / 3).sin().sum())(x), x)

    agree(story, fullgraph=True, strict=True)


def test_backward_inside_the_call_does_not_trace_the_compiler():
    def story(wrap):
        model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
        steps.append(wrap(lambda x: model(x).square().mean().backward()))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            steps[-1](ramp(4, 8) / 32)
        return model[0].weight.grad

    steps = []
    agree(story)
    assert (len(lw.explain(steps[-1]).graph_breaks), lw.explain(steps[-1]).graphs) == (0, 1)
