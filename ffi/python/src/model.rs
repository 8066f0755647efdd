//! Whole models.

use packrt::{Axis, Model, Port, Weights};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyMapping, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use crate::cancellation::{self, PyCancellation};
use crate::classes::{Library, PyFunction, PyTensor};
use crate::cycles::Counted;
use crate::device::{DeviceLike, PyDevice};
use crate::error::OrRaise;
use crate::module::summary;
use crate::request::{Request, results};
use crate::to_python::to_python;
use crate::{numpy, warnings, weights};

/// The model in a module, ready to run on a device: `Model(module)["main"](x)`.
///
/// Threads may share one. Host arrays are copied to the device for a call, and results stay there.
///
/// `weights` are bound by name, or in order if they are a list, so that calls leave them out. Those
/// from `load_weights` are shared and become read-only; others are copied.
///
/// With `threads`, it has that many of its own. A call fails with `MemoryError` if the model's running
/// calls would together hold more than `memory_limit` bytes.
///
/// A classic graph that was saved in three files also needs its JSON text as `graph_json`.
/// A Relay VM model that was saved apart from its library needs the bytes of `code.ro` as `bytecode`.
#[pyclass(name = "Model", module = "packrt", frozen, mapping)]
pub struct PyModel {
    pub model: Model,
    pub counted: Counted,
    // What a pickle needs to make the model again.
    module: Py<Library>,
    graph_json: Option<String>,
    bytecode: Option<Py<PyBytes>>,
    weights: Option<Weights>,
    threads: Option<usize>,
}

