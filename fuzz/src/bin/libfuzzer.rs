//! Drives the target that `TARGET` names, after putting its seeds in the directory `CORPUS`.

#![no_main]

use std::sync::LazyLock;

use guestgraph_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").unwrap();
    TARGETS.iter().find(|target| target.name == name).expect("fuzz/src/lib.rs lists the targets")
});

libfuzzer_sys::fuzz_target!(
    init: for (index, seed) in (TARGET.seeds)().into_iter().enumerate() {
        std::fs::write(format!("{}/seed-{index}", std::env::var("CORPUS").unwrap()), seed).unwrap();
    },
    |bytes: &[u8]| {
        (TARGET.run)(bytes);
    }
);
