//! A function's inputs and outputs, for C.

use std::any::Any;
use std::ffi::{CString, c_char};
use std::ptr;

use packrt::dlpack_rs::ffi::DLDataType;
use packrt::{ModelFunction, Port};

use crate::status::c_text;

/// One axis of an input or an output. In a call, axes of one name have one size.
#[derive(Debug)]
#[repr(C)]
pub struct PackrtAxis {
    /// NULL if it has none.
    pub name: *const c_char,
    /// The least size.
    pub min: i64,
    /// The greatest size, which is `min` if the size is fixed, and -1 if there is no limit.
    pub max: i64,
}

/// An input or an output.
#[derive(Debug)]
#[repr(C)]
pub struct PackrtPort {
    /// The name by which `packrt_run` knows it.
    pub name: *const c_char,
    /// Its `bits` are 0 if the library does not record it.
    pub dtype: DLDataType,
    /// How many `axes` there are, or -1 if the library does not record them.
    pub ndim: i32,
    /// Its axes in order.
    pub axes: *const PackrtAxis,
}

/// One of a model's functions.
#[derive(Debug)]
#[repr(C)]
pub struct PackrtSignature {
    /// Such as "main".
    pub name: *const c_char,
    /// Its inputs in order.
    pub inputs: *const PackrtPort,
    /// How many there are.
    pub input_count: usize,
    /// Its outputs in order. If the library records none, they are called "0", "1" and so on.
    pub outputs: *const PackrtPort,
    /// How many it records.
    pub output_count: usize,
}

/// Keeps what the signatures point to.
#[derive(Debug, Default)]
pub(crate) struct Kept(Vec<Box<dyn Any>>);

impl Kept {
    pub(crate) fn signature(&mut self, function: &ModelFunction) -> PackrtSignature {
        let (inputs, outputs) = (&function.signature().inputs, &function.signature().outputs);
        PackrtSignature {
            name: self.text(function.name()),
            inputs: self.all(inputs, Self::port),
            input_count: inputs.len(),
            outputs: self.all(outputs, Self::port),
            output_count: outputs.len(),
        }
    }

    fn port(&mut self, port: &Port) -> PackrtPort {
        let axis = |kept: &mut Self, axis: &packrt::Axis| PackrtAxis {
            name: axis.name.as_ref().map_or(ptr::null(), |name| kept.text(name)),
            min: axis.min as i64,
            max: axis.max.map_or(-1, |max| max as i64),
        };
        PackrtPort {
            name: self.text(&port.name),
            dtype: port.dtype.map_or(DLDataType { code: 0, bits: 0, lanes: 0 }, Into::into),
            ndim: port.axes.as_ref().map_or(-1, |axes| axes.len() as i32),
            axes: self.all(port.axes.as_deref().unwrap_or_default(), axis),
        }
    }

    fn text(&mut self, text: &str) -> *const c_char {
        self.keep(CString::into_bytes_with_nul(c_text(text))).cast()
    }

    fn all<T, C: 'static>(
        &mut self,
        items: &[T],
        convert: impl Fn(&mut Self, &T) -> C,
    ) -> *const C {
        let converted = items.iter().map(|item| convert(self, item)).collect();
        self.keep(converted)
    }

    fn keep<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let first = items.as_ptr();
        self.0.push(Box::new(items));
        first
    }
}
