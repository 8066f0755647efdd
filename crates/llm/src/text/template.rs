//! From a conversation to the tokens that the model was trained on.

use std::collections::BTreeSet;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use packrt::Result;
use serde_json::{Map, Value, json};

use super::folder::{self, Conversation, Folder};
use super::tokenizer::Tokenizer;
use crate::checks::{ensure, error};

/// MLC's names for the formats of models that only continue text.
const PLAIN_FORMATS: [&str; 2] = ["LM", "gpt2"];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`.
    pub role: String,
    /// It stays text, even where it spells one of the model's special tokens.
    pub content: String,
}

impl Message {
    /// A message with this role and content.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub(super) struct Template {
    source: String,
    variables: Map<String, Value>,
    first_tokens: Vec<u32>,
}

impl Template {
    pub(super) fn find(folder: &Folder, mlc: &Conversation) -> Result<Option<Self>> {
        let settings: Map<String, Value> =
            folder.read("tokenizer_config.json", folder::json)?.unwrap_or_default();
        let listed = settings.get("chat_template").and_then(|listed| match listed {
            Value::Array(all) => {
                all.iter().find(|one| one["name"] == "default")?["template"].as_str()
            }
            one => one.as_str(),
        });
        let apart = folder.read("chat_template.jinja", |text| Ok(text.replace("\r\n", "\n")))?;
        if let Some(source) = apart.or(listed.map(str::to_owned)) {
            let tokens = settings.iter().filter(|(key, _)| key.ends_with("_token"));
            let text = |token: &Value| token.get("content").unwrap_or(token).clone();
            let tokens = tokens.map(|(key, token)| (key.clone(), text(token)));
            let variables = tokens.filter(|(_, token)| token.is_string()).collect();
            return Ok(Some(Self { source, variables, first_tokens: Vec::new() }));
        }
        Ok((!PLAIN_FORMATS.iter().any(|plain| mlc.format["name"] == *plain)).then(|| Self {
            source: include_str!("mlc_chat.jinja").into(),
            variables: Map::from_iter([("mlc".into(), mlc.format.clone())]),
            first_tokens: mlc.system_prefix_token_ids.clone().unwrap_or_default(),
        }))
    }

    /// Ends with the opening of the assistant's reply.
    pub(super) fn encode(&self, messages: &[Message], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        ensure!(!messages.is_empty(), INPUT, "expected at least one message, got none");
        let private = '\u{f0000}'..=char::MAX;
        let texts = messages.iter().flat_map(|message| [&message.role, &message.content]);
        let used: BTreeSet<_> =
            texts.flat_map(|text| text.chars()).filter(|c| private.contains(c)).collect();
        let mark = private.into_iter().find(|mark| !used.contains(mark));
        let mark = mark.ok_or_else(|| error!(INPUT, "the messages use every private character"))?;

        let shield = |text| tokenizer.shield(text, mark);
        let shielded = messages.iter().map(
            |message| json!({"role": shield(&message.role), "content": shield(&message.content)}),
        );
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), shielded.collect());
        variables.insert("add_generation_prompt".into(), true.into());
        variables.insert("tools".into(), Value::Null);
        let text = render(&self.source, &variables).map_err(|cause| match cause.kind() {
            ErrorKind::SyntaxError => error!(VALUE, "the chat template cannot be read: {cause}"),
            _ => error!(INPUT, "the chat template refused the messages: {cause}"),
        })?;
        Ok([self.first_tokens.clone(), tokenizer.encode_shielded(&text, mark)?].concat())
    }
}

/// With the settings and functions that Transformers gives its templates.
fn render(source: &str, variables: &Map<String, Value>) -> Result<String, minijinja::Error> {
    let refusal = |text: String| minijinja::Error::new(ErrorKind::InvalidOperation, text);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |text: String| Err::<(), _>(refusal(text)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now())
            .map_err(|why| refusal(why.to_string()))
    });
    // This tag only marks the assistant's part, for training.
    let source = ["{% ", "{%- "].iter().fold(source.to_owned(), |source, open| {
        let source = source.replace(&format!("{open}generation "), &format!("{open}if true "));
        source.replace(&format!("{open}endgeneration "), &format!("{open}endif "))
    });
    environment.render_str(&source, Serde(variables))
}
