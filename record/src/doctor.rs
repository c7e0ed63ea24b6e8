//! Finds what this machine can do by trying it, and what a kernel supports by reading it.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use guestgraph_bts::Source;
use guestgraph_graph::End;
use guestgraph_guest::Architecture;
use guestgraph_rootfs::command::ShareDriver;
use guestgraph_rootfs::find_program;
use guestgraph_rootfs::modules::Modules;
use guestgraph_vmm::Host;
use guestgraph_wording::reword;
use serde::Serialize;

use crate::emulated::{HostKernel, find_qemu};
use crate::kernel_file::KernelFile;
use crate::native::{NativeHost, too_slow};
use crate::plan::drivers::Drivers;
use crate::plan::qemu::cpu_of;
use crate::{Engine, Error, HostChoice, Options, Recording, Streams, qemu, trial};

/// Whether one capability of the machine or of a kernel works.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The capability's name.
    #[serde(skip)]
    pub name: &'static str,
    /// Whether it works.
    pub ok: bool,
    /// What was found.
    pub reason: String,
    /// What to do, if it does not work.
    pub fix: Option<String>,
}

impl Check {
    fn of(name: &'static str, result: Result<String, Error>) -> Self {
        match result {
            Ok(found) => Self::passed(name, found),
            Err(error) => {
                let (reason, fix) = error.into_reason_and_fix();
                Self::failed(
                    name,
                    reason,
                    fix.unwrap_or_else(|| "see the reason; other checks may show its cause".into()),
                )
            }
        }
    }

    fn passed(name: &'static str, found: String) -> Self {
        Self { name, ok: true, reason: found, fix: None }
    }

    fn failed(name: &'static str, reason: String, fix: String) -> Self {
        Self { name, ok: false, reason, fix: Some(fix) }
    }
}

/// Something to try on this machine.
struct Trial {
    name: &'static str,
    /// Takes the kernel that was given for the emulated host, and describes what it has found.
    run: fn(Option<&Path>) -> Result<String, Error>,
}

const TRIALS: &[Trial] = &[
    Trial { name: "kvm", run: |_| kvm() },
    Trial { name: "breakpoint", run: |_| trace_builtin(HostChoice::Native, None, Engine::Breakpoint) },
    Trial { name: "inline", run: |_| trace_builtin(HostChoice::Native, None, Engine::Inline) },
    Trial { name: "native_linux", run: |_| native_linux() },
    Trial { name: "step", run: |_| branches(Source::Step) },
    Trial { name: "lbr", run: |_| branches(Source::Lbr) },
    Trial { name: "pt", run: |_| branches(Source::Pt) },
    Trial { name: "bts", run: |_| branches(Source::Bts) },
    Trial { name: "host-lbr", run: |_| branches(Source::HostLbr) },
    Trial { name: "busybox", run: |_| busybox() },
    Trial { name: "qemu", run: |_| Ok(find_qemu()?.display().to_string()) },
    Trial { name: "qemu_x86_64", run: |_| qemu_for(Architecture::X86_64) },
    Trial { name: "qemu_arm64", run: |_| qemu_for(Architecture::Arm64) },
    Trial { name: "qemu_ppc64", run: |_| qemu_for(Architecture::PowerPc64Le) },
    Trial { name: "qemu_ppc", run: |_| qemu_for(Architecture::PowerPc32) },
    Trial { name: "host_kernel", run: |given| Ok(HostKernel::find(given, None, false)?.path.display().to_string()) },
    Trial { name: "emulated_host", run: |given| trace_builtin(HostChoice::Emulated, given, Engine::Auto) },
];

/// Runs every trial of this machine, each when the iterator gets to it. The last boots the emulated host, which takes
/// some seconds.
pub fn checks(host_kernel: Option<&Path>) -> impl Iterator<Item = Check> {
    TRIALS.iter().map(move |trial| Check::of(trial.name, (trial.run)(host_kernel)))
}

/// Reads `kernel` without booting it, and gives a check for each capability that a kernel can have. The names are the
/// same for every kernel, and differ from all those of [`checks`].
///
/// It is an error only if the file is not a kernel that can be read.
pub fn kernel_checks(kernel: &Path) -> Result<Vec<Check>, Error> {
    let file = KernelFile::open(kernel)?;
    let symbols = file.symbols(&Options::new(&file.image_path)).ok();
    let findings = match &symbols {
        Some(kernel) => kernel.capabilities().findings(),
        None => file.capabilities()?.findings(),
    };
    let modules =
        file.image.release().and_then(|release| Modules::of(&file.image_path, &release).ok()).unwrap_or_default();
    let shares = Drivers { kernel: symbols.as_ref(), modules: &modules }.for_shares().map(|(driver, _)| match driver {
        ShareDriver::VirtioFs => "the host's folders come through virtio-fs".into(),
        ShareDriver::RelayedFuse => "the host's folders come through FUSE".into(),
        ShareDriver::NineP | ShareDriver::RelayedNineP => "the host's folders come through 9p".into(),
    });
    let checks = findings.into_iter().map(|finding| match finding.result {
        Ok(found) => Check::passed(finding.name, found),
        Err(missing) => Check::failed(finding.name, missing.reason, missing.fix),
    });
    Ok(checks.chain([Check::of("shares", shares)]).collect())
}

fn kvm() -> Result<String, Error> {
    let speed = NativeHost::open()?.speed;
    Ok(format!("{} works; a VM exit takes {:.1?}", Host::path().display(), speed.exit))
}

fn native_linux() -> Result<String, Error> {
    let speed = NativeHost::open()?.speed;
    if speed.runs_linux() {
        return Ok("guest kernels run on the CPU".into());
    }
    let fix = "nothing, if the emulated host works; for full speed use a machine with VT-x or AMD-V";
    Err(Error::lacking(too_slow(speed), fix))
}

fn branches(source: Source) -> Result<String, Error> {
    let host = NativeHost::open()?;
    trial::record_pattern(source, &host.kvm, host.speed)?.into_result(source)
}

/// Finds a QEMU in which the plugin can probe a guest of this architecture.
fn qemu_for(architecture: Architecture) -> Result<String, Error> {
    Ok(qemu::find_program_for(cpu_of(architecture))?.path.display().to_string())
}

fn busybox() -> Result<String, Error> {
    let Some(path) = find_program("busybox") else {
        let reason = "busybox is not installed, so a guest has no commands but those copied into it";
        return Err(Error::lacking(reason, "run `sudo apt-get install busybox-static`"));
    };
    Ok(path.display().to_string())
}

/// Records a recursion whose number of calls is known.
fn trace_builtin(host: HostChoice, host_kernel: Option<&Path>, engine: Engine) -> Result<String, Error> {
    const DEPTH: usize = 100;
    let started = Instant::now();
    let mut options = Options::new("builtin:deep");
    options.filter.roots.push("count_down".into());
    options.filter.depth = Some(DEPTH);
    options.host = host;
    options.host_kernel = host_kernel.map(Into::into);
    options.engine = engine;
    options.timeout = Some(Duration::from_secs(20));
    let outcome = Recording::prepare(&options)?.run(Streams::new(io::sink()))?;
    if outcome.summary.end != End::Poweroff || outcome.calls != DEPTH as u64 || outcome.lost != 0 {
        let end = outcome.summary.end.name();
        let reason = format!("the built-in kernel ended with '{end}', and {} of {DEPTH} calls recorded", outcome.calls);
        return Err(Error::lacking(reason, reword("use the other `Options::host`")));
    }
    Ok(format!("traced the built-in kernel in {:.2} s", started.elapsed().as_secs_f64()))
}
