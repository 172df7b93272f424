"""The namespace of the custom operators in these tests."""

import torch

LIBRARY = torch.library.Library("shipped", "DEF")
ops = torch.ops.shipped


def define(schema, kernel, fake=None, library=LIBRARY):
    library.define(schema)
    name = schema.partition("(")[0]
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake or kernel, lib=library)


def checked(x):
    if x.min() < 0:
        raise ArithmeticError("a negative value")
    return x.clone()


define("checked(Tensor x) -> Tensor", checked, torch.empty_like)
