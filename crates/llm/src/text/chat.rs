//! A conversation, with all that its template is given.

use minijinja::Value;
use minijinja::value::ValueKind;
use packrt::Result;

use super::folder::json;
use super::message::{Message, with_texts};
use crate::checks::{ensure, error};

/// A conversation, with more for its template than messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chat {
    /// Its turns so far.
    pub messages: Vec<Message>,
    /// Has the model go on with the last message, which is the assistant's, and not start another.
    pub continues: bool,
    pub(super) tools: Option<Value>,
    pub(super) variables: Option<Value>,
}

/// What a template sees of a chat's texts.
#[derive(Clone, PartialEq)]
pub(super) struct Values {
    pub(super) messages: Vec<Value>,
    pub(super) tools: Option<Value>,
}

fn parse(what: &str, text: &str, kind: ValueKind) -> Result<Value> {
    let given: Value =
        json(text).map_err(|cause| error!(INPUT, "the {what}: {}", cause.message()))?;
    ensure!(given.kind() == kind, INPUT, "expected the {what} as a JSON {kind}, got {text:.80}");
    Ok(given)
}

impl Chat {
    /// One of these messages alone.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self { messages: messages.into(), ..Self::default() }
    }

    /// Offers the model tools: a JSON list of functions' schemas, as Transformers takes them.
    ///
    /// # Errors
    /// [`INPUT`](packrt::ErrorKind::INPUT), unless it is a list of objects.
    pub fn with_tools(self, tools: &str) -> Result<Self> {
        let list = parse("tools", tools, ValueKind::Seq)?;
        let are_objects =
            list.try_iter().into_iter().flatten().all(|it| it.kind() == ValueKind::Map);
        ensure!(are_objects, INPUT, "expected an object for each tool, got {tools:.80}");
        Ok(Self { tools: list.is_true().then_some(list), ..self })
    }

    /// Gives the template more variables, as a JSON object such as `{"enable_thinking": false}`.
    ///
    /// # Errors
    /// [`INPUT`](packrt::ErrorKind::INPUT), unless it is an object.
    pub fn with_variables(self, variables: &str) -> Result<Self> {
        Ok(Self { variables: Some(parse("variables", variables, ValueKind::Map)?), ..self })
    }

    pub(super) fn tool_names(&self) -> Vec<String> {
        let name = |tool: Value| {
            let function = tool.get_attr("function").ok().filter(Value::is_true).unwrap_or(tool);
            Some(function.get_attr("name").ok()?.as_str()?.to_owned())
        };
        self.tools.iter().flat_map(Value::try_iter).flatten().filter_map(name).collect()
    }

    /// `change` gets each text, and the role of whoever wrote it.
    pub(super) fn values(
        &self,
        takes_parts: bool,
        change: &mut dyn FnMut(&str, &str) -> String,
    ) -> Values {
        let message = |it: &Message| it.to_value(takes_parts, &mut |text| change(&it.role, text));
        let messages = self.messages.iter().map(message).collect();
        let tools =
            self.tools.as_ref().map(|tools| with_texts(tools, &mut |text| change("tool", text)));
        Values { messages, tools }
    }

    /// The same chat without its oldest turns, as few as make it `fit`. `None` if no number does.
    pub(super) fn shortened(&self, mut fits: impl FnMut(&Self) -> bool) -> Option<Self> {
        let is_standing = |it: &&Message| matches!(&*it.role, "system" | "developer");
        let kept = self.messages.iter().take_while(is_standing).count();
        let later = kept + 1..self.messages.len();
        let starts = Vec::from_iter(later.filter(|at| self.messages[*at].role == "user"));
        let from = |start: &usize| Self {
            messages: [&self.messages[..kept], &self.messages[*start..]].concat(),
            continues: self.continues,
            tools: self.tools.clone(),
            variables: self.variables.clone(),
        };
        starts.get(starts.partition_point(|start| !fits(&from(start)))).map(from)
    }
}
