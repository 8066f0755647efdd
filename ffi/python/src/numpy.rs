//! NumPy's arrays, without a dependency on NumPy.
//!
//! An array's fields are read in place, as compiled extensions do. That is several times quicker
//! than `__dlpack__`, and also admits the types of `ml_dtypes`, which NumPy cannot export.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use packrt::{DataType, Device, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyMemoryView};
use smallvec::SmallVec;

use crate::buffer::{self, HostArray, InUse};
use crate::classes::PyTensor;
use crate::error::OrRaise;
use crate::owner::Owner;

/// The start of `PyArrayObject`, which NumPy 1 and 2 share.
#[repr(C)]
struct Array {
    head: ffi::PyObject,
    data: *mut c_void,
    rank: c_int,
    shape: *const usize,
    byte_strides: *const isize,
    base: *mut ffi::PyObject,
    descriptor: *const Descriptor,
    flags: c_int,
}

/// The start of `PyArray_Descr`, likewise.
#[repr(C)]
struct Descriptor {
    head: ffi::PyObject,
    scalar_class: *mut ffi::PyTypeObject,
    kind: c_char,
    code: u8,
    byte_order: u8,
    unused: c_char,
    number: c_int,
}

/// The start of `PyTypeObject`, which the stable ABI hides but no release has changed.
#[repr(C)]
struct Class {
    head: ffi::PyVarObject,
    name: *const c_char,
}

/// # Safety
/// The class lives for `'a`.
unsafe fn name_of<'a>(class: *mut ffi::PyTypeObject) -> &'a CStr {
    // SAFETY: every class starts with these fields, and keeps its name.
    unsafe { CStr::from_ptr((*class.cast::<Class>()).name) }
}

const C_CONTIGUOUS: c_int = 0x1;
const WRITABLE: c_int = 0x400;
const FIRST_USER_TYPE: c_int = 256;

/// `numpy.ndarray`, once an array of a version that we know has come by. The class is static.
static ARRAY_CLASS: AtomicPtr<ffi::PyTypeObject> = AtomicPtr::new(ptr::null_mut());

#[inline]
pub fn is_array(object: &Bound<'_, PyAny>) -> bool {
    object.get_type_ptr() == ARRAY_CLASS.load(Ordering::Relaxed)
}

/// Like [`import`], but gives up at once on anything other than a known `ndarray`.
#[inline]
pub fn import_exact(object: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    if !is_array(object) {
        return Ok(None);
    }
    // SAFETY: the class was just compared.
    unsafe { wrap(object) }
}

/// Gives `None` for other objects, and for arrays that `__dlpack__` is left to judge.
pub fn import(object: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    let class = object.get_type_ptr();
    // SAFETY: a live object's class has a name.
    let is_named_so = || unsafe {
        ffi::PyType_HasFeature(class, ffi::Py_TPFLAGS_HEAPTYPE) == 0
            && name_of(class) == c"numpy.ndarray"
    };
    if ARRAY_CLASS.load(Ordering::Relaxed).is_null() && is_named_so() {
        let version: String = object.py().import("numpy")?.getattr("__version__")?.extract()?;
        if version.starts_with("1.") || version.starts_with("2.") {
            ARRAY_CLASS.store(class, Ordering::Relaxed);
        }
    }
    import_exact(object)
}

/// # Safety
/// `object` is an `ndarray`.
#[inline]
unsafe fn wrap(object: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    let array: *const Array = object.as_ptr().cast();
    // SAFETY: the GIL is held, and no Python code runs while these are in use. NumPy keeps the
    // data for as long as it is referred to.
    unsafe {
        let Some(dtype) = element_type((*array).descriptor) else { return Ok(None) };
        let (rank, flags) = ((*array).rank as usize, (*array).flags);
        let shape = if rank == 0 { &[] } else { std::slice::from_raw_parts((*array).shape, rank) };
        let mut strides = SmallVec::<[isize; 8]>::new();
        if flags & C_CONTIGUOUS == 0 {
            let size = isize::from(dtype.bits() / 8);
            for bytes in std::slice::from_raw_parts((*array).byte_strides, rank) {
                if bytes % size != 0 {
                    return Ok(None);
                }
                strides.push(bytes / size);
            }
        }
        let strides = (!strides.is_empty()).then_some(strides.as_slice());
        HostArray { data: (*array).data, shape, strides, dtype, read_only: flags & WRITABLE == 0 }
            .wrap(Owner::new(object))
            .map(Some)
            .or_raise(object.py())
    }
}

