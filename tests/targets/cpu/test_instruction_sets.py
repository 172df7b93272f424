import ctypes
import platform

import pytest

from lampwork.support import config
from lampwork.targets.cpu import instruction_sets
from lampwork.targets.cpu.toolchain import build_library

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


@pytest.mark.parametrize(
    ("machine", "features", "names"),
    [
        ("x86_64", AVX512, ["avx512", "avx2", "baseline"]),
        ("x86_64", AVX512 - {"avx512bw"}, ["avx2", "baseline"]),
        ("x86_64", AVX2 - {"fma"}, ["baseline"]),
        ("x86_64", set(), ["baseline"]),
        ("aarch64", set(), ["neon", "baseline"]),
        ("arm64", set(), ["neon", "baseline"]),
        ("riscv64", set(), ["baseline"]),
    ],
)
def test_a_target_needs_its_architecture_and_every_feature(monkeypatch, machine, features, names):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(instruction_sets, "cpu_features", lambda: features)
    assert [target.name for target in instruction_sets.runnable_instruction_sets()] == names
    assert instruction_sets.choose_instruction_set("auto").name == names[0]


def test_a_refused_target_names_the_cause_and_the_choices(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(instruction_sets, "cpu_features", lambda: AVX2)
    with pytest.raises(ValueError, match="cannot run cpu_target 'avx512'.*lacks avx512bw.*auto, avx2, baseline"):
        instruction_sets.choose_instruction_set("avx512")
    with pytest.raises(ValueError, match="cannot run cpu_target 'neon'.*is not aarch64.*auto, avx2, baseline"):
        instruction_sets.choose_instruction_set("neon")
    with pytest.raises(ValueError, match="unknown cpu_target 'sse'"):
        instruction_sets.choose_instruction_set("sse")


@pytest.mark.parametrize("target", instruction_sets.runnable_instruction_sets(), ids=lambda target: target.name)
def test_flags_give_the_compiler_vectors_of_the_stated_width(target):
    source = """
    __attribute__((visibility("default"))) int lanes(void) {
    #if defined(__AVX512F__)
        return 16;
    #elif defined(__AVX2__)
        return 8;
    #else
        return 4;
    #endif
    }
    """
    assert ctypes.CDLL(build_library([source], target.flags, config.resolve())).lanes() == target.lanes
