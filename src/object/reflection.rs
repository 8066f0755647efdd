//! The fields and methods that native classes register. What is registered is copied, and kept for good.
//!
//! Only native code makes these records, and whoever loaded it vouched for their pointers.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::{mem, slice};

use super::types::{self, TypeInfo};
use super::{ByteArray, Header, Member, MemberKind, Object, RawValue, ValueRef};
use crate::base::{Result, forever};

pub(crate) const WRITABLE: i64 = 1;
const HAS_DEFAULT: i64 = 1 << 1;
const STATIC: i64 = 1 << 2;
pub(crate) const DEFAULT_IS_FACTORY: i64 = 1 << 5;
pub(crate) const NOT_IN_CONSTRUCTOR: i64 = 1 << 9;
pub(crate) const ONLY_BY_NAME: i64 = 1 << 10;
const SETTER_IS_OBJECT: i64 = 1 << 11;

/// The name of a constructor, as a method and as a type's attribute.
pub(crate) const CONSTRUCTOR: &str = "__ffi_init__";

/// What every member starts with.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Labels {
    name: ByteArray,
    doc: ByteArray,
    metadata: ByteArray,
}

// SAFETY: the labels that are shared are kept ones, whose text never changes or goes.
unsafe impl Sync for Labels {}
// SAFETY: labels own nothing.
unsafe impl Send for Labels {}

/// Takes a field's address, and a value to fill or to read. Returns 0, or else raises an error.
pub(crate) type Accessor = unsafe extern "C" fn(*mut c_void, *mut RawValue) -> i32;

/// Makes an object whose fields are yet to be set.
pub(crate) type Creator = unsafe extern "C" fn(*mut *mut Header) -> i32;

/// `TVMFFIFieldInfo`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FieldInfo {
    pub(crate) labels: Labels,
    flags: i64,
    size_and_alignment: [i64; 2],
    pub(crate) offset: isize,
    pub(crate) getter: Option<Accessor>,
    setter: *mut c_void,
    default: RawValue,
    static_type_index: i32,
}

/// `TVMFFIMethodInfo`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MethodInfo {
    pub(crate) labels: Labels,
    flags: i64,
    function: RawValue,
}

/// `TVMFFITypeMetadata`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TypeMetadata {
    doc: ByteArray,
    pub(crate) creator: Option<Creator>,
    size: i32,
    equality: i32,
}

const _: () = assert!(size_of::<FieldInfo>() == 120 && size_of::<MethodInfo>() == 72);

fn content(text: &ByteArray) -> &[u8] {
    // SAFETY: `text` is in a record that is kept, or that a C caller passed for this call.
    unsafe { text.as_slice() }
}

fn view(raw: &RawValue) -> ValueRef<'_> {
    // SAFETY: `raw` is in a record that is kept, or that a C caller passed for this call.
    unsafe { ValueRef::from_raw(*raw) }
}

fn keep_text(text: ByteArray) -> ByteArray {
    ByteArray::new(
        &forever([content(&text), &[0]].concat().into_boxed_slice())[..content(&text).len()],
    )
}

pub(crate) fn keep_value(value: ValueRef<'_>) -> Result<RawValue> {
    Ok(forever(Box::new(value.keep()?)).view().raw)
}

impl Labels {
    pub(crate) fn name(&self) -> &[u8] {
        content(&self.name)
    }

    pub(crate) fn metadata(&self) -> &[u8] {
        content(&self.metadata)
    }

    pub(crate) fn kept(&self) -> Self {
        let [name, doc, metadata] = [self.name, self.doc, self.metadata].map(keep_text);
        Self { name, doc, metadata }
    }

    pub(crate) fn describe(&self, kind: MemberKind) -> Member {
        Member::new(kind, self.name(), content(&self.doc), self.metadata())
    }
}

pub(crate) enum Setter {
    Code(Accessor),
    /// A function that takes the field's address and the value.
    Function(Object),
}

impl FieldInfo {
    pub(crate) fn has(&self, flag: i64) -> bool {
        self.flags & flag != 0
    }

