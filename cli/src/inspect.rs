//! `packrt inspect`.

use std::io::Write;
use std::path::PathBuf;

use packrt::{Device, Model, Module, Port, Result, registry};

#[derive(clap::Args)]
pub struct Options {
    /// A library that TVM exported
    #[arg(value_name = "LIB")]
    library: PathBuf,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    // SAFETY: the user named this library, and the help says that it is trusted.
    let module = unsafe { Module::load(&options.library) }?;
    print_tree(&module, 0, &mut Vec::new(), out)?;
    // A model that cannot be prepared here still has its tree and its needs shown.
    if let Ok(model) = Model::new(&module, Device::CPU) {
        writeln!(out, "model")?;
        for name in model.function_names() {
            let signature = model.signature(&name)?;
            let outputs = if signature.outputs.is_empty() {
                String::new()
            } else {
                format!(" -> {}", ports(&signature.outputs))
            };
            writeln!(out, "  {name}({}){outputs}", ports(&signature.inputs))?;
        }
    }
    let (needed, known) = (module.required_globals(), registry::names());
    writeln!(
        out,
        "needs{}",
        if needed.is_empty() { " no global function that it declares" } else { "" }
    )?;
    for name in needed {
        writeln!(out, "  {name}{}", if known.contains(&name) { "" } else { " (missing)" })?;
    }
    Ok(())
}

fn print_tree(
    module: &Module,
    depth: usize,
    shown: &mut Vec<Module>,
    out: &mut impl Write,
) -> Result<()> {
    let indent = "  ".repeat(depth);
    writeln!(out, "{indent}module {}", module.kind())?;
    if shown.contains(module) {
        return Ok(writeln!(out, "{indent}  (shown above)")?);
    }
    shown.push(module.clone());
    for name in module.function_names() {
        writeln!(out, "{indent}  {name}")?;
    }
    module.imports().iter().try_for_each(|import| print_tree(import, depth + 1, shown, out))
}

fn ports(ports: &[Port]) -> String {
    let describe = |port: &Port| match port.type_name() {
        Some(declared) => format!("{}: {declared}", port.name),
        None => port.name.clone(),
    };
    ports.iter().map(describe).collect::<Vec<_>>().join(", ")
}
