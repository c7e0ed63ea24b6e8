//! Gives scripts the numbers that are too large for rhai's own integers, such as kernel addresses.
//!
//! Such a number prints, compares and computes as an unsigned one. An ordinary integer can be mixed in, and then stands for its
//! 64 bits, as in C. A result that fits in an ordinary integer is one.

use rhai::{Dynamic, Engine, EvalAltResult, INT};

#[derive(Clone, Copy)]
struct Unsigned(u64);

/// Returns `value` as an ordinary integer if it can be one.
pub fn number(value: u64) -> Dynamic {
    INT::try_from(value).map_or_else(|_| Dynamic::from(Unsigned(value)), Dynamic::from)
}

type Operator = fn(u64, u64) -> Option<Dynamic>;

const OPERATORS: [(&str, Operator); 16] = [
    ("==", |left, right| Some((left == right).into())),
    ("!=", |left, right| Some((left != right).into())),
    ("<", |left, right| Some((left < right).into())),
    ("<=", |left, right| Some((left <= right).into())),
    (">", |left, right| Some((left > right).into())),
    (">=", |left, right| Some((left >= right).into())),
    ("+", |left, right| Some(number(left.wrapping_add(right)))),
    // The distance between two addresses may well be negative.
    ("-", |left, right| {
        Some(match left.wrapping_sub(right) {
            distance if right > left => distance.cast_signed().into(),
            rest => number(rest),
        })
    }),
    ("*", |left, right| Some(number(left.wrapping_mul(right)))),
    ("/", |left, right| left.checked_div(right).map(number)),
    ("%", |left, right| left.checked_rem(right).map(number)),
    ("&", |left, right| Some(number(left & right))),
    ("|", |left, right| Some(number(left | right))),
    ("^", |left, right| Some(number(left ^ right))),
    ("<<", |left, right| left.checked_shl(right.try_into().ok()?).map(number)),
    (">>", |left, right| left.checked_shr(right.try_into().ok()?).map(number)),
];

pub fn register(engine: &mut Engine) {
    engine.register_type_with_name::<Unsigned>("u64");
    for name in ["to_string", "to_debug"] {
        engine.register_fn(name, |value: &mut Unsigned| value.0.to_string());
    }
    engine.register_fn("to_hex", |value: Unsigned| format!("{:x}", value.0));
    engine.register_fn("to_int", |value: Unsigned| value.0.cast_signed());
    for (name, operator) in OPERATORS {
        let apply = move |left: u64, right: u64| -> Result<Dynamic, Box<EvalAltResult>> {
            operator(left, right).ok_or_else(|| format!("{left} {name} {right} has no value").into())
        };
        engine.register_fn(name, move |left: Unsigned, right: Unsigned| apply(left.0, right.0));
        engine.register_fn(name, move |left: Unsigned, right: INT| apply(left.0, right.cast_unsigned()));
        engine.register_fn(name, move |left: INT, right: Unsigned| apply(left.cast_unsigned(), right.0));
    }
}
