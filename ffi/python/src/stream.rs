//! Streams, and the ordering of our work against that of other libraries.

use std::cell::RefCell;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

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

/// The stream with this number, if it is certain to be alive. Any other number is never followed.
fn find(py: Python<'_>, device: Device, number: usize) -> Option<Arc<Stream>> {
    let known = published(py)
        .iter()
        .filter(|entry| (entry.0, entry.1) == (device, number))
        .find_map(|(.., stream)| stream.upgrade());
    if known.is_some() || default_number(device) != Some(number) {
        return known;
    }
    // SAFETY: null names the default stream, which is always valid.
    let adopt = || unsafe { Stream::from_native(device, ptr::null_mut()) };
    let default = Arc::new(py.detach(adopt).ok()?);
    remember(py, &default);
    // Dropping it would make the host wait.
    std::mem::forget(default.clone());
    Some(default)
}

/// Orders later work on the stream `consumer` after the current stream's.
///
/// The host waits instead if that stream is unknown.
pub fn hand_over(py: Python<'_>, device: Device, consumer: Option<usize>) -> PyResult<()> {
    if consumer.is_some() && consumer == Some(current_number(py, device)?) {
        return Ok(());
    }
    let consumer = consumer.and_then(|number| find(py, device, number));
    py.detach(move || {
        let current = Stream::current(device)?;
        match consumer {
            Some(consumer) => consumer.wait(&current.record()?),
            None => current.synchronize(),
        }
    })
    .or_raise(py)
}

/// Orders the current stream's later work after that of `producer`, if that stream is known.
pub fn take_over(py: Python<'_>, device: Device, producer: usize) -> PyResult<bool> {
    if producer == current_number(py, device)? {
        return Ok(true);
    }
    let Some(producer) = find(py, device, producer) else { return Ok(false) };
    py.detach(move || Stream::current(device)?.wait(&producer.record()?)).or_raise(py)?;
    Ok(true)
}

/// The streams of the libraries that lent device arrays to a call; `None` where one did not say.
#[derive(Default)]
pub struct Lenders(Vec<(Device, Option<usize>)>);

impl Lenders {
    pub fn add(&mut self, device: Device, stream: Option<usize>) {
        if !self.0.contains(&(device, stream)) {
            self.0.push((device, stream));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes sure that whatever the lenders do next sees the call's results.
    pub fn hand_back(self, py: Python<'_>) -> PyResult<()> {
        self.0.iter().try_for_each(|&(device, stream)| hand_over(py, device, stream))
    }
}
