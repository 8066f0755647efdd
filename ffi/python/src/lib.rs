//! `packrt._native`: the compiled half of the Python package.
//!
//! Anything that can take long, or wait for another thread, runs without the GIL. That thread may
//! need it, to call back into Python or to release an array.

mod buffer;
mod callback;
mod device;
mod dlpack;
mod error;
mod function;
mod library_file;
mod model;
mod module;
mod numpy;
mod owner;
mod scalar;
mod stream;
mod tensor;
mod value;
mod weights;

use pyo3::prelude::*;

use crate::error::OrRaise;

/// The most threads that a parallel kernel uses, the caller included.
#[pyfunction]
fn thread_count() -> usize {
    packrt::parallel::thread_count()
}

/// Set the number of threads for later kernels. With 1, no thread is started.
#[pyfunction]
fn set_thread_count(py: Python<'_>, count: usize) -> PyResult<()> {
    py.detach(|| packrt::parallel::set_thread_count(count)).or_raise(py)
}

// Arrays' fields are read, and capsules consumed, under the GIL's protection.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        buffer::_tensor_over_buffer,
        device::{PyDevice, devices, make_device},
        dlpack::import::from_dlpack,
        function::{
            _register, PyFunction, get_global_func, list_global_func_names, remove_global_func,
        },
        model::PyModel,
        module::{Library, load_module},
        set_thread_count,
        stream::{PyStream, use_raw_stream},
        tensor::{PyTensor, copy_array, empty},
        thread_count,
        value::Opaque,
        weights::{load_weights, save_weights},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::function::enable_vectorcall(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
