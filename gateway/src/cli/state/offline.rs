//! Working on a state directory without a gateway's help.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, ensure};
use keyweir_broker::StateKey;
use keyweir_firewall::privileges::FileOwner;
use nix::unistd::getuid;

use super::keys::Keys;
use crate::{
    audit::{Audit, Layout, cursor::Cursor, read_public_key},
    cli::runtime,
    store::{self, DirectoryLock, StoreError, database_files, key_file},
};

/// Who runs this command, named as the admin API names a caller on its socket.
pub fn actor() -> String {
    format!("uid:{}", getuid())
}

/// Whether the directory has anything that is bound to a key.
pub fn has_state(state: &Path) -> bool {
    let [database, ..] = database_files(state);
    database.exists() || Layout::new(state).public_key().exists()
}

/// Locks a directory that has state.
pub fn lock_existing(state: &Path) -> anyhow::Result<DirectoryLock> {
    let none = || format!("there is no state in {}; name the gateway's `--state-dir`", state.display());
    ensure!(state.try_exists().with_context(|| format!("cannot read {}", state.display()))?, none());
    let lock = DirectoryLock::share(state)?;
    ensure!(has_state(state), none());
    Ok(lock)
}

/// The directory's key: `given` if that fits, or else that of its key file.
pub fn unlock(state: &Path, given: Option<StateKey>) -> anyhow::Result<StateKey> {
    let audit_key = read_public_key(&Layout::new(state).public_key()).ok();
    let unlocked = store::unlock(state, given, audit_key.as_ref().map(|key| &key[..]));
    if let Err(StoreError::MissingKey(_)) = unlocked {
        let path = key_file(state);
        anyhow::bail!(
            "{} is missing, so nothing was changed. Put the state key there, or pass `-c` with the configuration that \
             sets `[secrets] state_key`",
            path.display()
        );
    }
    Ok(unlocked?)
}

/// While the result lives, what root writes belongs to the directory's owner, so that the gateway can use it.
pub fn write_as_owner(state: &Path) -> anyhow::Result<Option<FileOwner>> {
    let Ok(directory) = fs::metadata(state) else { return Ok(None) };
    FileOwner::assume(directory.uid(), directory.gid()).context("cannot act as the state directory's owner")
}

/// Runs `act` with a chain of its own in the audit log.
pub fn with_audit<T>(
    state: &Path,
    key: &StateKey,
    keys: &Keys,
    act: impl AsyncFnOnce(&Audit) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    // Under the default settings, this command removes no file of the log.
    let audit = Audit::open(state, key.audit_key()?, Default::default())?;
    runtime()?.block_on(async {
        let outcome = act(&audit).await;
        let mut closed = audit.close().await;
        if keys.has_otlp_export() {
            // The next gateway sends each chain whose cursor was left behind.
            let mut chains = audit.chains().into_iter();
            closed = closed
                .and(chains.try_for_each(|chain| Cursor::create(audit.layout(), chain).map(drop)).map_err(Into::into));
        }
        if let Err(error) = closed {
            tracing::warn!("{error:#}");
        }
        outcome
    })
}
