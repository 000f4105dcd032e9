//! Replacing the configuration of a running gateway.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use keyweir_config::{Config, values::Name};
use tokio::task::block_in_place;

use super::{Listening, Registry, Removed, close, fleet::is_outage};
use crate::{
    audit::record::{self, ConfigOutcome},
    session::{ActiveConfig, takeover::ConfigFiles},
};

impl Registry {
    /// Takes a new configuration whole, or leaves everything as it is. `load` may block on the disk.
    pub async fn reload(
        &self,
        load: impl FnOnce() -> anyhow::Result<(Config, ConfigFiles)>,
        actor: &str,
    ) -> anyhow::Result<()> {
        let mut removed = self.changes.lock().await;
        // Rules must be able to change during an outage. What needs the database is done when that is back.
        let _ = self.catch_up_in_turn(&mut removed).await;
        let mut sockets = HashMap::new();
        let (audit, actor) = (&self.gateway.audit, Some(actor));
        let reloaded = match self.prepare(load, &mut removed, &mut sockets).await {
            Ok((active, files)) => {
                self.gateway.switch(active);
                self.gateway.takeover.config_files.store(files.into());
                let mut reconciled = self.reconcile(&mut removed, &mut sockets, actor).await;
                if reconciled.as_ref().is_err_and(is_outage) {
                    tracing::warn!(
                        "the configuration is in force, and the sessions follow it when the database is back"
                    );
                    self.reconcile_later();
                    reconciled = Ok(());
                }
                audit.note(None, &record::Config { outcome: ConfigOutcome::Loaded, detail: None, actor });
                reconciled.context("the configuration is in force, but a standing session could not be made")
            }
            Err(error) => {
                let detail = format!("{error:#}");
                audit.note(
                    None,
                    &record::Config { outcome: ConfigOutcome::Rejected, detail: detail.lines().next(), actor },
                );
                Err(error)
            }
        };
        sockets.into_values().for_each(close);
        reloaded
    }

    /// Does all that can fail before anything changes. The sockets of new standing sessions go into `sockets`.
    async fn prepare(
        &self,
        load: impl FnOnce() -> anyhow::Result<(Config, ConfigFiles)>,
        removed: &mut Removed,
        sockets: &mut HashMap<Name, Listening>,
    ) -> anyhow::Result<(ActiveConfig, ConfigFiles)> {
        let (config, files) = block_in_place(load)?;
        let active = block_in_place(|| self.gateway.prepare(config))?;
        check_reloadable(&self.gateway.active().config, &active.config)?;
        for (name, options) in self.missing_standing_sessions(&active.config) {
            self.index.read().check_free(name, options, |other| !other.standing)?;
            // A path that an outgoing standing session holds is free only after the switch.
            if !self.all().iter().any(|other| options.shares_way_in(&other.identity.options) && other.is_at_home()) {
                sockets.insert(name.clone(), self.listen(options)?);
            }
        }
        for session in self.all() {
            match self.complete_placeholders(removed, &session, &active).await {
                Err(error) if is_outage(&error) => break,
                completed => completed?,
            }
        }
        Ok((active, files))
    }
}

fn check_reloadable(old: &Config, new: &Config) -> anyhow::Result<()> {
    ensure!(old.dns == new.dns, "a change to `dns` needs a restart");
    let fixed = [
        ("listen", old.listen == new.listen),
        ("router", old.router == new.router),
        ("audit", old.audit == new.audit),
        ("export", old.export == new.export),
        ("store", old.store == new.store),
        ("secrets.state_key", old.secrets.state_key == new.secrets.state_key),
    ];
    for (section, is_same) in fixed {
        ensure!(is_same, "a change to `{section}` needs a restart, or `keyweir serve --takeover`");
    }
    Ok(())
}
