"""Where a library keeps things: its state, its read-only data, and the words that its guards take."""

from typing import NamedTuple

from ...files import safetensors
from ...ir.types import Array, complex_of
from ...runtime.compiler import Backend
from ...runtime.objects import compile_object
from ..bundle import Bundle, Slot

IN_FILE, ZEROS = -1, -2  # for a slot whose first contents are not in the data
_ALIGNMENT = 64


class SlotRecord(NamedTuple):
    """A slot, as the runtime knows it."""

    name: str
    type: str  # as safetensors spells its parts: F32[4,3]
    saved_type: str  # which differs for complex numbers: `type` is that of their pairs
    nbytes: int
    start: int  # in the data, or IN_FILE, or ZEROS
    itemsize: int
    is_written: bool


class FileRecord(NamedTuple):
    """A safetensors file that the library can write: a header in the data, then slots."""

    start: int
    nbytes: int
    slots: list[int]


def alias(name: str, target: str) -> str:
    """What makes a global visible to the linker."""
    address = f"%0 = llvm.mlir.addressof @{target} : !llvm.ptr"
    return f"llvm.mlir.alias external @{name} : !llvm.ptr {{\n{address}\nllvm.return %0 : !llvm.ptr\n}}"


def _as_saved(slot: Slot) -> Array:
    return complex_of(slot.value) if slot.is_complex else slot.value


def _type(value: Array) -> str:
    return f"{safetensors.code_of(value.dtype)}[{','.join(map(str, value.shape))}]"


class Memory:
    """The slots of the state come first, in the order of their names. Entries add data and words."""

    def __init__(self, bundle: Bundle, embed: bool) -> None:
        self._data, self._starts = bytearray(), dict[bytes, int]()
        self.words: dict[tuple[str, ...], int] = {}
        slots = sorted(bundle.slots, key=lambda slot: (not slot.role, slot.name.encode()))
        self.numbers = {slot: number for number, slot in enumerate(slots)}
        written = {
            feed
            for function in bundle.bodies
            for feed, node in zip(function.inputs, function.graph.inputs)
            if node in function.graph.updates
        }
        self.slots = [self._slot(slot, embed, slot in written) for slot in slots]
        self.state = self._file([slot for slot in slots if slot.role])
        self.trainable = self._file([slot for slot in slots if slot.role == "parameter"])

    def _slot(self, slot: Slot, embed: bool, is_written: bool) -> SlotRecord:
        if slot.is_empty_cache:
            start = ZEROS
        else:
            start = self.place(slot.value.tobytes()) if embed or not slot.role else IN_FILE
        types = _type(slot.value), _type(_as_saved(slot))
        return SlotRecord(slot.name, *types, slot.value.nbytes, start, slot.value.itemsize, is_written)

    def _file(self, slots: list[Slot]) -> FileRecord:
        header, starts = safetensors.arrange({slot.name: _as_saved(slot) for slot in slots})
        numbers = {slot.name: self.numbers[slot] for slot in slots}
        return FileRecord(self.place(header), len(header), [numbers[name] for name in starts])

    def place(self, data: bytes) -> int:
        """Where these bytes start in the data. Equal ones are stored once."""
        if data not in self._starts:
            self._starts[data] = len(self._data)
            self._data += data + bytes(-len(data) % _ALIGNMENT)
        return self._starts[data]

    def word(self, forward: str, *size: str) -> int:
        """The number of the word that holds a forward's guard, or one of the sizes of its last call."""
        return self.words.setdefault((forward, *size), len(self.words))

    def compile_data(self, name: str, backend: Backend) -> bytes:
        """An object file in which the data is the symbol `name`. A C compiler would be slow to read it."""
        data = self._data + bytes(_ALIGNMENT)
        elements = f'dense<"0x{data.hex()}"> : tensor<{len(data)}xi8>'
        options = f"{{alignment = {_ALIGNMENT} : i64}} : !llvm.array<{len(data)} x i8>"
        code = f"llvm.mlir.global internal constant @data({elements}) {options}\n{alias(name, 'data')}"
        return compile_object(name, "", code, backend).data
