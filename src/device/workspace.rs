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
        let blocks = LIVE.with(|live| live.take());
        ORPHANS.lock().extend(blocks);
    }
}

#[inline]
pub(crate) fn allocate(device: Device, bytes: usize) -> Result<*mut c_void> {
    let block = Arena::of(Runtime::of(device)?).allocate(bytes, Purpose::InStreamOrder)?;
    let data = block.data();
    LIVE.with(|live| {
        let mut live = live.borrow_mut();
        if live.capacity() > 0 || EXIT.try_with(|_| ()).is_ok() {
            live.push(block);
        } else {
            ORPHANS.lock().push(block);
        }
    });
    Ok(data)
}

#[inline]
pub(crate) fn free(device: Device, data: *mut c_void) -> Result<()> {
    let matches =
        |block: &Block| block.data() == data && (device.is_host() || block.device() == device);
    // Kernels free in reverse order.
    match LIVE.with(|live| live.borrow_mut().pop_if(|last| matches(last))) {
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
    LIVE.with(|live| remove(&mut live.borrow_mut()))
        .or_else(|| remove(&mut ORPHANS.lock()))
        .map(drop)
}

/// Runs native code, and frees the workspaces that it leaves behind if it fails.
///
/// Generated code returns early on an error, past its calls to free them.
#[inline]
pub(crate) fn reclaiming(native: impl FnOnce() -> i32) -> i32 {
    let depth = LIVE.with(|live| live.borrow().len());
    let status = native();
    if status != 0 {
        let leftovers = LIVE.with(|live| {
            let mut live = live.borrow_mut();
            if live.len() > depth { live.split_off(depth) } else { Vec::new() }
        });
        mem::drop(leftovers);
    }
    status
}
