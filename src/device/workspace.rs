//! Temporary memory for kernels, which free it by address alone.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::mem::ManuallyDrop;

use super::DeviceState;
use super::pool::{Arena, Block, Purpose, Stack};
use crate::base::{Device, Lock, Result, error};

/// One thread's workspaces.
struct Held {
    /// Serves most requests on the host.
    stack: Cell<Option<&'static Stack>>,
    others: RefCell<Vec<Block>>,
}

struct HandOverAtExit;

thread_local! {
    // No destructor, so that other destructors can still use workspaces.
    static HELD: ManuallyDrop<Held> =
        const { ManuallyDrop::new(Held { stack: Cell::new(None), others: RefCell::new(Vec::new()) }) };
    static EXIT: HandOverAtExit = const { HandOverAtExit };
}

/// The workspaces of threads that are exiting or gone.
static ORPHANS: Lock<Vec<Block>> = Lock::new(Vec::new());

impl Drop for HandOverAtExit {
    fn drop(&mut self) {
        let mut blocks = HELD.with(|held| held.others.take());
        if let (Some(stack), Ok(host)) =
            (HELD.with(|held| held.stack.take()), DeviceState::of(Device::CPU))
        {
            blocks.extend(stack.disown(Arena::of(host)));
        }
        ORPHANS.lock().extend(blocks);
    }
}

#[inline(always)]
fn own_stack() -> Option<&'static Stack> {
    HELD.with(|held| held.stack.get())
}

/// A host workspace, if this thread's stack has one ready.
#[inline(always)]
pub(crate) fn try_push(device: Device, bytes: usize) -> Option<*mut c_void> {
    own_stack().filter(|_| device == Device::CPU)?.push(bytes)
}

/// Frees a workspace if it is on this thread's stack.
#[inline(always)]
pub(crate) fn try_pop(device: Device, data: *mut c_void) -> bool {
    own_stack().is_some_and(|stack| device.is_host() && stack.pop(data))
}

/// A workspace from the pool, for when `try_push` had none.
pub(crate) fn allocate(device: Device, bytes: usize) -> Result<*mut c_void> {
    let block = Arena::of(DeviceState::of(device)?).allocate(bytes, Purpose::InStreamOrder)?;
    let data = block.data();
    if EXIT.try_with(|_| ()).is_err() {
        ORPHANS.lock().push(block);
        return Ok(data);
    }
    HELD.with(|held| {
        if device.is_host() && held.stack.get().is_none() {
            held.stack.set(Stack::adopt());
        }
        let left = match held.stack.get().filter(|_| device.is_host()) {
            Some(stack) => stack.push_block(block).err(),
            None => Some(block),
        };
        held.others.borrow_mut().extend(left);
    });
    Ok(data)
}

/// Frees a workspace that `try_pop` did not find.
pub(crate) fn free(device: Device, data: *mut c_void) -> Result<()> {
    let matches =
        |block: &Block| block.data() == data && (device.is_host() || block.device() == device);
    // Kernels free in reverse order.
    let remove = |blocks: &mut Vec<Block>| Some(blocks.remove(blocks.iter().rposition(matches)?));
    let block = HELD.with(|held| remove(&mut held.others.borrow_mut()));
    block.or_else(|| remove(&mut ORPHANS.lock())).map(drop).ok_or_else(|| {
        error!(VALUE, "freeing a workspace: this thread holds none at {data:?} on {device}")
    })
}

/// Runs native code, and frees the workspaces that it leaves behind if it fails.
///
/// Generated code returns early on an error, past its calls to free them.
#[inline]
pub(crate) fn reclaiming(native: impl FnOnce() -> i32) -> i32 {
    let (lent, others) =
        HELD.with(|held| (held.stack.get().map_or(0, Stack::lent), held.others.borrow().len()));
    let status = native();
    if status != 0 {
        reclaim(lent, others);
    }
    status
}

#[cold]
fn reclaim(lent: u32, others: usize) {
    if let Some(stack) = own_stack() {
        stack.pop_all_but(lent);
    }
    drop(HELD.with(|held| {
        let mut blocks = held.others.borrow_mut();
        let kept = others.min(blocks.len());
        blocks.split_off(kept)
    }));
}
