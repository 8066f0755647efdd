//! Per-thread free lists for object headers, so that a warm call does not reach `malloc`.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::{self, NonNull};

const GRANULE: usize = 64;
const CLASSES: usize = 4;
const ALIGNMENT: usize = 16;
/// Blocks kept of each class: at most 640 KiB a thread.
const CAPACITY: u32 = 1024;

struct List {
    head: Cell<*mut u8>,
    len: Cell<u32>,
}

struct Lists {
    classes: [List; CLASSES],
    /// Zero until the drain is registered, and again once it has run.
    capacity: Cell<u32>,
}

struct DrainAtExit;

thread_local! {
    // No destructor, so that other destructors can still release objects.
    static LISTS: Lists = const {
        Lists {
            classes: [const { List { head: Cell::new(ptr::null_mut()), len: Cell::new(0) } }; CLASSES],
            capacity: Cell::new(0),
        }
    };
    static DRAIN: DrainAtExit = const { DrainAtExit };
}

const fn class_of<T>() -> usize {
    assert!(size_of::<T>() > 0 && align_of::<T>() <= ALIGNMENT);
    (size_of::<T>() - 1) / GRANULE
}

fn layout(class: usize) -> Layout {
    Layout::from_size_align((class + 1) * GRANULE, ALIGNMENT).expect("a size that a type has")
}

impl List {
    #[inline]
    fn pop(&self) -> Option<NonNull<u8>> {
        let block = NonNull::new(self.head.get())?;
        // SAFETY: the first word of a listed block is the next block's address.
        self.head.set(unsafe { block.cast::<*mut u8>().read() });
        self.len.set(self.len.get() - 1);
        Some(block)
    }
}

/// Moves `value` to the heap.
#[inline(always)]
pub(crate) fn allocate<T>(value: T) -> NonNull<T> {
    let block = reserve::<T>();
    // SAFETY: the block is large and aligned enough for a `T`, and unused.
    unsafe { block.write(value) };
    block
}

/// Uninitialised room for a `T`, to be freed as if it came from [`allocate`].
#[inline(always)]
pub(super) fn reserve<T>() -> NonNull<T> {
    let class = const { class_of::<T>() };
    let listed = LISTS.with(|lists| lists.classes.get(class)?.pop());
    listed.unwrap_or_else(|| allocate_fresh(class)).cast()
}

#[cold]
fn allocate_fresh(class: usize) -> NonNull<u8> {
    // SAFETY: the layout's size is not zero.
    let block = unsafe { alloc::alloc(layout(class)) };
    NonNull::new(block).unwrap_or_else(|| alloc::handle_alloc_error(layout(class)))
}

/// Gives back the memory of `block` without dropping its content.
///
/// # Safety
/// `block` came from [`allocate`] with the same `T`, and is not used again.
#[inline]
pub(crate) unsafe fn free<T>(block: NonNull<T>) {
    let class = const { class_of::<T>() };
    LISTS.with(|lists| match lists.classes.get(class) {
        Some(list) if list.len.get() < lists.capacity.get() => {
            // SAFETY: the block is ours now, and holds at least a pointer.
            unsafe { block.cast::<*mut u8>().write(list.head.get()) };
            list.head.set(block.as_ptr().cast());
            list.len.set(list.len.get() + 1);
        }
        // SAFETY: the caller's contract.
        _ => unsafe { free_unlisted(lists, block.cast(), class) },
    });
}

/// # Safety
/// `block` is an unused block of `class`.
#[cold]
unsafe fn free_unlisted(lists: &Lists, block: NonNull<u8>, class: usize) {
    // Recycling would hide a use after free from the sanitizers.
    if !cfg!(sanitized) && DRAIN.try_with(|_| ()).is_ok() {
        lists.capacity.set(CAPACITY);
    }
    // SAFETY: every block of the class was allocated with this layout.
    unsafe { alloc::dealloc(block.as_ptr(), layout(class)) }
}

impl Drop for DrainAtExit {
    fn drop(&mut self) {
        LISTS.with(|lists| {
            lists.capacity.set(0);
            for (class, list) in lists.classes.iter().enumerate() {
                while let Some(block) = list.pop() {
                    // SAFETY: a listed block is unused and has its class's layout.
                    unsafe { alloc::dealloc(block.as_ptr(), layout(class)) }
                }
            }
        });
    }
}
