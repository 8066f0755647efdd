//! The functions that a model hands to the cache.

use packrt::{Arguments, Function, Result, Value, ValueKind, ValueRef};

use crate::checks::{argument, ensure, error};

/// A model leaves out those that it has no use for.
pub(super) struct Kernel {
    job: &'static str,
    function: Option<Function>,
}

impl Kernel {
    pub(super) fn run(&self, args: impl Arguments) -> Result<()> {
        let missing = || error!(UNSUPPORTED, "the model has no kernel for {}", self.job);
        self.function.as_ref().ok_or_else(missing)?.run(args)
    }
}

pub(super) struct Kernels {
    pub(super) append: Kernel,
    pub(super) append_latent: Kernel,
    pub(super) ragged: Kernel,
    pub(super) prefill: Kernel,
    pub(super) decode: Kernel,
    pub(super) prefill_sliding: Kernel,
    pub(super) decode_sliding: Kernel,
    /// The paged one, then the ragged one.
    trees: [Kernel; 2],
    pub(super) latent: Kernel,
    pub(super) merge: Kernel,
    pub(super) merge_for_model: Kernel,
    pub(super) split: Kernel,
    pub(super) copy_page: Kernel,
    pub(super) read: Kernel,
    pub(super) compact: Kernel,
}

#[derive(Clone, Copy)]
pub(super) enum TreeKernel {
    Paged,
    Ragged,
}

impl Kernels {
    /// From the constructor's arguments 13 to 27.
    pub(super) fn new(args: &[ValueRef<'_>]) -> Result<Self> {
        let plain = |at: usize, job| {
            let is_given = args[at].kind() == ValueKind::Function;
            Ok::<_, packrt::Error>(Kernel {
                job,
                function: is_given.then(|| argument(args, at)).transpose()?,
            })
        };
        let tagged =
            |at, job| Ok::<_, packrt::Error>(Kernel { job, function: untag(argument(args, at)?)? });
        let merges: Vec<Function> = argument(args, 23)?;
        let merge = |at: usize| Kernel { job: "merging", function: merges.get(at).cloned() };
        Ok(Self {
            append: plain(13, "appending")?,
            append_latent: plain(14, "appending to MLA")?,
            ragged: tagged(15, "self-attention")?,
            prefill: tagged(16, "prefill")?,
            decode: tagged(17, "decoding")?,
            prefill_sliding: tagged(18, "prefill in a window")?,
            decode_sliding: tagged(19, "decoding in a window")?,
            trees: [tagged(20, "token trees")?, tagged(21, "token trees")?],
            latent: tagged(22, "MLA")?,
            merge: merge(0),
            merge_for_model: merge(1),
            split: plain(24, "the rotary embedding")?,
            copy_page: plain(25, "copying a page")?,
            read: plain(26, "reading the cache")?,
            compact: plain(27, "committing a tree")?,
        })
    }

    /// TVM's CPU branch hands the two over swapped. They differ in their number of arguments, so
    /// the wrong one fails before it does anything.
    pub(super) fn run_tree(&mut self, which: TreeKernel, args: &[Value]) -> Result<()> {
        let Err(first) = self.trees[which as usize].run(args) else { return Ok(()) };
        self.trees[1 - which as usize].run(args).map_err(|_| first)?;
        self.trees.swap(0, 1);
        Ok(())
    }
}

/// An attention kernel comes behind the name of its back end.
fn untag(parts: &[Value]) -> Result<Option<Function>> {
    let [backend, function, ..] = parts else { return Ok(None) };
    let backend: &str = backend.get()?;
    ensure!(
        matches!(backend, "tir" | "tirx"),
        UNSUPPORTED,
        "expected TIR attention kernels, got {backend}; call create_tir_paged_kv_cache"
    );
    function.get().map(Some)
}
