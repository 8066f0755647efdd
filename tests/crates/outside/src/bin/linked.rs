//! System libraries of both generations, linked into the program.

use packrt::{Device, Model, Module, Result, Tensor};

packrt::export_c_symbols!();

#[link(name = "models", kind = "static", modifiers = "+whole-archive")]
unsafe extern "C" {}

fn main() -> Result<()> {
    // SAFETY: the fixtures are ours.
    let (kernels, mlp, classic, loaded) = unsafe {
        (
            Module::system("demo_")?,
            Module::system("mlp_")?,
            Module::system("")?,
            Module::load("modern/mlp.so")?,
        )
    };
    let [a, b, c] = [1f32, 0.0, 0.0].map(|value| Tensor::from_slice(&[value; 64], [64]).unwrap());
    kernels.function("two_phase")?.run((&a, &b, &c))?;
    assert_eq!(c.to_vec::<f32>()?, [3.0; 64]);
    assert!(kernels.function("add_f32")?.run((&a,)).is_err());
    classic.function("mirror_barrier")?.run((&c, &b))?;
    assert_eq!(b.to_vec::<f32>()?, [18.0; 64]);

    let scores = |module| {
        Model::new(module, Device::CPU)?
            .call::<(Tensor, Tensor)>("main", (a.reshape([4, 16])?,))?
            .0
            .to_vec::<f32>()
    };
    assert_eq!(scores(&mlp)?, scores(&loaded)?);
    println!("linked: ok");
    Ok(())
}
