import functools
import re

import pytest
import torch

import lampwork as lw

X = torch.zeros(2, 6, 4, 8)
PACKED, PAGES = torch.zeros(1, 10, 2, 8), torch.zeros(5, 4, 2, 8)


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": X[0]}, "its shape is (6, 4, 8)"),
        ({"key": X[:, :, :3], "value": X[:, :, :3]}, "4 heads are no multiple of the key's 3"),
        ({"key": X[..., :5]}, "dim is 8, but the key's is 5"),
        ({"value": X[:, :5]}, "(2, 6, 4, 8) and value (2, 5, 4, 8)"),
        ({"query": X[:1]}, "batch is 1, but the key's is 2"),
        ({"value": X.half()}, "torch.float32, torch.float32, torch.float16"),
        ({"key": X.to("meta")}, "cpu, meta, cpu"),
        ({"mask": torch.ones(6, 6, device="meta")}, "mask is on meta"),
        ({"mask": torch.ones(6, 5)}, "(1, 1, 6, 5) does not broadcast"),
        ({"mask": torch.ones(6, 6, dtype=torch.int64)}, "not torch.int64"),
        ({"query": X[:, :4], "causal": True}, "4 queries and 6 keys"),
        ({"causal": "left"}, "not 'left'"),
        ({"window": 3}, "not 3"),
        ({"window": (-2, 0)}, "not (-2, 0)"),
        ({"softcap": 0}, "not 0"),
        ({"varlen": lw.Varlen.from_lengths([6])}, "batch of 1, not 2"),
        ({"block_table": ints([0], [1])}, "needs key_lengths"),
        ({"key_lengths": ints(1, 2, 3)}, "2 sequences, but key_lengths has shape (3,)"),
        ({"key_lengths": torch.ones(2)}, "not torch.float32"),
        ({"backend": "nativ"}, "did you mean 'native'?"),
        ({"backend": "sdpa", "softcap": 1.0}, "a soft cap. These can: native, reference"),
    ],
)
def test_shapes_and_options(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        lw.attention(**{"query": X, "key": X, "value": X} | changes)


def packed(query_offsets, key_offsets=(0, 4, 10), max_query=10, max_key=10):
    varlen = lw.Varlen(ints(*query_offsets), ints(*key_offsets), max_query, max_key)
    return (PACKED, PACKED, PACKED), {"varlen": varlen, "causal": True}


def paged(table, lengths):
    return (X, PAGES, PAGES), {"block_table": ints(*table), "key_lengths": ints(*lengths)}


@functools.cache
def way_to_run(way):
    if way == "compiled":
        return lw.compile(lw.attention, fullgraph=True, strict=True)
    return functools.partial(lw.attention, backend=way)


@pytest.mark.parametrize("way", ["native", "reference", "compiled"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (packed((1, 4, 10)), "query_offsets must start at 0, not 1"),
        (packed((0, 7, 5)), "query_offsets must not fall, but entry 1 is 7 and the next is 5"),
        (packed((0, 4, 10), (0, -3, 10)), "key_offsets must not fall, but entry 0 is 0 and the next is -3"),
        (packed((0, 4, 11)), "query_offsets end at 11, but the query has 10 tokens"),
        (packed((0, 4, 10), (0, 4, 2**30)), "key_offsets end at 1073741824, but the key has 10 tokens"),
        (packed((0, 4, 10), max_query=5), "max_query is 5, but sequence 1 has length 6"),
        (packed((0, 4, 10), max_key=3), "max_key is 3, but sequence 0 has length 4"),
        (packed((0, 4, 9)), "sequence 1, which has 5 queries and 6 keys"),
        (paged([[0, 1], [2, 5]], [8, 5]), "block_table[1, 1] is 5, but there are 5 pages"),
        (paged([[-1, 1], [2, 3]], [1, 5]), "block_table[0, 0] is -1, but there are 5 pages"),
        (paged([[0, 1], [2, 3]], [8, 9]), "key_lengths[1] is 9, but must be from 0 to 8"),
        (paged([[0, 1], [2, 3]], [-1, 0]), "key_lengths[0] is -1, but must be from 0 to 8"),
    ],
)
def test_indices(call, message, way):
    tensors, options = call
    with pytest.raises(ValueError, match=re.escape(message)):
        way_to_run(way)(*tensors, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 7}, "window 7 with dilation 1 is larger than axis 0, which has 6 tokens"),
        ({"window": 3, "dilation": (1, 2)}, "window 3 with dilation 2 is larger than axis 1, which has 5 tokens"),
        ({"window": 3, "stride": 4}, "window 3, stride 4"),
        ({"window": 0}, "window 0"),
        ({"window": (3, 3, 3)}, "2 axes, not (3, 3, 3)"),
        ({"window": 2.5}, "not 2.5"),
    ],
)
def test_neighborhoods(options, message):
    grid = torch.zeros(1, 6, 5, 2, 8)
    with pytest.raises(ValueError, match=re.escape(message)):
        lw.neighborhood_attention(grid, grid, grid, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.Varlen([0, 1], [0, 1, 2], 1, 1), "they have 2 and 3"),
        (lambda: lw.Varlen([0, 1], [0, 1], 1.5, 1), "not 1.5"),
        (lambda: lw.Varlen.from_lengths([1, 2], [3]), "2 query_lengths, but 1 key_lengths"),
        (lambda: lw.Varlen.from_lengths([1.5]), "not torch.float32"),
        (lambda: lw.merge_attention([X, X], [X[..., 0]]), "not 1 for 2"),
        (lambda: lw.merge_attention([X], [X[..., 0].mT]), "with (2, 4, 6)"),
    ],
)
def test_packings_and_merges(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
