//! The directory of an agent's login file, shown without the login and otherwise writable.
//!
//! The real directory cannot be shown: a mount that covers the login falls away when a new login is renamed over it.
//! So the command gets a *view*, a directory on the same disk that holds a hard link to each other file. A change to a
//! file's contents is thus a change to the real file, and locks are shared. Subdirectories are the real ones, mounted.
//!
//! That leaves the names at the top level. [`LoginDirectory::sync`] carries a new, replaced or removed name across as it
//! happens. To tell which side changed, a second directory of links, the *base*, records what both last agreed on. All
//! of this is on disk, so the next run can save what a killed one left.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{
    mount_calls,
    mounts::{self, Omissions},
    sqlite,
};

/// How the name of a run's staging directory starts. It holds the view and the base.
const STAGE_PREFIX: &str = ".keyweir-run-";
/// Larger files are not compared by their contents.
const MAX_COMPARED_BYTES: u64 = 1 << 20;

pub(super) struct LoginDirectory {
    /// Where the command sees the view.
    path: PathBuf,
    /// Keeps the real directory in reach while the view covers it.
    real: File,
    stage: PathBuf,
    /// A lock on the staging directory, which tells other runs that it is in use.
    _in_use: File,
    /// The names of the login and of other secrets. They never cross.
    secrets: Vec<OsString>,
    /// The real files that the view follows. A name that appears later may be a half-written login, so it stays out.
    followed: BTreeSet<OsString>,
    databases: BTreeMap<OsString, sqlite::Reader>,
    /// Without it, changes cross at the next periodic check.
    changes: Option<Inotify>,
}

impl LoginDirectory {
    /// Covers `path` with a view, in which each of `omissions` has its substitute text.
    pub(super) fn mount(path: &Path, omissions: &Omissions<'_>, notes: &mut Vec<String>) -> io::Result<Self> {
        let real = File::open(path)?;
        let real_path = path_of(&real);
        let secrets: Vec<OsString> = omissions.keys().filter_map(|path| path.file_name()).map(Into::into).collect();
        // Runs take turns here, so that none takes another's new stage for an abandoned one. NFS has no such locks.
        let _ = real.lock();
        for name in names_in(&real_path).into_iter().filter(|name| is_stage(name)) {
            if let Ok(abandoned) = Self::open(path, &real, &name, &secrets) {
                notes.extend(abandoned.save());
            }
        }
        let stage = tempfile::Builder::new().prefix(STAGE_PREFIX).tempdir_in(&real_path)?.keep();
        let mut directory = Self::open(path, &real, stage.file_name().unwrap_or_default(), &secrets)?;
        let _ = real.unlock();
        directory.fill(omissions)?;
        Ok(directory)
    }

    /// Fails if a run that is still going has this stage.
    fn open(path: &Path, real: &File, stage_name: &OsStr, secrets: &[OsString]) -> io::Result<Self> {
        let real = real.try_clone()?;
        let stage = path_of(&real).join(stage_name);
        if !stage.symlink_metadata()?.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        let in_use = File::open(&stage)?;
        if let Err(fs::TryLockError::WouldBlock) = in_use.try_lock() {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(Self {
            path: path.into(),
            real,
            stage,
            _in_use: in_use,
            secrets: secrets.into(),
            followed: BTreeSet::new(),
            databases: BTreeMap::new(),
            changes: None,
        })
    }

    fn fill(&mut self, omissions: &Omissions<'_>) -> io::Result<()> {
        let (real, view) = (self.real(), self.view());
        // The directory may be part of a repository of dotfiles.
        fs::write(self.stage.join(".gitignore"), "*\n")?;
        fs::create_dir(self.base())?;
        fs::create_dir(&view)?;
        fs::set_permissions(&view, self.real.metadata()?.permissions())?;
        self.changes = watch(&[&real, &view]).ok();
        for (secret, text) in omissions {
            fs::write(view.join(secret.file_name().unwrap_or_default()), text.unwrap_or_default())?;
        }
        mount_calls::bind(&view, &self.path)?;
        for name in names_in(&real) {
            match self.show(&name) {
                // It was removed a moment ago.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                shown => shown?,
            }
        }
        self.sync();
        Ok(())
    }

    /// Adds one of the real directory's entries to the view.
    fn show(&mut self, name: &OsStr) -> io::Result<()> {
        let (real, shown) = (self.real().join(name), self.path.join(name));
        let found = real.symlink_metadata()?;
        if found.is_dir() {
            // Node programs lock by making a directory. As a mount point, a stale one could not be removed.
            if !is_stage(name) && !self.is_secret(name) && !name.as_encoded_bytes().ends_with(b".lock") {
                fs::create_dir(&shown)?;
                mount_calls::bind(&real, &shown)?;
            }
            return Ok(());
        }
        if !is_file_or_link(&found) || is_temporary(name) || self.may_hold_secret(name) {
            return Ok(());
        }
        match self.copy_link(&self.real(), &self.view(), name, None) {
            Ok(()) => _ = self.followed.insert(name.into()),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // No hard link can be made to another user's file, or on some file systems.
            Err(_) if found.is_symlink() => symlink(fs::read_link(&real)?, &shown)?,
            Err(_) => fs::write(&shown, "").and_then(|()| mount_calls::bind(&real, &shown))?,
        }
        Ok(())
    }

    /// Becomes readable when there is something to [`sync`](Self::sync).
    pub(super) fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.changes.as_ref().map(Inotify::as_fd)
    }

