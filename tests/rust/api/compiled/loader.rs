//! Loading libraries: what is refused, how paths are taken, and embedded modules.

use std::fs;

use packrt::{Function, LoadOptions, Module, Value};

use crate::support::{
    assert_fails, cases, compile_c, fixture, isolated, library_with_blob, load, try_load,
};

#[test]
fn what_is_not_a_library_for_this_machine_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let with_content = |content: &[u8]| {
        fs::write(folder.path().join("model.so"), content).unwrap();
        try_load(folder.path().join("model.so"))
    };
    assert_fails(
        with_content(b"version https://git-lfs"),
        "ValueError",
        &["model.so", "text file", "git-lfs"],
    );
    assert_fails(with_content(b""), "ValueError", &["empty"]);
    assert_fails(with_content(b"\x08\x08\x12\x07pytorch"), "ValueError", &["ONNX", "compile"]);
    assert_fails(with_content(b"PK\x03\x04 model/data.pkl"), "ValueError", &["PyTorch", "compile"]);
    let whole = fs::read(fixture("modern/mlp.so")).unwrap();
    for len in (4..whole.len()).step_by(97).chain([whole.len() - 1]) {
        assert_fails(with_content(&whole[..len]), "ValueError", &["truncated"]);
    }
    assert_fails(
        try_load(fixture("modern/kernels_aarch64.so")),
        "NotImplementedError",
        &["aarch64", "x86_64"],
    );
    assert_fails(try_load(fixture("modern/system_kernels.o")), "ValueError", &["object file"]);
    assert_fails(try_load(folder.path().join("absent.so")), "OSError", &["absent.so"]);
    assert_fails(try_load(&folder), "ValueError", &["regular file"]);
    assert_fails(
        load("modern/kernels.so").function("add_f64"),
        "KeyError",
        &["add_f64", "add_f32"],
    );
}

#[test]
fn an_unknown_symbol_or_abi_is_an_error_at_load() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("k.so");
    compile_c(
        "int TVMFFIMadeUp(void); int __tvm_ffi_f(void) { return TVMFFIMadeUp(); }",
        &path,
        &[],
    );
    assert_fails(try_load(&path), "RuntimeError", &["k.so", "TVMFFIMadeUp"]);
    compile_c("char __tvm_ffi_library_bin[8];", &path, &[]);
    assert_fails(try_load(&path), "NotImplementedError", &["0.21"]);
}

#[test]
fn module_kinds_can_be_registered() {
    let text = |text: &str| [&text.len().to_le_bytes(), text.as_bytes()].concat();
    let tree = [3u64, 0, 1, 1, 1, 1].map(u64::to_le_bytes).concat();
    let embedding = |kind: &str| {
        library_with_blob(&[tree.clone(), text("_lib"), text(kind), text("payload")].concat())
    };
    assert_fails(
        embedding("made_up"),
        "NotImplementedError",
        &["blob.so", "`made_up`", "relax.VMExecutable"],
    );
    assert_fails(embedding(""), "ValueError", &["format", "empty kind"]);
    let loader = |payload: &[u8]| {
        let size = payload.len();
        Ok(Module::from_functions("made_up", [("size", Function::new(move || size))]))
    };
    Module::register_loader("made_up", loader).unwrap();
    assert_fails(Module::register_loader("made_up", loader), "ValueError", &["made_up"]);
    let module = embedding("made_up").unwrap();
    assert_eq!(
        (module.imports()[0].kind(), module.function("size").unwrap().call::<i64>(()).unwrap()),
        ("made_up", 7)
    );
    assert_fails(module.imports()[0].import(&module), "ValueError", &["cycle"]);
}

#[test]
fn imports_come_before_globals() {
    let module = load("modern/kernels.so");
    module
        .import(&Module::from_functions(
            "mine",
            [("demo.square", Function::new(|number: i64| -number))],
        ))
        .unwrap();
    let output = packrt::Tensor::zeros::<i32>([8], packrt::Device::CPU).unwrap();
    let kernel = module.function("call_back_parallel").unwrap();
    drop(module);
    kernel.run((&output,)).unwrap();
    assert_eq!(output.to_vec::<i32>().unwrap(), [0, -1, -2, -3, -4, -5, -6, -7]);
}

#[test]
fn paths_may_be_relative_accented_or_links() {
    isolated(|| {
        let folder = tempfile::Builder::new().prefix("mes modèles ").tempdir().unwrap();
        fs::copy(fixture("modern/c_kernel.so"), folder.path().join("noyau $ORIGIN.so")).unwrap();
        std::env::set_current_dir(&folder).unwrap();
        std::os::unix::fs::symlink("noyau $ORIGIN.so", "link").unwrap();
        for path in ["noyau $ORIGIN.so", "./link"] {
            assert_eq!(try_load(path).unwrap().function_names(), ["triple"]);
        }
    });
}

