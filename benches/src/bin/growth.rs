//! How costs grow with size. Prints `case nanoseconds_at_ten_times nanoseconds_at_base` lines.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use packrt::{Device, Model, Module, Tensor, Value, Weights};

fn text(text: &str) -> Vec<u8> {
    [&text.len().to_le_bytes(), text.as_bytes()].concat()
}

fn words(words: impl IntoIterator<Item = usize>) -> Vec<u8> {
    words.into_iter().flat_map(usize::to_le_bytes).collect()
}

/// A Relax program of `functions` functions, each of which copies its argument `copies` times.
fn program(folder: &Path, functions: usize, copies: usize) -> PathBuf {
    let declare = |kind: u8, name: &str, start, end| {
        [vec![kind, 0, 0, 0], text(name), words([start, end, 1, 1, 0])].concat()
    };
    let mut payload = [
        words([0xD225_DE2F_4214_151E]),
        text("0.14"),
        words([functions + 1]),
        declare(0, "vm.builtin.copy", 0, 0),
    ]
    .concat();
    let (mut offsets, mut code) = (Vec::new(), Vec::new());
    for function in 0..functions {
        payload.extend(declare(
            1,
            &format!("f{function}"),
            offsets.len(),
            offsets.len() + copies + 1,
        ));
        for instruction in std::iter::repeat_n(&[1, 0, 0, 1, 0][..], copies).chain([&[2, 0][..]]) {
            offsets.push(code.len());
            code.extend(instruction);
        }
    }
    payload.extend(
        [words([0, 0, offsets.len()]), words(offsets), words([code.len()]), words(code)].concat(),
    );
    let blob =
        [words([2, 0, 0, 0]), text("relax.VMExecutable"), words([payload.len()]), payload].concat();
    fs::write(folder.join("blob"), [words([blob.len()]), blob].concat()).unwrap();
    let assembly = ".section .note.GNU-stack\n.section .rodata\n.globl NAME\nNAME: .incbin \"blob\"\n.size NAME, .-NAME\n";
    fs::write(folder.join("blob.s"), assembly.replace("NAME", "__tvm_ffi__library_bin")).unwrap();
    assert!(
        Command::new("cc")
            .current_dir(folder)
            .args(["-shared", "-o", "program.so", "blob.s"])
            .status()
            .unwrap()
            .success()
    );
    folder.join("program.so")
}

fn median_nanoseconds(work: impl Fn()) -> u128 {
    let mut times = [(); 9].map(|()| {
        let start = Instant::now();
        work();
        start.elapsed().as_nanos()
    });
    times.sort_unstable();
    times[4]
}

fn load_and_call(library: &Path) -> u128 {
    median_nanoseconds(|| {
        // SAFETY: the library was made above, and holds no code.
        let model = Model::new(&unsafe { Module::load(library) }.unwrap(), Device::CPU).unwrap();
        assert_eq!(model.call::<Value>("f0", (7,)).unwrap().get::<i64>().unwrap(), 7);
    })
}

fn load_weights(folder: &Path, tensors: usize, bytes: usize) -> u128 {
    let (path, tensor) =
        (folder.join("weights.params"), Tensor::zeros::<u8>([bytes], Device::CPU).unwrap());
    (0..tensors)
        .map(|index| (format!("p_{index}"), tensor.clone()))
        .collect::<Weights>()
        .save(&path)
        .unwrap();
    median_nanoseconds(|| assert_eq!(Weights::load(&path).unwrap().len(), tensors))
}

fn main() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let cases: [(&str, &dyn Fn(usize) -> u128); 4] = [
        ("functions", &|scale| load_and_call(&program(folder, 1000 * scale, 1))),
        ("instructions", &|scale| load_and_call(&program(folder, 1, 10_000 * scale))),
        ("tensors", &|scale| load_weights(folder, 500 * scale, 1024)),
        ("weight_bytes", &|scale| load_weights(folder, 10, scale << 20)),
    ];
    for (name, measure) in cases {
        println!("{name} {} {}", measure(10), measure(1));
    }
}
