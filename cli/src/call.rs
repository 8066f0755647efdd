//! From command-line options to a function and its arguments.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use packrt::{
    Device, ErrorKind, Function, Model, Port, Result, Signature, Tensor, Value, Weights, npy,
};

use crate::argument::Argument;
use crate::invalid;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    library: crate::library::Options,
    /// The function to call
    #[arg(long, value_name = "NAME", default_value = "main")]
    function: String,
    /// The device: cpu, or a kind and a number such as vulkan:0 [default: the one compiled for]
    #[arg(long, value_name = "DEVICE")]
    device: Option<Device>,
    /// Weights: a .params, safetensors or .npz file, an index of shards, or a folder with one of those
    #[arg(long, value_name = "FILE_OR_DIR")]
    params: Option<PathBuf>,
    /// The JSON of a classic graph that was saved as three files
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
    /// The function's arguments
    ///
    /// Each is one of: x.npy; x.npy:DTYPE (the same bits as that type); x.npz (all its arrays);
    /// x.npz:NAME; an integer or a float; true or false; out:DTYPE:3x4 (a zeroed output; out:DTYPE: has
    /// no axes); params (the weights as one tuple); or params:NAME,NAME,... (the same, in that order).
    /// NAME=ARG gives a model's input by its name.
    #[arg(value_name = "ARG")]
    arguments: Vec<OsString>,
}

pub struct Loaded {
    function: Function,
    /// Its parameters, if it is a model's.
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Where it really runs.
    device: Device,
    /// `None` if there are none, or the model has them already.
    weights: Option<Weights>,
}

pub struct Call {
    function: Function,
    pub arguments: Vec<Value>,
    /// The `out:` arguments.
    pub outputs: Vec<Tensor>,
    /// The `.npy` files that were read.
    pub files: Vec<PathBuf>,
    pub device: Device,
    pub input_ports: Vec<Port>,
    pub output_ports: Vec<Port>,
}

/// The kinds of module that hold a model.
const MODELS: [&str; 5] = [
    "relax.VMExecutable",
    "relax.Executable",
    "VMExecutable",
    "GraphExecutorFactory",
    "AotExecutorFactory",
];

