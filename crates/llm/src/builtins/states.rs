//! `kv_state_*`, which take a paged cache or a recurrent state, and `rnn_state_*`.

use std::sync::Mutex;

use packrt::{Function, Native, Result, Shape, Tensor, Value, ValueKind, ValueRef};

use super::{add, add_packed};
use crate::checks::{argument, ensure, error, expect_count, lock};
use crate::paged::PagedCache;
use crate::recurrent::{Recurrent, RecurrentState};
use crate::state::State;

fn with(state: ValueRef<'_>, change: impl FnOnce(&mut dyn State) -> Result<()>) -> Result<()> {
    if let Ok(cache) = state.get::<&Native<PagedCache>>() {
        return change(&mut *lock(&cache.0));
    }
    let name = state.type_name();
    let neither = |_| error!(TYPE, "expected a paged KV cache or an RNN state, got {name}");
    change(&mut *lock(&state.get::<&Native<RecurrentState>>().map_err(neither)?.0))
}

pub(super) fn add_all() {
    add("kv_state_clear", |state: ValueRef<'_>| {
        with(state, |state| {
            state.clear();
            Ok(())
        })
    });
    add("kv_state_add_sequence", |state: ValueRef<'_>, id: i64| with(state, |state| state.add(id)));
    add("kv_state_remove_sequence", |state: ValueRef<'_>, id: i64| {
        with(state, |state| state.remove(id))
    });
    add("kv_state_fork_sequence", |state: ValueRef<'_>, id: i64, child: i64, at: i64| {
        ensure!(at >= -1, VALUE, "expected a position, or -1 for the end, got {at}");
        with(state, |state| state.fork(id, child, usize::try_from(at).ok()))
    });
    add("kv_state_popn", |state: ValueRef<'_>, id: i64, count: usize| {
        with(state, |state| state.pop(id, count))
    });
    add_packed("kv_state_begin_forward", |args| {
        expect_count(args, 3)?;
        let (ids, lengths) = (args[1].signed_shape()?, argument::<Shape>(args, 2)?);
        let parents = args.get(3).filter(|parents| parents.kind() != ValueKind::None);
        let parents = parents.map(ValueRef::signed_shape).transpose()?;
        with(args[0], |state| state.begin(&ids, &lengths, parents.as_deref())).map(|()| Value::NONE)
    });
    add("kv_state_end_forward", |state: ValueRef<'_>| {
        with(state, |state| {
            state.end();
            Ok(())
        })
    });

    type Handle = Native<RecurrentState>;
    type Kernels = Vec<Function>;
    add(
        "rnn_state_create",
        |layers: usize,
         slots: usize,
         ring: usize,
         get: Kernels,
         set: Kernels,
         initial: Vec<Tensor>| {
            let state = Recurrent::new([layers, slots, ring], get, set, initial)?;
            Native::new(RecurrentState(Mutex::new(state)))
        },
    );
    add("rnn_state_get", |state: &Handle, layer: usize, part: usize, out: Tensor| {
        lock(&state.0).get(layer, part, &out)
    });
    add("rnn_state_set", |state: &Handle, layer: usize, part: usize, new: Tensor| {
        lock(&state.0).set(layer, part, &new).map(|()| state.clone())
    });
    add("rnn_state_debug_get", |state: &Handle, layer: usize, part: usize, id: i64| {
        lock(&state.0).read(layer, part, id)
    });
}
