"""Runs the kernels of a compiled program outside the runtime: between guard pages, and under
qemu-user where they are for another architecture."""

import math
import operator
import platform
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from husk._base import dtypes, schema
from husk._base.native import native

EXIT, MAP, READ, CALL, WRITE = range(5)
#: A multiple of every system's page size.
PAGE = 1 << 16
ARITHMETIC = {
    schema.Operation.ADD_INTS: operator.add,
    schema.Operation.MULTIPLY_INTS: operator.mul,
    schema.Operation.MAXIMUM: max,
    schema.Operation.FLOOR_DIVIDE: operator.floordiv,
}


def build_launcher(architecture, folder):
    """The command that runs launcher.c for `architecture`."""
    compiler = shutil.which("clang-22") or shutil.which("clang")
    emulator = [] if architecture == platform.machine() else [shutil.which(f"qemu-{architecture}")]
    if not compiler or None in emulator:
        pytest.skip("needs clang and qemu-user, which `tools/dev test` installs")
    source, launcher = Path(__file__).with_name("launcher.c"), folder / architecture
    flags = ["-O1", "-static", "-nostdlib", "-ffreestanding", "-fno-stack-protector"]
    target = [f"--target={architecture}-linux-gnu", "-fuse-ld=lld"]
    subprocess.run([compiler, *target, *flags, source, "-o", launcher], check=True)
    return [*emulator, launcher]


def rewrite_for_avx2(kernels):
    """Spells the AVX-512 and VNNI intrinsics of the "kernels" stage with those of AVX2."""
    lines = []

    def emit(operation, result):
        lines.append(f"%avx{len(lines)} = {operation}")
        return f"%avx{len(lines) - 1}", result

    def shuffle(left, right, places):
        count, element = left[1]
        types = f"vector<{count}x{element}>, vector<{count}x{element}>"
        operation = f"vector.shuffle {left[0]}, {right[0]} {list(places)} : {types}"
        return emit(operation, (len(places), element))

    def call(name, left, right, element):
        (count, narrow), width = left[1], 256 // int(left[1][1][1:])
        lanes = 256 // int(element[1:])
        if count > width:
            halves = [range(width), range(width, count)]
            parts = [
                call(name, *(shuffle(v, v, h) for v in (left, right)), element) for h in halves
            ]
            return shuffle(*parts, range(2 * lanes))
        operand = f"vector<{count}x{narrow}>"
        types = f"({operand}, {operand}) -> vector<{lanes}x{element}>"
        head = f'llvm.call_intrinsic "llvm.x86.avx2.{name}"({left[0]}, {right[0]})'
        return emit(f"{head} : {types}", (lanes, element))

    for line in kernels.splitlines():
        pattern = r'(%\S+) = llvm.call_intrinsic "llvm.x86.avx512.(\w+).*?"\((.*?)\) : (.*)'
        if not (found := re.search(pattern, line)):
            lines.append(line)
            continue
        result, name, names, signature = found.groups()
        *types, own = ((int(n), e) for n, e in re.findall(r"vector<(\d+)x(\w+)>", signature))
        *sums, left, right = zip(names.split(", "), types, strict=True)
        if name == "pshuf":
            value = call("pshuf.b", left, right, "i8")
        elif name in ("pmaddw", "vpdpwssd"):
            value = call("pmadd.wd", left, right, "i32")
        else:
            value = call("pmadd.ub.sw", left, right, "i16")
        if name == "vpdpbusd":
            ones = emit(f"arith.constant dense<1> : vector<{value[1][0]}xi16>", value[1])
            value = call("pmadd.wd", value, ones, "i32")
        vector = "vector<{}x{}>".format(*own)
        addend = sums[0] if sums else emit(f"arith.constant dense<0> : {vector}", own)
        lines.append(f"{result} = arith.addi {value[0]}, {addend[0]} : {vector}")
    return "\n".join(lines)


def to_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


class Machine:
    """Collects the commands for one run of the launcher."""

    def __init__(self, program):
        code = native.decode(schema.Executable, native.decode(schema.Compiled, program).executable)
        self._main, self._starts = code.main, {own.name: own.start for own in code.kernels}
        self._commands, self._next, self._results = [], 1 << 32, []
        self._code = self._place(code.image, at_end=False)

    def _send(self, command, first=0, second=0):
        self._commands.append(struct.pack("3q", command, first, second))

    def _place(self, data, at_end):
        """Maps `data` so that its end, or its start, touches a guard page."""
        start, size = self._next, (len(data) // PAGE + 1) * PAGE
        self._next += size + PAGE
        address = start + (size - len(data)) * at_end
        self._send(MAP, start, size)
        self._send(READ, address, len(data))
        self._commands.append(data)
        return address

    def call(self, rows, weight, tensors, at_end):
        """Adds a call with `rows` as the symbolic size and `weight` as every packed weight.
        `tensors` are the other arguments, in the order in which the kernels first take them."""
        main, tensors = self._main, iter(tensors)

        def place(tensor):
            return self._place(to_bytes(tensor), at_end), tensor

        registers = {pack.result: place(weight) for pack in main.packs}
        for step in main.prologue + main.body:
            values = [registers.get(number) for number in step.operands]
            match step.action:
                case schema.Launch(kernel=kernel):
                    for number in step.operands:
                        if number not in registers:
                            registers[number] = place(next(tensors))
                    self._launch(kernel, [registers[number] for number in step.operands])
                    continue
                case schema.Alloc(type=own):
                    shape = [values.pop(0) if size < 0 else size for size in own.shape]
                    # All bits set is NaN, so reading what was never written shows too.
                    dtype = dtypes.TO_TORCH[own.dtype]
                    ones = torch.full((math.prod(shape) * dtype.itemsize,), 255, dtype=torch.uint8)
                    result = place(ones.view(dtype).view(shape))
                case schema.Extent():
                    result = rows
                case schema.Literal(value=value):
                    result = value.integer
                case schema.Arithmetic(operation=operation) if operation in ARITHMETIC:
                    result = ARITHMETIC[operation](*values)
                case _:
                    continue
            registers[step.results[0]] = result
        for address, tensor in map(registers.get, main.results):
            self._send(WRITE, address, tensor.nbytes)
            self._results.append(tensor)

    def _launch(self, kernel, values):
        tasks, _, *arguments = values
        words = []
        for value in arguments:
            is_number = isinstance(value, int)
            words += [value] if is_number else [value[0], value[0], 0, value[1].numel(), 1]
        # In two uneven pieces, as threads would take them.
        for piece in ((0, tasks // 3), (tasks // 3, tasks)):
            if piece[0] < piece[1]:
                address = self._place(to_bytes(torch.tensor([*piece, *words])), at_end=True)
                self._send(CALL, self._code + self._starts[kernel], address)

    def run(self, launcher):
        """The results of all calls, in order."""
        self._send(EXIT)
        data = b"".join(self._commands)
        output = subprocess.run(launcher, input=data, stdout=subprocess.PIPE, check=True).stdout
        pieces = torch.frombuffer(bytearray(output), dtype=torch.uint8).split(
            [tensor.nbytes for tensor in self._results]
        )
        return [
            piece.clone().view(tensor.dtype).view(tensor.shape)
            for piece, tensor in zip(pieces, self._results, strict=True)
        ]
