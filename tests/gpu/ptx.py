"""An interpreter of the PTX that IREE's LLVM emits. A register is an array, with a lane for each thread.

It checks bounds, alignment, barriers, and races in shared memory. An unknown instruction raises.
It says nothing of speed, of asynchrony, or of races in global memory.
"""

import ctypes
import operator
import re
from collections import Counter
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
TYPES = {
    f"{k}{8 * n}": np.dtype(f"{_KINDS[k]}{n}") for k in _KINDS for n in (1, 2, 4, 8) if (k, n) != ("f", 1)
}
TYPES["pred"] = np.dtype("u1")
WARP, SECTOR = 32, 32  # threads; the bytes that memory moves at a time
_NOBODY, _SEVERAL = -1, -2

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "ne": lambda a, b: (a < b) | (a > b),
    "nan": lambda a, b: (a != a) | (b != b),
    "num": lambda a, b: (a == a) & (b == b),
}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype("g" if a.itemsize == 8 else "f8") * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "copysign": lambda a, b: np.copysign(b, a),
    "mov": lambda a: a,
    "cvta": lambda a: a,
}
_FACTORS = {("m16n8k16", "f16"): "f2", ("m16n8k16", "bf16"): ml_dtypes.bfloat16, ("m16n8k8", "tf32"): "f4"}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_UNKNOWN_MODIFIERS = {"rm", "rp", "rz", "rna", "sat", "cc", "approx", "full", "ftz", "clamp", "f16x2"}


class Fault(Exception):
    """What a GPU would trap on, or leave undefined."""


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    types: list[str]
    operands: list  # of names, and of lists of names


class Kernel(NamedTuple):
    parameters: dict[str, int]  # the bytes of each
    code: list[Instruction]
    labels: dict[str, int]
    local_bytes: int


