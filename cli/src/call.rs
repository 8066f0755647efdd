//! From command-line options to a function and its arguments.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use packrt::{Device, Function, Model, Module, Result, Tensor, Value, Weights};

use crate::argument::Argument;
use crate::{invalid, npy};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A library that TVM exported
    #[arg(value_name = "LIB")]
    library: PathBuf,
    /// The function to call
    #[arg(long, value_name = "NAME", default_value = "main")]
    function: String,
    /// The device: cpu, or a kind and a number such as vulkan:0
    #[arg(long, value_name = "DEVICE", default_value = "cpu")]
    pub device: Device,
    /// Weights: a .params file, a safetensors file, or a tensor cache's folder
    #[arg(long, value_name = "FILE_OR_DIR")]
    params: Option<PathBuf>,
    /// The JSON of a classic graph that was saved as three files
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
    /// The function's arguments
    ///
    /// Each is one of: x.npy; x.npy:DTYPE (the same bits as that type); an integer or a float; true
    /// or false; out:DTYPE:3x4 (a zeroed output; out:DTYPE: has no axes); or params (the weights as
    /// one tuple, in natural name order).
    #[arg(value_name = "ARG")]
    arguments: Vec<OsString>,
}

pub struct Loaded {
    function: Function,
    weights: Option<Weights>,
}

pub struct Call {
    function: Function,
    arguments: Vec<Value>,
    /// The `out:` arguments.
    pub outputs: Vec<Tensor>,
}

const RELAX: &str = "relax.VMExecutable";
const GRAPH: &str = "GraphExecutorFactory";

/// Stops past any size that the runtime accepts, as the file may be endless.
fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(257 << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Options {
    pub fn load(&self) -> Result<Loaded> {
        self.device.info()?;
        // SAFETY: the user named this library, and the help says that it is trusted.
        let module = unsafe { Module::load(&self.library) }?;
        let weights = self
            .params
            .as_ref()
            .map(|path| Weights::load(path)?.to_device(self.device))
            .transpose()?;
        let holds = |kind| module.tree().iter().any(|part| part.kind() == kind);
        let model = match &self.graph {
            Some(path) => {
                let json = read_file(path);
                Some(
                    json.and_then(|json| Model::from_graph(&module, json, self.device))
                        .map_err(|error| error.context(path.display()))?,
                )
            }
            None => (holds(RELAX) || holds(GRAPH))
                .then(|| Model::new(&module, self.device))
                .transpose()?,
        };
        let is_graph = self.graph.is_some() || holds(GRAPH);
        let model = match (model, &weights) {
            (Some(graph), Some(weights)) if is_graph => Some(graph.with_weights(weights)?),
            (_, Some(_)) if !self.arguments.iter().any(|argument| argument == "params") => {
                return invalid(
                    "--params is unused: give `params` as the ARG in the weights' position",
                );
            }
            (model, _) => model,
        };
        let function = match model {
            Some(model) => {
                if !model.unused_weights().is_empty() {
                    eprintln!(
                        "packrt: the graph does not use the weights {}",
                        model.unused_weights().join(", ")
                    );
                }
                // A model's library exports its kernels too.
                model
                    .function(&self.function)
                    .or_else(|missing| module.function(&self.function).map_err(|_| missing))?
            }
            None => module.function(&self.function)?,
        };
        Ok(Loaded { function, weights })
    }

    pub fn bind(&self, loaded: Loaded) -> Result<Call> {
        let mut outputs = Vec::new();
        let mut build = |text: &OsString| match Argument::parse(text)? {
            Argument::Scalar(value) => Ok(value),
            Argument::Input(path, dtype) => {
                Ok(npy::read(&path, dtype)?.copy_to(self.device)?.into())
            }
            Argument::Output(dtype, shape) => {
                let output = Tensor::zeros_of(shape, dtype, self.device)?;
                outputs.push(output.clone());
                Ok(output.into())
            }
            Argument::Weights => loaded
                .weights
                .as_ref()
                .map_or_else(|| invalid("it needs --params"), |weights| Ok(weights.to_tuple())),
        };
        let arguments = self.arguments.iter().map(|text| {
            build(text).map_err(|error| {
                error.context(format!("the argument `{}`", text.to_string_lossy().trim_start()))
            })
        });
        Ok(Call {
            function: loaded.function,
            arguments: arguments.collect::<Result<_>>()?,
            outputs,
        })
    }
}

impl Call {
    pub fn invoke(&self) -> Result<Value> {
        self.function.call(self.arguments.as_slice())
    }
}
