//! One layer's attention in the open step.

use packrt::{DataType, Result, Tensor, Value};

use super::cache::Cache;
use super::kernels::{Kernels, TreeKernel};
use super::layout::{LayerKind, Layout, Rope};
use super::step::{PageTable, Step};
use crate::checks::{ensure, expect_tensor, no_step};

/// What TVM gives local layers, whatever the model's own settings.
const LOCAL_ROPE: (f64, f64) = (1.0, 10_000.0);

/// More arguments than a tuple takes.
macro_rules! values {
    ($($value:expr),+ $(,)?) => { [$(Value::new($value)?),+] };
}

/// Weighted values, and the logarithm of the weights' sum, by which two such results are merged.
pub(crate) struct Attended {
    pub(crate) values: Tensor,
    pub(crate) log_sums: Tensor,
}

pub(crate) struct Layer<'a> {
    kind: LayerKind,
    pages: &'a Tensor,
    scale: f64,
    layout: &'a Layout,
    step: &'a Step,
    kernels: &'a mut Kernels,
}

impl Cache {
    /// `scale` multiplies the scores.
    pub(crate) fn layer(&mut self, number: usize, scale: f64) -> Result<Layer<'_>> {
        Ok(Layer {
            kind: self.layout.kind(number)?,
            pages: &self.pages.layers[number],
            scale,
            layout: &self.layout,
            step: self.step.as_ref().ok_or_else(no_step)?,
            kernels: &mut self.kernels,
        })
    }

    pub(crate) fn positions(&self) -> Result<Tensor> {
        Ok(self.step.as_ref().ok_or_else(no_step)?.positions.clone())
    }

    pub(crate) fn merge(&self, into: &Attended, other: &Attended) -> Result<()> {
        let args = (&into.values, &into.log_sums, &other.values, &other.log_sums);
        self.kernels.merge_for_model.run(args)
    }
}