@cache
def parse(module, kernel):
    text = module[module.index(f".entry {kernel}(") :]
    text = re.sub(r"//.*|\.loc\b.*", "", text.split("\n}\n")[0])
    head, body = text.split(".entry", 1)[1].split("{", 1)
    code, labels = [], {}
    for statement in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
        statement = statement.strip().lstrip("{} \t\n")
        if statement.endswith(":"):
            labels[statement[:-1]] = len(code)
        elif statement and not statement.startswith("."):
            guard, op, rest = re.fullmatch(r"(?:@(!?%\w+))?\s*(\S+)\s*(.*)", statement, re.S).groups()
            name, *modifiers = op.split(".")
            if _UNKNOWN_MODIFIERS.intersection(modifiers):
                raise NotImplementedError(op)
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest, re.S)
            operands = [re.findall(r"[-%\w]+", x) if x[0] == "{" else x for x in operands]
            code.append(Instruction(guard, name, modifiers, [x for x in modifiers if x in TYPES], operands))
    parameters = {
        name: int(n) // 8 for n, name in re.findall(r"\.param \.[a-z](\d+).*?(\w+_param_\d+)", head)
    }
    return Kernel(parameters, code, labels, sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", text))))


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


class Launch:
    """One run of a kernel. `memories` has the address and size of all that it may touch in this process."""

    def __init__(self, kernel, blocks, threads, shared_bytes, arguments, memories, counts=False):
        self.kernel, self.threads, self.shared_bytes = kernel, threads, shared_bytes
        self.arguments = dict(zip(kernel.parameters, arguments, strict=True))
        self.starts, sizes = memories[np.argsort(memories[:, 0])].T
        self.ends = self.starts + sizes
        whole = ctypes.c_char * int(self.ends[-1] - self.starts[0])
        self.memory = np.frombuffer(whole.from_address(int(self.starts[0])), "u1")
        self.active = everyone = np.arange(blocks * threads)
        self.count = len(everyone)
        self.registers = {"%tid.x": everyone % threads, "%ctaid.x": everyone // threads}
        self.registers = {name: x.astype("u8") for name, x in self.registers.items()}
        # NaN until it is written.
        self.shared = np.full(blocks * shared_bytes, 255, "u1")
        self.local = np.full(self.count * kernel.local_bytes, 255, "u1")
        # Of each byte of shared memory, since the last barrier.
        self.writers, self.readers = np.full((2, len(self.shared)), _NOBODY, "i4")
        self.traffic = Counter() if counts else None

    def run(self):
        """The threads that are furthest behind go first, and those at a barrier last."""
        code, places = self.kernel.code, np.zeros(self.count, int)
        waits = np.array([x.name in ("bar", "barrier") for x in code] + [True])
        with np.errstate(all="ignore"):
            while places.min() < len(code):
                free = places[~waits[places]]
                place = free.min() if len(free) else places.min()
                together = np.flatnonzero(places == place)
                while True:
                    self.active, instruction, place = together, code[place], place + 1
                    if instruction.guard:
                        self.active = together[self.get(instruction.guard, "pred") != 0]
                    jumps = instruction.name in ("bra", "ret")
                    if not jumps and len(self.active):
                        self.step(instruction)
                    if jumps or waits[place]:
                        break
                places[together] = place
                if jumps:
                    places[self.active] = len(code) if instruction.name == "ret" else self._label(instruction)

    def _label(self, branch):
        return self.kernel.labels[branch.operands[0]]

    def get(self, operand, type):
        dtype = TYPES[type]
        if operand[0] == "!":
            return 1 - self.get(operand[1:], type)
        if operand in self.registers:
            bits = self.registers[operand]
            bits = bits if len(self.active) == self.count else bits[self.active]
        else:
            bits = np.full(len(self.active), self._constant(operand) % (2 if type == "pred" else 2**64), "u8")
        return bits.astype(f"u{dtype.itemsize}").view(dtype)

    def _constant(self, operand):
        if operand in self.arguments:
            return self.arguments[operand]
        if operand.startswith("__"):  # where shared or local memory starts
            return 0
        if re.fullmatch(r"%[a-z]+\d+", operand):  # LLVM's undefined value
            return -1
        return int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)

    def put(self, register, value, type):
        value = np.asarray(value).astype(TYPES[type])
        bits = value.astype("i8").view("u8") if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
        if register not in self.registers:
            self.registers[register] = np.zeros(self.count, "u8")
        self.registers[register][self.active if len(self.active) < self.count else ...] = bits

    def step(self, instruction):
        if special := getattr(self, f"_{instruction.name}", None):
            special(instruction, instruction.types[-1] if instruction.types else None, *instruction.operands)
        else:
            self._compute(instruction)

    def _compute(self, instruction):
        _, name, modifiers, types, (result, *operands) = instruction
        if name not in _ARITHMETIC or (name == "cvta" and "global" not in modifiers):
            raise NotImplementedError(".".join([name, *modifiers]))
        function = getattr(np, f"{name}imum") if "NaN" in modifiers else _ARITHMETIC[name]
        self.put(result, function(*(self.get(x, types[-1]) for x in operands)), types[-1])

    def _place(self, instruction, address, size):
        """The memory, and the position in it of each byte of each thread."""
        base, _, offset = address[1:-1].partition("+")
        at = self.get(base, "s64") + int(offset or 0)
        if (at % size).any():
            raise Fault("a misaligned address")
        if "shared" in instruction.modifiers:
            memory, room, owners = self.shared, self.shared_bytes, self.active // self.threads
        elif "local" in instruction.modifiers:
            memory, room, owners = self.local, self.kernel.local_bytes, self.active
        else:
            nearest = np.searchsorted(self.starts, at, "right") - 1
            if (nearest < 0).any() or (at + size > self.ends[nearest]).any():
                raise Fault("an address outside global memory")
            if self.traffic is not None:
                self._count(instruction.name, at, size)
            return self.memory, (at - self.starts[0])[:, None] + np.arange(size)
        if at.min() < 0 or at.max() + size > room:
            raise Fault("an address outside shared or local memory")
        at = (at + owners * room)[:, None] + np.arange(size)
        if memory is self.shared:
            self._note_access(at, instruction.name == "st")
        return memory, at

    def _note_access(self, at, writes):
        me = self.active[:, None]

        def others(marks):
            return (marks[at] != _NOBODY) & (marks[at] != me)

        was_read = others(self.readers)
        if others(self.writers).any() or (writes and was_read.any()):
            raise Fault("a race in shared memory")
        marks = self.writers if writes else self.readers
        marks[at] = me
        if writes and others(marks).any():
            raise Fault("a race in shared memory")
        marks[at[others(marks) | was_read]] = _SEVERAL

    def _count(self, name, at, size):
        """A warp's request is coalesced if it moves no more sectors than its bytes would if they adjoined."""
        warps = self.active // WARP
        elements, sectors = (
            np.bincount(np.unique(warps << 44 | at // n % 2**44) >> 44) for n in (size, SECTOR)
        )
        needed = -(-elements * size // SECTOR) + 1  # they may start anywhere in one
        self.traffic.update(
            {
                "loads" if name == "ld" else "stores": len(at),
                "bytes": int(sectors.sum()) * SECTOR,
                "requests": int(np.count_nonzero(sectors)),
                "coalesced": int(np.count_nonzero(sectors[sectors <= needed])),
            }
        )

    def _ld(self, instruction, type, results, address):
        if "param" in instruction.modifiers:
            return self.put(results, self.get(address[1:-1], type), type)
        memory, at = self._place(instruction, address, TYPES[type].itemsize * len(_listed(results)))
        for register, value in zip(_listed(results), memory[at].view(TYPES[type]).T):
            self.put(register, value, type)

    def _st(self, instruction, type, address, values):
        memory, at = self._place(instruction, address, TYPES[type].itemsize * len(_listed(values)))
        memory[at] = np.stack([self.get(x, type) for x in _listed(values)], 1).view("u1")

    def _bar(self, instruction, type, number):
        if (np.bincount(blocks := self.active // self.threads) % self.threads).any():
            raise Fault("a barrier that some threads do not reach")
        for marks in (self.writers, self.readers):
            marks.reshape(self.count // self.threads, -1)[blocks[:: self.threads]] = _NOBODY

    _barrier = _bar

    def _mma(self, instruction, type, results, left, right, addends):
        """Thread `4 * group + member` of a warp holds a word of row `group` in each block of 8 rows."""
        _, _, shape, _, _, _, element, *_ = instruction.modifiers
        if (shape, element) not in _FACTORS or instruction.modifiers[3:6] != ["row", "col", "f32"]:
            raise NotImplementedError(".".join(instruction.modifiers))
        if (np.bincount(self.active // WARP) % WARP).any():
            raise Fault("an mma that some threads of a warp do not reach")

        def block(register):
            words = self.get(register, "b32") & (0xFFFFE000 if element == "tf32" else 0xFFFFFFFF)
            return words.view(_FACTORS[shape, element]).astype("f8").reshape(len(words) // WARP, 8, -1)

        columns = np.concatenate(list(map(block, right)), 2).transpose(0, 2, 1)
        halves = (np.concatenate(list(map(block, left[half::2])), 2) @ columns for half in (0, 1))
        sums = [half[:, :, odd::2].ravel() for half in halves for odd in (0, 1)]
        for register, value in zip(results, [x + self.get(old, "f32") for x, old in zip(sums, addends)]):
            self.put(register, value, "f32")

    def _mov(self, instruction, type, result, source):
        if isinstance(source, list):
            parts = [self.get(x, f"b{int(type[1:]) // len(source)}") for x in source]
            self.put(result, np.stack(parts, 1).view(TYPES[type])[:, 0], type)
        elif isinstance(result, list):
            part = f"b{int(type[1:]) // len(result)}"
            for register, value in zip(result, self.get(source, type)[:, None].view(TYPES[part]).T):
                self.put(register, value, part)
        else:
            self._compute(instruction)

    def _cvt(self, instruction, type, result, source):
        to, rounding = instruction.types[0], _TO_WHOLE.get(instruction.modifiers[0])
        value = rounding(self.get(source, type)) if rounding else self.get(source, type)
        if rounding and TYPES[to].kind != "f":
            value = np.nan_to_num(value.astype("g")).clip(np.iinfo(TYPES[to]).min, np.iinfo(TYPES[to]).max)
        self.put(result, value, to)

    def _setp(self, instruction, type, result, a, b, other=None):
        test, a, b = instruction.modifiers[0], self.get(a, type), self.get(b, type)
        if test in _COMPARISONS:
            holds = _COMPARISONS[test](a, b)
        else:  # unordered
            holds = _COMPARISONS[test.removesuffix("u")](a, b) | _COMPARISONS["nan"](a, b)
        if other:
            holds = _ARITHMETIC[instruction.modifiers[1]](holds, self.get(other, "pred"))
        self.put(result, holds, "pred")

    def _selp(self, instruction, type, result, a, b, condition):
        self.put(result, np.where(self.get(condition, "pred"), self.get(a, type), self.get(b, type)), type)

    def _not(self, instruction, type, result, a):
        self.put(result, 1 - self.get(a, type) if type == "pred" else ~self.get(a, type), type)

    def _shl(self, instruction, type, result, a, count):
        shift = np.left_shift if instruction.name == "shl" else np.right_shift
        self.put(
            result, shift(self.get(a, type), self.get(count, "u32").clip(0, 64).astype(TYPES[type])), type
        )

    _shr = _shl

    def _shf(self, instruction, type, result, low, high, count):
        both, count = (
            self.get(high, type).astype("u8") << 32 | self.get(low, type),
            self.get(count, type) % 32,
        )
        self.put(result, both << count >> 32 if "l" in instruction.modifiers else both >> count, type)

    def _bfe(self, instruction, type, result, a, start, length):
        bits, start, length = int(type[1:]), int(start), int(length)
        self.put(
            result, self.get(a, type) << max(bits - start - length, 0) >> max(bits - length, start), type
        )

    def _prmt(self, instruction, type, result, a, b, choice):
        if len(instruction.modifiers) > 1:
            raise NotImplementedError("a mode of prmt")
        pool = np.stack([self.get(a, type), self.get(b, type)], 1).view("i1")
        picks = self.get(choice, type)[:, None] >> np.arange(0, 16, 4)
        picked = np.take_along_axis(pool, picks & 7, 1)
        self.put(result, np.where(picks & 8, picked >> 7, picked).view("u4")[:, 0], type)

    def _mul(self, instruction, type, result, a, b, addend="0"):
        half, bits = instruction.modifiers[0], int(type[1:])
        if half not in ("wide", "hi"):
            return self._compute(instruction)
        wide = f"{type[0]}{2 * bits}"
        exact = self.get(a, type).astype(TYPES.get(wide, object)) * self.get(b, type)
        value, to = (exact >> bits, type) if half == "hi" else (exact, wide)
        self.put(result, value.astype(TYPES[to]) + self.get(addend, to), to)

    _mad = _mul
