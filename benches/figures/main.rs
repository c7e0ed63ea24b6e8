//! The figures in docs/performance.md. `scripts/bench [PART..]` runs this; it prints one row of a table for each.

mod guests;
mod measure;
mod views;

use measure::Desk;

type Part = (&'static str, fn(&Desk));

const PARTS: [Part; 6] = [
    ("overhead", guests::overhead),
    ("views", views::against_uftrace),
    ("hit", guests::breakpoint_hit),
    ("rebuild", views::rebuild),
    ("bochs", guests::in_bochs),
    ("idle", guests::never_called),
];

fn main() {
    let words: Vec<String> = std::env::args().skip(1).collect();
    if let [verb, calls] = &words[..]
        && verb == views::BUILD
    {
        return views::build(calls.parse().unwrap());
    } else if !words.contains(&"--bench".into()) {
        return;
    }
    let wanted = Vec::from_iter(words.iter().filter(|word| *word != "--bench"));
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|word| names.contains(&word.as_str())), "the parts are {names:?}");
    println!("| Measure | Median (range) | Against | Ratio |\n|---|---|---|---|");
    let desk = Desk::new();
    PARTS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name)).for_each(|it| it.1(&desk));
}
