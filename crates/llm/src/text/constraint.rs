//! Keeps a reply to a grammar, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use packrt::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::folder::json;
use crate::checks::{ensure, error};

/// The form that a reply must have. It may still be cut short by a limit or a stop string.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Constraint {
    /// JSON that fits this schema, on one line.
    JsonSchema(String),
    /// A match of this regular expression, in the syntax of the crate `regex`.
    Regex(String),
    /// A sentence of this grammar, in llguidance's dialect of Lark.
    Grammar(String),
}

/// A model's tokens, arranged for finding those that a grammar allows.
pub(super) struct Vocabulary(ParserFactory);

impl Vocabulary {
    pub(super) fn new(tokenizer: &str, size: usize) -> Result<Self> {
        let unusable =
            |cause| error!(UNSUPPORTED, "a constraint cannot use this tokenizer: {cause}");
        let mut words =
            llguidance::token_bytes_from_tokenizer_json(&json(tokenizer)?).map_err(unusable)?;
        // A model has any number of tokens that end a text, so the grammar gets one of its own.
        words.resize(size, Vec::new());
        words.push(b"\xff<end>".into());
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, size as u32), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(unusable)?;
        factory.quiet();
        Ok(Self(factory))
    }
}

/// Where a reply stands in its grammar.
pub(super) struct Guide(Matcher);

fn refusal(cause: impl std::fmt::Display) -> packrt::Error {
    error!(INPUT, "the constraint: {}", cause.to_string().trim())
}

impl Guide {
    pub(super) fn new(constraint: &Constraint, vocabulary: &Vocabulary) -> Result<Self> {
        let grammar = match constraint {
            Constraint::JsonSchema(text) => TopLevelGrammar::from_json_schema(on_one_line(text)?),
            Constraint::Regex(text) => TopLevelGrammar::from_regex(text),
            Constraint::Grammar(text) => {
                TopLevelGrammar::from_lark(text.trim_start_matches('\u{feff}').into())
            }
        };
        Ok(Self(Matcher::new(Ok(vocabulary.0.create_parser(grammar).map_err(refusal)?))))
    }

    /// Rules out the tokens that cannot come next. The `ends` may come once the reply is whole.
    pub(super) fn restrict(&mut self, logits: &mut [f32], ends: &[u32]) -> Result<()> {
        let mut allowed = self.0.compute_mask_or_eos().map_err(refusal)?;
        let size = allowed.len() - 1;
        let may_end = allowed.is_allowed(size as u32);
        ends.iter()
            .filter(|end| (**end as usize) < size)
            .for_each(|end| allowed.set(*end as usize, may_end));
        for (logits, bits) in logits.chunks_mut(32).zip(allowed.as_slice()) {
            for (at, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> at & 1 != 0 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    /// Gives whether nothing can follow.
    pub(super) fn accept(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(refusal)?;
        Ok(self.0.is_stopped())
    }
}

/// The schema inside OpenAI's `response_format`. As a schema itself, that would allow anything.
fn unwrapped(mut given: Value) -> Value {
    const AROUND: [&str; 4] = ["name", "description", "strict", "schema"];
    if given["type"] == "json_schema" && given["json_schema"].is_object() {
        given = given["json_schema"].take();
    }
    let is_around =
        |(key, value): (&String, &Value)| AROUND.contains(&&**key) || *value == "json_schema";
    match given["schema"].is_object()
        && given.as_object().is_some_and(|all| all.iter().all(is_around))
    {
        true => given["schema"].take(),
        false => given,
    }
}

/// Or else a weak model may write spaces until its context is full.
fn on_one_line(schema: &str) -> Result<Value> {
    let mut schema = match unwrapped(json(schema).map_err(|cause| refusal(cause.message()))?) {
        Value::Bool(true) => json!({}),
        schema => schema,
    };
    ensure!(schema.is_object(), INPUT, "expected a JSON object as the schema, got {schema}");
    if schema["x-guidance"].is_null() {
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    }
    Ok(schema)
}
