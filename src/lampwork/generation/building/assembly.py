"""From a model to a generator: traces it, compiles its functions as a package, and opens that in memory."""

from __future__ import annotations

import dataclasses
import json
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lampwork.frontend.aten.fake_run import first_line
from lampwork.frontend.direct import Capture
from lampwork.generation.building import caches
from lampwork.generation.building.buffers import Buffers
from lampwork.generation.building.choice import Choice, choose, longest_step
from lampwork.generation.building.functions import Functions, Method
from lampwork.generation.building.pretrained import Loaded
from lampwork.generation.building.subject import Subject, Unservable, refusal, unchanged
from lampwork.generation.building.trial import Trial
from lampwork.generation.description import FOR_C, PAGE, TOKENIZER, Description, pages_for
from lampwork.generation.generator import Generator, Retarget
from lampwork.generation.text import describe_tokenizer
from lampwork.packaging.interface import Function, Stored
from lampwork.packaging.manifest import describe_targets, write_manifest
from lampwork.packaging.native_payload import Source, build_libraries, native_payload
from lampwork.packaging.opened import Contents, Opened
from lampwork.packaging.sharing import unify_names
from lampwork.quantization.layers import QuantizedLayer
from lampwork.runtime.blocks import Block
from lampwork.support.config import Options
from lampwork.support.errors import PackageError
from lampwork.support.garbage import collector_paused
from lampwork.support.phases import phase
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import choose_instruction_set, instruction_sets_to_build
from lampwork.targets.cpu.target import CpuTarget

_CACHE_BYTES = 4 << 30
_KEPT_STATES = 8


class Limits(NamedTuple):
    max_length: int | None
    cache_tokens: int | None
    cache_dtype: torch.dtype | None
    max_sequences: int


def assemble(loaded: Loaded, limits: Limits, options: Options, threads: int | None) -> Generator:
    model, target = loaded.model, choose_instruction_set(options.cpu_target)
    tokenizer, text = (None, None) if loaded.tokenizer is None else describe_tokenizer(loaded.tokenizer)
    CpuTarget(options, target).warm_up(None)
    try:
        with unchanged(model), torch.no_grad(), collector_paused():
            with phase("tracing"):
                functions, captures, description = _trace(loaded, limits, options, text)
            named = {name: Function(one.flat, _describe_call(one)) for name, one in captures.items()}
            unify_names({name: one.flat for name, one in named.items()})
            with phase("lowering"):
                payload, sources = native_payload(named, options, [*description.pools, *description.states])
            description = dataclasses.replace(description, longest_step=longest_step(functions, captures))
    except (Unservable, PackageError) as error:
        raise refusal(model, str(error).removeprefix("the model cannot be packaged, because ")) from error

    manifest = write_manifest(named, payload, [target]) | {"generation": dataclasses.asdict(description)}
    members = (
        payload.members | {FOR_C: _settings_for_c(description)} | ({TOKENIZER: tokenizer.encode()} if tokenizer else {})
    )
    retarget = _retargeter(sources, options)
    with phase("the C compiler"):
        members |= retarget([target.name])[1]
    contents = Contents(json.loads(json.dumps(manifest)), members, _in_memory(payload.stored))
    return Generator(Opened(contents, target.name), threads, retarget)


def _trace(loaded: Loaded, limits: Limits, options: Options, text: dict[str, Any] | None) -> Choice:
    model = loaded.model
    subject = Subject(model, loaded.features, limits.max_length)
    try:
        trial = Trial(subject)
    except Exception as error:
        raise refusal(model, f"a plain call on tokens fails: {first_line(error)}") from error
    caches.require_plain(trial.example.cache)
    is_quantized = options.quantize or any(isinstance(one, QuantizedLayer) for one in model.modules())
    dtype = limits.cache_dtype or (torch.float16 if is_quantized and model.dtype.itemsize > 2 else None)
    pages, slots = _count_pages(subject, trial, limits, dtype or model.dtype), limits.max_sequences + _KEPT_STATES
    names = {id(one): name for name, one in (*model.named_parameters(), *model.named_buffers())}
    description = Description(
        *(loaded.name, trial.vocabulary, subject.max_length, pages, limits.max_sequences, [], [], slots, 0, False),
        *(subject.source, subject.start(), subject.languages(), subject.generation_config(trial.vocabulary), text),
    )

    def functions_for(method: Method) -> Functions:
        return Functions(subject, method, trial.example, Buffers(pages, slots, dtype, own := dict(names)), own)

    return choose(functions_for, trial, description)


def _count_pages(subject: Subject, trial: Trial, limits: Limits, dtype: torch.dtype) -> int:
    source = subject.source
    longest = pages_for(subject.max_length) + (pages_for(source.keys or source.most) if source else 0)
    if limits.cache_tokens is None:
        token_bytes = caches.bytes_of_a_token(trial.example.cache) * dtype.itemsize // subject.model.dtype.itemsize
        return max(longest, min((longest + 1) * limits.max_sequences, _CACHE_BYTES // max(PAGE * token_bytes, 1)))
    if pages_for(limits.cache_tokens) < longest:
        raise ValueError(f"cache_tokens must be at least {longest * PAGE}, for one sequence; or lower max_length")
    return pages_for(limits.cache_tokens)


def _describe_call(captured: Capture) -> dict[str, Any]:
    names, outputs = list(captured.inputs), captured.flat.outputs
    results = {"kind": "tuple", "keys": list(range(len(outputs))), "children": outputs}
    return {
        "positional": names,
        "defaults": {},
        "arguments": dict(zip(names, captured.flat.inputs, strict=True)),
        "results": results,
    }


def _settings_for_c(description: Description) -> bytes:
    """`runtime/c/generate.c` reads these as an array of int64. Each list comes after its length."""
    config, source = description.config, description.source
    numbers = [description.vocabulary, description.max_length, description.longest_step]
    numbers += [0 if source is None else -1 if source.kind == "waveform" else source.most]
    forced = [config["forced_bos_token_id"]] if "forced_bos_token_id" in config else []
    for tokens in ([choices[0] for choices in description.start], forced, description.end_tokens):
        numbers += [len(tokens), *tokens]
    return array("q", numbers).tobytes()


def _retargeter(sources: Sequence[Source], options: Options) -> Retarget:
    def retarget(names: Sequence[str] | None) -> tuple[dict[str, Any], dict[str, bytes]]:
        targets = instruction_sets_to_build(names, options.cpu_target, options.glibc)
        for_c = {f"source/{path.name}": path.read_bytes() for path in c_files.find("generate.c")}
        return describe_targets(targets), build_libraries(sources, targets, options) | for_c

    return retarget


def _in_memory(stored: Stored) -> memoryview:
    memory, end = Block(stored.bytes).view[: stored.bytes], 0
    for part in stored.contents():
        memory[end : (end := end + len(part))] = part
    return memory
