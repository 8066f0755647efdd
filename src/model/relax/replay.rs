//! The built-ins by which a program runs its static parts as CUDA graphs.
//!
//! A graph works on fixed addresses, so the program allocates that memory once and keeps it. Calls that
//! may overlap must not share it: each takes a set that is free and was last used on its own stream.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use crate::base::{Device, FastMap, Result, locked};
use crate::device::Clock;
use crate::device::stream::Stream;
use crate::function::{Function, Omissible};
use crate::model::RunningModel;
use crate::object::{Extents, Value, ValueRef};

/// A model's sets that no call is using.
#[derive(Default)]
pub(super) struct Replays(Mutex<Vec<Set>>);

struct Set {
    stream: Weak<Clock>,
    allocations: FastMap<i64, Value>,
    #[cfg(feature = "cuda")]
    graphs: graphs::Graphs,
}

thread_local!(static IN_USE: RefCell<Option<Set>> = const { RefCell::new(None) });

impl Replays {
    /// Runs one call of the model, whose first device is `device`.
    pub(super) fn lend(
        &self,
        device: Device,
        call: impl FnOnce() -> Result<Value>,
    ) -> Result<Value> {
        let stream = Stream::current(device)?;
        // The application's own graph takes in the launches, and keeps their memory.
        let set = (!stream.is_capturing()).then(|| self.take(Arc::downgrade(stream.clock())));
        let outer = IN_USE.replace(set);
        let outcome = crate::base::catch_panic(call);
        locked(&self.0).extend(IN_USE.replace(outer));
        outcome
    }

    fn take(&self, stream: Weak<Clock>) -> Set {
        let mut free = locked(&self.0);
        let orphans: Vec<_> = free.extract_if(.., |set| set.stream.strong_count() == 0).collect();
        let own =
            free.iter().rposition(|set| set.stream.ptr_eq(&stream)).map(|at| free.swap_remove(at));
        drop(free);
        drop(orphans);
        own.unwrap_or_else(|| Set {
            stream,
            allocations: FastMap::default(),
            #[cfg(feature = "cuda")]
            graphs: FastMap::default(),
        })
    }
}

fn with_set<T>(action: impl FnOnce(&mut Set) -> T) -> Option<T> {
    IN_USE.with_borrow_mut(|set| set.as_mut().map(action))
}

pub(crate) fn cached_allocation(
    _: RunningModel<'_>,
    allocate: Function,
    index: i64,
) -> Result<Value> {
    if let Some(Some(kept)) = with_set(|set| set.allocations.get(&index).cloned()) {
        return Ok(kept);
    }
    let made = allocate.call_packed(&[])?;
    with_set(|set| set.allocations.insert(index, made.clone()));
    Ok(made)
}

/// Runs `region`, as a graph where it can. `sizes` are the symbolic extents that it depends on.
pub(crate) fn run_or_capture(
    model: RunningModel<'_>,
    region: Function,
    args: ValueRef<'_>,
    index: i64,
    sizes: Omissible<Extents<'_>>,
) -> Result<Value> {
    let (device, key) = (model.devices()[0], (index, sizes.0.map(|sizes| sizes.0.to_vec())));
    let args = Value::views(args.get()?);
    #[cfg(feature = "cuda")]
    if with_set(|_| ()).is_some() && crate::backend::cuda::Graph::is_offered_by(device) {
        return graphs::run(device, key, &region, args);
    }
    let _ = (device, key);
    region.call_packed(args)
}

#[cfg(feature = "cuda")]
mod graphs {
    use super::*;
    use crate::backend::cuda::Graph;
    use crate::object::ValueKind;
    use crate::tensor::TensorRef;

    /// How many sets of weights a region keeps a graph for.
    const VARIANTS: usize = 4;

    type Key = (i64, Option<Vec<i64>>);
    pub(super) type Graphs = FastMap<Key, Vec<Arc<Recorded>>>;

    pub(super) struct Recorded {
        graph: Graph,
        /// Everything about the arguments that the graph has built in.
        fingerprint: Vec<u64>,
        result: Value,
    }

    pub(super) fn run(
        device: Device,
        key: Key,
        region: &Function,
        args: &[ValueRef<'_>],
    ) -> Result<Value> {
        let mut fingerprint = Vec::with_capacity(4 * args.len());
        args.iter().try_for_each(|arg| describe(arg, &mut fingerprint))?;
        let find = |set: &mut Set| {
            set.graphs.get(&key)?.iter().find(|it| it.fingerprint == fingerprint).cloned()
        };
        if let Some(Some(recorded)) = with_set(find) {
            // SAFETY: the model keeps its kernels and constants, and the set keeps its allocations.
            // The arguments are at the addresses, and of the shapes, that were recorded.
            unsafe { recorded.graph.replay() }?;
            return Ok(recorded.result.clone());
        }
        // This run gives the answer, and compiles the kernels. Nothing runs during the capture.
        let answer = region.call_packed(args)?;
        let (graph, result) = Graph::capture(device, || region.call_packed(args))?;
        let _evicted = with_set(|set| {
            let variants = set.graphs.entry(key).or_default();
            variants.push(Arc::new(Recorded { graph, fingerprint, result }));
            (variants.len() > VARIANTS).then(|| variants.remove(0))
        });
        Ok(answer)
    }

    fn describe(value: &ValueRef<'_>, fingerprint: &mut Vec<u64>) -> Result<()> {
        match value.kind() {
            ValueKind::Tensor => {
                let tensor: TensorRef<'_> = value.get()?;
                fingerprint.push(tensor.address().pointer().addr() as u64);
                fingerprint.extend(tensor.shape().iter().map(|extent| *extent as u64));
            }
            ValueKind::Shape => {
                fingerprint.extend(value.get::<Extents<'_>>()?.0.iter().map(|n| *n as u64))
            }
            ValueKind::Tuple => value
                .get::<&[Value]>()?
                .iter()
                .try_for_each(|item| describe(item.view(), fingerprint))?,
            _ => fingerprint.push(value.raw.payload),
        }
        Ok(())
    }
}
