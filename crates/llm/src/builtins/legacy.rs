//! The legacy cache.

use std::sync::Mutex;

use packrt::{Native, Result, Shape, Tensor};

use super::{add, add_packed};
use crate::checks::{argument, ensure, expect_count, lock};
use crate::legacy::{LegacyCache, Rows};

type Handle = Native<LegacyCache>;

pub(super) fn add_all() {
    add("attention_kv_cache_create", |initial: Tensor, room: Shape, filled: i64| {
        let rows = Rows::new(&initial, &room, usize::try_from(filled).ok())?;
        Native::new(LegacyCache(Mutex::new(rows)))
    });
    add("attention_kv_cache_update", |cache: &Handle, rows: Tensor| {
        lock(&cache.0).update(&rows).map(|()| cache.clone())
    });
    add("attention_kv_cache_append", |cache: &Handle, rows: Tensor| {
        lock(&cache.0).append(&rows).map(|()| cache.clone())
    });
    add("attention_kv_cache_window_override", |cache: &Handle, rows: Tensor, size: usize| {
        lock(&cache.0).write_in_window(&rows, size, 0).map(|()| cache.clone())
    });
    add(
        "attention_kv_cache_window_override_with_sinks",
        |cache: &Handle, rows: Tensor, size: usize, sinks: usize| {
            lock(&cache.0).write_in_window(&rows, size, sinks).map(|()| cache.clone())
        },
    );
    add_packed("attention_kv_cache_view", |args| {
        expect_count(args, 1)?;
        let shape = (args.len() > 1).then(|| argument::<Shape>(args, 1)).transpose()?;
        Ok(lock(&argument::<&Handle>(args, 0)?.0).view(shape.as_deref())?.into())
    });
    add("attention_kv_cache_array_clear", |caches: Vec<Handle>| {
        caches.iter().for_each(|cache| lock(&cache.0).truncate(0));
    });
    add("attention_kv_cache_array_popn", pop);
}

fn pop(caches: Vec<Handle>, count: usize) -> Result<()> {
    let lengths = Vec::from_iter(caches.iter().map(|cache| lock(&cache.0).filled()));
    let most = lengths.iter().min().map_or(count, |least| *least);
    ensure!(count <= most, VALUE, "expected to drop at most {most} rows, got {count}");
    caches.iter().zip(lengths).for_each(|(cache, length)| lock(&cache.0).truncate(length - count));
    Ok(())
}