    pub(crate) fn default(&self) -> Option<ValueRef<'_>> {
        self.has(HAS_DEFAULT).then(|| view(&self.default))
    }

    pub(crate) fn setter(&self) -> Option<Setter> {
        let setter = NonNull::new(self.setter)?;
        // SAFETY: the flag says which of the two the pointer is. `add_field` keeps the object alive.
        Some(unsafe {
            match self.has(SETTER_IS_OBJECT) {
                true => Setter::Function(Object::clone(&Object::borrow_raw(setter.cast()))),
                false => Setter::Code(mem::transmute::<NonNull<c_void>, Accessor>(setter)),
            }
        })
    }

    pub(crate) fn describe(&self) -> Member {
        let is_writable = self.has(WRITABLE);
        self.labels.describe(if is_writable {
            MemberKind::Field
        } else {
            MemberKind::ReadOnlyField
        })
    }
}

impl MethodInfo {
    pub(crate) fn function(&self) -> ValueRef<'_> {
        view(&self.function)
    }

    pub(crate) fn is_constructor(&self) -> bool {
        self.labels.name() == CONSTRUCTOR.as_bytes()
    }

    pub(crate) fn is_static(&self) -> bool {
        self.flags & STATIC != 0
    }

    pub(crate) fn describe(&self) -> Member {
        self.labels.describe(match self.is_static() {
            _ if self.is_constructor() => MemberKind::Constructor,
            true => MemberKind::Function,
            false => MemberKind::Method,
        })
    }
}

impl TypeMetadata {
    pub(crate) fn doc(&self) -> &[u8] {
        content(&self.doc)
    }
}

/// What a type itself has registered so far, without its ancestors' members.
pub(crate) struct Reflection {
    pub(crate) fields: &'static [FieldInfo],
    pub(crate) methods: &'static [MethodInfo],
    pub(crate) metadata: Option<&'static TypeMetadata>,
}

impl Reflection {
    fn read(info: &TypeInfo) -> Self {
        // SAFETY: only this file sets these, to leaked lists of those lengths and a leaked record.
        unsafe {
            Self {
                fields: slice::from_raw_parts(info.fields, info.field_count as usize),
                methods: slice::from_raw_parts(info.methods, info.method_count as usize),
                metadata: info.metadata.as_ref(),
            }
        }
    }

    pub(crate) fn of(index: i32) -> Result<Self> {
        types::update(index, |info| Self::read(info))
    }
}

/// A longer list, or one in which `member` replaces what an earlier load of its library registered.
///
/// Native readers take no lock, so the earlier list stays valid.
fn with_member<T: Copy + 'static>(
    earlier: &[T],
    member: T,
    labels: fn(&T) -> &Labels,
) -> (*const T, i32) {
    let mut members = earlier.to_vec();
    match members.iter_mut().find(|other| labels(other).name() == labels(&member).name()) {
        Some(other) => *other = member,
        None => members.push(member),
    }
    let members = forever(members.into_boxed_slice());
    (members.as_ptr(), members.len() as i32)
}

pub(crate) fn add_field(index: i32, field: &FieldInfo) -> Result<()> {
    let default = field.default().map_or(Ok(RawValue::NONE), keep_value)?;
    let field = FieldInfo { labels: field.labels.kept(), default, ..*field };
    mem::forget(field.setter());
    types::update(index, |info| {
        (info.fields, info.field_count) =
            with_member(Reflection::read(info).fields, field, |field| &field.labels);
    })
}

pub(crate) fn add_method(index: i32, method: &MethodInfo) -> Result<()> {
    let function = keep_value(method.function())?;
    let method = MethodInfo { labels: method.labels.kept(), function, ..*method };
    types::update(index, |info| {
        (info.methods, info.method_count) =
            with_member(Reflection::read(info).methods, method, |method| &method.labels);
    })
}

pub(crate) fn set_metadata(index: i32, metadata: &TypeMetadata) -> Result<()> {
    // A library that is loaded again defines its enums again, and would throw on finding them.
    types::set_attribute(index, types::ENUM_STATE, RawValue::NONE)?;
    let kept = forever(Box::new(TypeMetadata { doc: keep_text(metadata.doc), ..*metadata }));
    types::update(index, |info| info.metadata = ptr::from_ref(kept))
}
