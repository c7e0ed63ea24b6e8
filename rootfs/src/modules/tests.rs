//! Finds modules in each kind of directory. The modules are object files that hold only their `.modinfo`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Error, Modules, boot_parameters};

const RELEASE: &str = "0.0.0-test";

struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name.replace("RELEASE", RELEASE))
    }

    fn write(&self, name: &str, contents: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// Makes a module with these fields, and compresses it if its name says so.
    fn module(&self, name: &str, fields: &[&str]) {
        let strings: String = fields.iter().map(|field| format!(".asciz \"{field}\"\n")).collect();
        self.write(name, &format!(".section .modinfo\n{strings}.asciz \"vermagic={RELEASE} SMP\"\n"));
        let finish = if name.ends_with(".gz") { "gzip <$1.o >$1; rm $1.o" } else { "mv $1.o $1" };
        let script = format!("gcc -c -x assembler $1 -o $1.o; {finish}");
        assert!(Command::new("sh").args(["-ec", &script, "sh"]).arg(self.path(name)).status().unwrap().success());
    }

    /// Makes an unpacked package that has `ext4` built in, and no index.
    fn package() -> Self {
        let site = Self::new();
        site.write("usr/lib/modules/RELEASE/modules.builtin", "kernel/fs/ext4/ext4.ko\n");
        site.module("usr/lib/modules/RELEASE/kernel/virtio-blk.ko.gz", &["depends=virtio", "alias=virtio:d0[1-3]v*"]);
        site.module("usr/lib/modules/RELEASE/kernel/virtio.ko", &["depends="]);
        site.module("usr/lib/modules/RELEASE/kernel/xfs.ko", &["alias=fs-xfs", "softdep=pre: crc absent post: virtio"]);
        site.module("usr/lib/modules/RELEASE/kernel/crc32.ko", &["alias=crc"]);
        site
    }

    fn modules(&self, kernel: &str) -> Modules {
        Modules::of(&self.path(kernel), RELEASE).unwrap()
    }
}

fn probed(modules: &Modules, name: &str) -> Option<Vec<String>> {
    Some(modules.to_probe(name).ok()?.into_iter().map(|(name, _)| name).collect())
}

#[test]
fn each_module_that_is_not_built_in_is_loaded_once_after_its_dependencies() {
    let site = Site::package();
    for kernel in ["boot/vmlinuz", "vmlinuz", "usr/lib/modules/RELEASE/vmlinuz"] {
        let loaded = site.modules(kernel).in_load_order(&["ext4", "virtio_blk", "virtio-blk"]).unwrap();
        assert_eq!(loaded.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["virtio", "virtio_blk"]);
        assert!(loaded[1].1.starts_with(b"\x7fELF"));
    }
}

#[test]
fn a_missing_module_differs_from_a_missing_directory() {
    let site = Site::package();
    assert!(matches!(site.modules("vmlinuz").in_load_order(&["kvm"]), Err(Error::Missing(name)) if name == "kvm"));
    assert!(matches!(Modules::of(&site.path("vmlinuz"), "0.0.0-other"), Err(Error::NotInstalled(_))));
}

#[test]
fn aliases_come_from_the_modules_or_from_depmods_index() {
    let site = Site::package();
    let modules = site.modules("vmlinuz");
    assert_eq!(probed(&modules, "fs-xfs").unwrap(), ["crc32", "xfs"]);
    assert_eq!(probed(&modules, "virtio:d02v1af4").unwrap(), ["virtio", "virtio_blk"]);
    assert!(probed(&modules, "ext4").unwrap().is_empty());
    for name in ["virtio:d04v1af4", "fs-xfs2", "", "../kernel/xfs"] {
        assert_eq!(probed(&modules, name), None, "{name}");
    }
    site.write(
        "usr/lib/modules/RELEASE/modules.alias",
        "# A comment.\nalias from-index virtio\nalias from-index gone\n",
    );
    assert_eq!(probed(&site.modules("vmlinuz"), "from_index").unwrap(), ["virtio"]);
}

#[test]
fn cached_aliases_are_used_only_while_they_are_whole_and_the_modules_are_the_same() {
    let site = Site::package();
    let cache = site.path("cache/aliases");
    let has = |alias| {
        let mut modules = site.modules("vmlinuz");
        modules.cache_aliases_in(&cache);
        probed(&modules, alias).is_some()
    };
    assert!(has("fs-xfs"));
    let forged = fs::read_to_string(&cache).unwrap().replace("fs-xfs", "cached");
    fs::write(&cache, &forged).unwrap();
    assert!(has("cached"));
    fs::write(&cache, &forged[..forged.len() - 2]).unwrap();
    assert!(!has("cached"));
    fs::write(&cache, &forged).unwrap();
    site.module("usr/lib/modules/RELEASE/kernel/new.ko", &["alias=fresh"]);
    assert!(has("fresh") && !has("cached"));
}

#[test]
fn build_tree_has_only_the_modules_of_its_present_configuration() {
    let site = Site::new();
    site.write("include/config/kernel.release", &format!("{RELEASE}\n"));
    site.write("modules.order", "drivers/new.o\ndrivers/old.ko\ndrivers/unbuilt.o\n");
    for name in ["new", "old", "stale"] {
        site.module(&format!("drivers/{name}.ko"), &[]);
    }
    for kernel in ["vmlinux", "arch/x86/boot/bzImage"] {
        let modules = site.modules(kernel);
        assert_eq!(
            ["new", "old", "stale", "unbuilt"].map(|name| modules.is_loadable(name)),
            [true, true, false, false]
        );
    }
}

#[test]
fn named_directory_can_be_at_any_level_and_its_modules_win() {
    let site = Site::package();
    for directory in ["", "usr", "usr/lib/modules", "usr/lib/modules/RELEASE", "usr/lib/modules/RELEASE/kernel"] {
        let mut modules = Modules::default();
        modules.add_directory(&site.path(directory), RELEASE).unwrap();
        assert!(modules.is_loadable("xfs"), "{directory}");
    }
    site.module("mine/xfs.ko", &[]);
    site.write("mine/xfs.ko.cmd", "");
    let mut modules = site.modules("vmlinuz");
    modules.add_directory(&site.path("mine"), RELEASE).unwrap();
    assert_eq!(probed(&modules, "xfs").unwrap(), ["xfs"]);

    let mut refusal = |directory: &Path, release| modules.add_directory(directory, release).unwrap_err().to_string();
    assert!(refusal(&site.path("mine"), "1.0").ends_with("holds no modules for 1.0, only for 0.0.0-test"));
    assert!(refusal(&site.path("absent"), RELEASE).starts_with("cannot read"));
    site.write("empty/file", "");
    assert!(refusal(&site.path("empty"), RELEASE).ends_with("holds no modules for 0.0.0-test"));
}

#[test]
fn module_gets_its_own_parameters_from_the_kernels_command_line() {
    let cmdline = r#"quiet virtio-blk.a=1 virtio.b=2 virtio_blk.dyndbg="file x.c +p""#;
    assert_eq!(boot_parameters(cmdline, "virtio_blk"), r#"a=1 dyndbg="file x.c +p""#);
}
