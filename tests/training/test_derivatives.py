"""Second derivatives, batched gradients and `torch.func`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import functional, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import lampwork as lw
from tests.training.checks import close, gradients, on_our_kernels


def critic():
    first = nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 4, 3, 2))
    middle = nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.Dropout(0.2), nn.Flatten(), nn.LayerNorm(36), nn.SiLU()
    return nn.Sequential(first, *middle, nn.Linear(36, 1))


def penalised(model, real, fake):
    mixed = (real + fake).div(2).requires_grad_()
    (slope,) = grad(model(mixed).sum(), mixed, create_graph=True)
    return model(real).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


@pytest.mark.parametrize("is_inside", [False, True], ids=["around the model", "inside the call"])
def test_a_gradient_penalty(is_inside):
    def run(compile):
        torch.manual_seed(0)
        model, images = critic(), torch.randn(2, 5, 2, 7, 7)
        loss = (
            compile(functools.partial(penalised, model)) if is_inside else functools.partial(penalised, compile(model))
        )
        return [gradients(model, lambda: loss(*images)) for _ in range(2)], model.state_dict()

    with lw.counters.expect(fallback_ops=0):
        found = run(functools.partial(lw.compile, fullgraph=True))
    torch.testing.assert_close(found, run(lambda one: one), rtol=1e-3, atol=1e-4)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, result := x.exp())
        return result

    @staticmethod
    def backward(context, grad):
        x, result = context.saved_tensors
        return grad * result * x.cos()


def without_history(x):
    with torch.no_grad():
        return x.cos()


class PartlyWithoutHistory(Exponential):
    @staticmethod
    def backward(context, grad):
        x, result = context.saved_tensors
        with torch.enable_grad():
            grad = grad * without_history(x) * x
        return grad * without_history(result) * result


class AskingForTheMode(Exponential):
    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[torch.is_grad_enabled()]


class Once(Exponential):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, grad):
        return grad * context.saved_tensors[1]


WEIGHT, CLASSES = torch.linspace(-1, 1, 1200).sin().view(400, 3), torch.tensor([3, 7, 1, 0])
FUNCTIONS = {
    "elementwise": lambda x: (x.sin() * x.detach()).tanh().sum(),
    "outputs that feed each other": lambda x: ((y := x.sin()), (y * x).cos().sum()),
    "a written view": lambda x: (x * 2).T.mul_(x.T).softmax(0)[0].sum(),
    "a checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.exp()).sin(), x, use_reentrant=False).square().sum(),
    "a size from data": lambda x: x[x > 0].sin().square().sum(),
    "a custom function": lambda x: Exponential.apply(x * 0.5).square().sum(),
    "a backward that switches grad mode": lambda x: PartlyWithoutHistory.apply(x * 0.5).square().sum(),
    "a backward that asks for grad mode": lambda x: AskingForTheMode.apply(x * 0.5).square().sum(),
    "a loss without logits": lambda x: F.cross_entropy(F.linear(x, WEIGHT), CLASSES),
}


def derivatives(function, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    *inner, value = result if isinstance(result := function(x * 1), tuple) else (result,)
    found = []
    for _ in range(3):
        found += grad(value, [*inner, x], create_graph=True)
        value = found[-1].square().sum()
    return found


@pytest.mark.parametrize("name", FUNCTIONS)
def test_three_orders(name):
    x = torch.randn(4, 3)
    torch.testing.assert_close(
        derivatives(lw.compile(FUNCTIONS[name]), x), derivatives(FUNCTIONS[name], x), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_from_the_cache_gives_a_second_derivative(dynamic):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Dropout(0.1), nn.Linear(5, 1)), torch.randn(4, 3)
    lw.compile(model, dynamic=dynamic)(x.clone().requires_grad_() * 1).sum().backward()
    lw.reset()
    fast, x = lw.compile(model, dynamic=dynamic), torch.randn(7 if dynamic else 4, 3)
    with lw.counters.expect(traces=0):
        close(derivatives(lambda x: fast(x).sum(), x), derivatives(lambda x: model(x).sum(), x))


def test_a_second_derivative_runs_on_our_kernels():
    fast, x, direction = (
        lw.compile(lambda x: (x @ x).sin().sum()),
        torch.randn(4, 4, requires_grad=True),
        torch.ones(4, 4),
    )
    expected = functional.vhp(lambda x: (x @ x).sin().sum(), x, direction)[1]
    close(grad(grad(fast(x), x, create_graph=True), x, direction)[0], expected)
    with on_our_kernels():
        grad(grad(fast(x), x, create_graph=True), x, direction)


def test_a_missing_second_derivative_is_eagers_error():
    attend, x = (
        lw.compile(lambda x: F.scaled_dot_product_attention(x, x, x).sum()),
        torch.randn(1, 2, 5, 8, requires_grad=True),
    )
    (first,) = grad(attend(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="is not implemented"):
        first.sum().backward()


def test_a_function_that_is_once_differentiable_fails_only_the_second_time():
    x = torch.randn(3, requires_grad=True)
    loss = lw.compile(lambda x: Once.apply(x).square().sum(), fullgraph=True)(x)
    (first,) = grad(loss, x, create_graph=True)
    close(first, 2 * (2 * x).exp())
    with pytest.raises(RuntimeError, match="marked with @once_differentiable"):
        first.sum().backward()


def test_the_choice_of_attention_kernel_holds_for_a_later_derivative():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).square().sum()

    def second(function):
        with sdpa_kernel(SDPBackend.MATH):
            loss = function(x)
        return grad(grad(loss, x, create_graph=True)[0].square().sum(), x)

    x, fast = torch.randn(1, 2, 5, 8, dtype=torch.float64, requires_grad=True), lw.compile(attend)
    fast(x)
    close(second(fast), second(attend))
    lw.reset()
    with lw.counters.expect(traces=0):
        close(second(lw.compile(attend)), second(attend))


def rows_by_vmap(function, x):
    y = function(x := x.clone().requires_grad_())
    return func.vmap(lambda row: grad(y, x, row, retain_graph=True))(torch.eye(3))


@pytest.mark.parametrize(
    "use",
    [
        functools.partial(functional.jacobian, vectorize=True),
        lambda f, x: functional.hessian(lambda x: f(x).sum(), x, vectorize=True),
        lambda f, x: grad(
            functional.jacobian(f, x.requires_grad_(), create_graph=True, vectorize=True).square().sum(), x
        ),
        rows_by_vmap,
    ],
    ids=["jacobian", "hessian", "jacobian with a graph", "vmap"],
)
def test_batched_gradients(use):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(4)
    close(use(lw.compile(model), x), use(model, x))


def per_sample(model, x):
    loss = lambda weights, row: func.functional_call(model, weights, row).square().sum()  # noqa: E731
    return func.vmap(func.grad(loss), (None, 0))({name: one.detach() for name, one in model.named_parameters()}, x)


TRANSFORMS = {
    "grad": lambda model, x: func.grad(lambda x: model(x).sum())(x),
    "vjp": lambda model, x: func.vjp(model, x)[1](torch.ones(6, 3)),
    "vmap": lambda model, x: func.vmap(model)(x),
    "jacrev": lambda model, x: func.jacrev(model)(x[0]),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.flip(0),)),
    "per sample": per_sample,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_inside_the_call(name):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(6, 4)
    fast = lw.compile(TRANSFORMS[name], strict=True)
    close(fast(model, x), TRANSFORMS[name](model, x))
    with on_our_kernels():
        fast(model, x)
    if name == "grad":
        close(*(gradients(model, lambda call=call: call(model, x).square().sum()) for call in (fast, TRANSFORMS[name])))
