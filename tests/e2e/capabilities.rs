//! What `doctor -k` says about a kernel.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::harness::{Desk, Finished, NO_DETOURS, run};
use crate::kernels::debian;

const TRACEABLE: &str = "-pg -mfentry -mrecord-mcount";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Check {
    ok: bool,
    reason: String,
    fix: Option<String>,
}

impl Check {
    #[track_caller]
    fn assert_is_off(&self, reason: &str, fix: &str) {
        assert!(!self.ok && self.reason.contains(reason) && self.fix.as_ref().unwrap().contains(fix), "{self:?}");
    }
}

/// Runs `doctor` without KVM and QEMU, so that its checks of the machine boot nothing.
fn doctor(desk: &Desk, words: &str) -> Finished {
    run(desk.command(&format!("doctor {words}")).env("GUESTGRAPH_KVM", "absent").env("GUESTGRAPH_QEMU", "absent"))
}

fn report(desk: &Desk, words: &str) -> BTreeMap<String, Check> {
    let json = doctor(desk, &format!("--json {words}")).exits(0).stdout;
    let checks: BTreeMap<String, Check> = serde_json::from_str(&json).unwrap();
    for (name, check) in &checks {
        assert!(!check.reason.is_empty() && check.ok == check.fix.is_none(), "{name}: {check:?}");
    }
    checks
}

#[test]
fn debians_kernel_has_everything_and_the_machines_checks_stay() {
    let desk = Desk::new();
    let kernel = debian("6.12");
    let mut checks = report(&desk, &format!("-k {kernel}"));
    for (name, check) in report(&desk, "") {
        assert_eq!(checks.remove(&name).unwrap().reason, check.reason);
    }
    assert!(checks.values().all(|check| check.ok), "{checks:#?}");

    let site_count = desk.run(&format!("list -k {kernel}")).exits(0).stdout.lines().count();
    assert_eq!(checks["sites"].reason, format!("{site_count} mcount sites"));
    let events: Vec<_> = checks.keys().filter_map(|name| name.strip_prefix("event:")).collect();
    let listed = desk.run(&format!("list --events -k {kernel}")).exits(0).stdout;
    assert!(events.len() == 14 && events.iter().all(|&event| listed.lines().any(|line| line == event)), "{events:?}");
}

#[test]
fn each_missing_capability_names_its_config_option() {
    let desk = Desk::new();
    desk.build_kernel("no-sites", NO_DETOURS);
    let checks = report(&desk, "-k no-sites");
    assert!(checks["symbols"].ok);
    checks["sites"].assert_is_off("no mcount sites", "CONFIG_FUNCTION_TRACER=y");
    checks["btf"].assert_is_off("has no BTF", "CONFIG_DEBUG_INFO_BTF=y");
    checks["return_sites"].assert_is_off("no room for a probe", "CONFIG_MITIGATION_RETHUNK=y");
    checks["hook:prepare_kprobe"].assert_is_off("no function arch_prepare_kprobe", "CONFIG_KPROBES=y");
    checks["event:sched:sched_switch"].assert_is_off("no mcount sites", "CONFIG_FUNCTION_TRACER=y");

    desk.shell("strip -o no-symbols no-sites");
    let stripped = report(&desk, "-k no-symbols");
    stripped["symbols"].assert_is_off("neither a symbol table nor kallsyms", "CONFIG_KALLSYMS=y");
    assert!(stripped.keys().eq(checks.keys()));
}

#[test]
fn selftest_passes_for_each_engine_and_skips_only_the_sources_that_need_a_pmu() {
    let report = Desk::new().json("doctor --selftest --json");
    let tests = report["tests"].as_array().unwrap();
    assert!(tests.len() == 9 && report["machine"]["kvm"].as_str().unwrap().contains("MIPS"), "{report:#}");
    for test in tests {
        let needs_pmu = ["lbr", "pt", "bts", "host-lbr"].contains(&test["name"].as_str().unwrap());
        assert!(test["verdict"] == "passed" || (needs_pmu && test["verdict"] == "skipped"), "{test}");
    }
    assert!(!doctor(&Desk::new(), "--selftest").exits(0).stdout.contains("passed"), "there is no KVM to pass on");
}

#[test]
fn damaged_btf_differs_from_no_btf() {
    let desk = Desk::new();
    desk.build_kernel("whole", &format!("{TRACEABLE} -gbtf"));
    desk.shell(
        "objcopy --dump-section .BTF=btf whole; truncate -s 100 btf
         objcopy --update-section .BTF=btf whole damaged; objcopy --remove-section .BTF whole absent",
    );
    let whole = report(&desk, "-k whole");
    assert!(whole["btf"].ok, "{whole:#?}");
    whole["event:sched:sched_process_exec"].assert_is_off("no table of events", "CONFIG_EVENT_TRACING=y");

    report(&desk, "-k absent")["btf"].assert_is_off("has no BTF", "CONFIG_DEBUG_INFO_BTF=y");
    let damaged = report(&desk, "-k damaged");
    for name in ["btf", "task_identity"] {
        damaged[name].assert_is_off("BTF is damaged", "fetch the kernel again");
    }
    // Events need no BTF, so they are off for their own reason.
    damaged["event:sched:sched_switch"].assert_is_off("no table of events", "CONFIG_EVENT_TRACING=y");
}

#[test]
fn other_architectures_have_sites_and_can_be_recorded() {
    let desk = Desk::new();
    let ppc64le = report(&desk, &format!("-k {}", debian("6.1-ppc64le")));
    ppc64le["btf"].assert_is_off("has no BTF", "CONFIG_DEBUG_INFO_BTF=y");
    assert!(ppc64le["recording"].ok && ppc64le["sites"].ok, "{ppc64le:#?}");
    let arm64 = report(&desk, &format!("-k {}", debian("6.1-arm64")));
    assert!(arm64["recording"].ok && arm64["sites"].ok && arm64["btf"].ok, "{arm64:#?}");
}

#[test]
fn the_text_report_has_each_fix_below_its_reason() {
    let text = doctor(&Desk::new(), "-k builtin").exits(0).stdout;
    let lines: Vec<_> = text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    let expected = [
        "no hook:module_init the kernel has no function do_init_module",
        "fix: build the kernel with CONFIG_MODULES=y",
    ];
    assert!(lines.windows(2).any(|pair| pair == expected), "{text}");
    assert!(text.starts_with("The kernel:\nok  recording") && text.contains("\nThis machine:\nno  kvm"), "{text}");
}

#[test]
fn a_file_that_is_not_a_kernel_is_an_error() {
    let desk = Desk::new();
    desk.write("text", "hello\n");
    assert_eq!(doctor(&desk, "-k text --json").exits(125).says("text is not a kernel").stdout, "");
}
