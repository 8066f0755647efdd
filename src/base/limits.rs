//! Bounds on input, all far above real use. `docs/reliability.md` lists them.

use super::{Result, ensure};

/// Axes of a tensor; NumPy has the same limit.
pub(crate) const RANK: usize = 64;
/// Depth of nested tuples in a call, and of a module's import tree.
pub(crate) const NESTING: usize = 128;
/// Items in a tuple and in all the tuples inside it.
pub(crate) const TUPLE_ITEMS: usize = 1 << 24;
/// Bytes in a name read from a file.
pub(crate) const NAME_BYTES: usize = 1 << 16;
/// Bytes in a JSON document.
pub(crate) const JSON_BYTES: u64 = 256 << 20;
/// Objects in a JSON document.
pub(crate) const JSON_OBJECTS: usize = 1 << 19;
/// Keys and values in a JSON document.
pub(crate) const JSON_ITEMS: usize = 1 << 22;
/// Parameters of a model function whose file gives no names for them.
pub(crate) const UNNAMED_PARAMETERS: usize = 64;
/// Registers of one model function.
pub(crate) const REGISTERS: usize = 1 << 22;
/// Registers of all the unfinished functions of one thread.
pub(crate) const STACK_REGISTERS: usize = 1 << 24;
/// Unfinished bytecode functions in one model call.
pub(crate) const CALL_DEPTH: usize = 100_000;
/// Inputs, outputs, pools or constants of a model for the AOT executor.
#[cfg(feature = "aot")]
pub(crate) const AOT_TENSORS: usize = 1 << 20;
/// Threads of the parallel pool.
pub(crate) const THREADS: usize = 1024;
/// Tasks in one parallel launch.
pub(crate) const TASKS: usize = 1 << 20;

#[inline]
pub(crate) fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= NESTING, RECURSION, "tuples are nested more than {NESTING} deep");
    Ok(())
}

/// An index from a file, which is `what` in a table of `limit` entries.
pub(crate) fn below(index: i64, limit: usize, what: &str) -> Result<usize> {
    let checked = usize::try_from(index).ok().filter(|index| *index < limit);
    checked.ok_or_else(|| super::error!(VALUE, "expected {what} below {limit}, got {index}"))
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let len = name.len();
    ensure!(len <= NAME_BYTES, VALUE, "expected a name of at most {NAME_BYTES} bytes, got {len}");
    Ok(())
}
