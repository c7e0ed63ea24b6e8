//! Function patterns: globs with `*` and `?`, and an optional `[module]`.

use std::fmt;

/// `GLOB` or `GLOB[MODULE]`, as given to `-g`, `-l` and `-n`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    function: String,
    module: Option<String>,
}

impl Pattern {
    /// Any text is a pattern; one that is malformed matches nothing.
    pub fn new(text: &str) -> Self {
        let text = text.trim();
        match text.strip_suffix(']').and_then(|rest| rest.split_once('[')) {
            Some((function, module)) => Self { function: function.trim_end().into(), module: Some(module.into()) },
            None => Self { function: text.into(), module: None },
        }
    }

    /// Whether this names the function `name` of `module`.
    pub fn matches(&self, name: &str, module: Option<&str>) -> bool {
        let in_module = self.module.as_ref().is_none_or(|wanted| module.is_some_and(|module| glob(wanted, module)));
        in_module && glob(&self.function, name)
    }

    /// Whether it matches any name of `symbol`.
    pub fn names(&self, symbol: &crate::Symbol) -> bool {
        symbol.names().any(|name| self.matches(name, symbol.module.as_deref()))
    }

    /// The one name that this can match, if it has no wildcard and no module.
    pub fn literal(&self) -> Option<&str> {
        (self.module.is_none() && !self.function.contains(['*', '?'])).then_some(&self.function)
    }

    /// The module that this is limited to.
    pub fn module(&self) -> Option<&str> {
        self.module.as_deref()
    }

    /// ` (did you mean a, b?)` with the nearest of `names`, or nothing if none is near.
    pub fn suggest<'a>(&self, names: impl Iterator<Item = &'a str>) -> String {
        const MOST: usize = 3;
        let typed = self.function.replace('*', "").to_lowercase();
        let reach = (typed.len() / 4).clamp(1, 3);
        let mut near: Vec<((usize, usize), &str)> = names
            .filter_map(|name| {
                let extra = name.len().abs_diff(typed.len());
                let edits = (extra <= reach).then(|| strsim::osa_distance(&typed, name)).filter(|&n| n <= reach);
                // A missing prefix (`__x64_`) or suffix (`.isra.0`) ranks behind a slip of one letter only.
                let longer = (typed.len() >= 4 && name.contains(&typed)).then_some((1, extra));
                let rank = edits.map(|edits| (edits, 0)).into_iter().chain(longer).min();
                rank.map(|rank| (rank, name))
            })
            .collect();
        near.sort_unstable();
        near.dedup();
        let Some(&((best, _), _)) = near.first() else { return String::new() };
        near.retain(|&((edits, _), _)| edits == best);
        let names: Vec<&str> = near.iter().take(MOST).map(|&(_, name)| name).collect();
        format!(" (did you mean {}?)", crate::text::printable(&names.join(", ")))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function)?;
        self.module.iter().try_for_each(|module| write!(f, "[{module}]"))
    }
}

/// Whether all of `text` matches `pattern`, where `*` is any run of characters and `?` any one.
pub fn glob(pattern: &str, text: &str) -> bool {
    let (mut pattern, mut text) = (pattern.chars(), text.chars());
    // Only the latest star ever needs to take more, which keeps this from going exponential.
    let mut star = None;
    loop {
        match (pattern.next(), text.clone().next()) {
            (Some('*'), _) => star = Some((pattern.clone(), text.clone())),
            (None, None) => return true,
            (Some(wanted), Some(found)) if wanted == '?' || wanted == found => _ = text.next(),
            _ => {
                let Some((after_star, untaken)) = &mut star else { return false };
                if untaken.next().is_none() {
                    return false;
                }
                (pattern, text) = (after_star.clone(), untaken.clone());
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
    fn suggestions_cover_typos_prefixes_and_suffixes() {
        let names = ["vfs_read", "vfs_readv", "vfs_mkdir", "__x64_sys_mkdir", "getname.part.0", "schedule"];
        let suggest = |typed| Pattern::new(typed).suggest(names.into_iter());
        assert_eq!(suggest("vfs_raed"), " (did you mean vfs_read?)");
        assert_eq!(suggest("sys_mkdir"), " (did you mean __x64_sys_mkdir?)");
        assert_eq!(suggest("getname"), " (did you mean getname.part.0?)");
        assert_eq!(suggest("zzzzzz"), "");
    }
}
