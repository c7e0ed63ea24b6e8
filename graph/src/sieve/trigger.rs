//! A call or an event that a run is to act on.

use super::condition::{Condition, Operand, Subject};
use super::syntax;
use crate::pattern::Pattern;

/// What a [`Trigger`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It ends the trace and the run.
    Stop,
    /// It saves what has led up to it, and the run goes on.
    Snapshot,
}

/// Fires at the end of a call, or at an event, that its pattern names and that meets its condition.
#[derive(Clone, Debug)]
pub struct Trigger {
    /// The whole trigger, as it was typed.
    pub text: String,
    /// The pattern for the functions and the events.
    pub pattern: String,
    /// What it does.
    pub action: Action,
    condition: Option<Condition>,
}

/// Divides `text` at the colon before its condition. A pattern can have colons too, but none of the signs that a condition has.
fn split(text: &str) -> Result<(&str, Option<&str>), String> {
    let first_sign = text.find(['=', '<', '>', '!', '&', '|', '~', '"', '\'']);
    let colon = match first_sign {
        Some(sign) => Some(text[..sign].rfind(':').ok_or("a colon has to come between the GLOB and the CONDITION")?),
        // The condition can also be a value by itself.
        None => text
            .rfind(':')
            .filter(|&colon| text[colon + 1..].starts_with(char::is_whitespace) || colon + 1 == text.len()),
    };
    Ok(colon.map_or((text, None), |colon| (text[..colon].trim(), Some(&text[colon + 1..]))))
}

impl Trigger {
    /// Parses `GLOB[:CONDITION]`, or says what is wrong with it.
    pub fn parse(text: &str, action: Action) -> Result<Self, String> {
        let text = text.trim();
        let (pattern, condition) = split(text)?;
        if pattern.is_empty() {
            return Err("it has to be GLOB[:CONDITION], such as 'vfs_write: retval == -EFAULT'".into());
        }
        if Pattern::new(pattern).file().is_some() {
            return Err("a trigger names functions or events, and not source files".into());
        }
        let condition = condition.map(syntax::parse).transpose()?;
        Ok(Self { text: text.into(), pattern: pattern.into(), action, condition })
    }

    /// Returns the text of each expression whose value the condition needs, `retval` among them.
    pub fn expressions(&self) -> Vec<&str> {
        let mut texts = Vec::from_iter(self.operands().into_iter().filter_map(|operand| match operand {
            Operand::Expression(text) => Some(text.as_str()),
            _ => None,
        }));
        texts.sort_unstable();
        texts.dedup();
        texts
    }

    /// Returns whether the condition needs a duration, which an event does not have.
    pub fn needs_duration(&self) -> bool {
        self.operands().contains(&&Operand::Duration)
    }

    /// Returns whether the condition needs the task's pid or name.
    pub fn needs_identity(&self) -> bool {
        self.operands().iter().any(|operand| matches!(operand, Operand::Pid | Operand::Comm))
    }

    fn operands(&self) -> Vec<&Operand> {
        self.condition.as_ref().map(Condition::operands).unwrap_or_default()
    }

    pub(super) fn is_met(&self, subject: &Subject<'_>) -> bool {
        self.condition.as_ref().is_none_or(|condition| condition.holds(subject) == Some(true))
    }
}

#[cfg(test)]
mod tests {
    use super::super::condition::Datum;
    use super::*;
    use crate::value::{Column, NamedValue, ReadAt, Type, Value};
    use crate::{Comm, Identity, Nanos};

