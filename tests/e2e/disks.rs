//! Guests with disks, including one that boots from the user's own initramfs and root image.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::Value;

use crate::graph::named;
use crate::harness::{Desk, Running};
use crate::kernels::{assert_healthy, cached, debian, fetch_modules, log, on_every_kernel, tree};

/// Makes two files. `initrd` is Debian's initramfs followed by an archive of the kernel's modules, and the two parts
/// are compressed differently. `disk` is an ext4 root file system that holds a shell.
fn make_initrd_and_disk(desk: &Desk, kernel: &str) {
    let tree = tree(kernel);
    let initramfs = cached("initramfs");
    desk.shell(&format!(
        "PATH=$PATH:/usr/sbin; release=$(ls '{tree}/lib/modules'); to=more/usr/lib/modules/$release; mkdir -p $to
         cp '{tree}'/lib/modules/*/modules.* $to
         for name in 'virtio*' ext4 jbd2 mbcache crc16 crc32c_generic; do
             find '{tree}/lib/modules' -name \"$name.ko*\" -exec cp {{}} $to ';'
         done
         depmod -b more/usr $release
         (cat '{initramfs}'; cd more; find . | cpio -o -H newc | gzip -1) >initrd
         mkdir -p root/bin root/sbin root/dev root/proc root/sys root/run; cp $(command -v busybox) root/bin
         for name in sh dd poweroff; do ln -s busybox root/bin/$name; done; ln -s ../bin/busybox root/sbin/sh
         mkfs.ext4 -q -d root disk 32M"
    ));
}

fn shell_on_a_disk_and_an_fsync_down_to_the_driver(kernel: &str, engine: &str) {
    let desk = Desk::new();
    make_initrd_and_disk(&desk, kernel);
    let options = format!("--engine {engine} --initrd initrd --disk disk -g __x64_sys_fsync,*[virtio_blk] --append");
    let mut command = desk.recorder(kernel, &options);
    command.arg("root=/dev/vda rw init=/bin/sh quiet");
    let mut recorder = Running::with(&mut command, |command| command.stdin(Stdio::piped()));
    recorder.await_output("built-in shell");
    recorder.type_in("echo written-$((6 * 7)) | dd of=/file conv=fsync; echo done-$?\n");
    recorder.await_output("done-0");
    recorder.type_in("poweroff -fn\n");
    recorder.finish().exits(0);
    assert_healthy(&desk.ended("poweroff"));
    desk.shell("grep -q written-42 disk");

    let report = desk.json("report --callers virtio_queue_rq* --format json");
    let passes_through = |row: &Value, name: &str| {
        row["path"].as_array().unwrap().iter().any(|function| function.as_str().unwrap().starts_with(name))
    };
    let rows = report["paths"].as_array().unwrap();
    assert!(rows.iter().any(|row| passes_through(row, "__x64_sys_fsync") && passes_through(row, "ext4_sync_file")));
    assert!(named(&desk.calls(), "virtblk_done").iter().any(|call| call.module.as_deref() == Some("virtio_blk")));
}
on_every_kernel!(shell_on_a_disk_and_an_fsync_down_to_the_driver);

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn root_that_cannot_be_mounted_ends_with_the_reason() {
    let desk = Desk::new();
    let kernel = debian("6.12");
    make_initrd_and_disk(&desk, &kernel);
    let machine = "-l panic --append root=/dev/vda";
    desk.record(&kernel, &format!("{machine} --disk disk")).exits(126).says("the guest has no root");
    let finished = desk.record(&kernel, &format!("{machine} --disk disk --initrd initrd --append rootfstype=minix"));
    assert!(finished.exits(126).says("the initramfs gave up").stdout.contains("Failed to mount /dev/vda"));
}

/// Makes an empty ext4 image named `disk`, and returns the options and the line of shell that mount it in the guest.
fn disk_to_mount(desk: &Desk, kernel: &str) -> (&'static str, &'static str) {
    fetch_modules(desk, kernel, &["virtio_blk"]);
    desk.shell("PATH=$PATH:/usr/sbin; mke2fs -Fqt ext4 disk 16M");
    ("--disk disk --copy virtio_blk.ko", "insmod virtio_blk.ko; mkdir '/a b'; mount /dev/vda '/a b'; cd '/a b'")
}

/// Checks that the image needs no recovery, and that its file `/file` holds `contents`.
#[track_caller]
fn assert_cleanly_written(desk: &Desk, contents: &str) {
    let shell = |line: &str| desk.shell(&format!("PATH=$PATH:/usr/sbin; {line}"));
    assert!(!shell("dumpe2fs -h disk").contains("needs_recovery"));
    shell("e2fsck -fn disk");
    assert_eq!(shell("debugfs -R 'cat /file' disk"), contents);
}

/// Booting is slow, so this also checks a read-only disk, and that init needs no privilege which lockdown takes away.
#[test]
fn writes_reach_a_mounted_disk_when_the_command_ends_even_under_lockdown() {
    let desk = Desk::new();
    let kernel = debian("6.12");
    let (disk, mount) = disk_to_mount(&desk, &kernel);
    desk.shell("head -c 3000000 /dev/urandom >fixed; truncate -s 3M fixed; cp fixed before");
    let options = format!("-l vfs_mkdir --append lockdown=confidentiality {disk} --disk fixed:ro -- busybox sh -ec");
    let script = format!(
        "{mount}; ! dd if=/dev/zero of=/dev/vdb count=1; mkdir inner; mount -t tmpfs none inner
         sleep 1000 >busy & echo asking; read line; echo $line >file; md5sum </dev/vdb >>file; exit 3"
    );
    let mut recorder =
        Running::with(desk.recorder(&kernel, &options).arg(script), |command| command.stdin(Stdio::piped()));
    recorder.await_output("asking");
    recorder.type_in("typed\n");
    assert!(!recorder.finish().exits(3).stderr.contains("may be lost"));
    assert_cleanly_written(&desk, &format!("typed\n{}", desk.shell("cmp fixed before; md5sum <fixed")));
    assert!(log(&desk.ended("exit")).iter().any(|line| line.contains("Kernel is locked down")));
    assert_eq!(desk.calls().iter().filter(|call| call.comm.as_deref() != Some("kdevtmpfs")).count(), 2);
    desk.record(&kernel, "--disk absent").exits(125).says("absent");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn writes_reach_a_mounted_disk_when_the_host_ends_the_command() {
    let desk = Desk::new();
    let kernel = debian("6.12");
    for (end, status) in [("interrupted", 130), ("stopped", 0), ("timeout", 124)] {
        let (disk, mount) = disk_to_mount(&desk, &kernel);
        // The limit has to outlast the boot. Writeback is off, so that the wait does not save the data by itself.
        let limit = if end == "timeout" { "--timeout 100s" } else { "" };
        let mut recorder =
            desk.recorder(&kernel, &format!("{limit} -l vfs_mkdir --control socket {disk} -- busybox sh -ec"));
        recorder.arg(format!(
            "echo 0 >/proc/sys/vm/dirty_writeback_centisecs; {mount}; echo {end} >file; echo written; sleep 1000"
        ));
        let mut recorder = desk.controlled(&mut recorder);
        recorder.await_output("written");
        match end {
            "interrupted" => recorder.signal(Signal::INT),
            "stopped" => _ = desk.ctl("stop"),
            _ => {}
        }
        assert!(!recorder.finish().exits(status).stderr.contains("may be lost"));
        desk.ended(end);
        assert_cleanly_written(&desk, &format!("{end}\n"));
    }
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn guest_with_its_own_init_is_asked_to_sync_and_one_that_does_not_answer_is_reported() {
    let desk = Desk::new();
    let kernel = debian("6.12");
    for sysrq in [1, 0] {
        make_initrd_and_disk(&desk, &kernel);
        let mut command = desk.recorder(&kernel, "--initrd initrd --disk disk -l vfs_mkdir --append");
        command.arg("root=/dev/vda rw init=/bin/sh quiet");
        let mut recorder = Running::with(&mut command, |command| command.stdin(Stdio::piped()));
        recorder.await_output("built-in shell");
        recorder.type_in(&format!("echo {sysrq} >/proc/sys/kernel/sysrq; echo kept >/file; echo done-$?\n"));
        recorder.await_output("done-0");
        recorder.signal(Signal::TERM);
        assert_eq!(recorder.finish().exits(130).stderr.contains("may be lost"), sysrq == 0);
        if sysrq == 1 {
            assert_cleanly_written(&desk, "kept\n");
        }
        desk.shell("rm -r disk root more");
    }
}
