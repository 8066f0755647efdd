use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::{fmt, ptr};

use super::{FromValue, IntoValue, Object, type_index as ty, types};
use crate::base::{DataType, Device, Error, Result, error, fail, limits};

/// tvm-ffi's `TVMFFIAny`, with no claim about ownership or validity.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawValue {
    pub(crate) type_index: i32,
    /// The length of a small string; otherwise zero.
    pub(crate) small_len: u32,
    pub(crate) payload: u64,
}

impl RawValue {
    pub(crate) const NONE: Self = Self::new(ty::NONE, 0);

    #[inline]
    pub(crate) const fn new(type_index: i32, payload: u64) -> Self {
        Self { type_index, small_len: 0, payload }
    }

    #[inline]
    pub(crate) fn pointing<T>(type_index: i32, pointer: *const T) -> Self {
        Self::new(type_index, pointer.expose_provenance() as u64)
    }

    #[inline]
    pub(crate) fn object(object: &Object) -> Self {
        Self::pointing(object.type_index(), object.as_ptr())
    }

    #[inline]
    pub(crate) fn dtype(dtype: DataType) -> Self {
        let (code, bits, lanes) = (dtype.code(), dtype.bits(), dtype.lanes());
        Self::new(ty::DATA_TYPE, u64::from(code) | u64::from(bits) << 8 | u64::from(lanes) << 16)
    }

    #[inline]
    pub(crate) fn device(device: Device) -> Self {
        Self::new(
            ty::DEVICE,
            u64::from(device.kind().code() as u32) | u64::from(device.index()) << 32,
        )
    }

    #[inline]
    pub(crate) fn pointer<T>(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.payload as usize)
    }

    #[inline]
    pub(crate) fn as_dtype(&self) -> DataType {
        DataType::unchecked(
            self.payload as u8,
            (self.payload >> 8) as u8,
            (self.payload >> 16) as u16,
        )
    }

    #[inline]
    pub(crate) fn as_device(&self) -> Device {
        Device::from_c(self.payload as i32, (self.payload >> 32) as i32)
    }
}

/// What a [`Value`] or [`ValueRef`] holds, and the Rust type that reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ValueKind {
    /// Nothing: `()` or `Option::None`.
    None,
    /// `i64`, or a narrower integer type.
    Int,
    /// `bool`.
    Bool,
    /// `f64` or `f32`.
    Float,
    /// `*mut c_void`.
    Pointer,
    /// [`DataType`].
    DataType,
    /// [`Device`].
    Device,
    /// `&str` or `String`.
    String,
    /// `&[u8]` or `Vec<u8>`.
    Bytes,
    /// [`Shape`](crate::Shape).
    Shape,
    /// [`TensorRef`](crate::TensorRef), and [`Tensor`](crate::Tensor) unless it is only lent.
    Tensor,
    /// `&[Value]`, `Vec<T>` or a tuple.
    Tuple,
    /// `BTreeMap<K, V>`, or [`ValueRef::entries`].
    Map,
    /// [`Function`](crate::Function).
    Function,
    /// [`Module`](crate::Module).
    Module,
    /// Any other object: a [`Native`](crate::Native), a library's [`Instance`](crate::Instance), or
    /// a C++ `List` or `Dict`. Those two read as a `Vec`, tuple or `BTreeMap` of types that borrow
    /// nothing. A later release may give some of these a kind of their own.
    Object,
}

/// A borrowed value of any type: an argument of a packed function.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ValueRef<'a> {
    pub(crate) raw: RawValue,
    /// Not `Send`: a lent tensor has no state with which to order copies from several threads.
    borrow: PhantomData<(&'a Value, *const ())>,
}

