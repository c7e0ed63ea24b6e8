//! Function patterns: globs with `*` and `?`, an optional `#N`, and an optional `[module]`.

use std::fmt;

use crate::text::printable;
use crate::{Error, Symbol, Symbols};

const MAX_SUGGESTIONS: usize = 3;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// A pattern for function names: `GLOB`, `GLOB[MODULE]` or ftrace's `GLOB:mod:MODULE`.
///
/// A function's name also matches the copies that the compiler has made of it, such as `NAME.part.0`. `NAME#N` matches
/// no copy, and only the function whose [`Symbol::sympos`] is `N`. `@GLOB` matches the functions that are defined in the
/// source files which `GLOB` names, by their path from the top of the tree or by their name alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    function: String,
    sympos: Option<u32>,
    module: Option<String>,
}

/// Returns `name` without the suffixes that a compiler gives to its copies of a function, such as `.isra.0`.
pub fn source_name(name: &str) -> &str {
    match name.split_once('.') {
        Some((source, _)) if !source.is_empty() => source,
        _ => name,
    }
}

/// Returns the name that the kernel knows a module by. `modprobe` takes dashes too, and a module's file often has them.
fn module_name(typed: &str) -> String {
    source_name(typed.trim()).replace('-', "_")
}

impl Pattern {
    /// Parses `text`. This cannot fail: a malformed pattern matches nothing.
    pub fn new(text: &str) -> Self {
        let text = text.trim();
        let in_brackets = text.strip_suffix(']').and_then(|rest| rest.split_once('['));
        let (function, module) = match in_brackets.or_else(|| text.split_once(":mod:")) {
            Some(("", module)) => ("*", Some(module_name(module))),
            Some((function, module)) => (function.trim_end(), Some(module_name(module))),
            None => (text, None),
        };
        let function = function.strip_suffix("()").unwrap_or(function);
        match function.rsplit_once('#').and_then(|(name, number)| Some((name, number.parse().ok()?))) {
            Some((name, sympos)) => Self { function: name.into(), sympos: Some(sympos), module },
            None => Self { function: function.into(), sympos: None, module },
        }
    }

    /// Returns whether the pattern matches the function `name` of `module`, if no other function there has that name.
    pub fn matches(&self, name: &str, module: Option<&str>) -> bool {
        self.matches_at(name, None, module)
    }

    /// Returns whether the pattern matches the function of `module` that has this `name` and [`Symbol::sympos`].
    pub fn matches_at(&self, name: &str, sympos: Option<u32>, module: Option<&str>) -> bool {
        self.allows_module(module)
            && match self.sympos {
                Some(wanted) => wanted == sympos.unwrap_or(1) && glob(&self.function, name),
                None => glob(&self.function, name) || glob(&self.function, source_name(name)),
            }
    }

    /// Returns whether the pattern can match functions of `module`, or without one those of the kernel.
    pub fn allows_module(&self, module: Option<&str>) -> bool {
        self.module.as_ref().is_none_or(|wanted| module.is_some_and(|module| glob(wanted, module)))
    }

    /// Returns the glob for source files, if the pattern has one in place of a function's name.
    pub fn file(&self) -> Option<&str> {
        Some(self.function.strip_prefix('@')?.trim_start_matches("./"))
    }

    /// Returns whether the pattern matches the functions of `module` that are defined in `file`. A directory stands for all that
    /// is in it.
    pub fn matches_file(&self, file: &str, module: Option<&str>) -> bool {
        let Some(wanted) = self.file().filter(|_| self.allows_module(module)) else { return false };
        let wanted = wanted.trim_end_matches('/');
        // Otherwise `@net/*` and `@net` would take in drivers/net. A file outside the tree has no top to count from.
        let is_anchored = !file.starts_with('/') && (wanted.contains('/') || !wanted.contains('.'));
        let prefixes: &[&str] = if is_anchored { &[""] } else { &["", "*/"] };
        prefixes.iter().any(|prefix| ["", "/*"].iter().any(|suffix| glob(&format!("{prefix}{wanted}{suffix}"), file)))
    }

