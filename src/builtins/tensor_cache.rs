//! The process-wide table of weights that TVM's clients fill and read by name.

use std::collections::BTreeMap;

use super::{Entry, nothing};
use crate::base::{Device, Lock, Result, error, fail};
use crate::function::{CallArgs, Function};
use crate::module::Module;
use crate::object::Value;
use crate::tensor::{Tensor, TensorRef};
use crate::weights::Weights;

pub(super) const SAFE: &[Entry] = &[
    ("vm.builtin.tensor_cache.load", load),
    ("vm.builtin.tensor_cache.get", |args| Value::new(get(args.get(0)?))),
    ("vm.builtin.tensor_cache.update", update),
    ("vm.builtin.tensor_cache.remove", |args| {
        args.get(0).map(|name: &str| CACHE.lock().remove(name)).map(nothing)
    }),
    ("vm.builtin.tensor_cache.clear", |_| {
        let cleared = std::mem::take(&mut *CACHE.lock());
        Ok(nothing(cleared))
    }),
    ("vm.builtin.param_array_from_cache", numbered),
    ("vm.builtin.param_array_from_cache_by_name", named),
    ("vm.builtin.param_array_from_cache_by_name_unpacked", |args| {
        Value::array((0..args.len()).map(|at| require(args.get(at)?)))
    }),
    ("vm.builtin.param_module_from_cache", |args| numbered(args).map(module_of)),
    ("vm.builtin.param_module_from_cache_by_name", |args| named(args).map(module_of)),
];

static CACHE: Lock<BTreeMap<String, Tensor>> = Lock::new(BTreeMap::new());

fn get(name: &str) -> Option<Tensor> {
    CACHE.lock().get(name).cloned()
}

fn require(name: &str) -> Result<Value> {
    get(name).map(Value::from).ok_or_else(|| error!(KEY, "the tensor cache has no `{name}`"))
}

fn load(args: CallArgs<'_>) -> Result<Value> {
    let weights = Weights::load(args.get::<&str>(0)?)?
        .to_device(Device::from_c(args.get(1)?, args.get(2)?))?;
    for (name, tensor) in weights.iter() {
        let _replaced = CACHE.lock().insert(name.to_owned(), tensor.clone());
    }
    Ok(Value::NONE)
}

fn update(args: CallArgs<'_>) -> Result<Value> {
    let (name, lent, may_replace) =
        (args.get::<&str>(0)?, args.get::<TensorRef<'_>>(1)?, args.optional(2)?.unwrap_or(false));
    let tensor = args.get::<Tensor>(1).or_else(|_| lent.copy_to(lent.device()))?;
    let mut cache = CACHE.lock();
    if !may_replace && cache.contains_key(name) {
        fail!(VALUE, "{}: the tensor cache already has `{name}`", args.name);
    }
    let replaced = cache.insert(name.to_owned(), tensor);
    drop(cache);
    Ok(nothing(replaced))
}

/// `prefix_0`, `prefix_1` and so on: a given number of them, or with -1 up to the first gap.
fn numbered(args: CallArgs<'_>) -> Result<Value> {
    let (prefix, count) = (args.get::<&str>(0)?, args.get::<i64>(1)?);
    let tensors = (0..).map(|index: i64| (index, require(&format!("{prefix}_{index}"))));
    Value::array(
        tensors
            .take_while(|(index, tensor)| if count == -1 { tensor.is_ok() } else { *index < count })
            .map(|(_, tensor)| tensor),
    )
}

fn named(args: CallArgs<'_>) -> Result<Value> {
    Value::array(args.get::<Vec<&str>>(0)?.into_iter().map(require))
}

fn module_of(tensors: Value) -> Value {
    Module::from_functions("param_module", [("get_params", Function::new(move || tensors.clone()))])
        .into()
}
