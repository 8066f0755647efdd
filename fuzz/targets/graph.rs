//! Graph JSON, which is then run on kernels that do nothing.
#![no_main]

use packrt::{Device, Function, Model, Module, Tensor, Value};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let names = text.split('"').map(|name| (name, Function::packed(|_| Ok(Value::NONE))));
    let Ok(model) = Model::from_graph(&Module::from_functions("library", names), text, Device::CPU)
    else {
        return;
    };
    let signature = model.signature("main").unwrap();
    let is_small = |shape: &Vec<usize>| shape.iter().product::<usize>() < 1 << 16;
    if signature.inputs.iter().chain(&signature.outputs).map(shape_of).all(|it| is_small(&it)) {
        let inputs = signature
            .inputs
            .iter()
            .map(|port| Tensor::empty(shape_of(port), port.dtype.unwrap(), Device::CPU));
        let _ = inputs
            .collect::<Result<Vec<_>, _>>()
            .and_then(|inputs| model.call::<Value>("main", inputs.as_slice()));
    }
});

fn shape_of(port: &packrt::Port) -> Vec<usize> {
    port.axes.iter().flatten().map(|axis| axis.min).collect()
}
