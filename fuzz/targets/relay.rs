//! Relay bytecode, read and then run on kernels that do nothing.
#![no_main]

use std::time::{Duration, Instant};

use packrt::{Cancellation, Device, Function, Model, Module, Tensor, Value};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let with_kernels = |names: Vec<String>| {
        let kernels = names.into_iter().map(|name| (name, Function::packed(|_| Ok(Value::NONE))));
        Module::from_functions("kernels", kernels).with_bytecode(bytes)
    };
    let module = with_kernels(Vec::new()).and_then(|bare| with_kernels(bare.required_globals()));
    let Ok(model) = module.and_then(|module| Model::new(&module, Device::CPU)) else { return };
    for name in model.function_names().iter().take(4) {
        let count = model.signature(name).unwrap().inputs.len();
        let args = vec![Tensor::from_slice(&[1_i64, 2], [2]).unwrap(); count];
        let _ = Cancellation::at(Instant::now() + Duration::from_millis(5))
            .run(|| model.call::<Value>(name, &args));
    }
});
