//! Checks the events and the expressions that a run asks for, against the kernel and the files of its modules.

use std::cell::OnceCell;
use std::sync::Arc;

use guestgraph_graph::pattern::{self, Pattern};
use guestgraph_graph::sieve::Trigger;
use guestgraph_graph::text::printable;
use guestgraph_guest::btf::TypeIndex;
use guestgraph_guest::events::{SYS_ENTER, syscall_events};
use guestgraph_guest::{Capability, Kernel, ModuleFile};
use guestgraph_tracer::{Candidates, RequestCheck, event_names, names_event};
use guestgraph_values::{Request, Scope, own_field_names};

use super::catching::bad_trigger;
use super::environment::modules_at_hand;
use crate::kernel_file::KernelFile;
use crate::module_files::ModuleFiles;
use crate::{Error, Options};

#[derive(Default)]
pub struct ValuePlan {
    pub requests: Vec<Request>,
    /// The event patterns of the options, and those of the requests that name only events.
    pub events: Vec<String>,
    /// The events of modules that any pattern names.
    pub module_events: Vec<String>,
    /// The patterns of the triggers that name functions.
    pub trigger_calls: Vec<String>,
    pub notices: Vec<String>,
}

struct Checker<'a> {
    options: &'a Options,
    file: &'a KernelFile,
    kernel: &'a Kernel,
    own_events: Vec<String>,
    /// Most runs need neither of these.
    modules: OnceCell<ModuleFiles>,
    types: OnceCell<Option<Arc<TypeIndex>>>,
    plan: ValuePlan,
}

impl ValuePlan {
    /// `subscribed` are the event patterns of the consumers.
    pub fn new(
        options: &Options,
        file: &KernelFile,
        kernel: &Kernel,
        subscribed: &[String],
        triggers: &[Trigger],
    ) -> Result<Self, Error> {
        let mut plan = Self { events: options.events.clone(), ..Self::default() };
        if options.args
            && kernel.banner().is_some()
            && kernel.btf().is_some()
            && let Err(missing) = kernel.capabilities().check(Capability::SyscallTypes)
        {
            plan.notices.push(format!(
                "the arguments of system calls are shown as numbers: {}; {}",
                missing.reason, missing.fix
            ));
        }
        if options.events.is_empty() && subscribed.is_empty() && options.fetch.is_empty() && triggers.is_empty() {
            return Ok(plan);
        }

        for name in kernel.syscalls().iter().flat_map(|syscalls| &syscalls.unprobed) {
            let [own, _] = syscall_events(name);
            let events = [SYS_ENTER, &own];
            if options
                .events
                .iter()
                .chain(subscribed)
                .any(|pattern| events.iter().any(|event| names_event(pattern, event, None)))
            {
                plan.notices.push(format!(
                    "the start of the system call {name} gives no event: its function has no mcount site"
                ));
            }
        }

        let own_events = event_names(kernel);
        let mut checker =
            Checker { options, file, kernel, own_events, modules: OnceCell::new(), types: OnceCell::new(), plan };
        for pattern in options.events.iter().chain(subscribed) {
            if !checker.own_events.iter().any(|event| names_event(pattern, event, None)) {
                checker.find_in_modules(pattern)?;
            }
        }
        for text in &options.fetch {
            let request = Request::parse(text)
                .map_err(|reason| Error::Usage(format!("cannot fetch '{}': {reason}", printable(text))))?;
            checker.check_request(&request)?;
            checker.plan.requests.push(request);
        }
        for trigger in triggers {
            checker.add_trigger(trigger).map_err(|error| match error {
                Error::Usage(reason) => bad_trigger(&trigger.text, &reason),
                other => other,
            })?;
        }
        Ok(checker.plan)
    }
}

