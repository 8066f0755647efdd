//! What `packrt-compile` records about a program: its ports, and the machine that it needs.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::base::{Context, DeviceKind, Result, cpu, ensure, error, json};
use crate::module::sealed::DESCRIPTION_OPENING;
use crate::module::{Axis, Port, Signature};
use crate::object::Value;

const VERSION: u32 = 1;

pub(super) struct Description {
    pub(super) device: DeviceKind,
    pub(super) functions: BTreeMap<String, Signature>,
    /// The functions that only enqueue work on the device, and never wait for it.
    pub(super) replayed: Vec<String>,
}

#[derive(Deserialize)]
struct Metadata<T> {
    packrt: T,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Deserialize)]
struct Stored {
    device: String,
    cpu_features: Vec<String>,
    axes: BTreeMap<String, Bounds>,
    functions: BTreeMap<String, StoredFunction>,
    #[serde(default)]
    replayed: Vec<String>,
}

#[derive(Deserialize)]
struct Bounds {
    min: usize,
    max: Option<usize>,
}

#[derive(Deserialize)]
struct StoredFunction {
    inputs: Vec<StoredPort>,
    outputs: Vec<StoredPort>,
}

#[derive(Deserialize)]
struct StoredPort {
    name: String,
    dtype: String,
    shape: Vec<Option<Extent>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Extent {
    Fixed(usize),
    Named(String),
}

impl Description {
    /// Reads it without running anything, since the code may be for another processor.
    pub(super) fn among(constants: &[Value]) -> Result<Option<Self>> {
        let mut texts = constants.iter().filter_map(|constant| constant.view().text_bytes());
        let Some(text) = texts.find(|text| text.starts_with(DESCRIPTION_OPENING)) else {
            return Ok(None);
        };
        let stored = parse(text).context(|| "the library's description")?;
        let lacking = stored.cpu_features.iter().filter(|name| cpu::has(name) == Some(false));
        let lacking: Vec<_> = lacking.map(String::as_str).collect();
        ensure!(
            lacking.is_empty(),
            UNSUPPORTED,
            "the library needs instructions that this CPU lacks ({}); compile it again on this machine, or with a lower --target",
            lacking.join(", ")
        );
        let ports = |ports: &[StoredPort]| {
            ports.iter().map(|port| stored.port(port)).collect::<Result<_>>()
        };
        let functions = stored.functions.iter().map(|(name, function)| {
            Ok((name.clone(), Signature::new(ports(&function.inputs)?, ports(&function.outputs)?)))
        });
        Ok(Some(Self {
            device: stored.device.parse()?,
            functions: functions.collect::<Result<_>>()?,
            replayed: stored.replayed,
        }))
    }
}

fn parse(text: &[u8]) -> Result<Stored> {
    let version = json::parse::<Metadata<Versioned>>(text)?.packrt.version;
    ensure!(
        version == VERSION,
        UNSUPPORTED,
        "expected version {VERSION}, got {version}; use a newer packrt"
    );
    Ok(json::parse::<Metadata<Stored>>(text)?.packrt)
}

impl Stored {
    fn port(&self, port: &StoredPort) -> Result<Port> {
        let axis = |extent: &Option<Extent>| match extent {
            None => Ok(Axis { name: None, min: 0, max: None }),
            Some(Extent::Fixed(size)) => Ok(Axis::fixed(*size)),
            Some(Extent::Named(name)) => {
                let bounds = self.axes.get(name);
                let Bounds { min, max } = *bounds
                    .ok_or_else(|| error!(VALUE, "the description lacks the axis `{name}`"))?;
                Ok(Axis { name: Some(name.clone()), min, max })
            }
        };
        let axes = port.shape.iter().map(axis).collect::<Result<Vec<_>>>()?;
        Ok(Port { dtype: Some(port.dtype.parse()?), axes: Some(axes), ..Port::new(&port.name) })
    }
}
