//! What the paged cache and the recurrent state have in common.

use packrt::Result;

/// A call that fails changes nothing.
pub(crate) trait State {
    fn clear(&mut self);
    fn add(&mut self, id: i64) -> Result<()>;
    fn remove(&mut self, id: i64) -> Result<()>;
    /// The child starts with the parent's first `at` tokens, or all of them.
    fn fork(&mut self, id: i64, child_id: i64, at: Option<usize>) -> Result<()>;
    /// Drops a sequence's last tokens.
    fn pop(&mut self, id: i64, count: usize) -> Result<()>;
    /// Opens a step that adds `lengths` tokens to the sequences. With `parents` they form trees.
    fn begin(&mut self, ids: &[i64], lengths: &[usize], parents: Option<&[i64]>) -> Result<()>;
    fn end(&mut self);
}
