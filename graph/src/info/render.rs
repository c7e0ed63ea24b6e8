//! The text form of an [`Info`].

use std::fmt;

use super::{Info, TaskOverruns};
use crate::text::{printable, seconds};

/// Writes one labelled line, unless `value` is empty.
fn row(f: &mut fmt::Formatter<'_>, label: &str, value: impl ToString) -> fmt::Result {
    let value = value.to_string();
    if value.is_empty() {
        return Ok(());
    }
    writeln!(f, "{label:<16}{}", printable(&value))
}

impl Info {
    /// Writes what was run, and how.
    fn write_setup(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = &self.header;
        row(f, "kernel", &header.kernel)?;
        if let Some(release) = &header.kernel_release {
            row(f, "release", release)?;
        }
        if let Some(architecture) = &self.arch {
            row(f, "arch", architecture)?;
        }
        row(f, "cmdline", &header.cmdline)?;
        row(f, "command", header.command.join(" "))?;
        row(f, "filter", header.filter.join(" "))?;
        row(f, "host", &header.host)?;
        row(f, "", header.time_caveat().unwrap_or_default())?;
        row(f, "cpus", header.cpus)?;
        match &header.returns {
            Some(returns) => row(f, "engine", format!("{} (returns: {returns})", header.engine))?,
            None => row(f, "engine", &header.engine)?,
        }
        if let Some(reason) = &self.summary.engine_fallback {
            row(f, "", reason)?;
        }
        Ok(())
    }

    /// Writes how the run ended, and which part of it the trace covers.
    fn write_ending(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let summary = &self.summary;
        let end = summary.end.name();
        match summary.exit_status {
            Some(status) => row(f, "end", format!("{end} (status {status})"))?,
            None if self.truncated => row(f, "end", format!("{end} (the trace is truncated)"))?,
            None => row(f, "end", end)?,
        }
        if let Some(trigger) = &summary.trigger {
            row(f, "", &trigger.text)?;
        }
        if let Some(end) = summary.after_kexec {
            row(f, "", format!("the kernel that kexec started ended with {}", end.name()))?;
        }
        if let Some(began) = summary.recording_began_ns {
            row(f, "recorded", format!("{:.3} s", seconds(summary.end_ns.saturating_sub(began))))?;
        }
        if let Some(began) = summary.window_began_ns {
            row(f, "window", format!("from {:.3} s", seconds(began)))?;
        }
        Ok(())
    }

    fn write_counts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = &self.counts;
        row(f, "calls", format!("{} ({} in interrupts)", counts.calls, counts.irq_calls))?;
        if !counts.branch_sources.is_empty() {
            let sources = counts.branch_sources.iter().map(|source| source.name()).collect::<Vec<_>>().join(", ");
            row(f, "branches", format!("{} from {sources}, with {} gaps", counts.branches, counts.branch_gaps))?;
            row(f, "", format!("{} calls were seen only there", counts.branch_calls))?;
        }
        if counts.kernel_events > 0 {
            row(f, "events", counts.kernel_events)?;
        }
        row(f, "tasks", counts.tasks)?;
        for (number, warning) in (1..).zip(&self.warnings) {
            row(f, &format!("warning {number}"), format!("at {:.3} s: {}", seconds(warning.time_ns), warning.title))?;
        }
        Ok(())
    }

    /// Writes everything that makes the graph incomplete or uncertain.
    fn write_caveats(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = &self.counts;
        row(f, "open", counts.open)?;
        row(f, "inferred", counts.inferred)?;
        row(f, "lost", counts.lost)?;
        row(f, "gaps", counts.gaps)?;
        if self.summary.spoiled > 0 {
            row(f, "spoiled", format!("{} parts of the rings, by the guest's own writes", self.summary.spoiled))?;
        }
        for damage in &self.damaged {
            row(f, "damaged", format!("the chunk at byte {} {}", damage.offset, damage.fault))?;
        }
        row(f, "overruns", format!("{} (depth limit {})", counts.overruns, self.header.depth_limit))?;
        for TaskOverruns { task, pid, comm, overruns } in &counts.overruns_by_task {
            match (comm, pid) {
                (Some(comm), Some(pid)) => row(f, "", format!("{overruns} in {comm}-{pid}"))?,
                _ => row(f, "", format!("{overruns} in task {task}"))?,
            }
        }
        Ok(())
    }

    /// Writes the recorder's own figures, which a truncated trace lacks.
    fn write_recorder_figures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let summary = &self.summary;
        row(f, "unprobed", summary.unprobed.join(" "))?;
        row(f, "unmatched", summary.unmatched.join(" "))?;
        if summary.probe_cost_ns > 0 {
            row(f, "probe cost", format!("{} ns for each call, taken out of durations", summary.probe_cost_ns))?;
        }
        row(f, "text writes", format!("{} ({} lifted a probe)", summary.text_writes, summary.probes_lifted))?;
        row(f, "vm exits", summary.vm_exits)?;
        row(f, "clock dilation", format!("{:.1}", summary.clock_dilation))
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_setup(f)?;
        self.write_ending(f)?;
        self.write_counts(f)?;
        self.write_caveats(f)?;
        if !self.truncated {
            self.write_recorder_figures(f)?;
        }
        row(f, "file", format!("{} bytes, format {}", self.bytes, self.format_version))?;
        if self.unverified {
            row(f, "", "the totals are from its index, and its records have not been checked for damage")?;
        }
        if let Some(log) = &self.log {
            writeln!(f, "\nkernel log:")?;
            for line in log {
                writeln!(f, "{}", printable(line))?;
            }
        }
        Ok(())
    }
}
