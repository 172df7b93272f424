"""A block's trace is replayed for its siblings, and only where tracing each would give the same."""

import copy
import types

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.frontend.dynamo.repeats import blocks
from lampwork.frontend.dynamo.repeats.replay import Replay

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def replayed(monkeypatch):
    """The modules that were replayed, not counting those inside them."""
    modules, run = [], Replay.run

    def counting(replay):
        result = run(replay)
        modules.append(replay._sibling.value(replay._template.root))
        return result

    monkeypatch.setattr(Replay, "run", counting)
    return modules


class Block(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.linear, self.index, self.scale, self.act = nn.Linear(4, 4), index, 0.5, [torch.Tensor.sin]

    def forward(self, x):
        return x + self.act[0](self.linear(x)) * self.scale


class Stack(nn.Module):
    def __init__(self, kind=Block, count=4):
        super().__init__()
        self.blocks = nn.ModuleList(map(kind, range(count)))

    def forward(self, x, *others):
        for block in self.blocks:
            x = block(x, *others)
        return x


def positions(modules, model):
    return [n for n, block in enumerate(model.blocks) if any(block is one for one in modules)]


def agrees(model, make_others=tuple, **options):
    """Compares the results, and what the call leaves in its other arguments."""
    twin, x, others, eagers = copy.deepcopy(model), torch.randn(3, 4), make_others(), make_others()
    compiled = lw.compile(model, fullgraph=True, backend="eager", **options)
    assert_close(compiled(x.clone(), *others), twin(x.clone(), *eagers))
    assert_close([getattr(one, "state", 0) for one in others], [getattr(one, "state", 0) for one in eagers])
    assert_close(model.state_dict(), twin.state_dict())
    return compiled


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_first_block_is_traced(replayed, dynamic):
    agrees(model := Stack(), dynamic=dynamic)
    assert positions(replayed, model) == [1, 2, 3]


class Other(Block):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "a number": lambda block: setattr(block, "scale", 2.0),
    "the type of a number": lambda block: setattr(block, "scale", 1),
    "a built-in method": lambda block: setattr(block, "act", [torch.Tensor.cos]),
    "a hook": lambda block: block.register_forward_hook(lambda module, args, result: result * 3),
    "an inner hook": lambda block: block.linear.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "a weight's shape": lambda block: setattr(block, "linear", nn.Linear(4, 1)),
    "no bias": lambda block: setattr(block.linear, "bias", None),
    "a submodule's class": lambda block: setattr(block, "linear", nn.LayerNorm(4)),
    "its class": lambda block: setattr(block, "__class__", Other),
    "its forward": lambda block: setattr(block, "forward", types.MethodType(lambda self, x: x * 2, block)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_sibling_that_differs_is_traced_and_one_that_changes_is_noticed(replayed, change):
    model, x = Stack(), torch.randn(3, 4)
    compiled = agrees(model)
    replayed.clear()
    CHANGES[change](model.blocks[2])
    assert_close(compiled(x), model(x))
    assert lw.explain(compiled).graphs == 2
    assert positions(replayed, model) == [1, 3]


class Cache:
    def __init__(self, widths=(4, 4, 4, 4)):
        self.state = [torch.full((2, width), float(n)) for n, width in enumerate(widths)]

    def update(self, x, index):
        self.state[index] = torch.cat([self.state[index], x[:, : self.state[index].shape[1]]])
        return self.state[index]


class Caching(Block):
    def forward(self, x, cache):
        keys = cache.update(self.linear(x), self.index)
        return x + keys.sum() / keys.shape[1]


def test_an_index_that_is_only_passed_to_a_cache_may_differ(replayed):
    compiled = agrees(model := Stack(Caching), lambda: [Cache()])
    assert positions(replayed, model) == [1, 2, 3]
    model.blocks[2].index, x = 0, torch.randn(3, 4)
    assert_close(compiled(x, Cache()), model(x, Cache()))


def test_a_cache_that_answers_otherwise_has_the_trace_start_over():
    agrees(Stack(Caching), lambda: [Cache((4, 4, 2, 4))])


class UsesItsIndexToo(Caching):
    def forward(self, x, cache):
        return super().forward(x, cache) * (self.index + 1)


class PassesOnAndKeeps(Block):
    def forward(self, x, cache):
        return x + cache.update(x, index := self.index).sum() * index


class ReadsItsAttributesTogether(Caching):
    def forward(self, x, cache):
        return super().forward(x, cache) * vars(self)["index"]


class ReadsTheCache(Caching):
    def forward(self, x, cache):
        return super().forward(x, cache) + cache.state[1].shape[0]


class Counts(Block):
    def forward(self, x, cache):
        cache.calls = getattr(cache, "calls", 0) + 1
        return x * cache.calls


class Appends(Block):
    def forward(self, x, cache):
        cache.state.append(x)
        return self.linear(x)


class Scaling(Cache):
    def __init__(self):
        super().__init__()
        self.factor = 1

    def update(self, x, index):
        return super().update(x, index) * self.factor


class SetsAndRestores(Caching):
    def forward(self, x, cache):
        before, cache.factor = cache.factor, 3
        result = super().forward(x, cache)
        cache.factor = before
        return result


@pytest.mark.parametrize(
    "kind",
    [UsesItsIndexToo, PassesOnAndKeeps, ReadsItsAttributesTogether, ReadsTheCache, Counts, Appends, SetsAndRestores],
)
def test_other_uses_of_an_index_or_a_cache(kind):
    agrees(Stack(kind), lambda: [Scaling()])


class Flagging(Cache):
    flag = 1

    def update(self, x, index, notes=None):
        if index == self.when:
            self.flag = 5
            if notes is not None:
                notes.append(7)
        return super().update(x, index)

    def reset(self):
        if self.flag != 1:
            self.flag = 1


class ReadsAFlag(Caching):
    def forward(self, x, cache):
        result = super().forward(x, cache) * cache.flag
        cache.reset()
        return result


class PassesAList(Block):
    def forward(self, x, cache):
        return (x + cache.update(x, self.index, notes := [1]).sum()) * notes[-1]


@pytest.mark.parametrize("when", [0, 2])
@pytest.mark.parametrize("kind", [ReadsAFlag, PassesAList])
def test_a_method_that_has_an_effect_for_one_index(kind, when):
    def make():
        cache = Flagging()
        cache.when, cache.flag = when, 1
        return [cache]

    agrees(Stack(kind), make)


class ReturnsAList(Block):
    def forward(self, x):
        return [self.linear(x), x * 2]


def test_a_result_that_the_caller_changes():
    class Reversing(Stack):
        def forward(self, x):
            for block in self.blocks:
                (results := block(x)).reverse()
                x = results[0] + 3 * results[1]
            return x

    agrees(Reversing(ReturnsAList))


class Writes(Block):
    def __init__(self, index):
        super().__init__(index)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return x.mul_(2).add_(self.linear(x).relu_())[:, :].t().t()


def test_writes_are_replayed(replayed):
    agrees(model := Stack(Writes))
    assert positions(replayed, model)


class Holder:
    pass


class ReachesTheFirstBlock(Block):
    def forward(self, x, holder):
        return self.linear(x) + holder.first.linear(x) * (2 if holder.first is self else 3)


class ReadsWhatTheLoopSets(Block):
    def forward(self, x, holder):
        return self.linear(x) + holder.first


class AsksIfItIsListed(Block):
    def forward(self, x, holder):
        return self.linear(x) * (2 if self in holder.first else 3)


class AsksForItsId(Block):
    def forward(self, x, holder):
        return self.linear(x) * holder.first.get(id(self), 3)


class Holding(Stack):
    def __init__(self, kind, choose, every_time=False):
        super().__init__(kind)
        self.choose, self.every_time = choose, every_time

    def forward(self, x):
        holder, x = Holder(), x + 1
        for n, block in enumerate(self.blocks):
            if self.every_time or n == 0:
                holder.first = self.choose(self, x)
            x = block(x, holder)
        return x


@pytest.mark.parametrize(
    "arguments",
    [
        (ReachesTheFirstBlock, lambda model, x: model.blocks[0]),
        (ReachesTheFirstBlock, lambda model, x: model.blocks[2]),
        (ReadsWhatTheLoopSets, lambda model, x: x),
        (ReadsWhatTheLoopSets, lambda model, x: x * 2, True),
        (AsksIfItIsListed, lambda model, x: [model.blocks[2]]),
        (AsksForItsId, lambda model, x: {id(model.blocks[2]): 5}),
    ],
)
def test_a_block_that_reaches_itself_or_its_argument_from_outside(arguments):
    agrees(Holding(*arguments))


FIRST, FACTOR = None, 1.0


class ReadsGlobals(Block):
    def forward(self, x):
        return self.linear(x) * FACTOR + FIRST.blocks[0].linear.bias


class ReadsAFactor(Block):
    def forward(self, x):
        return self.linear(x) * FACTOR


def test_globals(monkeypatch):
    def assigning(model, x):
        global FACTOR
        for n, block in enumerate(model.blocks):
            x, FACTOR = block(x), n + 2.0
        return x

    x = torch.randn(3, 4)
    monkeypatch.setitem(globals(), "FIRST", model := Stack(ReadsGlobals))
    assert_close(lw.compile(model, backend="eager")(x), model(x))
    results = []
    for function in (assigning, lw.compile(assigning, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        monkeypatch.setitem(globals(), "FACTOR", 1.0)
        results.append(function(Stack(ReadsAFactor), x))
    assert_close(*results)


def test_what_the_caller_changes_between_blocks():
    class Changing(Stack):
        def forward(self, x):
            x = self.blocks[0](x)
            self.blocks[1].scale = 4.0
            x = self.blocks[1](x)
            with torch.autocast("cpu", torch.bfloat16):
                x = self.blocks[2](x)
            return self.blocks[3](x.unsqueeze_(0))

    agrees(Changing())


def test_tied_weights_and_a_block_that_is_called_twice(replayed):
    model = Stack(count=5)
    model.blocks[1].linear.weight, model.blocks[3] = model.blocks[0].linear.weight, model.blocks[2]
    compiled, x = agrees(model), torch.randn(3, 4)
    model.blocks[1].linear.weight = nn.Parameter(torch.randn(4, 4))
    assert_close(compiled(x), model(x))
    assert 4 in positions(replayed, model)


class Dropping(Block):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5)


def test_training(replayed):
    model, x, gradients = Stack(Dropping), torch.randn(3, 4), []
    with torch.enable_grad():
        for function in (model, lw.compile(model, fullgraph=True)):
            torch.manual_seed(0)
            gradients.append(torch.autograd.grad(function(x).square().sum(), list(model.parameters())))
    assert_close(*gradients)
    assert positions(replayed, model) == [2, 3]  # the first block's argument needs no gradient


def test_a_decoder_has_the_same_kernels_and_guards_as_without_replays(replayed, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes)).eval()
    ids = torch.arange(5)[None]

    def compile_once():
        compiled = lw.compile(model, fullgraph=True, cache=False)
        assert_close(compiled(ids).logits, model(ids).logits)
        (linked,) = compiled._lampwork_dispatcher.state.entries
        return lw.explain(compiled).source, len(linked.entry.guards)

    source, guards = compile_once()
    assert all(layer in replayed for layer in model.model.layers[1:])
    monkeypatch.setattr(blocks._Blocks, "_find", lambda *_: None)
    traced_source, traced_guards = compile_once()
    assert source == traced_source
    assert guards == pytest.approx(traced_guards, rel=0.02)


def test_a_loop_over_a_slice_of_the_blocks():
    class Sliced(Stack):
        def forward(self, x):
            for block in self.blocks[1:]:
                x = block(x)
            for n, block in enumerate(self.blocks[::-2]):
                x = block(x) * n + x
            return x * len(self.blocks[:3])

    compiled, x = agrees(model := Sliced()), torch.randn(3, 4)
    model.blocks.append(Block())
    assert_close(compiled(x), model(x))
