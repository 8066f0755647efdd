//! What a module hands to a [`Model`](crate::Model) to have it run.

use crate::base::{DataType, Device, Result, fail};
use crate::function::Function;
use crate::weights::Weights;

/// One way of running models, such as the Relax VM or the graph executor, prepared for a device.
///
/// [`ModuleKind::executor`](crate::ModuleKind::executor) makes one, and a [`Model`](crate::Model)
/// asks each of the other methods once. Methods that are added later will have defaults.
pub trait Executor: Send + Sync + 'static {
    /// The device that the functions really run on.
    fn device(&self) -> Device;

    /// The model's functions by name. Threads may call one at the same time, and it may outlive `self`.
    fn functions(&self) -> Vec<(String, Function, Signature)>;

    /// The same model with the parameters that `weights` has values for bound to them.
    ///
    /// # Errors
    /// If the weights do not fit, and by default.
    fn with_weights(&self, weights: &Weights) -> Result<Box<dyn Executor>> {
        fail!(UNSUPPORTED, "this model takes no weights, and got {}", weights.len())
    }

    /// The names that [`with_weights`](Self::with_weights) skipped when it made this executor.
    fn unused_weights(&self) -> Vec<String> {
        Vec::new()
    }

    /// What the user should be told, though the model runs.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

/// One input or output of a model's function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The name that the compiler recorded.
    pub name: String,
    /// The shape, which only graphs record.
    pub shape: Option<Vec<usize>>,
    /// The type, which only graphs record.
    pub dtype: Option<DataType>,
    /// Where the function wants the tensor, if that is not the model's own device.
    pub device: Option<Device>,
}

/// What a model's file says about one of its functions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The parameters in order, apart from weights that are already bound.
    pub inputs: Vec<Port>,
    /// The results in order. Relax programs record none.
    pub outputs: Vec<Port>,
}

impl Port {
    /// A port of unknown shape and type.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), shape: None, dtype: None, device: None }
    }
}

impl Signature {
    /// A function with these parameters and results.
    pub fn new(inputs: Vec<Port>, outputs: Vec<Port>) -> Self {
        Self { inputs, outputs }
    }
}
