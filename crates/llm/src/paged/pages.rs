//! The pages' memory, and who holds each.

use std::collections::BTreeSet;

use packrt::{Result, Tensor};

use super::layout::Layout;
use crate::checks::ensure;

pub(super) type Page = i32;

const FIRST_PAGES: usize = 8;

/// Memory grows with use, so a long context costs nothing until it is filled.
pub(super) struct Pages {
    pub(super) layers: Vec<Tensor>,
    /// How many sequences have each of the pages that have memory.
    holders: Vec<u32>,
    free: BTreeSet<Page>,
    limit: usize,
}

impl Pages {
    pub(super) fn new(layout: &Layout) -> Result<Self> {
        let layers = layout.layers.iter().map(|kind| layout.allocate_pages(*kind, 0));
        let layers = layers.collect::<Result<_>>()?;
        let mut pages =
            Self { layers, holders: vec![], free: BTreeSet::new(), limit: layout.page_count };
        pages.reserve(layout, 1)?;
        Ok(pages)
    }

    pub(super) fn available(&self) -> usize {
        self.limit - self.holders.len() + self.free.len()
    }

    pub(super) fn holders(&self, page: Page) -> u32 {
        self.holders[page as usize]
    }

    /// The lowest `count` free pages, which stay free until they are held.
    pub(super) fn reserve(&mut self, layout: &Layout, count: usize) -> Result<Vec<Page>> {
        let available = self.available();
        ensure!(
            count <= available,
            OUT_OF_MEMORY,
            "the KV cache is full: {count} more pages are needed, and {available} are free"
        );
        if count > self.free.len() {
            let old = self.holders.len();
            let new = (old + count - self.free.len()).max(2 * old).max(FIRST_PAGES).min(self.limit);
            for (layer, kind) in self.layers.iter_mut().zip(&layout.layers) {
                let larger = layout.allocate_pages(*kind, new)?;
                larger.slice(0, ..old)?.copy_from(&layer.slice(0, ..old)?)?;
                *layer = larger;
            }
            self.holders.resize(new, 0);
            self.free.extend(old as Page..new as Page);
        }
        Ok(self.free.iter().take(count).copied().collect())
    }

    pub(super) fn hold(&mut self, pages: &[Page]) {
        for &page in pages {
            if self.holders(page) == 0 {
                self.free.remove(&page);
            }
            self.holders[page as usize] += 1;
        }
    }

    pub(super) fn release(&mut self, pages: &[Page]) {
        for &page in pages {
            self.holders[page as usize] -= 1;
            if self.holders(page) == 0 {
                self.free.insert(page);
            }
        }
    }
}