/// Stops past any size that the runtime accepts, as the file may be endless.
fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(257 << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Options {
    pub fn load(&self) -> Result<Loaded> {
        let module = self.library.load()?;
        let device = self.device.unwrap_or_else(|| module.usual_device());
        device.info()?;
        let weights = self.params.as_ref().map(Weights::load).transpose()?;
        let holds_model = module.tree().iter().any(|part| MODELS.contains(&part.kind()));
        let model = match &self.graph {
            Some(path) => {
                let json = read_file(path);
                Some(
                    json.and_then(|json| Model::from_graph(&module, json, device))
                        .map_err(|error| error.context(path.display()))?,
                )
            }
            None => holds_model.then(|| Model::new(&module, device)).transpose()?,
        };
        let Some(mut model) = model else {
            return self.plain(module.function(&self.function)?, weights, device);
        };
        if let Err(missing) = model.signature(&self.function) {
            // A model's library exports its kernels too.
            return self.plain(
                module.function(&self.function).map_err(|_| missing)?,
                weights,
                device,
            );
        }
        let bound = weights
            .as_ref()
            .map(|weights| self.with_weights(&model, weights))
            .transpose()?
            .flatten();
        let weights = weights.filter(|_| bound.is_none());
        model = bound.unwrap_or(model);
        if !model.unused_weights().is_empty() {
            eprintln!(
                "packrt: the model does not use the weights {}",
                model.unused_weights().join(", ")
            );
        }
        let Signature { inputs, outputs, .. } = model.signature(&self.function)?.clone();
        Ok(Loaded {
            function: model.function(&self.function)?.into(),
            inputs,
            outputs,
            device: model.device(),
            weights,
        })
    }

    fn plain(
        &self,
        function: Function,
        weights: Option<Weights>,
        device: Device,
    ) -> Result<Loaded> {
        if weights.is_some() && self.weights_argument().is_none() {
            return invalid(
                "--params is unused: give `params` as the ARG in the weights' position",
            );
        }
        Ok(Loaded { function, inputs: Vec::new(), outputs: Vec::new(), device, weights })
    }

    /// The position of `params`, and whether it gives an order.
    fn weights_argument(&self) -> Option<(usize, bool)> {
        self.arguments.iter().enumerate().find_map(|(position, text)| match Argument::parse(text) {
            Ok(Argument::Weights(order)) => Some((position, order.is_some())),
            _ => None,
        })
    }

    /// The model with the weights bound, unless they are to be passed as the ARG says.
    fn with_weights(&self, model: &Model, weights: &Weights) -> Result<Option<Model>> {
        let (position, bound) = match (self.weights_argument(), || model.with_weights(weights)) {
            (None, bind) => return bind().map(Some),
            (Some((_, true)), _) => return Ok(None),
            (Some((position, _)), bind) => match bind() {
                Err(error) if error.kind() == ErrorKind::UNSUPPORTED => return Ok(None),
                bound => (position, bound?),
            },
        };
        let (all, free) = (parameters(model, &self.function)?, parameters(&bound, &self.function)?);
        let first_bound = all.iter().position(|name| !free.contains(name));
        let is_last = position + 1 == self.arguments.len() && first_bound == Some(free.len());
        Ok((first_bound == Some(position) || is_last).then_some(bound))
    }

    pub fn bind(&self, loaded: Loaded) -> Result<Call> {
        let Loaded { function, inputs, outputs, device, weights } = loaded;
        let ordered = crate::inputs::in_order(&self.arguments, &inputs)?;
        let (parameters, homes): (Vec<_>, Vec<_>) =
            inputs.iter().map(|port| (port.name.clone(), port.device)).unzip();
        let mut call = Call {
            function,
            arguments: Vec::new(),
            outputs: Vec::new(),
            files: Vec::new(),
            device,
            input_ports: inputs,
            output_ports: outputs,
        };
        let place = |tensor: Tensor, position: usize| match homes
            .get(position)
            .copied()
            .flatten()
            .unwrap_or(device)
        {
            home if home == tensor.device() => Ok(Value::from(tensor)),
            home => tensor.copy_to(home).map(Value::from),
        };
        let mut add = |text: &OsString| {
            let next = call.arguments.len();
            let values = match (Argument::parse(text)?, &weights) {
                (Argument::Scalar(value), _) => match call.input_ports.get(next) {
                    Some(Port { axes: Some(axes), dtype: Some(dtype), .. }) if axes.is_empty() => {
                        vec![place(crate::inputs::without_axes(&value, *dtype)?, next)?]
                    }
                    _ => vec![value],
                },
                (Argument::Input(path, dtype), _) => {
                    call.files.push(path.clone());
                    vec![place(npy::read(&mut BufReader::new(File::open(path)?), dtype)?, next)?]
                }
                (Argument::Archive(path, name), _) => {
                    let upcoming = parameters.get(next..).unwrap_or_default();
                    arrays(&Weights::load(path)?, name, upcoming)?
                        .into_iter()
                        .zip(next..)
                        .map(|(array, position)| place(array, position))
                        .collect::<Result<_>>()?
                }
                (Argument::Output(dtype, shape), _) => {
                    call.outputs.push(Tensor::zeros_of(shape, dtype, device)?);
                    vec![Value::new(call.outputs.last())?]
                }
                (Argument::Weights(None), Some(weights)) => {
                    weights.expect_order()?;
                    let weights = weights.to_device(device)?;
                    vec![Value::new(Vec::from_iter(weights.iter().map(|(_, it)| it.clone())))?]
                }
                (Argument::Weights(Some(order)), Some(weights)) => {
                    vec![Value::new(
                        named(weights, &order)?
                            .into_iter()
                            .map(|weight| place(weight, next))
                            .collect::<Result<Vec<_>>>()?,
                    )?]
                }
                (Argument::Weights(_), None) if self.params.is_some() => Vec::new(),
                (Argument::Weights(_), None) => return invalid("it needs --params"),
            };
            call.arguments.extend(values);
            Ok(())
        };
        for text in &ordered {
            add(text).map_err(|error| {
                error.context(format!("the argument `{}`", text.to_string_lossy().trim_start()))
            })?;
        }
        Ok(call)
    }
}

fn parameters(model: &Model, function: &str) -> Result<Vec<String>> {
    Ok(model.signature(function)?.inputs.iter().map(|port| port.name.clone()).collect())
}

fn named(file: &Weights, names: &[String]) -> Result<Vec<Tensor>> {
    let find = |name: &String| {
        let known = || file.iter().map(|(name, _)| name).take(16).collect::<Vec<_>>();
        file.get(name)
            .cloned()
            .map_or_else(|| invalid(format!("expected one of {:?}, got `{name}`", known())), Ok)
    };
    names.iter().map(find).collect()
}

/// An archive's arrays: the one that is named, those of the `upcoming` parameters, or all by number.
fn arrays(archive: &Weights, name: Option<String>, upcoming: &[String]) -> Result<Vec<Tensor>> {
    let parameters = upcoming
        .get(..archive.len())
        .filter(|names| names.iter().all(|name| archive.get(name).is_some()));
    match (name, parameters) {
        (Some(name), _) => named(archive, &[name]),
        (None, Some(parameters)) => named(archive, parameters),
        (None, None) if archive.expect_order().is_ok() => {
            Ok(archive.iter().map(|(_, tensor)| tensor.clone()).collect())
        }
        (None, None) => {
            let names: Vec<_> = archive.iter().map(|(name, _)| name).collect();
            invalid(format!(
                "the arrays {names:?} are neither numbered nor named like the parameters; give each as FILE.npz:NAME"
            ))
        }
    }
}

impl Call {
    pub fn invoke(&self) -> Result<Value> {
        self.function.call(self.arguments.as_slice())
    }
}
