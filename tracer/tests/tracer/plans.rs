//! Mistakes are found before anything boots, and each message names its cause.

use crate::script::{Engine, Start};

fn refusal(start: Start) -> String {
    start.plan().err().expect("the plan is refused").to_string()
}

#[test]
fn unknown_name_gets_a_suggestion_and_the_other_likely_causes() {
    let message = refusal(Start::new(Engine::Traps).roots("jumpre"));
    let start = "no traceable function matches 'jumpre' (did you mean jumper?); it may have been inlined";
    assert!(message.starts_with(start) && message.ends_with("'NAME[MODULE]'"), "{message}");
}

#[test]
fn function_with_no_site_can_be_named_only_with_a_branch_tracer() {
    let mut start = Start::new(Engine::Traps).roots("notrace");
    start.settings.has_guest_branches = true;
    assert!(!start.plan().unwrap().is_focused());
    start.settings.has_guest_branches = false;
    assert!(refusal(start).contains("notrace has no mcount site"));
}

#[test]
fn function_in_init_text_can_be_named_only_while_that_is_there() {
    assert!(Start::new(Engine::Traps).roots("initcall").with_init_text().plan().is_ok());
    assert!(refusal(Start::new(Engine::Traps).roots("initcall")).contains("initcall is in init text"));
}

#[test]
fn filter_that_hides_all_that_it_keeps_is_refused() {
    assert!(refusal(Start::new(Engine::Traps).only("a").hidden("a")).contains("hides every function"));
}

#[test]
fn event_that_the_kernel_cannot_give_is_said_to_be_off() {
    let mut start = Start::new(Engine::Traps).events("sched_switch");
    start.kernel = start.kernel.without_btf();
    let message = refusal(start);
    assert!(message.contains("sched:sched_switch is off") && message.contains("CONFIG_DEBUG_INFO_BTF"), "{message}");
}
