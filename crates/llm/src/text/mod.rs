//! Text generation. Each module uses only those listed before it.

mod folder;

mod tokenizer;

mod template;

mod sampling;

mod transcript;

mod network;

mod requests;

mod scheduler;

mod model;

mod generation;

pub use folder::library_in;
pub use generation::{Finish, Generation, Prompt};
pub use model::LanguageModel;
pub use requests::Usage;
pub use sampling::Sampling;
pub use template::Message;
