//! Libraries that `packrt-export` made, with packrt as their host.

use packrt::{Device, Function, Tensor};

use crate::{assert_fails, library};

#[test]
fn the_example_works_on_the_callers_tensors() {
    let kernels = library("KERNELS");
    assert_eq!(kernels.function_names(), ["describe", "normalize", "scale"]);
    let x = Tensor::from_slice(&[3.0_f32, 4.0], [2]).unwrap();
    let (scale, out) =
        (kernels.function("scale").unwrap(), Tensor::zeros::<f32>([2], Device::CPU).unwrap());
    scale.run((&x, 2, &out)).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [6.0, 8.0]);
    assert_fails(
        scale.run((&x, 2, &x)),
        "ValueError",
        "scale: argument 2 (`out`) is written, and shares memory with argument 0 (`x`)",
    );

    let (unit, length): (Tensor, f32) = kernels.function("normalize").unwrap().call((&x,)).unwrap();
    drop(kernels);
    assert_eq!((unit.to_vec::<f32>().unwrap(), length), (vec![0.6, 0.8], 5.0));
}

#[test]
fn its_functions_are_described() {
    let described = library("KERNELS").describe("normalize").unwrap();
    assert_eq!(described.to_string(), "normalize(Tensor) -> Tuple[Tensor, float]");
    assert_eq!(described.doc, "Divides `x` by its length. Returns the new tensor, and the length.");
}

#[test]
fn it_reaches_the_hosts_registry_and_survives_a_panic() {
    let probe = |name| library("PROBES").function(name).unwrap();
    packrt::register("test.double", |number: i64| 2 * number).unwrap();
    assert_eq!(probe("call_global").call::<i64>(("test.double", 21)).unwrap(), 42);
    let callback =
        Function::new(|tensor: Tensor, text: &str| format!("{:?} {text}", tensor.shape()));
    assert_eq!(probe("call_back").call::<String>((callback,)).unwrap(), "[2] a longer string");
    assert_eq!(probe("count").call::<usize>((vec![7, 8],)).unwrap(), 2);
    assert_fails(probe("panics").run(()), "RuntimeError", "panics: panicked: as it was asked to");
}
