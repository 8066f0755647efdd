//! A copy that is made for a call never changes what the program observes.

use std::sync::LazyLock;

use packrt::{Device, Function, Model, Module, Tensor, Value, registry};
use proptest::prelude::*;

use super::blobs::program_calling;
use crate::seeded;
use crate::support::{
    assert_fails, compile_c, floats, isolated, load, positions, try_load, unaligned,
};

fn in_place() -> Model {
    Model::new(&load("modern/in_place.so"), Device::CPU).unwrap()
}

#[test]
fn state_accumulates_wherever_it_lies() {
    let (model, zeros) = (in_place(), || floats(&[0.0; 4]));
    let strided = floats(&[0.0; 8]).as_strided([4], [2], 0).unwrap();
    for state in [zeros(), unaligned(&zeros()), strided] {
        for count in [1.0, 2.0, 3.0] {
            let result: Tensor = model.call("main", (&state,)).unwrap();
            assert_eq!(state.to_vec::<f32>().unwrap(), [count; 4]);
            assert_eq!(result.as_ptr(), state.as_ptr(), "the result is the argument");
        }
    }
}

#[test]
fn a_hand_written_library_keeps_the_callers_own_memory() {
    const SOURCE: &str = r#"
        typedef struct { int type, unused; union { char* pointer; double number; }; } Any;
        int TVMFFIObjectIncRef(void*), TVMFFIObjectDecRef(void*);
        static char* kept;
        int __tvm_ffi_attach(void* self, Any* args, int count, Any* result) {
          if (kept) TVMFFIObjectDecRef(kept);
          return TVMFFIObjectIncRef(kept = args->pointer);
        }
        int __tvm_ffi_first(void* self, Any* args, int count, Any* result) {
          *result = (Any){3, 0, .number = **(float**)(kept + 24)};
          return 0;
        }"#;
    let folder = tempfile::tempdir().unwrap();
    compile_c(SOURCE, &folder.path().join("keeper.so"), &[]);
    let library = try_load(folder.path().join("keeper.so")).unwrap();
    for array in [floats(&[0.0; 4]), unaligned(&floats(&[0.0; 4]))] {
        library.function("attach").unwrap().run((&array,)).unwrap();
        array.copy_from_slice(&[7f32; 4]).unwrap();
        assert_eq!(library.function("first").unwrap().call::<f64>(()).unwrap(), 7.0);
    }
}

/// A model that passes its one argument to `callee`, and returns the result.
fn model_calling(callee: Function) -> Model {
    let program = program_calling(&["callee"], 1, 2, &[&[1, 1, 1, 1, 0], &[2, 1]]).unwrap();
    program.import(&Module::from_functions("callees", [("callee", callee)])).unwrap();
    Model::new(&program, Device::CPU).unwrap()
}

#[test]
fn a_model_that_keeps_a_copy_is_an_error_with_the_remedy() {
    let (sender, _kept) = std::sync::mpsc::channel();
    let model = model_calling(Function::new(move |tensor: Tensor| sender.send(tensor).unwrap()));
    model.call::<()>("main", (floats(&[1.0]),)).unwrap();
    let outcome = model.call::<()>("main", (unaligned(&floats(&[1.0])),));
    assert_fails(outcome, "ValueError", &["argument 0 is misaligned", "kept it", "copy_to"]);
}

#[test]
fn what_was_written_before_a_failure_arrives() {
    let model = model_calling(Function::new(|tensor: Tensor| {
        tensor.copy_from_slice(&[5f32]).and_then(|()| registry::get("absent"))
    }));
    let argument = unaligned(&floats(&[1.0]));
    assert_fails(model.call::<Value>("main", (&argument,)), "KeyError", &["absent"]);
    assert_eq!(argument.to_vec::<f32>().unwrap(), [5.0]);
}

#[test]
fn writing_to_memory_that_two_copies_share_is_an_error() {
    let (add, all) = (load("modern/kernels.so").function("add_f32").unwrap(), floats(&[1.0; 12]));
    let part = |start: usize| all.slice(0, start..start + 4).unwrap();
    add.run((part(1), part(2), part(7))).unwrap();
    add.run((part(7), part(7), part(7))).unwrap();
    assert_eq!(part(7).to_vec::<f32>().unwrap(), [4.0; 4]);
    assert_fails(add.run((part(1), part(1), part(2))), "ValueError", &["shares", "copy_to"]);
}

/// Changes one element of the first of some tensors.
static CHANGER: LazyLock<Model> = LazyLock::new(|| {
    model_calling(Function::new(|(changed, views): (usize, Vec<Tensor>)| {
        let mut elements = vec![0f32; views[0].len()];
        elements[changed] = 1.1;
        views[0].copy_from_slice(&elements)
    }))
});

proptest! {
    #![proptest_config(seeded())]

    /// Each view is misaligned, so each is copied.
    #[test]
    fn a_write_is_refused_exactly_when_its_element_is_shared(
        layouts in prop::collection::vec(prop::collection::vec((1usize..4, -4isize..5), 1..3), 1..4),
        firsts in Just((17..32).collect::<Vec<isize>>()).prop_shuffle(),
        changed: prop::sample::Index,
    ) {
        let all = floats(&[0.0; 48]);
        let (mut views, mut reached) = (Vec::new(), Vec::new());
        for (axes, first) in layouts.into_iter().zip(firsts) {
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            views.push(all.as_strided(&shape, &strides, 4 * first as usize).unwrap());
            reached.extend(positions(&shape, &strides, first));
        }
        let changed = changed.index(views[0].len());
        let outcome = CHANGER.call::<()>("main", ((changed, views),));
        if reached.iter().filter(|at| **at == reached[changed]).count() > 1 {
            assert_fails(outcome, "ValueError", &["shares"]);
        } else {
            outcome.unwrap();
            let mut expected = [0f32; 48];
            expected[reached[changed] as usize] = 1.1;
            prop_assert_eq!(all.to_vec::<f32>().unwrap(), expected);
        }
    }
}

#[test]
fn a_large_copy_reuses_its_memory() {
    isolated(|| {
        let add = load("modern/kernels.so").function("add_f32").unwrap();
        let large =
            Tensor::zeros::<f32>([(4 << 20) + 1], Device::CPU).unwrap().slice(0, 1..).unwrap();
        let allocations = || {
            add.run((&large, &large, &large)).unwrap();
            Device::CPU.memory_stats().unwrap().allocations
        };
        assert_eq!(allocations(), allocations());
    });
}

#[test]
fn many_copies_cost_no_more_than_their_number() {
    crate::caps::capped(|| {
        const COUNT: usize = 200_000;
        let all = Tensor::zeros::<f32>([16 * COUNT], Device::CPU).unwrap();
        let parts = (0..COUNT).map(|index| all.slice(0, 16 * index + 1..16 * index + 2).unwrap());
        let model = model_calling(Function::new(|parts: Vec<Tensor>| parts.len()));
        let count: usize = model.call("main", (parts.collect::<Vec<_>>(),)).unwrap();
        assert_eq!((count, Device::CPU.memory_stats().unwrap().staged), (COUNT, 4 * COUNT as u64));
    });
}
