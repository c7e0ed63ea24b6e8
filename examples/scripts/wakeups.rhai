// How long each task waits for a CPU after it has been woken.
//
//     guestgraph record -k vmlinuz -n '*' --script wakeups.rhai -- sleep 1

let woken = #{};
let tasks = #{};

on_event("sched:sched_wakeup", |e| woken[`${e.fields.pid}`] = e.time_ns);

on_event("sched:sched_switch", |e| {
    let since = woken.remove(`${e.fields.next_pid}`);
    if since == () { return; }
    let name = `${e.fields.next_comm}-${e.fields.next_pid}`;
    let waits = tasks[name] ?? #{ count: 0, total: 0, worst: 0 };
    tasks[name] = #{ count: waits.count + 1, total: waits.total + e.time_ns - since, worst: max(waits.worst, e.time_ns - since) };
});

on_end(|| {
    for name in tasks.keys() {
        let waits = tasks[name];
        print(`${name}: ${waits.count} wake-ups, ${waits.total / waits.count / 1000} us on average, ${waits.worst / 1000} us at worst`);
    }
});
