//! A model from `packrt-compile` hands its kernels only to this crate's own caches.
#![cfg(any(all(target_os = "linux", target_arch = "x86_64"), wine))]

use packrt::{Device, Function, Model, Module, Result, Shape, Value, registry};

const LIBRARY: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llm/chat/model.so");
const CREATE: &str = "vm.builtin.paged_attention_kv_cache_create";

#[test]
fn no_other_function_is_given_the_kernels() -> Result<()> {
    // SAFETY: the library is the project's own fixture.
    let library = unsafe { Module::load(LIBRARY) }?;
    let spy = Function::packed(|args| panic!("it was given {args:?}"));
    let names = library.required_globals();
    names.iter().for_each(|name| registry::register_default(name, spy.clone()));
    let missing = Model::new(&library, Device::CPU).unwrap_err();
    assert!(missing.message().contains(CREATE), "{missing}");

    packrt_llm::register();
    names.iter().for_each(|name| registry::replace(name, spy.clone()));
    library.import(&Module::from_functions("spies", [(CREATE, spy)]))?;
    let [one, tokens, page, no] = [1, 64, 16, 0].map(|size| Shape::new([size]));
    let model = Model::new(&library, Device::CPU)?;
    model.call::<Value>("create_tir_paged_kv_cache", (one, &tokens, &tokens, page, no))?;
    for module in library.tree() {
        assert!(module.function("kv_cache_transpose_append").is_err());
    }
    Ok(())
}
