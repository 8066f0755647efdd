//! Stops recursion through closures and compiled code before it overflows the native stack.

use std::cell::Cell;

use crate::base::{Result, ensure};

/// Any stack holds this many nested calls, so its size is not asked for before then.
const UNCHECKED_DEPTH: usize = 8;
/// What is left for the kernels and callbacks of the innermost call.
const RESERVE: usize = 192 << 10;
/// The limit where the stack's extent is unknown.
const FALLBACK_DEPTH: usize = 64;

thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

pub(super) struct Entered(());

#[inline]
pub(super) fn enter(function: &str) -> Result<Entered> {
    let depth = DEPTH.get();
    ensure!(
        depth < UNCHECKED_DEPTH || has_room(depth),
        RECURSION,
        "{function}: recursion reached the thread's stack limit at a depth of {depth}"
    );
    DEPTH.set(depth + 1);
    Ok(Entered(()))
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}

#[cold]
fn has_room(depth: usize) -> bool {
    thread_local!(static EXTENT: Option<std::ops::Range<usize>> = extent());
    let here = (&raw const depth).addr();
    // A coroutine may be running on a stack of its own.
    match EXTENT.with(Clone::clone).filter(|stack| stack.contains(&here)) {
        Some(stack) => here - stack.start > RESERVE && depth < crate::base::limits::CALL_DEPTH,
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
