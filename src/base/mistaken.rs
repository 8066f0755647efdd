//! Files that people give in place of a library or of weights.

/// How many of a file's first bytes [`Mistaken::recognise`] looks at.
pub(crate) const START_BYTES: u64 = 256;

pub(crate) enum Mistaken {
    GitLfsPointer,
    Onnx,
    PyTorch,
    Gguf,
}

impl Mistaken {
    pub(crate) fn recognise(start: &[u8]) -> Option<Self> {
        let holds = |word: &[u8]| start.windows(word.len()).any(|part| part == word);
        Some(match start {
            _ if start.starts_with(b"version https://git-lfs") => Self::GitLfsPointer,
            // Protocol Buffers: a small `ir_version`, and then one of the model's other fields.
            [0x08, 1..=32, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => Self::Onnx,
            // `torch.save` and TorchScript start with a pickle; `torch.export` with its own folders.
            [b'P', b'K', 3, 4, ..] if holds(b".pkl") || holds(b"/data/") || holds(b"/archive_") => {
                Self::PyTorch
            }
            [0x80, 2..=5, 0x8a | 0x95, ..] => Self::PyTorch,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            _ => return None,
        })
    }

    /// What it is, and what to do about it, for someone who wanted to load a library.
    pub(crate) fn as_library(&self) -> &'static str {
        match self {
            Self::GitLfsPointer => {
                "a text file that is a Git LFS pointer; install git-lfs, and run `git lfs pull`"
            }
            Self::Onnx => {
                "an ONNX model; compile it with packrt-compile first (see docs/compiling-models.md)"
            }
            Self::PyTorch => {
                "a PyTorch file; compile the model with packrt-compile first (see docs/compiling-models.md)"
            }
            Self::Gguf => {
                "a GGUF model; compile it with packrt-compile first (see docs/language-models.md)"
            }
        }
    }

    /// The same, for someone who wanted to load weights.
    pub(crate) fn as_weights(&self) -> &'static str {
        match self {
            Self::GitLfsPointer => self.as_library(),
            Self::Onnx => "an ONNX model; TVM puts its weights in the library that it compiles",
            Self::PyTorch => {
                "a PyTorch pickle; use the model's safetensors file, or make one in Python with \
                 `packrt.save_weights(\"model.safetensors\", torch.load(path))`"
            }
            Self::Gguf => "a GGUF file; use the model's safetensors file",
        }
    }
}
