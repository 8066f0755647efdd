//! Devices and their memory.

use packrt::{Device, DeviceKind};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::{OrRaise, class_of};

/// A place for tensors and kernels, which need not exist on this machine. `device()` makes one.
#[pyclass(name = "Device", module = "packrt", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub struct PyDevice(pub Device);

/// A parameter that takes a `Device`, or a name such as `"cuda:0"`.
#[derive(Clone, Copy)]
pub struct DeviceLike(pub Device);

impl DeviceLike {
    pub const CPU: Self = Self(Device::CPU);
}

impl FromPyObject<'_, '_> for DeviceLike {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(device) = object.cast::<PyDevice>() {
            Ok(Self(device.get().0))
        } else if let Ok(name) = object.cast::<PyString>() {
            name.to_str()?.parse().map(Self).or_raise(object.py())
        } else {
            let class = class_of(&object);
            Err(PyTypeError::new_err(format!("expected a Device or its name, got {class}")))
        }
    }
}

/// A device from the two numbers that DLPack uses.
pub fn from_pair((kind, index): (i32, u32)) -> Device {
    Device::new(DeviceKind::from_code(kind), index)
}

pub fn to_pair(device: Device) -> (i32, u32) {
    (device.kind().code(), device.index())
}

#[pymethods]
impl PyDevice {
    /// The kind of device: "cpu", "cuda", "rocm", "metal", "opencl" or "vulkan".
    #[getter]
    fn r#type(&self) -> String {
        self.0.kind().to_string()
    }

    /// The device's number within its kind.
    #[getter]
    fn index(&self) -> u32 {
        self.0.index()
    }

    /// The name that the driver gives the device.
    #[getter]
    fn name(&self, py: Python<'_>) -> PyResult<&'static str> {
        Ok(&py.detach(|| self.0.info()).or_raise(py)?.name)
    }

    /// Whether this machine has the device and its driver.
    fn exists(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.exists())
    }

    /// Wait for the work on all of the device's streams.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).or_raise(py)
    }

    /// The allocator's figures.
    ///
    /// `in_use`, `pooled`, `pool_limit` and `peak` are bytes of memory. `allocations` counts the
    /// requests that missed the pool, and `staged` the bytes copied to suit a kernel's alignment.
    fn memory_stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = py.detach(|| self.0.memory_stats()).or_raise(py)?;
        let figures = PyDict::new(py);
        figures.set_item("in_use", stats.in_use)?;
        figures.set_item("pooled", stats.pooled)?;
        figures.set_item("pool_limit", stats.pool_limit)?;
        figures.set_item("peak", stats.peak)?;
        figures.set_item("allocations", stats.allocations)?;
        figures.set_item("staged", stats.staged)?;
        Ok(figures)
    }

    /// Give all idle memory back to the system or the driver.
    fn trim_memory(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.trim_memory()).or_raise(py)
    }

    /// Cap the idle memory that is kept for reuse.
    fn set_pool_limit(&self, py: Python<'_>, nbytes: usize) -> PyResult<()> {
        py.detach(|| self.0.set_pool_limit(nbytes)).or_raise(py)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
        Ok((py.import("packrt")?.getattr("device")?, (self.__str__(),)))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("packrt.device('{}')", self.0)
    }
}

/// Name a device: `device("cuda:1")` or `device("cuda", 1)`.
#[pyfunction(name = "device")]
#[pyo3(signature = (device_type, index = None))]
pub fn make_device(device_type: DeviceLike, index: Option<u32>) -> PyResult<PyDevice> {
    let DeviceLike(named) = device_type;
    match index {
        Some(index) if named.index() != 0 && named.index() != index => Err(PyValueError::new_err(
            format!("device: expected one index, got both {named} and {index}"),
        )),
        _ => Ok(PyDevice(Device::new(named.kind(), index.unwrap_or(named.index())))),
    }
}

/// Every device that this machine has. This opens the drivers.
#[pyfunction]
pub fn devices(py: Python<'_>) -> Vec<PyDevice> {
    py.detach(|| {
        let found = packrt::device::kinds().into_iter().flat_map(packrt::device::list);
        found.flatten().map(PyDevice).collect()
    })
}
