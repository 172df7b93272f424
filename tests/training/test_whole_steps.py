"""A function that calls `backward` and steps an optimizer."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

import lampwork as lw
from tests.training.checks import close, llama, on_our_kernels

OPTIMIZERS = {
    "SGD": functools.partial(SGD, lr=0.1),
    "SGD with momentum": functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "Nesterov": functools.partial(SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    "Adam": functools.partial(Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "AdamW": functools.partial(AdamW, lr=0.01, betas=(0.8, 0.9), fused=True),
}


class Run:
    def __init__(self, make_optimizer, compile=lambda step: step):
        torch.manual_seed(0)
        layers = (
            nn.Embedding(9, 8),
            nn.Linear(8, 8, bias=False),
            nn.BatchNorm1d(8),
            nn.Dropout(0.1),
            nn.GELU(),
            nn.Linear(8, 3),
        )
        self.model, self.unused = nn.Sequential(*layers), nn.Parameter(torch.ones(2))
        first, *rest = self.model.parameters()
        self.optimizer = make_optimizer([{"params": [first, self.unused], "lr": 0.02}, {"params": rest}])
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: min(step / 2, 2 / (step + 1)))
        self.step = compile(self.one_step)

    def one_step(self, ids):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(ids), ids % 3)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss, norm

    def steps(self, count):
        found = []
        for ids in torch.randint(9, (count, 12), generator=torch.manual_seed(count)):
            found.append(self.step(ids))
            self.schedule.step()
        return found

    def state(self):
        grads = [one.grad for one in (self.unused, *self.model.parameters())]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], grads


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("SGD", "Nesterov"))) for name in OPTIMIZERS]
)
def test_a_step_is_one_program_for_every_learning_rate(name):
    ours, eager = Run(OPTIMIZERS[name], lw.compile(strict=True)), Run(OPTIMIZERS[name])
    close(ours.steps(2), eager.steps(2))
    with lw.no_recompile(), on_our_kernels():
        later = ours.steps(5)
    close((later, ours.state()), (eager.steps(5), eager.state()))
    assert not lw.explain(ours.step).notes


def test_a_later_process_traces_nothing():
    first = Run(OPTIMIZERS["AdamW"], lw.compile).steps(3)
    lw.reset()
    with lw.counters.expect(traces=0):
        close(Run(OPTIMIZERS["AdamW"], lw.compile).steps(3), first)


def test_a_bad_batch_changes_no_weight():
    runs = Run(OPTIMIZERS["Adam"], lw.compile), Run(OPTIMIZERS["Adam"])
    for run in runs:
        run.steps(3)
        with pytest.raises(IndexError):
            run.step(torch.full((12,), 9))
    close(*(run.state() for run in runs))


@pytest.mark.parametrize(
    "change",
    [
        "tensor hook",
        "node hook",
        pytest.param("hook after", marks=pytest.mark.slow),
        pytest.param("optimizer hook", marks=pytest.mark.slow),
        pytest.param("frozen", marks=pytest.mark.slow),
        pytest.param("other optimizer", marks=pytest.mark.slow),
    ],
)
def test_a_change_between_steps_takes_effect(change):
    runs = Run(OPTIMIZERS["SGD"], lw.compile), Run(OPTIMIZERS["SGD"])
    for run in runs:
        run.steps(3)
        weight = run.model[1].weight
        if change == "tensor hook":
            weight.register_hook(lambda grad: grad * 2)
        elif change == "node hook":
            run.node = torch.autograd.graph.get_gradient_edge(weight).node
            run.node.register_prehook(lambda grads: (grads[0] * 2,))
        elif change == "hook after":
            weight.register_post_accumulate_grad_hook(lambda one: one.grad.neg_() is None or None)
        elif change == "optimizer hook":
            run.optimizer.register_step_pre_hook(lambda *_, weight=weight: weight.grad.neg_() is None or None)
        elif change == "frozen":
            weight.requires_grad_(False)
        else:
            run.optimizer = torch.optim.RMSprop(run.model.parameters())
    close(*((run.steps(2), run.state()) for run in runs))


def test_a_gradient_goes_on_past_an_argument_with_a_history():
    def run(compile):
        weight, found = torch.arange(3.0, requires_grad=True), []
        step = compile(lambda x: (x * weight).sin().sum().backward())
        slope = compile(lambda x: torch.autograd.grad((x * weight).sin().sum(), weight))
        for make in (lambda: torch.ones(3, requires_grad=True), weight.cos, weight.exp):
            step(make())
            found += [weight.grad.clone(), *slope(make())]
        return found

    close(run(lw.compile), run(lambda function: function))


@pytest.mark.parametrize("route", ["backward", pytest.param("grad", marks=pytest.mark.slow)])
def test_every_one_of_several_equal_blocks_gets_its_gradients(route):
    model, ids = llama(), torch.randint(96, (2, 8))

    def gradients():
        model.zero_grad()
        loss, weights = model(ids, labels=ids).loss, list(model.parameters())
        if route == "grad":
            return torch.autograd.grad(loss, weights, allow_unused=True)
        loss.backward()
        return [weight.grad for weight in weights]

    close(lw.compile(gradients, strict=True)(), gradients())


def test_the_loss_of_a_step_cannot_be_used_again():
    weight = torch.ones(3, requires_grad=True)

    @lw.compile(strict=True)
    def step(retains):
        (loss := weight.sin().sum()).backward(retain_graph=retains)
        return loss

    step(True).backward()
    close(weight.grad, 2 * weight.cos())
    with pytest.raises(RuntimeError, match="a second time"):
        step(False).backward()


@pytest.mark.parametrize(
    "is_mixed",
    [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.slow)],
    ids=["float32", "bfloat16"],
)
def test_transformers_trainer_follows_eager(is_mixed, tmp_path):
    import transformers
    from accelerate.state import AcceleratorState

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(96, (12, 8))]
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}

    def losses(compile):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, bf16=is_mixed, learning_rate=0.01, **settings
        )
        (trainer := transformers.Trainer(compile(llama()), arguments, train_dataset=rows)).train()
        AcceleratorState._reset_state(reset_partial_state=True)
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    with lw.counters.expect(graphs=1):
        assert losses(lw.compile(strict=True)) == pytest.approx(
            losses(lambda model: model), rel=1e-2 if is_mixed else 1e-4
        )
