//! The data of the classes that values convert to and from. Their methods are in later modules.

use packrt::{Function, Instance, Module, Signature, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3::{PyTraverseError, PyVisit};

use crate::cycles::Counted;
use crate::library_file::LibraryFile;

/// A class that is written in Python, imported at its first use.
macro_rules! class {
    ($py:expr, $module:literal, $name:literal) => {{
        static CLASS: pyo3::sync::PyOnceLock<Py<pyo3::types::PyType>> =
            pyo3::sync::PyOnceLock::new();
        CLASS.import($py, $module, $name)
    }};
}
pub(crate) use class;

/// An n-dimensional array on some device.
///
/// `from_dlpack`, `tensor` and `empty` make one. It has no arithmetic: hand it to NumPy, PyTorch
/// or JAX with their `from_dlpack`, which shares its memory.
#[pyclass(name = "Tensor", module = "packrt", frozen)]
pub struct PyTensor(pub Tensor);

/// A compiled kernel, a model's function, or a registered callable.
///
/// A model's inputs may be given as keywords. Arrays are passed without a copy, so a kernel's outputs
/// land in the caller's arrays. The GIL is released during the call.
#[cfg_attr(feature = "abi3", pyclass(name = "Function", module = "packrt", frozen))]
#[cfg_attr(
    not(feature = "abi3"),
    pyclass(name = "Function", module = "packrt", frozen, immutable_type)
)]
pub struct PyFunction {
    /// Where CPython looks for the entry that takes arguments without a tuple.
    #[cfg(not(feature = "abi3"))]
    pub entry: Option<pyo3::ffi::vectorcallfunc>,
    pub function: Function,
    pub name: Box<str>,
    /// Present if it is a model's.
    pub signature: Option<Signature>,
    pub counted: Counted,
}

/// Every function's `entry`. It is set under the GIL, when the module is imported.
#[cfg(not(feature = "abi3"))]
pub static VECTORCALL: std::sync::OnceLock<pyo3::ffi::vectorcallfunc> = std::sync::OnceLock::new();

impl PyFunction {
    pub fn new(function: Function, name: &str) -> Self {
        Self {
            #[cfg(not(feature = "abi3"))]
            entry: VECTORCALL.get().copied(),
            function,
            name: name.into(),
            signature: None,
            counted: Counted::new(),
        }
    }
}

/// A loaded library: `module["name"]` is one of its functions. `load_module` makes one.
///
/// It pickles by content, so the receiver needs no copy of the file.
#[pyclass(name = "Module", module = "packrt", frozen, mapping)]
pub struct Library {
    pub module: Module,
    pub file: Option<LibraryFile>,
    /// What it was loaded from, if that was no file.
    pub content: Option<Py<PyBytes>>,
    pub forbid_staging: bool,
    pub counted: Counted,
}

impl Library {
    pub fn without_file(module: Module) -> Self {
        Self { module, file: None, content: None, forbid_staging: false, counted: Counted::new() }
    }
}

/// A runtime object with no Python form, such as an instance of a library's class.
///
/// It can be kept and passed back. `get_class` gives the subclass that has its fields and methods.
#[pyclass(name = "Object", module = "packrt", frozen, subclass, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Opaque(pub Instance, pub Counted);

#[pymethods]
impl Opaque {
    #[new]
    #[pyo3(signature = (other, /))]
    fn new(other: &Self) -> Self {
        Self(other.0.clone(), Counted::new())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.1.traverse(&visit)
    }

    fn __repr__(&self) -> String {
        format!("<packrt.Object {}>", self.0.class().key())
    }
}