#[test]
fn dependencies_beside_the_library_are_found() {
    let folder = tempfile::tempdir().unwrap();
    let (path, beside) = (folder.path().join("k.so"), folder.path().to_str().unwrap());
    compile_c("long answer(void) { return 42; }", &folder.path().join("libanswer.so"), &[]);
    let source = "long answer(void); int __tvm_ffi_f(void *s, void *a, int n, long *out) { out[0] = 1; out[1] = answer(); return 0; }";
    compile_c(source, &path, &["-L", beside, "-lanswer", "-Wl,-rpath,$ORIGIN,-z,now"]);
    assert_eq!(try_load(&path).unwrap().function("f").unwrap().call::<i64>(()).unwrap(), 42);
}

#[test]
fn a_helper_that_links_to_tvm_is_bound_to_this_runtime_too() {
    const HELPER: &str = r#"void TVMFFIErrorSetRaisedFromCStr(const char*, const char*);
        int check(long n) { if (n < 0) TVMFFIErrorSetRaisedFromCStr("ValueError", "negative"); return -(n < 0); }"#;
    const KERNEL: &str = "int check(long);
        int __tvm_ffi_twice(void* s, long* args, int n, long* out) {
          return check(args[1]) ? -1 : (out[0] = 1, out[1] = 2 * args[1], 0); }";
    let folder = tempfile::tempdir().unwrap();
    let (at, beside) = (|name| folder.path().join(name), folder.path().to_str().unwrap());
    compile_c("", &at("libtvm_ffi.so"), &[]);
    let linked = ["-L", beside, "-Wl,--no-as-needed,-rpath,$ORIGIN", "-ltvm_ffi", "-lhelper"];
    compile_c(HELPER, &at("libhelper.so"), &linked[..4]);
    compile_c(KERNEL, &at("kernel.so"), &linked);
    fs::remove_file(at("libtvm_ffi.so")).unwrap();
    let twice = try_load(at("kernel.so")).unwrap().function("twice").unwrap();
    assert_eq!(twice.call::<i64>((21,)).unwrap(), 42);
    assert_fails(twice.run((-1,)), "ValueError", &["negative"]);
    fs::remove_file(at("libhelper.so")).unwrap();
    assert_fails(try_load(at("kernel.so")), "RuntimeError", &["libhelper.so"]);
}

#[test]
fn a_library_can_be_mapped_in_place() {
    let mut options = LoadOptions::default();
    options.in_place = true;
    // SAFETY: the fixtures are ours, and do not change.
    let in_place = |name| unsafe { Module::load_with(fixture(name), &options) };
    let module = in_place("modern/kernels_no_barrier.so").unwrap();
    cases(&fixture("modern/cases/kernels_no_barrier"), &Value::NONE)
        .iter()
        .for_each(|case| case.check_kernel(&module));
    assert!(fs::read_to_string("/proc/self/maps").unwrap().contains("kernels_no_barrier.so"));
    assert_eq!(in_place("modern/kernels_no_barrier.so").unwrap(), module);
    assert_fails(in_place("modern/cpp_kernel.so"), "NotImplementedError", &["in place"]);
    options.forbid_staging = true;
    // SAFETY: it is the same fixture of ours.
    let again = unsafe { Module::load_with(fixture("modern/kernels_no_barrier.so"), &options) };
    assert_fails(again, "ValueError", &["forbid_staging"]);
}

/// Makes one system call fail in this thread, as a sandbox would.
fn forbid(system_call: i64) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, system_call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: 4, filter: program.as_mut_ptr() };
    // SAFETY: the filter is well formed, and only takes rights away from this test's own thread.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

#[test]
fn without_memory_files_a_folder_serves_or_the_error_says_why_not() {
    isolated(|| {
        let folder = tempfile::tempdir().unwrap();
        let (path, bytes) =
            (folder.path().join("k.so"), fs::read(fixture("modern/c_kernel.so")).unwrap());
        fs::write(&path, &bytes).unwrap();
        forbid(libc::SYS_memfd_create);
        assert_fails(
            try_load(&path).unwrap().function("triple").unwrap().run(()),
            "ValueError",
            &["triple"],
        );
        // SAFETY: this process runs one test, and no other thread reads the environment.
        unsafe { std::env::set_var("TMPDIR", "/nonexistent") };
        try_load(&path).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        // SAFETY: the library was compiled from this project's own sources.
        assert_fails(
            unsafe { Module::from_bytes(&bytes) },
            "OSError",
            &["TMPDIR", "memory", "/nonexistent"],
        );
    });
}
