"""Complex arithmetic and Fourier transforms."""

import math

import pytest
import torch
from torch import fft, randn
from torch.export import Dim
from torch.testing import assert_close

import lampwork as lw
from tests.agreement import assert_agrees, assert_native, interpreted

pytestmark = pytest.mark.usefixtures("without_gradients")


def noise(*shape):
    return randn(shape, dtype=torch.complex64)


def test_every_length_on_every_target(each_target):
    """Small factors, a prime that is still a radix, and primes that need a convolution."""

    def transforms(x):
        spectrum = fft.fft(x, norm="ortho")
        return spectrum, fft.ifft(spectrum.cdouble()), fft.irfft(fft.rfft(x), x.shape[1])

    lengths = [*range(3, 34), 49, 61, 64, 67, 122, 134, 400, 1021]
    fast = lw.compile(transforms, dynamic=True, fullgraph=True, strict=True)
    for number, length in enumerate(lengths):
        x = randn(2 + number % 19, length)
        assert_close(fast(x), transforms(x), atol=1e-5, rtol=1e-5)
    assert (lw.explain(fast).graphs, lw.explain(fast).notes) == (1, [])


@pytest.mark.parametrize("shape", [(1, 300_000), (11, 70_001), (3, 1), (3, 2)])
def test_rows_that_are_too_long_for_scratch_memory_or_very_short(shape):
    assert_native(lambda x: fft.fft(x, norm="ortho"), (noise(*shape),))


def test_float64_keeps_its_digits():
    x = randn(3, 2 * 3 * 5 * 7 * 67, dtype=torch.complex128)
    assert_native(lambda x: (fft.fft(x, norm="ortho"), fft.fft(x[:, :2100], norm="ortho")), (x,), atol=1e-13, rtol=0)


def test_a_nan_stays_in_its_row():
    x = randn(9, 40)
    x[4, 3] = math.nan
    assert lw.compile(fft.rfft, strict=True)(x).isnan().any(1).tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize("backend", ["native", interpreted])
def test_several_dimensions(backend):
    def transforms(x):
        return [
            one.contiguous() for one in (fft.irfft2(fft.rfft2(x) * 2j), fft.fftn(x, dim=(0, 2)), fft.hfft(x + 1j, 9, 1))
        ]

    assert_native(transforms, (randn(3, 6, 10),), backend=backend)


WINDOW = torch.hann_window(48)


def denoise(x):
    spectrum = torch.stft(x, 64, 16, 48, WINDOW, return_complex=True)
    return torch.istft(spectrum * spectrum.abs().log1p().sigmoid(), 64, 16, 48, WINDOW, length=x.shape[-1]).contiguous()


def test_a_spectrogram_and_back(packaged):
    assert_native(denoise, (randn(2, 400),), (randn(3, 711),))
    package, x = packaged(denoise, (randn(2, 400),), dynamic_shapes=({1: Dim.AUTO},)), randn(2, 333)
    assert not package.needs_torch
    assert_close(package(x), denoise(x))


def test_windows_that_leave_gaps_are_eagers_error():
    assert_agrees(lambda z: z.istft(64, 64, window=torch.hann_window(64)), (noise(33, 5),))


def test_windows():
    def windows(x):
        kinds = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
        made = [kind(size, *periodic) for kind in kinds for size in (1, 8, 9) for periodic in ((), (False,))]
        return x + 1, made, torch.hamming_window(7, True, 0.6, 0.3, dtype=torch.float64), torch.hann_window(0)

    assert_native(windows, (randn(2),), atol=1e-6)


def arithmetic(z, w, x):
    sums = z + w, z - 2j, 3 - z, torch.add(z, w, alpha=1 + 1j), z.sum(0), z.mean(1), z.cumsum(1), -z
    products = z * w.conj(), z / w, x / z, z * x, z**2, z.reciprocal(), z @ w.mH, z.sgn()
    functions = z.abs(), z.angle(), z.exp(), z.log(), z.sqrt(), torch.polar(x, x), torch.complex(x, x[0]), z == w
    moves = torch.cat([z, x]), torch.where(x > 0, z, w), z[[2, 0]], z.flip(0), z.conj().imag * 2, z.cdouble()
    return sums, products, functions, moves


def test_arithmetic():
    assert_native(arithmetic, *((noise(rows, 19), noise(rows, 19), randn(rows, 19)) for rows in (3, 5)))


def test_writes_through_either_view():
    def write(z, x):
        made = z * 2
        made.real.add_(x)
        made[0] = z[1].conj()
        torch.view_as_real(z)[1:] *= 3
        z.mul_(made)
        return made, torch.view_as_complex(x.view(-1, 2)) * 1j

    assert_native(write, (noise(3, 4), randn(3, 4)))


def test_what_torch_returns_can_be_computed_on():
    fast = assert_native(lambda z: (torch.linalg.inv(z) * z).abs(), (noise(4, 4) + 3 * torch.eye(4),), strict=False)
    assert all("linalg" in name for name in lw.explain(fast).fallback_ops)


def test_a_package_takes_and_gives_complex_tensors(packaged):
    package, z = packaged(lambda z: fft.fft(z) * z, (noise(3, 8),), dynamic_shapes=({0: Dim.DYNAMIC},)), noise(5, 8)
    assert not package.needs_torch
    assert_close(torch.from_numpy(package(z.numpy())), fft.fft(z) * z)
