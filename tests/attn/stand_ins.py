"""Puts a module in the place of a GPU library, so that its adapter runs without a GPU."""

import contextlib
import dataclasses
import sys

import pytest

from lampwork.attn import choice
from lampwork.attn.backends import flash, natten
from tests.attn import stand_ins_flash, stand_ins_natten

BUILDERS = {"flash2": stand_ins_flash.flash2, "flash3": stand_ins_flash.flash3, "natten": stand_ins_natten.natten}
MODULES = {
    "flash2": ("flash_attn",),
    "flash3": ("flash_attn_3", "flash_attn_3.flash_attn_interface", "flash_attn_interface"),
    "natten": ("natten",),
}


def forget_libraries():
    for library in (flash.LIBRARY2, flash.LIBRARY3, natten.LIBRARY):
        library.forget()
    choice.forget_verdicts()


@contextlib.contextmanager
def installed(name, module, on_cpu=True):
    """With None for the module, the library is missing."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            for place in MODULES[name]:
                patch.setitem(sys.modules, place, None)  # hides the real one
            if module is not None:
                patch.setitem(sys.modules, module.__name__, module)
            if on_cpu:
                backend = choice.BACKENDS[name]
                anywhere = {"device_type": "cpu", "capabilities": None, "bfloat16_capability": None}
                support = dataclasses.replace(backend.support, **anywhere)
                patch.setitem(choice.BACKENDS, name, dataclasses.replace(backend, support=support))
            forget_libraries()
            yield
    finally:
        forget_libraries()
