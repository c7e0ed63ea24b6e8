//! Measures what QEMU's plugin costs a guest of each architecture.
//!
//! QEMU's speed follows that of the host's caches, which a neighbour of the host can halve from one second to the next. So the
//! guests that are compared are all up at once and take turns, and each round is compared with the untraced one next to it.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use crate::guests::{LOOPS, RECORD};
use crate::samples::{Samples, print_row};
use crate::workdir::Workdir;

const ITERATIONS: &str = "3000 1000 15";
const BOOTS: usize = 3;
const ROUNDS: usize = 15;
/// A round under function_graph takes so long that it has only one turn in this many.
const ROUNDS_PER_FTRACE_TURN: usize = 3;

/// The milliseconds that each of [`LOOPS`] took.
type Round = [f64; LOOPS.len()];

/// A guest that runs a round of programs/load.c whenever it is told to.
struct Guest {
    recorder: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Guest {
    /// Boots a guest, and lets it warm up. With only one core, draining, compressing and writing take their time from it.
    fn boot(workdir: &Workdir, trace: &str, arguments: &str) -> Self {
        let script = format!("cd qemu; exec taskset 1 $G {RECORD} --host qemu -o {trace} {arguments} 0 {ITERATIONS}");
        let mut recorder = workdir.command(&script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(recorder.stdout.take().unwrap()).lines();
        let mut guest = Self { recorder, output };
        guest.take_turn();
        guest
    }

    fn take_turn(&mut self) -> Round {
        self.recorder.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        let line = self.output.next().expect("the guest is still up").unwrap();
        let mut nanos = line.split(' ').map(|word| word.parse::<f64>().unwrap());
        LOOPS.map(|_| nanos.next().unwrap() / 1e6)
    }

    fn end(mut self) {
        assert!(self.recorder.wait().unwrap().success());
    }
}

/// Compares the time that tracing everything adds with the time that function_graph adds, and measures a root that is never
/// called.
pub fn overhead(workdir: &Workdir) {
    for (kernel, compiler) in [("6.12-ppc64le", "powerpc64le"), ("6.12-arm64", "aarch64"), ("6.12", "x86_64")] {
        workdir.shell(&format!(
            "rm -rf qemu; mkdir qemu; tree=$(dirname \"$(readlink vmlinuz)\")/../{kernel}; ln -s \"$tree/vmlinuz\" qemu
             cp function_graph.sh \"$(ls \"$tree/busybox\" 2>/dev/null || command -v busybox)\" qemu
             {compiler}-linux-gnu-gcc -O2 -static load.c -o qemu/load"
        ));
        // Each round of a traced guest is kept with the untraced one next to it.
        let [mut everything, mut never_called, mut ftrace] = [const { Vec::<(Round, Round)>::new() }; 3];
        for _ in 0..BOOTS {
            let mut guests = [
                ("all.trace", "-- ./load"),
                ("none.trace", "--engine none -- ./load"),
                ("idle.trace", "-g '*sys_swapon' -- ./load"),
                ("ftrace.trace", "--engine none --copy function_graph.sh -- ./busybox sh function_graph.sh ./load"),
            ]
            .map(|(trace, arguments)| Guest::boot(workdir, trace, arguments));
            for round in 0..ROUNDS {
                let [traced, untraced, idle] = [0, 1, 2].map(|index| guests[index].take_turn());
                everything.push((traced, untraced));
                never_called.push((idle, untraced));
                if round % ROUNDS_PER_FTRACE_TURN == 0 {
                    ftrace.push((guests[3].take_turn(), untraced));
                }
            }
            guests.into_iter().for_each(Guest::end);
            assert!(workdir.info("qemu/all.trace").calls > 1e6);
        }
        for (index, name) in LOOPS.into_iter().enumerate() {
            let compare = |pairs: &[(Round, Round)], measure: fn(f64, f64) -> f64| -> Samples {
                pairs.iter().map(|(traced, untraced)| measure(traced[index], untraced[index])).collect()
            };
            let added = |pairs| compare(pairs, |traced, untraced| traced - untraced);
            print_row(
                &format!("time added, {kernel}, {name}"),
                "ms",
                &added(&everything),
                "function_graph",
                &added(&ftrace),
            );
            let untraced = compare(&never_called, |_, untraced| untraced);
            let measure = format!("time added by `-g` never called, {kernel}, {name}");
            print_row(&measure, "ms", &added(&never_called), "an untraced round", &untraced);
        }
    }
}
