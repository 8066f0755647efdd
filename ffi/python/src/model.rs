//! Whole models: Relax programs and graphs.

use packrt::{Model, Weights};
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::classes::{Library, PyFunction};
use crate::device::{DeviceLike, PyDevice};
use crate::error::OrRaise;
use crate::module::summary;
use crate::{warnings, weights};

/// The model in a module, ready to run on a device: `Model(module)["main"](x)`.
///
/// Threads may share one. Host arrays are copied to the device for a call, and results stay there.
///
/// `weights` are bound by name, so that calls leave them out. Other libraries' arrays among them are
/// copied. A classic graph that was saved in three files also needs its JSON text as `graph_json`.
#[pyclass(name = "Model", module = "packrt", frozen, mapping)]
pub struct PyModel {
    model: Model,
    // What a pickle needs to make the model again.
    module: Py<Library>,
    graph_json: Option<String>,
    weights: Option<Weights>,
}

#[pymethods]
impl PyModel {
    #[new]
    #[pyo3(
        signature = (module, device = DeviceLike::CPU, *, graph_json = None, weights = None),
        text_signature = "(module, device='cpu', *, graph_json=None, weights=None)"
    )]
    fn new(
        py: Python<'_>,
        module: Py<Library>,
        device: DeviceLike,
        graph_json: Option<String>,
        weights: Option<&Bound<'_, PyMapping>>,
    ) -> PyResult<Self> {
        let given = weights.map(|weights| weights::from_python("Model", weights)).transpose()?;
        let prepare = || {
            let model = match &graph_json {
                Some(json) => Model::from_graph(&module.get().module, json, device.0)?,
                None => Model::new(&module.get().module, device.0)?,
            };
            let Some(given) = &given else { return Ok((model, None)) };
            // Keeping the tensors that the model uses avoids holding two sets.
            let weights = given.to_device(model.device())?;
            Ok((model.with_weights(&weights)?, Some(weights)))
        };
        let (model, weights) = warnings::detached(py, prepare)?;
        Ok(Self { model, module, graph_json, weights })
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

    fn __getitem__(&self, py: Python<'_>, name: &str) -> PyResult<PyFunction> {
        Ok(PyFunction::new(self.model.function(name).or_raise(py)?, name))
    }

    fn __contains__(&self, name: &str) -> bool {
        self.model.function(name).is_ok()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let weights = self.weights.as_ref().map(|set| weights::to_python(py, set)).transpose()?;
        let parts = (&self.module, self.model.device().to_string(), &self.graph_json, weights);
        py.import("packrt._pickling")?.call_method1("reduce_model", parts)
    }

    fn __repr__(&self) -> String {
        let names = summary(&self.model.function_names());
        format!("<packrt.Model on {}: {names}>", self.model.device())
    }
}
