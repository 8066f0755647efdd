//! From what a caller gives to the tokens that a reply starts from.

use std::borrow::Cow;

use packrt::Result;

use super::chat::Chat;
use super::message::Message;
use super::model::LanguageModel;
use crate::checks::{ensure, error};

/// What a model is to reply to, or continue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// A conversation, which goes through the model's chat template.
    Chat(&'a [Message]),
    /// The same, with tools or other settings for the template.
    Conversation(&'a Chat),
    /// Text to continue. Any special tokens that it spells count as those tokens.
    Text(&'a str),
    /// Tokens to continue.
    Tokens(&'a [u32]),
}

impl<'a> Prompt<'a> {
    pub(super) fn chat(self) -> Option<Cow<'a, Chat>> {
        match self {
            Self::Chat(messages) => Some(Cow::Owned(Chat::new(messages))),
            Self::Conversation(chat) => Some(Cow::Borrowed(chat)),
            Self::Text(_) | Self::Tokens(_) => None,
        }
    }
}

impl LanguageModel {
    /// The tokens that the model sees for a prompt, if that fits its context.
    ///
    /// # Errors
    /// If a chat does not fit the model's template, or it has none.
    pub fn encode(&self, prompt: Prompt<'_>) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Chat(messages) => self.encode(Prompt::Conversation(&Chat::new(messages))),
            Prompt::Conversation(chat) => {
                let missing =
                    || error!(INPUT, "the model has no chat template; give it a text to continue");
                self.0.template.as_ref().ok_or_else(missing)?.encode(chat, &self.0.tokenizer)
            }
            Prompt::Text(text) => self.0.tokenizer.encode(text),
            Prompt::Tokens(tokens) => Ok(tokens.to_vec()),
        }
    }

    /// Tokens that the model can start from, and how many of a chat's messages had to be left out.
    pub(super) fn fit(&self, prompt: Prompt<'_>, max_tokens: usize) -> Result<(Vec<u32>, usize)> {
        let (mut tokens, context, mut dropped) = (self.encode(prompt)?, self.context_length(), 0);
        if tokens.len() >= context
            && let Some(chat) = prompt.chat()
        {
            let encode = |chat: &Chat| self.encode(Prompt::Conversation(chat));
            let leaving = |room: usize| {
                chat.shortened(|it| encode(it).is_ok_and(|it| it.len() + room <= context))
            };
            if let Some(shorter) = leaving(max_tokens.min(context / 4)).or_else(|| leaving(1)) {
                (tokens, dropped) =
                    (encode(&shorter)?, chat.messages.len() - shorter.messages.len());
                tracing::warn!(
                    "the context of {context} is full, so the oldest {dropped} messages are left out"
                );
            }
        }
        if tokens.is_empty() {
            let start = self.0.config.bos_token_id.and_then(|id| id.try_into().ok());
            tokens.push(start.ok_or_else(|| error!(INPUT, "the prompt is empty"))?);
        }
        let (length, count) = (tokens.len(), self.0.config.vocab_size);
        ensure!(
            length <= context,
            INPUT,
            "the prompt has {length} tokens, and the context holds {context}"
        );
        match tokens.iter().find(|token| **token as usize >= count) {
            Some(odd) => Err(error!(INPUT, "expected tokens below {count}, got {odd}")),
            None => Ok((tokens, dropped)),
        }
    }
}
