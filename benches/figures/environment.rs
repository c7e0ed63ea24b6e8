//! Measures how long a guest takes to start, and how fast its shares are, beside virtme-ng.

use crate::samples::{Samples, print_row};
use crate::workdir::Workdir;

const ROUNDS: usize = 3;
const RECORD: &str = "$G record -k kernel/vmlinuz --timeout 10m --host emulated -g __x64_sys_mkdir";
/// virtme-ng runs the guest on QEMU's emulated CPU directly, where the emulated host has a KVM in between.
const VIRTME: &str = "timeout 600 vng --run kernel/boot/vmlinuz-* --disable-kvm --cpus 1 --memory 1G";
const PEER: &str = "virtme-ng";
const PYTHON: &str = "/usr/bin/python3 -c pass";
const MEGABYTES: f64 = 200.0;
/// Prints the nanoseconds that reading and then writing that much takes.
const TRANSFER: &str = "start=$(date +%s%N); dd if=share/input of=/dev/null bs=1M status=none; middle=$(date +%s%N)
                        dd if=/dev/zero of=share/output bs=1M count=200000000 iflag=count_bytes conv=fsync status=none
                        echo took $((middle - start)) $(($(date +%s%N) - middle))";

/// Both tools get a copy of the kernel's package that has been through depmod, as an installed one has.
fn prepare(workdir: &Workdir) {
    workdir.shell(&format!(
        "PATH=$PATH:/usr/sbin; cp -r \"$(dirname \"$(readlink vmlinuz)\")\" kernel; depmod -b kernel $(ls kernel/lib/modules)
         mkdir share; head -c 200000000 /dev/urandom >share/input; cat >transfer <<'END'\n{TRANSFER}\nEND"
    ));
}

/// virtme-ng needs a terminal, which `script` gives it.
fn virtme(arguments: &str) -> String {
    let cache = "${XDG_CACHE_HOME:-$HOME/.cache}/guestgraph";
    format!("env PATH=\"{cache}/python/bin:$PATH:/usr/sbin\" script -qec '{VIRTME} {arguments}' /dev/null")
}

/// The commands take turns, so that a slow spell of the machine's falls on all of them.
pub fn starting(workdir: &Workdir) {
    prepare(workdir);
    let commands = [
        format!("{RECORD} -- true"),
        format!("{RECORD} --root / -- true"),
        virtme("-- true"),
        format!("{RECORD} --root / -- {PYTHON}"),
        virtme(&format!("-- {PYTHON}")),
    ];
    let mut seconds: [Samples; 5] = Default::default();
    for _ in 0..ROUNDS {
        for (command, seconds) in commands.iter().zip(&mut seconds) {
            seconds.push(workdir.time(command).seconds);
        }
    }
    let [sealed, with_root, peer, python, peers_python] = &seconds;
    print_row("`true` with `--root /`", "s", with_root, "sealed", sealed);
    print_row("`true` with `--root /`", "s", with_root, PEER, peer);
    print_row("`python3 -c pass`", "s", python, PEER, peers_python);
    workdir.shell("rm -r kernel share");
}

pub fn transfers(workdir: &Workdir) {
    prepare(workdir);
    let commands = [format!("{RECORD} --root / --share share -- sh transfer"), virtme("--rwdir share -- sh transfer")];
    let mut rates: [[Samples; 2]; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (command, rates) in commands.iter().zip(&mut rates) {
            let output =
                workdir.shell(&format!("{command}; [ $(stat -c %s share/output) = 200000000 ]; rm share/output"));
            let (_, times) = output.split_once("took ").unwrap();
            for (nanos, rates) in times.split_whitespace().zip(rates) {
                rates.push(MEGABYTES * 1e9 / nanos.parse::<f64>().unwrap());
            }
        }
    }
    let [[reading, writing], [peers_reading, peers_writing]] = &rates;
    print_row("reading 200 MB from a share", "MB/s", reading, PEER, peers_reading);
    print_row("writing 200 MB to a share", "MB/s", writing, PEER, peers_writing);
    workdir.shell("rm -r kernel share");
}
