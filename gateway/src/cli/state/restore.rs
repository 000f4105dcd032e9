//! `keyweir state restore`.

use std::{
    fs::File,
    io::{self, BufReader},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use keyweir_broker::{SealingKey, StateKey};

use super::{
    keys::{self, KeyOptions},
    offline,
};
use crate::{
    admin::client::has_gateway,
    cli::output::{plain, print},
    maintenance::{
        backup_file::BackupFile,
        refuse_in_fleet,
        restore::{OpenedBackup, Plan, Restored},
        retired_keys::RetiredKeys,
        revival::{Fate, Revive},
        sole_use,
    },
    store::{DirectoryLock, StoreError, key_file, staging::if_present},
};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The backup, or `-` for standard input
    file: PathBuf,
    /// Where the key that made the backup is, as in file:PATH or env:NAME, if that is not this directory's key
    #[arg(long, value_name = "SOURCE")]
    backup_key: Option<String>,
    /// Bring this session back even if nothing here can tell whether it was revoked since
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    revive: Vec<String>,
    /// The same for every such session. One that is known to have ended never comes back
    #[arg(long, conflicts_with = "revive")]
    revive_all: bool,
    #[command(flatten)]
    keys: KeyOptions,
}

pub fn run(options: Options, state: &Path) -> anyhow::Result<()> {
    let instead = "Restore a dump with `pg_restore`; or restore this file into a new state directory, and move that in \
         with `keyweir state migrate`";
    refuse_in_fleet(state, instead)?;
    let unusable = || format!("cannot restore {}, so nothing was changed", options.file.display());
    let file = read(&options.file).with_context(unusable)?;
    ensure!(
        !has_gateway(state),
        "a gateway is running in {}, and a restore replaces the sessions that it serves, so nothing was changed. Stop \
         the gateway first",
        state.display()
    );
    let mut keys = options.keys.load()?;
    let configured = keys.configured()?;
    let backup_key = keys.fetch(keys::source("--backup-key", options.backup_key.as_deref())?)?;

    // Nothing is made until the backup has opened, not even the directory.
    let _owner = offline::write_as_owner(state)?;
    let early_lock = state.exists().then(|| DirectoryLock::make_and_share(state)).transpose()?;
    let in_file = || if_present(StateKey::read_file(&key_file(state))).context("cannot read state.key");
    let own_key = if configured.is_some() { configured } else { in_file()? };
    let key = key_of_backup(&file, own_key.as_ref(), backup_key.as_ref(), state).with_context(unusable)?;
    let backup = OpenedBackup { database: file.decrypt(&key).with_context(unusable)?, key, mark: file.header.log };

    let lock = early_lock.map_or_else(|| DirectoryLock::make_and_share(state), Ok)?;
    let sole_use = sole_use(&lock, state, &[])?;
    let key = unlock(state, own_key.clone())?;
    let revive = if options.revive_all { Revive::All } else { Revive::Named(options.revive.clone()) };
    let plan = Plan::make(&sole_use, key.clone(), backup, &revive)?;
    let restored =
        offline::with_audit(state, &key, &keys, async |audit| plan.carry_out(audit, &offline::actor()).await)?;

    report(&restored)?;
    if own_key.is_none() {
        print(format_args!("This directory has a new key, in {}. Keep a copy elsewhere.", key_file(state).display()))?;
    }
    Ok(())
}

fn read(path: &Path) -> anyhow::Result<BackupFile> {
    if path.as_os_str() == "-" {
        return BackupFile::read(io::stdin().lock());
    }
    BackupFile::read(BufReader::new(File::open(path)?))
}

/// The key that opens the backup: the one that was given for it, the directory's own, or one that a rekey has retired.
fn key_of_backup(
    file: &BackupFile,
    own: Option<&StateKey>,
    given: Option<&StateKey>,
    state: &Path,
) -> anyhow::Result<SealingKey> {
    let wanted = &file.header.key;
    let needed = format!("the state key that made it, for which `keyweir audit key` printed {}", plain(wanted));
    if let Some(given) = given {
        ensure!(given.public_id()? == *wanted, "`--backup-key` is the wrong key. It needs {needed}");
        return Ok(given.sealing_key());
    }
    let Some(own) = own else {
        bail!(
            "there is no state key here. It needs {needed}. Copy that to {}, or pass `-c` with the configuration that \
             sets `[secrets] state_key`",
            key_file(state).display()
        );
    };
    if own.public_id()? == *wanted {
        return Ok(own.sealing_key());
    }
    let retired = RetiredKeys::read(state)?.find(own, wanted);
    retired
        .with_context(|| format!("the state key here is the wrong key. It needs {needed}; pass `--backup-key SOURCE`"))
}

/// With no audit log to tell the key by, the database does. A damaged one cannot, and is about to be replaced.
fn unlock(state: &Path, own_key: Option<StateKey>) -> anyhow::Result<StateKey> {
    match (offline::unlock(state, own_key.clone()), own_key) {
        (Err(error), Some(key)) if matches!(error.downcast_ref(), Some(StoreError::Damaged(_))) => Ok(key),
        (unlocked, _) => unlocked,
    }
}

fn report(restored: &Restored) -> io::Result<()> {
    let sessions = &restored.sessions;
    let list = |heading: &str, names: &[&str]| match names {
        [] => Ok(()),
        names => print(format_args!("{heading}: {}", plain(&names.join(", ")))),
    };
    print(format_args!("Restored the backup of {}.", to_seconds(&restored.made)))?;
    list("Sessions that go on", &sessions.with_fate(&Fate::Kept))?;
    if let Ok(until) = &restored.log_complete_until {
        let heading = format!("Sessions that are back, as the audit log shows no end up to {}", to_seconds(until));
        list(&heading, &sessions.with_fate(&Fate::Restored))?;
    }
    list("Sessions that are back on your word", &sessions.with_fate(&Fate::Revived))?;
    for (name, fate) in &sessions.fates {
        if let Fate::Ended(how) = fate {
            print(format_args!("Left out, as it has ended ({}): {}", plain(how), plain(name)))?;
        }
    }
    list("Left out, as their rows are damaged", &sessions.with_fate(&Fate::Damaged))?;
    let unknown = sessions.with_fate(&Fate::Unknown);
    if let (Err(why), false) = (&restored.log_complete_until, unknown.is_empty()) {
        list("Left out, as they may have been revoked since", &unknown)?;
        print(format_args!("  That cannot be told, because {why}."))?;
        print("  If you know that they were not, restore again with `--revive NAME` or `--revive-all`.")?;
    }
    let replaced: Vec<&str> = sessions.replaced.iter().map(String::as_str).collect();
    list("Sessions that were here and are gone now", &replaced)?;

    print(match restored.knows_spending {
        true => "Spending did not go back: each total is the higher of the backup's and the one that was here.",
        false => "Spending since the backup is not counted, except for any that the database here had.",
    })?;
    if restored.logins_from_backup > 0 {
        print(format_args!(
            "OAuth logins from the backup: {}. One whose refresh token has been rotated since needs a new login.",
            restored.logins_from_backup
        ))?;
    }
    restored.kept.as_ref().map_or(Ok(()), |kept| print(format_args!("What was here is kept in {}.", kept.display())))
}

/// A record's time without its fraction.
fn to_seconds(time: &str) -> String {
    format!("{}Z", plain(time.split_once('.').map_or(time, |(seconds, _)| seconds)))
}
