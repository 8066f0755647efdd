//! The symbols that statically linked libraries register, from constructors that run before `main`.

use std::collections::BTreeMap;

use super::Generation;
use crate::base::Lock;

static SYMBOLS: Lock<BTreeMap<(Generation, String), usize>> = Lock::new(BTreeMap::new());

pub(crate) fn register(generation: Generation, name: &str, address: usize) {
    SYMBOLS.lock().insert((generation, name.to_owned()), address);
}

pub(crate) fn address(generation: Generation, name: &str) -> Option<usize> {
    SYMBOLS.lock().get(&(generation, name.to_owned())).copied()
}

pub(crate) fn names(generation: Generation) -> Vec<String> {
    SYMBOLS
        .lock()
        .keys()
        .filter(|(own, _)| *own == generation)
        .map(|(_, name)| name.clone())
        .collect()
}
