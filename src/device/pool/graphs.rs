//! Memory that is allocated while a stream is being captured.
//!
//! The graph keeps its address, and uses it at each replay. So when its tensor or workspace goes, a
//! block can serve later work of the same capture, and returns to the pool only with the graph.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::{Arena, Block, IN_GRAPH, Purpose, RawBlock, size_class};
use crate::base::{Result, locked};
use crate::device::MemoryKind;
use crate::device::queue::{Clock, Tenure};
use crate::device::stream::Stream;

#[derive(Default)]
pub(super) struct Graphs {
    captures: Vec<Capture>,
    loans: Vec<Loan>,
}

/// What one stream has allocated for one graph.
struct Capture {
    stream: Weak<Clock>,
    /// The driver's number for it, unless the stream is the runtime's own, which records once.
    id: Option<u64>,
    /// It is dead once the graph, and everything made from that, has gone.
    graph: Weak<()>,
    blocks: Vec<Arc<Shared>>,
}

struct Shared {
    block: Block,
    /// Whether later work on the capture's stream is sure to come after its last use.
    is_reusable: AtomicBool,
}

/// A block that a tensor or a workspace has too.
struct Loan {
    shared: Arc<Shared>,
    /// Its stream and when it was made, if other streams can join the capture.
    exposure: Option<(Arc<Clock>, Instant)>,
}

impl Graphs {
    fn capture(&mut self, stream: &Stream, id: Option<u64>) -> Option<&mut Capture> {
        let clock = Arc::as_ptr(stream.clock());
        self.captures.iter_mut().rfind(|it| it.stream.as_ptr() == clock && it.id == id)
    }
}

impl Capture {
    /// The smallest idle block that holds `bytes`, and is at most twice their class.
    fn reuse(&self, bytes: usize) -> Option<Arc<Shared>> {
        let class = size_class::class_of(bytes.min(isize::MAX as usize / 4));
        let sizes = bytes..=2 * size_class::size_of(class);
        let idle = self.blocks.iter().filter(|shared| {
            shared.is_reusable.load(Relaxed) && sizes.contains(&shared.block.raw.capacity)
        });
        let best = idle.min_by_key(|shared| shared.block.raw.capacity)?;
        best.is_reusable.store(false, Relaxed);
        Some(best.clone())
    }
}

impl Arena {
    #[cold]
    pub(super) fn allocate_for_graph(
        self,
        bytes: usize,
        purpose: Purpose,
        stream: &Stream,
    ) -> Result<RawBlock> {
        let (queue, is_private) = (stream.queue(), stream.queue().tenure == Tenure::Recording);
        let id = queue.capture_id();
        // The host writes pinned memory at once, and so out of the graph's order.
        let is_in_order = self.pool.kind == MemoryKind::Device
            && (is_private || purpose == Purpose::InStreamOrder);
        let mut graphs = locked(&self.pool.graphs);
        let capture = graphs.capture(stream, id);
        let is_new = capture.is_none();
        let reused = capture.filter(|_| is_in_order).and_then(|capture| capture.reuse(bytes));
        drop(graphs);
        let shared = match reused {
            Some(shared) => shared,
            None => {
                let graph = is_new.then(|| queue.watch_graph()).transpose()?;
                let raw = self.search_or_allocate(bytes, Purpose::General, None)?;
                let block = Block { raw, arena: self, charged: 0 };
                let shared = Arc::new(Shared { block, is_reusable: false.into() });
                let new = graph.map(|graph| Capture {
                    stream: Arc::downgrade(stream.clock()),
                    id,
                    graph,
                    blocks: Vec::new(),
                });
                let mut graphs = locked(&self.pool.graphs);
                graphs.captures.extend(new);
                // It is only missing if the capture has been spoilt, and its graph has gone.
                if let Some(capture) = graphs.capture(stream, id) {
                    capture.blocks.push(shared.clone());
                }
                shared
            }
        };
        let exposure = (!is_private).then(|| (stream.clock().clone(), Instant::now()));
        let raw = RawBlock { class: IN_GRAPH, ..shared.block.raw };
        locked(&self.pool.graphs).loans.push(Loan { shared, exposure });
        Ok(raw)
    }

    #[cold]
    pub(super) fn leave_to_graph(self, block: RawBlock) {
        let mut graphs = locked(&self.pool.graphs);
        let position =
            graphs.loans.iter().rposition(|loan| loan.shared.block.data() == block.data.as_ptr());
        let loan = position.map(|position| graphs.loans.swap_remove(position));
        drop(graphs);
        let Some(Loan { shared, exposure }) = loan else { return };
        // Nothing orders the stream after another branch of the graph that has used the block.
        let may_have_branched = exposure.is_some_and(|(own, since)| {
            let mut others = self.device_state.queues().into_iter();
            others.any(|queue| !Arc::ptr_eq(&queue.clock, &own) && queue.may_have_joined(since))
        });
        shared.is_reusable.store(!may_have_branched, Relaxed);
    }

    /// Takes back the memory of graphs that have gone, and says whether there were any.
    ///
    /// The driver tells of that on a thread that may not call it, which giving back a block could.
    pub(super) fn collect_from_graphs(self) -> bool {
        if self.device_state.cuda_like.is_none() {
            return false;
        }
        let is_over = |capture: &mut Capture| capture.graph.strong_count() == 0;
        let over: Vec<_> = locked(&self.pool.graphs).captures.extract_if(.., is_over).collect();
        !over.is_empty()
    }

    /// The bytes that have been allocated while `recorder` was current.
    pub(in crate::device) fn bytes_in_graph(self, recorder: &Stream) -> usize {
        let (clock, graphs) = (Arc::as_ptr(recorder.clock()), locked(&self.pool.graphs));
        let own = graphs.captures.iter().filter(|capture| capture.stream.as_ptr() == clock);
        own.flat_map(|capture| &capture.blocks).map(|shared| shared.block.raw.capacity).sum()
    }
}
