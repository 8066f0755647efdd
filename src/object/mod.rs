//! Reference-counted objects and the values that packed functions exchange, in tvm-ffi's layout.

#[cfg(feature = "relay-vm")]
mod adt;
mod array;
mod big_integer;
pub(crate) mod convert;
mod header;
mod list;
mod map;
mod mutable;
mod native;
pub(crate) mod reflection;
mod schema;
mod shape;
pub(crate) mod slab;
mod string;
pub(crate) mod type_index;
pub(crate) mod types;
mod value;

pub(crate) use array::release_flat;
pub use convert::{Argument, FromValue, IntoValue, Parameter};
pub use header::Object;
pub(crate) use header::{Body, Header, Ref, own_mark};
pub(crate) use list::List;
pub(crate) use map::Dict;
pub use native::{Native, NativeType};
pub use schema::{Member, MemberKind};
pub(crate) use shape::Extents;
pub use shape::Shape;
pub use string::ByteArray;
pub use value::RawValue;
pub use value::{Value, ValueKind, ValueRef};
