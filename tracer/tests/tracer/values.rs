//! A call's values are what the script has put in memory at the moment of the call.

use guestgraph_guest::testing::sample;
use guestgraph_tracer::RequestCheck;
use guestgraph_values::{MAX_FILE_NAME_LEN, Request, Scope};
use serde_json::{Value, json};

use crate::script::{ENGINES, Engine, Guest, Start};

const FIRST: u64 = 0xffff_8880_5000_0000;
/// This one straddles two pages.
const SECOND: u64 = FIRST + 0xffe;
const STRING: u64 = 0x7f00_0000_0000;
const UNMAPPED: u64 = 0x7f00_0010_0000;

fn write_samples(guest: &Guest) {
    let mut memory = guest.memory();
    for (address, count, next) in [(FIRST, -7, SECOND), (SECOND, 0x1234_5678, 0)] {
        memory.write(address, &[0; sample::SIZE as usize]);
        memory.write_u32(address + sample::COUNT, i32::cast_unsigned(count));
        memory.write_word(address + sample::NEXT, next);
    }
    memory.write_u32(FIRST + sample::BITS, 0b11_1011);
    (0..4).for_each(|index| memory.write_u32(FIRST + sample::ITEMS + 4 * index, 10 + index as u32));
    memory.write(FIRST + sample::LABEL, b"twelve bytes");
    memory.write_u32(FIRST + sample::COLOUR, 1);
    memory.write_word(FIRST + sample::NAME, STRING);
    memory.write(STRING, b"say \"hi\"\n\0");
}

/// Calls `inspect`, which returns the second sample, and then overwrites all that it was given.
fn inspect(start: Start, arguments: [u64; 3]) -> crate::script::Recorded {
    let mut guest = start.boot();
    write_samples(&guest);
    guest.arguments[..3].copy_from_slice(&arguments);
    guest.result = SECOND;
    guest.leaf("inspect");
    guest.memory().write(FIRST, &[0xff; 0x2000]);
    guest.memory().write(STRING, b"later\0");
    guest.finish()
}

#[test]
fn expression_reads_what_c_would() {
    let cases = [
        ("sample->count", json!(-7)),
        ("arg1->next->count", json!(0x1234_5678)),
        ("(*sample).is_ready", json!(1)),
        ("sample->delta", json!(-3)),
        ("sample->items[3]", json!(13)),
        ("sample->items", json!([10, 11, 12, 13])),
        ("sample->label", json!("twelve bytes")),
        ("sample->name", json!("say \"hi\"\n")),
        ("name[1]", json!(b'a')),
        ("sample->next", json!(SECOND)),
        ("&sample->next", json!(FIRST + sample::NEXT)),
        ("(unsigned char)sample->count", json!(249)),
        ("*(short *)sample->next", json!(0x5678)),
        ("((struct sample *)arg1)[0].items[1]", json!(11)),
        ("current->comm", json!("sh")),
        ("retval->count", json!(0x1234_5678)),
        ("sample->next->next->count", Value::Null),
        ("*(int *)0x7f0000100000", Value::Null),
    ];
    let request = format!("inspect:{}", cases.each_ref().map(|(text, _)| *text).join(","));
    for engine in ENGINES {
        let values = inspect(Start::new(engine).fetch(&request), [FIRST, STRING, 1]).json_values();
        for (text, expected) in &cases {
            assert_eq!(values[0].get(text), Some(expected), "{engine:?}: {text}");
        }
    }
}

#[test]
fn replay_shows_strings_and_names_and_marks_what_it_could_not_read() {
    let line = |name: u64| {
        let start =
            Start::new(Engine::Inline).with_arguments().fetch("inspect:sample->colour,sample->next->next->count");
        inspect(start, [FIRST, name, 0]).replay().concat().replace(&format!("{FIRST:#x}"), "FIRST")
    };
    let rest = "colour=RED, sample->colour=GREEN, sample->next->next->count=?);";
    assert_eq!(line(STRING), format!(r#"inspect(sample=FIRST, name="say \"hi\"\n", {rest}"#));
    assert_eq!(line(0), format!("inspect(sample=FIRST, name=NULL, {rest}"));
    assert_eq!(line(UNMAPPED), format!("inspect(sample=FIRST, name=0x7f0000100000 <unreadable>, {rest}"));
}

#[test]
fn string_is_cut_at_its_limit_and_at_the_end_of_what_is_mapped() {
    for (start, len) in [(0, MAX_FILE_NAME_LEN as usize), (0x2000 - 5, 5)] {
        let mut guest = Start::new(Engine::Traps).with_arguments().boot();
        guest.memory().write(STRING, &[b'x'; 0x2000]);
        guest.arguments[1] = STRING + start;
        guest.leaf("inspect");
        let recorded = guest.finish();
        assert_eq!(recorded.json_values()[0]["name"], "x".repeat(len));
        assert_eq!(recorded.column("cut"), ["[name]"]);
    }
}

#[test]
fn system_call_is_shown_as_strace_shows_it_even_if_its_string_is_mapped_only_once_it_has_begun() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).with_arguments().boot();
        guest.mkdir(&[STRING, 0o700], -2, |guest| guest.memory().write(STRING, b"/no/x\0"));
        let line = guest.finish().replay().concat();
        assert!(line.ends_with(r#"/* mkdir("/no/x", 0700) = -ENOENT */"#), "{engine:?}: {line}");
    }
}

#[test]
fn mistake_is_reported_with_what_does_exist() {
    let kernel = Start::new(Engine::Traps).kernel.build();
    let types = kernel.type_index();
    let scope = Scope { kernel: &kernel, types: types.as_ref(), module_variables: None };
    let mistake = |expression: &str| {
        let request = Request::parse(&format!("inspect:{expression}"))?;
        let mut check = RequestCheck::new(&request);
        check.try_functions(
            &scope,
            scope.types,
            kernel.functions(),
            kernel.sites().iter().map(|site| site.function),
            None,
        );
        check.finish()
    };
    let cases = [
        (
            "sample->cuont",
            "(did you mean count?); its members are count, is_ready, delta, items, label, colour, name, next",
        ),
        ("smaple", "(did you mean sample?); its parameters are sample, name, colour"),
        ("sample->items[4]", "items has 4 elements"),
        ("*colour", "colour is enum colour, which is no pointer"),
        ("&sample->delta", "delta has no address"),
        ("((struct nothing *)arg1)->x", "struct nothing"),
        ("sample->", "member"),
        ("sample->count + 1", "'+ 1' cannot follow there"),
    ];
    for (expression, expected) in cases {
        let message = mistake(expression).unwrap_err();
        assert!(message.contains(expected), "{expression}: {message}");
    }
    assert_eq!(mistake(" sample -> next [ 0 ] . count , retval "), Ok(Vec::new()));
}
