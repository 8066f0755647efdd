# The Metal back end and the portable loader pass the lints for macOS.
use_std_source
cargo clippy --locked -Zbuild-std=std --target aarch64-apple-darwin -p packrt \
    --no-default-features --features metal -- -D warnings
