//! One reply, token by token.

use std::fmt;

use packrt::{Cancellation, Result};
use serde_json::json;

use super::constraint::Guide;
use super::message::Message;
use super::model::LanguageModel;
use super::piece::{Logprobs, Piece};
use super::prompt::Prompt;
use super::sampling::{Sampler, Sampling};
use super::tool_calls::{self, ToolCall};
use super::transcript::Transcript;

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its text, or its constraint allows no more.
    End,
    /// One of the stop strings came.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// The context is full.
    Context,
}

impl Finish {
    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::End => "end",
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Context => "context",
        }
    }
}

type Adjust<'a> = dyn FnMut(&[u32], &mut [f32]) -> Result<()> + Send + 'a;

/// An iterator over the pieces of a reply. A piece is never empty, and never half a character.
///
/// An error ends it, such as that of a [`Cancellation`]. Ending or dropping it
/// frees its pages.
pub struct Generation<'a> {
    model: LanguageModel,
    /// The prompt, then the reply.
    tokens: Vec<u32>,
    prompt_length: usize,
    max_tokens: usize,
    sampler: Sampler,
    transcript: Transcript,
    /// What has been given out of the reply.
    text: String,
    guide: Option<Guide>,
    logprobs: Option<usize>,
    /// The start of a message that is continued, and the tools that were offered.
    opening: String,
    tools: Vec<String>,
    dropped_messages: usize,
    /// How many messages the chat had, which keeps the ids of calls apart.
    turn: usize,
    /// Stop strings that are special tokens, and so never reach the text.
    stop_tokens: Vec<u32>,
    adjust: Option<Box<Adjust<'a>>>,
    ends: Vec<u32>,
    cancellation: Cancellation,
    /// Its process and its request there, from its first step to its end.
    id: Option<(u32, i64)>,
    finish: Option<Finish>,
    is_closed: bool,
}

impl LanguageModel {
    /// Prepares a reply. The model runs as the iterator is advanced.
    ///
    /// A chat that is too long for the context [loses its oldest turns](Generation::dropped_messages).
    ///
    /// ```
    /// # use packrt::{Device, Module, Result};
    /// # use packrt_llm::{Finish, LanguageModel, Message, Prompt, Sampling, library_in};
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// # let folder = "../../tests/fixtures/llm/chat";
    /// # let module = unsafe { Module::load(library_in(folder)?)? };
    /// # let model = LanguageModel::new(&module, folder, Device::CPU)?;
    /// let mut sampling = Sampling::default();
    /// sampling.temperature = Some(0.0);
    /// sampling.max_tokens = Some(3);
    ///
    /// let chat = [Message::new("user", "What is the capital of France?")];
    /// let mut generation = model.generate(Prompt::Chat(&chat), &sampling)?;
    /// let reply = generation.by_ref().collect::<Result<String>>()?;
    /// assert_eq!(generation.finish(), Some(Finish::Length));
    /// assert_eq!(reply, model.decode(generation.tokens())?);
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`INPUT`](packrt::ErrorKind::INPUT), for a prompt that is longer than the context or a setting
    /// that is out of range.
    pub fn generate(&self, prompt: Prompt<'_>, sampling: &Sampling) -> Result<Generation<'static>> {
        Generation::new(self, prompt, sampling).map_err(|cause| cause.context("generate"))
    }
}

