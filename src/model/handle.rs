use std::fmt;
use std::sync::Arc;

use super::graph::{Factory, Graph, GraphModel};
use super::relax::{Executable, Vm};
use crate::base::{Context, DataType, Device, FastMap, Result, ensure, error, fail};
use crate::function::{Arguments, Function};
use crate::module::{Module, no_such_function};
use crate::object::{Argument, FromValue};
use crate::weights::Weights;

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

/// A compiled model that is ready to run on a device.
///
/// Calls take `&self` and have frames of their own, so threads share one copy of the weights.
/// Clones share everything.
///
/// Host tensors are copied to the model's device for the call. Results stay on that device, and
/// on a GPU they are ordered on the calling thread's current [`Stream`](crate::Stream).
///
/// A graph has one function, `main`. It returns a tensor, or a tuple if it has several outputs.
/// Pass a tensor for each output after the inputs to have the results written there instead.
#[derive(Clone)]
pub struct Model(Arc<Inner>);

struct Inner {
    device: Device,
    functions: FastMap<String, (Function, Signature)>,
    graph: Option<GraphModel>,
}

impl Model {
    /// Prepares the Relax program or the graph that a library embeds.
    ///
    /// # Errors
    /// If the module holds no model, the device is absent or short of memory, or the model calls
    /// functions that do not exist. The message names them all.
    pub fn new(module: &Module, device: Device) -> Result<Self> {
        let _span = tracing::info_span!("prepare", %device).entered();
        let prepare = || {
            device.info()?;
            for part in module.tree() {
                if part.downcast::<Executable>().is_some() {
                    return Ok(Self(Arc::new(Inner {
                        device,
                        functions: Vm::link(&part, &[device])?.entry_points(),
                        graph: None,
                    })));
                } else if let Some(factory) = part.downcast::<Factory>() {
                    return Ok(Self::of_graph(factory.instantiate(&part, &[device])?, device));
                }
            }
            fail!(
                VALUE,
                "expected a Relax program or a graph, got a {} module of plain functions",
                module.kind()
            )
        };
        prepare().context(|| "preparing the model")
    }

    /// Prepares a graph that was saved as three files: a library, this JSON, and weights, which
    /// [`with_weights`](Self::with_weights) then binds.
    ///
    /// # Errors
    /// If the graph is invalid, the library lacks its functions, or the device is absent.
    pub fn from_graph(library: &Module, json: impl AsRef<[u8]>, device: Device) -> Result<Self> {
        let _span = tracing::info_span!("prepare", %device).entered();
        let model = Graph::parse(json.as_ref())
            .and_then(|graph| GraphModel::link(Arc::new(graph), library, &[device]));
        Ok(Self::of_graph(model.context(|| "preparing the graph")?, device))
    }

    fn of_graph(graph: GraphModel, device: Device) -> Self {
        let functions =
            [("main".to_owned(), (graph.function(), graph.signature()))].into_iter().collect();
        Self(Arc::new(Inner { device, functions, graph: Some(graph) }))
    }

    /// This graph with its inputs of the same names bound to `weights`, which it shares.
    ///
    /// Other names are skipped, and listed by [`unused_weights`](Self::unused_weights).
    ///
    /// # Errors
    /// If a weight has the wrong shape or type, or this is a Relax program, which takes its weights
    /// as an argument: see [`Weights::to_tuple`].
    pub fn with_weights(&self, weights: &Weights) -> Result<Self> {
        let graph = self.0.graph.as_ref().ok_or_else(|| {
            error!(
                UNSUPPORTED,
                "binding weights: a Relax program takes them as one tuple, in each call"
            )
        })?;
        Ok(Self::of_graph(graph.with_weights(weights).context(|| "with_weights")?, self.0.device))
    }

    /// The names that the last [`with_weights`](Self::with_weights) skipped.
    pub fn unused_weights(&self) -> &[String] {
        self.0.graph.as_ref().map_or(&[], |graph| &graph.unused)
    }

    /// The device that the model runs on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Calls one of the model's functions with a tuple of arguments, and converts its result.
    ///
    /// # Errors
    /// If there is no such function, it rejects its arguments or fails, or its result is not an `R`.
    #[inline]
    pub fn call<R: for<'a> FromValue<'a>>(
        &self,
        function: &str,
        args: impl Arguments,
    ) -> Result<R> {
        self.entry(function)?.0.call(args)
    }

    /// Like [`call`](Self::call), with each input given by name, in any order.
    ///
    /// # Errors
    /// As for [`call`](Self::call), and if a name is unknown, repeated or left out.
    pub fn call_named<R: for<'a> FromValue<'a>>(
        &self,
        function: &str,
        args: &[(&str, impl Argument)],
    ) -> Result<R> {
        let (callee, signature) = self.entry(function)?;
        let names: Vec<_> = signature.inputs.iter().map(|port| port.name.as_str()).collect();
        let ordered: Vec<_> = names
            .iter()
            .filter_map(|name| args.iter().find(|(given, _)| given == name))
            .map(|(_, arg)| arg)
            .collect();
        let given: Vec<_> = args.iter().map(|(name, _)| name).collect();
        ensure!(
            ordered.len() == names.len() && given.len() == names.len(),
            KEY,
            "{function}: expected the inputs {names:?}, got {given:?}"
        );
        callee.call(ordered.as_slice())
    }

    /// One of the model's functions, which keeps the model alive.
    ///
    /// # Errors
    /// If there is none of that name.
    pub fn function(&self, name: &str) -> Result<Function> {
        Ok(self.entry(name)?.0.clone())
    }

    /// The inputs and outputs of one of the model's functions.
    ///
    /// # Errors
    /// If there is none of that name.
    pub fn signature(&self, function: &str) -> Result<&Signature> {
        Ok(&self.entry(function)?.1)
    }

    /// The names of the model's functions, in order.
    pub fn function_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.0.functions.keys().cloned().collect();
        names.sort_unstable();
        names
    }

    #[inline]
    fn entry(&self, name: &str) -> Result<&(Function, Signature)> {
        self.0
            .functions
            .get(name)
            .ok_or_else(|| no_such_function("the model", name, &self.function_names()))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("device", &self.0.device)
            .field("functions", &self.function_names())
            .finish()
    }
}
