//! The functions that compiled models call, under TVM's names.

mod legacy;
mod paged;
mod sampling;
mod states;

use packrt::{Function, IntoFunction, Result, Value, ValueRef, registry};

/// Adds TVM's built-ins for language models to the registry: the paged KV cache, the recurrent
/// state, the legacy cache and the samplers.
///
/// Call it before [`packrt::Model::new`] if you drive such a model yourself. A function that the
/// program registers under one of these names takes precedence.
///
/// ```
/// let name = "vm.builtin.paged_attention_kv_cache_create";
/// packrt_llm::register();
/// assert!(packrt::registry::get(name).is_ok());
/// # Ok::<(), packrt::Error>(())
/// ```
pub fn register() {
    legacy::add_all();
    paged::add_all();
    sampling::add_all();
    states::add_all();
}

fn add<Marker>(name: &str, function: impl IntoFunction<Marker>) {
    registry::register_default(&format!("vm.builtin.{name}"), function);
}

/// Adds a function of any number of arguments, whose errors start with its name like the others'.
fn add_packed(name: &'static str, function: fn(&[ValueRef<'_>]) -> Result<Value>) {
    let named = move |cause: packrt::Error| cause.context(format_args!("vm.builtin.{name}"));
    add(name, Function::packed(move |args| function(args).map_err(named)));
}
