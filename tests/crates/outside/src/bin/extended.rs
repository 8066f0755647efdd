//! Libraries that are refused load and run once this crate has added what they need.

use outside::Greeter;
use packrt::{Device, Model, Module, Result, Tensor};

fn load(path: &str) -> Result<Module> {
    // SAFETY: the libraries are ours. Only loading native code is unsafe, and extending is not.
    unsafe { Module::load(path) }
}

fn main() -> Result<()> {
    let (cached, greeter) =
        (load("modern/needs_kv_cache.so")?, concat!(env!("OUT_DIR"), "/greeter.so"));
    assert!(Model::new(&cached, Device::CPU).is_err() && load(greeter).is_err());
    outside::install()?;

    let rows = Tensor::from_slice(&[0f32, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0], [2, 4])?;
    let viewed: Tensor = Model::new(&cached, Device::CPU)?.call("main", (&rows,))?;
    assert_eq!(viewed.to_vec::<f32>()?, rows.to_vec::<f32>()?);

    let module = load(greeter)?;
    assert_eq!(module.downcast::<Greeter>().map(|greeter| &*greeter.0), Some("hello"));
    let greeting: String =
        Model::new(&module, Device::CPU)?.call_named("main", &[("name", "you")])?;
    assert_eq!(greeting, "hello, you");
    println!("extended: ok");
    Ok(())
}
