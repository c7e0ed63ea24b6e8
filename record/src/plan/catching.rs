//! The part of a plan that says which outermost calls are kept, what the run acts on, and whether wake-ups are recorded.

use guestgraph_graph::sieve::{Action, Trigger};
use guestgraph_graph::text::printable;
use guestgraph_graph::value::error_name;
use guestgraph_guest::Kernel;
use guestgraph_tracer::{TaskEvent, check_task_event};
use guestgraph_wording::reword;

use crate::{Error, Filter, Options};

/// Parses the triggers of `options`.
pub fn triggers(options: &Options) -> Result<Vec<Trigger>, Error> {
    let lists = [(&options.stop_on, Action::Stop), (&options.snapshot_on, Action::Snapshot)];
    let texts = lists.into_iter().flat_map(|(texts, action)| texts.iter().map(move |text| (text, action)));
    texts.map(|(text, action)| Trigger::parse(text, action).map_err(|reason| bad_trigger(text, &reason))).collect()
}

pub fn bad_trigger(text: &str, reason: &str) -> Error {
    Error::Usage(printable(&format!("cannot trigger on '{}': {reason}", text.trim())).into())
}

/// Says whether the run needs the result of every call.
pub fn needs_results(options: &Options, triggers: &[Trigger]) -> bool {
    options.retval
        || options.keep.errors_only
        || triggers.iter().any(|trigger| trigger.expressions().contains(&"retval"))
}

/// Fails if the kernel cannot give what the calls are to be judged by.
pub fn check_kernel(options: &Options, triggers: &[Trigger], kernel: &Kernel) -> Result<(), Error> {
    let keep = &options.keep;
    let needs_identity = !keep.comms.is_empty() || triggers.iter().any(Trigger::needs_identity);
    if needs_identity && kernel.tasks().identity_offsets().is_none() {
        let problem = "the pids and names of this kernel's tasks cannot be read, so no call can be chosen by them";
        return Err(Error::lacking(problem, "build it with CONFIG_DEBUG_INFO_BTF"));
    }
    if keep.errors_only && kernel.btf().is_none() {
        let problem = reword("`Keep::errors_only` needs the types of results, and this kernel has none");
        return Err(Error::lacking(
            problem,
            reword("build it with CONFIG_DEBUG_INFO_BTF, or give `Options::debug_info`"),
        ));
    }
    for (is_needed, event, option) in [
        (keep.only_command, TaskEvent::NewTask, reword("`Keep::only_command`")),
        (options.wakers, TaskEvent::Wakeup, reword("`Options::wakers`")),
    ] {
        if is_needed && let Err(reason) = check_task_event(kernel, event) {
            let problem = format!("{option} needs the event {} ({reason})", event.tracepoint());
            return Err(Error::lacking(problem, format!("leave out {option}")));
        }
    }
    Ok(())
}

/// Says whether wake-ups are recorded. They are by default if the trace has the calls that make them, which are their stacks.
pub fn has_wakeups(options: &Options, kernel: &Kernel) -> bool {
    let Filter { roots, only, hidden, depth, .. } = &options.filter;
    let has_all_calls = roots.is_empty()
        && only.is_empty()
        && depth.is_none()
        && !hidden.iter().any(|pattern| pattern == "*")
        && options.keep.keeps_everything();
    (options.wakers || has_all_calls) && check_task_event(kernel, TaskEvent::Wakeup).is_ok()
}

/// Spells these options as they would be typed, for the trace's header.
pub fn words(options: &Options) -> Vec<String> {
    let keep = &options.keep;
    let mut words = Vec::new();
    if keep.min_duration.0 > 0 {
        words.extend(["-t".into(), format!("{:?}", std::time::Duration::from_nanos(keep.min_duration.0))]);
    }
    if keep.errors_only {
        let names = Vec::from_iter(keep.error_numbers.iter().filter_map(|&number| error_name(number)));
        let list = names.join(",").replace('-', "");
        words.push(if list.is_empty() { "--errors".into() } else { format!("--errors={list}") });
    }
    if !keep.comms.is_empty() {
        words.extend(["--comm".into(), keep.comms.join(",")]);
    }
    words.extend(keep.only_command.then(|| "--only-cmd".into()));
    words.extend(options.wakers.then(|| "--wakers".into()));
    for (option, texts) in [("--stop-on", &options.stop_on), ("--snapshot-on", &options.snapshot_on)] {
        words.extend(texts.iter().flat_map(|text| [option.into(), text.trim().into()]));
    }
    words
}
