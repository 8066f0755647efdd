//! Opening a model.

use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, thread};

use once_cell::race::OnceBox;
use packrt::{Device, Model, Module, Result};

use super::constraint::Vocabulary;
use super::folder::{Config, Files, Folder, json};
use super::network::Network;
use super::requests::Usage;
use super::scheduler::Scheduler;
use super::template::{Template, named_tokens};
use super::tokenizer::Tokenizer;

/// A language model with its tokenizer and its KV cache. Clones share all three.
///
/// Threads may share one. Generations that are in progress together advance in one step, and a
/// prefix that their prompts share is computed once.
#[derive(Clone)]
pub struct LanguageModel(pub(super) Arc<Parts>);

/// How a [`LanguageModel`] is opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Without one, it runs on the kind of device that it was compiled for.
    pub device: Option<Device>,
    /// Gives it this many threads of its own, as [`Model::with_threads`] does.
    pub threads: Option<usize>,
    /// The most tokens that the KV cache holds for all generations together. The context is no longer
    /// than this. The cache takes memory only as it fills, by default up to a context for each of 16.
    pub cache_tokens: Option<usize>,
}

pub(super) struct Parts {
    pub(super) config: Config,
    pub(super) tokenizer: Tokenizer,
    pub(super) template: Option<Template>,
    /// The tokens that end any text, and the one that ends the assistant's turn in a chat.
    pub(super) ends: Vec<u32>,
    pub(super) end_of_turn: Option<u32>,
    pub(super) scheduler: Scheduler,
    vocabulary: OnceBox<Vocabulary>,
}

impl Parts {
    /// It is built for the first reply that has a constraint.
    pub(super) fn vocabulary(&self) -> Result<&Vocabulary> {
        let build = || Vocabulary::new(&self.tokenizer.json, self.config.vocab_size).map(Box::new);
        self.vocabulary.get_or_try_init(build)
    }
}

impl LanguageModel {
    /// Opens a folder from `packrt-compile` or MLC-LLM. `library` is the compiled code for it,
    /// which [`library_in`](crate::library_in) finds.
    ///
    /// # Errors
    /// If a file is missing or damaged, or the weights are not this library's.
    pub fn new(library: &Module, folder: impl AsRef<Path>, device: Device) -> Result<Self> {
        let options = Options { device: Some(device), ..Options::default() };
        Self::with_options(library, Files::Folder(folder.as_ref()), &options)
    }

    /// Like [`new`](Self::new), with options, and from a folder or from memory.
    ///
    /// # Errors
    /// As for [`new`](Self::new), and if an option is zero.
    pub fn with_options(library: &Module, files: Files<'_>, options: &Options) -> Result<Self> {
        crate::register();
        let folder = Folder::open(files)?;
        let config = folder.config()?;
        let model = Model::new(library, options.device.unwrap_or_else(|| library.usual_device()))?;
        let model = options.threads.map_or(Ok(model.clone()), |count| model.with_threads(count))?;
        let settings = folder.read("tokenizer_config.json", json)?.unwrap_or_default();
        let template = Template::find(&folder, &settings, &config.conv_template)?;
        // Building a tokenizer takes as long as reading a small model.
        let (tokenizer, weights) = thread::scope(|scope| -> Result<_> {
            let reader = thread::Builder::new().spawn_scoped(scope, || folder.weights())?;
            let markers = template.as_ref().map(Template::turn_markers).unwrap_or_default();
            let tokenizer =
                folder.require("tokenizer.json", |text| Tokenizer::parse(text, &markers))?;
            Ok((tokenizer, reader.join().unwrap_or_else(|panic| resume_unwind(panic))?))
        })?;
        let scheduler =
            Scheduler::new(Network::new(&model, weights, &config, options.cache_tokens)?);
        let listed = config.conv_template.stop_token_ids.iter().flat_map(|id| u32::try_from(*id));
        let own =
            named_tokens(&settings).get("eos_token").and_then(|it| tokenizer.token(it.as_str()?));
        let ends = listed.chain(own).collect();
        let end_of_turn = template.as_ref().and_then(|it| it.end_of_turn(&tokenizer));
        Ok(Self(Arc::new(Parts {
            config,
            tokenizer,
            template,
            ends,
            end_of_turn,
            scheduler,
            vocabulary: OnceBox::new(),
        })))
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn context_length(&self) -> usize {
        self.0.scheduler.network.context
    }

    /// Whether it takes [`Prompt::Chat`](crate::Prompt::Chat). If not, it only continues text.
    pub fn has_chat_template(&self) -> bool {
        self.0.template.is_some()
    }

    /// The text of some tokens, without the special ones.
    ///
    /// # Errors
    /// If the tokenizer cannot decode them.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.tokenizer.decode(tokens)
    }

    /// Its pages and its work so far.
    pub fn usage(&self) -> Usage {
        self.0.scheduler.here().map(Scheduler::usage).unwrap_or_default()
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel")
            .field("context", &self.context_length())
            .finish_non_exhaustive()
    }
}
