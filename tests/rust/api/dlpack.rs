//! DLPack, against structures that are declared here from its header.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};

use packrt::dlpack_rs::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use packrt::{DataType, Result, Tensor};

use crate::support::assert_fails;

#[repr(C)]
struct Description {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    dtype: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    deletions: *const AtomicUsize,
    deleter: Option<extern "C" fn(&Versioned)>,
    flags: u64,
    tensor: Description,
}

extern "C" fn count_deletion(managed: &Versioned) {
    // SAFETY: each test's counter outlives its tensors.
    unsafe { &*managed.deletions }.fetch_add(1, Ordering::Relaxed);
}

fn offer(data: &mut [f32], shape: &[i64], strides: &[i64]) -> Versioned {
    let or_null = |numbers: &[i64]| if numbers.is_empty() { ptr::null() } else { numbers.as_ptr() };
    let data = if data.is_empty() { ptr::null_mut() } else { data.as_mut_ptr().cast() };
    let (rank, shape, strides) = (shape.len() as i32, or_null(shape), or_null(strides));
    let tensor = Description {
        data,
        device: [1, 0],
        rank,
        dtype: [2, 32, 1, 0],
        shape,
        strides,
        byte_offset: 0,
    };
    Versioned { version: [1, 1], deletions: ptr::null(), deleter: None, flags: 0, tensor }
}

fn import(managed: &Versioned) -> Result<Tensor> {
    // SAFETY: each test keeps the structure and its memory until the tensor has gone.
    unsafe { Tensor::from_managed::<DLManagedTensorVersioned>(NonNull::from(managed).cast()) }
}

#[test]
fn strides_that_are_never_used_do_not_count() {
    let data = &mut [0.0; 154];
    for strides in [&[1, 1][..], &[77, 1], &[999, 1], &[]] {
        let managed = offer(data, &[1, 77], strides);
        let tensor = import(&managed).unwrap();
        assert!(tensor.is_contiguous() && tensor.as_ptr() == data.as_mut_ptr().cast());
    }
    assert!(!import(&offer(data, &[2, 77], &[1, 1])).unwrap().is_contiguous());
    for strides in [&[0, 0, 0], &[0, 4, 1]] {
        let managed = offer(&mut [], &[4, 0, 4], strides);
        let empty = import(&managed).unwrap();
        assert!(empty.is_contiguous() && empty.to_vec::<f32>().unwrap().is_empty());
    }
    assert_eq!(import(&offer(&mut [5.0], &[], &[])).unwrap().to_vec::<f32>().unwrap(), [5.0]);
}

