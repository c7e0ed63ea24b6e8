//! A fuzzing target for each of guestgraph's parsers.
//!
//! `scripts/fuzz` drives them with libFuzzer, and this crate's test with a fixed series of changes to their seeds.

mod arch;
mod btf;
mod control;
mod expression;
mod kernel;
mod rings;
mod trace;

/// One parser, ready to be fuzzed.
pub struct Target {
    /// The name to give to `scripts/fuzz`.
    pub name: &'static str,
    /// Runs the parser, and returns whether it accepted the bytes. It must not panic, whatever they are.
    pub run: fn(&[u8]) -> bool,
    /// Returns some inputs that the parser accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub const TARGETS: [Target; 9] = [
    Target { name: "image", run: kernel::read_image, seeds: kernel::image_seeds },
    Target { name: "kallsyms", run: kernel::read_kallsyms, seeds: kernel::kallsyms_seeds },
    Target { name: "btf", run: btf::read, seeds: btf::seeds },
    Target { name: "rings", run: rings::record, seeds: rings::seeds },
    Target { name: "trace", run: trace::read_file, seeds: trace::file_seeds },
    Target { name: "chunks", run: trace::read_chunks, seeds: trace::chunk_seeds },
    Target { name: "pt", run: arch::pt::decode, seeds: arch::pt::seeds },
    Target { name: "control", run: control::send_request, seeds: control::seeds },
    Target { name: "expression", run: expression::fetch, seeds: expression::seeds },
];

/// The address of the text of the kernels that the targets make up.
const TEXT_ADDRESS: u64 = 0xffff_ffff_8100_0000;