impl<'a> ValueRef<'a> {
    /// # Safety
    /// Whatever `raw` points to is valid for its type index, throughout `'a`.
    #[inline]
    pub(crate) const unsafe fn from_raw(raw: RawValue) -> Self {
        Self { raw, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn of_object(object: &'a Object) -> Self {
        Self { raw: RawValue::object(object), borrow: PhantomData }
    }

    /// Reads the value as a `T`.
    ///
    /// # Errors
    /// If it has another type, or is out of `T`'s range.
    #[inline]
    pub fn get<'s, T: FromValue<'s>>(&'s self) -> Result<T> {
        T::from_value(self)
    }

    /// What the value holds.
    #[inline]
    pub fn kind(&self) -> ValueKind {
        match self.object().map_or(self.raw.type_index, Object::type_index) {
            ty::NONE => ValueKind::None,
            ty::INT => ValueKind::Int,
            ty::BOOL => ValueKind::Bool,
            ty::FLOAT => ValueKind::Float,
            ty::POINTER => ValueKind::Pointer,
            ty::DATA_TYPE => ValueKind::DataType,
            ty::DEVICE => ValueKind::Device,
            ty::C_STRING | ty::SMALL_STRING | ty::STRING => ValueKind::String,
            ty::BYTES_POINTER | ty::SMALL_BYTES | ty::BYTES => ValueKind::Bytes,
            ty::SHAPE => ValueKind::Shape,
            ty::TENSOR_POINTER | ty::TENSOR => ValueKind::Tensor,
            ty::ARRAY => ValueKind::Tuple,
            ty::MAP => ValueKind::Map,
            ty::FUNCTION => ValueKind::Function,
            ty::MODULE => ValueKind::Module,
            _ => ValueKind::Object,
        }
    }

    /// The name of the value's type, such as `int` or `ffi.Tensor`.
    pub fn type_name(&self) -> &'static str {
        match self.kind() {
            ValueKind::String => "str",
            ValueKind::Bytes => "bytes",
            _ => types::key(self.object().map_or(self.raw.type_index, Object::type_index))
                .unwrap_or("an unknown type"),
        }
    }

    #[inline]
    pub(crate) fn is_none(&self) -> bool {
        self.raw.type_index == ty::NONE
    }

    #[inline]
    pub(crate) fn object(&self) -> Option<&Object> {
        let slot: *const Option<Object> = match self.raw.type_index {
            ty::OBJECT.. => (&raw const self.raw.payload).cast(),
            ty::MOVABLE_OBJECT => self.raw.pointer(),
            _ => return None,
        };
        // SAFETY: `slot` is null, or holds null or the address of an object that this value keeps
        // alive. That is the layout of `Option<Object>`.
        unsafe { slot.as_ref()?.as_ref() }
    }

    /// The object's fields, if it has type `type_index`.
    ///
    /// # Safety
    /// Objects of that type start with a `C` that does not change while they are shared.
    #[inline]
    pub(crate) unsafe fn cell<C>(&self, type_index: i32) -> Option<&C> {
        let object = self.object().filter(|object| object.type_index() == type_index)?;
        // SAFETY: the index matches, so by the caller's word the fields are a `C` that does not
        // change. `self` keeps the object alive.
        Some(unsafe { &*object.cell() })
    }

    /// An owned value with the same content.
    #[inline]
    pub(crate) fn keep(&self) -> Result<Value> {
        if let Some(object) = self.object() {
            return Ok(Value::from_object(object.clone()));
        }
        match self.raw.type_index {
            ty::NONE..=ty::DEVICE => Ok(Value(self.raw)),
            _ => self.keep_indirect(),
        }
    }

    fn keep_indirect(&self) -> Result<Value> {
        if let Some(text) = self.text_bytes() {
            Ok(Value::from_text_bytes(text))
        } else if let Some(bytes) = self.bytes() {
            Ok(Value::from_bytes(bytes))
        } else if self.raw.type_index == ty::TENSOR_POINTER {
            fail!(TYPE, "this tensor is only lent for the call; copy it to keep it")
        } else {
            fail!(TYPE, "expected a value, got null or unknown type index {}", self.raw.type_index)
        }
    }

    #[cold]
    pub(crate) fn mismatch(&self, expected: &str) -> Error {
        match (self.items(), self.kind()) {
            (Some(items), _) => error!(TYPE, "expected {expected}, got a tuple of {}", items.len()),
            (_, ValueKind::Map) => error!(TYPE, "expected {expected}, got a map"),
            _ => error!(TYPE, "expected {expected}, got {}", self.type_name()),
        }
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>, depth: usize) -> fmt::Result {
        let nested = |value: &Value, f: &mut fmt::Formatter<'_>, first: bool| {
            f.write_str(if first { "" } else { ", " })?;
            value.view().describe(f, depth + 1)
        };
        match self.kind() {
            _ if depth > limits::NESTING => f.write_str("..."),
            ValueKind::None => f.write_str("None"),
            ValueKind::Int => write!(f, "{}", self.raw.payload as i64),
            ValueKind::Bool => write!(f, "{}", self.raw.payload != 0),
            ValueKind::Float => write!(f, "{:?}", f64::from_bits(self.raw.payload)),
            ValueKind::Pointer => write!(f, "{:#x}", self.raw.payload),
            ValueKind::DataType => write!(f, "{}", self.raw.as_dtype()),
            ValueKind::Device => write!(f, "{}", self.raw.as_device()),
            ValueKind::String => {
                write!(f, "{:?}", String::from_utf8_lossy(self.text_bytes().unwrap_or_default()))
            }
            ValueKind::Bytes => {
                write!(f, "b\"{}\"", self.bytes().unwrap_or_default().escape_ascii())
            }
            ValueKind::Shape => write!(f, "Shape{:?}", self.extents().unwrap_or_default()),
            ValueKind::Tuple => {
                f.write_str("(")?;
                let mut items = self.items().unwrap_or_default().iter().enumerate();
                items.try_for_each(|(index, item)| nested(item, f, index == 0))?;
                f.write_str(")")
            }
            _ => write!(f, "<{}>", self.type_name()),
        }
    }
}

