//! Where a sequence's tokens are.

use super::pages::Page;
use super::tree::Tree;

/// Stands for a page that a step will take once it is sure to succeed.
pub(super) const WANTED: Page = -1;

/// Its tokens fill its pages in order, but for one gap after the sink of a sliding window.
#[derive(Clone, Default)]
pub(super) struct Sequence {
    pub(super) pages: Vec<Page>,
    pub(super) length: usize,
    /// How many tokens lie in the whole pages that a fork has shared.
    pub(super) forked: usize,
    pub(super) window: Option<usize>,
    /// How many of its first tokens never slide out.
    pub(super) sink: usize,
    pub(super) gap: usize,
    /// Its last tokens, if they are guesses that have not been committed.
    pub(super) tree: Tree,
    /// How many tokens its last step added.
    pub(super) appended: usize,
}

impl Sequence {
    /// A token's place, counted through this sequence's pages.
    fn offset(&self, token: usize) -> usize {
        if token < self.sink { token } else { token + self.gap }
    }

    /// A token's place, counted through all pages.
    pub(super) fn slot(&self, token: usize, page_size: usize) -> i32 {
        let offset = self.offset(token);
        self.pages[offset / page_size] * page_size as i32 + (offset % page_size) as i32
    }

    pub(super) fn end(&self) -> usize {
        self.length + self.gap
    }

    /// The last page and the slots used in it, if the next token would go there too.
    pub(super) fn open_page(&self, page_size: usize) -> Option<(Page, usize)> {
        let used = self.end() % page_size;
        self.pages.last().filter(|_| used > 0).map(|page| (*page, used))
    }

    /// Gives the pages that it no longer needs.
    pub(super) fn truncate(&mut self, length: usize, page_size: usize) -> Vec<Page> {
        if length <= self.sink {
            self.gap = 0;
        }
        self.length = length;
        self.appended = 0;
        self.forked = self.forked.min(length / page_size * page_size);
        self.pages.split_off(self.end().div_ceil(page_size))
    }

    /// Makes room for more tokens, in `WANTED` pages. Gives the pages that slid out.
    pub(super) fn extend(&mut self, count: usize, page_size: usize) -> Vec<Page> {
        self.length += count;
        self.appended = count;
        self.pages.resize(self.end().div_ceil(page_size), WANTED);
        let excess = self.window.map_or(0, |window| self.length.saturating_sub(window));
        self.length -= excess;
        self.gap += excess;
        let after_sink = self.sink.div_ceil(page_size);
        let unused = ((self.sink + self.gap) / page_size).saturating_sub(after_sink);
        if unused == 0 {
            return Vec::new();
        }
        self.gap -= unused * page_size;
        self.pages.drain(after_sink..after_sink + unused).filter(|page| *page != WANTED).collect()
    }

    /// Where the tokens go that took it from `old_length` to now: -1 for those that slid out.
    pub(super) fn new_slots(&self, old_length: usize, page_size: usize) -> Vec<i32> {
        let slid = old_length + self.appended - self.length;
        let slot = |token| match token {
            _ if token < self.sink => self.slot(token, page_size),
            _ if token < self.sink + slid => -1,
            _ => self.slot(token - slid, page_size),
        };
        (old_length..old_length + self.appended).map(slot).collect()
    }
}
