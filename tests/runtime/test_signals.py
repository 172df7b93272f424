"""A signal's handler runs between the kernels of a long call, and stops the call if it raises."""

import signal

import pytest
import torch
from torch.testing import assert_close

import lampwork as lw
from lampwork.targets.cpu.instruction_sets import choose_instruction_set

LAYERS = 40
WEIGHT = torch.eye(1024)


def chain(x, progress):
    for _ in range(LAYERS):
        x = x @ WEIGHT
        progress += x[0, 0]
    return x


@pytest.fixture(params=["compiled", "packaged"])
def call(request, tmp_path):
    x, progress = torch.ones(2048, 1024), torch.zeros(())
    if request.param == "packaged":
        fast = lw.load(
            lw.export(chain, (x, progress), path=tmp_path / "chain.lwp", targets=[choose_instruction_set("auto").name])
        )
    else:
        fast = lw.compile(chain)
        fast(x[:2].clone(), progress), fast(x[:3].clone(), progress)

    def run(handler):
        """The handler is called again and again while the kernels run."""
        previous = signal.signal(signal.SIGALRM, lambda *_: 0 < progress.item() < LAYERS and handler())
        progress.zero_()
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        try:
            return fast(x, progress)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    return run, progress


def test_a_handler_that_raises_stops_the_call_and_one_that_does_not_lets_it_finish(call):
    run, progress = call
    with pytest.raises(KeyboardInterrupt):
        run(lambda: signal.default_int_handler(signal.SIGINT, None))
    assert 0 < progress.item() < LAYERS

    seen = []
    assert_close(run(lambda: seen.append(progress.item())), torch.ones(2048, 1024))
    assert seen
    assert progress.item() == LAYERS