#[test]
fn the_deleter_runs_once_after_the_last_view_and_never_on_failure() {
    let (data, deletions) = (&mut [1.0, 2.0], AtomicUsize::new(0));
    let counted = |data: &mut [f32]| Versioned {
        deletions: &deletions,
        deleter: Some(count_deletion),
        ..offer(data, &[2], &[])
    };
    type Fault = (fn(&mut Versioned), &'static str);
    let faults: [Fault; 8] = [
        (|managed| managed.tensor.data = ptr::without_provenance_mut(16), "no memory"),
        (|managed| managed.version = [2, 0], "2.0"),
        (|managed| managed.tensor.dtype[0] = 200, "code 200"),
        (|managed| managed.tensor.rank = -1, "-1"),
        (|managed| managed.tensor.shape = [-2].as_ptr(), "negative"),
        (|managed| managed.tensor.data = ptr::null_mut(), "null data"),
        (|managed| managed.tensor.device = [77, 0], "77"),
        (|managed| managed.tensor.byte_offset = u64::MAX, "overflows"),
    ];
    for (damage, phrase) in faults {
        let mut managed = counted(data);
        damage(&mut managed);
        assert!(import(&managed).unwrap_err().message().contains(phrase), "{phrase}");
    }
    let managed = counted(data);
    let view = import(&managed).unwrap().slice(0, 1..).unwrap();
    assert_eq!(deletions.load(Ordering::Relaxed), 0);
    std::thread::spawn(move || drop(view)).join().unwrap();
    assert_eq!(deletions.load(Ordering::Relaxed), 1);
}

#[test]
fn read_only_is_honoured_and_passed_on() {
    let data = &mut [1.0];
    let managed = Versioned { flags: 1, ..offer(data, &[1], &[]) };
    let tensor = import(&managed).unwrap();
    assert_fails(tensor.copy_from_slice(&[2.0f32]), "ValueError", &["read-only"]);
    assert_fails(tensor.to_managed::<DLManagedTensor>(), "BufferError", &["read-only"]);
    let exported = tensor.to_managed::<DLManagedTensorVersioned>().unwrap();
    // SAFETY: the export is handed straight back.
    assert!(unsafe { Tensor::from_managed(exported) }.unwrap().is_read_only());
}

#[test]
fn an_export_has_strides_and_rules_out_slices_until_it_is_deleted() {
    let flags = Tensor::from_slice(&[true, false, true], [1, 3]).unwrap();
    // SAFETY: the export is a versioned tensor, and is not used after its deleter.
    unsafe {
        let managed = flags.to_dlpack().unwrap().cast::<Versioned>().as_ref();
        assert_eq!(
            (managed.version[0], managed.tensor.dtype, managed.tensor.data),
            (1, [6, 8, 1, 0], flags.as_ptr())
        );
        assert_eq!(std::slice::from_raw_parts(managed.tensor.strides, 2), [3, 1]);
        assert_fails(flags.write::<bool>(), "BufferError", &["DLPack"]);
        managed.deleter.unwrap()(managed);
    }
    assert!(flags.write::<bool>().is_ok());
}

#[test]
fn narrow_floats_cross_with_their_type_and_bits() {
    let bytes: Vec<u8> = (0..=255).collect();
    let float8 = (7..=14).map(|code| (DataType::new(code, 8, 1).unwrap(), 256, &bytes[..]));
    let others = [
        (DataType::BF16, 1, &[0x80, 0x3f][..]),
        ("float4_e2m1fn".parse().unwrap(), 5, &bytes[..3]),
    ];
    for (dtype, len, bytes) in float8.chain(others) {
        let tensor = Tensor::from_bytes(bytes, [len], dtype).unwrap();
        // SAFETY: each export is handed straight back.
        let twins = unsafe {
            [
                Tensor::from_managed::<DLManagedTensorVersioned>(tensor.to_managed().unwrap()),
                Tensor::from_managed(tensor.to_managed::<DLManagedTensor>().unwrap()),
            ]
        };
        for twin in twins.map(Result::unwrap) {
            assert_eq!(
                (twin.dtype(), twin.as_ptr(), twin.to_bytes().unwrap()),
                (dtype, tensor.as_ptr(), bytes.to_vec())
            );
        }
    }
}

#[test]
fn the_types_of_dlpack_rs_cross_without_a_copy() {
    use packrt::dlpack_rs::ffi::{DLDataType, DLDevice, DLManagedTensor};
    let tensor = Tensor::from_slice(&[1i16, 2, 3], [3]).unwrap();
    let managed = tensor.to_managed::<DLManagedTensor>().unwrap();
    // SAFETY: the export is live until the import, which takes it over.
    let (described, back) =
        unsafe { (managed.as_ref().dl_tensor.dtype, Tensor::from_managed(managed)) };
    assert_eq!(
        (described.try_into().ok(), back.unwrap().as_ptr()),
        (Some(DataType::I16), tensor.as_ptr())
    );
    assert!(DataType::try_from(DLDataType { code: 200, ..described }).is_err());
    assert_eq!(
        packrt::Device::from(DLDevice::from(packrt::Device::cuda(3))),
        packrt::Device::cuda(3)
    );
}

#[test]
fn every_device_type_of_dlpack_can_be_passed_on() {
    let data = &mut [1.0];
    // 5 and 6 are unassigned. OpenCL's, Vulkan's and Metal's handles need their drivers.
    for kind in (1..=20).filter(|kind| !(4..=8).contains(kind)) {
        let mut managed = offer(data, &[1], &[]);
        managed.tensor.device = [kind, 0];
        assert_eq!(import(&managed).unwrap().device().kind().code(), kind);
    }
}
