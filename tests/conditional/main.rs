//! Tests that need what a machine may lack: a PMU, captures from one, or Perfetto. Each is reported as skipped,
//! with the reason, where it cannot run. With `GUESTGRAPH_HARDWARE` set, a missing PMU is a failure instead.

mod captures;
mod hardware;
mod perfetto;

fn main() {
    let trials = [captures::trials(), hardware::trials(), perfetto::trials()].into_iter().flatten().collect();
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit();
}