impl Generation<'_> {
    fn new(model: &LanguageModel, prompt: Prompt<'_>, sampling: &Sampling) -> Result<Self> {
        let (parts, chat, max_tokens) =
            (&*model.0, prompt.chat(), sampling.max_tokens.unwrap_or(usize::MAX));
        let (tokens, dropped_messages) = model.fit(prompt, max_tokens)?;
        let of_format = parts
            .config
            .conv_template
            .stop_str
            .iter()
            .filter(|stop| chat.is_some() && !stop.is_empty());
        let stops = Vec::from_iter(sampling.stop.iter().chain(of_format).cloned());
        let open =
            chat.as_ref().filter(|chat| chat.continues).and_then(|chat| chat.messages.last());
        let continued = if chat.is_some() && open.is_none() { &[][..] } else { &tokens };
        let guide = sampling.constraint.as_ref().map(|it| Guide::new(it, parts.vocabulary()?));
        let end_of_turn = parts.end_of_turn.filter(|_| chat.is_some());
        let mut generation = Self {
            model: model.clone(),
            prompt_length: tokens.len(),
            max_tokens,
            sampler: Sampler::new(sampling, &parts.config, &tokens)?,
            text: String::new(),
            guide: guide.transpose()?,
            logprobs: sampling.logprobs,
            opening: open.map(|message| message.content.clone()).unwrap_or_default(),
            tools: chat.as_ref().map(|chat| chat.tool_names()).unwrap_or_default(),
            dropped_messages,
            turn: chat.as_ref().map_or(0, |chat| chat.messages.len()),
            stop_tokens: stops.iter().filter_map(|stop| model.0.tokenizer.special(stop)).collect(),
            transcript: Transcript::new(continued, stops, &model.0.tokenizer)?,
            tokens,
            adjust: None,
            ends: parts.ends.iter().copied().chain(end_of_turn).collect(),
            cancellation: Cancellation::new(),
            id: None,
            finish: None,
            is_closed: false,
        };
        generation.finish = generation.limit_reached();
        Ok(generation)
    }

    fn limit_reached(&self) -> Option<Finish> {
        if self.tokens().len() == self.max_tokens {
            return Some(Finish::Length);
        }
        (self.tokens.len() >= self.model.context_length()).then_some(Finish::Context)
    }
}

impl<'a> Generation<'a> {
    /// Has `adjust` change the logits before each choice, after the penalties and the constraint.
    ///
    /// It also gets the reply's tokens so far. Minus infinity rules a token out.
    #[must_use]
    pub fn with_logits(
        mut self,
        adjust: impl FnMut(&[u32], &mut [f32]) -> Result<()> + Send + 'a,
    ) -> Self {
        self.adjust = Some(Box::new(adjust));
        self
    }

