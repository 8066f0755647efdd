//! Language models on the [`packrt`] runtime.
//!
//! ```
//! use packrt::{Device, Module};
//! use packrt_llm::{LanguageModel, Message, Prompt, Sampling, library_in};
//!
//! # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
//! # let folder = "../../tests/fixtures/llm/chat";
//! // SAFETY: the folder's library is native code, and we compiled it ourselves.
//! let module = unsafe { Module::load(library_in(folder)?)? };
//! let model = LanguageModel::new(&module, folder, Device::CPU)?;
//!
//! let mut sampling = Sampling::default();
//! sampling.max_tokens = Some(24);
//! let chat = [Message::new("user", "What is the capital of France?")];
//! for piece in model.generate(Prompt::Chat(&chat), &sampling)? {
//!     print!("{}", piece?);
//! }
//! # }
//! # Ok::<(), packrt::Error>(())
//! ```
//!
//! Without the default feature `text` there is only [`register`], and no dependency but `packrt`.

#![deny(unsafe_code)]

mod builtins;
mod checks;
mod indices;
mod legacy;
mod paged;
mod probability;
mod recurrent;
mod state;
#[cfg(feature = "text")]
mod text;

pub use builtins::register;
#[cfg(feature = "text")]
pub use text::{
    Chat, Constraint, Files, Finish, Generation, LanguageModel, Logprobs, Message, Options, Piece,
    PieceStream, Prompt, Sampling, ToolCall, Usage, library_in,
};

#[cfg(all(doctest, feature = "text"))]
#[doc = include_str!("../../../docs/language-models.md")]
struct Manual;
