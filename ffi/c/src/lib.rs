//! `libpackrt_c`: TVM's C functions under their own names. The headers are in `include/`.

packrt::export_c_symbols!();

ctor::declarative::ctor! {
    // SAFETY: registering only allocates and takes a lock, which work before `main`. It is in the
    // exports' module, so that a static link takes it along with them.
    #[ctor(unsafe)]
    fn add_built_ins() {
        packrt_llm::register();
    }
}
