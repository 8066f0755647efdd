//! Runs a digit classifier that TVM compiled, on ten images that it was not trained on.

use std::error::Error;

use packrt::{Device, Model, Module, Tensor};

const ASSETS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/assets");
/// On each line, a label and then 8 by 8 pixels from 0 to 16.
const IMAGES: &str = include_str!("assets/digits.txt");

fn main() -> Result<(), Box<dyn Error>> {
    let numbers = IMAGES.split_whitespace().map(str::parse).collect::<Result<Vec<u8>, _>>()?;
    let images: Vec<_> = numbers.chunks(65).map(|line| (line[0], &line[1..])).collect();
    let pixels: Vec<_> = images
        .iter()
        .flat_map(|(_, pixels)| *pixels)
        .map(|pixel| f32::from(*pixel) / 16.0)
        .collect();

    let library = match (std::env::consts::OS, std::env::consts::ARCH) {
        ("windows", _) => "digits.dll",
        ("macos", _) => "digits.dylib",
        (_, "aarch64") => "digits_aarch64.so",
        _ => "digits.so",
    };
    // SAFETY: a compiled library is native code, and we trust this one.
    let model = Model::new(&unsafe { Module::load(format!("{ASSETS}/{library}"))? }, Device::CPU)?;
    let input = Tensor::from_slice(&pixels, [images.len(), 64])?;
    let (probabilities, answers): (Tensor, Tensor) = model.call("main", (&input,))?;

    for row in 0..8 {
        let shade = |pixel: &u8| [' ', '.', '+', '#', '#'][usize::from(*pixel) / 4];
        let strips =
            images.iter().map(|(_, pixels)| pixels[row * 8..][..8].iter().map(shade).collect());
        println!("{}", strips.collect::<Vec<String>>().join(""));
    }
    let (probabilities, answers) = (probabilities.read::<f32>()?, answers.read::<i64>()?);
    for (index, (label, _)) in images.iter().enumerate() {
        let (answer, sure) = (answers[index], probabilities[index * 10 + answers[index] as usize]);
        println!(
            "image {index} shows a {label}; the model says {answer} ({:.1}% sure)",
            sure * 100.0
        );
    }
    Ok(())
}
