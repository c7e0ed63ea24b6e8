//! A guest that replaces its kernel gets all of its memory back, and its log goes on from the console.

use guestgraph_graph::End;
use guestgraph_guest::HookKind;

use crate::script::{ENGINES, Engine, Start};

const SECOND_KERNELS_PANIC: &str = "[    1.000000] Kernel panic - not syncing: VFS: Unable to mount root fs";

#[test]
fn kexec_ends_the_recording_with_a_gap_and_the_next_kernels_log_is_kept() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").boot();
        guest.load_module(0, "disk", &["disk_read"], &[]);
        guest.memory().append_log("old");
        guest.call("a").call_hooked(HookKind::Kexec, &[]).console_line(SECOND_KERNELS_PANIC);
        assert!(guest.tracer.is_stopped() && guest.target().texts.is_empty());
        assert_eq!(guest.tracer.log().end_before_kexec(), Some(End::Kexec));
        let recorded = guest.finish();
        assert!(recorded.has_panicked && recorded.counts.gaps == 1);
        assert_eq!(recorded.timeline.last(), Some(&format!("log: {SECOND_KERNELS_PANIC}")), "{engine:?}");
    }
}

#[test]
fn crash_kernel_is_left_to_run_after_a_panic() {
    let mut guest = Start::new(Engine::Inline).roots("a").boot();
    guest.call("a").call_hooked(HookKind::Panic, &[]).call_hooked(HookKind::Kexec, &[]);
    assert!(guest.target().texts.is_empty() && !guest.tracer.log().has_panicked());
    assert_eq!(guest.tracer.log().end_before_kexec(), Some(End::Panic));
}
