"""Python around the operators. Each body is called three times, and gives what it does in eager."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import operator
import random
import weakref

import numpy
import pytest
import torch
from torch import nn

import lampwork as lw
from tests.frontend.scenarios import agree, each_route, outcome, ramp

SCENARIOS = {}


def scenario(function):
    """It returns the body, and may return too some state to look at afterwards."""
    SCENARIOS[function.__name__] = function
    return function


def bodies(**named):
    SCENARIOS.update({name: lambda body=body: body for name, body in named.items()})


def shuffled(x):
    random.shuffle(order := [0, 1, 2, 3])
    return x[order]


def seeded(x):
    random.seed(11)
    return x * random.randint(1, 99)


bodies(
    random_float=lambda x: x + random.random(),
    random_uniform=lambda x: x * random.uniform(2, 3),
    random_gauss=lambda x: x + random.gauss(0, 1),
    random_choice=lambda x: x * random.choice([1, 2, 3, 4, 5]),
    random_sample=lambda x: x[random.sample(range(4), 2)],
    random_branch=lambda x: x if random.random() < 0.7 else -x,
    random_unused=lambda x: (random.random(), x + 1)[1],
    random_mapped=lambda x: x * sum(map(random.randrange, [5, 9])),
    random_made_inside=lambda x: x * random.Random(3).random(),
    random_state=lambda x: (x + 1, random.getstate() == random.getstate()),
    numpy_random=lambda x: x + numpy.random.rand(),
    shuffled=shuffled,
    seeded=seeded,
    set_of_a_list=lambda x: torch.stack([x * k for k in set([50, 1, 32, 9])]),  # noqa: C405
    set_of_small_numbers=lambda x: torch.stack([x * k for k in {5, 1, x.dim() + 2}]),
    set_of_strings=lambda x: (x + 1, list(set("a set of strings".split()))),  # noqa: SIM905
    set_literal=lambda x: (x + 1, [k for k in {"one", "two", "three"}]),  # noqa: C416
    set_comprehension=lambda x: (x + 1, tuple({k * 9 for k in (7, 3, 5, 1)})),
    set_union=lambda x: (x + 1, [*({40, 9} | {17, x.dim()})]),
    set_of_a_dict=lambda x: (x + 1, list(set({16: 0, 8: 0, 1: 0, 33: 0, 9: 0}))),
    set_popped=lambda x: x * {x.dim() + 4, 2}.pop(),
    set_joined=lambda x: (x + 1, "".join(set("abcdef"))),
    set_unpacked=lambda x: x * operator.sub(*{x.dim() + 4, 2}),
    set_as_text=lambda x: (x + 1, f"{set([x.dim() + 4, 2])}"),  # noqa: C405
    set_tie=lambda x: x * max({x.dim() + 4, 2}, key=lambda _: 0),
    hash_of_text=lambda x: x * (hash("text") % 1000),
    hash_of_a_tensor=lambda x: (x + 1, hash(x) == id(x)),
    hash_of_numbers=lambda x: x * (hash((1, 2.5)) % 1000),
    generator_expression=lambda x: sum(x * k for k in range(3)),
    iterators=lambda x: (x + 1, list(zip(itertools.count(), reversed([x, x * 2]), strict=False))),
    text=lambda x: (x + 1, f"{x.shape} {x.dtype} {1 / 3:.3f} {[1, 'a']!r}", str(x.dim()).zfill(3)),
    text_of_a_tensor=lambda x: (x + 1, f"{x.sum():.1f}", str(x)),
    rounding=lambda x: (x + 1, round(2.5), -7 // 2, -7 % 3, divmod(7.5, -2), 2**-1, 10**30 + 1, math.fsum([0.1] * 10)),
    numpy_scalar=lambda x: (x / numpy.sqrt(4), numpy.sqrt(4), numpy.float32(1.5) * 2),
    numpy_array=lambda x: (x.numpy() * 2, numpy.arange(3) / 2, x.numpy().sum(), numpy.sort(x.numpy())[::-1].copy()),
    numpy_integers=lambda x: (x + 1, numpy.array([200], dtype=numpy.uint8) // 3, numpy.array([1, 2]).mean()),
    copies=lambda x: (lambda a: (a[0] is x, copy.copy(a)[0] is x, copy.deepcopy([1, [2]]), x + 1))([x]),
    identity=lambda x: (x.contiguous() is x, x.float() is x, x.to("cpu") is x, x[:] is x, (+x) is x, x + 1),
    counter=lambda x: (x + 1, collections.Counter("abca").most_common(2)),
    sorted_tensors=lambda x: sorted([x.sum(), x.min()]),
)


@scenario
def private_generator():
    own = random.Random(3)
    return lambda x: x * own.randint(1, 99) + own.uniform(2, 3)


@scenario
def subclass_of_random():
    class Own(random.Random):
        pass

    own = Own(3)
    return lambda x: x * own.randint(1, 99) + own.random()


@scenario
def random_imported_by_name():
    draw = random.random
    return lambda x: x + draw()


@scenario
def set_from_outside():
    members = {33, 1, 17, 9}
    return lambda x: torch.stack([x * k for k in members])


@scenario
def cached_tensor():
    draw = functools.lru_cache(lambda width: torch.randn(width))
    return lambda x: torch.randn(4) + x * draw(4)


@scenario
def cached_with_an_effect():
    calls = []
    note = functools.cache(lambda key: calls.append(key))
    return lambda x: (note(1), x + 1), calls


@scenario
def cached_list():
    shared = functools.cache(list)
    return lambda x: (shared().append(1), x * len(shared()))


@scenario
def cached_before_a_change():
    state = {"gain": 2}
    gain = functools.cache(lambda: state["gain"])
    gain()
    state["gain"] = 3
    return lambda x: x * gain()


@scenario
def cached_after_a_side_effect():
    state = {"gain": 2}
    gain = functools.cache(lambda: state["gain"])
    return lambda x: (state.update(gain=3), x * gain())


@scenario
def class_attribute_read_through_an_instance():
    class Base:
        gain = 2

    class Box(Base):
        pass

    def body(x, box=Box()):  # noqa: B008
        Base.gain += 1
        return x * box.gain, x * Box.gain

    return body


@scenario
def cached_method():
    class Table:
        @functools.cache  # noqa: B019
        def row(self, width):
            return torch.randn(width)

        @functools.cached_property
        def noise(self):
            return torch.randn(4)

    table = Table()
    return lambda x: x * table.row(4) + table.noise


@scenario
def generator_that_is_kept():
    kept, log = [], []

    def count(x):
        for n in range(3):
            log.append(n)
            yield x + n

    def body(x):
        kept.append(count(x))
        return next(kept[0]), list(log)

    return body


@scenario
def generator_across_a_break():
    def draws(x):
        yield x + torch.rand(4)
        yield x + torch.rand(4)

    def body(x):
        stream = draws(x)
        first = next(stream)
        print(end="")
        return first, torch.rand(4), next(stream)

    return body


@scenario
def generator_that_is_abandoned():
    log = []

    def stages(x):
        try:
            yield x + 1
            yield x + 2
        finally:
            log.append("closed")

    return lambda x: next(stages(x)), log


@scenario
def iterators_from_outside():
    numbers, counted, generated = iter([1, 2, 3]), itertools.count(), (k for k in range(9))
    return lambda x: x * next(numbers) + next(counted) + next(generated)


@scenario
def list_iterator_from_outside():
    numbers = iter([1, 2, 3, 4])
    return lambda x: x * next(numbers)


@scenario
def closure_of_a_new_object():
    widths, total = [], 0

    class Recorder:
        seen = []

        def note(self, x, into={}):  # noqa: B006
            nonlocal total
            widths.append(len(x)), self.seen.append(1)
            into[len(into)] = total = total + 1
            return len(into)

        @property
        def peek(self):
            widths.append(0)

        @staticmethod
        def static():
            widths.append(1)

        def __call__(self):
            widths.append(2)

    def body(x):
        one = Recorder()
        one.peek, one.static(), one()
        return x * one.note(x)

    return body, widths, Recorder.seen


@scenario
def constructor_with_an_effect():
    made = []

    class Counted:
        count = 0

        def __init__(self):
            made.append(type(self).count)
            type(self).count += 1

    return lambda x: (Counted(), x + Counted.count)[1], made


@scenario
def post_init_and_context():
    log = []

    @dataclasses.dataclass
    class Span:
        name: str
        tags: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            log.append(self.name)

        def __enter__(self):
            log.append("in")

        def __exit__(self, *_):
            log.append("out")

    @contextlib.contextmanager
    def block():
        log.append("before")
        yield
        log.append("after")

    def body(x):
        with Span("a"), block():
            return x + 1

    return body, log


@scenario
def finaliser():
    log = []

    class Handle:
        def __del__(self):
            log.append("gone")

    def body(x):
        Handle()
        return x * len(log)

    return body, log


@scenario
def weak_reference():
    class Box:
        pass

    def body(x):
        reference = weakref.ref(Box())
        return x + (reference() is None)

    return body


@scenario
def setter_with_an_effect():
    log = []

    class Box:
        def __setattr__(self, name, value):
            log.append(name)
            object.__setattr__(self, name, value * 2)

    box = Box()

    def body(x):
        box.a, (new := Box()).b = 1, 2
        return x * box.a * new.b

    return body, log


@scenario
def containers_from_outside():
    table, queue, ordered = (
        collections.defaultdict(list),
        collections.deque(maxlen=2),
        collections.OrderedDict(a=1, b=2),
    )

    def body(x):
        table[len(table)].append(1), queue.append(len(table)), ordered.move_to_end(next(iter(ordered)))
        return x * sum(queue)

    return body, table, ordered


@scenario
def aliased_containers():
    first = []
    second = [first]

    def body(x):
        second[0].append(1)
        return x * len(first)

    return body, first


@scenario
def layer_made_in_the_call():
    return lambda x: nn.Linear(4, 2)(x).detach()


@scenario
def message_of_an_error():
    def body(x):
        messages = []
        for attempt in (
            lambda: {}["key"],
            lambda: [].pop(),
            lambda: int("x"),
            lambda: 1 / 0,
            lambda: x.shape[3],
            lambda: None.a,
        ):
            try:
                attempt()
            except Exception as error:
                messages.append((type(error), str(error)))
        return x + 1, messages

    return body


@each_route
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.filterwarnings("ignore")
def test_a_body(name, route):
    if name in ("message_of_an_error", "finaliser") and route == "torch.compile":
        pytest.skip("Dynamo has settled this before it calls a backend")

    def story(wrap):
        body, *state = made if isinstance(made := SCENARIOS[name](), tuple) else (made,)
        fast = wrap(body)
        return [outcome(fast, ramp(4)) for _ in range(3)], state

    agree(story, route, backend="eager")


@each_route
def test_a_returned_generator_stays_a_generator(route):
    def body(x):
        y = x + 1

        def stages():
            gain = yield y
            yield x * (gain or 1)

        return stages()

    def story(wrap):
        stream = wrap(body)(ramp(2))
        return next(stream), stream.send(10)

    agree(story, route, backend="eager")


class Offset(torch.Tensor):
    calls = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        if function in (torch.mul, torch.Tensor.sin, torch.Tensor.add):
            cls.calls.append(function.__name__)
            return torch.sub(result, 100)
        return result


@each_route
@pytest.mark.parametrize(
    "body", [lambda x: torch.mul(x, 2), lambda x: x.sin() + 1, lambda x: torch.mul(ramp(2).as_subclass(Offset), 2)]
)
def test_a_torch_function_applies_once(body, route):
    def story(wrap):
        Offset.calls.clear()
        results = [fast(ramp(2).as_subclass(Offset)) for fast in [wrap(body)] * 2]
        return [(type(one), one.tolist()) for one in results], list(Offset.calls)

    agree(story, route)


@each_route
def test_a_function_mode_that_the_call_enters_applies_once(route):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is torch.sin else result

    def body(x):
        with Doubling():
            return torch.sin(x)

    agree(lambda wrap: wrap(body)(ramp(2)), route)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("random_float", "random numbers are drawn in Python"),
        ("cached_tensor", "because it has a cache"),
        ("set_union", "order of this set"),
        ("hash_of_text", "hash runs in Python"),
    ],
)
def test_explain_says_what_runs_in_python_and_fullgraph_raises(name, reason):
    fast = lw.compile(SCENARIOS[name](), backend="eager")
    fast(ramp(4))
    assert reason in lw.explain(fast).graph_breaks[0].reason
    with pytest.raises(lw.UnsupportedError, match=reason):
        lw.compile(SCENARIOS[name](), fullgraph=True)(ramp(4))


@pytest.mark.parametrize(
    "name", ["set_of_a_list", "set_of_strings", "cached_before_a_change", "closure_of_a_new_object"]
)
def test_what_can_be_traced_is_one_graph(name):
    body = made[0] if isinstance(made := SCENARIOS[name](), tuple) else made
    fast = lw.compile(body, fullgraph=True, backend="eager")
    fast(ramp(4))
    assert lw.explain(fast).notes == []
