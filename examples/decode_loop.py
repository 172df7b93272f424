"""A small batching server: requests join and leave a running batch, and their keys and values live in pages.

The model is compiled once, for any number of tokens. Attention is the split operator: it runs live, and finds this
step's pages in the forward context. Everything between two attentions is replayed.
"""

import functools
from collections import deque
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lampwork as lw

VOCABULARY, WIDTH, HEADS, LAYERS, LONGEST = 256, 64, 4, 4, 64
PAGES, PAGE_SIZE = 16, 8
REPLAY_SIZES = (1, 2, 4)


@dataclass
class Step:
    """Where the tokens of one forward pass belong. Any rows past them are padding."""

    sequences: lw.Varlen
    block_table: Tensor
    key_lengths: Tensor
    places: Tensor


@torch.library.custom_op("decode_loop::paged_attention", mutates_args=("pages", "out"))
def paged_attention(projected: Tensor, pages: Tensor, out: Tensor) -> None:
    step = lw.get_forward_context().metadata
    projected = projected.unflatten(1, (3, HEADS, -1))
    pages.flatten(0, 1)[step.places] = projected[: len(step.places), 1:]
    mixed = lw.attention(
        projected[None, :, 0],
        *pages.unbind(2),
        causal="bottom_right",
        varlen=step.sequences,
        block_table=step.block_table,
        key_lengths=step.key_lengths,
    )
    out.copy_(mixed[0].flatten(1))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.join = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.pages = nn.Buffer(torch.zeros(PAGES, PAGE_SIZE, 2, HEADS, WIDTH // HEADS), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        mixed = torch.empty_like(x)
        paged_attention(self.project(F.rms_norm(x, (WIDTH,))), self.pages, mixed)
        x = x + self.join(mixed)
        return x + self.feed(F.rms_norm(x, (WIDTH,)))


@lw.support_compile(split_ops=[paged_attention], replay_sizes=REPLAY_SIZES)
class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.head(self.blocks(self.words(tokens) + self.positions(positions)))


@dataclass
class Request:
    tokens: list[int]
    length: int
    """When it is finished."""
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def pages_needed(self) -> int:
        return -(-self.length // PAGE_SIZE)


def advance(model: Model, batch: list[Request], device: str) -> None:
    """Gives each request one more token. A new one's whole prompt goes in beside the others' last tokens."""
    fresh = [(request, position) for request in batch for position in range(request.cached, len(request.tokens))]
    tensor = functools.partial(torch.tensor, device=device)
    step = Step(
        lw.Varlen.from_lengths(tensor([len(request.tokens) - request.cached for request in batch])),
        tensor([(request.pages + [-1] * PAGES)[:PAGES] for request in batch]),
        tensor([len(request.tokens) for request in batch]),
        tensor([request.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for request, at in fresh]),
    )
    padding = [0] * (lw.padded_size(len(fresh), REPLAY_SIZES) - len(fresh))
    tokens = tensor([request.tokens[at] for request, at in fresh] + padding)
    with lw.forward_context(step):
        logits = model(tokens, tensor([at for _, at in fresh] + padding))
    for request, token in zip(batch, logits[step.sequences.query_offsets[1:] - 1].argmax(-1).tolist(), strict=True):
        request.cached = len(request.tokens)
        request.tokens.append(token)


@torch.inference_mode()
def serve(model: Model, requests: list[Request], largest_batch: int = max(REPLAY_SIZES), device: str = "cpu") -> None:
    waiting, batch, free = deque(requests), [], list(range(PAGES))
    while waiting or batch:
        while waiting and len(batch) < largest_batch and waiting[0].pages_needed <= len(free):
            batch.append(request := waiting.popleft())
            request.pages = [free.pop() for _ in range(request.pages_needed)]
        advance(model, batch, device)
        for request in [request for request in batch if len(request.tokens) >= request.length]:
            batch.remove(request)
            free += request.pages


def some_requests() -> list[Request]:
    return [Request(list(range(n, 2 * n + 1)), length=2 * n + 9) for n in (3, 9, 1, 12, 5, 7)]


if __name__ == "__main__":
    torch.manual_seed(0)
    serve(Model(), requests := some_requests())
    for request in requests:
        print(request.tokens)
    print(lw.counters)
