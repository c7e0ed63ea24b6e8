//! Debian's kernels for other architectures, as `list` reads them. `qemu` has the tests that record them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::harness::Desk;
use crate::kernels::{debian, tree};

/// How QEMU boots the kernels of one architecture.
struct Machine {
    architecture: &'static str,
    qemu: &'static str,
    console: &'static str,
}

const PPC64LE: Machine = Machine {
    architecture: "ppc64le",
    // TCG has none of the mitigations that this machine type asks for by default.
    qemu: "qemu-system-ppc64 -cpu power9 \
           -M pseries,x-vof=on,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off",
    console: "hvc0",
};

const ARM64: Machine =
    Machine { architecture: "arm64", qemu: "qemu-system-aarch64 -M virt -cpu cortex-a72", console: "ttyAMA0" };

/// The console is slow, so the list is compressed.
const INIT: &str = "#!/busybox sh
/busybox mount -t tracefs tracefs /tracing
/busybox gzip </tracing/available_filter_functions | /busybox base64 | /busybox sed 's/^/list:/'
/busybox poweroff -f
";

impl Machine {
    fn kernel(&self, series: &str) -> String {
        debian(&format!("{series}-{}", self.architecture))
    }

    /// Boots `kernel`, and returns the contents of its `available_filter_functions`.
    fn available_filter_functions(&self, desk: &Desk, kernel: &str) -> String {
        desk.write("root/init", INIT);
        fs::copy(Path::new(tree(kernel)).join("busybox"), desk.path("root/busybox")).unwrap();
        desk.shell("cd root && mkdir tracing && chmod +x init && find . | cpio -o -H newc >../initrd");
        desk.shell(&format!(
            "timeout 600 {} -m 1024 -nodefaults -display none -no-reboot -serial file:console \
             -kernel '{kernel}' -initrd initrd -append 'console={} panic=-1 loglevel=1'",
            self.qemu, self.console
        ));
        let console = desk.shell("cat console");
        assert!(console.contains("list:"), "the guest printed no list:\n{console}");
        desk.shell("tr -d '\\r' <console | sed -n 's/^.*list://p' | base64 -d | gunzip")
    }
}

fn list_equals_ftraces(machine: &Machine, series: &str) {
    let desk = Desk::new();
    let kernel = machine.kernel(series);
    let ftrace = machine.available_filter_functions(&desk, &kernel);
    let listed = desk.run(&format!("list -k {kernel}")).exits(0).stdout;

    // ftrace prints a placeholder for a site that it knows to be dead code.
    let expected: Vec<_> = ftrace.lines().filter(|name| !name.starts_with("__ftrace_invalid_address___")).collect();
    let listed: Vec<_> = listed.lines().collect();
    assert!(expected.len() > 20_000, "ftrace has only {} functions", expected.len());
    let expected_names = BTreeSet::from_iter(&expected);
    let listed_names = BTreeSet::from_iter(&listed);
    let in_only_one: Vec<_> = expected_names.symmetric_difference(&listed_names).take(50).collect();
    assert!(in_only_one.is_empty(), "only one of the lists has {in_only_one:?}");
    for (line, (listed, expected)) in listed.iter().zip(&expected).enumerate() {
        assert_eq!(listed, expected, "line {}", line + 1);
    }
    assert_eq!(listed.len(), expected.len());
}

#[test]
fn list_equals_ftraces_on_ppc64le_6_1() {
    list_equals_ftraces(&PPC64LE, "6.1");
}

#[test]
fn list_equals_ftraces_on_arm64_6_1() {
    list_equals_ftraces(&ARM64, "6.1");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn list_equals_ftraces_on_ppc64le_6_12() {
    list_equals_ftraces(&PPC64LE, "6.12");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn list_equals_ftraces_on_arm64_6_12() {
    list_equals_ftraces(&ARM64, "6.12");
}

#[test]
fn an_arm64_image_gives_the_same_list_inside_an_efi_zboot_image() {
    const HEADER_LEN: u32 = 16;
    let desk = Desk::new();
    let kernel = ARM64.kernel("6.1");
    desk.shell(&format!("gzip -1 <'{kernel}' >Image.gz"));
    let payload = fs::read(desk.path("Image.gz")).unwrap();
    let payload_len = payload.len() as u32;
    desk.write("zboot", [&b"MZ\0\0zimg"[..], &HEADER_LEN.to_le_bytes(), &payload_len.to_le_bytes(), &payload].concat());

    let expected = desk.run(&format!("list -k {kernel} vfs_*")).exits(0).stdout;
    assert!(expected.contains("vfs_read\n"));
    assert_eq!(desk.run("list -k zboot vfs_*").exits(0).stdout, expected);
}
