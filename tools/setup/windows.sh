# shellcheck shell=bash
# Builds for Windows, and runs the result under Wine. lib.sh sources this.

# use_mingw   The cross compiler under its usual name.
use_mingw() {
    local prefix tool
    prefix=$(need_debs mingw gcc-mingw-w64-x86-64-posix g++-mingw-w64-x86-64-posix) || return
    for tool in gcc g++; do
        [[ -L $prefix/usr/bin/x86_64-w64-mingw32-$tool ]] ||
            ln -sf "x86_64-w64-mingw32-$tool-posix" "$prefix/usr/bin/x86_64-w64-mingw32-$tool" || return
    done
    PATH=$PATH:$prefix/usr/bin
}

# use_wine   Puts `wine` on PATH, with a drive C of its own in WINEPREFIX. It opens no window.
use_wine() {
    local prefix
    prefix=$(need_debs wine wine64 libwine libz-mingw-w64) && use_mingw || return
    export WINEPREFIX=$PACKRT_TOOLS/wine-home/drives WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe=' LC_ALL=C.UTF-8
    prefix=$(_cached wine-home "$(declare -f _install_wine; cat "$PACKRT_SETUP/wine_prng.c")" _install_wine "$prefix") || return
    PATH=$prefix/bin:$PATH
}

_install_wine() {
    local system=$WINEPREFIX/drive_c/windows/system32
    rm -rf "$1" && mkdir -p "$1/bin" "$system" || return
    # Debian's scripts would look in the system's folders for these two.
    ln -sf wineserver64 "$2/usr/lib/wine/wineserver" || return
    cp "$2/usr/x86_64-w64-mingw32/lib/zlib1.dll" "$system" || return
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' \
        "$2/usr/lib/x86_64-linux-gnu" "$2/usr/lib/wine/wine64" >"$1/bin/wine"
    chmod +x "$1/bin/wine" && "$1/bin/wine" wineboot --init || return
    x86_64-w64-mingw32-gcc -shared "$PACKRT_SETUP/wine_prng.c" -ladvapi32 -o "$system/bcryptprimitives.dll"
}

# use_windows_target   Makes cargo build for Windows, into WINDOWS_BUILT, and run under Wine.
use_windows_target() {
    local start
    use_wine && use_std_source || return
    start=$(_cached rust-start "$(rustc --version)" _install_start_files) || return
    export CARGO_BUILD_TARGET=x86_64-pc-windows-gnu CARGO_UNSTABLE_BUILD_STD=std,panic_unwind
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS="-Clink-arg=-B$start -L$start"
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine WINDOWS_BUILT=$CARGO_TARGET_DIR/$CARGO_BUILD_TARGET
}

# Cargo builds the standard library, but not these two.
_install_start_files() {
    local name
    mkdir -p "$1" || return
    for name in rsbegin rsend; do
        rustc --target x86_64-pc-windows-gnu --emit=obj -o "$1/$name.o" "$__CARGO_TESTS_ONLY_SRC_ROOT/rtstartup/$name.rs" || return
    done
}
