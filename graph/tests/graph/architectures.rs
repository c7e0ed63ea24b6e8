//! The architecture that a trace names, and what the views do with it.

use guestgraph_graph::info::Info;
use guestgraph_graph::replay::Style;
use guestgraph_graph::stacks::Stacks;
use guestgraph_graph::{Architecture, Summary, Trace, Whereabouts};
use serde_json::json;

use crate::{Guest, Saved};

/// Returns a trace of one call with eight arguments, to a function with no signature.
fn sample(architecture: &str) -> Saved {
    let mut guest = Guest::start(None, &Architecture::new(architecture));
    guest.arguments = Some((1..=8).collect());
    guest.leaf("f", 100);
    let vcpus = vec![Whereabouts { rip: Some(0x1234), ..Whereabouts::default() }];
    guest.sink.writer.finish(&Summary { vcpus, ..Summary::default() }).unwrap();
    Saved { bytes: guest.file.to_vec() }
}

#[test]
fn trace_from_before_architectures_is_x86_64_and_its_info_does_not_say_so() {
    let trace = Trace::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces/v1/linux.trace").as_ref()).unwrap();
    assert_eq!(trace.architecture(), &Architecture::X86_64);
    assert_eq!(json!(Info::of(&trace, false).unwrap()).get("arch"), None);
}

#[test]
fn architecture_is_stored_and_shown_by_info() {
    let trace = sample("arm64").open();
    assert_eq!((trace.architecture().name(), trace.header().cpus), ("arm64", 4));
    let info = Info::of(&trace, false).unwrap();
    assert_eq!(json!(info)["arch"], "arm64");
    assert!(info.to_string().contains("arch            arm64\n"));
}

#[test]
fn views_show_every_argument_and_name_no_other_architectures_register() {
    let arm = sample("arm64");
    let text = arm.replay(Style::default());
    assert!(text.contains("f(x0=0x1, x1=0x2, ") && text.contains(", x7=0x8);"), "{text}");
    assert_eq!(arm.calls()[0]["args"]["x7"], "0x8");
    assert!(Stacks::of(&arm.open()).unwrap().to_string().starts_with("vCPU 0: an unknown task, PC 0x1234\n"));

    let x86 = sample("x86_64").open();
    let names: Vec<_> = x86.symbols().parameters(guestgraph_graph::SymbolId(0)).take(6).map(|(name, _)| name).collect();
    let symbol = x86.symbols().iter().next().unwrap();
    assert_eq!(names, symbol.parameters().map(|(name, _)| name).collect::<Vec<_>>());
}
