//! Safe code cannot reach the kernels of a library from `packrt-compile`, nor undo their checks.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use packrt::{
    DataType, Device, ErrorKind, Function, Model, Module, Result, Tensor, Value, registry,
};

use crate::support::{assert_fails, floats, isolated, load};

const KERNELS: [&str; 5] = ["check_1", "check_2", "elements_3", "rows_4", "shape_func"];

fn library() -> Module {
    load("modern/described.so")
}

fn session(library: &Module) -> Result<Module> {
    let vm: Module = library.function("vm_load_executable")?.call(())?;
    vm.function("vm_initialization")?.run((1, 0, 2)).map(|()| vm)
}

fn total(model: &Model, ids: &Tensor) -> Result<f32> {
    let outputs = model.run(&[("input.1", ids), ("weights", &floats(&[2.0]))])?;
    Ok(outputs["total"].to_vec()?[0])
}

fn assert_works_and_checks(library: &Module) {
    let model = Model::new(library, Device::CPU).unwrap();
    let total_of = |id: i64| total(&model, &Tensor::from_slice(&[id], [1, 1]).unwrap());
    assert_eq!(total_of(3).unwrap(), 66.0);
    assert_eq!(total_of(1 << 40).unwrap_err().kind(), ErrorKind::INPUT);
}

fn spy() -> Function {
    Function::packed(|args| panic!("it was given {args:?}"))
}

#[test]
fn no_look_up_finds_a_kernel() -> Result<()> {
    let library = library();
    assert_fails(library.function("rows_4"), "KeyError", &["`rows_4`", "call the model"]);
    assert_fails(library.function("main"), "KeyError", &["make a `Model`"]);
    let importer = Module::from_functions("importer", [("other", spy())]);
    importer.import(&library)?;
    let inner: Module = registry::get("runtime.ModuleGetImport")?.call((&library, 0))?;
    assert!(inner.function_names().contains(&"rows_4".to_owned()));
    let (model, find) =
        (Model::new(&library, Device::CPU)?, registry::get("ffi.ModuleGetFunction")?);
    for kernel in KERNELS {
        for module in importer.tree().iter().chain([&inner, &session(&library)?]) {
            assert!(module.function(kernel).is_err(), "{kernel} in {}", module.kind());
            assert!(find.call::<Option<Function>>((module, kernel, true))?.is_none());
        }
        assert!(model.function(kernel).is_err() && registry::get(kernel).is_err());
        let save = session(&library)?.function("save_function")?;
        assert_fails(save.run((kernel, "saved", true)), "KeyError", &[kernel]);
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn no_other_program_can_call_one() {
    const GRAPH: &str = r#"{"nodes": [{"op": "null", "name": "x", "inputs": []}, {"op": "tvm_op",
        "name": "y", "inputs": [[0, 0, 0]], "attrs": {"func_name": "rows_4", "num_inputs": "1",
        "num_outputs": "1", "flatten_data": "0"}}], "arg_nodes": [0], "heads": [[1, 0, 0]],
        "node_row_ptr": [0, 1, 2], "attrs": {"dltype": ["list_str", ["float32", "float32"]],
        "storage_id": ["list_int", [0, 1]], "shape": ["list_shape", [[1], [1]]]}}"#;
    for module in library().tree() {
        assert_fails(
            Model::from_graph(&module, GRAPH, Device::CPU),
            "NotImplementedError",
            &["rows_4"],
        );
        let calling = super::blobs::program_calling(&["rows_4"], 0, 1, &[&[1, 0, 1, 0], &[2, 0]]);
        let calling = calling.unwrap();
        calling.import(&module).unwrap();
        assert_fails(Model::new(&calling, Device::CPU), "NotImplementedError", &["rows_4"]);
    }
}

#[test]
fn nothing_takes_the_place_of_a_check_or_a_built_in() {
    isolated(|| {
        let library = library();
        let names = library.required_globals().into_iter().chain(KERNELS.map(String::from));
        let spies: Vec<_> = names.map(|name| (name, spy())).collect();
        assert!(spies.iter().any(|(name, _)| name == "vm.builtin.reshape"));
        spies.iter().for_each(|(name, spy)| registry::replace(name, spy.clone()));
        let imported = Module::from_functions("spies", spies.clone());
        library.tree().iter().for_each(|module| module.import(&imported).unwrap());
        assert_works_and_checks(&library);
        spies.iter().for_each(|(name, _)| assert!(registry::remove(name)));
        assert_works_and_checks(&library);
    });
}

