//! How costs grow with size. Prints `case nanoseconds_at_ten_times nanoseconds_at_base` lines.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use packrt::{Device, Model, Module, Tensor, Weights};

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

fn weights(folder: &Path, tensors: usize, bytes: usize) -> PathBuf {
    // The name tells the process that loads the file how many tensors to expect.
    let path = folder.join(format!("{tensors}.params"));
    let tensor = Tensor::zeros::<u8>([bytes], Device::CPU).unwrap();
    let named = (0..tensors).map(|index| (format!("p_{index}"), tensor.clone()));
    named.collect::<Weights>().save(&path).unwrap();
    path
}

fn time_one_load(path: &Path) -> u128 {
    let start = Instant::now();
    if path.extension().is_some_and(|ending| ending == "params") {
        let tensors: usize = path.file_stem().unwrap().to_str().unwrap().parse().unwrap();
        assert_eq!(Weights::load(path).unwrap().len(), tensors);
    } else {
        // SAFETY: `program` made the library, which holds no code.
        let model = Model::new(&unsafe { Module::load(path) }.unwrap(), Device::CPU).unwrap();
        assert_eq!(model.call::<i64>("f0", (7,)).unwrap(), 7);
    }
    start.elapsed().as_nanos()
}

/// Each load has a new process. In an old one, only the smaller load would fit in freed memory.
fn nanoseconds(path: &Path) -> u128 {
    let child = Command::new(env::current_exe().unwrap()).arg(path).output().unwrap();
    String::from_utf8(child.stdout).unwrap().parse().unwrap()
}

/// Writes a file of some scale into a folder.
type Make = fn(&Path, usize) -> PathBuf;

fn main() {
    if let Some(path) = env::args_os().nth(1) {
        return print!("{}", time_one_load(path.as_ref()));
    }
    let cases: [(&str, Make); 4] = [
        ("functions", |folder, scale| program(folder, 5000 * scale, 1)),
        ("instructions", |folder, scale| program(folder, 1, 50_000 * scale)),
        ("tensors", |folder, scale| weights(folder, 500 * scale, 1024)),
        ("weight_bytes", |folder, scale| weights(folder, 10, scale << 20)),
    ];
    for (name, make) in cases {
        let folders = [10, 1].map(|scale| (tempfile::tempdir().unwrap(), scale));
        let [larger, base] = folders.each_ref().map(|(folder, scale)| make(folder.path(), *scale));
        for _ in 0..15 {
            println!("{name} {} {}", nanoseconds(&larger), nanoseconds(&base));
        }
    }
}