impl Layer<'_> {
    /// Splits and rotates the step's queries, keys and values, stores the last two, and attends.
    pub(crate) fn attend_fused(&mut self, fused: &Tensor, out: &Tensor) -> Result<()> {
        let Layout { query_heads, key_heads, key_size, .. } = *self.layout;
        let (layout, step) = (self.layout, self.step);
        ensure!(self.kind != LayerKind::Latent, UNSUPPORTED, "an MLA layer has no fused attention");
        // A model may pad its batch with rows at the end.
        let rows = fused.shape().first().map_or(0, |rows| *rows).max(step.tokens);
        expect_tensor("qkv", fused, layout.dtype, &[rows, query_heads + 2 * key_heads, key_size])?;
        expect_tensor("the result", out, layout.dtype, &[rows, query_heads, key_size])?;
        let (fused, out) = (fused.slice(0, ..step.tokens)?, out.slice(0, ..step.tokens)?);

        let part = |heads| layout.allocate(&[step.tokens, heads, key_size]);
        let (queries, keys, values) = (part(query_heads)?, part(key_heads)?, part(key_heads)?);
        let rotation = match &layout.rope_factors {
            Some(factors) => factors.clone().into(),
            None => Value::new(i64::from(layout.rope == Rope::BeforeStoring))?,
        };
        self.kernels.split.run((&fused, &step.positions, &queries, &keys, &values, rotation))?;
        let append = (self.pages, &keys, &values, &step.slots);
        if !layout.slides {
            self.kernels.append.run(append)?;
        }
        self.attend(&queries, &keys, &values, out)?;
        // These may overwrite tokens that the step still had to see.
        if layout.slides { self.kernels.append.run(append) } else { Ok(()) }
    }

    /// For a layer that reads the keys and values which this one has just stored.
    pub(crate) fn attend_shared(
        &mut self,
        [queries, keys, values]: [&Tensor; 3],
        out: Tensor,
    ) -> Result<()> {
        ensure!(self.kind != LayerKind::Latent, UNSUPPORTED, "an MLA layer cannot be shared");
        ensure!(!self.layout.slides, UNSUPPORTED, "a layer with sliding windows cannot be shared");
        self.expect_queries(queries)?;
        self.attend(queries, keys, values, out)
    }

    /// The step's tokens attend to each other.
    pub(crate) fn attend_new(
        &mut self,
        [queries, keys, values]: [&Tensor; 3],
        out: &Attended,
    ) -> Result<()> {
        let (step, (rotates, rope_scale, theta)) = (self.step, self.rope());
        let rows = [queries, keys, values].map(|tensor| tensor.shape().first().map_or(0, |n| *n));
        let tokens = step.tokens;
        ensure!(rows == [tokens; 3], VALUE, "expected {tokens} rows of q, k and v, got {rows:?}");
        ensure!(!step.continues_tree(), UNSUPPORTED, "self-attention cannot add to a token tree");
        let bounds = &step.token_bounds;
        let inputs = values![queries, bounds, keys, values, bounds, &step.positions];
        let outputs = values![&out.values, &out.log_sums];
        let settings = values![rotates, rope_scale, theta, self.scale];
        if let Some(tree) = &step.tree {
            let mask = values![&tree.bounds, &tree.spans];
            let args = [&inputs[..], &mask, &outputs, &settings].concat();
            return self.kernels.run_tree(TreeKernel::Ragged, &args);
        }
        let (first, causal) = (values![&step.first_positions], values![1]);
        self.kernels.ragged.run(&[&inputs[..], &first, &outputs, &causal, &settings].concat())
    }

    /// The step's tokens attend to the earlier ones. As on TVM, a decoding step includes its own.
    pub(crate) fn attend_stored(&mut self, queries: &Tensor, out: &Attended) -> Result<()> {
        self.expect_queries(queries)?;
        let step = self.step;
        ensure!(
            self.kind != LayerKind::Local && !step.continues_tree(),
            UNSUPPORTED,
            "cross-attention does not go with a layer's own window, or adding to a token tree"
        );
        let table =
            if step.is_decode && !self.layout.slides { &step.all } else { step.old(self.layout)? };
        if self.kind != LayerKind::Latent {
            return self.paged(queries, table, false, out);
        }
        let PageTable { bounds, pages, lengths, .. } = table;
        let Attended { values, log_sums } = out;
        let (tokens, scale) = (&step.token_bounds, self.scale);
        let args =
            (queries, tokens, self.pages, bounds, pages, lengths, values, log_sums, 0, scale);
        self.kernels.latent.run(args)
    }

    pub(crate) fn append_latent(&self, latent: &Tensor) -> Result<()> {
        ensure!(self.kind == LayerKind::Latent, UNSUPPORTED, "the layer is not an MLA layer");
        expect_tensor("kv", latent, self.layout.dtype, &[self.step.tokens, self.layout.key_size])?;
        self.kernels.append_latent.run((self.pages, latent, &self.step.slots))
    }

    fn attend(
        &mut self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        out: Tensor,
    ) -> Result<()> {
        let (step, out) = (self.step, self.with_log_sums(out)?);
        if self.layout.slides {
            let earlier = self.with_log_sums(self.layout.allocate(out.values.shape())?)?;
            self.attend_new([queries, keys, values], &out)?;
            self.paged(queries, step.old(self.layout)?, false, &earlier)?;
            let args = (&out.values, &out.log_sums, &earlier.values, &earlier.log_sums);
            return self.kernels.merge.run(args);
        }
        let local = step.local.as_ref().filter(|_| self.kind == LayerKind::Local);
        self.paged(queries, local.unwrap_or(&step.all), true, &out)
    }

    /// `includes_step` says that the table ends with the step's own tokens.
    fn paged(
        &mut self,
        queries: &Tensor,
        table: &PageTable,
        includes_step: bool,
        out: &Attended,
    ) -> Result<()> {
        let (step, (rotates, rope_scale, theta)) = (self.step, self.rope());
        let PageTable { bounds, pages, lengths, first_positions, has_gaps } = table;
        let keys = values![self.pages, bounds, pages, lengths, first_positions, &step.positions];
        let outputs = values![&out.values, &out.log_sums];
        let settings = values![rotates, rope_scale, theta, self.scale];
        let (queries, kernels) = (values![queries, &step.token_bounds], &mut *self.kernels);
        if let Some(tree) = step.tree.as_ref().filter(|_| includes_step) {
            let mask = values![&tree.bounds, &tree.spans];
            let args = [&queries[..], &keys, &outputs, &settings, &mask].concat();
            kernels.run_tree(TreeKernel::Paged, &args)
        } else if step.is_decode || self.kind == LayerKind::Local {
            let kernel = if *has_gaps { &kernels.decode_sliding } else { &kernels.decode };
            kernel.run(&[&queries[..1], &keys, &outputs, &settings].concat())
        } else {
            let kernel = if *has_gaps { &kernels.prefill_sliding } else { &kernels.prefill };
            let causal = values![i64::from(includes_step)];
            kernel.run(&[&queries[..], &keys, &outputs, &causal, &settings].concat())
        }
    }

    /// Whether the attention kernels rotate, and by what scale and base.
    fn rope(&self) -> (i64, f64, f64) {
        let Layout { rope, rope_scale, rope_theta, .. } = *self.layout;
        let (scale, theta) =
            if self.kind == LayerKind::Local { LOCAL_ROPE } else { (rope_scale, rope_theta) };
        (i64::from(rope == Rope::Inline && self.kind != LayerKind::Latent), scale, theta)
    }

    fn expect_queries(&self, queries: &Tensor) -> Result<()> {
        let Layout { query_heads, key_size, dtype, .. } = *self.layout;
        expect_tensor("q", queries, dtype, &[self.step.tokens, query_heads, key_size])
    }

    fn with_log_sums(&self, values: Tensor) -> Result<Attended> {
        let shape = [self.step.tokens, self.layout.query_heads];
        Ok(Attended { values, log_sums: Tensor::empty(shape, DataType::F32, self.layout.device)? })
    }
}
