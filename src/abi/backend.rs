//! Services for generated code that are the same in both generations.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::classic;
use super::pointers::{entry, need};
use crate::base::{Device, Result, error};
use crate::device::workspace;
use crate::function::raised;
use crate::object::{RawValue, Value};
use crate::parallel::{self, Split, Task};

#[inline]
pub extern "C" fn TVMBackendAllocWorkspace(
    device_type: i32,
    device_id: i32,
    bytes: u64,
    _code: i32,
    _bits: i32,
) -> *mut c_void {
    #[inline(never)]
    extern "C" fn from_pool(device_type: i32, device_id: i32, bytes: u64) -> *mut c_void {
        let mut data = ptr::null_mut();
        entry("TVMBackendAllocWorkspace", || {
            data = workspace::allocate(Device::from_c(device_type, device_id), bytes as usize)?;
            Ok(())
        });
        data
    }
    workspace::try_push(Device::from_c(device_type, device_id), bytes as usize)
        .unwrap_or_else(|| from_pool(device_type, device_id, bytes))
}

/// # Safety
/// Nothing uses the workspace any more.
#[inline]
pub unsafe extern "C" fn TVMBackendFreeWorkspace(
    device_type: i32,
    device_id: i32,
    data: *mut c_void,
) -> i32 {
    #[inline(never)]
    extern "C" fn to_pool(device_type: i32, device_id: i32, data: *mut c_void) -> i32 {
        raised::status(|| workspace::free(Device::from_c(device_type, device_id), data))
    }
    match workspace::try_pop(Device::from_c(device_type, device_id), data) {
        true => 0,
        false => to_pool(device_type, device_id, data),
    }
}

/// `TVMParallelGroupEnv`.
#[derive(Debug)]
#[repr(C)]
pub struct TaskEnv<'a> {
    task: Option<&'a Task<'a>>,
    count: i32,
}

