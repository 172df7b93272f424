"""Has Dynamo believe that the machine has an accelerator, which changes how it traces even a model on the CPU."""

import types

import torch


def pretend(set_attribute=setattr):
    from torch._dynamo import utils
    from torch._dynamo.variables import streams

    stream = torch.Stream(device="cpu")

    class Torch:
        accelerator = types.SimpleNamespace(is_available=lambda: True, current_stream=lambda *_: stream)

        def __getattr__(self, name):
            return getattr(torch, name)

    set_attribute(streams, "torch", Torch())
    set_attribute(utils, "get_current_stream", lambda _: stream)
