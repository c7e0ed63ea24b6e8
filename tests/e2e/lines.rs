//! Compares source lines with those that binutils' `addr2line` finds, and returns with the source itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::Value;

use crate::harness::{Desk, THUNKS, run, source};
use crate::kernels::{ENGINES, built, cached, debian};
use crate::viewer::Viewer;

const RETURNS: &str = "tests/e2e/programs/returns.c";
const WORKLOAD: &str =
    "mkdir /x; ! mkdir /x; ! rmdir /; ! mv /x /x/y; echo >/x/f; ! mount -t tmpfs -o size=lots none /x";

fn build_returns(desk: &Desk, name: &str, flags: &str) {
    desk.build_around_kernel(name, "returns.c", &format!("{THUNKS} -g {flags}"));
}

/// Returns each of a site's lines as `FILE:LINE`, innermost first.
fn chain(site: &Value) -> Vec<String> {
    let outer = site["inlined_at"].as_array().into_iter().flatten();
    [site].into_iter().chain(outer).map(|line| format!("{}:{}", line["file"].as_str().unwrap(), line["line"])).collect()
}

/// Checks `sites` against `addr2line -i` on `file`, and returns how many it has checked. Each is at a function plus an offset,
/// less `before`.
fn check_against_addr2line(desk: &Desk, file: &str, sites: &BTreeMap<String, Value>, before: u64) -> usize {
    let mut addresses = BTreeMap::<String, Vec<u64>>::new();
    for line in
        desk.shell(&format!("objdump -t '{file}' | awk 'NF > 3 && $(NF-2) == \".text\" {{ print $1, $NF }}'")).lines()
    {
        let (address, name) = line.split_once(' ').unwrap();
        addresses.entry(name.into()).or_default().push(u64::from_str_radix(address, 16).unwrap());
    }
    let locate = |place: &str| {
        let (name, offset) = place.split_once("+0x")?;
        let &[start] = &addresses.get(name)?[..] else { return None };
        Some(format!("{:#x}\n", start + u64::from_str_radix(offset, 16).unwrap() - before))
    };
    let (located, input): (Vec<_>, String) = sites.iter().filter_map(|site| Some((site, locate(site.0)?))).unzip();
    desk.write("addresses", input);
    let section = if file.ends_with(".ko") { "-j .text" } else { "" };
    let answers = desk.shell(&format!("addr2line -ai {section} -e '{file}' <addresses"));
    let answers = Vec::from_iter(answers.lines());
    let answers = Vec::from_iter(answers.split(|line| line.starts_with("0x")).skip(1));
    assert_eq!(answers.len(), located.len());

    let mut differences = Vec::new();
    for ((place, site), theirs) in located.iter().zip(answers) {
        // Ours have neither the top of the tree nor any `..` in their paths.
        let tail = |line: &str| line.split(" (discriminator").next().unwrap().rsplit('/').next().unwrap().to_owned();
        let theirs = Vec::from_iter(theirs.iter().filter(|line| !line.ends_with(":?")).map(|line| tail(line)));
        let ours = if site.is_null() { Vec::new() } else { chain(site) };
        if Vec::from_iter(ours.iter().map(|line| tail(line))) != theirs {
            differences.push(format!("{place}: {ours:?} and {theirs:?}"));
        }
    }
    assert!(differences.is_empty(), "{} of {} differ: {differences:#?}", differences.len(), located.len());
    located.len()
}

fn call_sites(calls: &[Value]) -> BTreeMap<String, Value> {
    calls.iter().map(|call| (call["caller"].as_str().unwrap().into(), call["call_site"].clone())).collect()
}

/// Returns, for each call of `function` in order, whether its line is certain. It must be the one that the source marks.
fn check_returns(calls: &[Value], function: &str) -> String {
    let text = fs::read_to_string(source(RETURNS)).unwrap();
    let mut marked = BTreeMap::new();
    for (number, line) in (1..).zip(text.lines()) {
        let keys = line.split_once(&format!("/* {function} ")).map_or("", |(_, keys)| keys.trim_end_matches(" */"));
        marked.extend(keys.split_whitespace().map(|key| (key, number)));
    }
    let calls = Vec::from_iter(calls.iter().filter(|call| call["fn"] == function));
    assert_eq!(calls.len(), marked.len());
    let judge = |(call, (key, line)): (&&Value, (&str, u64))| {
        let site = &call["return_site"];
        assert!(site["file"].as_str().unwrap().ends_with(RETURNS), "{site}");
        assert_eq!(site["line"], line, "{function}({key}): {site}");
        if site["certain"] == true { 'y' } else { 'n' }
    };
    calls.iter().zip(marked).map(judge).collect()
}

