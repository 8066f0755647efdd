//! What `_classes.py` builds Python classes from.

use packrt::{Class, MemberKind, Value};
use pyo3::prelude::*;

use crate::classes::{Opaque, PyFunction};
use crate::error::OrRaise;
use crate::from_python::from_python;
use crate::lenders::Lenders;
use crate::to_python::to_python;

/// A member's name, kind and documentation.
type Member = (String, &'static str, String);

/// The class's documentation, its parent's key, and its own members.
#[pyfunction]
pub fn _describe_class(
    py: Python<'_>,
    key: &str,
) -> PyResult<(String, Option<&'static str>, Vec<Member>)> {
    let class = Class::get(key).or_raise(py)?;
    let members = class.members().into_iter().map(|member| {
        let kind = match member.kind {
            MemberKind::Constructor => "constructor",
            MemberKind::Method => "method",
            MemberKind::Field | MemberKind::ReadOnlyField => "field",
            _ => "function",
        };
        let doc = format!("{member}\n\n{}", member.doc).trim_end().to_owned();
        (member.name, kind, doc)
    });
    Ok((class.doc(), class.parent().map(Class::key), members.collect()))
}

#[pyfunction]
pub fn _constructor(py: Python<'_>, key: &str, named: Vec<String>) -> PyResult<PyFunction> {
    let named: Vec<_> = named.iter().map(String::as_str).collect();
    let function = Class::get(key).and_then(|class| class.constructor(&named));
    Ok(PyFunction::new(function.or_raise(py)?, key))
}

#[pyfunction]
pub fn _method(py: Python<'_>, key: &str, name: &str) -> PyResult<PyFunction> {
    let function = Class::get(key).and_then(|class| class.method(name));
    Ok(PyFunction::new(function.or_raise(py)?, &format!("{key}.{name}")))
}

// The GIL is held for these two, since C++ assigns a field with no lock.

#[pyfunction]
pub fn _read_field<'py>(py: Python<'py>, name: &str, this: &Opaque) -> PyResult<Bound<'py, PyAny>> {
    to_python(py, this.0.get::<Value>(name).or_raise(py)?.as_ref())
}

#[pyfunction]
pub fn _write_field(name: &str, this: &Opaque, value: &Bound<'_, PyAny>) -> PyResult<()> {
    this.0.set(name, from_python(value, &mut Lenders::default())?).or_raise(value.py())
}
