//! From a conversation to the tokens that the model was trained on.

use std::borrow::Cow;
use std::collections::BTreeSet;

use minijinja::value::Serde;
use packrt::Result;
use serde_json::{Map, Value};

use super::chat::{Chat, Values};
use super::folder::{Conversation, Folder};
use super::jinja::{Jinja, MARKS};
use super::message::{Message, entries};
use super::tokenizer::Tokenizer;
use crate::checks::{ensure, error};

/// MLC's names for the formats of models that only continue text.
const PLAIN_FORMATS: [&str; 2] = ["LM", "gpt2"];

/// The roles of some conversations that show what a template puts round each kind of turn.
const SAMPLES: [&[&str]; 7] = [
    &["user", "assistant", "user"],
    &["system", "user"],
    &["developer", "user"],
    &["user", "assistant", "tool"],
    &["user", "assistant", "function"],
    &["user", "assistant", "observation"],
    &["user", "assistant", "ipython"],
];
/// Put after a message that is to be continued, to find its end in the text. A template may trim it.
const END_OF_OPEN_MESSAGE: &str = "QxOpenEndxQ ";
const SAMPLE_TEXT: &str = "Qx";
const SAMPLE_CALL: [&str; 3] = [
    r#"{"role": "user", "content": "Qx"}"#,
    r#"{"role": "assistant", "content": "", "tool_calls":
        [{"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}]}"#,
    r#"{"role": "tool", "tool_call_id": "call00000", "name": "f", "content": "Qx"}"#,
];

pub(super) struct Template {
    source: String,
    /// A template that cannot be read fails only a chat, so raw prompts still work.
    jinja: Result<Jinja, minijinja::Error>,
    variables: Map<String, Value>,
    first_tokens: Vec<u32>,
}

/// A tokenizer's named tokens, such as `eos_token`.
pub(super) fn named_tokens(settings: &Map<String, Value>) -> Map<String, Value> {
    let more =
        settings.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    let tokens = settings.iter().filter(|(key, _)| key.ends_with("_token")).chain(more);
    let texts =
        tokens.map(|(key, token)| (key.clone(), token.get("content").unwrap_or(token).clone()));
    texts.filter(|(_, text)| text.is_string()).collect()
}

impl Template {
    /// `settings` is the folder's `tokenizer_config.json`.
    pub(super) fn find(
        folder: &Folder<'_>,
        settings: &Map<String, Value>,
        mlc: &Conversation,
    ) -> Result<Option<Self>> {
        let listed = settings.get("chat_template").and_then(|listed| match listed {
            Value::Array(all) => {
                all.iter().find(|one| one["name"] == "default")?["template"].as_str()
            }
            one => one.as_str(),
        });
        let apart = folder.read("chat_template.jinja", |text| {
            let is_text = !text.trim().is_empty() && !text.contains('\0');
            ensure!(is_text, VALUE, "expected a template, got an empty or damaged file");
            Ok(text.replace("\r\n", "\n"))
        })?;
        let new = |source: &str, variables, first_tokens| Self {
            source: source.into(),
            jinja: Jinja::new(source),
            variables,
            first_tokens,
        };
        if let Some(source) = apart.as_deref().or(listed) {
            return Ok(Some(new(source, named_tokens(settings), Vec::new())));
        }
        Ok((!PLAIN_FORMATS.iter().any(|plain| mlc.format["name"] == *plain)).then(|| {
            let variables = Map::from_iter([("mlc".into(), mlc.format.clone())]);
            let first_tokens = mlc.system_prefix_token_ids.clone().unwrap_or_default();
            new(include_str!("mlc_chat.jinja"), variables, first_tokens)
        }))
    }

    fn render(&self, chat: &Chat, values: Values, opens_reply: bool) -> Result<String> {
        let jinja = self.jinja.as_ref();
        let jinja =
            jinja.map_err(|cause| error!(VALUE, "the chat template cannot be read: {cause}"))?;
        let own =
            self.variables.iter().map(|(name, value)| (name.as_str().into(), Serde(value).into()));
        let usual = [
            ("messages", minijinja::Value::from(values.messages)),
            ("add_generation_prompt", opens_reply.into()),
            ("tools", values.tools.unwrap_or(().into())),
        ];
        let variables = own
            .chain([("documents".into(), ().into())])
            .chain(chat.variables.iter().flat_map(entries))
            .chain(usual.map(|(name, value)| (name.into(), value)));
        let text = jinja.render(minijinja::Value::from_pairs(variables));
        text.map_err(|cause| error!(INPUT, "the chat template refused the messages: {cause}"))
    }

    fn sample(&self, roles: &[&str]) -> String {
        self.try_out(roles.iter().map(|role| Message::new(*role, SAMPLE_TEXT)), false)
    }

    fn try_out(&self, messages: impl Iterator<Item = Message>, opens_reply: bool) -> String {
        let chat = Chat::new(Vec::from_iter(messages));
        self.render(&chat, chat.values(false, &mut |_, text| text.into()), opens_reply)
            .unwrap_or_default()
    }

    /// A text that has each token with which the template opens or closes a turn.
    pub(super) fn turn_markers(&self) -> String {
        let mut texts = SAMPLES.map(|roles| self.sample(roles));
        // These two only if need be, as they also show tokens that a prompt may rightly mention.
        if texts[0].matches(SAMPLE_TEXT).count() < SAMPLES[0].len() {
            texts[0] += &self.try_out([Message::new("user", SAMPLE_TEXT)].into_iter(), true);
        }
        if texts[3].is_empty() {
            texts[3] = self.try_out(SAMPLE_CALL.into_iter().flat_map(Message::from_json), false);
        }
        texts.concat()
    }

    /// The first marker after the assistant's text, in the last turn or else in an earlier one.
    pub(super) fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let (ending, going_on) = (self.sample(&SAMPLES[0][..2]), self.sample(SAMPLES[0]));
        let after = [ending.split(SAMPLE_TEXT).skip(2).last(), going_on.split(SAMPLE_TEXT).nth(2)];
        after.into_iter().flatten().find_map(|text| tokenizer.first_marker(text))
    }

    /// Other templates would drop a list of parts, or print it.
    fn takes_parts(&self) -> bool {
        ["['text']", "[\"text\"]", ".text"].iter().any(|access| self.source.contains(access))
    }

    /// Ends with the opening of the assistant's reply, or inside the message that is continued.
    pub(super) fn encode(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let last = chat.messages.last();
        let role =
            &last.ok_or_else(|| error!(INPUT, "expected at least one message, got none"))?.role;
        ensure!(
            !chat.continues || role == "assistant",
            INPUT,
            "expected a last message from the assistant to continue, got one from {role}"
        );
        ensure!(
            chat.tools.is_none() || self.source.contains("tools"),
            INPUT,
            "the model's chat template has no place for `tools`"
        );
        let mut chat = Cow::Borrowed(chat);
        if chat.continues {
            chat.to_mut().messages.last_mut().expect("it has one").content += END_OF_OPEN_MESSAGE;
        }
        let (messages, mut used) = (&chat.messages, BTreeSet::new());
        let plain = chat.values(self.takes_parts(), &mut |_, text| {
            used.extend(text.chars().filter(|letter| MARKS.contains(letter)));
            text.into()
        });
        let mark = MARKS.into_iter().find(|mark| !used.contains(mark));
        let mark = mark.ok_or_else(|| error!(INPUT, "the messages use every private character"))?;
        for field in ["tool_calls", "function_call"] {
            let has_it = |message: &Message| message.field(field).is_some_and(|it| it.is_true());
            ensure!(
                self.source.contains(field) || !messages.iter().any(has_it),
                INPUT,
                "a message has `{field}`, which the model's chat template has no place for"
            );
        }

        let mut text = self.render_shielded(&chat, plain, tokenizer, mark)?;
        if chat.continues {
            let missing = || error!(INPUT, "the chat template leaves out the message to continue");
            let (before, after) =
                text.split_at(text.rfind(END_OF_OPEN_MESSAGE.trim()).ok_or_else(missing)?);
            let is_trimmed = !after.starts_with(END_OF_OPEN_MESSAGE);
            text = if is_trimmed { before.trim_end() } else { before }.to_owned();
        }
        Ok([self.first_tokens.clone(), tokenizer.encode_shielded(&text, mark)?].concat())
    }

    /// The chat's text, with `mark` inside each marker that comes from a message.
    fn render_shielded(
        &self,
        chat: &Chat,
        plain: Values,
        tokenizer: &Tokenizer,
        mark: char,
    ) -> Result<String> {
        let changed = |mut change: &dyn Fn(&str, &str) -> String| {
            chat.values(self.takes_parts(), &mut change)
        };
        let render = |values| self.render(chat, values, !chat.continues);
        let shielded = |spared: &[u32]| {
            changed(&|role, text| {
                tokenizer.shield(text, mark, if role == "assistant" { spared } else { &[] })
            })
        };
        let render_as = |wanted: &str, messages| {
            render(messages).ok().filter(|text| text.replace(mark, "") == wanted)
        };
        let (guarded, mut spared) = (shielded(&[]), Vec::new());
        let mut text = render(guarded.clone())?;
        // A template may look for a marker in the model's own replies, such as the end of a thought.
        if guarded != plain
            && let Ok(wanted) = render(plain.clone())
            && text.replace(mark, "") != wanted
            && let Some(loosest) = render_as(&wanted, shielded(&tokenizer.unflagged_markers()))
        {
            (text, spared) = (loosest, tokenizer.unflagged_markers());
            for marker in spared.clone() {
                let fewer = Vec::from_iter(spared.iter().copied().filter(|it| *it != marker));
                if let Some(stricter) = render_as(&wanted, shielded(&fewer)) {
                    (text, spared) = (stricter, fewer);
                }
            }
        }
        // It may also make a marker out of a message's text, by cutting or joining that.
        let strictest = changed(&|role, text| match role == "assistant" && !spared.is_empty() {
            true => tokenizer.shield(text, mark, &spared),
            false => tokenizer.shield_starts(text, mark),
        });
        let strictest = (strictest != plain).then(|| render_as(&text.replace(mark, ""), strictest));
        let has_fewer = |it: &String| tokenizer.count_markers(it) < tokenizer.count_markers(&text);
        Ok(strictest.flatten().filter(has_fewer).unwrap_or(text))
    }
}