#[test]
fn each_return_is_the_one_that_the_source_takes() {
    let desk = Desk::new();
    build_returns(&desk, "kernel", "");
    for options in ENGINES.map(|engine| format!("--engine {engine}")).iter().chain([&"--branches step".into()]) {
        desk.record("kernel", &format!("{options} --append scenario=returns --retval -g scenario_returns")).exits(126);
        let calls = desk.dump::<Value>("jsonl");
        assert!(check_against_addr2line(&desk, "kernel", &call_sites(&calls), 1) >= 4);
        // No instruction has the line of `return error`, and only one of the two `return -22` has any.
        assert_eq!(check_returns(&calls, "parse").matches('n').count(), 2, "{options}");
        check_returns(&calls, "lookup");
        assert_eq!(check_returns(&calls, "release"), "yyyy");
    }
    let ends = desk.dump::<Value>("branches").into_iter().flat_map(|branch| {
        ["from", "to"]
            .map(|end| Some((branch[format!("{end}_sym")].as_str()?.into(), branch[format!("{end}_site")].clone())))
    });
    assert!(check_against_addr2line(&desk, "kernel", &ends.flatten().collect(), 0) > 20);

    // The trace needs the kernel no more.
    fs::remove_file(desk.path("kernel")).unwrap();
    // The scenario ignores each result, so an error is passed up only as far as `parse`.
    assert!(!desk.run("replay --errors --lines").exits(0).stdout.contains("starts here"));
    let text = desk.run("replay --errors --lines -g parse").exits(0).stdout;
    for part in [
        "returns.c:30 in /",
        "returns.c:30: return -34; /* parse 5 */",
        "returns.c:16: return -2;",
        "returns at probably ",
    ] {
        assert!(text.contains(part), "{part}\n{text}");
    }
    let mut viewer = Viewer::start(&desk, "");
    viewer.press("/lookup\r", "lookup = -ENOENT", &["returns at", "16  return -2;"]);
    let stacks = desk.run("stacks").exits(0).stdout;
    assert!(
        stacks.lines().any(|line| line.contains("panic <-scenario_returns+") && line.ends_with("returns.c:65")),
        "{stacks}"
    );
    assert!(desk.run("replay --last-branches 100").exits(0).stdout.contains("returns.c:65) -> panic+0x0 ("));
}

#[test]
fn pattern_names_a_source_file() {
    let desk = Desk::new();
    build_returns(&desk, "kernel", "");
    let own = BTreeSet::from(["lookup", "parse", "release", "scenario_returns"]);
    assert_eq!(BTreeSet::from_iter(desk.run("list -k kernel @returns.c").exits(0).stdout.lines()), own);
    let names = |words| {
        BTreeSet::from_iter(desk.dump::<Value>(words).iter().map(|call| call["fn"].as_str().unwrap().to_owned()))
    };
    desk.record("kernel", "--append scenario=returns -l @e2e/programs/*").exits(126);
    assert!(names("jsonl").iter().eq(&own));
    desk.record("kernel", "--append scenario=returns").exits(126);
    assert!(names("jsonl").len() > own.len() && names("jsonl -g @returns.c").contains("parse"));

    desk.record("kernel", "-l @shed.c").exits(2).says("did you mean sched.c?");
    desk.record("builtin", "-l @sched.c").exits(2).says("only with the kernel's DWARF; give --debug-info");
    desk.record("kernel", "--append scenario=returns --no-lines").exits(126);
    desk.run("replay --lines").exits(0).says("has no source lines");
    desk.run("replay -g @returns.c").exits(2).says("recorded without DWARF");
}

#[test]
fn dwarf_is_found_by_build_id_and_refused_if_it_is_from_another_build() {
    let desk = Desk::new();
    build_returns(&desk, "kernel", "");
    // The built-in kernel's linker script discards notes.
    for (name, id) in [("whole", 0xabcd_ef01_u32), ("other", 0x1234_5678)] {
        desk.write("note", [&b"\x04\0\0\0\x04\0\0\0\x03\0\0\0GNU\0"[..], &id.to_be_bytes()].concat());
        desk.shell(&format!("objcopy --add-section .note.gnu.build-id=note kernel {name}"));
    }
    desk.shell(
        "mkdir -p package/boot package/usr/lib/debug/.build-id/ab; strip -g -o package/boot/kernel whole
         objcopy --only-keep-debug --compress-debug-sections whole debug",
    );
    let has_lines = |options: &str| {
        desk.record("package/boot/kernel", &format!("--append scenario=returns -l parse {options}")).exits(126);
        desk.dump::<Value>("jsonl")[0]["return_site"]["line"] == 40
    };
    assert!(!has_lines("") && has_lines("--debug-info debug"));
    desk.shell("cp other package/usr/lib/debug/.build-id/ab/cdef01.debug");
    assert!(!has_lines(""));
    desk.shell("cp debug package/usr/lib/debug/.build-id/ab/cdef01.debug");
    assert!(has_lines(""));

    let mistakes = [
        ("other", "it has build id 12345678, and the kernel has build id abcdef01"),
        ("package/boot/kernel", "it has no DWARF"),
        ("absent", "No such file"),
        ("note", "not an ELF file"),
    ];
    for (file, message) in mistakes {
        desk.record("package/boot/kernel", &format!("--debug-info {file}")).exits(2).says(message);
    }
    desk.record("package/boot/kernel", "--debug-info debug -o debug").exits(2).says("would overwrite");
}

