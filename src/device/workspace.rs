//! Temporary memory for kernels, which free it by address alone.

use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};

use super::Runtime;
use super::pool::{Arena, Block, Purpose};
use crate::base::{Device, Lock, Result, error};

struct HandOverAtExit;

thread_local! {
    // No destructor, so that other destructors can still use workspaces.
    static LIVE: ManuallyDrop<RefCell<Vec<Block>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    static EXIT: HandOverAtExit = const { HandOverAtExit };
}

/// The workspaces of threads that are exiting or gone.
static ORPHANS: Lock<Vec<Block>> = Lock::new(Vec::new());

impl Drop for HandOverAtExit {
    fn drop(&mut self) {
        let blocks = with_live(mem::take);
        ORPHANS.lock().extend(blocks);
    }
}

/// Lends the thread's list. Unlike `LocalKey::with`, this lets a block go straight into it.
#[inline(always)]
fn with_live<T>(access: impl FnOnce(&mut Vec<Block>) -> T) -> T {
    let live = LIVE.with(std::ptr::from_ref);
    // SAFETY: the list has no destructor, so it lasts as long as this thread.
    access(&mut unsafe { &*live }.borrow_mut())
}

#[inline(always)]
pub(crate) fn allocate(device: Device, bytes: usize) -> Result<*mut c_void> {
    let block = Arena::of(Runtime::of(device)?).allocate(bytes, Purpose::InStreamOrder)?;
    let data = block.data();
    with_live(
        |live| if live.len() < live.capacity() { live.push(block) } else { grow(live, block) },
    );
    Ok(data)
}

#[cold]
fn grow(live: &mut Vec<Block>, block: Block) {
    if EXIT.try_with(|_| ()).is_ok() { live.push(block) } else { ORPHANS.lock().push(block) }
}

#[inline]
pub(crate) fn free(device: Device, data: *mut c_void) -> Result<()> {
    let matches =
        |block: &Block| block.data() == data && (device.is_host() || block.device() == device);
    // Kernels free in reverse order.
    match with_live(|live| live.pop_if(|last| matches(last))) {
        Some(block) => drop(block),
        None => free_out_of_order(&matches).ok_or_else(|| {
            error!(VALUE, "freeing a workspace: this thread holds none at {data:?} on {device}")
        })?,
    }
    Ok(())
}

#[cold]
fn free_out_of_order(matches: &dyn Fn(&Block) -> bool) -> Option<()> {
    let remove = |blocks: &mut Vec<Block>| Some(blocks.remove(blocks.iter().rposition(matches)?));
    with_live(remove).or_else(|| remove(&mut ORPHANS.lock())).map(drop)
}

/// Runs native code, and frees the workspaces that it leaves behind if it fails.
///
/// Generated code returns early on an error, past its calls to free them.
#[inline]
pub(crate) fn reclaiming(native: impl FnOnce() -> i32) -> i32 {
    let depth = with_live(|live| live.len());
    let status = native();
    if status != 0 {
        drop(with_live(|live| live.split_off(depth.min(live.len()))));
    }
    status
}
