//! Measures the figures in docs/performance.md, and prints a row of a table for each. `scripts/bench [PART..]` runs this.

mod drain;
mod environment;
mod guests;
mod large;
mod qemu;
mod samples;
mod viewer;
mod views;
mod workdir;

use workdir::Workdir;

/// A group of figures that can be measured by itself.
struct Part {
    name: &'static str,
    measure: fn(&Workdir),
}

const PARTS: [Part; 13] = [
    Part { name: "drain", measure: drain::against_release },
    Part { name: "overhead", measure: guests::overhead },
    Part { name: "views", measure: views::against_uftrace },
    Part { name: "hit", measure: guests::breakpoint_hit },
    Part { name: "size", measure: guests::bytes_per_call },
    Part { name: "large", measure: large::views },
    Part { name: "bochs", measure: guests::instructions_per_call },
    Part { name: "no-sites", measure: guests::instructions_without_sites },
    Part { name: "events", measure: guests::instructions_per_event },
    Part { name: "idle", measure: guests::never_called },
    Part { name: "qemu", measure: qemu::overhead },
    Part { name: "start", measure: environment::starting },
    Part { name: "shares", measure: environment::transfers },
];

fn main() {
    drain::capture_if_in_emulated_host();
    guestgraph::serve_emulated_host();

    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [drain::CAPTURE_COMMAND] => return drain::capture(),
        [drain::DRAIN_COMMAND, cpus] => return drain::drain(cpus.parse().unwrap()),
        _ => {}
    }

    // `cargo bench` passes this flag, and `cargo test --all-targets` does not.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    arguments.retain(|argument| argument != "--bench");
    let names = PARTS.map(|part| part.name);
    assert!(arguments.iter().all(|argument| names.contains(&argument.as_str())), "the parts are {names:?}");

    println!("| Measure | Median (range) | Against | Ratio |\n|---|---|---|---|");
    let workdir = Workdir::new();
    for part in PARTS {
        if arguments.is_empty() || arguments.iter().any(|argument| argument == part.name) {
            (part.measure)(&workdir);
        }
    }
}
