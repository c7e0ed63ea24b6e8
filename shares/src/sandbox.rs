//! Has the host's kernel hold a server to its export, whatever the guest manages to make the server do.
//!
//! Landlock limits which files can be opened, made and removed. It knows nothing of modes and owners, which seccomp and
//! the loss of capabilities see to. All three apply to the calling thread, and cannot be undone.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, path_beneath_rules,
};
use libc::*;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

use crate::hidden::SYSTEM_DIRECTORIES;

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // The connection, and the host's files.
    SYS_read, SYS_write, SYS_writev, SYS_pread64, SYS_lseek, SYS_close, SYS_fcntl, SYS_fstat, SYS_newfstatat, SYS_statx,
    SYS_fstatfs, SYS_getdents64, SYS_readlinkat, SYS_name_to_handle_at,
    // What any Rust program needs.
    SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_brk, SYS_futex, SYS_getrandom, SYS_clock_gettime,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_exit, SYS_exit_group,
];
/// Nothing here can change an owner or an extended attribute. `mkdirat` ignores the set-id bits.
#[rustfmt::skip]
const FOR_WRITING: &[c_long] = &[
    SYS_pwrite64, SYS_ftruncate, SYS_fallocate, SYS_fsync, SYS_utimensat, SYS_mkdirat, SYS_symlinkat, SYS_linkat,
    SYS_unlinkat,
];

/// Confines the calling thread to the canonical path `directory`. Returns whether the kernel has Landlock.
pub fn enter(directory: &Path, is_writable: bool) -> Result<bool, Box<dyn Error>> {
    drop_capabilities()?;
    let has_landlock = limit_paths(directory, is_writable)?;
    seccompiler::apply_filter(&system_call_filter(is_writable)?)?;
    Ok(has_landlock)
}

/// A server that root has started can still use any file in its folder. But without `CAP_FSETID` a write takes away a
/// file's set-id bits, and without `CAP_MKNOD` no device node can be made.
fn drop_capabilities() -> std::io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective &= CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    sets.permitted = sets.effective;
    sets.inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, sets)?)
}

fn limit_paths(directory: &Path, is_writable: bool) -> Result<bool, Box<dyn Error>> {
    let all = AccessFs::from_all(ABI::V5);
    let never = AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::MakeSock | AccessFs::IoctlDev;
    let allowed: BitFlags<_> = if is_writable { all & !never } else { AccessFs::ReadFile | AccessFs::ReadDir };
    let status = Ruleset::default()
        .handle_access(all)?
        .create()?
        .add_rules(path_beneath_rules([directory], AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(exported_parts(directory)?, allowed))?
        .restrict_self()?;
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}

/// Landlock's rules can only allow. So to leave out the system directories, the host's root is allowed piece by piece.
fn exported_parts(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    if directory.parent().is_some() {
        return Ok(vec![directory.into()]);
    }
    let mut parts = Vec::new();
    for entry in directory.read_dir()? {
        let path = entry?.path();
        if !path.is_symlink() && !SYSTEM_DIRECTORIES.iter().any(|&system| path == Path::new(system)) {
            parts.push(path);
        }
    }
    Ok(parts)
}

fn system_call_filter(is_writable: bool) -> Result<BpfProgram, seccompiler::BackendError> {
    // Requires the bits of `mask` in an argument to be those of `value`.
    let having = |argument, mask: u32, value: u32| {
        let test = SeccompCmpOp::MaskedEq(mask.into());
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into())?])
    };
    let mut rules: BTreeMap<_, _> = ALWAYS.iter().map(|&call| (call, Vec::new())).collect();
    if is_writable {
        let set_id = S_ISUID | S_ISGID;
        rules.extend(FOR_WRITING.iter().map(|&call| (call, Vec::new())));
        rules.extend([
            (
                SYS_openat,
                vec![having(3, set_id, 0)?, having(2, (O_CREAT | O_TMPFILE & !O_DIRECTORY).cast_unsigned(), 0)?],
            ),
            (SYS_mknodat, vec![having(2, S_IFMT | set_id, S_IFREG)?, having(2, S_IFMT | set_id, S_IFIFO)?]),
            // A directory may have the other bit, and a filter cannot tell that from a file.
            (SYS_fchmod, vec![having(1, S_ISUID, 0)?]),
            (SYS_fchmodat, vec![having(2, S_ISUID, 0)?]),
            (SYS_renameat2, vec![having(4, RENAME_WHITEOUT, 0)?]),
        ]);
    } else {
        rules.insert(SYS_openat, vec![having(2, (O_ACCMODE | O_CREAT | O_TRUNC).cast_unsigned(), 0)?]);
    }
    let refusal = SeccompAction::Errno(EPERM.cast_unsigned());
    SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
