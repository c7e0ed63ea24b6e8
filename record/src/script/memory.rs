//! Limits the memory that a script holds.
//!
//! rhai's own limits apply to single values, and make each `push` take a pass over its array. So the allocator counts what
//! a script's thread allocates, and the script is stopped between two steps. The functions that can take any amount in
//! one step are replaced by ones that check first.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use rhai::{Array, Blob, Dynamic, Engine, EvalAltResult, INT, ImmutableString};

/// The number of bytes that one script may hold.
pub const MEMORY_LIMIT: usize = 256 << 20;
/// A script that is past the limit fails when it next uses a variable, or else after this many steps.
const MAX_STEPS_PAST_LIMIT: u32 = 8;

thread_local! {
    /// What this thread has allocated, less what it has freed. Inside [`metered`] this is a script's total.
    static HELD: Cell<isize> = const { Cell::new(0) };
}

/// The system's allocator, which also counts each thread's memory.
///
/// Scripts are held to [`MEMORY_LIMIT`] only in a program that makes this its `#[global_allocator]`.
pub struct MeteringAllocator;

#[inline(always)]
fn count(bytes: isize) {
    HELD.set(HELD.get().wrapping_add(bytes));
}

// SAFETY: each method passes its arguments to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for MeteringAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(new_size.cast_signed() - layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.realloc(pointer, layout, new_size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `job`, and adds to `held` what it allocates and does not free.
pub fn metered<T>(held: &mut isize, job: impl FnOnce() -> T) -> T {
    let outside = HELD.replace(*held);
    let result = job();
    *held = HELD.replace(outside);
    result
}

type Checked<T> = Result<T, Box<EvalAltResult>>;

/// Fails unless the running script may allocate `count` items of `size` bytes.
fn check_room(count: usize, size: usize) -> Checked<()> {
    if count.saturating_mul(size).saturating_add_signed(HELD.get()) > MEMORY_LIMIT {
        return Err(format!("the script has reached its memory limit of {} MiB", MEMORY_LIMIT >> 20).into());
    }
    Ok(())
}

/// Returns how many items of `size` bytes take a value from the length `len` to `wanted`, if there is room for them.
fn missing_items(len: usize, wanted: INT, size: usize) -> Checked<usize> {
    let count = usize::try_from(wanted).unwrap_or(0).saturating_sub(len);
    check_room(count, size)?;
    Ok(count)
}

fn pad_blob(blob: &mut Blob, len: INT, value: INT) -> Checked<()> {
    let missing = missing_items(blob.len(), len, 1)?;
    blob.resize(blob.len() + missing, value.to_le_bytes()[0]);
    Ok(())
}

fn new_blob(len: INT, value: INT) -> Checked<Blob> {
    let mut blob = Blob::new();
    pad_blob(&mut blob, len, value)?;
    Ok(blob)
}

fn pad_array(array: &mut Array, len: INT, item: Dynamic) -> Checked<()> {
    let missing = missing_items(array.len(), len, size_of::<Dynamic>())?;
    array.reserve_exact(missing);
    for _ in 0..missing {
        // Each copy of the item may allocate too.
        check_room(0, 0)?;
        array.push(item.clone());
    }
    Ok(())
}

fn pad_string(text: &mut ImmutableString, len: INT, padding: &str) -> Checked<()> {
    let widest = padding.chars().map(char::len_utf8).max().unwrap_or(0);
    let missing = missing_items(text.chars().count(), len, widest)?;
    text.make_mut().extend(padding.chars().cycle().take(missing));
    Ok(())
}

fn replace(text: &mut ImmutableString, found: &str, substitute: &str) -> Checked<()> {
    if !text.is_empty() {
        check_room(text.matches(found).count(), substitute.len())?;
        *text = text.replace(found, substitute).into();
    }
    Ok(())
}

