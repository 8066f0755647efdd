//! Text generation. Each module uses only those listed before it.

mod candidates;
mod folder;

mod tokenizer;

mod jinja;

mod message;

mod template;

mod sampling;

mod transcript;

mod network;

mod requests;

mod scheduler;

mod model;

mod generation;

pub use folder::{Files, library_in};
pub use generation::{Finish, Generation, Prompt};
pub use message::Message;
pub use model::{LanguageModel, Options};
pub use requests::Usage;
pub use sampling::Sampling;
