use std::collections::BTreeSet;

use super::{Capability, Missing};
use crate::testing::KernelBuilder;
use crate::{HookKind, Kernel, linux};

#[track_caller]
fn why_not(kernel: &Kernel, capability: Capability) -> Missing {
    kernel.capabilities().check(capability).expect_err("the capability should be off")
}

/// The names of the capabilities that are off.
fn lacking(kernel: &Kernel) -> Vec<&'static str> {
    let findings = kernel.capabilities().findings();
    findings.iter().filter(|finding| finding.result.is_err()).map(|finding| finding.name).collect()
}

#[test]
fn a_complete_kernel_has_every_capability_and_each_has_its_own_name() {
    let kernel = KernelBuilder::linux().build();
    assert_eq!(lacking(&kernel), [""; 0]);
    let findings = kernel.capabilities().findings();
    assert_eq!(findings.iter().map(|finding| finding.name).collect::<BTreeSet<_>>().len(), findings.len());
}

#[test]
fn damaged_btf_differs_from_no_btf() {
    let absent = why_not(&KernelBuilder::linux().without_btf().build(), Capability::Btf);
    assert_eq!(
        absent,
        Missing::new("the kernel has no BTF", "build the kernel with CONFIG_DEBUG_INFO_BTF=y, or with DWARF")
    );

    let cut_short = KernelBuilder::linux().with_damaged_btf();
    let removed = KernelBuilder::linux().without_btf().init_function(linux::BTF_INIT);
    for builder in [cut_short, removed] {
        let damaged = why_not(&builder.build(), Capability::Btf);
        assert!(damaged.reason.starts_with("the kernel's BTF is damaged: "), "{damaged:?}");
    }
}

#[test]
fn what_cannot_be_inferred_gives_the_reason_why_there_is_no_btf() {
    use Capability::{Event, InlineProbes, Log, TaskIdentity};
    for builder in [KernelBuilder::linux().without_btf(), KernelBuilder::linux().with_damaged_btf()] {
        let kernel = builder.build();
        for capability in [TaskIdentity, InlineProbes, Log, Event("sched:sched_switch")] {
            let (missing, of_btf) = (why_not(&kernel, capability), why_not(&kernel, Capability::Btf));
            assert!(
                missing.reason.starts_with(&of_btf.reason) && missing.reason.ends_with("cannot be inferred"),
                "{missing:?}"
            );
            assert_eq!(missing.fix, of_btf.fix);
        }
        assert!(kernel.btf().is_none() && kernel.log().is_none() && kernel.can_trace_modules());
        assert_eq!(kernel.capabilities().check(Capability::Sites), Ok(()));
    }
}

#[test]
fn a_missing_hook_names_its_function_and_its_option() {
    let kernel = KernelBuilder::linux().without("do_init_module").build();
    assert_eq!(lacking(&kernel), ["modules", "hook:module_init"]);
    assert_eq!(
        why_not(&kernel, Capability::Hook(HookKind::ModuleInit)),
        Missing::new("the kernel has no function do_init_module", "build the kernel with CONFIG_MODULES=y")
    );
}

#[test]
fn a_missing_tracepoint_is_named() {
    const EXIT: &str = "sched:sched_process_exit";
    let kernel = KernelBuilder::linux().without("trace_sched_process_exit").build();
    let missing = why_not(&kernel, Capability::Event(EXIT));
    assert_eq!(missing.reason, "the kernel has no tracepoint sched:sched_process_exit");
    assert_eq!(kernel.capabilities().missing_events(), [(EXIT, missing)]);
}

#[test]
fn tracepoints_are_off_where_the_guest_could_find_a_static_branch_changed() {
    let kernel = KernelBuilder::linux().without("arch_jump_label_transform_queue").build();
    assert!(why_not(&kernel, Capability::Tracepoints).reason.contains("arch_jump_label_transform"));
    assert!(kernel.tracepoints().is_none());
    assert_eq!(kernel.capabilities().check(Capability::Event("raw_syscalls:sys_enter")), Ok(()));
}

#[test]
fn plain_returns_turn_inline_probes_off() {
    let kernel = KernelBuilder::linux().without_return_sites().build();
    assert_eq!(lacking(&kernel), ["return_sites", "inline_probes"]);
    assert!(why_not(&kernel, Capability::InlineProbes).fix.contains("CONFIG_MITIGATION_RETHUNK=y"));
}
