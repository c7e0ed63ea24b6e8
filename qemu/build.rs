//! Builds the plugin as a shared library, which the crate then carries inside itself.

use std::path::PathBuf;
use std::process::Command;

fn main() {
    for path in ["../plugin", "../fetch"] {
        println!("cargo::rerun-if-changed={path}");
    }
    let variable = |name| std::env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let out_dir = PathBuf::from(variable("OUT_DIR"));
    // This script is run once for each kind of build, and they can all share one build of the plugin.
    let target_dir = out_dir.ancestors().nth(3).unwrap_or(&out_dir).join("plugin");

    let mut cargo = Command::new(variable("CARGO"));
    cargo
        .args("rustc --locked -p guestgraph-plugin --features library --crate-type cdylib --profile plugin".split(' '));
    cargo.arg("--target").arg(variable("TARGET")).arg("--target-dir").arg(&target_dir);
    // The outer build may be static, or be clippy's. Neither suits a library that QEMU loads.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "").env_remove("RUSTC_WORKSPACE_WRAPPER");
    let finished = cargo.output().expect("cargo can be run");
    assert!(finished.status.success(), "{}", String::from_utf8_lossy(&finished.stderr));

    let library = target_dir.join(variable("TARGET")).join("plugin/libguestgraph_plugin.so");
    std::fs::copy(library, out_dir.join("plugin.so")).expect("cargo has built the library");
}
