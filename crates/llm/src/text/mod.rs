//! Text generation. Each module uses only those listed before it.

mod candidates;
mod folder;

mod tokenizer;

mod jinja;

mod message;

mod chat;

mod template;

mod tool_calls;

mod constraint;

mod piece;

mod sampling;

mod transcript;

mod network;

mod pace;

mod requests;

mod scheduler;

mod model;

mod prompt;

mod generation;

mod stream;

pub use chat::Chat;
pub use constraint::Constraint;
pub use folder::{Files, library_in};
pub use generation::{Finish, Generation};
pub use message::Message;
pub use model::{LanguageModel, Options};
pub use piece::{Logprobs, Piece};
pub use prompt::Prompt;
pub use requests::Usage;
pub use sampling::Sampling;
pub use stream::PieceStream;
pub use tool_calls::ToolCall;
