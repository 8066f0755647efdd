//! Working memory for model calls, kept per thread so that a warm call allocates none.

use std::cell::RefCell;

use crate::object::{RawValue, Value};
use crate::tensor::Tensor;

/// Buffers with room for more values than this are not kept.
const LARGEST_KEPT: usize = 1 << 16;
const MOST_KEPT: usize = 8;

/// Where a caller goes on once its callee returns.
pub(super) struct Frame {
    pub(super) resume_at: usize,
    pub(super) first_register: usize,
    pub(super) result: Option<usize>,
}

#[derive(Default)]
pub(super) struct Scratch {
    pub(super) values: Vec<Value>,
    pub(super) arguments: Vec<RawValue>,
    pub(super) frames: Vec<Frame>,
    /// Shape heaps of earlier calls, which stay.
    pub(super) heaps: Vec<Tensor>,
}

/// Lends empty buffers. Nested calls get their own.
#[inline]
pub(super) fn with<T>(body: impl FnOnce(&mut Scratch) -> T) -> T {
    // Boxed, since each call moves one out and back.
    type Spares = Vec<Box<Scratch>>;
    thread_local!(static SPARE: RefCell<Spares> = const { RefCell::new(Vec::new()) });
    let mut scratch =
        SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default();
    let result = body(&mut scratch);
    scratch.values.clear();
    scratch.frames.clear();
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < MOST_KEPT && scratch.values.capacity() <= LARGEST_KEPT {
            spare.push(scratch);
        }
    });
    result
}
