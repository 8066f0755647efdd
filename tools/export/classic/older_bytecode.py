"""Rewrites Relay bytecode in the forms of older releases, as their source describes them.

No compiler of those releases can be installed, so these files stand in for its output.
"""

from __future__ import annotations

import io
import struct

LOAD_CONSTANT, ALLOCATE_STORAGE, KILL_REGISTER, GOTO = 11, 16, 20, 12
CPU = 1


def words(values: list[int]) -> bytes:
    return struct.pack(f"<{len(values) + 1}Q", len(values), *(it % 2**64 for it in values))


def rewrite(bytecode: bytes, version: str) -> bytes:
    """Devices lose their scopes. For 0.8 there is no list of them, and no constant is tagged."""
    source, has_list = io.BytesIO(bytecode), version != "0.8.0"

    def number() -> int:
        return int.from_bytes(source.read(8), "little")

    def text() -> bytes:
        size = number()
        return struct.pack("<Q", size) + source.read(size)

    def texts() -> list[bytes]:
        return [text() for _ in range(number())]

    def listed(items: list[bytes]) -> bytes:
        return struct.pack("<Q", len(items)) + b"".join(items)

    def devices() -> bytes:
        return words([index if has_list else CPU for index in [number() for _ in range(number())]])

    def constant() -> bytes:
        tag, head = source.read(4), source.read(32)
        shape = source.read(8 * int.from_bytes(head[24:28], "little"))
        return tag * has_list + head + shape + text()

    def instruction() -> bytes:
        _, opcode, *fields = [number() for _ in range(number())]
        if opcode == LOAD_CONSTANT:
            del fields[1]
        elif opcode == ALLOCATE_STORAGE:
            fields[5:7] = [fields[5] if has_list else CPU]
        elif opcode == KILL_REGISTER and not has_list:
            opcode, fields = GOTO, [1]
        key = opcode
        for field in fields:
            key ^= (field + 0x9E3779B9 + (key << 6) + (key >> 2)) % 2**64
        return words([key, opcode, *fields])

    out, _ = source.read(8) + struct.pack("<Q", len(version)) + version.encode(), text()
    out += (
        listed([(source.read(8), text())[0] for _ in range(number())]) + source.read(4)
    ) * has_list
    out += listed(texts()) + listed([constant() for _ in range(number())]) + devices()
    out += listed(texts())
    for _ in range(number()):
        number(), [text() for _ in range(2 * number())]
    out += listed([]) + struct.pack("<Q", count := number())
    for _ in range(count):
        head = texts()
        out += listed(head) + listed(texts()) + devices()
        out += b"".join(instruction() for _ in range(int(head[2][8:])))
    return out
