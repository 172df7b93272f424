import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.dispatch.blocks import find_blocks
from tests.diffusion import dit, unet
from tests.engines import slow_with_inductor

STRICTLY = {"fullgraph": True, "on_limit": "error", "strict": True}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self, index=0, width=8):
        super().__init__()
        self.linear, self.index = nn.Linear(width, width), index

    def forward(self, x):
        return x + self.linear(x).tanh() * self.index


class Stack(nn.Module):
    def __init__(self, depth=5):
        super().__init__()
        self.first, self.blocks, self.last = nn.Linear(8, 8), nn.Sequential(*map(Block, range(depth))), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.blocks(self.first(x)))


@pytest.mark.parametrize(("build", "graphs"), [(dit, 1), (unet, 2)])
@slow_with_inductor
def test_diffusion_models(build, graphs, device):
    model, inputs = build()
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    expected, keys = model(*inputs), list(model.state_dict())
    assert lw.compile_repeated_blocks(model, recompile_limit=graphs, **STRICTLY) is model
    with lw.counters.expect(traces=graphs, graphs=graphs):
        assert_close([model(*inputs), model(*inputs)], [expected] * 2)
    assert list(model.state_dict()) == keys
    assert lw.explain(model).graphs == graphs


def test_two_widths_do_not_fit_a_limit_of_one():
    model, inputs = unet()
    with pytest.raises(lw.RecompileError, match="recompile_limit of 1"):
        lw.compile_repeated_blocks(model, recompile_limit=1, fullgraph=True, on_limit="error", backend="eager")(*inputs)


@pytest.mark.parametrize("blocks", [None, Block, "Block", [Block], ("Block",)])
@slow_with_inductor
def test_blocks_share_one_graph_whatever_their_index(blocks, device):
    model, x = Stack().to(device), torch.randn(3, 8, device=device)
    expected = model(x)
    lw.compile_repeated_blocks(model, blocks, recompile_limit=1, **STRICTLY)
    with lw.counters.expect(graphs=1):
        assert_close(model(x), expected)


def test_what_is_found_without_being_named():
    stages = nn.Sequential(*(nn.Sequential(Block(width=width), Block(width=width)) for width in (4, 8)))
    assert find_blocks(stages) == [block for stage in stages for block in stage]
    plain = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU())
    assert find_blocks(plain) == [plain[0], plain[2]]
    declaring = Stack(2)
    declaring._repeated_blocks = ["Linear"]
    assert find_blocks(declaring) == [module for module in declaring.modules() if isinstance(module, nn.Linear)]


@slow_with_inductor
def test_hooks_stay_outside_the_graph(device):
    model, x, seen = (
        lw.compile_repeated_blocks(Stack().to(device), recompile_limit=1, **STRICTLY),
        torch.randn(3, 8, device=device),
        [],
    )
    model(x)
    model.blocks[2].register_forward_hook(lambda block, inputs, output: seen.append(float(output.sum())))
    with lw.no_recompile():
        model(x)
    assert len(seen) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@slow_with_inductor
def test_a_copy_has_its_own_weights(duplicate, device):
    model, x = lw.compile_repeated_blocks(Stack().to(device)), torch.randn(3, 8, device=device)
    expected, other = model(x), duplicate(model)
    model.blocks[1].linear.weight.add_(1)
    assert_close(other(x), expected)
    assert lw.explain(other).graphs == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@slow_with_inductor
def test_a_write_to_a_transposed_argument_is_kept(mode, device):
    class Doubling(nn.Module):
        def forward(self, x):
            return x.mul_(2)

    model = lw.compile_repeated_blocks(nn.Sequential(Doubling(), Doubling()), Doubling, recompile_limit=1, **STRICTLY)
    x = torch.ones(2, 3, 4, device=device).transpose(1, 2)
    with mode():
        assert model(x) is x
    assert (x == 4).all()


def test_a_cut_from_a_batch_of_one_needs_no_graph_of_its_own(device):
    class Doubling(nn.Module):
        def forward(self, x):
            return x.mul_(2)

    model = lw.compile_repeated_blocks(nn.Sequential(Doubling()), Doubling, recompile_limit=1, **STRICTLY)
    longer = torch.ones(1, 5, 4, device=device)
    model(torch.ones(1, 3, 4, device=device))
    assert model(cut := longer[:, 2:]) is cut
    assert longer[0, :, 0].tolist() == [1, 1, 2, 2, 2]


@slow_with_inductor
def test_training(device):
    model, x = Stack().to(device), torch.randn(3, 8, device=device)
    with torch.enable_grad():
        expected = torch.autograd.grad(model(x).sum(), model.parameters())
        lw.compile_repeated_blocks(model, recompile_limit=1, **STRICTLY)
        assert_close(torch.autograd.grad(model(x).sum(), model.parameters()), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((Stack(), "Blok"), ValueError, "did you mean 'Block'"),
        ((Stack(), nn.Conv2d), ValueError, "no block of the class 'Conv2d'"),
        ((Stack(), Block()), TypeError, "module classes or their names"),
        ((Block(),), ValueError, "no repeated blocks in Block"),
        ((len,), TypeError, "takes a module"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        lw.compile_repeated_blocks(*arguments)
