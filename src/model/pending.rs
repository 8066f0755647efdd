//! A call that runs on another thread, as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use super::function::ModelFunction;
use super::outputs::Outputs;
use crate::base::{Cancellation, Result, catch_panic, locked};
use crate::device::stream::Stream;
use crate::object::Value;

/// A call that [`ModelFunction::run_async`] has started. Dropping it cancels the call, so an
/// executor's own timeout gives it a deadline. On a GPU, it is ready once the device has finished.
#[must_use = "dropping it cancels the call"]
pub struct PendingOutputs {
    state: Arc<Mutex<State>>,
    cancellation: Cancellation,
}

#[derive(Default)]
struct State {
    outcome: Option<Result<Outputs>>,
    waker: Option<Waker>,
}

impl PendingOutputs {
    pub(super) fn start(function: ModelFunction, inputs: Result<Vec<Value>>) -> Self {
        let pending = Self { state: Arc::default(), cancellation: Cancellation::new() };
        if let Err(error) = inputs.and_then(|inputs| pending.send(function, inputs)) {
            locked(&pending.state).outcome = Some(Err(error));
        }
        pending
    }

    fn send(&self, function: ModelFunction, inputs: Vec<Value>) -> Result<()> {
        let (state, cancellation) = (self.state.clone(), self.cancellation.clone());
        let (crew, device) = (function.model.resources().crew(), function.model.device());
        let stream = move || (!device.is_host()).then(|| Stream::current(device)).transpose();
        let inputs_are_ready = stream()?.map(|stream| stream.record()).transpose()?;
        let call = move || {
            inputs_are_ready.map(|event| event.synchronize()).transpose()?;
            let outputs = Outputs::new(&function.entry, function.call(&inputs)?)?;
            stream()?.map_or(Ok(()), |stream| stream.synchronize()).map(|()| outputs)
        };
        crew.in_background(move || {
            let outcome = catch_panic(|| cancellation.run(call));
            let mut state = locked(&state);
            state.outcome = Some(outcome);
            let waker = state.waker.take();
            drop(state);
            waker.into_iter().for_each(Waker::wake);
        })
    }
}

impl Future for PendingOutputs {
    type Output = Result<Outputs>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = locked(&self.state);
        state.outcome.take().map(Poll::Ready).unwrap_or_else(|| {
            state.waker = Some(context.waker().clone());
            Poll::Pending
        })
    }
}

impl Drop for PendingOutputs {
    fn drop(&mut self) {
        self.cancellation.cancel();
    }
}

impl fmt::Debug for PendingOutputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingOutputs").finish_non_exhaustive()
    }
}