/// Of the different lines that calls with a result are said to have certainly returned at, returns how many have a `return` in
/// the source, and how many there are. Tail calls are left out, since their line is that of the call.
fn count_real_returns(calls: &[Value], tree: &str) -> (usize, usize) {
    let mut lines = BTreeSet::new();
    for (index, call) in calls.iter().enumerate().filter(|(_, call)| call["return_site"]["certain"] == true) {
        let mut inside = calls[index + 1..].iter().take_while(|next| next["depth"].as_u64() > call["depth"].as_u64());
        if !call["ret"].is_null()
            && !call["fn"].as_str().unwrap().contains('.')
            && inside.all(|next| next["caller"] != call["caller"])
        {
            lines
                .insert((call["return_site"]["file"].as_str().unwrap(), call["return_site"]["line"].as_u64().unwrap()));
        }
    }
    let has_return = |&&(file, line): &&(&str, u64)| {
        let text = fs::read_to_string(format!("{tree}/{file}")).unwrap_or_default();
        // A statement can take several lines, and a macro can define a whole function.
        let before = Vec::from_iter(text.lines().take(line as usize)).join("\n");
        let statement = before.trim_end().trim_end_matches(';').rsplit([';', '{', '}']).next().unwrap();
        statement.contains("return") || before.lines().last().is_some_and(|line| line.starts_with(char::is_uppercase))
    };
    (lines.iter().filter(has_return).count(), lines.len())
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn own_kernels_lines_equal_addr2lines() {
    let (desk, tree) = (Desk::new(), built("dwarf"));
    // These have about 900 call sites, whether or not an interrupt comes inside one of them.
    let options = "-g __x64_sys_mkdir,__x64_sys_rmdir,__x64_sys_rename,__x64_sys_mount,__x64_sys_execve --retval";
    desk.record_script(&format!("{tree}/arch/x86/boot/bzImage"), options, WORKLOAD).exits(0);
    let calls = desk.dump::<Value>("jsonl");
    let count = check_against_addr2line(&desk, &format!("{tree}/vmlinux"), &call_sites(&calls), 1);
    println!("{count} call sites are equal");
    assert!(count > 300);
    assert!(desk.run("replay --lines -g do_mkdirat").exits(0).stdout.contains("/* from fs/namei.c:"));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn debians_lines_equal_addr2lines_and_its_returns_are_in_its_source() {
    let (desk, kernel, package) = (Desk::new(), debian("6.12"), cached("debug-6.12"));
    let options = format!("--debug-info {package} --retval");
    // BusyBox's shell would run its own modprobe.
    let record =
        |options: &str, script: &str| run(desk.recorder(&kernel, options).args(["--", "sh", "-ec", script])).exits(0);
    record(&options, &format!("{WORKLOAD}; modprobe dummy"));
    let calls = desk.dump::<Value>("jsonl");
    let sites = call_sites(&calls);
    let [in_kernel, in_module] = ["vmlinux-*", "dummy.ko"].map(|name| {
        let file = desk.shell(&format!("find '{package}' -type f -name '{name}'"));
        check_against_addr2line(&desk, file.trim(), &sites, 1)
    });
    // The source package is of the same release as the kernel.
    let tree = built("dwarf");
    let (real, certain) = count_real_returns(&calls, &tree);
    println!(
        "{in_kernel} call sites are equal, and {in_module} in a module; {real} of {certain} certain returns are returns"
    );
    assert!(in_kernel > 3000 && in_module > 0 && certain > 300 && real * 100 >= certain * 97);
    let text = desk.run(&format!("replay --errors --lines --source {tree} -g __x64_sys_mount")).exits(0).stdout;
    assert!(text.contains(r#": return invalfc(fc, "Bad value for '%s'", param->key); */"#), "{text}");

    let options = format!("--debug-info {package} -l @drivers/net/dummy.c,@fs/namei.c");
    record(&options, "modprobe dummy numdummies=1");
    let calls = desk.calls();
    assert!(["dummy_setup", "do_filp_open"].iter().all(|name| calls.iter().any(|call| call.name == *name)));
    assert!(calls.iter().all(|call| call.name != "vfs_open"));
}