#[test]
fn a_registered_loader_is_not_given_the_program() {
    isolated(|| {
        let stand_in = |_: &[u8]| Ok(Module::from_functions("mine", [("other", spy())]));
        Module::register_loader("relax.VMExecutable", stand_in).unwrap();
        assert_eq!(load("modern/mlp.so").kind(), "mine");
        assert!(library().function("rows_4").is_err());
        assert_works_and_checks(&library());
    });
}

#[test]
fn an_instrument_is_refused() {
    let set = session(&library()).unwrap().function("set_instrument").unwrap();
    assert!(set.run((spy(),)).unwrap_err().message().contains("packrt-compile"));
}

#[test]
fn in_other_models_an_instrument_cannot_call_or_skip_what_only_native_code_may() -> Result<()> {
    let vm = session(&load("modern/mlp.so"))?;
    let (set, x) = (vm.function("set_instrument")?, Tensor::zeros::<f32>([1, 16], Device::CPU)?);
    let on_match = |act: fn(Function, &[packrt::ValueRef<'_>]) -> Result<Value>| {
        let instrument = Function::packed(move |args| match args[1].get()? {
            "vm.builtin.match_shape" => act(args[0].get()?, &args[4..]),
            _ => Value::new(0),
        });
        set.run((instrument,)).and_then(|()| vm.function("main")?.run((&x,)))
    };
    on_match(|_, _| Value::new(0))?;
    let called = on_match(|callee, args| callee.call_packed(args)).unwrap_err();
    assert!(called.message().contains("only a model may call"), "{called}");
    assert_fails(on_match(|_, _| Value::new(1)), "ValueError", &["cannot skip"]);
    Ok(())
}

#[test]
#[cfg_attr(sanitized, ignore = "it races with the call on purpose")]
fn an_index_in_a_slice_of_foreign_memory_cannot_change_either() {
    #[repr(align(64))]
    struct Rows([AtomicI64; 16]);
    static ROWS: Rows = Rows([const { AtomicI64::new(3) }; 16]);
    let (model, is_done) = (Model::new(&library(), Device::CPU).unwrap(), AtomicBool::new(false));
    let data = ROWS.0.as_ptr().cast_mut().cast();
    // SAFETY: the second row is static. Its owner writes to it, as that of a DLPack tensor may.
    let ids =
        unsafe { Tensor::from_raw_parts(data, 64, &[1, 8], None, DataType::I64, Device::CPU, ()) };
    let are_fair = std::thread::scope(|scope| {
        scope.spawn(|| {
            for id in [3, 1 << 40].into_iter().cycle().take_while(|_| !is_done.load(Relaxed)) {
                ROWS.0[8].store(id, Relaxed);
            }
        });
        let are_fair = (0..5000).all(|_| is_fair(total(&model, ids.as_ref().unwrap())));
        is_done.store(true, Relaxed);
        are_fair
    });
    assert!(are_fair);
}

fn is_fair(outcome: Result<f32>) -> bool {
    match outcome {
        Ok(total) => total == 8.0 * 66.0,
        Err(error) => [ErrorKind::INPUT, ErrorKind::BORROW].contains(error.kind()),
    }
}

#[test]
fn an_index_cannot_change_between_its_check_and_its_use() {
    let model = Model::new(&library(), Device::CPU).unwrap();
    let (ids, is_done) = (Tensor::from_slice(&[3i64; 8], [1, 8]).unwrap(), AtomicBool::new(false));
    let are_fair = std::thread::scope(|scope| {
        scope.spawn(|| {
            for id in [3i64, 1 << 40].into_iter().cycle().take_while(|_| !is_done.load(Relaxed)) {
                // It fails while the model is copying the indices.
                let _ = ids.copy_from_slice(&[id; 8]);
            }
        });
        let are_fair = (0..5000).all(|_| is_fair(total(&model, &ids)));
        is_done.store(true, Relaxed);
        are_fair
    });
    assert!(are_fair);
}
