//! Plans the detours of all the functions of a kernel or of a module.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Detour, Landmarks, Unprobeable, Wanted, plan};
use crate::arch::{Code, Transfer};
use crate::{Arch, FunctionId, Functions, Site, SpecialCode, linux};

/// The text that detours are planned for.
pub struct Text<'a> {
    pub arch: &'static dyn Arch,
    pub functions: &'a Functions,
    pub special_code: &'a [Option<SpecialCode>],
    pub code: &'a dyn Fn(FunctionId) -> Code<'a>,
    /// The mcount sites.
    pub sites: &'a [Site],
    /// Whether the functions that have none are to get an entry site too.
    pub needs_entries: bool,
    /// Whether no probe may be at an address, which can be outside this text.
    pub is_never_probed: &'a dyn Fn(u64) -> bool,
    /// The functions that are hooked, each with the instruction that its hook can be on without a detour.
    pub hooks: HashMap<FunctionId, Option<Range<u64>>>,
}

/// What detours add to a kernel or to a module. Each list is in address order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DetourSet {
    pub detours: Vec<Detour>,
    #[serde(skip)]
    pub entries: Vec<Site>,
    #[serde(skip)]
    pub returns: Vec<Site>,
    /// The functions whose entries were to be probed, and cannot be.
    pub obstacles: Vec<(FunctionId, Unprobeable)>,
    /// The functions that can return without passing an exit site.
    pub with_unseen_returns: Vec<FunctionId>,
}

impl DetourSet {
    /// `landmarks` has what the text's tables and data say. What its code says is added here.
    pub fn plan(text: &Text<'_>, mut landmarks: Landmarks<'_>) -> Self {
        text.sites.iter().for_each(|site| landmarks.fix_site(site.address));
        let is_return_thunk = |address| {
            text.functions.at(address).is_some_and(|id| text.special_code[id.index()] == Some(SpecialCode::ReturnThunk))
        };
        let mut labels = HashSet::new();
        for (id, function) in text.functions.iter() {
            let owner = function.name().split_once(linux::COLD_SUFFIX).map(|(owner, _)| owner);
            landmarks.add_code((text.code)(id), owner);
            text.arch.for_each_transfer((text.code)(id), &mut |address, transfer| match transfer {
                Transfer::FallThrough => _ = labels.insert(function.extent().end),
                Transfer::Jump(target) if (text.is_never_probed)(target) && !(landmarks.is_patched_target)(target) => {
                    landmarks.add_exit_site(address);
                }
                // The kernel's table lacks the returns of the few files that objtool does not process.
                Transfer::Jump(target) if is_return_thunk(target) => landmarks.add_exit_site(address),
                _ => {}
            });
        }
        landmarks.sort();

        let has_site: HashSet<FunctionId> = text.sites.iter().map(|site| site.function).collect();
        let mut set = Self::default();
        for (id, function) in text.functions.iter() {
            let (start, kind) = (function.extent().start, text.special_code[id.index()]);
            if !kind.is_some_and(SpecialCode::is_thunk) && !(text.is_never_probed)(start) {
                let needs_entry = text.needs_entries && kind.is_none() && !has_site.contains(&id);
                if needs_entry && labels.contains(&start) {
                    set.obstacles.push((id, Unprobeable::NotAFunction));
                }
                let has_all_returns = set.add(text, &landmarks, id, needs_entry && !labels.contains(&start));
                set.with_unseen_returns.extend((!has_all_returns).then_some(id));
            }
        }
        set
    }

    /// Plans the detour of one function, and says whether all its returns will be seen.
    fn add(&mut self, text: &Text<'_>, landmarks: &Landmarks<'_>, function: FunctionId, entry: bool) -> bool {
        let (code, hook) = ((text.code)(function), text.hooks.get(&function));
        let wanted = Wanted { entry, hook: hook.is_some(), hook_in_place: hook.cloned().flatten() };
        let planned = plan(text.arch, code, landmarks, &wanted);
        match planned.obstacle {
            Some(obstacle) => self.obstacles.push((function, obstacle)),
            None if entry && !planned.has_all_returns => {
                self.obstacles.push((function, Unprobeable::NoRoomAtReturn));
                return self.add(text, landmarks, function, false);
            }
            None if entry => self.entries.push(Site { address: text.arch.entry_point(code), function }),
            None => {}
        }
        self.returns.extend(planned.returns.into_iter().map(|address| Site { address, function }));
        self.detours.extend(planned.detour);
        planned.has_all_returns
    }
}
