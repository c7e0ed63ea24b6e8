//! "Why does my driver's init fail?"

use guestgraph::graph::Trace;

use crate::graph::{assert_times_nest, named};
use crate::harness::Desk;
use crate::kernels::{assert_healthy, fetch_modules, on_every_kernel};

fn modules_are_named_rightly_as_they_come_fail_and_go(kernel: &str, engine: &str) {
    let desk = Desk::new();
    fetch_modules(&desk, kernel, &["nbd", "dummy", "ifb"]);
    let options = format!(
        "--engine {engine} --retval -g *[nbd],*[dummy],*[ifb],*[absent] --copy nbd.ko --copy dummy.ko --copy ifb.ko"
    );
    // The guest frees a module's init text a little later, and then the next module gets the same addresses.
    let script = "! insmod nbd.ko max_part=-1; for name in dummy ifb dummy; do sleep 1; insmod $name.ko; \
                  ip link set ${name}0 up; grep -F \"[$name]\" /proc/kallsyms; rmmod $name; done";
    let finished = desk.record_script(kernel, &options, script).exits(0).says("'*[absent]' never matched");
    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_times_nest(&calls);
    assert_eq!(info["unmatched"], serde_json::json!(["*[absent]"]));
    assert!(calls.iter().all(|call| !call.open && !call.inferred));

    let by = |caller: &str| {
        let outermost = calls.iter().filter(|call| call.depth == 0 && call.calling_function().contains(caller));
        outermost.map(|call| format!("{}[{}]", call.name, call.module.as_ref().unwrap())).collect::<Vec<_>>()
    };
    let inits = ["nbd_init[nbd]", "dummy_init_module[dummy]", "ifb_init_module[ifb]", "dummy_init_module[dummy]"];
    let mut found = by("do_one_initcall");
    // BusyBox tries a second way when the first has failed.
    found.dedup();
    assert_eq!(found, inits);
    assert_eq!(named(&calls, "nbd_init")[0].ret.as_deref(), Some("-EINVAL"));
    assert_eq!(named(&calls, "ifb_open").len(), 1);

    // The guest's own symbols, while each was loaded.
    let trace = Trace::open(&desk.path("guestgraph.trace")).unwrap();
    let lasting = |name: &str| !name.contains("init") && !name.contains("cleanup");
    let ours =
        trace.symbols().iter().filter(|it| it.module.as_deref().is_some_and(|it| it != "nbd") && lasting(&it.name));
    let mut pages = std::collections::BTreeMap::<u64, Vec<&str>>::new();
    for symbol in ours {
        let module = symbol.module.as_deref().unwrap();
        let line = format!("{:x} t {}\t[{module}]", symbol.address, symbol.name);
        assert!(finished.stdout.contains(&line), "{line}");
        pages.entry(symbol.address >> 12).or_default().push(module);
    }
    assert!(pages.values().any(|modules| modules.contains(&"dummy") && modules.contains(&"ifb")), "{pages:x?}");
}
on_every_kernel!(modules_are_named_rightly_as_they_come_fail_and_go);
