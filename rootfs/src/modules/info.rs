//! What a module says about itself in its `.modinfo` section.

use object::{Object, ObjectSection};

/// The section's fields. A file that is no module has none.
pub struct ModuleInfo<'a>(&'a [u8]);

impl<'a> ModuleInfo<'a> {
    pub fn of(module: &'a [u8]) -> Self {
        let section = || object::File::parse(module).ok()?.section_by_name(".modinfo")?.data().ok();
        Self(section().unwrap_or_default())
    }

    fn values(&self, key: &'static str) -> impl Iterator<Item = &'a str> + use<'a> {
        let fields = self.0.split(|&byte| byte == 0).filter_map(|field| str::from_utf8(field).ok());
        fields.filter_map(move |field| field.strip_prefix(key)?.strip_prefix('='))
    }

    /// The release of the kernel that the module was built for.
    pub fn release(&self) -> Option<&'a str> {
        self.values("vermagic").next()?.split(' ').next()
    }

    pub fn aliases(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.values("alias")
    }

    /// The modules whose symbols it uses.
    pub fn dependencies(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.values("depends").flat_map(|names| names.split(',')).filter(|name| !name.is_empty())
    }

    /// The names and aliases of the modules that it would like to have loaded first.
    pub fn soft_dependencies(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.values("softdep").flat_map(|list| {
            list.split_whitespace().skip_while(|&word| word != "pre:").skip(1).take_while(|&word| word != "post:")
        })
    }
}
