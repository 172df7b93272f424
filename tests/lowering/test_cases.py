import pytest

import lampwork as lw
from tests.agreement import assert_builder_agrees
from tests.lowering.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_eager(name):
    seeds_itself = name == "random_draws_keep_program_order"
    options = {"strict": "custom_op" not in name, "fullgraph": not seeds_itself, "on_limit": "error"}
    compiled = assert_builder_agrees(CASES[name], **options)
    assert lw.explain(compiled).kernels > 0
