//! What generated code only reveals in its strings. `docs/architecture.md` has the limits of this.

use crate::base::FastMap;

#[derive(Default)]
pub(super) struct Hints {
    /// The built-ins that compiled-mode Relax code calls. It keeps no table of them.
    pub(super) builtins: Vec<String>,
    /// The positions of each kernel's tensors, from the signature in its error messages.
    pub(super) tensor_parameters: FastMap<String, Vec<usize>>,
    /// Whether the file shows that it holds no generated kernel.
    pub(super) is_hand_written: bool,
    /// Whether classic kernels word their assertions as TVM has since 0.11.
    pub(super) has_later_wording: bool,
}

impl Hints {
    pub(super) fn scan(&mut self, bytes: &[u8], is_function: impl Fn(&str) -> bool) {
        const SHORTEST: usize = 3;
        /// How much printable data before a name is skipped.
        const LEAD: usize = 16;
        for string in bytes.split(|byte| *byte == 0).filter(|string| string.len() >= SHORTEST) {
            // Other data may run straight into the string.
            let start = string
                .iter()
                .rposition(|byte| !(b' '..=b'~').contains(byte))
                .map_or(0, |last| last + 1);
            let Ok(text) = str::from_utf8(&string[start..]) else { continue };
            if text.starts_with("vm.builtin.") {
                self.builtins.push(text.to_owned());
            } else if text.contains(" T.tvm_struct_get(") {
                self.has_later_wording = true;
            } else if let Some((name, parameters)) =
                text.strip_suffix(')').and_then(|text| text.split_once('('))
                && (parameters.is_empty() || parameters.contains(": "))
                && let Some(name) = (0..name.len().min(LEAD))
                    .map(|lead| &name[lead..])
                    .find(|name| is_function(name))
            {
                let (known, found) = (
                    self.tensor_parameters.entry(name.to_owned()).or_default(),
                    tensor_positions(parameters),
                );
                if !found.is_empty() {
                    *known = found;
                }
            }
        }
    }
}

/// Reads a list such as `a: Tensor([n, 4], float32), scale: float64`.
fn tensor_positions(parameters: &str) -> Vec<usize> {
    let mut depth = 0i32;
    let is_separator = |letter: char| {
        depth += i32::from("([".contains(letter)) - i32::from(")]".contains(letter));
        letter == ',' && depth == 0
    };
    let positions = parameters.split(is_separator).enumerate();
    positions
        .filter(|(_, parameter)| parameter.contains(": Tensor("))
        .map(|(position, _)| position)
        .collect()
}
