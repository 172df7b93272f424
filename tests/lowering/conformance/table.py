"""The docs' page of operators, from a sweep's verdicts."""

import textwrap
from collections import defaultdict

import torch

from lampwork.lowering.table import TABLE
from lampwork.support.pytorch import aten
from tests.lowering.conformance import exceptions, trials

READ_WITHOUT_A_RULE = (
    "sym_size",
    "sym_stride",
    "sym_numel",
    "sym_storage_offset",
    "sym_is_contiguous",
    "_local_scalar_dense",
)


def core_operators():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return sorted((op for op in map(aten.find, names) if torch.Tag.core in op.tags), key=str)


def is_native(operator):
    twin = aten.functional_twin(operator)
    is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    needs_no_rule = operator.is_view or is_composite or operator.overloadpacket.__name__ in READ_WITHOUT_A_RULE
    return bool(
        needs_no_rule or TABLE.has_lowering(operator) or TABLE.decomposition(operator) or (twin and is_native(twin))
    )


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))


def paragraph(text):
    return textwrap.fill(text, 120, break_on_hyphens=False, break_long_words=False)


def place_of(verdicts):
    ran = [verdict for verdict in verdicts if verdict.agreed + verdict.rounding]
    if not ran:
        return "Not captured" if any(verdict.untraced for verdict in verdicts) else None
    in_torch = sum(bool(verdict.in_torch) for verdict in ran)
    return "Native" if not in_torch else "In torch" if in_torch == len(ran) else "Partly native"


def as_markdown(verdicts):
    by_operator, by_mode, places, rounded = (defaultdict(list) for _ in range(4))
    for verdict in verdicts:
        by_operator[verdict.operator].append(verdict)
        by_mode[verdict.mode].append(verdict)
    for name, own in by_operator.items():
        places[place_of(own)].append(name)
        for dtype in {verdict.mode.split()[-2] for verdict in own if verdict.rounding}:
            rounded[dtype].append(name)

    def row(mode):
        own = by_mode[str(mode)]
        counts = [sum(getattr(verdict, field) for verdict in own) for field in ("agreed", "rounding", "untraced")]
        return f"| {mode} | {' | '.join(map(str, counts))} | {sum(len(verdict.failures) for verdict in own)} |"

    core = core_operators()
    others = [
        str(operator).removeprefix("aten.").removesuffix(".default") for operator in core if not is_native(operator)
    ]
    meanings = {
        "Native": "Every sample ran as generated code, or was a view. Random draws are torch's.",
        "Partly native": "Some arguments, dtypes or gradients run in torch.",
        "In torch": "At least one step runs in torch, from inside the program.",
        "Not captured": "Dynamo cannot trace the samples, so they break the graph.",
    }
    sections = [
        "# Operators",
        paragraph(
            f"`make conformance` writes this page, from the OpInfo samples of torch {torch.__version__}. It takes "
            "a few of each operator's samples in each mode, gives half of them other strides, and compares values, "
            "dtypes, "
            "strides, shared memory and written arguments with eager's."
        ),
        paragraph(
            f"Of the {len(core)} ATen operators tagged `core`, {len(core) - len(others)} "
            f"({1 - len(others) / len(core):.0%}) are native. The others are {listed(others)}."
        ),
        "| Mode | Agree | Differ by rounding | Not captured | Wrong or crashed |\n| --- | --: | --: | --: | --: |\n"
        + "\n".join(map(row, trials.MODES)),
        "## Where each runs",
        "| Where | Meaning | Operators |\n| --- | --- | --- |\n"
        + "\n".join(
            f"| {place} ({len(places[place])}) | {meaning} | {listed(places[place])} |"
            for place, meaning in meanings.items()
        ),
        "## Differences by rounding",
        paragraph(
            "These have a sample outside the tolerance of `torch.testing.assert_close`. In each, the result is at most "
            "twice as far from float64's as eager's is, give or take four units in the last place of the "
            "largest element."
        ),
        "| Dtype | Reason | Operators |\n| --- | --- | --- |\n"
        + "\n".join(
            f"| {dtype} | {exceptions.ROUNDING[dtype]} | {listed(names)} |" for dtype, names in sorted(rounded.items())
        ),
        "## Results that torch leaves open",
        "\n".join(f"- {listed(names)}: {reason}" for names, (reason, _) in exceptions.OPEN.items()),
    ]
    return "\n\n".join(sections) + "\n"
