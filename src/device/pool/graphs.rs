//! Memory that is allocated while a stream is being captured.
//!
//! The graph keeps its address, and uses it at each replay. So it must not be reused when its tensor
//! or workspace goes, but only with the graph.

use std::sync::Arc;

use super::{Arena, Block, IN_GRAPH, Purpose, RawBlock};
use crate::base::{Result, locked};
use crate::device::queue::Tenure;
use crate::device::stream::Stream;

impl Arena {
    #[cold]
    pub(super) fn allocate_for_graph(self, bytes: usize, stream: &Stream) -> Result<RawBlock> {
        let raw = self.search_or_allocate(bytes, Purpose::General, None)?;
        let block = Arc::new(Block { raw, arena: self });
        locked(&self.pool.in_graphs).push(block.clone());
        match stream.queue().tenure {
            Tenure::Recording => _ = stream.queue().hold(block),
            // Nothing tells us when the application destroys its graph.
            _ => _ = crate::base::forever(Box::new(block)),
        }
        Ok(RawBlock { class: IN_GRAPH, ..raw })
    }

    #[cold]
    pub(super) fn leave_to_graph(self, block: RawBlock) {
        let mut shared = locked(&self.pool.in_graphs);
        let position = shared.iter().rposition(|real| real.raw.data == block.data);
        let real = position.map(|position| shared.swap_remove(position));
        drop(shared);
        drop(real);
    }
}