    /// Carries changed names across, both ways. What cannot cross now is left for [`save`](Self::save).
    pub(super) fn sync(&mut self) {
        if let Some(changes) = &self.changes {
            let _ = changes.read_events();
        }
        let mut names = names_in(&self.view());
        names.extend(names_in(&self.base()));
        names.extend(self.followed.iter().cloned());
        for name in &names {
            self.keep_database_open(name);
        }
        for name in names {
            // A journal that outlived its transaction on one side, however briefly, would undo that transaction.
            if !sqlite::is_rollback_journal(&name) || self.followed.contains(&name) {
                let _ = self.sync_name(&name);
            }
        }
    }

    fn sync_name(&mut self, name: &OsStr) -> io::Result<()> {
        if !self.may_cross(name) {
            return Ok(());
        }
        let (real, view, base) = (self.real(), self.view(), self.base());
        let [in_real, in_view, in_base] = [&real, &view, &base].map(|side| side.join(name).symlink_metadata().ok());
        if [&in_real, &in_view].into_iter().flatten().any(|found| !is_file_or_link(found)) {
            return Ok(());
        }
        let [in_real, in_view, in_base] = [in_real, in_view, in_base].map(|found| found.as_ref().map(identity));
        if in_view == in_base && in_real == in_base {
            Ok(())
        } else if in_view == in_base {
            // Only the real directory has changed.
            if in_real.is_none() {
                fs::remove_file(view.join(name))?;
                fs::remove_file(base.join(name))
            } else if self.followed.contains(name) && !self.may_hold_secret(name) {
                self.copy_link(&real, &view, name, in_view)
            } else {
                Ok(())
            }
        } else if in_view.is_none() {
            if in_real == in_base {
                fs::remove_file(real.join(name))?;
            }
            fs::remove_file(base.join(name))
        } else if in_real == in_base || in_real == in_view || in_real.is_none() {
            self.copy_link(&view, &real, name, in_real)?;
            if !is_temporary(name) && !sqlite::is_rollback_journal(name) {
                self.followed.insert(name.into());
            }
            Ok(())
        } else {
            // Both sides have a new file of this name. Each keeps its own, and `save` stores both.
            Ok(())
        }
    }

    /// Makes `name` in `to`, and in the base, the file that it is in `from`. Each is replaced in one step.
    ///
    /// `seen` is what the caller found in `to`. If that was nothing, a file made there since then is not replaced.
    fn copy_link(&self, from: &Path, to: &Path, name: &OsStr, seen: Option<Identity>) -> io::Result<()> {
        let [for_target, for_base] = ["next", "next-base"].map(|link| self.stage.join(link));
        for leftover in [&for_target, &for_base] {
            let _ = fs::remove_file(leftover);
        }
        fs::hard_link(from.join(name), &for_target)?;
        fs::hard_link(&for_target, &for_base)?;
        match seen {
            Some(_) => fs::rename(for_target, to.join(name))?,
            None => rename_to_free_name(&for_target, &to.join(name))?,
        }
        fs::rename(for_base, self.base().join(name))
    }

    /// Makes both sides use one write-ahead log for a database, for as long as the run lasts.
    fn keep_database_open(&mut self, name: &OsStr) {
        let path = self.base().join(name);
        if self.databases.get(name).is_some_and(|reader| reader.is_of(&path)) {
            return;
        }
        self.databases.remove(name);
        let Some(reader) = sqlite::Reader::open(&path) else { return };
        self.databases.insert(name.into(), reader);
        for log in sqlite::log_files(name) {
            self.followed.insert(log.clone());
            let _ = self.sync_name(&log);
            let _ = self.offer_empty_log(&log, &path);
        }
    }

