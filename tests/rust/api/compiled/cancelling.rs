//! Calls that are stopped between kernels.

use std::cell::Cell;
use std::time::{Duration, Instant};

use packrt::{Cancellation, Device, Error, ErrorKind, Model, Result, Value};

use crate::support::{cases, fixture, load};

/// A model of each executor and mode, with a call of several kernels.
fn calls() -> Vec<Box<dyn Fn() -> Result<Value>>> {
    let inputs = cases(&fixture("modern/cases/mlp"), &Value::NONE).remove(0).inputs;
    let graph_input = crate::support::npy(fixture("classic/data/mlp.data.npy"));
    let call = |(name, inputs): (&str, Vec<Value>)| {
        let model = Model::new(&load(name), Device::CPU).unwrap();
        Box::new(move || model.call("main", inputs.as_slice())) as _
    };
    let all = [
        ("modern/mlp.so", inputs.clone()),
        ("modern/mlp_compiled.so", inputs),
        ("classic/mlp_factory.so", vec![graph_input.into()]),
    ];
    all.map(call).into()
}

#[test]
fn a_call_stops_before_its_next_kernel_and_the_model_lives_on() {
    for call in calls() {
        let polls = Cell::new(0);
        let second_fails = || match polls.replace(polls.get() + 1) {
            0 => Ok(()),
            _ => Err(Error::new(ErrorKind::new("Enough"), "stop")),
        };
        assert_eq!(
            Cancellation::polling(&second_fails, &call).unwrap_err().kind().name(),
            "Enough"
        );
        assert_eq!(polls.get(), 2);
        call().unwrap();
    }
}

#[test]
fn another_thread_or_a_deadline_ends_endless_calls() {
    let call = calls().remove(0);
    let endless = || -> Result<()> { std::iter::repeat(()).try_for_each(|()| call().map(drop)) };
    let cancellation = Cancellation::new();
    let error = cancellation.run(|| {
        let remote = cancellation.clone();
        std::thread::spawn(move || remote.cancel());
        // An inner one does not shield calls from an outer one.
        Cancellation::new().run(endless)
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::CANCELLED);
    let soon = Cancellation::at(Instant::now() + Duration::from_millis(5));
    assert_eq!(soon.run(endless).unwrap_err().kind(), ErrorKind::TIMEOUT);
}
