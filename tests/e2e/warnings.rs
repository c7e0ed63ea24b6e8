//! A kernel's reports about itself, which LKDTM provokes. The trace marks them, and probes do not change them.

use crate::harness::{Desk, source};
use crate::kernels::{built, log, slow_tests};

/// Provokes each of `faults` in a task of its own. An oops kills only that task.
fn provoke(desk: &Desk, kernel: &str, options: &str, faults: &str) -> serde_json::Value {
    let script = format!(
        "mkdir /d; mount -t debugfs none /d
         for fault in {faults}; do sh -c \"echo $fault >/d/provoke-crash/DIRECT\" || true; done"
    );
    desk.record_script(&built(kernel), &format!("--append panic_on_oops=0 {options}"), &script).exits(0);
    desk.ended("exit")
}

/// The frames that the kernel's unwinder is sure of, each with its offset, and the place of each fault.
fn backtraces(info: &serde_json::Value) -> Vec<&str> {
    let messages = log(info).into_iter().filter_map(|line| Some(line.split_once("] ")?.1));
    let is_frame = |message: &&str| message.starts_with(' ') && !message.starts_with(" ?") && message.contains("+0x");
    messages.filter(|message| is_frame(message) || message.starts_with("RIP: 0010:")).collect()
}

/// Each report comes with words of its title, and a function that led to it.
fn reports_are_marked_and_unchanged(kernel: &str, faults: &str, reports: &[(&str, &str)]) {
    let desk = Desk::new();
    let untraced = provoke(&desk, kernel, "--engine none", faults);
    assert!(backtraces(&untraced).iter().filter(|frame| frame.contains("vfs_write+")).count() >= reports.len());

    let info = provoke(&desk, kernel, "--engine inline", faults);
    assert_eq!(backtraces(&info), backtraces(&untraced));
    let warnings = info["warnings"].as_array().unwrap();
    assert_eq!(warnings.len(), reports.len(), "{warnings:#?}");
    for (number, (warning, (title, cause))) in (1..).zip(warnings.iter().zip(reports)) {
        assert!(warning["title"].as_str().unwrap().contains(title) && warning["comm"] == "sh", "{warning}");
        let text = desk.run(&format!("replay --last 2000 --no-irqs --before-warning={number}")).exits(0).stdout;
        assert!(text.contains(&format!("{cause}()")) && text.lines().last().unwrap().contains(title), "{text}");
        assert!(
            !["dump_stack", "show_regs", "report_bug", "kasan_report"].iter().any(|name| text.contains(name)),
            "{text}"
        );
    }
    assert_eq!(desk.run("replay -D 1").exits(0).stdout.matches("warning: ").count(), reports.len());
    desk.run("replay --before-warning=9").exits(125).says("the last warning in this trace is number");
}

/// Lockdep's report has the stack that it saved when the locks were first taken, as well as the current one.
fn lockdep_report_is_unchanged() {
    let (desk, tree) = (Desk::new(), built("lockdep"));
    std::fs::copy(source("tests/e2e/programs/deadlock.c"), desk.path("deadlock.c")).unwrap();
    desk.shell(&format!("echo 'obj-m := deadlock.o' >Kbuild; make -s -C '{tree}' M=$PWD modules"));
    let [untraced, traced] = ["none", "inline"].map(|engine| {
        desk.record(&tree, &format!("--engine {engine} --copy deadlock.ko -- insmod deadlock.ko")).exits(0);
        desk.ended("exit")
    });
    assert!(backtraces(&untraced).iter().filter(|frame| frame.contains(" do_one_initcall+")).count() >= 3);
    assert_eq!(backtraces(&traced), backtraces(&untraced));
    let text = desk.run("replay --last 2000 --no-irqs --before-warning").exits(0).stdout;
    assert!(text.contains("take_both") && text.lines().last().unwrap().contains("circular locking"), "{text}");
}

const WARN_AND_OOPS: [(&str, &str); 2] = [("WARNING: CPU: ", "direct_entry"), ("NULL pointer", "direct_entry")];

#[test]
fn warn_and_oops_are_marked_and_keep_their_backtraces() {
    reports_are_marked_and_unchanged("bare", "WARNING EXCEPTION", &WARN_AND_OOPS);
}

slow_tests! {
    lockdep_report_is_marked_and_keeps_its_backtraces: lockdep_report_is_unchanged();
    frame_pointers_give_the_same_backtraces: reports_are_marked_and_unchanged("uniprocessor", "WARNING EXCEPTION", &WARN_AND_OOPS);
    kasan_report_is_marked_and_keeps_its_backtraces:
        reports_are_marked_and_unchanged("syzbot", "READ_AFTER_FREE", &[("KASAN: slab-use-after-free", "lkdtm_READ_AFTER_FREE")]);
}
