//! The sizes and settings that a model asks for.

use packrt::{DataType, Device, Result, Shape, Tensor, ValueKind, ValueRef};

use crate::checks::{argument, ensure, error};

/// Kernels address tokens with 32 bits.
const MOST_TOKENS: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LayerKind {
    Full,
    /// MLA: one compressed vector for each token.
    Latent,
    /// Sees only the last `layer_window` tokens.
    Local,
}

/// Where the rotary embedding is applied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rope {
    None,
    BeforeStoring,
    /// In the attention kernels, so that a token's position may change.
    Inline,
}

pub(super) struct Layout {
    pub(super) page_count: usize,
    pub(super) page_size: usize,
    pub(super) chunk_size: usize,
    /// Whether sequences may have sliding windows.
    pub(super) slides: bool,
    pub(super) layer_window: usize,
    pub(super) layers: Vec<LayerKind>,
    pub(super) query_heads: usize,
    pub(super) key_heads: usize,
    pub(super) key_size: usize,
    pub(super) rope: Rope,
    pub(super) rope_scale: f64,
    pub(super) rope_theta: f64,
    pub(super) rope_factors: Option<Tensor>,
    pub(super) dtype: DataType,
    pub(super) device: Device,
}

impl Layout {
    /// From the first 13 arguments of the constructor.
    pub(super) fn new(args: &[ValueRef<'_>]) -> Result<Self> {
        let sizes: Shape = argument(args, 0)?;
        let (&[sequences, capacity, chunk_size, page_size, sliding], rest @ ([] | [_])) =
            sizes.split_at(sizes.len().min(5))
        else {
            return Err(error!(VALUE, "expected 5 or 6 sizes, got {}", sizes.len()));
        };
        let layer_window = rest.first().copied().unwrap_or(1024);
        let (query_heads, key_heads) = (argument(args, 2)?, argument(args, 3)?);

        for (name, size) in [
            ("number of sequences", sequences),
            ("capacity", capacity),
            ("chunk size", chunk_size),
            ("page size", page_size),
            ("window", layer_window),
            ("number of heads", query_heads),
            ("number of key heads", key_heads),
        ] {
            let is_usable = (1..=MOST_TOKENS).contains(&size);
            ensure!(is_usable, VALUE, "expected a {name} from 1 to {MOST_TOKENS}, got {size}");
        }
        // A window's ends, and the end of its sink, may each fall inside a page.
        let page_count = capacity.div_ceil(page_size) + 1 + sliding.min(1) * 2 * sequences;
        let slots = page_count.saturating_mul(page_size);
        ensure!(slots < 2 * MOST_TOKENS, VALUE, "expected under 2^31 slots, got {slots}");

        let layers = layer_kinds(&argument(args, 1)?, &argument(args, 6)?)?;
        ensure!(
            !argument::<bool>(args, 7)?,
            UNSUPPORTED,
            "transfers between machines (enable_disaggregation) are not supported"
        );
        let slides = sliding != 0 && !layers.contains(&LayerKind::Local);
        let is_latent = layers.contains(&LayerKind::Latent);
        ensure!(!(slides && is_latent), UNSUPPORTED, "MLA cannot have a sliding window");
        let rope = match (argument::<i64>(args, 8)?, sliding) {
            (0, _) => Rope::None,
            (1, 0) => Rope::BeforeStoring,
            (1 | 2, _) => Rope::Inline,
            (other, _) => return Err(error!(VALUE, "expected a RoPE mode up to 2, got {other}")),
        };
        let has_factors = args[11].kind() == ValueKind::Tensor;
        ensure!(
            !has_factors || rope == Rope::BeforeStoring,
            UNSUPPORTED,
            "RoPE factors need the normal RoPE mode, and no sliding window"
        );
        let sample: Tensor = argument(args, 12)?;
        Ok(Self {
            page_count,
            page_size,
            chunk_size,
            slides,
            layer_window,
            layers,
            query_heads,
            key_heads,
            key_size: argument(args, 4)?,
            rope,
            rope_scale: argument(args, 9)?,
            rope_theta: argument(args, 10)?,
            rope_factors: has_factors.then(|| argument(args, 11)).transpose()?,
            dtype: sample.dtype(),
            device: sample.device(),
        })
    }

    pub(super) fn kind(&self, layer: usize) -> Result<LayerKind> {
        let count = self.layers.len();
        let kind = self.layers.get(layer).copied();
        kind.ok_or_else(|| error!(INDEX, "expected a layer below {count}, got {layer}"))
    }

    pub(super) fn shape_of_pages(&self, kind: LayerKind, count: usize) -> Vec<usize> {
        match kind {
            LayerKind::Latent => vec![count, self.page_size, self.key_size],
            _ => vec![count, 2, self.key_heads, self.page_size, self.key_size],
        }
    }

    pub(super) fn allocate(&self, shape: &[usize]) -> Result<Tensor> {
        Tensor::empty(shape, self.dtype, self.device)
    }
}

fn layer_kinds(partition: &Shape, codes: &Shape) -> Result<Vec<LayerKind>> {
    ensure!(
        **partition == [0, codes.len()] && !codes.is_empty(),
        UNSUPPORTED,
        "expected all {} layers in one pipeline stage, got the stages {:?}",
        codes.len(),
        &**partition
    );
    let kind = |code: &usize| match code {
        0 => Ok(LayerKind::Full),
        1 => Ok(LayerKind::Latent),
        3 => Ok(LayerKind::Local),
        _ => Err(error!(UNSUPPORTED, "expected the attention kind 0, 1 or 3, got {code}")),
    };
    codes.iter().map(kind).collect()
}