impl fmt::Debug for ValueRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe(f, 0)
    }
}

/// An owned value of any type: the result of a packed function. Cloning shares any object.
///
/// ```
/// # use packrt::Value;
/// let value = Value::new((7, "seven"))?;
/// let (number, name): (i64, &str) = value.get()?;
/// assert_eq!((number, name), (7, "seven"));
/// assert!(value.get::<f64>().is_err());
/// # Ok::<(), packrt::Error>(())
/// ```
#[repr(transparent)]
pub struct Value(RawValue);

impl Value {
    /// No value.
    pub const NONE: Self = Self(RawValue::NONE);

    /// Converts a Rust value.
    ///
    /// # Errors
    /// If an integer does not fit in `i64`, or `value` is a tensor that is only lent.
    pub fn new(value: impl IntoValue) -> Result<Self> {
        value.into_value()
    }

    /// An opaque pointer.
    ///
    /// # Safety
    /// Every function that receives the value must be able to use `pointer` as it sees fit.
    pub unsafe fn from_pointer(pointer: *mut c_void) -> Self {
        Self(RawValue::pointing(ty::POINTER, pointer))
    }

    /// Reads the value as a `T`.
    ///
    /// # Errors
    /// If it has another type, or is out of `T`'s range.
    #[inline]
    pub fn get<'s, T: FromValue<'s>>(&'s self) -> Result<T> {
        T::from_value(self.view())
    }

    /// What the value holds.
    pub fn kind(&self) -> ValueKind {
        self.view().kind()
    }

    /// Lends the value, as an argument for [`Function::call_packed`](crate::Function::call_packed).
    #[inline]
    pub fn as_ref(&self) -> ValueRef<'_> {
        *self.view()
    }

    /// Unlike a copy from `as_ref`, this can lend out a small string for as long as `self`.
    #[inline]
    pub(crate) fn view(&self) -> &ValueRef<'_> {
        &Self::views(std::slice::from_ref(self))[0]
    }

    #[inline]
    pub(crate) fn views(values: &[Self]) -> &[ValueRef<'_>] {
        // SAFETY: both types wrap a `RawValue`, and the borrow keeps the owners alive.
        unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), values.len()) }
    }

    /// # Safety
    /// `raw` is plain data, a small string, or an object reference that the caller gives up.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: RawValue) -> Self {
        Self(raw)
    }

    /// Takes the result of a native function, copying a string that it only lends.
    ///
    /// # Safety
    /// `raw` is valid for its type index, and the caller gives up its object reference.
    #[inline]
    pub(crate) unsafe fn from_result(raw: RawValue) -> Result<Self> {
        match raw.type_index {
            ty::NONE..=ty::DEVICE | ty::OBJECT.. => Ok(Self(raw)),
            // SAFETY: the caller vouches for what `raw` points to, and `keep` copies it at once.
            _ => unsafe { ValueRef::from_raw(raw) }.keep(),
        }
    }

    #[inline]
    pub(crate) fn into_raw(self) -> RawValue {
        ManuallyDrop::new(self).0
    }

    #[inline]
    pub(crate) fn from_object(object: Object) -> Self {
        Self(RawValue::object(&ManuallyDrop::new(object)))
    }

    /// Assigns, and leaves the release of an old object to a call of its own.
    #[inline(always)]
    pub(crate) fn set(&mut self, value: Self) {
        #[cold]
        #[inline(never)]
        fn release(header: *mut super::Header) {
            // SAFETY: the value that owned this reference has been overwritten.
            drop(NonNull::new(header).map(|header| unsafe { Object::from_raw(header) }));
        }
        let old = std::mem::replace(&mut self.0, value.into_raw());
        if old.type_index >= ty::OBJECT {
            release(old.pointer());
        }
    }

    #[inline]
    pub(crate) fn int(value: i64) -> Self {
        Self(RawValue::new(ty::INT, value as u64))
    }

    #[inline]
    fn header(&self) -> Option<NonNull<super::Header>> {
        if self.0.type_index >= ty::OBJECT { NonNull::new(self.0.pointer()) } else { None }
    }
}

impl Clone for Value {
    #[inline]
    fn clone(&self) -> Self {
        std::mem::forget(self.view().object().cloned());
        Self(self.0)
    }
}

impl Drop for Value {
    #[inline]
    fn drop(&mut self) {
        if let Some(header) = self.header() {
            // SAFETY: a value owns one reference to its object.
            drop(unsafe { Object::from_raw(header) });
        }
    }
}

impl Default for Value {
    fn default() -> Self {
        Self::NONE
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
