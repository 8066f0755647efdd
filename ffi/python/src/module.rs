//! Compiled libraries.

use std::path::PathBuf;

use packrt::{LoadOptions, Module};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView};
use pyo3::{PyTraverseError, PyVisit};

use crate::classes::{Library, PyFunction};
use crate::device::PyDevice;
use crate::error::OrRaise;
use crate::library_file::LibraryFile;
use crate::warnings;

pyo3::import_exception!(pickle, PicklingError);

#[pymethods]
impl Library {
    /// TVM's name for this sort of module, such as "library" or "relax.VMExecutable".
    #[getter]
    fn kind(&self) -> &str {
        self.module.kind()
    }

    /// The GPU that its kernels are for, if packrt-compile made it, and else the CPU.
    #[getter]
    fn usual_device(&self) -> PyDevice {
        PyDevice(self.module.usual_device())
    }

    /// The names of the module's own functions, in order.
    fn function_names(&self) -> Vec<String> {
        self.module.function_names()
    }

    fn __getitem__(&self, py: Python<'_>, name: &str) -> PyResult<PyFunction> {
        Ok(PyFunction::new(py.detach(|| self.module.function(name)).or_raise(py)?, name))
    }

    fn __contains__(&self, py: Python<'_>, name: &str) -> bool {
        py.detach(|| self.module.function(name).is_ok())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let reduce = |content| {
            py.import("packrt._pickling")?
                .call_method1("reduce_module", (content, self.forbid_staging))
        };
        if let Some(content) = &self.content {
            return reduce(content.bind(py).clone());
        }
        let file = self.file.as_ref().ok_or_else(|| {
            PicklingError::new_err("cannot pickle a module that has no file from load_module")
        })?;
        let content = PyBytes::new_with(py, file.len(), |content| {
            if py.detach(|| file.read(content)) {
                return Ok(());
            }
            Err(PicklingError::new_err(format!(
                "cannot pickle the module: {} has been overwritten since it was loaded",
                file.path.display()
            )))
        })?;
        reduce(content)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.counted.traverse(&visit)
    }

    fn __repr__(&self) -> String {
        let names = summary(&self.module.function_names());
        format!("<packrt.Module {}: {names}>", self.module.kind())
    }
}

/// The first few names, for a `repr`.
pub fn summary(names: &[String]) -> String {
    match names.split_at_checked(6) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ if names.is_empty() => "no functions".into(),
        _ => names.join(", "),
    }
}

/// Load a library that TVM exported, from a path or from its bytes. It is native code, so load only what you trust.
///
/// The module is a private copy, and the file may be replaced at once. `in_place` maps the file
/// itself, which profilers need; it must then never change. `forbid_staging` makes a misaligned or
/// read-only argument an error, instead of copying it for the call.
#[pyfunction]
#[pyo3(signature = (path, *, in_place = false, forbid_staging = false))]
pub fn load_module(
    path: &Bound<'_, PyAny>,
    in_place: bool,
    forbid_staging: bool,
) -> PyResult<Library> {
    let mut options = LoadOptions::default();
    (options.in_place, options.forbid_staging) = (in_place, forbid_staging);
    let py = path.py();
    if path.is_instance_of::<PyBytes>()
        || path.is_instance_of::<PyByteArray>()
        || path.is_instance_of::<PyMemoryView>()
    {
        let content = py.get_type::<PyBytes>().call1((path,))?.cast_into::<PyBytes>()?;
        let bytes = content.as_bytes();
        // SAFETY: the docstring has the user vouch for the code.
        let module =
            warnings::detached(py, || unsafe { Module::from_bytes_with(bytes, &options) })?;
        let content = Some(content.unbind());
        return Ok(Library { content, forbid_staging, ..Library::without_file(module) });
    }
    let path: PathBuf = path.extract()?;
    // SAFETY: the docstring has the user vouch for the code, and keep an `in_place` file unchanged.
    let load = || unsafe { Module::load_with(&path, &options) };
    let (module, file) = warnings::detached(py, || LibraryFile::keep(&path, load))?;
    Ok(Library { file, forbid_staging, ..Library::without_file(module) })
}
