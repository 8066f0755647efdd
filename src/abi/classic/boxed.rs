//! Objects with the classic header. Ours are small boxes around a native value.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI32, Ordering};

use dlpack_rs::ffi::DLTensor;

use super::functions::CallbackEntry;
use crate::abi::pointers::need;
use crate::base::Description;
use crate::base::Result;
use crate::function::Function;
use crate::object::{Body, ByteArray, FromValue, Ref, Value, ValueKind, slab, type_index as ty};
use crate::tensor::{Claim, Keeper, Tensor, TensorRef, Use};

/// Classic type keys, by index.
pub(super) const KEYS: [&str; 9] = [
    "runtime.Object",
    "runtime.Module",
    "runtime.NDArray",
    "runtime.String",
    "Array",
    "Map",
    "runtime.ShapeTuple",
    "runtime.PackedFunc",
    "runtime.ADT",
];
pub(super) const MODULE: u32 = 1;
pub(super) const ND_ARRAY: u32 = 2;
const STRING: u32 = 3;
const ARRAY: u32 = 4;
const MAP: u32 = 5;
const SHAPE: u32 = 6;
pub(super) const FUNCTION: u32 = 7;
#[cfg(feature = "relay-vm")]
const ADT: u32 = 8;

type Deleter = unsafe extern "C" fn(*mut ClassicHeader);

#[derive(Debug)]
#[repr(C)]
pub struct ClassicHeader {
    type_index: u32,
    count: AtomicI32,
    deleter: Option<Deleter>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ArrayFields {
    description: DLTensor,
    manager: *mut c_void,
}

/// The fields that clients read after the header.
#[repr(C)]
union Visible {
    array: ArrayFields,
    /// A string's bytes or a shape's extents.
    sequence: ByteArray,
    function: FunctionFields,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct FunctionFields {
    /// Where C++ clients expect an entry of their own convention.
    unused: *const c_void,
    /// Set if the function is a classic client's, so that another can call it directly.
    callback: Option<CallbackEntry>,
}

#[repr(C)]
struct Boxed {
    header: ClassicHeader,
    visible: Visible,
    /// C code may use an array's memory at any time.
    claim: Option<Claim<'static>>,
    value: Value,
}

/// One address for the deleter, by which our boxes are told from clients' own objects.
static DELETE_BOX: Deleter = {
    /// # Safety
    /// `header` starts a `Boxed` that has no reference left.
    unsafe extern "C" fn delete(header: *mut ClassicHeader) {
        // SAFETY: with no reference left, the box is this function's to change, drop and free.
        unsafe {
            let Boxed { claim, value, .. } = &mut *header.cast::<Boxed>();
            // A storage that goes with the box need not be told, which saves a locked instruction.
            if value.view().object().and_then(Tensor::downcast).is_some_and(Tensor::is_unshared) {
                std::mem::forget(claim.take());
            }
            header.cast::<Boxed>().drop_in_place();
            slab::free(NonNull::new_unchecked(header.cast::<Boxed>()));
        }
    }
    delete
};

/// A strong reference to an object with the classic header, made here or by a client.
#[derive(Debug)]
#[repr(transparent)]
pub struct ClassicObject(NonNull<ClassicHeader>);

// SAFETY: the count is atomic, and TVM lets any thread use and release an object.
unsafe impl Send for ClassicObject {}
// SAFETY: shared use only reads the object's fields and changes its count, which is atomic.
unsafe impl Sync for ClassicObject {}

// SAFETY: `CLASSIC_OBJECT` is an index of our own, with no fields laid down and no other body.
unsafe impl Body for ClassicObject {
    const TYPE_INDEX: i32 = ty::CLASSIC_OBJECT;
}

/// How classic code describes a tensor: its own type codes, and no strides unless it needs them.
#[inline]
pub(super) fn describe(tensor: TensorRef<'_>) -> DLTensor {
    let raw = *tensor.raw();
    let strides = if tensor.is_contiguous() { ptr::null_mut() } else { raw.strides };
    DLTensor { strides, ..raw.with_dtype(raw.dtype().into_classic()) }
}

impl ClassicObject {
    /// Boxes an object or a string, or unwraps a classic object that was travelling as a value.
    #[inline]
    pub(crate) fn from_value(value: Value) -> Result<Self> {
        if let Some(wrapped) = value.view().object().and_then(|object| object.downcast::<Self>()) {
            return Ok(Self::clone(wrapped));
        }
        let index = match value.kind() {
            ValueKind::Tensor => return Self::from_tensor(value.get()?),
            ValueKind::Module => MODULE,
            ValueKind::String => STRING,
            ValueKind::Tuple => ARRAY,
            ValueKind::Map => MAP,
            ValueKind::Shape => SHAPE,
            ValueKind::Function => return value.get().map(Self::from_function),
            #[cfg(feature = "relay-vm")]
            _ if value.view().is_adt() => ADT,
            _ => 0,
        };
        let object = Self::boxed(index, Visible { sequence: ByteArray::EMPTY }, value, None);
        if matches!(index, STRING | SHAPE) {
            // SAFETY: nothing else refers to the new box. A small string lives inside it.
            let Boxed { visible, value, .. } = unsafe { object.0.cast::<Boxed>().as_mut() };
            let extents = value
                .view()
                .extents()
                .map(|extents| ByteArray { data: extents.as_ptr().cast(), len: extents.len() });
            visible.sequence =
                extents.unwrap_or(ByteArray::new(value.view().text_bytes().unwrap_or_default()));
        }
        Ok(object)
    }

