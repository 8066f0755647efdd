//! What a client holds by number, and the conversions between its values and the runtime's.
//!
//! A handle is never an address, so a wrong one is an error.

use std::collections::HashMap;

use packrt::{DataType, Error, ErrorKind, Result, Stream, Tensor, Value, ValueKind};

use crate::wire::{Dialect, Item, Kind, RawDataType, TensorView, invalid, result_number};

#[derive(Default)]
pub(crate) struct Handles {
    values: HashMap<u64, Value>,
    streams: HashMap<u64, Stream>,
    last: u64,
}

fn unknown(what: &str, handle: u64) -> Error {
    Error::new(ErrorKind::KEY, format!("no {what} of this session has the handle {handle}"))
}

pub(crate) fn dtype([code, bits, low, high]: RawDataType, dialect: Dialect) -> Result<DataType> {
    let new = if dialect == Dialect::Classic { DataType::from_classic } else { DataType::new };
    new(code, bits, u16::from_le_bytes([low, high]))
}

impl Handles {
    fn next(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    pub(crate) fn hold(&mut self, value: Value) -> u64 {
        let handle = self.next();
        self.values.insert(handle, value);
        handle
    }

    pub(crate) fn get(&self, handle: u64) -> Result<&Value> {
        self.values.get(&handle).ok_or_else(|| unknown("object", handle))
    }

    pub(crate) fn release(&mut self, handle: u64) {
        self.values.remove(&handle);
        self.streams.remove(&handle);
    }

    pub(crate) fn hold_stream(&mut self, stream: Stream) -> u64 {
        let handle = self.next();
        self.streams.insert(handle, stream);
        handle
    }

    pub(crate) fn stream(&self, handle: u64) -> Result<&Stream> {
        self.streams.get(&handle).ok_or_else(|| unknown("stream", handle))
    }

    pub(crate) fn handle_of(&self, stream: &Stream) -> Option<u64> {
        self.streams.iter().find(|(_, held)| *held == stream).map(|(handle, _)| *handle)
    }

    /// A view of the memory that `view` refers to, from its offset on.
    pub(crate) fn view(
        &self,
        view: &TensorView,
        shape: &[usize],
        dtype: DataType,
    ) -> Result<Tensor> {
        if view.data == 0 && shape.contains(&0) {
            return Tensor::empty(shape, dtype, view.device);
        }
        let memory: Tensor = self.get(view.data)?.get()?;
        if memory.device() != view.device {
            return Err(invalid(format!(
                "expected memory on {}, got some on {}",
                view.device,
                memory.device()
            )));
        }
        memory.view(shape, dtype, view.byte_offset)
    }

    pub(crate) fn tensor(&self, view: &TensorView, dialect: Dialect) -> Result<Tensor> {
        self.view(view, &view.shape, dtype(view.dtype, dialect)?)
    }

    pub(crate) fn value(&self, item: &Item<'_>, dialect: Dialect) -> Result<Value> {
        match *item {
            Item::None | Item::Pointer(0) => Ok(Value::NONE),
            Item::Int(number) => Value::new(number),
            Item::Bool(flag) => Value::new(flag),
            Item::Float(number) => Value::new(number),
            // SAFETY: whoever runs the server trusts its clients with native code.
            Item::Pointer(address) => Ok(unsafe {
                Value::from_pointer(std::ptr::with_exposed_provenance_mut(address as usize))
            }),
            Item::DataType(raw) => Value::new(dtype(raw, dialect)?),
            Item::Device(device) => Value::new(device),
            Item::Text(text) => str::from_utf8(text).map_or_else(|_| Value::new(text), Value::new),
            Item::Bytes(bytes) => Value::new(bytes),
            Item::Tensor(ref view) => self.tensor(view, dialect).map(Value::from),
            Item::Object(handle) => self.get(handle).cloned(),
        }
    }

    /// The answer to a call: what the result is, the result, and for a tensor also its handle.
    pub(crate) fn result<'a>(
        &mut self,
        value: &'a Value,
        dialect: Dialect,
    ) -> Result<Vec<Item<'a>>> {
        let announce = |kind| Item::Int(result_number(kind, dialect).into());
        if let Some(item) = plain(value, dialect)? {
            return Ok(vec![announce(item.kind()), item]);
        }
        let kind = match value.kind() {
            ValueKind::Function => Kind::Function,
            ValueKind::Module => Kind::Module,
            ValueKind::Tensor => {
                let tensor: Tensor = value.get()?;
                let tensor = if tensor.is_contiguous() {
                    tensor
                } else {
                    tensor.copy_to(tensor.device())?
                };
                let (device, shape, dtype) =
                    (tensor.device(), tensor.shape().to_vec(), raw_dtype(tensor.dtype(), dialect));
                let data = self.hold(tensor.into());
                let view = TensorView { data, device, dtype, shape, byte_offset: 0 };
                return Ok(vec![announce(Kind::Tensor), Item::Tensor(view), Item::Pointer(data)]);
            }
            _ => Kind::Object,
        };
        Ok(vec![announce(kind), Item::Pointer(self.hold(value.clone()))])
    }
}

fn raw_dtype(dtype: DataType, dialect: Dialect) -> RawDataType {
    let own = (dtype.code(), dtype.bits(), dtype.lanes());
    let (code, bits, lanes) = if dialect == Dialect::Classic { dtype.to_classic() } else { own };
    let [low, high] = lanes.to_le_bytes();
    [code, bits, low, high]
}

/// A value that travels whole, and needs no handle.
pub(crate) fn plain(value: &Value, dialect: Dialect) -> Result<Option<Item<'_>>> {
    Ok(Some(match value.kind() {
        ValueKind::None => Item::None,
        // Only the last classic releases know bool.
        ValueKind::Bool if dialect == Dialect::Ffi => Item::Bool(value.get()?),
        ValueKind::Int | ValueKind::Bool => Item::Int(value.get()?),
        ValueKind::Float => Item::Float(value.get()?),
        ValueKind::Pointer => {
            Item::Pointer(value.get::<*mut std::ffi::c_void>()?.expose_provenance() as u64)
        }
        ValueKind::DataType => Item::DataType(raw_dtype(value.get()?, dialect)),
        ValueKind::Device => Item::Device(value.get()?),
        ValueKind::String => Item::Text(value.get()?),
        ValueKind::Bytes => Item::Bytes(value.get()?),
        _ => return Ok(None),
    }))
}
