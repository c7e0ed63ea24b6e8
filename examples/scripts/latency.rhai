// A histogram of how long each outermost call took, for each function.
//
//     guestgraph record -k vmlinuz -g vfs_read --script latency.rhai -- cat /etc/passwd

let histograms = #{};

on_call(|c| {
    if c.depth > 0 || !c.returned { return; }
    if c.name !in histograms { histograms[c.name] = []; }
    let bucket = 0;
    while c.dur_ns >> (bucket + 1) > 0 { bucket += 1; }
    histograms[c.name].pad(bucket + 1, 0);
    histograms[c.name][bucket] += 1;
});

fn right(value, width) {
    let text = "";
    text.pad(width - `${value}`.len(), " ");
    text + value
}

on_end(|| {
    for name in histograms.keys() {
        let counts = histograms[name];
        let most = counts.reduce(|most, count| max(most, count), 1);
        print(`${name}: ${counts.reduce(|sum, count| sum + count, 0)} calls`);
        for bucket in counts.index_of(|count| count > 0)..counts.len() {
            let bar = "";
            bar.pad((40 * counts[bucket] + most - 1) / most, "#");
            print(`${right(if bucket > 0 { 1 << bucket } else { 0 }, 12)} ns and up ${right(counts[bucket], 8)} ${bar}`);
        }
    }
});
