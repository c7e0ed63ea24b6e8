//! Lists take the usual spellings, what selects nothing is said, and a script's memory is limited.

use crate::harness::{BINARY, Desk, run, source};

fn desk_with_linux_trace() -> Desk {
    let desk = Desk::new();
    desk.shell(&format!("cp '{}' guestgraph.trace", source("tests/traces/v1/linux.trace")));
    desk
}

#[test]
fn every_list_takes_the_same_spellings() {
    let desk = desk_with_linux_trace();
    let lists = [
        ("-g", "vfs_mkdir", "nbd_init"),
        ("--callers", "vfs_mkdir", "nbd_init"),
        ("--comm", "mkdir", "insmod"),
        ("--pid", "127", "128"),
        ("--cpu", "0", "0"),
    ];
    for (option, first, second) in lists {
        let clean = desk.run(&format!("report {option} {first} {option} {second}")).exits(0);
        assert_eq!(clean.stderr, "");
        for list in [format!("{first},{second}"), format!(" {first}, {second},"), format!("{first}\r\n{second}\r\n")] {
            let finished = run(desk.command("report").args([option, &list])).exits(0);
            assert_eq!((&finished.stdout, &*finished.stderr), (&clean.stdout, ""), "{option} {list:?}");
        }
        run(desk.command("report").args([option, " , "])).exits(2);
    }
    desk.write("script", r#"on_call("vfs_mkdir, nbd_init", |c| print(c.name));"#);
    assert_eq!(desk.run("replay --script script").exits(0).stdout, "vfs_mkdir\nnbd_init\nnbd_init\n");
}

#[test]
fn every_view_says_what_selects_nothing() {
    let desk = desk_with_linux_trace();
    for view in ["replay", "report", "dump", "report --diff guestgraph.trace"] {
        for (filter, message) in [
            ("--comm mkdir,insmdo", "no task is named 'insmdo' (did you mean insmod?)"),
            ("--pid 127,9999", "no task in this trace has pid 9999"),
            ("-r 500s~", "-r selects nothing: the trace covers "),
            ("-t 1000s", "no call passes the filters"),
            ("-g vfs_mkdir,do_one_initcall", "no call of 'do_one_initcall' is selected"),
        ] {
            desk.run(&format!("{view} {filter}")).exits(0).says(message);
        }
        desk.run(&format!("{view} -g *[ext4]")).exits(2).says("built into the kernel");
    }
    assert_eq!(desk.json("report -t 1000s --format json")["calls"], 0);

    desk.write("script", r#"on_call("vfs_mkdri", |c| 0); on_event("irq:nothing", |e| 0);"#);
    desk.run("replay --script script").exits(0).says("did you mean vfs_mkdir?").says("no event matches 'irq:nothing'");
    desk.write("script", "on_event(|e| 0);");
    desk.run(&format!("replay --script script {}", source("tests/traces/v1/window.trace")))
        .exits(0)
        .says("recorded with -e");
}

#[test]
fn trace_can_come_from_a_pipe() {
    let desk = desk_with_linux_trace();
    for view in ["info --json", "replay -t 300us", "dump", "stacks"] {
        let expected = desk.run(view).exits(0).stdout;
        for name in ["-", "/dev/stdin"] {
            assert_eq!(desk.shell(&format!("cat guestgraph.trace | '{BINARY}' {view} {name}")), expected);
        }
    }
    desk.run("info /dev/zero").exits(125).says("is not a guestgraph trace");
}

#[test]
fn script_that_takes_too_much_memory_fails_at_its_line() {
    let desk = desk_with_linux_trace();
    for greedy in [
        r#"let s = "x"; loop { s += s; }"#,
        "let a = [1]; loop { a += a; }",
        "let all = []; loop { all.push(blob(1000000)); }",
        "blob(1 << 40)",
        r#"let s = ""; s.pad(1 << 40, 'x');"#,
        "let a = []; a.pad(1000000, blob(1000000));",
        r#"let s = ""; s.pad(1000000, "x"); s.replace("x", s);"#,
        r#"let s = "x"; for i in 0..26 { s += s; } s.split("x");"#,
        "let b = blob(200000000); b.to_array();",
    ] {
        desk.write("script", format!("on_call(|c| {{\n{greedy} }});"));
        let line = format!("ulimit -v 2000000; '{BINARY}' replay --script script 2>&1 || echo $?");
        assert_eq!(
            desk.shell(&line),
            "guestgraph: script:2: Runtime error: the script has reached its memory limit of 256 MiB\n125\n",
            "{greedy}"
        );
    }
    // What a script has freed does not count.
    desk.write("script", r#"on_call(|c| { blob(20000000); }); on_end(|| { let s = "a"; s.pad(4, "bc"); s.replace('b', "-"); print(s); });"#);
    assert_eq!(desk.run("replay --script script").exits(0).stdout, "a-c-\n");
}

#[test]
fn recording_goes_on_after_its_script_has_run_out_of_memory() {
    let desk = Desk::new();
    desk.write("script", r#"on_call("hanoi", |c| { let s = "x"; loop { s += s; } });"#);
    desk.record("builtin:pattern", "--script script")
        .exits(0)
        .says("script:1: Runtime error: the script has reached its memory limit");
    desk.ended("poweroff");
}