    #[inline]
    pub(super) fn from_function(function: Function) -> Self {
        let fields = FunctionFields { unused: ptr::null(), callback: CallbackEntry::of(&function) };
        Self::boxed(FUNCTION, Visible { function: fields }, function.into(), None)
    }

    #[inline]
    pub(super) fn from_tensor(mut tensor: Tensor) -> Result<Self> {
        super::values::expect_room_for_unpacking(tensor.as_ref())?;
        // SAFETY: the claim goes into the box with the tensor, and `Boxed` drops it first.
        let claim = unsafe { tensor.claim_owned(Use::Native)?.unbound() };
        let visible = Visible {
            array: ArrayFields { description: describe(tensor.as_ref()), manager: ptr::null_mut() },
        };
        Ok(Self::boxed(ND_ARRAY, visible, tensor.into(), Some(claim)))
    }

    #[inline]
    fn boxed(
        type_index: u32,
        visible: Visible,
        value: Value,
        claim: Option<Claim<'static>>,
    ) -> Self {
        let header =
            ClassicHeader { type_index, count: AtomicI32::new(1), deleter: Some(DELETE_BOX) };
        Self(slab::allocate(Boxed { header, visible, value, claim }).cast())
    }

    /// A value that classic clients receive as a `runtime.String` object, and not as plain text.
    pub(crate) fn string_object(text: Value) -> Result<Value> {
        Ok(Self::from_value(text)?.wrap())
    }

    /// This object as an opaque native value.
    pub(super) fn wrap(self) -> Value {
        Value::from_object(Ref::new(self).into_object())
    }

    /// The native value, if this is one of our boxes.
    #[inline]
    pub(super) fn native(&self) -> Option<&Value> {
        let is_box =
            self.header().deleter.is_some_and(|deleter| ptr::fn_addr_eq(deleter, DELETE_BOX));
        // SAFETY: only `boxed` installs `DELETE_BOX`, so this is a `Boxed`, and `self` keeps it.
        is_box.then(|| unsafe { &(*self.as_ptr().cast::<Boxed>()).value })
    }

    /// The entry of a classic client's function. It may be used while this object lives.
    #[inline]
    pub(super) fn callback(&self) -> Option<CallbackEntry> {
        self.native().filter(|_| self.type_index() == FUNCTION)?;
        // SAFETY: only `from_function` makes boxes with that index, and it writes these fields.
        unsafe { (*self.as_ptr().cast::<Boxed>()).visible.function.callback }
    }

