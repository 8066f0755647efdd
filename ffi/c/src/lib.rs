//! `libpackrt_c`: TVM's C functions under their own names. The headers are in `include/`.

packrt::export_c_symbols!();
