"""The memory that saved tensors and gradients share."""

import copy
import random
import weakref

import torch

from lampwork.runtime import heap

MEGABYTE = 1 << 18  # in floats


def floats(source, count):
    return source.allocate((count,), (1,), torch.float32)


def mapped_pages(source):
    return sum(len(one.pages) - one.pages.count(heap._ABSENT) for one in source._segments)


def test_tensors_keep_their_values_while_others_come_and_go(monkeypatch):
    monkeypatch.setattr(heap, "_FIRST_SEGMENT", 8 << 20)
    monkeypatch.setattr(heap, "_BYTES_WORTH_OFFERING", 1)
    monkeypatch.setattr(heap, "_MADV_FREE", heap.mmap.MADV_DONTNEED)  # as if the system took all that it is offered
    source, live, chance = heap.Heap(), {}, random.Random(0)
    for number in range(1, 300):
        live[number] = floats(source, chance.randint(MEGABYTE // 4, 5 * MEGABYTE)).fill_(number)
        while len(live) > chance.randint(1, 30):
            assert live.pop(gone := chance.choice(list(live))).eq(gone).all()
    assert len(source._segments) > 1
    live.clear()
    assert all(one.holes == [(0, len(one.pages) * heap.PAGE)] for one in source._segments)


def test_gradients_take_the_pages_of_saved_tensors():
    source = heap.Heap()
    for _ in range(2):
        saved, grads = [floats(source, size * MEGABYTE) for size in (2, 6, 2) * 10], []
        while saved:
            del saved[-3:]
            grads += [floats(source, size * MEGABYTE) for size in (9, 3, 3)]
        grads.append(floats(source, 40 * MEGABYTE))
        assert mapped_pages(source) * heap.PAGE <= 1.05 * sum(one.nbytes for one in grads)
        del grads


def test_a_tensor_is_an_ordinary_one_and_outlives_its_heap():
    source = heap.Heap()
    tensor, gone = source.allocate((600, 500), (1, 600), torch.float64).normal_(), weakref.ref(source)
    expected = tensor.clone()
    del source
    assert gone() is None
    assert tensor.stride() == (1, 600) and tensor._base is None
    assert copy.deepcopy(tensor).equal(expected) and tensor.share_memory_().equal(expected)
