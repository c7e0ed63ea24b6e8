//! Chooses the host that a plan runs on.

use guestgraph_graph::Store;
use guestgraph_qemu::Program;
use guestgraph_wording::reword;
use tracing::info;

use crate::control::Inbox;
use crate::emulated::EmulatedHost;
use crate::native::NativeHost;
use crate::plan::Plan;
use crate::{Error, HostChoice, Options, Outcome, Streams, qemu, session};

/// What a trace's header calls this machine's own KVM.
pub const NATIVE: &str = "native";

/// A place where a plan can run.
pub enum Host {
    Native(NativeHost),
    Emulated(EmulatedHost),
    Qemu(Program),
}

/// The host that was chosen for a plan.
pub struct ChosenHost {
    pub host: Host,
    /// One line about the choice, if the user should know of it.
    pub notice: Option<String>,
}

impl Host {
    /// Returns the name that the trace's header gives this host.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Native(_) => NATIVE,
            Self::Emulated(_) => "emulated",
            Self::Qemu(_) => "qemu",
        }
    }

    /// Runs `plan` to its end. The trace goes to `store`.
    pub fn run(
        self,
        plan: Plan,
        store: impl Store + 'static,
        streams: Streams,
        inbox: Option<&Inbox>,
    ) -> Result<Outcome, Error> {
        match self {
            Self::Native(host) => host.run(&plan, store, streams, inbox),
            Self::Emulated(host) => host.run(plan, store, streams, inbox),
            Self::Qemu(program) => session::qemu::run(&plan, &program, store, streams, inbox),
        }
    }
}

/// Finds the host that `options` ask for, or else the best one that can run `plan`.
pub fn choose(options: &Options, plan: &Plan) -> Result<ChosenHost, Error> {
    let too_slow = |native: &NativeHost| if plan.is_linux() { native.too_slow_for_linux() } else { None };
    let chosen = match options.host {
        _ if let Some(plan) = &plan.qemu => {
            ChosenHost { host: Host::Qemu(qemu::find_program_for(plan.cpu)?), notice: None }
        }
        HostChoice::Emulated => ChosenHost { host: find_emulated(options, plan)?, notice: None },
        HostChoice::Native => {
            let native = NativeHost::open()?;
            let notice =
                too_slow(&native).map(|reason| format!("{reason}; {}", reword("`HostChoice::Emulated` is faster")));
            ChosenHost { host: Host::Native(native), notice }
        }
        _ => match NativeHost::open() {
            Ok(native) => match too_slow(&native) {
                None => ChosenHost { host: Host::Native(native), notice: None },
                Some(reason) => fall_back_to_emulated(options, plan, &reason, None)?,
            },
            Err(error) => {
                let (reason, fix) = error.into_reason_and_fix();
                fall_back_to_emulated(options, plan, &reason, fix.as_deref())?
            }
        },
    };
    info!(host = chosen.host.name(), asked_for = ?options.host, notice = chosen.notice, "chose a host");
    Ok(chosen)
}

fn find_emulated(options: &Options, plan: &Plan) -> Result<Host, Error> {
    let guest_kernel = plan.is_linux().then_some(options.kernel.as_path());
    let has_disks = !plan.disks.is_empty();
    EmulatedHost::find(options.host_kernel.as_deref(), guest_kernel, has_disks).map(Host::Emulated)
}

/// `reason` says why the native host cannot be used, and `native_fix` how to change that.
fn fall_back_to_emulated(
    options: &Options,
    plan: &Plan,
    reason: &str,
    native_fix: Option<&str>,
) -> Result<ChosenHost, Error> {
    match find_emulated(options, plan) {
        Ok(host) => Ok(ChosenHost { host, notice: Some(format!("{reason}; using the emulated host")) }),
        Err(error) => {
            let fix = native_fix.map(|fix| format!("; {fix}")).unwrap_or_default();
            Err(Error::Emulated(format!("{reason}{fix}. The emulated host cannot stand in: {error}")))
        }
    }
}
