"""Histograms, bags of embeddings, volumes, and torchvision's operators."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

import lampwork as lw
from tests.agreement import assert_agrees, assert_native


def test_histograms():
    def count(x, ids):
        return torch.histc(x, 7), torch.histc(x, 5, -1, 1), torch.bincount(ids), torch.bincount(ids, x, 120)

    assert_native(count, (randn(50), randint(9, (50,))), (torch.ones(70), randint(200, (70,))))
    assert_agrees(count, (torch.tensor([1, math.nan]), torch.tensor([1, 2])), (randn(2), torch.tensor([1, -2])))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"include_last_offset": True}, {"padding_idx": 2}], ids=str)
def test_embedding_bags(mode, options):
    def bags(ids, table, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode, **options)

    table = randn(5, 19)
    calls = [(randint(5, (ends[-1],)), table, torch.tensor(ends)) for ends in ([0, 4, 4, 9, 11], [0, 0, 7])]
    assert_native(bags, *calls)
    assert_agrees(bags, (calls[0][0] + 5, *calls[0][1:]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_gradients_of_embedding_bags(mode):
    bag, call = torch.nn.EmbeddingBag(9, 5, mode=mode), (randint(9, (11,)), torch.tensor([0, 4, 4, 9]))
    gradients = [torch.autograd.grad(one(*call).sin().sum(), bag.weight) for one in (lw.compile(bag), bag)]
    torch.testing.assert_close(*gradients)


def test_sampling_volumes():
    def sample(x, grid):
        settings = itertools.product(("bilinear", "nearest"), ("zeros", "border", "reflection"))
        return [F.grid_sample(x, grid, *one, align_corners=n % 2 == 0) for n, one in enumerate(settings)]

    assert_native(sample, (randn(2, 3, 4, 5, 6), randn(2, 3, 2, 4, 3)))


# Torchvision's wheels need torch's CUDA build, so these two are defined here as its documentation has them.


def suppress(boxes, scores, threshold):
    def overlap(a, b):
        shared = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0).prod()
        return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    kept = []
    for one in scores.argsort(descending=True, stable=True).tolist():
        if not any(overlap(boxes[one], boxes[other]) > threshold for other in kept):
            kept.append(one)
    return torch.tensor(kept, dtype=torch.long)


def align(x, regions, scale, height, width, ratio, aligned):
    def axis(start, end, bins, size):
        extent = end - start if aligned else max(end - start, 1)
        count = ratio if ratio > 0 else math.ceil(extent / bins)
        at = start + (torch.arange(bins * count) + 0.5) * extent / bins / count
        weights = (1 - (at.clamp(0, size - 1)[:, None] - torch.arange(size)).abs()).clamp(min=0)
        return (weights * ((at >= -1) & (at <= size))[:, None]).view(bins, count, size).mean(1)

    results = []
    for region in regions:
        left, top, right, bottom = (region[1:] * scale - 0.5 * aligned).tolist()
        results.append(
            axis(top, bottom, height, x.shape[2]) @ x[int(region[0])] @ axis(left, right, width, x.shape[3]).T
        )
    return torch.stack(results)


@pytest.fixture(scope="module")
def vision():
    if hasattr(torch.ops.torchvision, "nms"):
        yield torch.ops.torchvision
        return
    library = torch.library.Library("torchvision", "FRAGMENT")
    library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    library.define(
        "roi_align(Tensor x, Tensor rois, float scale, SymInt h, SymInt w, int ratio, bool aligned) -> Tensor"
    )
    library.impl("nms", suppress, "CPU")
    library.impl("roi_align", align, "CPU")

    def some_boxes(boxes, *_):
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)

    torch.library.register_fake("torchvision::nms", some_boxes, lib=library)
    torch.library.register_fake(
        "torchvision::roi_align", lambda x, r, _, h, w, *rest: x.new_empty(r.shape[0], x.shape[1], h, w), lib=library
    )
    yield torch.ops.torchvision
    library._destroy()


def boxes(count):
    corners = torch.rand(count, 2) * 24 - 3
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * 15], 1)


def test_suppressing_boxes(vision):
    assert_native(lambda *both: vision.nms(*both, 0.3), (boxes(40), randn(40)), (boxes(63), randn(63).round()))


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_aligning_regions(vision, ratio, aligned):
    calls = [
        (randn(2, 5, side, 18), torch.cat([randint(2, (count, 1)), boxes(count)], 1))
        for side, count in ((16, 7), (12, 9))
    ]
    assert_native(lambda *both: vision.roi_align(*both, 0.7, 3, 4, ratio, aligned), *calls)
