# The quickstart for Windows, under Wine, which must leave nothing in the temporary folder.
use_windows_target
cargo build --locked --quiet --no-default-features --example quickstart
find "$WINEPREFIX"/drive_c/users/*/Temp -mindepth 1 -delete
reads_the_digits wine "$WINDOWS_BUILT/debug/examples/quickstart.exe"
[[ -z $(find "$WINEPREFIX"/drive_c/users/*/Temp -mindepth 1) ]]