impl Checker<'_> {
    fn modules(&self) -> Result<&ModuleFiles, Error> {
        if self.modules.get().is_none() {
            _ = self.modules.set(ModuleFiles::new(modules_at_hand(self.options, self.file)?));
        }
        Ok(self.modules.get().expect("it has just been set"))
    }

    fn types(&self) -> Option<&Arc<TypeIndex>> {
        self.types.get_or_init(|| self.kernel.type_index().map(Arc::new)).as_ref()
    }

    /// Returns the names of the modules that have events which `pattern` names.
    fn find_in_modules(&mut self, pattern: &str) -> Result<Vec<String>, Error> {
        let (modules, events): (_, Vec<_>) =
            self.modules()?.find_events(self.kernel, &self.own_events, pattern)?.into_iter().unzip();
        self.plan.module_events.extend(events.concat());
        Ok(modules)
    }

    /// Tries a request in a module's functions, or else in its events. Returns whether it has named any function.
    fn try_module(&self, check: &mut RequestCheck<'_>, name: &str) -> Result<bool, Error> {
        let bytes = self.modules()?.read(name).unwrap_or_default();
        let Some(file) = ModuleFile::parse(&bytes) else { return Ok(false) };
        let own_types = self.types().zip(file.btf()).and_then(|(types, section)| types.for_module(section));
        let (functions, variables) = file.symbols();
        let types = own_types.as_ref().or(self.types().map(|types| &**types));
        let scope = Scope { kernel: self.kernel, types, module_variables: Some(&variables) };
        let tried = check.len();
        check.try_functions(&scope, own_types.as_ref(), &functions, functions.iter().map(|(id, _)| id), Some(name));
        let has_functions = check.len() > tried;
        check.try_tracepoints(&scope, &file.tracepoints(self.kernel), Some(name));
        Ok(has_functions)
    }

    /// Has the trigger's calls or events recorded, with the values that its condition needs.
    fn add_trigger(&mut self, trigger: &Trigger) -> Result<(), Error> {
        let pattern = &trigger.pattern;
        let has_functions = self.check_request(&Request::new(pattern, &[]).map_err(Error::Usage)?)?;
        let mut expressions = trigger.expressions();
        if has_functions {
            self.plan.trigger_calls.push(pattern.clone());
            // Every call's result is recorded then.
            expressions.retain(|&text| text != "retval");
        } else if trigger.needs_duration() {
            return Err(Error::Usage("an event has no duration".into()));
        } else {
            let events = self.own_events.iter().filter(|event| names_event(pattern, event, None));
            let fields = Vec::from_iter(events.flat_map(|event| own_field_names(event)));
            expressions.retain(|text| !fields.contains(text));
        }
        if !expressions.is_empty() {
            let request = Request::new(pattern, &expressions).map_err(Error::Usage)?;
            self.check_request(&request)?;
            self.plan.requests.push(request);
        }
        Ok(())
    }

    /// Returns whether the request names functions, or may once a module has loaded. Otherwise it names events.
    fn check_request(&mut self, request: &Request) -> Result<bool, Error> {
        let (kernel, pattern) = (self.kernel, &request.pattern);
        let types = self.types().map(|types| &**types);
        let scope = Scope { kernel, types, module_variables: None };
        let init_sites = if self.options.boot { kernel.init_sites() } else { &[] };
        let functions = || kernel.sites().iter().chain(init_sites).map(|site| site.function);

        let mut check = RequestCheck::new(request);
        check.try_functions(&scope, types, kernel.functions(), functions(), None);
        let mut has_functions = !check.is_empty();
        check.try_kernel_events(&scope);
        if Pattern::new(pattern).module().is_some() && kernel.can_trace_modules() {
            let names = self.modules()?.named_by(pattern);
            if names.is_empty() {
                self.plan.notices.push(format!(
                    "'{pattern}' names a module whose file is not at hand, so it is checked only as that loads"
                ));
                return Ok(true);
            }
            for name in names {
                has_functions |= self.try_module(&mut check, name)?;
            }
            if check.is_empty() {
                return Err(Error::Usage(format!("no function or event matches '{pattern}'")));
            }
        } else if check.is_empty() {
            let is_event = pattern.contains([':', '/'])
                || self.plan.module_events.iter().any(|event| names_event(pattern, event, None));
            if !is_event {
                Candidates::new(kernel, functions().collect(), self.options.boot)
                    .matching(std::slice::from_ref(pattern))?;
            }
            for name in self.find_in_modules(pattern)? {
                self.try_module(&mut check, &name)?;
            }
        }

        self.plan.notices.extend(check.finish().map_err(Error::Usage)?);
        // To fetch at an event that is not recorded would make no sense.
        let known = self.own_events.iter().chain(&self.plan.module_events);
        let is_recorded = |event: &&String| self.plan.events.iter().any(|wanted| pattern::names_event(wanted, event));
        if !has_functions && !known.filter(is_recorded).any(|event| pattern::names_event(pattern, event)) {
            self.plan.events.push(pattern.clone());
        }
        Ok(has_functions)
    }
}