    /// The value in one of our boxes, unless it is an array that a client has pointed elsewhere.
    #[inline]
    pub(super) fn unchanged(&self) -> Option<&Value> {
        self.native().filter(|_| self.type_index() != ND_ARRAY || self.tensor().is_some())
    }

    /// The native counterpart. Of a client's own objects, only the visible fields are read.
    pub(in crate::abi) fn to_value(&self) -> Result<Value> {
        let visible = self.as_ptr().wrapping_add(1);
        // SAFETY: the type index says which fields follow the header, and `self` keeps what they
        // point to. An array's wrapper holds a reference of its own as its keeper.
        unsafe {
            Ok(match (self.unchanged(), self.type_index()) {
                (Some(value), _) => value.clone(),
                (_, ND_ARRAY) => {
                    let raw = visible.cast::<DLTensor>().read();
                    let raw = raw.with_dtype(raw.dtype().out_of_classic());
                    TensorRef::from_raw(&raw)?
                        .wrap(Keeper::Boxed(Box::new(self.clone())), false)
                        .into()
                }
                (_, STRING) => {
                    Value::from_text_bytes(visible.cast::<ByteArray>().read().as_slice())
                }
                (_, SHAPE) => match visible.cast::<ByteArray>().read() {
                    ByteArray { len: 0, .. } => Value::shape(&[]),
                    ByteArray { data, len } => {
                        Value::shape(std::slice::from_raw_parts(data.cast(), len))
                    }
                },
                _ => self.clone().wrap(),
            })
        }
    }

    /// The tensor of one of our arrays, unless a client has pointed its description elsewhere.
    #[inline]
    pub(super) fn tensor(&self) -> Option<&Tensor> {
        let tensor = Tensor::downcast(self.native()?.view().object()?)?;
        // SAFETY: a box with a tensor is an array, whose description follows its header.
        describe(tensor.as_ref()).is_identical(unsafe { &*self.array_handle() }).then_some(tensor)
    }

    /// # Safety
    /// `header` starts a live object, which outlives the result.
    #[inline]
    pub(in crate::abi) unsafe fn borrow_raw(header: NonNull<ClassicHeader>) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self(header))
    }

    #[inline]
    fn header(&self) -> &ClassicHeader {
        // SAFETY: `self` is a strong reference, or was borrowed from one, so the header is live.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(super) fn type_index(&self) -> u32 {
        self.header().type_index
    }

    #[inline]
    pub(in crate::abi) fn as_ptr(&self) -> *mut ClassicHeader {
        self.0.as_ptr()
    }

    /// An array is known by the address of its description, which follows the header.
    #[inline]
    pub(super) fn array_handle(&self) -> *mut DLTensor {
        self.as_ptr().wrapping_add(1).cast()
    }
}

impl Clone for ClassicObject {
    #[inline]
    fn clone(&self) -> Self {
        self.header().count.fetch_add(1, Ordering::Relaxed);
        Self(self.0)
    }
}

impl Drop for ClassicObject {
    #[inline]
    fn drop(&mut self) {
        let ClassicHeader { count, deleter, .. } = self.header();
        // The only reference has nobody to race with.
        if (count.load(Ordering::Acquire) == 1 || count.fetch_sub(1, Ordering::AcqRel) == 1)
            && let Some(delete) = *deleter
        {
            // SAFETY: the count shows that this was the last reference, so the object's own deleter
            // runs once and nothing uses the object afterwards.
            unsafe { delete(self.as_ptr()) }
        }
    }
}

/// Null or a borrowed classic object.
#[derive(Debug)]
#[repr(transparent)]
pub struct ClassicHandle(*mut ClassicHeader);

impl ClassicHandle {
    #[inline]
    pub(super) fn object(&self) -> Option<&ClassicObject> {
        // SAFETY: `Option<ClassicObject>` is laid out as this pointer, and the C caller keeps the
        // object alive for the call. It is only borrowed, so no count is released.
        unsafe { (*(&raw const self.0).cast::<Option<ClassicObject>>()).as_ref() }
    }

    pub(super) fn need<T: for<'a> FromValue<'a>>(&self, what: &str) -> Result<T> {
        need(self.object(), what)?.to_value()?.get()
    }
}
