use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::function::ModelFunction;
use super::graph::{Graph, GraphModel};
use super::resources::{ModelStats, Resources};
use crate::base::warn_user;
use crate::base::{Context, Device, OrderedMap, Result, error};
use crate::function::holdings::{Holdings, Holds};
use crate::function::{Arguments, Function};
use crate::module::{Executor, Module, Signature, no_such_function};
use crate::object::{Argument, FromValue};
use crate::parallel::OwnCrew;
use crate::tensor::Tensor;
use crate::weights::Weights;

/// A compiled model that is ready to run on a device.
///
/// Calls take `&self` and have frames of their own, so threads share one copy of the weights.
/// Clones share everything.
///
/// Host tensors are copied to the model's device for the call, and a Relax program's changes to them
/// are copied back. Results stay on that device, and on a GPU they are ordered on the calling
/// thread's current [`Stream`](crate::Stream).
///
/// A graph or an AOT model has one function, `main`. It returns a tensor, or a tuple if it has several outputs.
///
/// ```
/// # use packrt::{Device, Model, Module, Tensor};
/// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
/// // SAFETY: a compiled library is native code, and we trust this one.
/// let module = unsafe { Module::load("examples/assets/digits.so")? };
/// let model = Model::new(&module, Device::CPU)?;
///
/// // Three images of 8 by 8 pixels give ten probabilities and one answer each.
/// let images = Tensor::zeros::<f32>([3, 64], Device::CPU)?;
/// let (probabilities, answers): (Tensor, Tensor) = model.call("main", (&images,))?;
/// assert_eq!(probabilities.shape(), [3, 10]);
/// assert_eq!(answers.to_vec::<i64>()?.len(), 3);
/// # }
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone)]
pub struct Model(Arc<Inner>);

struct Inner {
    device: Device,
    functions: OrderedMap<String, Arc<Entry>>,
    unused_weights: Vec<String>,
    warnings: Vec<String>,
    executor: Arc<Box<dyn Executor>>,
    resources: Resources,
}

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) function: Function,
    pub(super) signature: Arc<Signature>,
}

impl Model {
    /// Prepares the model that a library embeds: a Relax or Relay program, a graph, an AOT model, or one of
    /// [a kind that you added](crate::ModuleKind).
    ///
    /// # Errors
    /// If the module holds no model, the device is absent or short of memory, or the model calls
    /// functions that do not exist. The message names them all.
    pub fn new(module: &Module, device: Device) -> Result<Self> {
        let _span = tracing::info_span!("prepare", %device).entered();
        let prepare = || {
            device.info()?;
            let found = module.tree().iter().find_map(|part| part.executor(device).transpose());
            found.unwrap_or_else(|| {
                Err(error!(
                    VALUE,
                    "expected a Relax program or a graph, got a {} module of plain functions",
                    module.kind()
                ))
            })
        };
        prepare()
            .map(|executor| Self::from_executor(executor, Resources::default()))
            .context(|| "preparing the model")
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
        Ok(Self::from_executor(
            Box::new(model.context(|| "preparing the graph")?),
            Resources::default(),
        ))
    }

    fn from_executor(executor: Box<dyn Executor>, resources: Resources) -> Self {
        let functions = executor.functions().into_iter().map(|(name, function, signature)| {
            (name.clone(), Arc::new(Entry { name, function, signature: signature.into() }))
        });
        let warnings = executor.warnings();
        warnings.iter().for_each(warn_user);
        Self(Arc::new(Inner {
            device: executor.device(),
            functions: functions.collect(),
            unused_weights: executor.unused_weights(),
            warnings,
            executor: executor.into(),
            resources,
        }))
    }

    fn with_resources(&self, resources: Resources) -> Self {
        let Inner { device, functions, unused_weights, warnings, executor, .. } = &*self.0;
        Self(Arc::new(Inner {
            device: *device,
            functions: functions.clone(),
            unused_weights: unused_weights.clone(),
            warnings: warnings.clone(),
            executor: executor.clone(),
            resources,
        }))
    }

