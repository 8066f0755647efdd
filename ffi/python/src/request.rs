//! One call of a model, with its inputs by name or position.

use packrt::{Cancellation, Key, ModelFunction, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};
use smallvec::SmallVec;

use crate::function::call_with;

/// The arrays of a call, inputs first, each with its name or position.
#[derive(Default)]
pub struct Request<'py> {
    keys: SmallVec<[Bound<'py, PyAny>; 8]>,
    arrays: SmallVec<[Bound<'py, PyAny>; 8]>,
    /// How many of the last are for outputs to be written to.
    outputs: usize,
    pub cancellations: [Option<Cancellation>; 2],
}

impl<'py> Request<'py> {
    pub fn add(&mut self, key: Bound<'py, PyAny>, array: Bound<'py, PyAny>) {
        self.keys.push(key);
        self.arrays.push(array);
    }

    #[inline]
    pub fn add_all(&mut self, mapping: &Bound<'py, PyAny>) -> PyResult<()> {
        if let Ok(dict) = mapping.cast_exact::<PyDict>() {
            dict.iter().for_each(|(key, array)| self.add(key, array));
            return Ok(());
        }
        let items = mapping.cast::<PyMapping>()?.items()?;
        items.iter().try_for_each(|item| item.extract().map(|(key, array)| self.add(key, array)))
    }

    /// To be called after all the inputs have been added.
    pub fn add_outputs(&mut self, mapping: &Bound<'py, PyAny>) -> PyResult<()> {
        let before = self.keys.len();
        self.add_all(mapping).map(|()| self.outputs = self.keys.len() - before)
    }

    #[inline]
    pub fn run(&self, py: Python<'py>, function: &ModelFunction) -> PyResult<Value> {
        let mut keys = SmallVec::<[Key<'_>; 8]>::new();
        for key in &self.keys {
            keys.push(match key.cast::<PyString>() {
                Ok(name) => Key::Name(name.to_str()?),
                Err(_) => Key::Position(key.extract()?),
            });
        }
        let (count, cancellations) = (keys.len() - self.outputs, &self.cancellations);
        let call = |values: &[ValueRef<'_>]| {
            let inputs = SmallVec::<[_; 8]>::from_iter(
                keys[..count].iter().copied().zip(values.iter().copied()),
            );
            if count == keys.len() {
                return function.call_named(&inputs);
            }
            let places = values[count..].iter().map(ValueRef::get);
            let places = places.collect::<packrt::Result<Vec<Tensor>>>()?;
            let outputs = Vec::from_iter(keys[count..].iter().copied().zip(&places));
            Value::new(function.run_into(&inputs, &outputs)?.tensors().to_vec())
        };
        let result = call_with(py, function.name(), &self.arrays, |values| {
            under(&cancellations[0], || under(&cancellations[1], || call(values))).map(Some)
        });
        result.map(Option::unwrap_or_default)
    }
}

#[inline(always)]
fn under<T>(
    cancellation: &Option<Cancellation>,
    call: impl FnOnce() -> packrt::Result<T>,
) -> packrt::Result<T> {
    match cancellation {
        Some(cancellation) => cancellation.run(call),
        None => call(),
    }
}

/// A tuple's items, or else the one result.
pub fn results(value: &Value) -> &[Value] {
    match value.kind() {
        packrt::ValueKind::Tuple => value.get().unwrap_or_default(),
        _ => std::slice::from_ref(value),
    }
}
