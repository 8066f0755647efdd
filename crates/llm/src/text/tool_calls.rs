//! Finds the calls of tools in a reply.

use minijinja::Value;
use minijinja::value::ValueKind;

/// What opens a call or a list of them, and what closes that: for Qwen and SmolLM, Mistral, Llama and Phi.
const FRAMES: [(&str, &str); 5] = [
    ("<tool_call>", "</tool_call>"),
    ("[TOOL_CALLS]", ""),
    ("<|python_tag|>", ""),
    ("<|tool_call|>", "<|/tool_call|>"),
    ("functools", ""),
];

/// A reply's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// For the `tool_call_id` of the message that answers it.
    pub id: String,
    /// The tool's name, which the model may have made up.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The JSON value at the start of `text`, and the rest.
fn leading_json(text: &str) -> Option<(Value, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

fn call(name: &str, arguments: &Value) -> Option<ToolCall> {
    let arguments = match arguments.as_str() {
        Some(text) => leading_json(text)?.0,
        None => arguments.clone(),
    };
    let arguments =
        (arguments.kind() == ValueKind::Map).then(|| serde_json::to_string(&arguments))?;
    Some(ToolCall { id: String::new(), name: name.into(), arguments: arguments.ok()? })
}

fn leading_calls(text: &str) -> Option<(Vec<ToolCall>, &str)> {
    // Mistral's later form has the name outside the JSON.
    if let Some((head, rest)) =
        text.split_once("[ARGS]").filter(|(head, _)| !head.contains(['{', ' ']))
    {
        let (arguments, rest) = leading_json(rest)?;
        return Some((vec![call(head.split("[CALL_ID]").next()?, &arguments)?], rest));
    }
    let (value, rest) = leading_json(text)?;
    let one = |object: Value| {
        let field = |name| object.get_attr(name).ok().filter(|it| !it.is_undefined());
        call(field("name")?.as_str()?, &field("arguments").or_else(|| field("parameters"))?)
    };
    let calls = match value.kind() {
        ValueKind::Seq => value.try_iter().ok()?.map(one).collect::<Option<Vec<_>>>()?,
        _ => vec![one(value)?],
    };
    (!calls.is_empty()).then_some((calls, rest))
}

/// A reply's text and its calls. What only looks like a call stays text, as does any in its thoughts.
/// Bare JSON at its start counts if it names tools that were `offered`.
pub(super) fn split(reply: &str, offered: &[String]) -> (String, Vec<ToolCall>) {
    let thoughts = match reply.find("</think>") {
        Some(at) => at + "</think>".len(),
        None => reply.len() * usize::from(reply.trim_start().starts_with("<think>")),
    };
    let (mut text, mut rest, mut found) =
        (reply[..thoughts].to_owned(), &reply[thoughts..], Vec::new());
    while let Some((calls, after)) = leading_calls(rest.trim_start_matches([';', ' ', '\n']))
        && calls.iter().all(|call| offered.contains(&call.name))
    {
        found.extend(calls);
        rest = after;
    }
    let next_frame =
        |text: &str| FRAMES.iter().filter_map(|frame| Some((text.find(frame.0)?, frame))).min();
    while let Some((at, (opening, closing))) = next_frame(rest) {
        let (until_inside, inside) = rest.split_at(at + opening.len());
        match leading_calls(inside.trim_start()) {
            Some((calls, after)) => {
                text += &rest[..at];
                found.extend(calls);
                rest = after.trim_start().strip_prefix(closing).unwrap_or(after);
            }
            None => (text, rest) = (text + until_inside, inside),
        }
    }
    (text + rest, found)
}
