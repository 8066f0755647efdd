//! The pages' memory, and who holds each.

use std::collections::BTreeSet;
use std::sync::Arc;

use packrt::{Device, Result, Tensor};

use super::layout::{LayerKind, Layout};
use super::reserved::{Reserved, bytes_of};
use crate::checks::ensure;

pub(super) type Page = i32;

const FIRST_PAGES: usize = 8;
/// The addresses that one cache sets aside. Some systems give a process only 512 GiB.
const MOST_RESERVED: usize = 64 << 30;

/// Memory grows with use, so a long context costs nothing until it is filled.
pub(super) struct Pages {
    pub(super) layers: Vec<Tensor>,
    /// Where each layer grows in place. A GPU has none, as its copies are quick.
    rooms: Vec<Option<Arc<Reserved>>>,
    /// How many sequences have each of the pages that have memory.
    holders: Vec<u32>,
    free: BTreeSet<Page>,
    limit: usize,
}

impl Pages {
    pub(super) fn new(layout: &Layout) -> Result<Self> {
        let empty = |kind: &LayerKind| layout.allocate(&layout.shape_of_pages(*kind, 0));
        let room = |kind: &LayerKind| {
            let most = bytes_of(&layout.shape_of_pages(*kind, layout.page_count), layout.dtype)?;
            let share = most.min(MOST_RESERVED / layout.layers.len());
            (layout.device == Device::CPU).then(|| Reserved::new(share))?
        };
        let mut pages = Self {
            layers: layout.layers.iter().map(empty).collect::<Result<_>>()?,
            rooms: layout.layers.iter().map(room).collect(),
            holders: vec![],
            free: BTreeSet::new(),
            limit: layout.page_count,
        };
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
            for ((layer, room), kind) in
                self.layers.iter_mut().zip(&mut self.rooms).zip(&layout.layers)
            {
                let shape = layout.shape_of_pages(*kind, new);
                if let Some(larger) = room.as_ref().and_then(|it| it.tensor(&shape, layout.dtype)) {
                    *layer = larger?;
                    continue;
                }
                let larger = layout.allocate(&shape)?;
                larger.slice(0, ..old)?.copy_from(&layer.slice(0, ..old)?)?;
                (*layer, *room) = (larger, None);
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