    /// Returns whether the pattern matches the name, an alias or the file of `symbol`.
    pub fn names(&self, symbol: &Symbol) -> bool {
        if self.file().is_some() {
            return symbol.file.as_ref().is_some_and(|file| self.matches_file(file, symbol.module.as_deref()));
        }
        symbol.names().any(|name| self.matches_at(name, symbol.sympos, symbol.module.as_deref()))
    }

    /// Returns the name in the pattern, if it has no wildcard and no module. The pattern can then match only functions
    /// that have this name or this [`source_name`].
    pub fn literal(&self) -> Option<&str> {
        (self.module.is_none() && !self.function.contains(['*', '?', '@'])).then_some(&self.function)
    }

    /// Returns the same pattern for the kernel and all modules alike.
    pub fn without_module(&self) -> Self {
        Self { module: None, ..self.clone() }
    }

    /// Returns the same pattern for all functions that share a name.
    pub fn without_sympos(&self) -> Self {
        Self { sympos: None, ..self.clone() }
    }

    /// Returns the glob for the modules that the pattern is limited to.
    pub fn module(&self) -> Option<&str> {
        self.module.as_deref()
    }

    /// Returns ` (did you mean a, b?)` with the most similar of `names`, or an empty string if none is similar.
    pub fn suggest<'a>(&self, names: impl Iterator<Item = &'a str>) -> String {
        let typed = self.function.replace(['*', '@'], "").to_lowercase();
        let mut similar: Vec<(Distance, &str)> =
            names.filter_map(|name| Some((distance(&typed, name)?, name))).collect();
        similar.sort_unstable();
        similar.dedup();
        let Some(&(best, _)) = similar.first() else { return String::new() };
        similar.retain(|(distance, _)| distance.edits == best.edits);
        let names: Vec<&str> = similar.iter().take(MAX_SUGGESTIONS).map(|&(_, name)| name).collect();
        format!(" (did you mean {}?)", printable(&names.join(", ")))
    }

    /// Fails with a suggestion if the pattern matches none of `symbols`.
    pub fn check(&self, symbols: &Symbols) -> Result<(), Error> {
        if symbols.iter().any(|symbol| self.names(symbol)) {
            return Ok(());
        }
        Err(Error::NoMatch { pattern: self.to_string(), hint: self.explain_no_match(symbols) })
    }

    /// Returns the end of the message for a pattern that matches none of a trace's `symbols`.
    fn explain_no_match(&self, symbols: &Symbols) -> String {
        if self.file().is_some() {
            let files = symbols.iter().filter_map(|symbol| symbol.file.as_deref());
            return match symbols.has_lines() {
                true => format!(": no function in it is from such a file{}", self.suggest(files)),
                false => ": it was recorded without DWARF, so it does not know the files of its functions".into(),
            };
        }
        if let Some(wanted) = self.module() {
            let modules = || symbols.iter().filter_map(|symbol| symbol.module.as_deref());
            if !modules().any(|module| glob(wanted, module)) {
                let suggestion = Self::new(wanted).suggest(modules());
                return format!(
                    ": it has no calls in a module {wanted}{suggestion}; code that is built into the kernel has no module"
                );
            }
        }
        let any_of_that_name = self.without_sympos();
        let namesakes = symbols.ids().filter(|&id| any_of_that_name.names(&symbols[id]));
        let labels: Vec<String> = namesakes.take(MAX_SUGGESTIONS).map(|id| symbols[id].numbered_name()).collect();
        if !labels.is_empty() {
            return format!(": it has {}", printable(&labels.join(", ")));
        }
        let suggestion = self.suggest(symbols.iter().flat_map(Symbol::names));
        format!("{suggestion}; it may have been inlined, filtered out while recording, or never called")
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function)?;
        if let Some(sympos) = self.sympos {
            write!(f, "#{sympos}")?;
        }
        self.module.as_ref().map_or(Ok(()), |module| write!(f, "[{module}]"))
    }
}