    /// Gives both sides the same log file, unless they have one already.
    ///
    /// SQLite may be making its own at this moment. The empty one starts in the base and replaces nothing, so SQLite's
    /// counts as the only change, and takes its place.
    fn offer_empty_log(&mut self, name: &OsStr, database: &Path) -> io::Result<()> {
        if !self.may_cross(name) {
            return Ok(());
        }
        let empty = self.base().join(name);
        sqlite::create_log_file(&empty, database)?;
        for side in [self.view(), self.real()] {
            let _ = fs::hard_link(&empty, side.join(name));
        }
        self.sync_name(name)
    }

    fn may_cross(&self, name: &OsStr) -> bool {
        !self.is_named_like_secret(name) && !is_stage(name) && !self.belongs_to_unshared_database(name)
    }

    /// A database's log must not end up beside another database of the same name.
    fn belongs_to_unshared_database(&self, name: &OsStr) -> bool {
        let Some(database) = sqlite::database_of(name) else { return false };
        let [in_real, in_view] = [self.real(), self.view()].map(|side| identity_at(&side.join(database)));
        in_view.is_some() && in_real != in_view
    }

    /// Ends the view once the command has ended. Returns what the user should be told.
    pub(super) fn finish(mut self) -> Vec<String> {
        // The mount points in the view cannot be removed while they are in use.
        let _ = mount_calls::unmount(&self.path);
        self.sync();
        self.save()
    }

    /// Moves all that only the view has into the real directory, and removes the stage. It removes no real file.
    fn save(self) -> Vec<String> {
        let mut notes = Vec::new();
        let mut is_saved = true;
        let names = if self.view().is_symlink() { BTreeSet::new() } else { names_in(&self.view()) };
        // Decided before anything moves, so that a database and its log stay together.
        let clashes: BTreeSet<&OsStr> =
            names.iter().map(OsString::as_os_str).filter(|name| self.clashes(name)).collect();
        for name in names.iter().filter(|name| !self.is_secret(name)) {
            let clashes = clashes.contains(sqlite::database_of(name).unwrap_or(name)) || clashes.contains(&**name);
            is_saved &= self.save_name(name, clashes, &mut notes).is_ok();
        }
        if is_saved {
            // The base goes first: a name that only the base has would mean that the command removed it.
            let _ = fs::remove_dir_all(self.base());
            let _ = fs::remove_dir_all(&self.stage);
        } else {
            let stage = self.path.join(self.stage.file_name().unwrap_or_default());
            notes.push(format!("some of the command's files could not be moved, and remain in {}", stage.display()));
        }
        notes
    }

    /// Whether the view's entry cannot simply take its name in the real directory.
    fn clashes(&self, name: &OsStr) -> bool {
        let [in_real, in_view, in_base] = self.identities(name);
        let both_changed = in_real.is_some() && in_real != in_base && in_view != in_base && in_view != in_real;
        // The user's own CLI might write its next login into a file of such a name.
        both_changed || self.is_named_like_secret(name) || is_stage(name)
    }

    fn save_name(&self, name: &OsStr, clashes: bool, notes: &mut Vec<String>) -> io::Result<()> {
        let [in_real, in_view, in_base] = self.identities(name);
        let (from, to) = (self.view().join(name), self.real().join(name));
        if in_view == in_base || in_view == in_real {
            return Ok(());
        }
        if !clashes && in_real.is_some() && !from.symlink_metadata()?.is_dir() {
            return fs::rename(from, to);
        }
        if !clashes && in_real.is_some() {
            // The command has put a directory in a file's place.
            fs::remove_file(&to)?;
        }
        if !clashes {
            self.merge(Path::new(name), notes)
        } else if self.is_named_like_secret(name) || is_stage(name) || in_real.is_none() {
            self.keep_beside(Path::new(name), notes)
        } else {
            self.merge(Path::new(name), notes)
        }
    }

