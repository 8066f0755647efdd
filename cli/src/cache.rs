//! `packrt cache`.

use std::io::Write;

use packrt::Result;
use packrt::device::cache::{self, Entry, Store};

use crate::mebibytes;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each store's entries (the default)
    List,
    /// Remove every entry, from the server in PACKRT_CACHE_REDIS too
    Clear,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let stores = cache::stores();
    if stores.is_empty() {
        writeln!(out, "the program cache is turned off")?;
    }
    stores.iter().try_for_each(|store| match options.action {
        None | Some(Action::List) => list(&**store, out),
        Some(Action::Clear) => clear(&**store, out),
    })
}

fn list(store: &dyn Store, out: &mut impl Write) -> Result<()> {
    let (mut keys, mut count, mut total) = (store.keys()?, 0, 0);
    keys.sort();
    for key in keys {
        let Some(bytes) = store.get(key)? else { continue };
        (count, total) = (count + 1, total + bytes.len() as u64);
        write!(out, "{key}  {} bytes  ", bytes.len())?;
        match Entry::from_bytes(&bytes) {
            Ok(entry) => {
                let names: Vec<_> = entry.kernels.iter().map(|kernel| &*kernel.name).collect();
                writeln!(out, "{} for {}: {}", entry.format, entry.device, names.join(", "))?;
            }
            Err(error) => writeln!(out, "unusable ({})", error.message())?,
        }
    }
    Ok(writeln!(out, "{store}: {count} entries, {:.1} MiB", mebibytes(total))?)
}

fn clear(store: &dyn Store, out: &mut impl Write) -> Result<()> {
    let keys = store.keys()?;
    keys.iter().try_for_each(|key| store.remove(*key))?;
    Ok(writeln!(out, "{store}: removed {} entries", keys.len())?)
}
