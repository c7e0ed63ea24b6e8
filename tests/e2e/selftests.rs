//! The kernel's own selftests give the same results under tracing as under plain QEMU.

use std::process::Command;

use crate::harness::Desk;
use crate::kernels::{cached, debian, tree};

const COLLECTIONS: [&str; 6] = ["core", "exec", "kcmp", "nsfs", "sigaltstack", "splice"];

/// Builds the collections from Debian's `linux-source-6.12` unless that has been done, and returns their directory.
fn build_selftests() -> String {
    let directory = format!("{}/selftests", env!("CARGO_TARGET_TMPDIR"));
    let line = format!(
        "[ -d '{directory}' ] && exit; source=$(mktemp -d); trap 'rm -r $source' EXIT; cd $source
         tar --strip-components=1 -xf '{}'; make -s headers
         make -sj$(nproc) -C tools/testing/selftests TARGETS='{}' FORCE_TARGETS=1 INSTALL_PATH=$source/installed install
         mv installed '{directory}'",
        cached("linux-source-6.12.tar.xz"),
        COLLECTIONS.join(" ")
    );
    assert!(Command::new("sh").args(["-ec", &line]).status().unwrap().success());
    directory
}

/// Runs `script` in the host's root on `kernel`, with no part of guestgraph. QEMU serves that root through its own 9p.
fn run_under_qemu(desk: &Desk, kernel: &str, script: &str) -> String {
    desk.write("plain/script", script);
    desk.script(
        "plain/init",
        "#!/busybox sh\n\
         for name in virtio_pci 9pnet_virtio 9p overlay; do /busybox modprobe $name; done\n\
         /busybox mkdir /host /changes /new; /busybox mount -t 9p -o ro,cache=loose,msize=512000 host /host\n\
         /busybox mount -t tmpfs none /changes; /busybox mkdir /changes/files /changes/work\n\
         /busybox mount -t overlay -o lowerdir=/host,upperdir=/changes/files,workdir=/changes/work none /new\n\
         /busybox cp /script /new; cd /new; /busybox mount --move . /\n\
         exec /busybox chroot . /bin/sh -c 'export PATH=/usr/sbin:/usr/bin:/sbin:/bin; mount -t proc none /proc\n\
         mount -t sysfs none /sys; mount -t devtmpfs none /dev; ln -s /proc/self/fd /dev/fd; ln -s fd/1 /dev/stdout\n\
         sh /script </dev/null 2>&1 | cat; echo o >/proc/sysrq-trigger; sleep 100'\n",
    );
    let modules = format!("{}/lib/modules", tree(kernel));
    desk.shell(&format!(
        "PATH=$PATH:/usr/sbin; cd plain; cp $(command -v busybox) .; release=$(ls '{modules}'); mkdir -p lib/modules/$release
         for name in 'virtio*' '9p*' netfs overlay; do
             find '{modules}' -name \"$name.ko*\" -exec cp {{}} lib/modules/$release ';'
         done
         unxz lib/modules/*/*.xz; depmod -b . $release 2>/dev/null; find . | cpio --quiet -o -H newc >../initrd
         timeout 900 qemu-system-x86_64 -nodefaults -display none -serial stdio -no-reboot -accel tcg -cpu max -m 1G \
             -kernel '{kernel}' -initrd ../initrd -append 'console=ttyS0 panic=-1 loglevel=1' \
             -virtfs local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap"
    ))
}

/// Returns the verdict of each program and of each case in it. Descriptions of cases have pids and descriptors in them.
fn verdicts(output: &str) -> Vec<String> {
    let verdict = |line: &str| {
        let line = line.trim_end();
        let case = line.strip_prefix("# ");
        let number = case.unwrap_or(line).trim_start_matches("not ").strip_prefix("ok ")?.split(' ').next()?;
        Some(match case {
            Some(case) => format!("  {number} passed={} skipped={}", case.starts_with("ok"), case.contains("# SKIP")),
            None => line.into(),
        })
    };
    output.lines().filter_map(verdict).collect()
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn selftests_have_the_results_that_they_have_under_qemu() {
    let (desk, kernel) = (Desk::new(), debian("6.12-generic"));
    // Emulation is slower than the tests' own time limits allow for.
    let script =
        format!("{}/run_kselftest.sh --override-timeout 600 -c {}", build_selftests(), COLLECTIONS.join(" -c "));
    let expected = verdicts(&run_under_qemu(&desk, &kernel, &script));
    let finished = desk.record(&kernel, &format!("--timeout 30m -g __x64_sys_* -D 3 --root / -- {script}")).exits(0);
    let found = verdicts(&finished.stdout);
    println!("{}", found.iter().filter(|line| !line.starts_with(' ')).cloned().collect::<Vec<_>>().join("\n"));
    println!("{} verdicts, and {} calls", found.len(), desk.ended("exit")["calls"]);
    assert_eq!(found, expected);
    for collection in COLLECTIONS {
        let has_passed = |line: &String| {
            line.starts_with("ok ") && line.contains(&format!(" {collection}: ")) && !line.contains("SKIP")
        };
        assert!(found.iter().any(has_passed), "{collection}");
    }
}
