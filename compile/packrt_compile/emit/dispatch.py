"""The functions that callers find, each of which goes on to the best version for this processor."""

from collections.abc import Mapping, Sequence

from ..targets.levels import Level
from ..targets.systems import LINUX, system_of

PREFIX = "__tvm_ffi_"

# Each defines the words that `targets.levels` names, as i32.
_WORDS = {
    "x86_64": """
  %leaf1 = call {i32, i32, i32, i32} @cpuid(i32 1, i32 0)
  %leaf7 = call {i32, i32, i32, i32} @cpuid(i32 7, i32 0)
  %leaf71 = call {i32, i32, i32, i32} @cpuid(i32 7, i32 1)
  %leaf.extended = call {i32, i32, i32, i32} @cpuid(i32 u0x80000001, i32 0)
  %ecx1 = extractvalue {i32, i32, i32, i32} %leaf1, 2
  %ebx7 = extractvalue {i32, i32, i32, i32} %leaf7, 1
  %ecx7 = extractvalue {i32, i32, i32, i32} %leaf7, 2
  %edx7 = extractvalue {i32, i32, i32, i32} %leaf7, 3
  %eax71 = extractvalue {i32, i32, i32, i32} %leaf71, 0
  %extended = extractvalue {i32, i32, i32, i32} %leaf.extended, 2
  %saved = call i32 @saved(i32 %ecx1)
""",
    "aarch64": """
  %hwcap = call i32 @getauxval(i64 16)
  %hwcap2 = call i32 @getauxval(i64 26)
""",
}
# Other systems ask no permission for AMX.
_TILES = {
    True: "  %tiles = call i32 @tiles(i32 %saved)\n",
    False: "  %tiles = lshr i32 %saved, 18\n",
}
_HELPERS = {
    "x86_64": """
define internal {i32, i32, i32, i32} @cpuid(i32 %leaf, i32 %part) {
  %all = call {i32, i32, i32, i32} asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"
    (i32 %leaf, i32 %part)
  ret {i32, i32, i32, i32} %all
}
; The registers that the system saves, if it says.
define internal i32 @saved(i32 %ecx1) {
  %bit = and i32 %ecx1, u0x8000000
  %says = icmp ne i32 %bit, 0
  br i1 %says, label %ask, label %none
ask:
  %low = call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)
  ret i32 %low
none:
  ret i32 0
}
; Whether Linux lets this process use AMX: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
define internal i32 @tiles(i32 %saved) {
  %bits = and i32 %saved, u0x60000
  %has = icmp eq i32 %bits, u0x60000
  br i1 %has, label %ask, label %none
ask:
  %status = call i64 asm sideeffect "syscall", "={ax},{ax},{di},{si},~{cx},~{r11},~{memory}"
    (i64 158, i64 u0x1023, i64 18)
  %granted = icmp eq i64 %status, 0
  %word = zext i1 %granted to i32
  ret i32 %word
none:
  ret i32 0
}
""",
    "aarch64": "declare i32 @getauxval(i64)\n",
}
_ENTRY = """
@"{name}.versions" = internal constant [{count} x ptr] [{table}]
define dllexport i32 @"{prefix}{name}"(ptr %handle, ptr %arguments, i32 %count, ptr %result) {{
  %level = call i32 @level()
  %place = getelementptr ptr, ptr @"{name}.versions", i32 %level
  %version = load ptr, ptr %place
  %status = musttail call i32 %version(ptr %handle, ptr %arguments, i32 %count, ptr %result)
  ret i32 %status
}}
"""
_LEVEL = """
@found = internal global i32 -1
define internal i32 @level() {{
  %known = load atomic i32, ptr @found monotonic, align 4
  %is.first = icmp slt i32 %known, 0
  br i1 %is.first, label %first, label %later
later:
  ret i32 %known
first:
{words}{tests}
  store atomic i32 %best{last}, ptr @found monotonic, align 4
  ret i32 %best{last}
}}
"""


def version_prefix(level: int) -> str:
    """It is as long as the usual one, so that it can take its place in an object file."""
    return f"__level{level}".ljust(len(PREFIX), "_")


def source(
    triple: str, architecture: str, levels: Sequence[Level], versions: Mapping[str, Sequence[int]]
) -> str:
    """LLVM's assembly. `versions` has, for each kernel and level, the level whose code serves."""
    # A process that may use AMX needs larger stacks for its signals, so it asks only if it will.
    is_last_used = any(len(levels) - 1 in own for own in versions.values())
    served = range(len(levels) - ("tiles" in dict(levels[-1].bits) and not is_last_used))
    tests = ["  %best0 = add i32 0, 0"]
    for number in served[1:]:
        tests.append(f"  %has{number}.0 = and i1 true, true")
        for at, (word, mask) in enumerate(levels[number].bits, 1):
            tests += [
                f"  %bits{number}.{at} = and i32 %{word}, u0x{mask:x}",
                f"  %all{number}.{at} = icmp eq i32 %bits{number}.{at}, u0x{mask:x}",
                f"  %has{number}.{at} = and i1 %has{number}.{at - 1}, %all{number}.{at}",
            ]
        has = f"%has{number}.{len(levels[number].bits)}"
        tests.append(f"  %best{number} = select i1 {has}, i32 {number}, i32 %best{number - 1}")
    asks = "tiles" in dict(levels[served[-1]].bits)
    words = _WORDS[architecture] + _TILES[system_of(triple) == LINUX] * asks
    parts = [f'target triple = "{triple}"\n', _HELPERS[architecture]]
    parts.append(_LEVEL.format(words=words, tests="\n".join(tests), last=served[-1]))
    for name, own in versions.items():
        symbols = [f'@"{version_prefix(level)}{name}"' for level in own]
        parts += (f"declare hidden i32 {x}(ptr, ptr, i32, ptr)\n" for x in dict.fromkeys(symbols))
        table = ", ".join(f"ptr {symbol}" for symbol in symbols)
        parts.append(_ENTRY.format(name=name, count=len(own), table=table, prefix=PREFIX))
    return "".join(parts)
