//! What a module hands to a [`Model`](crate::Model) to have it run.

use std::borrow::Cow;
use std::fmt;

use crate::base::{DataType, Device, FastSet, Result, ensure, fail};
use crate::function::Function;
use crate::function::holdings::Holdings;
use crate::object::{Value, ValueRef};
use crate::tensor::Tensor;
use crate::weights::Weights;

/// One way of running models, such as the Relax VM or the graph executor, prepared for a device.
///
/// [`ModuleKind::executor`](crate::ModuleKind::executor) makes one, and a [`Model`](crate::Model)
/// asks for its functions once. Methods that are added later will have defaults.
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

    /// Calls one of its [`functions`](Self::functions), and may write results to `outputs`, which
    /// has the caller's tensors by position. Results that come back elsewhere are copied to them.
    ///
    /// # Errors
    /// Those of the function.
    fn call_into(
        &self,
        function: &Function,
        args: &[ValueRef<'_>],
        outputs: &[Option<&Tensor>],
    ) -> Result<Value> {
        let _ = outputs;
        function.call_packed(args)
    }

    /// The size of its constants and bound weights.
    fn weight_bytes(&self) -> usize {
        0
    }

    /// The names that [`with_weights`](Self::with_weights) skipped when it made this executor.
    fn unused_weights(&self) -> Vec<String> {
        Vec::new()
    }

    /// What the user should be told, though the model runs.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Lists the functions that one of packrt's own executors keeps alive.
    #[doc(hidden)]
    fn declare(&self, _: &mut Holdings) {}
}

/// One input or output of a model's function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The name that the compiler recorded.
    pub name: String,
    /// Each axis, which graphs and libraries from `packrt-compile` record.
    pub axes: Option<Vec<Axis>>,
    /// The type, likewise.
    pub dtype: Option<DataType>,
    /// Where the function wants the tensor, if that is not the model's own device.
    pub device: Option<Device>,
}

/// One axis of a [`Port`]. In a call, axes of the same name have the same size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Axis {
    /// `None` if the size is fixed, or is a result's that the model works out.
    pub name: Option<String>,
    /// The least size.
    pub min: usize,
    /// The greatest size, if the library states one. A table in the model may set a lower one.
    pub max: Option<usize>,
}

impl Axis {
    /// An axis of this size in every call.
    pub fn fixed(size: usize) -> Self {
        Self { name: None, min: size, max: Some(size) }
    }

    /// The size, if it is fixed.
    pub fn size(&self) -> Option<usize> {
        self.max.filter(|max| *max == self.min)
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, min) = (self.name.as_deref().unwrap_or("?"), self.min);
        match self.max {
            Some(max) if max == min => write!(f, "{max}"),
            Some(max) => write!(f, "{name}={min}:{max}"),
            None if min > 1 => write!(f, "{name}={min}:"),
            None => f.write_str(name),
        }
    }
}

/// What a model's file says about one of its functions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The parameters in order, apart from weights that are already bound.
    pub inputs: Vec<Port>,
    /// The results in order. Of Relax programs, only those from `packrt-compile` record them.
    pub outputs: Vec<Port>,
}

impl Port {
    /// A port of unknown shape and type.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), axes: None, dtype: None, device: None }
    }

    /// The type and shape as text, such as `int64[batch, 128]`, if both are recorded.
    pub fn type_name(&self) -> Option<String> {
        let extents: Vec<_> = self.axes.as_ref()?.iter().map(Axis::to_string).collect();
        Some(format!("{}[{}]", self.dtype?, extents.join(", ")))
    }
}

impl Signature {
    /// A function with these parameters and results.
    pub fn new(inputs: Vec<Port>, outputs: Vec<Port>) -> Self {
        Self { inputs, outputs }
    }

    /// The names of `count` results. Those that are not recorded are `0`, `1` and so on.
    ///
    /// # Errors
    /// If several have one name.
    pub fn output_names(&self, count: usize) -> Result<Vec<Cow<'_, str>>> {
        let names: Vec<_> = (0..count).map(|at| self.output_name(at)).collect();
        let is_clear = count < 2 || FastSet::from_iter(&names).len() == count;
        ensure!(
            is_clear,
            VALUE,
            "several of the outputs {names:?} have one name; take them by position"
        );
        Ok(names)
    }

    pub(crate) fn output_name(&self, at: usize) -> Cow<'_, str> {
        self.outputs.get(at).map_or_else(|| at.to_string().into(), |port| port.name.as_str().into())
    }
}
