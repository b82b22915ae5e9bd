"""Seeded programs that mix tensors with the standard library's containers, objects and effects."""

import os
import random
import re
import types

import pytest
import torch

import husk

COUNT = int(os.environ.get("HUSK_PROGRAMS", "30"))

WORLD = """
import array, bisect, collections, contextlib, contextvars, copy, dataclasses, enum, fractions
import functools, heapq, io, itertools, logging, math, operator, os, queue, random, re, threading
import types, weakref
import numpy as np, torch
from torch import nn

@dataclasses.dataclass
class Point:
    x: int
    @functools.cached_property
    def twice(self): return 2 * self.x

class Slotted:
    __slots__ = ("x",)

Mode = enum.Enum("Mode", "A B")
Mode.A.gain, slotted, point, space = 1, Slotted(), Point(1), types.SimpleNamespace(x=1)
slotted.x, held = 1, weakref.ref(point)
items, heap, table, names = [1, 2], [3, 5], {"a": 1}, {"a"}
window, counts = collections.deque([1], 3), collections.Counter("aab")
ordered, lists = collections.OrderedDict(a=1, b=2), collections.defaultdict(list)
chain, proxy = collections.ChainMap({}, table), types.MappingProxyType(table)
raw, packed, grid = bytearray(b"ab"), array.array("i", [1]), np.ones(2)
text, lock, waiting = io.StringIO(), threading.Lock(), queue.Queue()
dice, noise, ticks = random.Random(0), np.random.default_rng(0), itertools.count()
local, variable = threading.local(), contextvars.ContextVar("variable", default=1)
local.x, settings, logger = 1, types.ModuleType("settings"), logging.Logger("world", 5)
settings.gain, os.environ["HUSK_TEST_GAIN"], gain, total = 1, "1", 1, torch.zeros(())
cached, bound = functools.lru_cache(2)(lambda key: table["a"] + key), functools.partial(max, 2)
layer = nn.Linear(1, 1).requires_grad_(False)
layer.weight.fill_(2), layer.bias.fill_(1)
"""
READS = """
n; n // 2; n % 3 - 1; round(n / 4); gain; Mode.A.gain; slotted.x; point.x; held().x; space.x
point.twice; Point(n).twice; dataclasses.replace(point).x; copy.copy(space).x; items[-1]; len(items)
sum(items); heap[0]; bisect.bisect(items, n); table["a"]; len(table); table.get("b", 0); len(names)
"b" in names; window[0]; len(window); counts["b"]; counts.most_common(1)[0][1]; len(lists["a"])
next(iter(ordered.values())); chain["a"]; proxy["a"]; raw[0]; packed[0]; float(grid[0]); text.tell()
len(text.getvalue()); lock.locked(); waiting.qsize(); dice.randrange(9); int(noise.integers(9))
next(ticks); local.x; variable.get(); getattr(settings, "ga" + "in".lower()); logger.level
logger.isEnabledFor(3); int(os.environ["HUSK_TEST_GAIN"]); cached(1); cached(len(items)); bound(0)
operator.attrgetter("gain")(settings); float(fractions.Fraction(gain, 4)); int(total); total
len(re.findall("a", "".join(table))); layer(x[:1]); sum(x.tolist()); functools.reduce(max, items)
"""
WRITES = """
gain = {}; Mode.A.gain = {}; slotted.x = {}; point.x = {}; space.x = {}; vars(point).pop("twice", 0)
items.append({}); items.reverse(); items[0] = {}; heapq.heappushpop(heap, {}); table["a"] = {}
table["b"] = {}; table.pop("b", 0); names.add("b"); names.discard("b"); window.append({})
window.appendleft({}); window.rotate(); counts["b"] += 1; ordered.move_to_end("a"); chain["a"] = {}
lists["a"].append({}); raw[0] = {}; packed[0] = {}; grid[0] = {}; text.write("a"); waiting.put({})
dice.seed({}); local.x = {}; variable.set({}); settings.gain = {}; logger.setLevel({})
os.environ["HUSK_TEST_GAIN"] = str({}); cached.cache_clear(); bound = functools.partial(max, {})
total.add_({}); layer.bias.fill_({}); exec("with lock: space.x += 1", globals())
"""
READS, WRITES = (text.strip().replace("\n", "; ").split("; ") for text in (READS, WRITES))


def write_program(chooser):
    lines = ["global gain, bound", "n = x.shape[0]"]
    for _ in range(chooser.randint(1, 4)):
        if chooser.random() < 0.3:
            lines.append(chooser.choice(WRITES).format(chooser.choice(["2", "n", "gain"])))
        else:
            lines.append(f"x = x * 0.5 + ({chooser.choice(READS)})")
    return "def function(x):\n" + "".join(f"    {line}\n" for line in [*lines, "return x"])


def observe(source, steps, compile_it):
    """Its results, and at the end all that can be read."""
    world = vars(types.ModuleType("world")).copy()
    exec(WORLD + source, world)
    function, seen = compile_it(world["function"]), []
    for change, size in steps:
        exec(change, world)
        seen += function(torch.ones(size)).tolist()
    scope = world | {"x": torch.ones(2), "n": 2}
    return [*seen, *(float(eval(read, scope)) for read in READS)]


@pytest.mark.filterwarnings("ignore::husk.HuskWarning")
@pytest.mark.parametrize("seed", range(COUNT))
def test_a_program_does_what_eager_does(seed, monkeypatch, request):
    if seed % 2:
        request.getfixturevalue("sketching")
    monkeypatch.setenv("HUSK_TEST_GAIN", "1")
    chooser = random.Random(seed)
    source = write_program(chooser)
    # Most changes are to something that the program names.
    words = {word for word in re.findall(r"[a-z_A-Z]{4,}", source) if word != "global"}
    near = [write for write in WRITES if words & set(re.findall(r"\w+", write))]
    steps = [
        (
            chooser.choice(
                ["", "", chooser.choice(WRITES), chooser.choice(near), chooser.choice(near)]
            ).format(chooser.randint(1, 6)),
            chooser.choice([2, 2, 3, 5]),
        )
        for _ in range(7)
    ]
    expected = observe(source, steps, lambda function: function)
    assert observe(source, steps, husk.jit) == pytest.approx(expected, rel=1e-5), (source, steps)
