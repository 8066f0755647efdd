//! The classic C interface's arrays and streams, on each device.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use crate::on_each_device;

mod exports {
    packrt::export_c_symbols!();
}

type Handle = *mut c_void;

unsafe extern "C" {
    fn TVMGetLastError() -> *const c_char;
    fn TVMArrayAlloc(
        shape: *const i64,
        rank: i32,
        code: i32,
        bits: i32,
        lanes: i32,
        kind: i32,
        id: i32,
        out: *mut Handle,
    ) -> i32;
    fn TVMArrayFree(array: Handle) -> i32;
    fn TVMArrayCopyFromBytes(array: Handle, data: *const u8, bytes: usize) -> i32;
    fn TVMArrayCopyToBytes(array: Handle, data: *mut u8, bytes: usize) -> i32;
    fn TVMArrayCopyFromTo(from: Handle, to: Handle, stream: Handle) -> i32;
    fn TVMStreamCreate(kind: i32, id: i32, out: *mut Handle) -> i32;
    fn TVMStreamFree(kind: i32, id: i32, stream: Handle) -> i32;
    fn TVMSetStream(kind: i32, id: i32, stream: Handle) -> i32;
    fn TVMSynchronize(kind: i32, id: i32, stream: Handle) -> i32;
    fn TVMStreamStreamSynchronize(kind: i32, id: i32, first: Handle, then: Handle) -> i32;
}

#[track_caller]
fn ok(status: i32) {
    // SAFETY: the result is a C string that lasts until this thread's next failure.
    assert_eq!(status, 0, "{:?}", unsafe { CStr::from_ptr(TVMGetLastError()) });
}

#[test]
fn running_out_of_memory_is_an_error_that_passes() {
    on_each_device(|device| {
        let (kind, id, mut array) = (device.kind().code(), device.index() as i32, null_mut());
        // SAFETY: the shapes have one extent, and the error is read before the next failure.
        unsafe {
            assert_eq!(TVMArrayAlloc(&(1 << 60), 1, 1, 8, 1, kind, id, &mut array), -1);
            let error = CStr::from_ptr(TVMGetLastError()).to_str().unwrap();
            assert!(
                error.contains("MemoryError") && error.contains(&device.to_string()),
                "{error}"
            );
            ok(TVMArrayAlloc(&64, 1, 1, 8, 1, kind, id, &mut array));
            ok(TVMArrayFree(array));
        }
    });
}

#[test]
fn arrays_are_copied_across_streams() {
    on_each_device(|device| {
        let (kind, id) = (device.kind().code(), device.index() as i32);
        let (sent, mut received) = (b"through two streams", [0; 19]);
        let (mut arrays, mut streams) = ([null_mut(); 2], [null_mut(); 2]);
        // SAFETY: each handle is used between its creation and its release, with buffers of its size.
        unsafe {
            arrays.iter_mut().for_each(|out| ok(TVMArrayAlloc(&19, 1, 1, 8, 1, kind, id, out)));
            streams.iter_mut().for_each(|out| ok(TVMStreamCreate(kind, id, out)));
            ok(TVMArrayCopyFromBytes(arrays[0], sent.as_ptr(), sent.len()));
            ok(TVMArrayCopyFromTo(arrays[0], arrays[1], streams[0]));
            ok(TVMStreamStreamSynchronize(kind, id, streams[0], streams[1]));
            ok(TVMSetStream(kind, id, streams[1]));
            ok(TVMArrayCopyToBytes(arrays[1], received.as_mut_ptr(), received.len()));
            ok(TVMSynchronize(kind, id, streams[0]));
            streams.into_iter().for_each(|stream| ok(TVMStreamFree(kind, id, stream)));
            arrays.into_iter().for_each(|array| ok(TVMArrayFree(array)));
        }
        assert_eq!(&received, sent);
    });
}