/// How far a name is from what was typed. Smaller is more similar.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    edits: usize,
    /// The length of the prefix and suffix that were not typed.
    missing_bytes: usize,
}

/// Returns `None` if `name` is too different from `typed` to suggest.
fn distance(typed: &str, name: &str) -> Option<Distance> {
    let max_edits = (typed.len() / 4).clamp(1, 3);
    let length_difference = name.len().abs_diff(typed.len());
    let mut as_typo = None;
    if length_difference <= max_edits {
        let edits = strsim::osa_distance(typed, name);
        as_typo = (edits <= max_edits).then_some(Distance { edits, missing_bytes: 0 });
    }
    // A missing prefix (`__x64_`) or suffix (`.isra.0`) ranks behind a typo of one letter, and ahead of any other.
    let is_part = typed.len() >= 4 && name.contains(typed);
    let as_part = is_part.then_some(Distance { edits: 1, missing_bytes: length_difference });
    as_typo.into_iter().chain(as_part).min()
}

/// Returns whether `pattern` names the event `SYSTEM:NAME`, with its system or without. Like perf and tracefs, a pattern
/// may have a colon or a slash after the system. A `[MODULE]` at its end is ignored.
pub fn names_event(pattern: &str, event: &str) -> bool {
    let pattern = pattern.split('[').next().unwrap_or_default().trim();
    match (pattern.split_once([':', '/']), event.split_once(':')) {
        (Some((wanted_system, wanted_name)), Some((system, name))) => {
            glob(wanted_system, system) && glob(wanted_name, name)
        }
        (None, Some((_, name))) => glob(pattern, event) || glob(pattern, name),
        (_, None) => glob(pattern, event),
    }
}

/// Splits a list at its commas and line ends. Empty items are dropped, and so is the white space around each item.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.trim_start_matches(BYTE_ORDER_MARK).split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}

/// Does what [`split_list`] does for patterns, which spaces separate as well. `NAME [MODULE]` is one pattern.
pub fn split_patterns(list: &str) -> Vec<String> {
    let mut patterns: Vec<String> = Vec::new();
    for item in split_list(list) {
        for (index, word) in item.split_whitespace().enumerate() {
            match patterns.last_mut().filter(|_| index > 0) {
                Some(last) if word.starts_with('[') || (last.contains('[') && !last.ends_with(']')) => *last += word,
                _ => patterns.push(word.into()),
            }
        }
    }
    patterns
}

