//! The paged KV cache. The kernels come with the model; this decides what they read and write.

mod attention;
mod cache;
mod kernels;
mod layout;
mod pages;
mod reserved;
mod sequence;
mod step;
mod tree;

pub(crate) use attention::Attended;
pub(crate) use cache::Cache;

/// The cache as models hold it.
pub(crate) struct PagedCache(pub(crate) std::sync::Mutex<Cache>);

impl packrt::NativeType for PagedCache {
    const TYPE_KEY: &'static str = "relax.vm.PagedAttentionKVCache";
}
