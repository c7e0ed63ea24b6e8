//! Measures how fast a trace is read.

use crate::guests::{FULL_TRACE, record_everything};
use crate::samples::{Samples, print_row};
use crate::workdir::Workdir;

const RUNS: usize = 5;

/// Compares the speed of two views with that of uftrace's, on as many calls.
pub fn against_uftrace(workdir: &Workdir) {
    if !workdir.contains(FULL_TRACE) {
        record_everything(workdir);
    }
    let calls = workdir.info(FULL_TRACE).calls;
    workdir
        .shell(&format!("gcc -Wall -Wextra -Werror -pg calls.c -o calls; uftrace record --no-libcall ./calls {calls}"));
    let millions = calls / 1e6;
    for view in ["replay", "report"] {
        let mut ours = Samples::default();
        let mut theirs = Samples::default();
        for _ in 0..RUNS {
            ours.push(millions / workdir.time(&format!("$G {view} {FULL_TRACE}")).seconds);
            theirs.push(millions / workdir.time(&format!("uftrace {view} --no-pager")).seconds);
        }
        print_row(&format!("`{view}` of {millions:.1} M calls"), "M calls/s", &ours, "uftrace", &theirs);
    }
}
