// Counts the system calls that fail, by task, call and error. It needs --retval.
//
//     guestgraph record -k vmlinuz -n '*' --retval --script failed_syscalls.rhai -- ls /absent

let failures = #{};

on_call("__x64_sys_*", |c| {
    if c.error == () { return; }
    let key = `${c.comm}: ${c.name} = ${c.error}`;
    failures[key] = (failures[key] ?? 0) + 1;
});

on_end(|| {
    let keys = failures.keys();
    let counts = failures;
    keys.sort(|a, b| counts[b] - counts[a]);
    for key in keys { print(`${counts[key]} times ${key}`); }
});
