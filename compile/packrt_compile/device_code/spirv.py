"""A kernel as a SPIR-V module, with the interface that TVM's Vulkan runtime binds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .spirv_words import EXTENDED, Capability, Decoration, Sections, Storage, text, words_of
from .writer import Memory, Place, Unsupported, Value, held_as

MOST_PUSHED = 16  # numbers; if there are more, they are in a uniform buffer
_SLOT_BYTES = 8
# For floats, signed integers, unsigned ones and bools.
_OPERATIONS = {
    "add": "FAdd IAdd IAdd",
    "sub": "FSub ISub ISub",
    "mul": "FMul IMul IMul",
    "mul_add": "Fma",
    "div": "FDiv SDiv UDiv",
    "quick_div": "FDiv",
    "rem": "- SRem UMod",
    "min": "NMin SMin UMin",
    "max": "NMax SMax UMax",
    "and": "- BitwiseAnd BitwiseAnd LogicalAnd",
    "or": "- BitwiseOr BitwiseOr LogicalOr",
    "xor": "- BitwiseXor BitwiseXor LogicalNotEqual",
    "not": "- Not Not LogicalNot",
    "shift_left": "- ShiftLeftLogical ShiftLeftLogical",
    "shift_right": "- ShiftRightArithmetic ShiftRightLogical",
    "equal": "FOrdEqual IEqual IEqual LogicalEqual",
    "differs": "FUnordNotEqual INotEqual INotEqual LogicalNotEqual",
    "less": "FOrdLessThan SLessThan ULessThan",
    "less_equal": "FOrdLessThanEqual SLessThanEqual ULessThanEqual",
    "where": "Select Select Select Select",
    "reinterpret": "Bitcast Bitcast Bitcast",
    "is_nan": "IsNan",
    "fabs": "FAbs",
    "floor": "Floor",
    "ceil": "Ceil",
    "nearbyint": "RoundEven",
    "sqrt": "Sqrt",
}
# By NumPy's kinds of the operand and the result.
_CONVERSIONS = {"ff": "FConvert", "fi": "ConvertFToS", "fu": "ConvertFToU", "if": "ConvertSToF"}
_CONVERSIONS |= {"uf": "ConvertUToF", "ii": "SConvert", "iu": "SConvert"}
_CONVERSIONS |= {"ui": "UConvert", "uu": "UConvert"}
_NEEDS = {"f8": Capability.FLOAT64, "i8": Capability.INT64}
_NEEDS |= {"i2": Capability.STORAGE_16, "i1": Capability.STORAGE_8}
_SPACES = {"global": Storage.STORAGE_BUFFER, "shared": Storage.WORKGROUP, "local": Storage.FUNCTION}
_BUILT_INS = {"blockIdx": 26, "threadIdx": 27}
_WORKGROUP_SCOPE, _ACQUIRE_AND_RELEASE_SHARED = 2, 0x108
_LOGICAL, _GLSL_450, _COMPUTE, _LOCAL_SIZE = 0, 1, 5, 17
_KEEP_SPECIAL_FLOATS = 4461  # without which x - x is zero even for a NaN


class Spirv:
    """Integer types have no sign here. Each operation says how it takes them."""

    rounds_to_half = False  # some GPUs' instruction rounds towards zero

    def __init__(self) -> None:
        self._module, self._capabilities = (
            Sections(),
            {Capability.SHADER, Capability.SPECIAL_FLOATS},
        )
        self._glsl = self._module.result("imports", "ExtInstImport", None, *text("GLSL.std.450"))
        self._inputs: dict[str, int] = {}
        self._tensors: list[Memory] = []
        self._numbers: list[Value] = []

    def _type(self, dtype: str) -> int:
        if dtype == "bool":
            return self._module.unique("TypeBool", None)
        size, is_float = np.dtype(dtype).itemsize, "float" in dtype
        self._capabilities.add(_NEEDS.get(f"{'if'[is_float]}{size}", Capability.SHADER))
        if is_float:
            return self._module.unique("TypeFloat", None, 8 * size)
        return self._module.unique("TypeInt", None, 8 * size, 0)

    def _pointer(self, storage: Storage, to: int) -> int:
        return self._module.unique("TypePointer", None, storage, to)

    def _variable(self, storage: Storage, of_type: int) -> int:
        section = "variables" if storage == Storage.FUNCTION else "types"
        return self._module.result(section, "Variable", self._pointer(storage, of_type), storage)

    def _decorate(self, target: int, *decoration: int) -> None:
        self._module.add("decorations", "Decorate", target, *decoration)

    def _block_of(self, members: list[int]) -> int:
        block = self._module.result("types", "TypeStruct", None, *members)
        self._decorate(block, Decoration.BLOCK)
        for at in range(len(members)):
            offset = Decoration.OFFSET, at * _SLOT_BYTES
            self._module.add("decorations", "MemberDecorate", block, at, *offset)
        return block

    def _bind(self, variable: int, binding: int) -> None:
        self._decorate(variable, Decoration.DESCRIPTOR_SET, 0)
        self._decorate(variable, Decoration.BINDING, binding)

    def _say(self, op: str, *operands: int) -> None:
        self._module.add("body", op, *operands)

    def _result(self, op: str, of_type: int, *operands: int) -> int:
        if op in EXTENDED:
            op, operands = "ExtInst", (self._glsl, EXTENDED[op], *operands)
        return self._module.result("body", op, of_type, *operands)

    def _word(self, number: int) -> int:
        return self.constant("uint32", number).handle

    def declare(self, memory: Memory) -> None:
        element = self._type(memory.dtype)
        if memory.space != "global":
            array = self._module.unique("TypeArray", None, element, self._word(memory.length))
            memory.handle = self._variable(_SPACES[memory.space], array)
            return
        array = self._module.result("types", "TypeRuntimeArray", None, element)
        self._decorate(array, Decoration.ARRAY_STRIDE, np.dtype(memory.dtype).itemsize)
        memory.handle = self._variable(Storage.STORAGE_BUFFER, self._block_of([array]))
        self._bind(memory.handle, len(self._tensors))
        self._tensors.append(memory)

    def parameter(self, dtype: str) -> Value:
        self._numbers.append(Value(dtype, self._module.new_id()))
        return self._numbers[-1]

    def position(self, tag: str) -> Value:
        (name, axis), word = tag.split("."), self._type("uint32")
        triple = self._module.unique("TypeVector", None, word, 3)
        if name not in self._inputs:
            self._inputs[name] = self._variable(Storage.INPUT, triple)
            self._decorate(self._inputs[name], Decoration.BUILT_IN, _BUILT_INS[name])
        loaded = self._result("Load", triple, self._inputs[name])
        return Value("int32", self._result("CompositeExtract", word, loaded, "xyz".index(axis)))

    def constant(self, dtype: str, number: Any) -> Value:
        if dtype == "bool":
            return Value(dtype, self._module.unique(f"Constant{bool(number)}", self._type(dtype)))
        words = words_of(np.array(number, dtype).tobytes())
        return Value(dtype, self._module.unique("Constant", self._type(dtype), *words))

    def operate(self, op: str, dtype: str, *operands: Value) -> Value:
        given, ids = np.dtype(operands[-1].dtype), [operand.handle for operand in operands]
        of_type = self._type(dtype)
        if op == "from_half":
            pair = self._module.unique("TypeVector", None, of_type, 2)
            both = self._result("UnpackHalf2x16", pair, *ids)
            return Value(dtype, self._result("CompositeExtract", of_type, both, 0))
        if op == "convert" and of_type == self._type(given.name):
            return Value(dtype, ids[0])
        if op == "convert":
            name = _CONVERSIONS[given.kind + np.dtype(dtype).kind]
        else:
            name = dict(zip("fiub", _OPERATIONS.get(op, "").split(), strict=False)).get(
                given.kind, "-"
            )
        if name == "-":
            raise Unsupported(f"`{op}` of {given}")
        made = self._result(name, of_type, *ids)
        if given.kind == "f" and op in ("add", "sub", "mul", "mul_add", "div", "quick_div"):
            # Otherwise a driver may reorder sums.
            self._decorate(made, Decoration.NO_CONTRACTION)
        return Value(dtype, made)

    def keep(self, value: Value) -> Value:
        return value

    def _address(self, place: Place) -> int:
        memory, at = place
        pointer = self._pointer(_SPACES[memory.space], self._type(memory.dtype))
        member = [self._word(0)] * (memory.space == "global")
        index = self.operate("convert", "int32", at).handle
        return self._result("AccessChain", pointer, memory.handle, *member, index)

    def load(self, place: Place) -> Value:
        stored = place[0].dtype
        value = Value(stored, self._result("Load", self._type(stored), self._address(place)))
        return self.operate("convert", held_as(stored), value)

    def store(self, place: Place, value: Value) -> None:
        self._say(
            "Store", self._address(place), self.operate("convert", place[0].dtype, value).handle
        )

    def move(self, to: Place, source: Place, words: int) -> None:
        raise Unsupported("vectors")

    def act(self, name: str, arguments: list[Place | Value]) -> None:
        raise Unsupported(f"`{name}`")

    def barrier(self) -> None:
        scope = self._word(_WORKGROUP_SCOPE)
        self._say("ControlBarrier", scope, scope, self._word(_ACQUIRE_AND_RELEASE_SHARED))

    def _go_on_at(self, label: int) -> None:
        self._say("Branch", label)
        self._say("Label", label)

    def _enter_if(self, condition: Value, otherwise: int) -> None:
        inside = self._module.new_id()
        self._say("BranchConditional", condition.handle, inside, otherwise)
        self._say("Label", inside)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self._module.new_id()
        self._say("SelectionMerge", after, 0)
        self._enter_if(condition, after)
        yield
        self._go_on_at(after)

    @contextmanager
    def loop(self, extent: Value, is_unrolled: bool) -> Iterator[Value]:
        dtype = extent.dtype
        cell = self._variable(Storage.FUNCTION, self._type(dtype))

        def counter() -> Value:
            return Value(dtype, self._result("Load", self._type(dtype), cell))

        self._say("Store", cell, self.constant(dtype, 0).handle)
        with self.repeat(lambda: self.operate("less", "bool", counter(), extent), is_unrolled):
            yield (current := counter())
            following = self.operate("add", dtype, current, self.constant(dtype, 1))
            self._say("Store", cell, following.handle)

    @contextmanager
    def repeat(self, condition: Callable[[], Value], is_unrolled: bool = False) -> Iterator[None]:
        head, test, again, after = (self._module.new_id() for _ in range(4))
        self._go_on_at(head)
        self._say("LoopMerge", after, again, int(is_unrolled))
        self._go_on_at(test)
        self._enter_if(condition(), after)
        yield
        self._go_on_at(again)
        self._say("Branch", head)
        self._say("Label", after)

    def _load_numbers(self) -> None:
        is_pushed = len(self._numbers) <= MOST_PUSHED
        storage = Storage.PUSH_CONSTANT if is_pushed else Storage.UNIFORM
        types = [self._type(number.dtype) for number in self._numbers]
        variable = self._variable(storage, self._block_of(types))
        if not is_pushed:
            self._bind(variable, len(self._tensors))
        for at, (number, of_type) in enumerate(zip(self._numbers, types, strict=True)):
            operands = self._pointer(storage, of_type), variable, self._word(at)
            address = self._module.result("variables", "AccessChain", *operands)
            self._module.add("variables", "Load", of_type, number.handle, address)

    def finish(self, name: str, threads: int, resident: int) -> bytes:
        module = self._module
        if self._numbers:
            self._load_numbers()
        for tensor in (tensor for tensor in self._tensors if not tensor.is_written):
            self._decorate(tensor.handle, Decoration.NON_WRITABLE)
        for capability in sorted(self._capabilities):
            module.add("capabilities", "Capability", capability)
        module.add("extensions", "Extension", *text("SPV_KHR_float_controls"))
        if Capability.STORAGE_8 in self._capabilities:
            module.add("extensions", "Extension", *text("SPV_KHR_8bit_storage"))
        void = module.unique("TypeVoid", None)
        main = module.result(
            "function", "Function", void, 0, module.unique("TypeFunction", None, void)
        )
        module.result("function", "Label", None)
        module.add("entry", "MemoryModel", _LOGICAL, _GLSL_450)
        module.add("entry", "EntryPoint", _COMPUTE, main, *text(name), *self._inputs.values())
        module.add("entry", "ExecutionMode", main, _LOCAL_SIZE, threads, 1, 1)
        module.add("entry", "ExecutionMode", main, _KEEP_SPECIAL_FLOATS, 32)
        module.add("end", "Return")
        module.add("end", "FunctionEnd")
        return module.assemble()