/// # Safety
/// `descriptor` is a live NumPy dtype.
#[inline]
unsafe fn element_type(descriptor: *const Descriptor) -> Option<DataType> {
    // SAFETY: a live dtype starts with the fields of `Descriptor`, in NumPy 1 and 2 alike.
    let (number, code, byte_order, scalar_class) = unsafe {
        let at = descriptor;
        ((*at).number, (*at).code, (*at).byte_order, (*at).scalar_class)
    };
    if byte_order == b'>' {
        return None;
    } else if number >= FIRST_USER_TYPE {
        // SAFETY: a registered type has a scalar class, and that has a name.
        let name = unsafe { name_of(scalar_class) }.to_str().ok()?;
        let dtype: DataType = name.strip_prefix("ml_dtypes.")?.parse().ok()?;
        // Narrower types are padded to a byte there, and packed here.
        return dtype.item_size().map(|_| dtype);
    }
    let long_is_wide = size_of::<c_long>() == 8;
    Some(match code {
        b'?' => DataType::BOOL,
        b'b' => DataType::I8,
        b'B' => DataType::U8,
        b'h' => DataType::I16,
        b'H' => DataType::U16,
        b'l' if long_is_wide => DataType::I64,
        b'L' if long_is_wide => DataType::U64,
        b'i' | b'l' => DataType::I32,
        b'I' | b'L' => DataType::U32,
        b'q' => DataType::I64,
        b'Q' => DataType::U64,
        b'e' => DataType::F16,
        b'f' => DataType::F32,
        b'd' => DataType::F64,
        b'F' => DataType::COMPLEX64,
        b'D' => DataType::COMPLEX128,
        _ => return None,
    })
}

/// NumPy's table of C functions, whose places are the same in versions 1 and 2.
fn c_functions(py: Python<'_>) -> PyResult<*const *mut c_void> {
    static TABLE: AtomicPtr<*mut c_void> = AtomicPtr::new(ptr::null_mut());
    if TABLE.load(Ordering::Relaxed).is_null() {
        let module = py.import("numpy")?.getattr("array")?.getattr("__self__")?;
        let table =
            module.getattr("_ARRAY_API")?.cast_into::<PyCapsule>()?.pointer_checked(None)?;
        TABLE.store(table.as_ptr().cast(), Ordering::Relaxed);
    }
    Ok(TABLE.load(Ordering::Relaxed))
}

/// Like [`export`], and quicker for a model's usual result, which nothing else holds.
pub fn export_result<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    type Object = *mut ffi::PyObject;
    type Describe = unsafe extern "C" fn(c_int) -> Object;
    type New = unsafe extern "C" fn(
        *mut c_void,
        Object,
        c_int,
        *const usize,
        *const isize,
        *mut c_void,
        c_int,
        Object,
    ) -> Object;
    type SetBase = unsafe extern "C" fn(Object, Object) -> c_int;

    let code = match tensor.dtype() {
        DataType::F32 => b'f',
        DataType::I64 if size_of::<c_long>() == 8 => b'l',
        DataType::I32 => b'i',
        _ => return export(py, tensor),
    };
    let is_plain = tensor.device().is_host() && tensor.is_contiguous() && !tensor.is_read_only();
    // A known class shows that the version is one whose table is known.
    let is_known = !ARRAY_CLASS.load(Ordering::Relaxed).is_null();
    if !(is_plain && is_known && tensor.shape().len() <= 32 && tensor.give_up_slices().is_ok()) {
        return export(py, tensor);
    }
    let (table, base, shape) =
        (c_functions(py)?, Bound::new(py, PyTensor(tensor.clone()))?, tensor.shape());
    // SAFETY: these are `PyArray_Type`, `PyArray_DescrFromType`, `PyArray_NewFromDescr` and
    // `PyArray_SetBaseObject`. The last two take over a reference each. The base keeps the memory,
    // of which Rust can have no slice any more.
    unsafe {
        let descriptor = table.add(45).cast::<Describe>().read()(code.into());
        let (class, rank, data) = (table.add(2).read(), shape.len() as c_int, tensor.as_ptr());
        let array = table.add(94).cast::<New>().read()(
            class,
            descriptor,
            rank,
            shape.as_ptr(),
            ptr::null(),
            data,
            WRITABLE,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match table.add(282).cast::<SetBase>().read()(array.as_ptr(), base.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// An array that shares a host tensor's memory, or holds a copy of any other's.
pub fn export<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let as_array = |tensor: Tensor| {
        let buffer = PyMemoryView::from(Bound::new(py, PyTensor(tensor))?.as_any())?;
        py.import("numpy")?.call_method1("asarray", (buffer,))
    };
    // A bound weight is copied, since PyTorch would take the array and ignore that it is read-only.
    let (dtype, host) = match tensor.device().is_host() && !tensor.is_frozen() {
        true => (tensor.dtype(), tensor.clone()),
        false => (tensor.dtype(), py.detach(|| tensor.copy_to(Device::CPU)).or_raise(py)?),
    };
    if tensor.is_frozen() {
        host.make_read_only().or_raise(py)?;
    }
    if buffer::format(dtype).is_some() {
        return as_array(host);
    }
    let unknown = || PyTypeError::new_err(format!("numpy: NumPy has no type for {dtype}"));
    let bits = match dtype.item_size() {
        Some(1) => DataType::U8,
        Some(2) => DataType::U16,
        _ => return Err(unknown()),
    };
    let scalar_class =
        py.import("ml_dtypes")?.getattr_opt(dtype.to_string())?.ok_or_else(unknown)?;
    let in_use = InUse::new(&host)?;
    let (data, shape, strides) = (host.as_ptr(), host.shape(), Some(host.strides()));
    let raw = HostArray { data, shape, strides, dtype: bits, read_only: host.is_read_only() };
    // SAFETY: these are the tensor's own elements, read as integers of the same size.
    let raw = unsafe { raw.wrap(in_use) }.or_raise(py)?;
    as_array(raw)?.call_method1("view", (scalar_class,))
}
