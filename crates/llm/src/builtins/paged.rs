//! What only the paged cache has.

use std::sync::Mutex;

use packrt::{IntoFunction, Native, Tensor, ValueRef};

use super::add_packed;
use crate::checks::{error, lock};
use crate::paged::{Attended, Cache, PagedCache};

type Handle = Native<PagedCache>;

const TRANSFERS: [&str; 8] = [
    "kv_cache_disagg_prepare_recv",
    "kv_cache_disagg_mark_send",
    "attention_kv_cache_get_checkpoint_metadata",
    "attention_kv_cache_get_layout_hash",
    "attention_kv_cache_export_page_group",
    "attention_kv_cache_prepare_import",
    "attention_kv_cache_import_page_group",
    "attention_kv_cache_finish_import",
];

fn add<Marker>(name: &str, function: impl IntoFunction<Marker>) {
    super::add(&format!("attention_kv_cache_{name}"), function);
}

pub(super) fn add_all() {
    add_packed("paged_attention_kv_cache_create", |args| {
        Ok(Native::new(PagedCache(Mutex::new(Cache::new(args)?)))?.into())
    });
    for name in TRANSFERS {
        add_packed(name, |_| Err(error!(UNSUPPORTED, "transfers of a KV cache are not supported")));
    }
    add_bookkeeping();
    add_attention();
}

fn add_bookkeeping() {
    add("empty", |cache: &Handle| lock(&cache.0).is_empty());
    add("get_num_available_pages", |cache: &Handle| lock(&cache.0).available_pages());
    add("get_sequence_length", |cache: &Handle, id: i64| lock(&cache.0).length(id));
    add("get_total_sequence_length", |cache: &Handle| lock(&cache.0).total_length());
    add("get_query_positions", |cache: &Handle| lock(&cache.0).positions());
    add("enable_sliding_window_for_seq", |cache: &Handle, id: i64, window: usize, sink: usize| {
        lock(&cache.0).enable_window(id, window, sink)
    });
    add(
        "commit_accepted_token_tree_nodes",
        |cache: &Handle, ids: ValueRef<'_>, leaves: ValueRef<'_>| {
            lock(&cache.0).commit(&ids.signed_shape()?, &leaves.signed_shape()?)
        },
    );
    add(
        "debug_get_kv",
        |cache: &Handle, id: i64, start: usize, end: usize, k: Tensor, v: Tensor| {
            lock(&cache.0).read(id, start, end, &[k, v])
        },
    );
    add("debug_get_kv_mla", |cache: &Handle, id: i64, start: usize, end: usize, kv: Tensor| {
        lock(&cache.0).read(id, start, end, &[kv])
    });
}

fn add_attention() {
    type T = Tensor;
    add("attention_with_fused_qkv", |cache: &Handle, layer: usize, scale: f64, qkv: T, out: T| {
        lock(&cache.0).layer(layer, scale)?.attend_fused(&qkv, &out)
    });
    add(
        "attention_with_shared_kv",
        |cache: &Handle, layer: usize, scale: f64, q: T, k: T, v: T, out: T| {
            lock(&cache.0).layer(layer, scale)?.attend_shared([&q, &k, &v], out)
        },
    );
    add(
        "self_attention",
        |cache: &Handle, layer: usize, scale: f64, q: T, k: T, v: T, values: T, log_sums: T| {
            let out = Attended { values, log_sums };
            lock(&cache.0).layer(layer, scale)?.attend_new([&q, &k, &v], &out)
        },
    );
    add(
        "cross_attention",
        |cache: &Handle, layer: usize, scale: f64, q: T, values: T, log_sums: T| {
            lock(&cache.0).layer(layer, scale)?.attend_stored(&q, &Attended { values, log_sums })
        },
    );
    add("append_mla_kv", |cache: &Handle, layer: usize, kv: T| {
        lock(&cache.0).layer(layer, 1.0)?.append_latent(&kv).map(|()| cache.clone())
    });
    add("merge_attn_output_inplace", |cache: &Handle, values: T, log_sums: T, more: T, sums: T| {
        let into = Attended { values, log_sums };
        lock(&cache.0).merge(&into, &Attended { values: more, log_sums: sums })?;
        Ok((into.values, into.log_sums))
    });
}
