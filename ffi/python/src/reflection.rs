//! What `_classes.py` builds Python classes from.

use packrt::{Class, Function, Instance, MemberKind, Value, ValueRef};
use pyo3::prelude::*;

use crate::classes::PyFunction;
use crate::error::OrRaise;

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

/// A getter and a setter, each of which takes the object first.
#[pyfunction]
pub fn _accessors(name: &str) -> (PyFunction, PyFunction) {
    let (read, written) = (name.to_owned(), name.to_owned());
    let getter = Function::new(move |this: Instance| this.get::<Value>(&read));
    let setter =
        Function::new(move |this: Instance, value: ValueRef<'_>| this.set(&written, value));
    (PyFunction::new(getter, name), PyFunction::new(setter, name))
}