    fn is_met(condition: &str) -> bool {
        let columns = [
            ("count", Type::Unsigned(8), Value::Number(4096)),
            ("file->f_flags", Type::Unsigned(4), Value::Number(0x41)),
            ("((struct file *)arg1)->f_pos", Type::Signed(8), Value::Number(7)),
            ("name", Type::String, Value::text("a && b: c")),
            ("page", Type::Pointer, Value::Number((-12i64).cast_unsigned())),
            ("arg2", Type::Raw, Value::Number(0xffff_fffe)),
            ("lost", Type::Signed(4), Value::Unknown),
        ];
        let columns = columns.map(|(name, kind, value)| (Column::new(name, kind, ReadAt::Entry), value));
        let values = Vec::from_iter(columns.iter().map(|(column, value)| NamedValue::of_column(column, value)));
        let subject = Subject {
            identity: Some(Identity { pid: 70, comm: Comm::new(b"dd") }),
            duration: Some(Nanos(150_000_000)),
            result: Some(Datum::of_word(&Type::Signed(4), 0xffff_fff2)),
            values: &values,
        };
        Trigger::parse(&format!("f:{condition}"), Action::Stop).unwrap().is_met(&subject)
    }

    #[test]
    fn conditions_compare_numbers_times_strings_and_errors() {
        for condition in [
            "retval == -EFAULT",
            " $retval=-efault\r\n",
            "retval == EFAULT",
            "-14 == retval",
            "retval<0&&pid==70",
            "duration > 100ms && duration <= 0.15 s",
            "duration >= 150000",
            "comm == \"dd\" && comm != 'sh' && comm == dd && comm ~ \"d*\"",
            "name == \"a && b: c\"",
            "file->f_flags & 0x40",
            "(file->f_flags & 0x40) && !(file->f_flags & 2)",
            "((struct file *)arg1)->f_pos > 6",
            "(((struct file *)arg1)->f_pos == 7 || pid == 1) && count == 010000",
            "pid == 70 || pid == 1 && count == 0",
            "retval < count",
            "page == -ENOMEM && page != NULL && page > 0",
            "arg2 == -ENOENT",
            " count",
            "lost == 1 || pid == 70",
        ] {
            assert!(is_met(condition), "{condition:?}");
        }
        for condition in
            ["retval == -EIO", "duration > 1s", "!count", "comm == \"d\"", "lost == 0", "lost != 0", "!lost"]
        {
            assert!(!is_met(condition), "{condition:?}");
        }
    }

    #[test]
    fn patterns_keep_their_own_colons() {
        let parts =
            |text| Trigger::parse(text, Action::Stop).map(|found| (found.expressions().join(","), found.pattern));
        for (text, expressions, pattern) in [
            ("vfs_write", "", "vfs_write"),
            ("sched:sched_switch", "", "sched:sched_switch"),
            ("sched:sched_switch : next->pid == 1 && pid > 2", "next->pid", "sched:sched_switch"),
            ("*:mod:ext4:retval<0", "retval", "*:mod:ext4"),
            ("ext4_*[ext4]:*p == 1", "*p", "ext4_*[ext4]"),
        ] {
            assert_eq!(parts(text), Ok((expressions.into(), pattern.into())), "{text}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("", "GLOB[:CONDITION]"),
            ("f retval == 1", "a colon"),
            ("f:", "is missing"),
            ("f: retval ==", "is missing"),
            ("f: retval == 1 &&", "is missing"),
            ("f: (retval == 1", "')'"),
            ("f: 1 < pid < 3", "join two"),
            ("f: retval == -EFALT", "no error is named EFALT"),
            ("f: duration > 3 parsecs", "neither a number nor a time"),
            ("f: retval > 3ms", "only duration"),
            ("f: duration == \"a\"", "compared with a time"),
            ("f: comm > \"a\"", "only with ==, != or ~"),
            ("f: comm == \"a", "closing quote"),
            ("f: comm == “a”", "straight quotes"),
            ("f: duration > 1MS AND pid == 2", "join two"),
            ("f: pid == \"a\"", "pid is a number"),
            ("f: 1 == 1", "both sides"),
            ("@fs/open.c", "source files"),
        ] {
            let message = Trigger::parse(text, Action::Stop).unwrap_err();
            assert!(message.contains(cause), "{text}: {message}");
        }
        assert!(Trigger::parse(&format!("f:{}a==1", "!".repeat(100_000)), Action::Stop).is_err());
    }
}
