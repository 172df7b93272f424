import ast
import types
from pathlib import Path

import pytest

import lampwork as lw
from lampwork.support.pytorch.patches import overridden, patched, patched_entry


class Base:
    inherited = 1


class Owner(Base):
    own = staticmethod(abs)


def test_a_patch_lasts_for_its_block_even_if_that_raises():
    table, before = {"a": 1, "b": 2}, vars(Owner)["own"]
    with pytest.raises(KeyError), patched(Owner, own=3), patched_entry(table, "a", 4), patched_entry(table, "b", None):
        assert (Owner.own, table) == (3, {"a": 4})
        raise KeyError
    assert vars(Owner)["own"] is before
    assert table == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("patch", "target"),
    [
        (patched(Owner, own=1, renamed=2), "Owner.renamed"),
        (patched(Owner, inherited=2), "Owner.inherited"),
        (patched(types.ModuleType("module"), removed=2), "module.removed"),
        (overridden(Owner, "removed", 2), "Owner.removed"),
        (patched_entry({}, "key", 2), "the entry for key"),
    ],
)
def test_a_patch_whose_target_has_gone_raises(patch, target):
    with pytest.raises(lw.LampworkError, match=f"patches {target}, which torch"), patch:
        pass
    assert Owner.own is abs


def test_one_module_asks_which_version_of_torch_there_is():
    def compares_versions(path):
        comparisons = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare))
        return any(word in ast.unparse(node) for node in comparisons for word in ("_VERSION >", "torch.__version__ >"))

    assert [path.name for path in Path(lw.__file__).parent.rglob("*.py") if compares_versions(path)] == [
        "differences.py"
    ]
