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

/// One call's part of the usage. Calls on coroutines need not end in reverse order.
pub(super) struct Entered {
    registers: usize,
}

/// Counts a call that is made on the native stack.
#[inline]
pub(super) fn enter(function: &str, registers: usize) -> Result<Entered> {
    let usage @ Usage { depth, .. } = USAGE.get();
    ensure!(
        depth < UNCHECKED_DEPTH || has_room(depth),
        RECURSION,
        "{function}: recursion reached the thread's stack limit at a depth of {depth}"
    );
    USAGE.set(Usage { depth: depth + 1, ..usage });
    let mut entered = Entered { registers: 0 };
    entered.grow(function, registers).map(|()| entered)
}

impl Entered {
    /// Counts the registers of a function that the call starts.
    #[inline]
    pub(super) fn grow(&mut self, function: &str, more: usize) -> Result<()> {
        let usage = USAGE.get();
        let (registers, limit) = (usage.registers + more, limits::STACK_REGISTERS);
        ensure!(
            registers <= limit,
            RECURSION,
            "{function}: recursion needs more than {limit} registers"
        );
        USAGE.set(Usage { registers, ..usage });
        self.registers += more;
        Ok(())
    }

    pub(super) fn shrink(&mut self, fewer: usize) {
        let usage = USAGE.get();
        USAGE.set(Usage { registers: usage.registers - fewer, ..usage });
        self.registers -= fewer;
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        let Usage { depth, registers } = USAGE.get();
        USAGE.set(Usage { depth: depth - 1, registers: registers - self.registers });
    }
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

#[cfg(windows)]
fn extent() -> Option<std::ops::Range<usize>> {
    let (mut start, mut end) = (0, 0);
    // SAFETY: it only writes the two numbers.
    unsafe {
        windows_sys::Win32::System::Threading::GetCurrentThreadStackLimits(&mut start, &mut end)
    };
    Some(start..end)
}

#[cfg(not(any(target_os = "linux", windows)))]
fn extent() -> Option<std::ops::Range<usize>> {
    None
}
