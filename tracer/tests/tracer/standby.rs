//! The times in which the tracer follows modules and tasks, and records nothing.

use guestgraph_tracer::TraceSpec;

use crate::script::{ENGINES, Engine, Start, filter};

fn spec(roots: &str, depth: Option<usize>) -> TraceSpec {
    let mut filter = filter(roots, "", "");
    filter.depth = depth;
    TraceSpec { filter, ..TraceSpec::default() }
}

#[test]
fn module_that_loads_before_recording_is_traced_once_that_begins() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("*[disk] a").events("module_load").on_standby().boot();
        guest.load_module(0, "disk", &["disk_read"], &[]);
        guest.run("a(disk_read(b))");
        assert_eq!(guest.entry_probe("a"), None);
        guest.tracer.begin().unwrap();
        guest.run("disk_read(c)");
        let recorded = guest.finish();
        assert_eq!(recorded.tasks, ["sh-1: disk_read [disk](c)"], "{engine:?}");
        assert_eq!((recorded.counts.events, recorded.summary().unmatched.len()), (0, 0));
    }
}

#[test]
fn each_command_has_its_own_filter_and_depth_and_nothing_is_recorded_between_them() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).live().on_standby().boot();
        guest.run("a(b)").tracer.begin_command(spec("a", Some(2)), "first").unwrap();
        guest.run("a(b(c)) d").tracer.end_command().unwrap();
        guest.run("a(b) d").load_module(0, "disk", &["disk_read"], &[]);
        assert_eq!([guest.entry_probe("a"), guest.exit_probe("a")], [None, None]);
        guest.tracer.begin_command(spec("d", None), "second").unwrap();
        guest.run("a d(b(disk_read(c)))").call("d").tracer.end_command().unwrap();
        assert_eq!(guest.finish().tasks, ["sh-1: a(b) d(b(disk_read [disk](c))) d!inferred"], "{engine:?}");
    }
}

#[test]
fn refused_command_leaves_the_tracer_on_standby() {
    let mut guest = Start::new(Engine::Inline).live().on_standby().boot();
    assert!(guest.tracer.begin_command(spec("nonesuch", None), "refused").is_err());
    assert!(guest.run("a").tracer.is_on_standby());
    assert!(guest.finish().timeline.is_empty());
}

#[test]
fn write_to_text_on_standby_is_not_recorded() {
    let mut guest = Start::new(Engine::Traps).on_standby().boot();
    let address = guest.address_of("a");
    guest.call("b").write_text(address, &[0x90]).ret().tracer.begin().unwrap();
    assert!(guest.finish().timeline.is_empty());
}
