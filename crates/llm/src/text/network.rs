//! The compiled model, through the entry points that MLC-LLM defines.

use std::sync::MutexGuard;

use packrt::{
    Model, ModelFunction, Native, Recordings, Result, Shape, Stream, Tensor, Value, ValueRef,
    Weights,
};
use serde::Deserialize;

use super::candidates::Candidates;
use super::folder::{Config, json};
use crate::checks::{ensure, error, lock};
use crate::indices::upload_list;
use crate::paged::{Cache, PagedCache};

/// TVM's attention kernels are compiled for this size alone.
pub(super) const PAGE_SIZE: usize = 16;
const MOST_CACHED_TOKENS: usize = 1 << 28;
const DECODE: &str = "batch_decode";

/// What a library's `_metadata` function returns.
#[derive(Deserialize)]
struct Metadata {
    params: Vec<Parameter>,
    kv_state_kind: String,
    context_window_size: i64,
    prefill_chunk_size: usize,
    max_batch_size: usize,
    tensor_parallel_shards: usize,
    long_from: Option<usize>,
    #[serde(default)]
    packrt: Description,
}

/// What `packrt-compile` adds.
#[derive(Default, Deserialize)]
struct Description {
    /// The functions that only enqueue work on the device, and never wait for it.
    #[serde(default)]
    replayed: Vec<String>,
}

#[derive(Deserialize)]
struct Parameter {
    name: String,
    dtype: String,
    /// An extent that the library leaves open is -1, or a name.
    shape: Vec<serde_json::Value>,
}

#[derive(Clone)]
pub(super) struct Network {
    /// The most tokens in a sequence.
    pub(super) context: usize,
    /// A sliding window and its sink.
    pub(super) window: Option<(usize, usize)>,
    /// The most tokens, and the most sequences, in a step.
    pub(super) chunk: usize,
    pub(super) batch: usize,
    pub(super) device: packrt::Device,
    embed: ModelFunction,
    /// Past this length, all of a sequence is computed with other positions.
    long_from: Option<usize>,
    /// For sequences up to that length, and for longer ones.
    prefill: [ModelFunction; 2],
    decode: [ModelFunction; 2],
    /// Present if graphs may stand in for `decode`.
    graphs: Option<Recordings>,
    /// Present if it is worth summarizing the logits where they are.
    candidates: Option<ModelFunction>,
    weights: Value,
    cache: Native<PagedCache>,
    /// The function that makes a cache, and its arguments.
    recipe: (ModelFunction, [Shape; 5]),
}

impl Network {
    pub(super) fn new(
        model: &Model,
        weights: Weights,
        config: &Config,
        cache_tokens: Option<usize>,
    ) -> Result<Self> {
        let text: String = model.call("_metadata", ())?;
        let metadata: Metadata =
            json(&text).map_err(|cause| cause.context("the library's _metadata"))?;
        let (kind, shards) = (&metadata.kv_state_kind, metadata.tensor_parallel_shards);
        ensure!(kind == "kv_cache", UNSUPPORTED, "expected a model with a KV cache, got {kind}");
        ensure!(shards == 1, UNSUPPORTED, "expected a model for one device, got {shards} shards");

        let size = |number: i64| usize::try_from(number).ok().filter(|size| *size > 0);
        let sink = size(config.attention_sink_size).unwrap_or(0);
        let window = size(config.sliding_window_size).map(|window| (window, sink));
        let limits = [config.context_window_size, metadata.context_window_size];
        let context = limits.into_iter().filter_map(size).min().unwrap_or(MOST_CACHED_TOKENS);
        ensure!(cache_tokens != Some(0), VALUE, "expected a cache of at least one token, got 0");
        let context = context.min(cache_tokens.filter(|_| window.is_none()).unwrap_or(usize::MAX));
        let chunk = config.prefill_chunk_size.min(metadata.prefill_chunk_size);
        let batch = metadata.max_batch_size.min(chunk);
        let longest = window.map_or(context, |(window, _)| window).next_multiple_of(PAGE_SIZE);
        let capacity = longest
            .saturating_mul(batch)
            .min(cache_tokens.unwrap_or(usize::MAX))
            .max(longest)
            .min(MOST_CACHED_TOKENS);
        let sizes = [batch, capacity, chunk, PAGE_SIZE, usize::from(window.is_some())];
        let recipe =
            (model.function("create_tir_paged_kv_cache")?, sizes.map(|size| Shape::new([size])));
        let is_on_gpu = !model.device().is_host();
        let is_replayed = is_on_gpu && metadata.packrt.replayed.iter().any(|name| name == DECODE);
        let both = |name: &str| -> Result<_> {
            let ending = if metadata.long_from.is_some() { "_long" } else { "" };
            Ok([model.function(name)?, model.function(&format!("{name}{ending}"))?])
        };
        Ok(Self {
            long_from: metadata.long_from,
            context,
            window,
            chunk,
            batch,
            device: model.device(),
            embed: model.function("embed")?,
            prefill: both("batch_prefill")?,
            decode: both(DECODE)?,
            graphs: is_replayed.then(Recordings::default),
            candidates: model.function("candidates").ok().filter(|_| is_on_gpu),
            weights: in_order(&weights.to_device(model.device())?, &metadata.params)?,
            cache: new_cache(&recipe)?,
            recipe,
        })
    }