    /// The tokens of the prompt.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.tokens[..self.prompt_length]
    }

    /// The tokens of the reply so far, with any that ended it.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens[self.prompt_length..]
    }

    /// Why it ended, once it has done so without an error.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// How many of a chat's oldest messages were left out to make it fit. System messages at its start
    /// stay, and so does its last turn.
    pub fn dropped_messages(&self) -> usize {
        self.dropped_messages
    }

    /// Lets another thread stop it, even in the middle of its prompt.
    pub fn cancellation(&self) -> Cancellation {
        self.cancellation.clone()
    }

    /// The tools that the reply so far asks to have run.
    pub fn tool_calls(&self) -> Vec<ToolCall> {
        self.split_calls().1
    }

    /// The reply so far as the next message of its chat, with any tool calls apart from its text.
    pub fn message(&self) -> Message {
        let (text, calls) = self.split_calls();
        if calls.is_empty() {
            return Message::new("assistant", self.opening.clone() + &self.text);
        }
        let call = |ToolCall { id, name, arguments }: &ToolCall| {
            format!(
                r#"{{"id": "{id}", "type": "function", "function": {{"name": {}, "arguments": {arguments}}}}}"#,
                json!(name)
            )
        };
        let (text, calls) =
            (self.model.0.tokenizer.without_specials(text), Vec::from_iter(calls.iter().map(call)));
        let whole = format!(
            r#"{{"role": "assistant", "content": {}, "tool_calls": [{}]}}"#,
            json!(text.trim()),
            calls.join(", ")
        );
        Message::from_json(&whole).unwrap_or_else(|_| Message::new("assistant", &self.text))
    }

    fn split_calls(&self) -> (String, Vec<ToolCall>) {
        let said =
            Vec::from_iter(self.tokens().iter().copied().filter(|it| !self.ends.contains(it)));
        let reply = self.model.0.tokenizer.spell(&said).unwrap_or_else(|_| self.text.clone());
        let (text, mut calls) = tool_calls::split(&(self.opening.clone() + &reply), &self.tools);
        // Mistral's templates take only ids of nine letters and digits.
        for (number, call) in calls.iter_mut().enumerate() {
            call.id = format!("c{:05}{number:03}", self.turn % 100_000);
        }
        (text, calls)
    }

    /// Like iterating over it, with each piece's tokens.
    pub fn pieces(&mut self) -> impl Iterator<Item = Result<Piece>> + use<'_, 'a> {
        std::iter::from_fn(|| {
            let mut piece = Piece::default();
            while self.finish.is_none() && !self.is_closed && piece.text.is_empty() {
                // It stays set if `adjust` panics.
                self.is_closed = true;
                if let Err(error) = self.cancellation().run(|| self.advance(&mut piece)) {
                    self.release();
                    return Some(Err(error));
                }
                self.is_closed = false;
            }
            self.text += &piece.text;
            (!piece.tokens.is_empty()).then_some(Ok(piece))
        })
    }

    /// Ends it early, as dropping it does, but keeps its tokens at hand.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.release();
    }

    /// Makes one token, and adds it to `piece` with the text that it settles.
    fn advance(&mut self, piece: &mut Piece) -> Result<()> {
        let parts = &*self.model.0;
        let scheduler = parts.scheduler.here()?;
        self.id.take_if(|(process, _)| *process != scheduler.process);
        let start = || (scheduler.process, scheduler.start(self.tokens.clone()));
        let (_, id) = *self.id.get_or_insert_with(start);
        let reply = &self.tokens[self.prompt_length..];
        let adjust =
            (self.guide.is_some() || self.adjust.is_some()).then_some(|logits: &mut [f32]| {
                self.guide.as_mut().map_or(Ok(()), |guide| guide.restrict(logits, &self.ends))?;
                self.adjust.as_mut().map_or(Ok(()), |adjust| adjust(reply, logits))
            });
        let logits = scheduler.logits(id)?;
        let token = self.sampler.choose(&logits, &scheduler.network, adjust)?;
        self.tokens.push(token);
        piece.tokens.push(token);
        if let Some(count) = self.logprobs {
            piece.logprobs.push(Logprobs::of(&logits.to_vec()?, token, count));
        }

        let is_end = self.ends.contains(&token);
        let guide = self.guide.as_mut().filter(|_| !is_end);
        let is_whole = guide.map_or(Ok(is_end), |guide| guide.accept(token))?;
        let (text, is_stopped) = if is_end {
            Default::default()
        } else {
            self.transcript.push(token, &parts.tokenizer)?
        };
        piece.text += &text;
        self.finish = if is_whole && !is_stopped {
            Some(Finish::End)
        } else if is_stopped || self.stop_tokens.contains(&token) {
            Some(Finish::Stop)
        } else {
            self.limit_reached()
        };
        if self.finish.is_none() {
            scheduler.submit(id, token);
            return Ok(());
        }
        self.release();
        piece.text += &self.transcript.finish();
        Ok(())
    }

    fn release(&mut self) {
        if let Some((_, id)) = self.id.take().filter(|(process, _)| *process == std::process::id())
            && let Ok(scheduler) = self.model.0.scheduler.here()
        {
            scheduler.end(id);
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let piece = self.pieces().next()?.map(|piece| piece.text);
        Some(piece).filter(|text| !text.as_ref().is_ok_and(String::is_empty))
    }
}

impl std::iter::FusedIterator for Generation<'_> {}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Generation");
        fields
            .field("tokens", &self.tokens().len())
            .field("finish", &self.finish)
            .finish_non_exhaustive()
    }
}
