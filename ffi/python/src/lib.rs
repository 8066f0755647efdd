//! `packrt._native`: the compiled half of the Python package.
//!
//! Anything that can take long, or wait for another thread, runs without the GIL. That thread may
//! need it, to call back into Python or to release an array.

// Each module uses only those listed before it.
mod shutdown;

mod owner;

mod cycles;

mod error;

mod warnings;

mod device;

mod signals;

mod cancellation;

mod stream;

mod lenders;

mod library_file;

mod classes;

mod dtype;

mod buffer;

mod numpy;

mod dlpack;

mod scalar;

mod to_python;

mod callback;

mod from_python;

mod function;

#[cfg(not(feature = "abi3"))]
mod vectorcall;

mod reflection;

mod tensor;

mod module;

mod weights;

mod request;

mod model;

mod collector;

mod language;

use pyo3::prelude::*;

use crate::error::OrRaise;

// On macOS a compiled library takes TVM's functions from the program's exports.
#[cfg(target_vendor = "apple")]
packrt::export_c_symbols!();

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
        cancellation::PyCancellation,
        classes::{Library, Opaque, PyFunction, PyTensor},
        device::{PyDevice, devices, make_device},
        dlpack::import::from_dlpack,
        function::{_register, get_global_func, list_global_func_names, remove_global_func},
        language::{PyGeneration, PyLanguageModel},
        model::PyModel,
        module::load_module,
        reflection::{_constructor, _describe_class, _method, _read_field, _write_field},
        set_thread_count,
        stream::{PyStream, use_raw_stream},
        tensor::{_tensor_over_buffer, copy_array, empty},
        thread_count,
        weights::{load_weights, save_weights},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::warnings::collect();
        packrt_llm::register();
        super::collector::hook_in(module)?;
        crate::signals::remember_main_thread(module.py())?;
        #[cfg(not(feature = "abi3"))]
        super::vectorcall::enable(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