    pub(super) fn with_empty_cache(&self) -> Result<Self> {
        Ok(Self { cache: new_cache(&self.recipe)?, ..self.clone() })
    }

    pub(super) fn cache(&self) -> MutexGuard<'_, Cache> {
        lock(&self.cache.0)
    }

    pub(super) fn is_long(&self, length: usize) -> bool {
        self.long_from.is_some_and(|most| length > most)
    }

    /// Runs the step that is open in the cache, and gives the logits after each sequence's tokens.
    pub(super) fn forward(
        &self,
        tokens: &[u32],
        lengths: &[usize],
        is_long: bool,
    ) -> Result<Vec<Tensor>> {
        let stream = Stream::current(self.device)?;
        let outcome = self.enqueue(tokens, lengths, is_long.into());
        // Even after a failure, since other threads have other streams.
        let waited = stream.synchronize();
        let logits = outcome.and_then(|logits| waited.map(|()| logits))?;
        let width = logits.len() / lengths.len();
        let rows = logits.reshape([logits.len()])?;
        (0..lengths.len()).map(|row| rows.slice(0, row * width..(row + 1) * width)).collect()
    }

    fn enqueue(&self, tokens: &[u32], lengths: &[usize], variant: usize) -> Result<Tensor> {
        let ids = upload_list(tokens.iter().map(|token| *token as i32), self.device)?;
        let embedded: Tensor = self.embed.call((ids, &self.weights))?;
        let (rows, width) = (tokens.len(), embedded.len() / tokens.len());
        if rows == lengths.len() {
            return self.decode(embedded.reshape([rows, 1, width])?, variant);
        }
        let lasts = lengths.iter().scan(-1, |last, length| {
            *last += *length as i32;
            Some(*last)
        });
        let (input, lasts) =
            (embedded.reshape([1, rows, width])?, upload_list(lasts, self.device)?);
        let (logits, _): (Tensor, Value) =
            self.prefill[variant].call((input, lasts, &self.cache, &self.weights))?;
        Ok(logits)
    }

    #[expect(unsafe_code, reason = "a graph has addresses built in")]
    fn decode(&self, embedded: Tensor, variant: usize) -> Result<Tensor> {
        let decode = |embedded: &Tensor| {
            let (logits, _): (Tensor, Value) =
                self.decode[variant].call((embedded, &self.cache, &self.weights))?;
            Ok(logits)
        };
        let Some(graphs) = &self.graphs else { return decode(&embedded) };
        let (embedded, state) = (Value::from(embedded), Value::new(self.cache().tensors())?);
        let body = |args: &[ValueRef<'_>]| decode(&args[0].get()?).map(Value::from);
        // SAFETY: the library says that `decode` only enqueues work, and it changes no input. With
        // one token for each sequence and no trees, the cache's part of that depends only on the
        // tensors in `state`. Whatever shares `graphs` keeps the kernels and the weights.
        unsafe { graphs.call(self.device, variant, &[embedded.as_ref(), state.as_ref()], &body) }?
            .get()
    }

    pub(super) fn can_summarize(&self, logits: &Tensor) -> bool {
        self.candidates.is_some() && logits.len() <= Candidates::LARGEST_VOCABULARY
    }

    /// What the device says of `logits` at the inverse temperature in `scale`, if they are sound.
    pub(super) fn summarize(&self, logits: &Tensor, scale: &Tensor) -> Result<Option<Candidates>> {
        let Some(candidates) = &self.candidates else { return Ok(None) };
        let summary: Tensor = candidates.call((logits, scale, &self.weights))?;
        Ok(Candidates::new(&summary.to_vec()?, logits.len()))
    }
}

fn new_cache((create, sizes): &(ModelFunction, [Shape; 5])) -> Result<Native<PagedCache>> {
    let cache: Native<PagedCache> = create.call(sizes.clone())?;
    // `forward` sees to that.
    lock(&cache.0).is_waited_for = true;
    Ok(cache)
}

fn in_order(weights: &Weights, wanted: &[Parameter]) -> Result<Value> {
    let find = |Parameter { name, dtype, shape }: &Parameter| {
        let tensor = weights.get(name).ok_or_else(|| error!(KEY, "the weights lack `{name}`"))?;
        let fits = |(wanted, got): (&serde_json::Value, &usize)| {
            wanted.as_u64().is_none_or(|n| n == *got as u64)
        };
        ensure!(
            tensor.dtype() == dtype.parse()?
                && shape.len() == tensor.shape().len()
                && shape.iter().zip(tensor.shape()).all(fits),
            VALUE,
            "the weights are not this library's: expected `{name}` to be {dtype}{}, got {}{:?}",
            serde_json::Value::from(shape.clone()),
            tensor.dtype(),
            tensor.shape()
        );
        Ok(tensor.clone())
    };
    Value::new(wanted.iter().map(find).collect::<Result<Vec<_>>>()?)
}
