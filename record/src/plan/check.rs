//! Refuses options that are out of range, or that contradict each other.

use std::ops::RangeInclusive;

use guestgraph_bts::Source;
use guestgraph_vmm::MAX_DISKS;
use guestgraph_wording::reword;

use super::tracing::has_guest_branches;
use crate::{Engine, Error, Filter, MAX_CPUS, Options};

const MIN_RING_BYTES: usize = 4 << 10;
const MIN_INLINE_BUFFER_BYTES: usize = 1 << 10;
const BRANCH_BUFFER_BYTES: RangeInclusive<usize> = 1 << 10..=1 << 30;

fn refuse_if(is_wrong: bool, message: impl Into<String>) -> Result<(), Error> {
    if is_wrong { Err(Error::Usage(message.into())) } else { Ok(()) }
}

/// Checks the options of a guest that will have this many vCPUs.
pub fn check_options(options: &Options, cpus: u16, is_linux: bool) -> Result<(), Error> {
    if !(1..=MAX_CPUS).contains(&cpus) {
        return Err(Error::Usage(format!("{} must be from 1 to {MAX_CPUS}", reword("`Options::cpus`"))));
    }
    refuse_if(
        options.filter.depth == Some(0),
        reword(
            "a `Filter::depth` of 0 would keep no call; \
         the outermost calls have depth 0, so a `Filter::depth` of 1 keeps just them",
        ),
    )?;
    check_command(options, is_linux)?;
    check_engine(options)?;
    if options.disks.len() > MAX_DISKS {
        return Err(Error::Usage(format!("the guest can have {MAX_DISKS} disks at most")));
    }
    refuse_if(options.ring.is_some_and(|bytes| bytes < MIN_RING_BYTES), reword("`Options::ring` must be 4K or more"))?;
    refuse_if(
        options.inline_buffer.is_some_and(|bytes| bytes < MIN_INLINE_BUFFER_BYTES),
        reword("`Options::inline_buffer` must be 1K or more"),
    )?;
    refuse_if(
        options.hold && options.control.is_none(),
        reword("`Options::hold` waits for `Control::go`, so it needs `Options::control`"),
    )?;
    check_branches(options, cpus)
}

fn check_command(options: &Options, is_linux: bool) -> Result<(), Error> {
    if !is_linux && (!options.command.is_empty() || options.initrd.is_some()) {
        let problem = reword("is not Linux, so it can run neither `Options::command` nor an `Options::initrd`");
        return Err(Error::Usage(format!("{} {problem}", options.kernel.display())));
    }
    let for_command = [
        (!options.copies.is_empty(), reword("`Options::copies` adds files for")),
        (options.root.is_some(), reword("`Options::root` is the root of")),
        (!options.shares.is_empty(), reword("`Options::shares` mounts a folder for")),
        (!options.modules.is_empty(), reword("`Options::modules` has modules for")),
        (!options.env.is_empty(), reword("`Options::env` sets a variable for")),
        (options.user.is_some(), reword("`Options::user` names the user of")),
        (options.keep.only_command, reword("`Keep::only_command` keeps the calls of")),
        (options.terminal, reword("`Options::terminal` makes a terminal for")),
        (options.trace_command.is_some(), reword("`Options::trace_command` is for use by")),
    ];
    if let Some((_, purpose)) = for_command.into_iter().find(|&(is_given, _)| is_given && options.command.is_empty()) {
        return Err(Error::Usage(format!("{purpose} a command; {}", reword("give one in `Options::command`"))));
    }
    for (name, value) in &options.env {
        let (name_bytes, value_bytes) = (name.as_encoded_bytes(), value.as_encoded_bytes());
        let is_wrong =
            name.is_empty() || name_bytes.contains(&b'=') || name_bytes.contains(&0) || value_bytes.contains(&0);
        refuse_if(is_wrong, format!("{name:?} cannot be set to {value:?} in an environment"))?;
    }
    refuse_if(
        options.trace_command.is_some() && options.keep.only_command,
        reword("`Keep::only_command` cannot tell which command `trace` runs; use `Keep::comms`"),
    )?;
    refuse_if(
        options.trace_command.is_some() && (options.boot || options.engine == Engine::None),
        reword("recording waits for `trace` in the guest, so neither `Options::boot` nor `Engine::None` can be used"),
    )
}

/// Without probes, only a branch tracer can see calls.
fn check_engine(options: &Options) -> Result<(), Error> {
    if options.engine != Engine::None {
        return Ok(());
    }
    let may_see_calls = has_guest_branches(options) || options.control.is_some();
    refuse_if(
        !may_see_calls && options.filter != Filter::default(),
        reword(
            "`Engine::None` records no calls, so `Filter::roots`, `Filter::only`, `Filter::hidden` and `Filter::depth` \
         have nothing to filter; `Options::branches` with `Source::Step` would",
        ),
    )?;
    refuse_if(!options.fetch.is_empty(), reword("`Options::fetch` needs probes, and `Engine::None` has none"))?;
    refuse_if(
        !(options.stop_on.is_empty() && options.snapshot_on.is_empty()),
        reword("a trigger needs probes, and `Engine::None` has none"),
    )?;
    refuse_if(
        options.wakers || options.keep.only_command,
        reword("`Options::wakers` and `Keep::only_command` need probes, and `Engine::None` has none"),
    )?;
    refuse_if(
        !may_see_calls && !options.keep.keeps_everything(),
        reword("`Engine::None` records no calls, so there are none to keep"),
    )?;
    refuse_if(!options.events.is_empty(), reword("events come from probes, and `Engine::None` has none"))?;
    refuse_if(
        !may_see_calls && (options.args || options.retval || options.boot),
        reword(
            "`Engine::None` records no calls, so `Options::args`, `Options::retval` and `Options::boot` have no effect",
        ),
    )
}

fn check_branches(options: &Options, cpus: u16) -> Result<(), Error> {
    refuse_if(
        !BRANCH_BUFFER_BYTES.contains(&options.branch_buffer),
        reword("`Options::branch_buffer` must be from 1K to 1G"),
    )?;
    let Some(branches) = &options.branches else { return Ok(()) };
    if let Some(&cpu) = branches.vcpus.iter().find(|&&cpu| cpu >= cpus) {
        return Err(guestgraph_tracer::Error::no_such_cpu(cpu, cpus).into());
    }
    if branches.source == Some(Source::Lbr) && matches!(options.engine, Engine::None | Engine::Inline) {
        return Err(Error::lbr_needs_breakpoints());
    }
    Ok(())
}