    /// Moves an entry from the view to the real directory, and replaces nothing there.
    fn merge(&self, entry: &Path, notes: &mut Vec<String>) -> io::Result<()> {
        let (from, to) = (self.view().join(entry), self.real().join(entry));
        let found = from.symlink_metadata()?;
        let Ok(existing) = to.symlink_metadata() else { return rename_to_free_name(&from, &to) };
        if found.is_dir() && existing.is_dir() {
            let names = fs::read_dir(&from)?.map(|child| Ok(child?.file_name())).collect::<io::Result<Vec<_>>>()?;
            return names.iter().try_for_each(|name| self.merge(&entry.join(name), notes));
        }
        let holds_nothing = !found.is_dir() && found.len() == 0;
        if holds_nothing || has_same_contents(&from, &to) { Ok(()) } else { self.keep_beside(entry, notes) }
    }

    /// Moves an entry from the view to the real directory, under a name that is this run's alone.
    fn keep_beside(&self, entry: &Path, notes: &mut Vec<String>) -> io::Result<()> {
        let run = self.stage.file_name().unwrap_or_default().to_string_lossy().replace(STAGE_PREFIX, "");
        let mut name = OsString::from(format!("keyweir-{run}."));
        name.push(entry.file_name().unwrap_or_default());
        let kept = entry.with_file_name(name);
        rename_to_free_name(&self.view().join(entry), &self.real().join(&kept))?;
        notes.push(format!(
            "the name {} was not free outside the sandbox, so the command's version is in {}",
            self.path.join(entry).display(),
            self.path.join(kept).display()
        ));
        Ok(())
    }

    fn is_secret(&self, name: &OsStr) -> bool {
        self.secrets.iter().any(|secret| secret == name)
    }

    fn is_named_like_secret(&self, name: &OsStr) -> bool {
        // Some copies have a prefix, as in `.set-aside-.credentials.json`.
        let text = name.to_string_lossy();
        let mut tails = text.match_indices('.').map(|(start, _)| OsStr::new(&text[start..])).chain([name]);
        tails.any(|tail| self.secrets.iter().any(|secret| mounts::is_named_after(tail, secret)))
    }

    /// Whether the real file of this name is a secret, or a copy of one.
    fn may_hold_secret(&self, name: &OsStr) -> bool {
        let real = self.real();
        let is_copy_of = |secret: &OsString| has_same_contents(&real.join(name), &real.join(secret));
        self.is_named_like_secret(name) || self.secrets.iter().any(is_copy_of)
    }

    /// In the real directory, the view and the base.
    fn identities(&self, name: &OsStr) -> [Option<Identity>; 3] {
        [self.real(), self.view(), self.base()].map(|side| identity_at(&side.join(name)))
    }

    fn real(&self) -> PathBuf {
        path_of(&self.real)
    }

    fn view(&self) -> PathBuf {
        self.stage.join("view")
    }

    fn base(&self) -> PathBuf {
        self.stage.join("base")
    }
}

/// A file's device and inode, which its hard links share.
type Identity = (u64, u64);

fn identity(found: &Metadata) -> Identity {
    (found.dev(), found.ino())
}

fn identity_at(path: &Path) -> Option<Identity> {
    path.symlink_metadata().ok().as_ref().map(identity)
}

/// A path that leads to an open directory, whatever has been mounted over it since.
fn path_of(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}

fn names_in(directory: &Path) -> BTreeSet<OsString> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name()).collect()
}

fn watch(directories: &[&Path]) -> nix::Result<Inotify> {
    let changes = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    for directory in directories {
        changes.add_watch(*directory, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE)?;
    }
    Ok(changes)
}

fn is_stage(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(STAGE_PREFIX.as_bytes())
}

/// A file that is still being written may be about to become the login.
fn is_temporary(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with(".tmp") || name.ends_with(".tmp") || name.contains(".tmp.")
}

/// Sockets and pipes do not cross: they would lead to a process on the other side.
fn is_file_or_link(found: &Metadata) -> bool {
    found.is_file() || found.is_symlink()
}

fn has_same_contents(first: &Path, second: &Path) -> bool {
    let (Ok(one), Ok(other)) = (first.symlink_metadata(), second.symlink_metadata()) else { return false };
    if one.is_symlink() && other.is_symlink() {
        return fs::read_link(first).ok() == fs::read_link(second).ok();
    }
    let is_comparable = one.is_file() && other.is_file() && (1..=MAX_COMPARED_BYTES).contains(&one.len());
    is_comparable
        && one.len() == other.len()
        && matches!((fs::read(first), fs::read(second)), (Ok(one), Ok(other)) if one == other)
}

fn rename_to_free_name(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks the flag. The caller has just seen that the name is free.
        Err(rustix::io::Errno::INVAL) => fs::rename(from, to),
        renamed => Ok(renamed?),
    }
}
