fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system != "linux") {
        println!(
            "cargo::error=vramp's Python package needs Linux. \
             For `explain` and `replay`, use `cargo install --path crates/cli`."
        );
    }
}
