//! The filters that depend on what a call's neighbours are: hard interrupts, and where an error has started.

use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::value::{Signature, Type};
use guestgraph_graph::{
    Ending, Header, Kind, Location, MemoryFile, Nanos, Origin, Record, Selection, Summary, Symbol, TaskId, Writer,
    replay,
};

use crate::Saved;

/// Makes the trace of `script`. Its words are `f(` for an entry, `!f(` for one in an interrupt, `f<g(` for one that returns to `g`,
/// `)` for a return with no result, and `)N` for one with that.
fn trace(script: &str) -> Saved {
    let file = MemoryFile::default();
    let mut writer = Writer::new(file.clone(), &Header::default()).unwrap();
    let mut symbols = std::collections::HashMap::new();
    for (time, word) in (1..).map(Nanos).zip(script.split_whitespace()) {
        let mut symbol = |name: &str| {
            let result = if name.starts_with("void") { Type::Void } else { Type::Signed(4) };
            let signature = Some(Signature { parameters: Vec::new(), result });
            *symbols
                .entry(name.to_owned())
                .or_insert_with(|| writer.define(Symbol { name: name.into(), signature, ..Symbol::default() }))
        };
        let kinds = match word.strip_prefix(')') {
            Some(result) => {
                let result = result.parse().ok().map(|result: i64| Kind::Result(result.cast_unsigned()));
                Vec::from_iter(result.into_iter().chain([Kind::Leave(Ending::Returned)]))
            }
            None => {
                let mut names = word.trim_matches(['!', '(']).split('<').map(&mut symbol);
                let (function, caller) = (names.next().unwrap(), Location { symbol: names.next(), offset: 0 });
                vec![Kind::Enter { function, caller, irq: word.starts_with('!'), origin: Origin::Probe }]
            }
        };
        kinds.into_iter().for_each(|kind| writer.push(Record::new(time, 0, TaskId(1), kind)));
    }
    writer.finish(&Summary::default()).unwrap();
    Saved { bytes: file.to_vec() }
}

/// Returns the functions that are marked as origins.
fn origins(script: &str, error_numbers: &[u16]) -> String {
    let selection = Selection { errors_only: true, error_numbers: error_numbers.into(), ..Selection::default() };
    let mut out = Vec::new();
    replay::write(&trace(script).open(), &selection, replay::Style::default(), &mut out).unwrap();
    let text = String::from_utf8(out).unwrap();
    let marked = text.lines().filter(|line| line.contains("starts here"));
    let name = |line: &str| line.rsplit('|').next().unwrap().trim().split(['(', ' ']).next().unwrap().to_owned();
    Vec::from_iter(marked.map(name)).join(" ")
}

#[test]
fn only_an_error_that_was_passed_up_has_an_origin() {
    for (script, expected) in [
        ("open( lookup( find( )-2 )-2 )-2", "find"),
        ("open( lookup( find( )-2 )-2 create( )0 )3", ""),
        ("open( lookup( find( )-2 )0 check( )-13 )-13", "check"),
        // The caller has turned it into another, or has tried again with success before it failed by itself.
        ("open( find( )-2 )-22", "}"),
        ("open( find( )-2 find( )0 )-2", "}"),
        ("void_entry( __arm64_sys_open( find( )-2 )-2 )", "find"),
        ("void_worker( write( )-5 )", ""),
        // The trace has ended while the error was on its way up, or after it had been handled.
        ("write( copy( )-14 !tick( )0", "copy"),
        ("write( copy( )-14 retry( )0", ""),
    ] {
        assert_eq!(origins(script, &[]), expected, "{script}");
    }
}

#[test]
fn errors_can_be_narrowed_to_some_numbers() {
    let script = "open( find( )-2 )-2 open( check( )-13 )-13 open( copy( )-14 )-14";
    assert_eq!(origins(script, &[13, 14]), "check copy");
    let selection = Selection { errors_only: true, error_numbers: vec![2], ..Selection::default() };
    assert_eq!(trace(script).outline_of(&selection), "open .find");
}

#[test]
fn hard_interrupts_are_hidden_around_a_soft_one_and_inside_it() {
    let saved = trace(
        "read( !irq_enter_rcu<common_interrupt( ) !__common_interrupt<common_interrupt( !nic_irq( ) )
         !irq_exit_rcu( !handle_softirqs( !net_rx_action( !tick<sysvec_apic_timer_interrupt( !update( ) ) !tcp_rcv( ) ) ) !idle_cpu( ) ) )
         !tcp_rcv( )",
    );
    let selection = Selection { no_hard_irqs: true, ..Selection::default() };
    assert_eq!(saved.outline_of(&selection), "read .handle_softirqs ..net_rx_action ...tcp_rcv tcp_rcv");
}

#[test]
fn functions_can_be_chosen_or_hidden_without_their_callees() {
    let saved = trace("read( lock( spin( ) ) copy( lock( ) ) )");
    let [only, hidden] =
        [["read", "l*"].as_slice(), &["lock"]].map(|texts| Vec::from_iter(texts.iter().map(|text| Pattern::new(text))));
    assert_eq!(saved.outline_of(&Selection { only, ..Selection::default() }), "read .lock .lock");
    assert_eq!(saved.outline_of(&Selection { hidden, ..Selection::default() }), "read .spin .copy");
}
