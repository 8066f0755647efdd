//! Streams, and the ordering of our work against that of other libraries.

use std::cell::RefCell;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use packrt::dlpack_rs::ffi::{DLDevice, DLPackCurrentWorkStream};
use packrt::{Device, DeviceKind, Stream};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::{DeviceLike, PyDevice};
use crate::error::OrRaise;

/// A queue of device work that runs in order.
///
/// Calls and copies use the thread's current stream; `with stream:` makes this one current.
#[pyclass(name = "Stream", module = "packrt", frozen, eq)]
#[derive(PartialEq)]
pub struct PyStream(Option<Arc<Stream>>);

thread_local! {
    /// For each open `with` block, its stream and the one that it displaced.
    static ENTERED: RefCell<Vec<(Arc<Stream>, Stream)>> = const { RefCell::new(Vec::new()) };
}

impl PyStream {
    fn of(py: Python<'_>, make: impl FnOnce() -> packrt::Result<Stream> + Send) -> PyResult<Self> {
        Ok(Self(Some(Arc::new(py.detach(make).or_raise(py)?))))
    }

    fn stream(&self) -> &Arc<Stream> {
        self.0.as_ref().expect("only `drop` takes the stream")
    }
}

impl Drop for PyStream {
    fn drop(&mut self) {
        // The last handle waits for the stream's work.
        let stream = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(stream)));
    }
}

#[pymethods]
impl PyStream {
    #[new]
    fn new(py: Python<'_>, device: DeviceLike) -> PyResult<Self> {
        Self::of(py, || Stream::new(device.0))
    }

    /// The stream that this thread uses on `device`.
    #[staticmethod]
    fn current(py: Python<'_>, device: DeviceLike) -> PyResult<Self> {
        Self::of(py, || Stream::current(device.0))
    }

    /// The stream's device.
    #[getter]
    fn device(&self) -> PyDevice {
        PyDevice(self.stream().device())
    }

    /// The driver's handle, such as a `CUstream`, valid while this object lives. 0 on the CPU.
    #[getter]
    fn native_handle(&self, py: Python<'_>) -> usize {
        remember(py, self.stream());
        self.stream().native_handle().expose_provenance()
    }

    /// Make later work on this stream wait for what `other` has been given so far.
    fn wait_stream(&self, py: Python<'_>, other: &Self) -> PyResult<()> {
        py.detach(|| self.stream().wait(&other.stream().record()?)).or_raise(py)
    }

    /// Wait for the work that the stream has been given so far.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.stream().synchronize()).or_raise(py)
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let (py, stream) = (this.py(), this.get().stream());
        let displaced = py.detach(|| stream.make_current()).or_raise(py)?;
        ENTERED.with_borrow_mut(|entered| entered.push((stream.clone(), displaced)));
        Ok(this)
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let block = ENTERED.with_borrow_mut(|entered| {
            let position = entered.iter().rposition(|(stream, _)| stream == self.stream())?;
            Some(entered.remove(position))
        });
        let unopened = || PyRuntimeError::new_err("this thread has not entered the stream");
        let ((_, displaced), py) = (block.ok_or_else(unopened)?, exception.py());
        py.detach(move || displaced.make_current().map(drop)).or_raise(py)
    }

    fn __repr__(&self) -> String {
        format!("<packrt.Stream on {}>", self.stream().device())
    }
}

/// Adopt another library's stream, for use in a `with` statement.
///
/// `stream` is the driver's handle, such as `torch.cuda.current_stream().cuda_stream`. It cannot
/// be checked, and must stay valid for as long as the result lives.
#[pyfunction]
pub fn use_raw_stream(py: Python<'_>, device: DeviceLike, stream: usize) -> PyResult<PyStream> {
    // SAFETY: the docstring has the user pass a driver's stream that outlives the result.
    let adopted = PyStream::of(py, || unsafe {
        Stream::from_native(device.0, ptr::with_exposed_provenance_mut(stream))
    })?;
    remember(py, adopted.stream());
    Ok(adopted)
}