pub type TaskBody = Option<extern "C" fn(i32, &mut TaskEnv<'_>, *mut c_void) -> i32>;

#[inline]
fn launch(body: TaskBody, data: *mut c_void, count: i32, default: Split) -> i32 {
    raised::status(|| {
        let body = need(body, "a task for TVMBackendParallelLaunch")?;
        let split = match usize::try_from(count) {
            Ok(0) => default,
            Ok(count) => Split::Exactly(count),
            Err(_) => {
                return Err(error!(
                    VALUE,
                    "TVMBackendParallelLaunch: expected a task count, got {count}"
                ));
            }
        };
        let data = data.expose_provenance();
        parallel::run(split, &|task| {
            let mut env = TaskEnv { task: Some(task), count: task.count() as i32 };
            let since = raised::Mark::now();
            match workspace::reclaiming(|| {
                body(task.index() as i32, &mut env, ptr::with_exposed_provenance_mut(data))
            }) {
                0 => Ok(()),
                status => Err(since.take(status)),
            }
        })
    })
}

#[inline]
pub extern "C" fn TVMBackendParallelLaunch(body: TaskBody, data: *mut c_void, count: i32) -> i32 {
    launch(body, data, count, Split::PerThread)
}

/// Replaces `TVMBackendParallelLaunch` in libraries that never use the barrier.
pub(super) extern "C" fn launch_without_barrier(
    body: TaskBody,
    data: *mut c_void,
    count: i32,
) -> i32 {
    launch(body, data, count, Split::Fine)
}

#[inline]
pub extern "C" fn TVMBackendParallelBarrier(_task: i32, env: Option<&TaskEnv<'_>>) -> i32 {
    raised::status(|| {
        need(env.and_then(|env| env.task), "a task's environment for TVMBackendParallelBarrier")?
            .barrier()
    })
}

/// Unlike TVM's, this is atomic: one caller runs `body`, and the others return at once.
pub extern "C" fn TVMBackendRunOnce(
    flag: Option<&AtomicPtr<c_void>>,
    body: Option<extern "C" fn(*mut c_void) -> i32>,
    data: *mut c_void,
    _bytes: i32,
) -> i32 {
    let (Some(flag), Some(body)) = (flag, body) else {
        return entry("TVMBackendRunOnce", || need(None, "a flag and a function"));
    };
    match flag.compare_exchange(
        ptr::null_mut(),
        ptr::without_provenance_mut(1),
        Ordering::AcqRel,
        Ordering::Acquire,
    ) {
        Ok(_) => body(data),
        Err(_) => 0,
    }
}

/// The packed arguments of a call from compiled-mode Relax code.
///
/// The generations share the name of the function but not its parameters: after `args`, tvm-ffi
/// passes an offset, and classic TVM a pointer to type codes and then an offset. No pointer is as
/// small as an offset, which tells them apart.
enum Slot {
    Ffi(*mut RawValue),
    Classic(*mut u64, *mut i32),
}

impl Slot {
    fn new(args: *mut c_void, codes_or_offset: *mut i32, classic_offset: i32) -> Result<Self> {
        const LOWEST_ADDRESS: usize = 1 << 16;
        need((!args.is_null()).then_some(()), "packed arguments")?;
        Ok(match codes_or_offset.addr() {
            offset @ ..LOWEST_ADDRESS => Self::Ffi(args.cast::<RawValue>().wrapping_add(offset)),
            _ => Self::Classic(
                args.cast::<u64>().wrapping_offset(classic_offset as isize),
                codes_or_offset.wrapping_offset(classic_offset as isize),
            ),
        })
    }
}

#[inline]
fn item(list: *mut Value, index: i32) -> Result<*mut Value> {
    let valid = !list.is_null() && index >= 0;
    valid
        .then(|| list.wrapping_add(index as usize))
        .ok_or_else(|| error!(VALUE, "expected a list and an index, got {list:?} and {index}"))
}

/// # Safety
/// `list` has an item `index`, and the packed arguments have the slot.
pub unsafe extern "C" fn TVMBackendAnyListSetPackedArg(
    list: *mut Value,
    index: i32,
    args: *mut c_void,
    codes_or_offset: *mut i32,
    offset: i32,
) -> i32 {
    // SAFETY: generated code passes a list that has this item and arguments that have this slot;
    // neither is null here. The slot only borrows, and the list keeps the item.
    entry("TVMBackendAnyListSetPackedArg", || unsafe {
        let item = &*item(list, index)?;
        match Slot::new(args, codes_or_offset, offset)? {
            Slot::Ffi(slot) => slot.write(item.view().raw),
            Slot::Classic(value, code) => (*value, *code) = classic::lend_list_item(item)?,
        }
        Ok(())
    })
}

/// # Safety
/// `list` has an item `index`, and the packed arguments have the slot, which holds an owned result.
pub unsafe extern "C" fn TVMBackendAnyListMoveFromPackedReturn(
    list: *mut Value,
    index: i32,
    args: *mut c_void,
    codes_or_offset: *mut i32,
    offset: i32,
) -> i32 {
    // SAFETY: generated code passes a list whose item is initialised, and a slot that holds a
    // result. The slot gives up its reference, so the list is then the only owner.
    entry("TVMBackendAnyListMoveFromPackedReturn", || unsafe {
        let item = item(list, index)?;
        *item = match Slot::new(args, codes_or_offset, offset)? {
            Slot::Ffi(slot) => Value::from_result(slot.replace(RawValue::NONE))?,
            Slot::Classic(value, code) => classic::adopt_list_item(*value, *code)?,
        };
        Ok(())
    })
}

/// # Safety
/// `list` has an item `index`.
pub unsafe extern "C" fn TVMBackendAnyListResetItem(list: *mut Value, index: i32) -> i32 {
    entry("TVMBackendAnyListResetItem", || {
        // SAFETY: `item` refused null, and the caller's list holds an initialised value there.
        item(list, index).map(|item| unsafe { *item = Value::NONE })
    })
}