#[pymethods]
impl PyModel {
    #[new]
    #[pyo3(
        signature = (module, device = DeviceLike::CPU, *, graph_json = None, weights = None, bytecode = None, threads = None, memory_limit = None),
        text_signature = "(module, device='cpu', *, graph_json=None, weights=None, bytecode=None, threads=None, memory_limit=None)"
    )]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        module: Py<Library>,
        device: DeviceLike,
        graph_json: Option<String>,
        weights: Option<&Bound<'_, PyAny>>,
        bytecode: Option<Py<PyBytes>>,
        threads: Option<usize>,
        memory_limit: Option<usize>,
    ) -> PyResult<Self> {
        let given =
            weights.map(|weights| weights::named_or_ordered("Model", weights)).transpose()?;
        let code = bytecode.as_ref().map(|bytecode| bytecode.as_bytes(py));
        let prepare = || {
            let library = &module.get().module;
            let whole =
                code.map_or_else(|| Ok(library.clone()), |code| library.with_bytecode(code))?;
            let model = match &graph_json {
                Some(json) => Model::from_graph(&whole, json, device.0)?,
                None => Model::new(&whole, device.0)?,
            };
            let model = threads.map_or(Ok(model.clone()), |count| model.with_threads(count))?;
            let model = memory_limit.map(|bytes| model.with_memory_limit(bytes)).unwrap_or(model);
            let Some(given) = &given else { return Ok((model, None)) };
            // Keeping the tensors that the model uses avoids holding two sets.
            let weights = given.frozen_on(model.device())?;
            Ok((model.with_weights(&weights)?, Some(weights)))
        };
        let (model, weights) = warnings::detached(py, prepare)?;
        Ok(Self { model, counted: Counted::new(), module, graph_json, bytecode, weights, threads })
    }

    /// The device that the model runs on.
    #[getter]
    fn device(&self) -> PyDevice {
        PyDevice(self.model.device())
    }

    /// The names in `weights` that the model has no parameter for.
    #[getter]
    fn unused_weights(&self) -> Vec<String> {
        self.model.unused_weights().to_vec()
    }

    /// The names of the model's functions, in order.
    fn function_names(&self) -> Vec<String> {
        self.model.function_names()
    }

    /// The names of a function's parameters, in the order that it takes them.
    #[pyo3(signature = (function = "main"))]
    fn input_names(&self, py: Python<'_>, function: &str) -> PyResult<Vec<&str>> {
        let inputs = &self.model.signature(function).or_raise(py)?.inputs;
        Ok(inputs.iter().map(|port| port.name.as_str()).collect())
    }

    /// The `inputs` and `outputs` of a function, each as a dictionary of names and types.
    ///
    /// A type is a dtype and a shape, in which an axis that varies is its name or `None`. Either is
    /// `None` if the library does not record it.
    #[pyo3(signature = (function = "main"))]
    fn signature<'py>(&self, py: Python<'py>, function: &str) -> PyResult<Bound<'py, PyDict>> {
        let signature = self.model.signature(function).or_raise(py)?;
        let describe = |ports: &[Port]| {
            let types = ports.iter().map(|port| {
                Ok((&port.name, (port.dtype.map(|dtype| dtype.to_string()), shape_of(py, port)?)))
            });
            types.collect::<PyResult<Vec<_>>>()?.into_py_dict(py)
        };
        [("inputs", describe(&signature.inputs)?), ("outputs", describe(&signature.outputs)?)]
            .into_py_dict(py)
    }

    /// Its `calls`, `failures` and `threads`, and in bytes its `weights`, its `memory_limit`, and what
    /// its calls hold: `in_use` and `peak`.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.model.stats();
        let figures = [
            ("calls", Some(stats.calls as usize)),
            ("failures", Some(stats.failures as usize)),
            ("threads", Some(stats.threads)),
            ("weights", Some(stats.weights)),
            ("in_use", Some(stats.in_use)),
            ("peak", Some(stats.peak)),
            ("memory_limit", stats.memory_limit),
        ];
        figures.into_py_dict(py)
    }

    /// Calls `main`, and gives its outputs by name: `"0"`, `"1"` and so on if the library has none.
    ///
    /// The inputs are arguments, or one dictionary. These keywords are options, unless they name an
    /// input that no dictionary gives: `function`, a `timeout` in seconds, a `cancellation`, and `out`,
    /// a dictionary of arrays for outputs to be written to.
    #[pyo3(signature = (*args, **inputs))]
    fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        inputs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, mut request) = (args.py(), Request::default());
        let is_mapping = |it: &Bound<'_, PyAny>| {
            it.is_instance_of::<PyDict>()
                || !it.is_instance_of::<PyTensor>()
                    && !numpy::is_array(it)
                    && it.cast::<PyMapping>().is_ok()
        };
        let whole = (args.len() == 1).then(|| args.get_item(0)).transpose()?.filter(is_mapping);
        match &whole {
            Some(whole) => request.add_all(whole)?,
            None => (0..).zip(args).try_for_each(|(at, arg): (usize, _)| {
                at.into_bound_py_any(py).map(|at| request.add(at, arg))
            })?,
        }
        let (mut name, mut out) = (None::<String>, None);
        let is_input = |name: &str| {
            let ports = self.model.signature("main").map_or(&[][..], |main| &main.inputs);
            whole.is_none() && ports.iter().any(|port| port.name == name)
        };
        for (key, value) in inputs.into_iter().flatten() {
            match Some(key.extract::<&str>()?).filter(|key| !is_input(key)) {
                Some("function" | "out" | "timeout" | "cancellation") if value.is_none() => {}
                Some("function") => name = value.extract()?,
                Some("out") => out = Some(value),
                Some("timeout") => {
                    request.cancellations[0] = Some(cancellation::after(value.extract()?)?)
                }
                Some("cancellation") => {
                    request.cancellations[1] = Some(value.cast::<PyCancellation>()?.get().0.clone())
                }
                _ => request.add(key, value),
            }
        }
        out.map(|out| request.add_outputs(&out)).transpose()?;
        let function = self.model.function(name.as_deref().unwrap_or("main")).or_raise(py)?;
        let (result, named) = (request.run(py, &function)?, PyDict::new(py));
        let names = function.signature().output_names(results(&result).len()).or_raise(py)?;
        for (name, value) in names.iter().zip(results(&result)) {
            named.set_item(name, to_python(py, value.as_ref())?)?;
        }
        Ok(named)
    }

    /// What `main` gives for a mapping of inputs, as a list of NumPy arrays.
    fn _run_to_arrays<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        let (py, mut request) = (inputs.py(), Request::default());
        request.add_all(inputs)?;
        let result = request.run(py, &self.model.function("main").or_raise(py)?)?;
        let arrays = PyList::empty(py);
        for value in results(&result) {
            arrays.append(numpy::export_result(py, &value.get().or_raise(py)?)?)?;
        }
        Ok(arrays)
    }

    fn __getitem__(&self, py: Python<'_>, name: &str) -> PyResult<PyFunction> {
        let named = self.model.function(name).or_raise(py)?;
        Ok(PyFunction {
            signature: Some(named.signature().clone()),
            ..PyFunction::new(named.into(), name)
        })
    }

    fn __contains__(&self, name: &str) -> bool {
        self.model.function(name).is_ok()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let weights = self.weights.as_ref().map(|set| weights::to_python(py, set)).transpose()?;
        let parts = (
            &self.module,
            self.model.device().to_string(),
            &self.graph_json,
            weights,
            &self.bytecode,
            (self.threads, self.model.stats().memory_limit),
        );
        py.import("packrt._pickling")?.call_method1("reduce_model", parts)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.module)?;
        self.counted.traverse(&visit)
    }

    fn __repr__(&self) -> String {
        let names = summary(&self.model.function_names());
        format!("<packrt.Model on {}: {names}>", self.model.device())
    }
}

fn shape_of<'py>(py: Python<'py>, port: &Port) -> PyResult<Option<Bound<'py, PyTuple>>> {
    let Some(axes) = &port.axes else { return Ok(None) };
    let extent = |axis: &Axis| match axis.size() {
        Some(size) => size.into_bound_py_any(py),
        None => axis.name.as_deref().into_bound_py_any(py),
    };
    PyTuple::new(py, axes.iter().map(extent).collect::<PyResult<Vec<_>>>()?).map(Some)
}
