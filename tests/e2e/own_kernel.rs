//! A kernel such as developers build themselves: a small one, with no BTF, no return thunks and no ACPI.

use crate::environment::{check_on_the_native_host, check_root_and_shares};
use crate::graph::{assert_times_nest, named};
use crate::harness::Desk;
use crate::kernels::{assert_healthy, built};
use crate::shell::check_shell;

/// Asks objdump whether `function` has a return that ends within a jump's length of a call, a jump or a trap.
fn has_cramped_return(desk: &Desk, tree: &str, function: &str) -> bool {
    let listing = desk.shell(&format!("objdump --disassemble={function} --insn-width=15 '{tree}/vmlinux'"));
    let mut room = 0;
    listing.lines().filter_map(|line| line.split_once('\t')?.1.split_once('\t')).any(|(bytes, instruction)| {
        let ends_room = ["call", "jmp", "ud2"].iter().any(|name| instruction.starts_with(name));
        room = if ends_room { 0 } else { room + bytes.split_whitespace().count() };
        instruction.starts_with("ret") && room <= 5
    })
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn small_kernel_is_traced_from_its_boot_and_into_a_panic() {
    let (desk, directory) = (Desk::new(), built("own-kernel"));
    desk.record(&directory, "--root / -- true").exits(125).says("CONFIG_VIRTIO_FS=y").says("kvm_guest.config");
    assert!(desk.run(&format!("doctor -k {directory}")).exits(0).stdout.contains("the inline engine has to infer"));
    for (image, engine) in [("arch/x86/boot/bzImage", "breakpoint"), ("vmlinux", "breakpoint"), ("vmlinux", "inline")] {
        let options =
            format!("--engine {engine} --cpus 2 --boot -g do_one_initcall,__x64_sys_mkdir,__x64_sys_write -D 3");
        desk.record_script(&format!("{directory}/{image}"), &options, "mkdir /x; echo c >/proc/sysrq-trigger")
            .exits(126)
            .says("sysrq triggered crash")
            .says(" __x64_sys_write <-");
        let (calls, info) = (desk.calls(), desk.ended("panic"));
        assert_healthy(&info);
        assert_times_nest(&calls);
        assert_eq!([&info["engine"], &info["returns"]], [engine, "sites"]);
        assert!(named(&calls, "do_one_initcall").len() > 50);
        let inferred = Vec::from_iter(calls.iter().filter(|call| call.inferred).map(|call| &call.name));
        let has_no_choice =
            engine == "inline" && inferred.iter().all(|name| has_cramped_return(&desk, &directory, name));
        assert!(inferred.is_empty() || (has_no_choice && inferred.len() * 100 < calls.len()), "{inferred:?}");
        assert_eq!(named(&calls, "serial8250_init")[0].calling_function(), "do_one_initcall");
        assert!(named(&calls, "do_mkdirat").iter().any(|call| call.depth == 1));
    }
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_has_the_hosts_root_and_shares_and_its_own_modules() {
    check_root_and_shares(&built("kvm-guest"), "v9fs_file_read_iter");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_has_a_shell() {
    check_shell(&built("kvm-guest"));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_works_on_the_native_host() {
    check_on_the_native_host(&built("kvm-guest"));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_gives_the_symbols_of_its_vmlinux_unless_that_is_from_another_build() {
    let (desk, tree) = (Desk::new(), built("kvm-guest"));
    desk.shell(&format!(
        "mkdir -p tree/arch/x86/boot; cp '{tree}/vmlinux' tree; cp '{tree}/arch/x86/boot/bzImage' tree/arch/x86/boot"
    ));
    let options = "--host emulated -l vfs_mkdir -- mkdir /x";
    assert!(!desk.record("tree", options).exits(0).stderr.contains("was not made from"));
    assert_eq!(desk.run("list -k tree").exits(0).stdout, desk.run("list -k tree/vmlinux").exits(0).stdout);

    desk.shell("sed -i 's/Linux version 6/Linux version 7/g' tree/vmlinux");
    desk.record("tree", options).exits(0).says("only the newer tree/vmlinux is used");
    assert!(desk.ended("exit")["kernel_release"].as_str().unwrap().starts_with("7."));
}
