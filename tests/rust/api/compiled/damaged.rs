//! Damaged module trees, bytecode and graphs: an error or a model, within caps on memory and time.

use std::fs;

use packrt::{Device, Model, Module, Result};

use super::blobs::{module, numbers, program, text};
use crate::caps::capped;
use crate::support::{assert_fails, fixture, library_with_blob, load};

fn is_clean_failure<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| {
        assert!(
            error.kind().name() != "MemoryError" && !error.message().contains("panicked"),
            "{error}"
        );
        true
    })
}

/// Overwrites places in a library's blob with extreme numbers, and prepares whatever loads.
fn damage_blob(library: &str, marker: &[u8], len: usize, step: usize) {
    let whole = fs::read(fixture(library)).unwrap();
    let start = whole.windows(marker.len()).position(|window| window == marker).unwrap() - 64;
    let mut refused = 0;
    for (round, at) in (start..start + len).step_by(step).enumerate() {
        let (mut bytes, number) = (whole.clone(), [u64::MAX, 1 << 60, 0, 1 << 31][round % 4]);
        bytes[at.max(start + 8)..][..8].copy_from_slice(&number.to_le_bytes());
        // SAFETY: only the blob was changed, and no function is called.
        let module = unsafe { Module::from_bytes(&bytes) };
        refused += usize::from(is_clean_failure(
            &module.and_then(|module| Model::new(&module, Device::CPU)),
        ));
    }
    assert!(refused > len / step / 4, "only {refused} were refused");
}

#[test]
fn damaged_bytecode_and_blobs() {
    capped(|| {
        damage_blob("modern/control.so", b"relax.VMExecutable", 7000, 9);
        damage_blob("classic/pair_factory.so", b"GraphExecutorFactory", 600, 3);
    });
}

#[test]
fn bytecode_is_checked_before_it_runs() {
    capped(|| {
        let identity = Model::new(&program(1, &[&[2, 0]]).unwrap(), Device::CPU).unwrap();
        assert_eq!(identity.call::<i64>("main", (7,)).unwrap(), 7);
        let faults: [(i64, &[&[i64]], &str); 8] = [
            (1, &[&[2, 1]], "register below 1"),
            (1, &[&[3, 0], &[2, 0]], "jump forwards"),
            (1, &[&[4, 0, 2], &[2, 0]], "jump target"),
            (1, &[&[1, 0, 5, 0], &[2, 0]], "function below 1"),
            (1, &[&[1, 0, 0, 1, 2 << 56], &[2, 0]], "constant below 0"),
            (1, &[&[1, 0, 0, 1, 0]], "return"),
            (1, &[&[9]], "opcode"),
            (1 << 40, &[&[2, 0]], "registers"),
        ];
        for (registers, instructions, phrase) in faults {
            assert_fails(program(registers, instructions), "ValueError", &["`main`", phrase]);
        }
        let endless =
            Model::new(&program(1 << 20, &[&[1, 0, 0, 1, 0], &[2, 0]]).unwrap(), Device::CPU)
                .unwrap();
        assert_fails(endless.call::<i64>("main", (7,)), "RecursionError", &["main"]);
    });
}

#[test]
fn import_trees_are_checked() {
    let inert = module("static_library", &[text(""), numbers(&[])].concat());
    let tree = |rows: &[i64], children: &[i64]| {
        library_with_blob(
            &[numbers(rows), numbers(children), inert.repeat(rows.len().max(1) - 1)].concat(),
        )
    };
    assert_eq!(tree(&[0, 1, 1], &[1]).unwrap().imports().len(), 1);
    assert_fails(tree(&[0, 1, 2], &[1, 0]), "ValueError", &["cycle"]);
    assert_fails(tree(&[0, 1], &[7]), "ValueError", &["module 7"]);
    assert_fails(tree(&[0, 9], &[]), "ValueError", &["rows"]);
    assert_fails(tree(&[], &[]), "ValueError", &["0 modules"]);
    let chain: Vec<_> = (0..1000).chain([999]).collect();
    assert_fails(tree(&chain, &chain[1..1000]), "ValueError", &["128 levels"]);
}

#[test]
fn damaged_graphs() {
    capped(|| {
        let (library, json) = (
            load("classic/mlp.so"),
            fs::read_to_string(fixture("classic/mlp.graph.json")).unwrap(),
        );
        let mut refused = 0;
        for (at, _) in json.match_indices(|letter: char| letter.is_ascii_digit()) {
            for number in ["99", "-1", "18446744073709551615", "null", "[]"] {
                let damaged = format!("{}{number}{}", &json[..at], &json[at + 1..]);
                refused += usize::from(is_clean_failure(&Model::from_graph(
                    &library,
                    damaged,
                    Device::CPU,
                )));
            }
        }
        assert!(refused > 300, "only {refused} were refused");
        (0..json.trim_end().len()).step_by(7).for_each(|len| {
            _ = assert_fails(
                Model::from_graph(&library, &json[..len], Device::CPU),
                "ValueError",
                &["JSON"],
            )
        });
    });
}
