//! Descriptions of fields and functions, from the JSON in which tvm-ffi records their types.

use std::fmt;

use serde_json::Value as Json;

/// What a [`Member`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemberKind {
    /// A function that takes no object: a global one, a module's, or a static method.
    Function,
    /// What makes an object of its class.
    Constructor,
    /// A function whose first parameter is an object of its class.
    Method,
    /// A field that can be set.
    Field,
    /// A field that only its class can change.
    ReadOnlyField,
}

/// What a library says about one of its functions or fields. It displays as a declaration.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// The name by which it is called, read or set.
    pub name: String,
    /// What it is.
    pub kind: MemberKind,
    /// A field's type, or a function's such as `(Tensor, float) -> None`. It is meant for people.
    pub signature: Option<String>,
    /// Its documentation, which may be empty.
    pub doc: String,
}

impl Member {
    pub(crate) fn new(kind: MemberKind, name: &[u8], doc: &[u8], metadata: &[u8]) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { name: text(name), kind, signature: signature(metadata), doc: text(doc) }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, signature) = (&self.name, self.signature.as_deref());
        match self.kind {
            MemberKind::Field => write!(f, "{name}: {}", signature.unwrap_or("Any")),
            MemberKind::ReadOnlyField => {
                write!(f, "{name}: {} (read-only)", signature.unwrap_or("Any"))
            }
            MemberKind::Constructor => write!(f, "new{}", signature.unwrap_or_default()),
            _ => write!(f, "{name}{}", signature.unwrap_or_default()),
        }
    }
}

/// The schema is a JSON document inside a string of the metadata.
fn signature(metadata: &[u8]) -> Option<String> {
    let metadata: Json = serde_json::from_slice(metadata).ok()?;
    render(&serde_json::from_str(metadata["type_schema"].as_str()?).ok()?)
}

fn render(schema: &Json) -> Option<String> {
    let list = |json: &Json| {
        json.as_array().map_or(Some(Vec::new()), |all| all.iter().map(render).collect())
    };
    let name = match schema {
        Json::Object(_) => schema["type"].as_str()?,
        size => return Some(size.to_string()),
    };
    // Earlier releases list the result before the parameters.
    let (mut parts, named) = (list(&schema["args"])?, &schema["named_args"]);
    parts.extend(list(&named["return"])?.into_iter().chain(list(&named["params"])?));
    let name = match name {
        "ffi.String" | "std::string" | "const char*" => "str",
        "ffi.Bytes" | "TVMFFIByteArray*" => "bytes",
        "DLTensor*" => "Tensor",
        _ => name.strip_prefix("ffi.").unwrap_or(name),
    };
    Some(match (name, parts.as_slice()) {
        (_, []) => name.to_owned(),
        ("Function" | "std::function", [result, parameters @ ..]) => {
            format!("({}) -> {result}", parameters.join(", "))
        }
        _ => format!("{name}[{}]", parts.join(", ")),
    })
}
