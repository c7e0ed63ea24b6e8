//! Arguments and return values, with `--args`, `--retval` and `--errors`.

use serde_json::{Value, json};

use crate::graph::{Call, named};
use crate::harness::{Desk, THUNKS, run};
use crate::kernels::{ENGINES, debian};

fn arguments(call: &Call) -> String {
    let all = call.args.iter().flatten().map(|(name, value)| format!("{name}={value}"));
    Vec::from_iter(all).join(" ")
}

#[test]
fn builtin_kernels_values_are_those_of_its_source() {
    let desk = Desk::new();
    for engine in ENGINES {
        desk.record("builtin:pattern", &format!("--engine {engine} --args --retval -g scenario_pattern")).exits(0);
        let calls = desk.calls();
        let shown =
            |name| Vec::from_iter(named(&calls, name).iter().map(|call| (arguments(call), call.ret.as_deref())));
        assert_eq!(shown("square"), [("value=2".into(), Some("4"))]);
        // One return ends the whole chain of tail calls.
        assert_eq!(shown("is_odd"), [("value=2".into(), Some("false")), ("value=0".into(), Some("false"))]);
        assert_eq!(shown("move_disc"), [1, 2, 1].map(|disc| (format!("disc={disc}"), None)));
        assert!(desk.run("replay").stdout.contains("square(value=2); /* = 4 */"));
    }
}

#[test]
fn arguments_are_found_where_the_compiler_put_them() {
    let desk = Desk::new();
    desk.build_variant("kernel", "by_value", THUNKS);
    for engine in ENGINES {
        desk.record("kernel", &format!("--engine {engine} --append scenario=variant --args -l takes_*,returns_*"))
            .exits(0);
        let replay = desk.run("replay").exits(0).stdout;
        for call in [
            "takes_pair(before=1, pair={0x2, 0x3}, after=4)",
            "takes_triple(before=1, triple={0x2, 0x3, 0x4}, after=5)",
            "takes_unaligned(unaligned={0x201, 0x0}, after=3)",
            "takes_late_pair(a=5, b=6, c=7, d=8, e=9, pair={0x2, 0x3}, after=10, last=11)",
            "takes_huge(huge=?, after=1)",
            "takes_more(count=1, ...=?)",
            "returns_triple(only=7)",
        ] {
            assert!(replay.contains(call), "{call} {replay}");
        }
    }
}

#[test]
fn without_types_values_are_shown_as_registers() {
    let desk = Desk::new();
    desk.build_kernel("kernel", "-pg -mfentry -mrecord-mcount");
    desk.record("kernel", "--append scenario=pattern --args --retval -l square").exits(0);
    let call = &desk.calls()[0];
    assert!(arguments(call).contains("di=0x2"), "{call:?}");
    assert_eq!((call.args.as_ref().unwrap().len(), call.ret.as_deref()), (6, Some("0x4")));
    desk.run("replay --errors").exits(0).says("that takes a kernel with BTF");
    desk.record("builtin", "").exits(0);
    desk.run("replay --errors").exits(2).says("record with --retval");
}

fn linux_values_are_typed(series: &str, engine: &str) {
    let desk = Desk::new();
    let options =
        format!("--engine {engine} --args --retval -g __x64_sys_mkdir,__x64_sys_mount,__x64_sys_clock_nanosleep");
    desk.record_script(
        &debian(series),
        &options,
        "umask 0; mkdir /x; ! mkdir /absent/x; sleep 0.01; ! mount -t tmpfs -o size=lots none /tmp",
    )
    .exits(0);
    let calls = desk.calls();
    let results = |name| Vec::from_iter(named(&calls, name).iter().map(|call| call.ret.as_deref()));
    assert_eq!(results("do_mkdirat"), [Some("0"), Some("-ENOENT")]);
    assert!(results("filename_create")[0].unwrap().starts_with("0xff"));
    assert_eq!(results("filename_create")[1], Some("-ENOENT"), "an error pointer");
    assert_eq!(results("putname")[0], None);
    assert!(arguments(named(&calls, "__check_object_size")[0]).ends_with("to_user=false"));
    let first = arguments(named(&calls, "do_mkdirat")[0]);
    assert!(first.starts_with("dfd=-100 mode=511 name=0xff"), "{first}");
    assert!(arguments(named(&calls, "hrtimer_nanosleep")[0]).contains("mode=HRTIMER_MODE_REL rqtp=10000000"));

    let text = desk.run("replay --errors -g filename_create --no-irqs").exits(0).stdout;
    assert!(text.matches("filename_create(").count() == 1 && !text.contains("kmem_cache"), "{text}");
    let origins = Vec::from_iter(text.lines().filter(|line| line.contains("<== -ENOENT starts here")));
    assert!(origins.len() == 1 && origins[0].contains("step_into("), "{text}");

    // `mount` logs why it failed, and some of printk's own calls return the same error. They are not its origin.
    let text = desk.run("replay --errors -g __x64_sys_mount --no-irqs").exits(0).stdout;
    let depth = |line: &str| line.rsplit_once('|').map(|(_, call)| call.len() - call.trim_start().len());
    let origins = Vec::from_iter(text.lines().filter(|line| line.contains("starts here")).map(depth));
    assert_eq!(origins, [depth(text.lines().rfind(|line| line.contains("shmem_parse_one(")).unwrap())], "{text}");
}

/// The module's own BTF has `struct loop_device` and the names of its functions' parameters, and its file has its variables.
fn modules_values_are_typed(series: &str, engine: &str) {
    let (desk, kernel) = (Desk::new(), debian(series));
    let number = "((struct loop_device *)disk->private_data)->lo_number";
    let mut recorder =
        desk.recorder(&kernel, &format!("--engine {engine} --args -g lo_free_disk[loop] -e kmem:kmalloc"));
    recorder.args(["--fetch", &format!("lo_free_disk[loop]: {number}, max_loop")]);
    run(recorder.args(["--", "sh", "-ec", "modprobe loop max_loop=2; rmmod loop"])).exits(0);
    let lines = desk.dump::<Value>("jsonl");
    let values = lines.iter().filter(|call| call["fn"] == "lo_free_disk").map(|call| call["values"].clone());
    let expected = (0..2).map(|index| json!({"disk": format!("loop{index}"), number: index, "max_loop": 2}));
    assert_eq!(Vec::from_iter(values), Vec::from_iter(expected));
    assert!(desk.run("replay").exits(0).stdout.contains(" gfp_flags=GFP_KERNEL|__GFP_ZERO "));

    let mut recorder = desk.recorder(&kernel, "--fetch");
    run(recorder.arg(format!("lo_free_disk[loop]:{number}r")).args(["--", "true"]))
        .exits(2)
        .says("did you mean lo_number?");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn modules_values_are_typed_under_both_engines() {
    modules_values_are_typed("6.1", "breakpoint");
    modules_values_are_typed("6.12", "inline");
}

#[test]
fn linux_6_1_values_are_typed() {
    linux_values_are_typed("6.1", "breakpoint");
}

#[test]
fn linux_6_12_values_are_typed() {
    linux_values_are_typed("6.12", "inline");
}
