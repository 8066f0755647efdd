//! MiniLM and ResNet-18 give TVM's results. `tests/run models` compiles them and runs this.

#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;

use packrt::{Device, Model, Tensor, Value, Weights};
use support::{assert_close, cases, npy, try_load};

/// The same machine code runs, so only a different order of summation could change a bit.
const TOLERANCE: f64 = 0.0;

fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("PACKRT_TEST_MODELS").expect("PACKRT_TEST_MODELS")).join(name)
}

fn model(name: &str) -> Model {
    Model::new(&try_load(path(name)).unwrap(), Device::CPU).unwrap()
}

#[test]
fn minilm_with_changing_batch_and_length_from_several_threads() {
    let (model, cases) = (model("minilm.so"), cases(&path("cases/minilm"), &Value::NONE));
    assert_eq!(cases.len(), 3);
    let work = |first: usize| {
        cases
            .iter()
            .cycle()
            .skip(first)
            .take(4)
            .for_each(|case| case.check_model(&model, TOLERANCE))
    };
    std::thread::scope(|scope| (0..3).for_each(|first| _ = scope.spawn(move || work(first))));
}

#[test]
fn resnet18_with_its_weights_in_either_format() {
    let model = model("resnet18.so");
    for weights in ["resnet18.params", "resnet18-cache"] {
        let weights = support::tuple_of(&Weights::load(path(weights)).unwrap());
        cases(&path("cases/resnet18"), &weights)
            .iter()
            .for_each(|case| case.check_model(&model, TOLERANCE));
    }
}

#[test]
fn classic_resnet18() {
    let scores: Tensor = model("classic/resnet18_factory.so")
        .call("main", (npy(path("classic/data/resnet18.data.npy")),))
        .unwrap();
    assert_close(&scores, &npy(path("classic/data/resnet18.out0.npy")), TOLERANCE, "scores");
}
