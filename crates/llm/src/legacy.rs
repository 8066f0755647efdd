//! TVM's first KV cache: one tensor that grows along its first axis.

use std::sync::Mutex;

use packrt::{NativeType, Result, Tensor};

use crate::checks::{ensure, expect_tensor};

pub(crate) struct LegacyCache(pub(crate) Mutex<Rows>);

impl NativeType for LegacyCache {
    const TYPE_KEY: &'static str = "relax.vm.AttentionKVCacheLegacy";
}

pub(crate) struct Rows {
    room: Tensor,
    filled: usize,
    /// Where a window writes next.
    cursor: usize,
}

impl Rows {
    pub(crate) fn new(initial: &Tensor, room: &[usize], filled: Option<usize>) -> Result<Self> {
        ensure!(!room.is_empty(), VALUE, "expected a shape with at least one axis, got []");
        let room = Tensor::zeros_of(room, initial.dtype(), initial.device())?;
        let mut rows = Self { room, filled: 0, cursor: 0 };
        rows.append(initial)?;
        if let Some(filled) = filled {
            let most = rows.room.shape()[0];
            ensure!(filled <= most, VALUE, "expected at most {most} filled rows, got {filled}");
            (rows.filled, rows.cursor) = (filled, filled);
        }
        Ok(rows)
    }

    pub(crate) fn filled(&self) -> usize {
        self.filled
    }

    pub(crate) fn view(&self, shape: Option<&[usize]>) -> Result<Tensor> {
        let view = self.room.slice(0, ..self.filled)?;
        let (has, wanted) = (view.shape(), shape.unwrap_or(view.shape()));
        ensure!(has == wanted, VALUE, "expected the filled shape {has:?}, got {wanted:?}");
        Ok(view)
    }

    pub(crate) fn truncate(&mut self, filled: usize) {
        self.filled = filled;
        self.cursor = self.cursor.min(filled);
    }

    pub(crate) fn update(&mut self, rows: &Tensor) -> Result<()> {
        expect_tensor("the rows", rows, self.room.dtype(), self.view(None)?.shape())?;
        self.write(0, rows)
    }

    pub(crate) fn append(&mut self, rows: &Tensor) -> Result<()> {
        let end = self.filled + self.count(rows)?;
        self.write(self.filled, rows)?;
        self.filled = end;
        Ok(())
    }

    /// Appends up to `size` rows, and then overwrites the oldest that are not sinks.
    pub(crate) fn write_in_window(
        &mut self,
        rows: &Tensor,
        size: usize,
        sinks: usize,
    ) -> Result<()> {
        let (count, most) = (self.count(rows)?, size.saturating_sub(sinks));
        ensure!(count <= most, VALUE, "expected at most {most} rows for the window, got {count}");
        ensure!(
            self.cursor <= size,
            VALUE,
            "expected a window of {} or more, got {size}",
            self.cursor
        );
        let straight = count.min(size - self.cursor);
        self.write(self.cursor, &rows.slice(0, ..straight)?)?;
        if straight < count {
            self.write(sinks, &rows.slice(0, straight..)?)?;
        }
        self.cursor = if straight < count { sinks + count - straight } else { self.cursor + count };
        self.filled = (self.filled + count).min(size);
        self.reserve(self.filled)
    }

    fn count(&self, rows: &Tensor) -> Result<usize> {
        let mut shape = self.room.shape().to_vec();
        shape[0] = rows.shape().first().map_or(0, |count| *count);
        expect_tensor("the rows", rows, self.room.dtype(), &shape).map(|()| shape[0])
    }

    fn write(&mut self, start: usize, rows: &Tensor) -> Result<()> {
        let end = start + rows.shape()[0];
        self.reserve(end)?;
        self.room.slice(0, start..end)?.copy_from(rows)
    }

    fn reserve(&mut self, count: usize) -> Result<()> {
        let mut shape = self.room.shape().to_vec();
        let old = shape[0];
        if count > old {
            shape[0] = count.max(2 * old);
            let larger = Tensor::zeros_of(shape, self.room.dtype(), self.room.device())?;
            larger.slice(0, ..old)?.copy_from(&self.room)?;
            self.room = larger;
        }
        Ok(())
    }
}
