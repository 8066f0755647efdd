//! One turn of a conversation.

use minijinja::Value;
use minijinja::value::ValueKind;
use packrt::Result;

use super::folder::json;
use crate::checks::error;

/// The names that programs have for a model's thoughts. Transformers takes the first that is there.
const THOUGHTS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// It stays text, even where it spells one of the model's special tokens.
    pub content: String,
    /// All its fields, in their order, if it was made from JSON.
    fields: Vec<(Value, Value)>,
}

impl Message {
    /// A message with this role and content.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), fields: Vec::new() }
    }

    /// A message in Transformers' form. Its other fields, such as `tool_calls`, go to the template.
    ///
    /// # Errors
    /// [`INPUT`](packrt::ErrorKind::INPUT), unless it is an object with a text as `role`, and either
    /// `content` or other fields. The content is a text, or a list of parts of the type `text`.
    pub fn from_json(text: &str) -> Result<Self> {
        let given = json(text).map_err(|cause| error!(INPUT, "a message: {}", cause.message()))?;
        let mut message = Self { fields: entries(&given), ..Self::new("", "") };
        message.fields.retain(|(_, value)| !value.is_none());
        let [role, content] = ["role", "content"].map(|name| message.field(name).cloned());
        let content = content.or((message.fields.len() > 1).then(|| "".into()));
        let content = match content {
            Some(parts) if parts.kind() == ValueKind::Seq => Some(joined(&parts)?.into()),
            other => other,
        };
        let texts = [&role, &content].map(|field| field.as_ref().and_then(Value::as_str));
        let [Some(role), Some(content)] = texts else {
            return Err(error!(INPUT, "expected a text as role and content, got {text:.80}"));
        };
        (message.role, message.content) = (role.into(), content.into());
        if let Some(thoughts) = THOUGHTS.iter().find_map(|name| message.field(name)).cloned() {
            message.fields.insert(0, ("thinking".into(), thoughts.clone()));
            message.fields.push(("reasoning_content".into(), thoughts));
        }
        Ok(message)
    }

    /// As [`from_json`](Self::from_json) takes it.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.to_value(true, &mut str::to_owned)).expect("it came from JSON")
    }

    pub(super) fn field(&self, name: &str) -> Option<&Value> {
        self.fields.iter().find(|(key, _)| key.as_str() == Some(name)).map(|(_, value)| value)
    }

    /// As a template sees it, with `change` applied to each of its texts.
    pub(super) fn to_value(
        &self,
        takes_parts: bool,
        change: &mut dyn FnMut(&str) -> String,
    ) -> Value {
        let mut fields = self.fields.clone();
        let parts = self.field("content").filter(|it| takes_parts && it.kind() == ValueKind::Seq);
        let keeps_parts =
            parts.is_some_and(|parts| joined(parts).is_ok_and(|text| text == self.content));
        let has_content = !keeps_parts
            && (fields.is_empty() || !self.content.is_empty() || self.field("content").is_some());
        fields.push(("role".into(), self.role.as_str().into()));
        fields.extend(has_content.then(|| ("content".into(), self.content.as_str().into())));
        with_texts(&Value::from_pairs(fields), change)
    }
}

fn joined(parts: &Value) -> Result<String> {
    let text = |part: Value| {
        let [kind, text] = ["type", "text"].map(|name| part.get_attr(name).unwrap_or_default());
        let text = text.as_str().filter(|_| kind.as_str() == Some("text")).map(str::to_owned);
        text.ok_or_else(|| {
            error!(INPUT, "expected a part of the type text, got {:.80}", part.to_string())
        })
    };
    parts.try_iter().into_iter().flatten().map(text).collect()
}

pub(super) fn entries(map: &Value) -> Vec<(Value, Value)> {
    map.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten().collect()
}

pub(super) fn with_texts(value: &Value, change: &mut dyn FnMut(&str) -> String) -> Value {
    let mut inner = |value: &Value| with_texts(value, change);
    match value.kind() {
        ValueKind::Map => {
            Value::from_pairs(entries(value).iter().map(|(key, item)| (inner(key), inner(item))))
        }
        ValueKind::Seq => value.try_iter().into_iter().flatten().map(|item| inner(&item)).collect(),
        _ => value.as_str().map_or_else(|| value.clone(), |text| change(text).into()),
    }
}
