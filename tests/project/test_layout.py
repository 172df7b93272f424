"""Only three packages may use torch's private modules. The other rules about imports are import-linter's."""

import ast
import re
from pathlib import Path

import pytest

import lampwork

PACKAGE = Path(lampwork.__file__).parent
PRIVATE = re.compile(r"torch(\.\w+)*?\._[^\W_]\w*")
OPERATOR = "torch.ops."  # many operators' names begin with an underscore


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}

    names = set(imports.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imports.get(root, root)}.{rest}")
    return {match[0] for name in names if not name.startswith(OPERATOR) and (match := PRIVATE.match(name))}


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch._dynamo.config", {"torch._dynamo"}),
        ("from torch import _C as c", {"torch._C"}),
        ("from torch.utils._pytree import tree_map", {"torch.utils._pytree"}),
        ("import torch; torch._C._nn.gelu(x)", {"torch._C"}),
        ("from torch import fx as f; f._symbolic_trace.Tracer", {"torch.fx._symbolic_trace"}),
        ("import torch; torch.ops.aten._softmax.default; torch.Tensor.__add__; self._torch", set()),
    ],
)
def test_private_names_are_recognised(source, found):
    assert private_names(source) == found


def test_the_other_packages_use_no_private_part_of_torch():
    allowed = [PACKAGE / name for name in ("frontend", "support/pytorch", "targets/inductor")]
    files = [path for path in PACKAGE.rglob("*.py") if not any(map(path.is_relative_to, allowed))]
    uses = {str(path.relative_to(PACKAGE)): names for path in files if (names := private_names(path.read_text()))}
    assert files
    assert uses == {}
