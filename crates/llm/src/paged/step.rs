//! The index tensors that tell the kernels about one step.

use std::cell::OnceCell;

use packrt::{Device, Result, Tensor};

use super::layout::{LayerKind, Layout};
use super::pages::Page;
use super::sequence::Sequence;
use crate::indices::{upload, upload_list};

/// Zero, then the sum so far after each count.
fn bounds(counts: impl Iterator<Item = usize>, device: Device) -> Result<Tensor> {
    let sums = counts.scan(0, |sum, count| {
        *sum += count as i32;
        Some(*sum)
    });
    upload_list([0].into_iter().chain(sums), device)
}

/// The keys that some queries see: the slots of `pages` up to `end`, less a gap.
struct Span<'a> {
    pages: &'a [Page],
    end: usize,
    gap: std::ops::Range<usize>,
    first_position: usize,
}

impl<'a> Span<'a> {
    fn whole(sequence: &'a Sequence) -> Self {
        let sink = if sequence.gap > 0 { sequence.sink } else { 0 };
        let gap = sink..sink + sequence.gap;
        Self { pages: &sequence.pages, end: sequence.end(), gap, first_position: 0 }
    }

    /// What a local layer sees from `token`.
    fn local(sequence: &'a Sequence, token: usize, layout: &Layout) -> Self {
        let (first, size) = ((token + 1).saturating_sub(layout.layer_window), layout.page_size);
        let pages = &sequence.pages[first / size..=token / size];
        let end = token + 1 - first / size * size;
        Self { pages, end, gap: 0..first % size, first_position: first }
    }
}

pub(super) struct PageTable {
    pub(super) bounds: Tensor,
    pub(super) pages: Tensor,
    pub(super) lengths: Tensor,
    pub(super) first_positions: Tensor,
    /// Whether it is for the sliding kernels, which take three rows of lengths.
    pub(super) has_gaps: bool,
}

impl PageTable {
    fn new(spans: &[Span<'_>], has_gaps: bool, layout: &Layout) -> Result<Self> {
        let (count, device) = (spans.len(), layout.device);
        let row = |field: fn(&Span<'_>, usize) -> usize| {
            spans.iter().map(move |span| field(span, layout.page_size) as i32)
        };
        let last = row(|span, size| span.end - span.pages.len().saturating_sub(1) * size);
        let lengths = if has_gaps {
            let rows = last.chain(row(|span, _| span.gap.end)).chain(row(|span, _| span.gap.start));
            upload(&Vec::from_iter(rows), &[3, count], device)?
        } else {
            upload_list(last, device)?
        };
        // One more, since an empty tensor has no buffer to bind to a kernel.
        let pages = spans.iter().flat_map(|span| span.pages).copied().chain([0]);
        Ok(Self {
            bounds: bounds(spans.iter().map(|span| span.pages.len()), device)?,
            pages: upload_list(pages, device)?,
            lengths,
            first_positions: upload_list(row(|span, _| span.first_position), device)?,
            has_gaps,
        })
    }

    fn of(sequences: &[Sequence], layout: &Layout) -> Result<Self> {
        Self::new(&Vec::from_iter(sequences.iter().map(Span::whole)), layout.slides, layout)
    }
}

pub(super) struct TreeMask {
    pub(super) bounds: Tensor,
    pub(super) spans: Tensor,
}

pub(super) struct Step {
    pub(super) tokens: usize,
    /// Whether each sequence has one new token.
    pub(super) is_decode: bool,
    pub(super) token_bounds: Tensor,
    pub(super) positions: Tensor,
    pub(super) first_positions: Tensor,
    pub(super) slots: Tensor,
    pub(super) before: Vec<Sequence>,
    old: OnceCell<PageTable>,
    pub(super) all: PageTable,
    /// A window for each new token.
    pub(super) local: Option<PageTable>,
    pub(super) tree: Option<TreeMask>,
}

impl Step {
    pub(super) fn new(before: Vec<Sequence>, after: &[Sequence], layout: &Layout) -> Result<Self> {
        let device = layout.device;
        let (mut positions, mut slots) = (Vec::new(), Vec::new());
        for (old, new) in before.iter().zip(after) {
            let (root, guessed) = (old.length - old.tree.len(), old.tree.len());
            let depth = |nth| if new.tree.is_empty() { nth } else { new.tree.depth(guessed + nth) };
            positions.extend((0..new.appended).map(|nth| (root + depth(nth)) as i32));
            slots.extend(new.new_slots(old.length, layout.page_size));
        }
        let local = layout.layers.contains(&LayerKind::Local).then(|| {
            let spans = after.iter().flat_map(|new| {
                (new.length - new.appended..new.length).map(|token| Span::local(new, token, layout))
            });
            PageTable::new(&Vec::from_iter(spans), true, layout)
        });
        let tree = after.iter().any(|new| !new.tree.is_chain()).then(|| {
            let spans = Vec::from_iter(after.iter().flat_map(|new| new.tree.spans()));
            Ok::<_, packrt::Error>(TreeMask {
                bounds: bounds(after.iter().map(|new| new.tree.len()), device)?,
                spans: upload(&spans, &[spans.len() / 2, 2], device)?,
            })
        });
        Ok(Self {
            tokens: slots.len(),
            is_decode: slots.len() == after.len(),
            token_bounds: bounds(after.iter().map(|new| new.appended), device)?,
            positions: upload_list(positions, device)?,
            first_positions: upload_list(before.iter().map(|old| old.length as i32), device)?,
            slots: upload_list(slots, device)?,
            old: OnceCell::new(),
            all: PageTable::of(after, layout)?,
            local: local.transpose()?,
            tree: tree.transpose()?,
            before,
        })
    }

    /// The tokens from before the step, which only sliding windows and cross-attention ask for.
    pub(super) fn old(&self, layout: &Layout) -> Result<&PageTable> {
        if let Some(table) = self.old.get() {
            return Ok(table);
        }
        PageTable::of(&self.before, layout).map(|table| self.old.get_or_init(|| table))
    }

    /// Whether a tree has nodes from an earlier step.
    pub(super) fn continues_tree(&self) -> bool {
        self.before.iter().any(|old| !old.tree.is_empty())
    }
}