    /// This model with threads of its own, the caller included, so that other models do not take them.
    ///
    /// With 1, each call stays on its caller's thread. The result shares the weights, and has new
    /// [`stats`](Self::stats).
    ///
    /// # Errors
    /// If `count` is zero or over 1,024.
    pub fn with_threads(&self, count: usize) -> Result<Self> {
        let mut resources = self.0.resources.afresh();
        resources.own_crew = Some(OwnCrew::new(count).context(|| "with_threads")?.into());
        Ok(self.with_resources(resources))
    }

    /// This model with a limit on the memory that its running calls hold together, on any device.
    ///
    /// A call that would pass it fails with [`OUT_OF_MEMORY`](crate::ErrorKind::OUT_OF_MEMORY). Weights
    /// and inputs do not count, nor do outputs once they are returned. The result shares the weights,
    /// and has new [`stats`](Self::stats).
    #[must_use]
    pub fn with_memory_limit(&self, bytes: usize) -> Self {
        let mut resources = self.0.resources.afresh();
        resources.account.limit = Some(bytes);
        self.with_resources(resources)
    }

    /// Its memory and its calls, with those of its clones.
    pub fn stats(&self) -> ModelStats {
        self.0.resources.stats(self.0.executor.weight_bytes())
    }

    /// This model with parameters bound to `weights`, so that calls leave them out.
    ///
    /// A parameter takes the weight of its name; in a Relax program, `fc1_weight` and `p_fc1_weight`
    /// also take `fc1.weight`. A program that takes its weights as one tuple gets them in the order
    /// of its `_metadata`, or else of their numbers; [`Weights::in_order`] gives them numbers.
    /// Weights that are left over are listed by [`unused_weights`](Self::unused_weights).
    ///
    /// Tensors are shared or copied as by [`Weights::frozen_on`], so no later edit reaches the model.
    ///
    /// ```
    /// # use packrt::{Device, Model, Module, Tensor, Weights};
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// # let module = unsafe { Module::load("tests/fixtures/modern/weights_by_name.so")? };
    /// # let pair = |value: f32| Tensor::from_slice(&[value; 2], [2]);
    /// // This model computes (x * fc1.weight + fc1.bias) * fc2.weight + fc2.bias.
    /// let weights = Weights::from_iter([
    ///     ("fc1.weight", pair(2.0)?),
    ///     ("fc1.bias", pair(3.0)?),
    ///     ("fc2.weight", pair(5.0)?),
    ///     ("fc2.bias", pair(7.0)?),
    /// ]);
    /// let model = Model::new(&module, Device::CPU)?.with_weights(&weights)?;
    /// let y: Tensor = model.call("main", (pair(1.0)?,))?;
    /// assert_eq!(y.to_vec::<f32>()?, [32.0, 32.0]);
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a graph's weight has the wrong shape or type, a tuple's weights are incomplete or in no
    /// known order, or a Relax program has no parameter for any of them.
    pub fn with_weights(&self, weights: &Weights) -> Result<Self> {
        let bound = self.0.executor.with_weights(weights).context(|| "with_weights")?;
        Ok(Self::from_executor(bound, self.0.resources.afresh()))
    }

    /// The names that the last [`with_weights`](Self::with_weights) skipped.
    pub fn unused_weights(&self) -> &[String] {
        &self.0.unused_weights
    }

    /// What may not be as the caller meant, such as a model that stays on the CPU.
    ///
    /// Each has also gone to `tracing`, or to standard error if the program has no subscriber.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// The device that the model runs on. A graph for the CPU stays there, whatever was asked for.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Short for [`function`](Self::function) and then [`ModelFunction::call`].
    ///
    /// # Errors
    /// If there is no such function, it rejects its arguments or fails, or its result is not an `R`.
    #[inline]
    pub fn call<R: for<'a> FromValue<'a>>(
        &self,
        function: &str,
        args: impl Arguments,
    ) -> Result<R> {
        self.call_entry(self.entry(function)?, args)
    }

    #[inline]
    pub(super) fn call_entry<R: for<'a> FromValue<'a>>(
        &self,
        entry: &Entry,
        args: impl Arguments,
    ) -> Result<R> {
        self.0.resources.account_for(|| entry.function.call(args))
    }

