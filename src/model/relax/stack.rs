//! Stops recursion before it overflows the native stack, or fills memory with registers.

use std::cell::Cell;

use crate::base::{Result, ensure, limits};

/// Any stack holds this many nested calls, so its size is not asked for before then.
const UNCHECKED_DEPTH: usize = 8;
/// What is left for the kernels and callbacks of the innermost call.
const RESERVE: usize = 192 << 10;
/// The limit where the stack's extent is unknown.
const FALLBACK_DEPTH: usize = 64;

/// What a thread's unfinished calls add up to.
#[derive(Clone, Copy)]
struct Usage {
    depth: usize,
    registers: usize,
}

thread_local!(static USAGE: Cell<Usage> = const { Cell::new(Usage { depth: 0, registers: 0 }) });

/// The usage before the call.
pub(super) struct Entered(Usage);

/// Counts a call that is made on the native stack.
#[inline]
pub(super) fn enter(function: &str, registers: usize) -> Result<Entered> {
    let before = USAGE.get();
    let depth = before.depth;
    ensure!(
        depth < UNCHECKED_DEPTH || has_room(depth),
        RECURSION,
        "{function}: recursion reached the thread's stack limit at a depth of {depth}"
    );
    let registers = registers_after(before, function, registers)?;
    USAGE.set(Usage { depth: depth + 1, registers });
    Ok(Entered(before))
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        USAGE.set(self.0);
    }
}

#[inline]
fn registers_after(usage: Usage, function: &str, more: usize) -> Result<usize> {
    let (total, limit) = (usage.registers + more, limits::STACK_REGISTERS);
    ensure!(total <= limit, RECURSION, "{function}: recursion needs more than {limit} registers");
    Ok(total)
}

/// Counts the registers of a call from bytecode to bytecode.
pub(super) fn grow(function: &str, registers: usize) -> Result<()> {
    let usage = USAGE.get();
    USAGE.set(Usage { registers: registers_after(usage, function, registers)?, ..usage });
    Ok(())
}

pub(super) fn shrink(registers: usize) {
    let usage = USAGE.get();
    USAGE.set(Usage { registers: usage.registers - registers, ..usage });
}

#[cold]
fn has_room(depth: usize) -> bool {
    thread_local!(static EXTENT: Option<std::ops::Range<usize>> = extent());
    let here = (&raw const depth).addr();
    // A coroutine may be running on a stack of its own.
    match EXTENT.with(Clone::clone).filter(|stack| stack.contains(&here)) {
        Some(stack) => here - stack.start > RESERVE && depth < limits::CALL_DEPTH,
        None => depth < FALLBACK_DEPTH,
    }
}

#[cfg(target_os = "linux")]
fn extent() -> Option<std::ops::Range<usize>> {
    let (mut attributes, mut start, mut size) =
        (std::mem::MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only after the first call has filled them.
    unsafe {
        (libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0)
            .then_some(())?;
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(start.addr()..start.addr() + size)
}

#[cfg(not(target_os = "linux"))]
fn extent() -> Option<std::ops::Range<usize>> {
    None
}