/// Returns whether all of `text` matches `pattern`, where `*` is any run of characters and `?` is any one character.
pub fn glob(pattern: &str, text: &str) -> bool {
    let mut pattern = pattern.chars();
    let mut text = text.chars();
    // After a mismatch only the latest star needs to match more, which keeps the time from growing exponentially.
    let mut latest_star = None;
    loop {
        match (pattern.next(), text.clone().next()) {
            (Some('*'), _) => latest_star = Some((pattern.clone(), text.clone())),
            (None, None) => return true,
            (Some(wanted), Some(found)) if wanted == '?' || wanted == found => {
                text.next();
            }
            _ => {
                let Some((pattern_after_star, text_after_star)) = &mut latest_star else { return false };
                if text_after_star.next().is_none() {
                    return false;
                }
                pattern = pattern_after_star.clone();
                text = text_after_star.clone();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_match_whole_names() {
        for (pattern, text) in [("vfs_*", "vfs_read"), ("*", ""), ("*a*b", "xaabab"), ("v?s", "vüs"), ("a.b", "a.b")] {
            assert!(glob(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("vfs", "vfs_read"), ("?", ""), ("*a*b", "xaaba"), ("a.b", "axb"), ("[a]", "a")] {
            assert!(!glob(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn a_module_narrows_a_pattern() {
        let pattern = Pattern::new("*_init[my*]");
        assert!(pattern.matches("a_init", Some("mydrv")));
        assert!(!pattern.matches("a_init", Some("other")));
        assert!(!pattern.matches("a_init", None));
        assert!(Pattern::new("*_init").matches("a_init", Some("mydrv")));
    }

    #[test]
    fn module_is_named_as_modprobe_ftrace_or_its_file_names_it() {
        for text in
            ["*[dm_mod]", "*[dm-mod]", "* [ dm-mod ]", "[dm-mod]", "*[dm-mod.ko.xz]", "*:mod:dm-mod", ":mod:dm_mod"]
        {
            assert_eq!(Pattern::new(text).to_string(), "*[dm_mod]", "{text}");
        }
    }

    #[test]
    fn name_matches_its_clones_and_a_full_name_only_one() {
        let names = ["get", "get.part.0", "get.isra.0", "get.constprop.0.isra.0", "get.llvm.123", "getname", ".get"];
        let matched = |text| Vec::from_iter(names.into_iter().filter(|name| Pattern::new(text).matches(name, None)));
        assert_eq!(matched("get"), names[..5]);
        assert_eq!(matched("get()"), names[..5]);
        assert_eq!(matched("g*t"), names[..5]);
        assert_eq!(matched("get.part.0"), ["get.part.0"]);
        assert_eq!(matched("get#1"), ["get"]);
    }

    #[test]
    fn number_picks_one_of_the_functions_that_share_a_name() {
        let matched = |text| [1, 2, 3].map(|sympos| Pattern::new(text).matches_at("show", Some(sympos), Some("m")));
        assert_eq!(matched("show"), [true; 3]);
        assert_eq!(matched("show#2"), [false, true, false]);
        assert_eq!(matched("show#3 [m]"), [false, false, true]);
    }

    #[test]
    fn file_is_named_by_its_path_its_directory_or_its_name() {
        let files = ["net/core/dev.c", "drivers/net/tun.c", "network.c", "/home/me/driver/dev.c"];
        let matched =
            |text| Vec::from_iter(files.into_iter().filter(|file| Pattern::new(text).matches_file(file, Some("m"))));
        for text in ["@net/*", "@net", " @./net/ ", "@net/core/dev.c", "@net/*.c [m]"] {
            assert_eq!(matched(text), files[..1], "{text}");
        }
        assert_eq!(matched("@dev.c"), [files[0], files[3]]);
        assert_eq!(matched("@driver/*"), files[3..]);
        assert!(matched("@net/*[other]").is_empty() && matched("net/*").is_empty());
    }

    #[test]
    fn lists_take_the_usual_spellings() {
        for list in ["a,b[m]", " a , b [m], ", "a b [ m ]", "\u{feff}a\r\nb\t[m]\r\n", ",a,,b[m]"] {
            assert_eq!(split_patterns(list), ["a", "b[m]"], "{list:?}");
        }
        assert!(split_list("Web Content, ls,\r\n").eq(["Web Content", "ls"]));
    }

    #[test]
    fn event_is_named_with_its_system_or_without() {
        for pattern in ["sched:sched_switch", "sched/sched_switch", " sched_switch", "sched:*", "*:*switch", "sched*"] {
            assert!(names_event(pattern, "sched:sched_switch"), "{pattern}");
        }
        assert!(!names_event("irq:*", "sched:sched_switch"));
    }

    #[test]
    fn suggestions_cover_typos_prefixes_and_suffixes() {
        let names = ["vfs_read", "vfs_readv", "vfs_mkdir", "__x64_sys_mkdir", "getname.part.0", "schedule"];
        let suggest = |typed| Pattern::new(typed).suggest(names.into_iter());
        assert_eq!(suggest("vfs_raed"), " (did you mean vfs_read?)");
        assert_eq!(suggest("sys_mkdir"), " (did you mean __x64_sys_mkdir?)");
        assert_eq!(suggest("getname"), " (did you mean getname.part.0?)");
        assert_eq!(suggest("zzzzzz"), "");
    }
}
