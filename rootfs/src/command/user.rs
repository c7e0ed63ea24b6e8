//! The user that a command runs as.

use std::path::PathBuf;

/// The accounts of a guest that has no root of the host's.
pub const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/sh\n";
pub const GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The groups that list the user as a member.
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

fn records(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect())
}

impl User {
    pub fn root() -> Self {
        Self { name: "root".into(), uid: 0, gid: 0, groups: Vec::new(), home: "/root".into() }
    }

    /// Looks `wanted` up in the texts of /etc/passwd and /etc/group. It is a name or a number, and may have a colon and a
    /// group after it. A number needs no account.
    pub fn find(wanted: &str, passwd: &str, group: &str) -> Option<Self> {
        let (wanted, wanted_group) =
            wanted.trim().split_once(':').map_or((wanted.trim(), None), |(user, group)| (user, Some(group)));
        let account = records(passwd).find_map(|record| match record[..] {
            [name, _, uid, gid, _, home, _] if name == wanted || uid == wanted => Some(Self {
                name: name.into(),
                uid: uid.parse().ok()?,
                gid: gid.parse().ok()?,
                groups: Vec::new(),
                home: home.into(),
            }),
            _ => None,
        });
        let mut user = account.or_else(|| {
            let uid = wanted.parse().ok().filter(|&uid| uid != u32::MAX)?;
            Some(Self { name: wanted.into(), uid, gid: uid, groups: Vec::new(), home: "/".into() })
        })?;
        let groups = records(group).filter_map(|record| match record[..] {
            [name, _, gid, members] => Some((name, gid.parse::<u32>().ok()?, members)),
            _ => None,
        });
        let groups: Vec<_> = groups.collect();
        if let Some(wanted) = wanted_group {
            let named = groups.iter().find(|(name, ..)| *name == wanted).map(|&(_, gid, _)| gid);
            user.gid = named.or_else(|| wanted.parse().ok().filter(|&gid| gid != u32::MAX))?;
        }
        let is_member = |members: &str| members.split(',').any(|member| member == user.name);
        user.groups = groups.iter().filter(|(.., members)| is_member(members)).map(|&(_, gid, _)| gid).collect();
        Some(user)
    }

    /// Returns [`PASSWD`] and [`GROUP`] with this user in them.
    pub fn account_files(&self) -> (String, String) {
        let Self { name, uid, gid, home, .. } = self;
        let with = |file: &str, id: u32, line: String| {
            let has_id = records(file).any(|record| record[2] == id.to_string());
            if has_id { file.to_owned() } else { format!("{file}{line}\n") }
        };
        (
            with(PASSWD, *uid, format!("{name}:x:{uid}:{gid}:{name}:{}:/bin/sh", home.display())),
            with(GROUP, *gid, format!("{name}:x:{gid}:")),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_is_found_by_name_or_number_with_the_groups_that_list_it() {
        let passwd = "# comment\nada:x:1000:100:Ada:/home/ada:/bin/bash\r\n";
        let find = |wanted| User::find(wanted, passwd, "users:x:100:\nkvm:x:36:bob,ada\naudio:x:29:adam\n");
        let ada = User { name: "ada".into(), uid: 1000, gid: 100, groups: vec![36], home: "/home/ada".into() };
        for wanted in ["ada", " ada ", "1000", "ada:users", "1000:100"] {
            assert_eq!(find(wanted).as_ref(), Some(&ada), "{wanted}");
        }
        assert_eq!(find("2000:kvm").map(|user| (user.uid, user.gid)), Some((2000, 36)));
        for wanted in ["", "bob", "ada:absent", "-1", "4294967295"] {
            assert_eq!(find(wanted), None, "{wanted}");
        }
    }
}
