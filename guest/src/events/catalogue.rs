//! Which function gives each event, and what is read there. [`Source::at_entry`] takes the words in this order.

use super::{Fetch, Kind, Place, Source};
use crate::arch::{self, Flow};
use crate::btf::Btf;
use crate::sites::Finder;
use crate::{FunctionId, Site, linux};

/// By vector. Some have been renamed.
const SOFTIRQ_ACTIONS: [&[&str]; 10] = [
    &["tasklet_hi_action"],
    &["run_timer_softirq"],
    &["net_tx_action"],
    &["net_rx_action"],
    &["blk_done_softirq"],
    &["irq_poll_softirq"],
    &["tasklet_action"],
    &["sched_balance_softirq", "run_rebalance_domains"],
    &["hrtimer_run_softirq"],
    &["rcu_core_si"],
];
/// With the argument that is the vector. Each has the first inlined, or else calls one that does.
const SOFTIRQ_RAISERS: [(&str, u8); 4] = [
    ("__raise_softirq_irqoff", 0),
    ("raise_softirq_irqoff", 0),
    ("raise_softirq", 0),
    ("__tasklet_schedule_common", 2),
];

const CURRENT: Option<u8> = None;

struct Catalogue<'a> {
    finder: &'a Finder<'a>,
    sites: &'a [Site],
    btf: &'a Btf,
}

fn argument(index: u8) -> Fetch {
    Fetch { argument: Some(index), offsets: Vec::new() }
}

impl Catalogue<'_> {
    fn site(&self, name: &str) -> Option<FunctionId> {
        let is_it = |id: &FunctionId| {
            let found = self.finder.functions[*id].name();
            // This one has a single parameter, which no copy of it moves.
            found == name || (name == linux::TASK_RESUMES && found.split('.').next() == Some(name))
        };
        self.sites.iter().map(|site| site.function).find(is_it)
    }

    /// Follows `path`, whose steps are a structure and a field.
    fn field(&self, argument: Option<u8>, path: &[(&str, &str)]) -> Option<Fetch> {
        let offset = |&(structure, field): &(&str, &str)| self.btf.offset(structure, field)?.try_into().ok();
        Some(Fetch { argument, offsets: path.iter().map(offset).collect::<Option<_>>()? })
    }

    fn of_task(&self, which: Option<u8>, names: &[&str]) -> Option<Fetch> {
        names.iter().find_map(|name| self.field(which, &[("task_struct", name)]))
    }

    /// Two words of its name, its pid and its priority.
    fn task(&self, which: Option<u8>) -> Option<Vec<Fetch>> {
        let comm = self.of_task(which, &["comm"])?;
        let rest = Fetch { argument: which, offsets: vec![comm.offsets[0] + 8] };
        Some(vec![comm, rest, self.of_task(which, &["pid"])?, self.of_task(which, &["prio"])?])
    }

    /// Those, its CPU and its state.
    fn woken(&self, which: u8) -> Option<Vec<Fetch>> {
        let more = [
            self.of_task(Some(which), &["thread_info.cpu", "cpu"])?,
            self.of_task(Some(which), &["__state", "state"])?,
        ];
        Some([self.task(Some(which))?, more.into()].concat())
    }

    fn fetches(&self, kind: Kind) -> Option<Vec<Fetch>> {
        let first = Some(0);
        let irq = || self.field(first, &[("irq_desc", "irq_data.irq")]);
        Some(match kind {
            Kind::Switch => {
                let state = [&["__state", "state"][..], &["exit_state"], &["on_rq"]].map(|it| self.of_task(first, it));
                // A task that has gone to sleep may stay queued for a while. Where it cannot, this is another zero.
                let delayed = self.of_task(first, &["se.sched_delayed", "exit_state"])?;
                let state: Vec<Fetch> = state.into_iter().collect::<Option<_>>()?;
                [self.task(first)?, self.task(CURRENT)?, state, vec![delayed, argument(0)]].concat()
            }
            Kind::Waking => [self.woken(0)?, vec![argument(1)]].concat(),
            Kind::Wakeup(_) => self.woken(1)?,
            Kind::Fork => [self.task(CURRENT)?, self.task(first)?].concat(),
            Kind::Exec => vec![self.field(first, &[("linux_binprm", "filename")])?, self.of_task(CURRENT, &["pid"])?],
            Kind::Exit => self.task(CURRENT)?,
            Kind::IrqEntry => vec![irq()?, self.field(first, &[("irq_desc", "action"), ("irqaction", "name")])?],
            Kind::IrqExit => vec![irq()?, argument(1)],
            Kind::Schedule | Kind::Raise | Kind::Softirq(_) => vec![argument(0)],
            Kind::Syscall => {
                let registers =
                    ["di", "si", "dx", "r10", "r8", "r9"].map(|name| self.field(first, &[("pt_regs", name)]));
                [Some(argument(1))].into_iter().chain(registers).collect::<Option<_>>()?
            }
        })
    }

    fn source(&self, kind: Kind, names: &[&str]) -> Option<Source> {
        let function = names.iter().find_map(|name| self.site(name))?;
        Some(Source { kind, place: Place::Site(function), fetches: self.fetches(kind)? })
    }

    fn raiser(&self, (name, vector): (&str, u8)) -> Option<Source> {
        let functions = self.finder.functions;
        let (function, mut calls_another) = (functions.named(name)?, false);
        let (code, start) = self.finder.code(function);
        arch::flows(code, start, |_, flow| {
            let (Flow::Call(to) | Flow::Jump(to)) = flow else { return };
            let other = functions.at(to).filter(|&other| other != function).map(|other| functions[other].name());
            calls_another |= SOFTIRQ_RAISERS.iter().any(|&(raiser, _)| other == Some(raiser));
        });
        let place = self.site(name).map(Place::Site).or_else(|| self.finder.hook_site(function).map(Place::Hook))?;
        (!calls_another).then(|| Source { kind: Kind::Raise, place, fetches: vec![argument(vector)] })
    }
}

/// Those that this kernel has the functions and the types for.
pub fn sources(finder: &Finder<'_>, sites: &[Site], btf: &Btf) -> Vec<Source> {
    let catalogue = Catalogue { finder, sites, btf };
    let one = |kind, name| catalogue.source(kind, &[name]);
    let single = [
        one(Kind::Switch, linux::TASK_RESUMES),
        one(Kind::Schedule, "rcu_note_context_switch"),
        one(Kind::Waking, "try_to_wake_up"),
        one(Kind::Wakeup(false), "ttwu_do_wakeup")
            .or_else(|| catalogue.source(Kind::Wakeup(true), &["wakeup_preempt", "check_preempt_curr"])),
        one(Kind::Fork, "wake_up_new_task"),
        one(Kind::Exec, "finalize_exec"),
        one(Kind::Exit, "do_exit"),
        one(Kind::IrqEntry, "__handle_irq_event_percpu"),
        one(Kind::IrqExit, "note_interrupt"),
        one(Kind::Syscall, "x64_sys_call"),
    ];
    let softirqs = (0..).zip(SOFTIRQ_ACTIONS).map(|(vector, names)| catalogue.source(Kind::Softirq(vector), names));
    single.into_iter().chain(softirqs).chain(SOFTIRQ_RAISERS.map(|it| catalogue.raiser(it))).flatten().collect()
}
