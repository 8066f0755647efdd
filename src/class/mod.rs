//! Using the classes that libraries register: what `object::reflection` records, called as functions.

mod construct;
mod fields;
mod instance;

use std::{fmt, iter};

pub(crate) use construct::FromFields;
pub use instance::Instance;

use crate::base::{Error, ErrorKind, Result, error};
use crate::function::Function;
use crate::object::reflection::{FieldInfo, MethodInfo, Reflection};
use crate::object::{Member, type_index as ty, types};

/// A type of object, usually a C++ class that a tvm-ffi library has registered while loading.
///
/// ```no_run
/// # use packrt::{Class, Module};
/// // SAFETY: we trust this library, which comes with tvm-ffi's Python package.
/// unsafe { Module::load("libtvm_ffi_testing.so")? };
/// let pair = Class::get("testing.TestIntPair")?.construct((2, 3))?;
/// assert_eq!((pair.get::<i64>("a")?, pair.call::<i64>("sum", ())?), (2, 5));
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class(i32);

impl Class {
    /// The class with this key.
    ///
    /// ```
    /// # use packrt::Class;
    /// let array = Class::get("ffi.Array")?;
    /// assert!(array.is_subclass_of(Class::get("ffi.Object")?));
    /// assert!(Class::get("docs.Unknown").is_err());
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// If no library that has been loaded has registered it.
    pub fn get(key: &str) -> Result<Self> {
        let found = types::index(key).and_then(|index| Self::at(index).ok());
        found.ok_or_else(|| error!(KEY, "no class has the key `{key}`; is its library loaded?"))
    }

    pub(crate) fn at(index: i32) -> Result<Self> {
        let found = types::key(index).filter(|_| index >= ty::OBJECT).map(|_| Self(index));
        found.ok_or_else(|| error!(KEY, "no class has the index {index}"))
    }

    /// Every class so far, the built-in ones included.
    pub fn all() -> Vec<Self> {
        types::indices().into_iter().filter(|index| *index >= ty::OBJECT).map(Self).collect()
    }

    /// Its name, such as `xgrammar.tvm_ffi_binding.Grammar`.
    pub fn key(self) -> &'static str {
        types::key(self.0).expect("a type is never removed")
    }

    /// Its documentation, which may be empty.
    pub fn doc(self) -> String {
        let doc = self.reflection().metadata.map(|metadata| metadata.doc());
        String::from_utf8_lossy(doc.unwrap_or_default()).into_owned()
    }

    /// The class that it derives from. Only `ffi.Object` has none.
    pub fn parent(self) -> Option<Self> {
        types::parent(self.0).map(Self)
    }

    /// Whether it is `other`, or derives from it.
    pub fn is_subclass_of(self, other: Self) -> bool {
        self.lineage().any(|class| class == other)
    }

    /// Its constructor, fields and methods, without those that it inherits.
    pub fn members(self) -> Vec<Member> {
        let Reflection { fields, methods, .. } = self.reflection();
        let methods = methods.iter().map(MethodInfo::describe);
        let mut members: Vec<_> =
            self.describe_field_constructor().into_iter().chain(methods).collect();
        members.extend(fields.iter().map(FieldInfo::describe));
        members
    }

    /// A method of its own or an inherited one. Unless it is static, it takes the object first.
    ///
    /// # Errors
    /// If there is none.
    pub fn method(self, name: &str) -> Result<Function> {
        self.method_info(name)?.function().get()
    }

    fn reflection(self) -> Reflection {
        Reflection::of(self.0).expect("a type is never removed")
    }

    /// The class, and then its ancestors.
    fn lineage(self) -> impl Iterator<Item = Self> {
        iter::successors(Some(self), |class| class.parent())
    }

    fn method_info(self, name: &str) -> Result<&'static MethodInfo> {
        let methods = || self.lineage().flat_map(|class| class.reflection().methods);
        let found = methods().find(|method| method.labels.name() == name.as_bytes());
        found
            .ok_or_else(|| self.lacks("method", name, methods().map(|method| method.labels.name())))
    }

    /// The fields of its ancestors, and then its own.
    fn fields(self) -> Vec<&'static FieldInfo> {
        let lists: Vec<_> = self.lineage().map(|class| class.reflection().fields).collect();
        lists.into_iter().rev().flatten().collect()
    }

    fn field(self, name: &str) -> Result<&'static FieldInfo> {
        let fields = self.fields();
        let found = fields.iter().rfind(|field| field.labels.name() == name.as_bytes()).copied();
        found.ok_or_else(|| {
            self.lacks("field", name, fields.iter().map(|field| field.labels.name()))
        })
    }

    #[cold]
    fn lacks<'a>(self, what: &str, name: &str, known: impl Iterator<Item = &'a [u8]>) -> Error {
        let known: Vec<_> = known.map(String::from_utf8_lossy).collect();
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        Error::new(
            attribute_error(),
            format!("{} has no {what} `{name}`; it has {known}", self.key()),
        )
    }
}

fn attribute_error() -> ErrorKind {
    ErrorKind::new("AttributeError")
}

impl fmt::Debug for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Class({})", self.key())
    }
}