/// Makes an array of `items`, which may take many times the memory of the string or blob that they come from.
fn collect(items: impl Iterator<Item = impl Into<Dynamic>>) -> Checked<Array> {
    items.map(|item| check_room(0, 0).map(|()| item.into())).collect()
}

/// Splits `text` into at most `pieces` pieces, and like rhai always into at least one.
fn split(text: &str, delimiter: &str, pieces: INT, from_end: bool) -> Checked<Array> {
    let pieces = if text.is_empty() { 1 } else { usize::try_from(pieces).unwrap_or(0).max(1) };
    if from_end { collect(text.rsplitn(pieces, delimiter)) } else { collect(text.splitn(pieces, delimiter)) }
}

/// Replaces the functions that turn a string or a blob into an array.
fn limit_splitting(engine: &mut Engine) {
    engine.register_fn("to_array", |blob: &mut Blob| collect(blob.iter().map(|&byte| INT::from(byte))));
    engine.register_fn("to_chars", |text: &str| collect(text.chars()));
    engine.register_fn("split", |text: &str| collect(text.split_whitespace().chain(text.is_empty().then_some(""))));
    for (name, from_end) in [("split", false), ("split_rev", true)] {
        engine.register_fn(name, move |text: &str, at: &str| split(text, at, INT::MAX, from_end));
        engine.register_fn(name, move |text: &str, at: &str, pieces: INT| split(text, at, pieces, from_end));
        engine.register_fn(name, move |text: &str, at: char| split(text, &at.to_string(), INT::MAX, from_end));
        engine
            .register_fn(name, move |text: &str, at: char, pieces: INT| split(text, &at.to_string(), pieces, from_end));
    }
}

/// Makes `engine` fail a script that goes past the limit.
pub fn limit(engine: &mut Engine) {
    // An error from here has a line. rhai drops the line of one from `on_progress`, which a script cannot catch.
    #[expect(deprecated, reason = "rhai uses that mark for what may change, and means to keep this")]
    engine.on_var(|_, _, _| check_room(0, 0).map(|()| None));
    let steps_past_limit = AtomicU32::new(0);
    engine.on_progress(move |_| {
        let error = check_room(0, 0).err()?;
        (steps_past_limit.fetch_add(1, Ordering::Relaxed) >= MAX_STEPS_PAST_LIMIT)
            .then(|| Dynamic::from(error.to_string()))
    });
    engine.register_fn("blob", |len: INT| new_blob(len, 0));
    engine.register_fn("blob", new_blob);
    engine.register_fn("pad", pad_blob);
    engine.register_fn("pad", pad_array);
    engine.register_fn("pad", pad_string);
    engine.register_fn("pad", |text: &mut ImmutableString, len: INT, padding: char| {
        pad_string(text, len, &padding.to_string())
    });
    engine.register_fn("replace", replace);
    engine.register_fn("replace", |text: &mut ImmutableString, found: char, substitute: &str| {
        replace(text, &found.to_string(), substitute)
    });
    limit_splitting(engine);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checked_functions_give_what_rhais_own_give() {
        let (plain, mut limited) = (Engine::new(), Engine::new());
        limit(&mut limited);
        let mut steps = Vec::from(["split()", "split(1)", "to_chars()", "to_blob().to_array()"].map(String::from));
        for at in [r#""""#, r#"",""#, r#""é,""#, "','", "'?'"] {
            for pieces in ["", ", -1", ", 0", ", 1", ", 2", ", 99"] {
                steps.extend(["split", "split_rev"].map(|name| format!("{name}({at}{pieces})")));
            }
        }
        for text in ["", " ", ",", "é,b c,,d "] {
            for step in &steps {
                let script = format!(r#"const text = "{text}"; text.{step}.to_debug()"#);
                assert_eq!(
                    limited.eval::<String>(&script).unwrap(),
                    plain.eval::<String>(&script).unwrap(),
                    "{script}"
                );
            }
        }
    }
}
