//! What is inferred about a kernel with no types, and what is read from DWARF, against that kernel's own BTF and symbols.

use std::fs;

use guestgraph_guest::Image;
use guestgraph_guest::btf::Btf;
use guestgraph_guest::testing::inferences;

use crate::harness::Desk;
use crate::kernels::{built, debian, slow_tests};

/// Without these, a kernel would lose its pids, its names, its log, its events or the inline engine.
const NEEDED: [&str; 12] = [
    "current_task",
    "__preempt_count",
    "cpu_number",
    "init_top_pgt",
    "prb",
    "task_struct.pid",
    "task_struct.comm",
    "task_struct.stack",
    "printk_ringbuffer.text_data_ring.data",
    "printk_info.",
    "tracepoint.funcs",
    "pt_regs.",
];

fn image(path: &str) -> Image {
    Image::parse(fs::read(path).unwrap()).unwrap()
}

fn assert_inferences_are_right(image: &Image, types: Option<Btf>) {
    let all = inferences(image, types);
    let wrong = Vec::from_iter(all.iter().filter(|one| one.declared.is_some_and(|declared| declared != one.inferred)));
    assert!(wrong.is_empty(), "{wrong:#x?}");
    let is_checked = |name: &&str| all.iter().any(|one| one.name == *name && one.declared.is_some());
    assert_eq!(Vec::from_iter(NEEDED.into_iter().filter(|name| !is_checked(name))), [""; 0], "{all:#x?}");
}

fn inferences_equal_btf(series: &[&str]) {
    for series in series {
        println!("{series}");
        assert_inferences_are_right(&image(&debian(series)), None);
    }
}

#[test]
fn inferences_equal_the_cloud_kernels_btf() {
    inferences_equal_btf(&["6.1", "6.12"]);
}

fn dwarf_gives_what_btf_gives() {
    let (desk, tree) = (Desk::new(), built("clang"));
    let vmlinux = image(&format!("{tree}/vmlinux"));
    assert_inferences_are_right(&vmlinux, None);
    assert_inferences_are_right(&vmlinux, Some(Btf::from_dwarf(&vmlinux.elf().unwrap()).unwrap()));

    desk.shell(&format!("cp '{tree}/vmlinux' btf; objcopy --rename-section .BTF=.hidden btf dwarf"));
    let [from_btf, from_dwarf] = ["btf", "dwarf"].map(|kernel| {
        let options = "-l do_mkdirat,vfs_mkdir --args --retval --fetch vfs_mkdir:dentry->d_name.len -- mkdir /x";
        desk.record(kernel, options).exits(0);
        desk.dump::<serde_json::Value>("jsonl -g vfs_mkdir").remove(0)
    });
    assert_eq!(from_dwarf["values"]["dentry"], "/x");
    for field in ["/values/mode", "/values/dir/mode", "/values/dentry->d_name.len", "/ret"] {
        assert_eq!(from_dwarf.pointer(field).unwrap(), from_btf.pointer(field).unwrap());
    }
}

slow_tests! {
    inferences_equal_the_btf_of_other_flavours: inferences_equal_btf(&["6.1-generic", "6.1-rt", "6.12-generic", "6.12-rt"]);
    inferences_equal_the_btf_of_other_releases: inferences_equal_btf(&["releases/5.10", "releases/6.18", "releases/newest"]);
    clangs_dwarf_gives_what_its_btf_gives: dwarf_gives_what_btf_gives();
}