/// The streams whose handles Python code may know. Taking the lock only under the GIL keeps it
/// free at a fork.
fn published(_: Python<'_>) -> MutexGuard<'static, Vec<(Device, usize, Weak<Stream>)>> {
    static STREAMS: Mutex<Vec<(Device, usize, Weak<Stream>)>> = Mutex::new(Vec::new());
    STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remember(py: Python<'_>, stream: &Arc<Stream>) {
    let entry = (stream.device(), number_of(stream), Arc::downgrade(stream));
    let mut streams = published(py);
    streams.retain(|(.., other)| other.strong_count() > 0 && !other.ptr_eq(&entry.2));
    streams.push(entry);
}

/// The array API's number for the driver's default stream, on the devices where it has one.
pub fn default_number(device: Device) -> Option<usize> {
    match device.kind() {
        DeviceKind::CUDA => Some(1),
        DeviceKind::ROCM => Some(0),
        _ => None,
    }
}

/// The array API's number for a driver's handle.
pub fn number_for(device: Device, handle: usize) -> usize {
    if handle == 0 { default_number(device).unwrap_or(0) } else { handle }
}

fn number_of(stream: &Stream) -> usize {
    number_for(stream.device(), stream.native_handle().expose_provenance())
}

pub fn current_number(py: Python<'_>, device: Device) -> PyResult<usize> {
    py.detach(|| Stream::current(device).map(|stream| number_of(&stream))).or_raise(py)
}

/// How the last library that lent a GPU array names its current stream. It is set under the GIL.
static LENDERS_STREAM: Mutex<DLPackCurrentWorkStream> = Mutex::new(None);

/// Asks a library for its current stream, and remembers how.
pub fn ask(
    py: Python<'_>,
    query: DLPackCurrentWorkStream,
    device: Device,
) -> PyResult<Option<usize>> {
    let Some(function) = query else { return Ok(None) };
    *LENDERS_STREAM.lock().unwrap_or_else(PoisonError::into_inner) = query;
    let (DLDevice { device_type, device_id }, mut handle) = (device.into(), ptr::null_mut());
    // SAFETY: an exchange table lasts for good, the GIL is held, and the result has a place.
    match unsafe { function(device_type, device_id, &raw mut handle) } {
        0 => Ok(Some(number_for(device, handle.expose_provenance()))),
        _ => Err(PyErr::fetch(py)),
    }
}

/// # Safety
/// The device is a CUDA or ROCm one, and `number` is a stream of it that outlives the result.
pub unsafe fn adopt(device: Device, number: usize) -> packrt::Result<Stream> {
    // SAFETY: on these devices the array API's numbers are the drivers' handles.
    unsafe { Stream::from_native(device, ptr::with_exposed_provenance_mut(number)) }
}

/// The stream with this number, if it is certain to be alive. Any other number is never followed.
pub fn find(py: Python<'_>, device: Device, number: usize) -> Option<Stream> {
    let known = published(py)
        .iter()
        .filter(|entry| (entry.0, entry.1) == (device, number))
        .find_map(|(.., stream)| stream.upgrade());
    if let Some(known) = known {
        return Some(Stream::clone(&known));
    }
    let is_default = number == default_number(device)?;
    let query = *LENDERS_STREAM.lock().unwrap_or_else(PoisonError::into_inner);
    let is_alive =
        is_default || ask(py, query, device).is_ok_and(|current| current == Some(number));
    // SAFETY: a default stream always exists, and a library keeps the one that it is working on.
    is_alive.then(|| unsafe { adopt(device, number) }.ok())?
}

/// Makes `consumer`'s later work wait for `producer`'s. A capture cannot be ordered against anything.
pub fn order(producer: &Stream, consumer: &Stream) -> packrt::Result<()> {
    if producer == consumer || producer.is_capturing() || consumer.is_capturing() {
        return Ok(());
    }
    consumer.wait(&producer.record()?)
}

/// Orders later work on the stream `consumer` after the current stream's.
///
/// The host waits instead if that stream is unknown.
pub fn hand_over(py: Python<'_>, device: Device, consumer: Option<usize>) -> PyResult<()> {
    let consumer = consumer.and_then(|number| find(py, device, number));
    py.detach(move || {
        let current = Stream::current(device)?;
        consumer.map_or_else(|| current.synchronize(), |consumer| order(&current, &consumer))
    })
    .or_raise(py)
}
