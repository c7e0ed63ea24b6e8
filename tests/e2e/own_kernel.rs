//! A kernel such as developers build themselves: a small one, with no BTF, no return thunks and no ACPI.

use std::process::Command;
use std::sync::Mutex;

use crate::environment::{check_on_the_native_host, check_root_and_shares};
use crate::graph::{assert_times_nest, named};
use crate::harness::{Desk, stay_on_this_machine};
use crate::kernels::{assert_healthy, cached};
use crate::shell::check_shell;

const OPTIONS: &str = "64BIT SMP PRINTK PRINTK_TIME TTY SERIAL_8250 SERIAL_8250_CONSOLE BINFMT_ELF BINFMT_SCRIPT \
                       BLK_DEV_INITRD PROC_FS SYSFS DEVTMPFS SHMEM TMPFS KALLSYMS FTRACE FUNCTION_TRACER DYNAMIC_FTRACE \
                       HYPERVISOR_GUEST PARAVIRT KVM_GUEST X86_MPPARSE X86_IOPL_IOPERM MULTIUSER FUTEX POSIX_TIMERS \
                       MAGIC_SYSRQ BUG KERNEL_GZIP";

/// These steps add 9p and two modules, and what the host's programs need. The kernel has neither FUSE nor overlayfs.
const KVM_GUEST: &str = "for option in MODULES MODULE_UNLOAD UNIX98_PTYS FILE_LOCKING UNIX EPOLL PROC_SYSCTL; do
                             scripts/config -e $option
                         done
                         make -s olddefconfig kvm_guest.config; scripts/config -m DUMMY -m VETH";

/// What the tests of guests in QEMU need, in either word size.
const POWERPC_OPTIONS: &str = "SMP PRINTK PRINTK_TIME TTY BINFMT_ELF BINFMT_SCRIPT BLK_DEV_INITRD PROC_FS SYSFS DEVTMPFS SHMEM \
                               TMPFS KALLSYMS KALLSYMS_ALL FTRACE FUNCTION_TRACER FUNCTION_GRAPH_TRACER DYNAMIC_FTRACE \
                               FTRACE_SYSCALLS JUMP_LABEL MULTIUSER FUTEX POSIX_TIMERS COMPAT_32BIT_TIME HIGH_RES_TIMERS \
                               MAGIC_SYSRQ BUG PROC_SYSCTL MODULES MODULE_UNLOAD NET NETDEVICES NET_CORE NET_9P NET_9P_FD \
                               NETWORK_FILESYSTEMS 9P_FS BPF_SYSCALL DEBUG_KERNEL DEBUG_INFO_DWARF4 DEBUG_INFO_BTF \
                               DEBUG_INFO_BTF_MODULES";
/// Each of these has the options to turn on, and those to turn off. The first gives a big-endian ELFv1 kernel.
const PSERIES: [&str; 2] = [
    "PPC64 PPC_BOOK3S_64 PPC_PSERIES PPC_OF_BOOT_TRAMPOLINE PPC_RADIX_MMU PPC_RADIX_MMU_DEFAULT HVC_CONSOLE ALTIVEC VSX",
    "PPC64_BIG_ENDIAN_ELF_ABI_V2",
];
const E500: [&str; 2] = [
    "PPC_85xx E500MC_CPU PPC_E500MC PPC_QEMU_E500 PHYS_64BIT SERIAL_8250 SERIAL_8250_CONSOLE SERIAL_OF_PLATFORM",
    "PPC_BOOK3S_32 POWERPC_CPU",
];

/// Builds an x86-64 kernel, and returns its directory. `configure` is a line of shell that adds to [`OPTIONS`].
pub fn build_kernel(name: &str, configure: &str) -> String {
    let line = format!(
        "make -s tinyconfig; for option in {OPTIONS}; do scripts/config -e $option; done
         {configure}
         make -s olddefconfig; [ -z \"$(grep -E '^CONFIG_(ACPI|DEBUG_INFO_BTF|MITIGATION_RETHUNK|FUSE_FS|OVERLAY_FS)=' .config)\" ]
         make -sj$(nproc)"
    );
    build_once(name, &line)
}

/// Builds a big-endian kernel that calls `_mcount`, with the compiler for "powerpc64" or for "powerpc".
pub fn build_powerpc_kernel(compiler: &str) -> String {
    let [on, off] = if compiler == "powerpc64" { PSERIES } else { E500 };
    // With a compiler this new, a 32-bit kernel has no option to do without patchable entries.
    let line = format!(
        "export ARCH=powerpc CROSS_COMPILE={compiler}-linux-gnu-
         sed -i '/^config ARCH_USING_PATCHABLE_FUNCTION_ENTRY/a\\\\tdepends on n' arch/powerpc/Kconfig; make -s tinyconfig
         for option in DEBUG_INFO_NONE SLUB_TINY {off}; do scripts/config -d $option; done
         for option in {POWERPC_OPTIONS} {on}; do scripts/config -k -e $option; done
         scripts/config -m DUMMY; make -s olddefconfig; make -sj$(nproc) vmlinux modules"
    );
    build_once(compiler, &line)
}

/// Runs a line of shell in a new copy of Debian's `linux-source-6.12` unless that has been done, and returns its directory.
fn build_once(name: &str, build: &str) -> String {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock();
    stay_on_this_machine();
    let directory = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    let source = cached("linux-source-6.12.tar.xz");
    let line = format!(
        "mkdir -p '{directory}'; cd '{directory}'; [ -f built ] && exit
         tar --strip-components=1 -xf '{source}'
         {build}
         touch built"
    );
    assert!(Command::new("sh").args(["-ec", &line]).status().unwrap().success());
    directory
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn small_kernel_is_traced_from_its_boot_and_into_a_panic() {
    let (desk, directory) = (Desk::new(), build_kernel("own-kernel", ""));
    desk.record(&directory, "--root / -- true").exits(125).says("CONFIG_VIRTIO_FS=y").says("kvm_guest.config");
    for image in ["arch/x86/boot/bzImage", "vmlinux"] {
        let options = "--cpus 2 --boot -g do_one_initcall,__x64_sys_mkdir,__x64_sys_write -D 3";
        desk.record_script(&format!("{directory}/{image}"), options, "mkdir /x; echo c >/proc/sysrq-trigger")
            .exits(126)
            .says("using the breakpoint engine: ")
            .says("sysrq triggered crash")
            .says(" __x64_sys_write <-");
        let (calls, info) = (desk.calls(), desk.ended("panic"));
        assert_healthy(&info);
        assert_times_nest(&calls);
        assert_eq!(info["returns"], "swap");
        assert!(named(&calls, "do_one_initcall").len() > 50 && calls.iter().all(|call| !call.inferred));
        assert_eq!(named(&calls, "serial8250_init")[0].calling_function(), "do_one_initcall");
        assert!(named(&calls, "do_mkdirat").iter().any(|call| call.depth == 1));
    }
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_has_the_hosts_root_and_shares_and_its_own_modules() {
    check_root_and_shares(&build_kernel("kvm-guest", KVM_GUEST), "v9fs_file_read_iter");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_has_a_shell() {
    check_shell(&build_kernel("kvm-guest", KVM_GUEST));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_works_on_the_native_host() {
    check_on_the_native_host(&build_kernel("kvm-guest", KVM_GUEST));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kvm_guest_tree_gives_the_symbols_of_its_vmlinux_unless_that_is_from_another_build() {
    let (desk, tree) = (Desk::new(), build_kernel("kvm-guest", KVM_GUEST));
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
