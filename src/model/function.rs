//! One function of a model, and the ways to give it its tensors.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::handle::{Entry, Model};
use super::outputs::{AsKey, Outputs, deliver};
use super::pending::PendingOutputs;
use crate::base::{Context, Result, ensure, error};
use crate::function::holdings::{Holdings, Holds};
use crate::function::{Arguments, Function, lend_all};
use crate::module::Signature;
use crate::object::{Argument, FromValue, Value, ValueRef};
use crate::tensor::Tensor;

/// One of a [`Model`]'s functions. It keeps the model alive, and threads may share it.
///
/// An input or an output is known by its name or its position.
///
/// ```
/// # use packrt::{Device, Model, Module, Tensor};
/// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
/// # let module = unsafe { Module::load("tests/fixtures/modern/described.so")? };
/// let main = Model::new(&module, Device::CPU)?.function("main")?;
/// let ids = Tensor::from_slice(&[4i64, 1], [1, 2])?;
/// let weights = Tensor::from_slice(&[2.0f32], [1])?;
/// let outputs = main.run(&[("weights", &weights), ("input.1", &ids)])?;
/// assert_eq!(outputs["total"].to_vec::<f32>()?, [110.0]);
///
/// let rows = Tensor::zeros::<f32>([1, 2, 2], Device::CPU)?;
/// main.run_into(&[(0, &ids), (1, &weights)], &[("rows", &rows)])?;
/// assert_eq!(rows.to_vec::<f32>()?, [8.0, 80.0, 2.0, 20.0]);
/// # }
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone)]
pub struct ModelFunction {
    pub(super) model: Model,
    pub(super) entry: Arc<Entry>,
}

impl ModelFunction {
    /// Its name in the model.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// Its inputs and outputs, as far as the library records them.
    pub fn signature(&self) -> &Signature {
        &self.entry.signature
    }

    /// Calls it with a tuple of any values in order, and converts its result.
    ///
    /// # Errors
    /// If it rejects its arguments or fails, or its result is not an `R`.
    #[inline]
    pub fn call<R: for<'a> FromValue<'a>>(&self, args: impl Arguments) -> Result<R> {
        self.model.call_entry(&self.entry, args)
    }

    /// Like [`call`](Self::call), with the inputs in any order.
    ///
    /// # Errors
    /// As for [`call`](Self::call), and if an input is unknown, repeated or left out.
    pub fn call_named<R: for<'a> FromValue<'a>>(
        &self,
        inputs: &[(impl AsKey, impl Argument)],
    ) -> Result<R> {
        self.call(self.in_order(inputs)?.as_slice())
    }

    /// Calls it with its inputs in any order, and gives its outputs.
    ///
    /// # Errors
    /// As for [`call_named`](Self::call_named), and if a result is not a tensor.
    pub fn run(&self, inputs: &[(impl AsKey, impl Argument)]) -> Result<Outputs> {
        Outputs::new(&self.entry, self.call_named(inputs)?)
    }

    /// Like [`run`](Self::run), with some or all of the outputs written to your own tensors.
    ///
    /// Kernels write straight to one that is contiguous, aligned to 64 bytes, on the model's device
    /// and apart from the other tensors. Others are filled by a copy, as is any output of integers or
    /// booleans from `packrt-compile`, and any of a CUDA graph, the Relay VM or compiled-mode Relax.
    ///
    /// # Errors
    /// As for [`run`](Self::run), and if a tensor has another shape or type than its output. The
    /// tensors may then hold anything.
    pub fn run_into(
        &self,
        inputs: &[(impl AsKey, impl Argument)],
        outputs: &[(impl AsKey, &Tensor)],
    ) -> Result<Outputs> {
        let (name, places) = (self.name(), self.places(outputs)?);
        let mut result = Value::NONE;
        lend_all(self.in_order(inputs)?.as_slice(), |args| {
            let call = || self.model.executor().call_into(&self.entry.function, args, &places);
            self.model.resources().account_for(call).map(|value| result = value)
        })?;
        let mut results = Outputs::new(&self.entry, result)?;
        for (key, place) in outputs {
            let (key, count) = (key.as_key(), results.len());
            let missing = || error!(INPUT, "{name}: it has {count} outputs, and none is {key}");
            let at = results.position(key).ok_or_else(missing)?;
            let made = &results[at];
            ensure!(
                (made.dtype(), made.shape()) == (place.dtype(), place.shape()),
                INPUT,
                "{name}: expected the tensor for output {key} to be {}{:?}, got {}{:?}",
                made.dtype(),
                made.shape(),
                place.dtype(),
                place.shape()
            );
            deliver(&mut results.tensors, at, place).context(|| format!("{name}: output {key}"))?;
        }
        Ok(results)
    }

    /// Starts [`run`](Self::run) on another thread. Any executor can await the result, and dropping
    /// that cancels the call.
    ///
    /// Calls start in order, and as many run at once as the model has threads.
    pub fn run_async(&self, inputs: &[(impl AsKey, impl Argument)]) -> PendingOutputs {
        let mut kept = Vec::new();
        let keep = |args: &[ValueRef<'_>]| {
            args.iter().try_for_each(|arg| super::inputs::keep(arg).map(|value| kept.push(value)))
        };
        let outcome = self.in_order(inputs).and_then(|inputs| lend_all(inputs.as_slice(), keep));
        PendingOutputs::start(self.clone(), outcome.map(|()| kept))
    }

    #[inline]
    fn in_order<'a, A>(&self, inputs: &'a [(impl AsKey, A)]) -> Result<SmallVec<[&'a A; 8]>> {
        Ok(self.signature().in_order(inputs).context(|| self.name())?.collect())
    }

    /// The caller's tensor for each output that has one.
    fn places<'a>(
        &self,
        outputs: &[(impl AsKey, &'a Tensor)],
    ) -> Result<SmallVec<[Option<&'a Tensor>; 4]>> {
        const MOST_UNRECORDED: usize = 1 << 16;
        let (ports, mut places) = (&self.signature().outputs, SmallVec::new());
        let count = if ports.is_empty() { MOST_UNRECORDED } else { ports.len() };
        for (usual, (key, tensor)) in outputs.iter().enumerate() {
            let at = key.as_key().among(ports, usual).filter(|at| *at < count);
            let at =
                at.filter(|at| places.get(*at).is_none_or(Option::is_none)).ok_or_else(|| {
                    error!(
                        INPUT,
                        "{}: expected each of the outputs {:?} at most once, got {:?}",
                        self.name(),
                        Vec::from_iter(ports.iter().map(|port| &port.name)),
                        Vec::from_iter(outputs.iter().map(|(key, _)| key.as_key()))
                    )
                })?;
            places.resize(places.len().max(at + 1), None);
            places[at] = Some(*tensor);
        }
        Ok(places)
    }
}

/// For native code to call, or to register.
impl From<ModelFunction> for Function {
    fn from(function: ModelFunction) -> Self {
        Self::holding((function.model, function.entry), |(model, entry), args| {
            model.resources().account_for(|| entry.function.call_packed(args))
        })
    }
}

impl Holds for Entry {
    fn declare(&self, held: &mut Holdings) {
        self.function.declare(held);
    }
}

impl fmt::Debug for ModelFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ModelFunction({})", self.name())
    }
}
