import contextlib

import torch

_ARITHMETIC = {
    f"aten::{name}"
    for name in ["mm", "addmm", "bmm", "convolution_backward", "sin", "cos", "tanh", "mul", "sqrt", "_softmax"]
}


@contextlib.contextmanager
def on_our_kernels():
    with torch.profiler.profile() as profile:
        yield
    assert not {event.key for event in profile.key_averages()} & _ARITHMETIC


def saved_bytes(call, *weights):
    """What autograd keeps of a call, beside the weights."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes(), tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(size for address, (size, _) in sizes.items() if address not in {one.data_ptr() for one in weights})


def gradients(model, loss):
    model.zero_grad()
    torch.manual_seed(1)
    (value := loss()).backward()
    return value.detach(), [one.grad for one in model.parameters()]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def llama(**settings):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, use_cache=False, **sizes, **settings)
    return transformers.LlamaForCausalLM(config).train()