    /// Like [`call`](Self::call), with each input given by name, in any order.
    ///
    /// ```
    /// # use packrt::{Device, Model, Module, Tensor};
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// # let module = unsafe { Module::load("examples/assets/digits.so")? };
    /// # let model = Model::new(&module, Device::CPU)?;
    /// let images = Tensor::zeros::<f32>([1, 64], Device::CPU)?;
    /// let (probabilities, _): (Tensor, Tensor) = model.call_named("main", &[("x", &images)])?;
    /// assert_eq!(probabilities.shape(), [1, 10]);
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`call`](Self::call), and if a name is unknown, repeated or left out.
    pub fn call_named<R: for<'a> FromValue<'a>>(
        &self,
        function: &str,
        args: &[(&str, impl Argument)],
    ) -> Result<R> {
        self.function(function)?.call_named(args)
    }

    /// Calls `main` with its inputs by name, and gives its outputs by name.
    ///
    /// Outputs whose names the library does not record are called `0`, `1` and so on.
    ///
    /// ```
    /// # use packrt::{Device, Model, Module, Tensor};
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// # let module = unsafe { Module::load("tests/fixtures/modern/described.so")? };
    /// # let model = Model::new(&module, Device::CPU)?;
    /// let ids = Tensor::from_slice(&[4i64, 1], [1, 2])?;
    /// let weights = Tensor::from_slice(&[2.0f32], [1])?;
    /// let outputs = model.run(&[("input.1", &ids), ("weights", &weights)])?;
    /// assert_eq!(outputs["total"].to_vec::<f32>()?, [110.0]);
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`call_named`](Self::call_named), and if a result is not a tensor.
    pub fn run(&self, inputs: &[(&str, impl Argument)]) -> Result<BTreeMap<String, Tensor>> {
        let main = self.function("main")?;
        let outputs = main.run(inputs)?;
        let names = main.signature().output_names(outputs.len())?;
        Ok(names.into_iter().map(String::from).zip(outputs.tensors().iter().cloned()).collect())
    }

    /// One of the model's functions, which keeps the model alive.
    ///
    /// # Errors
    /// If there is none of that name.
    pub fn function(&self, name: &str) -> Result<ModelFunction> {
        Ok(ModelFunction { model: self.clone(), entry: self.entry(name)?.clone() })
    }

    /// The inputs and outputs of one of the model's functions.
    ///
    /// ```
    /// # use packrt::{DataType, Device, Model, Module};
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// # let module = unsafe { Module::load("tests/fixtures/modern/described.so")? };
    /// # let model = Model::new(&module, Device::CPU)?;
    /// let signature = model.signature("main")?;
    /// let ids = &signature.inputs[0];
    /// assert_eq!((ids.name.as_str(), ids.dtype), ("input.1", Some(DataType::I64)));
    /// assert_eq!(ids.type_name().as_deref(), Some("int64[batch, length=1:8]"));
    /// assert_eq!(signature.outputs[1].name, "total");
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is none of that name.
    pub fn signature(&self, function: &str) -> Result<&Signature> {
        Ok(&self.entry(function)?.signature)
    }

    /// The names of the model's functions, in order.
    pub fn function_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.0.functions.keys().cloned().collect();
        names.sort_unstable();
        names
    }

    #[inline]
    pub(super) fn resources(&self) -> &Resources {
        &self.0.resources
    }

    pub(super) fn executor(&self) -> &dyn Executor {
        &**self.0.executor
    }

    #[inline]
    fn entry(&self, name: &str) -> Result<&Arc<Entry>> {
        self.0
            .functions
            .get(name)
            .ok_or_else(|| no_such_function("the model", name, &self.function_names()))
    }
}

impl Holds for Model {
    fn declare(&self, held: &mut Holdings) {
        self.0.declare(held);
    }
}

impl Holds for Inner {
    fn declare(&self, held: &mut Holdings) {
        self.functions.values().for_each(|entry| entry.declare(held));
        Holds::declare(&self.executor, held);
    }
}

impl Holds for Box<dyn Executor> {
    fn declare(&self, held: &mut Holdings) {
        Executor::declare(&**self, held);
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
