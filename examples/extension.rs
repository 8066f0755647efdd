//! Adds an object, a built-in and a kind of model to the runtime, through its public API alone.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicI64, Ordering};

use packrt::{
    Device, Executor, Function, Model, Module, ModuleKind, Native, NativeType, Port, Result,
    Signature, Tensor, Value, registry,
};

/// State that compiled code holds between calls.
struct Counter(AtomicI64);

impl NativeType for Counter {
    const TYPE_KEY: &'static str = "example.Counter";
}

/// A model that multiplies its input by a number.
#[derive(Clone, Copy)]
struct Scale(f32);

impl Scale {
    fn apply(self, input: &Tensor) -> Result<Tensor> {
        let scaled: Vec<_> = input.to_vec::<f32>()?.into_iter().map(|x| x * self.0).collect();
        Tensor::from_slice(&scaled, input.shape())
    }
}

impl ModuleKind for Scale {
    fn kind(&self) -> &str {
        "example.Scale"
    }

    fn function(&self, _: &Module, name: &str) -> Result<Option<Function>> {
        let factor = self.0;
        Ok((name == "factor").then(|| Function::new(move || factor)))
    }

    fn function_names(&self) -> Vec<String> {
        vec!["factor".into(), "main".into()]
    }

    fn executor(&self, _: &Module, _: Device) -> Result<Option<Box<dyn Executor>>> {
        Ok(Some(Box::new(*self)))
    }
}

impl Executor for Scale {
    fn device(&self) -> Device {
        Device::CPU
    }

    fn functions(&self) -> Vec<(String, Function, Signature)> {
        let (scale, signature) = (*self, Signature::new(vec![Port::new("x")], Vec::new()));
        vec![("main".into(), Function::new(move |x: Tensor| scale.apply(&x)), signature)]
    }
}

fn main() -> Result<()> {
    // A compiled program finds these by name, as it finds the built-ins.
    packrt::register("example.counter", || Native::new(Counter(0.into())))?;
    packrt::register("example.count", |counter: &Native<Counter>| {
        counter.0.fetch_add(1, Ordering::Relaxed) + 1
    })?;
    let (counter, count) =
        (registry::get("example.counter")?.call::<Value>(())?, registry::get("example.count")?);
    let counts: [i64; 2] = [count.call((&counter,))?, count.call((&counter,))?];
    println!("{counts:?}");

    // A library that embeds a module of this kind now loads, with its payload as the factor.
    Module::register_loader("example.Scale", |payload| match payload.try_into() {
        Ok(bytes) => Ok(Module::new(Scale(f32::from_le_bytes(bytes)))),
        Err(_) => Err(packrt::Error::new(
            packrt::ErrorKind::VALUE,
            format!("expected a factor of 4 bytes, got {}", payload.len()),
        )),
    })?;
    let model = Model::new(&Module::new(Scale(3.0)), Device::CPU)?;
    let tripled: Tensor =
        model.call_named("main", &[("x", Tensor::from_slice(&[1f32, 2.0], [2])?)])?;
    println!("{tripled}");
    Ok(())
}
