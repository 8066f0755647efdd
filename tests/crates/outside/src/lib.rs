//! What a crate beside packrt can add to it: stateful built-ins, and a kind of module.
#![forbid(unsafe_code)]

use std::sync::Mutex;

use packrt::{
    Device, Executor, Function, Module, ModuleKind, Native, NativeType, Port, Result, Shape,
    Signature, Tensor,
};

/// The rows that a model has stored so far.
pub struct Rows(Mutex<Vec<f32>>);

impl NativeType for Rows {
    const TYPE_KEY: &'static str = "outside.Rows";
}

/// A model that greets with the text that its library embeds.
pub struct Greeter(pub String);

impl ModuleKind for Greeter {
    fn kind(&self) -> &str {
        "outside.Greeter"
    }

    fn function(&self, _: &Module, _: &str) -> Result<Option<Function>> {
        Ok(None)
    }

    fn function_names(&self) -> Vec<String> {
        vec!["main".into()]
    }

    fn executor(&self, _: &Module, _: Device) -> Result<Option<Box<dyn Executor>>> {
        Ok(Some(Box::new(Self(self.0.clone()))))
    }
}

impl Executor for Greeter {
    fn device(&self) -> Device {
        Device::CPU
    }

    fn functions(&self) -> Vec<(String, Function, Signature)> {
        let greeting = self.0.clone();
        let greet = Function::new(move |name: &str| format!("{greeting}, {name}"));
        vec![("main".into(), greet, Signature::new(vec![Port::new("name")], Vec::new()))]
    }
}

pub fn install() -> Result<()> {
    packrt::register("vm.builtin.attention_kv_cache_create", |first: Tensor, _: Shape, _: i64| {
        Native::new(Rows(first.to_vec()?.into()))
    })?;
    packrt::register("vm.builtin.attention_kv_cache_view", |rows: &Native<Rows>, shape: Shape| {
        Tensor::from_slice(&rows.0.lock().unwrap(), &*shape)
    })?;
    Module::register_loader("outside.Greeter", |payload| {
        Ok(Module::new(Greeter(String::from_utf8_lossy(payload).into())))
    })
}
