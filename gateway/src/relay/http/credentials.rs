//! Which credential a request carries, and which secrets its reply is scrubbed of.

use std::sync::Arc;

use keyweir_broker::{
    inject::{self, Presented, Use},
    scrub::Scrubber,
};
use keyweir_config::{
    policy::{Permit, Provider},
    refusal::{Reason, Refusal},
};

use crate::{
    inspect::protocol::git,
    relay::path::{Context, credential_unavailable},
    session::{ActiveConfig, Session},
};

/// Which credential the request goes out with. Any but the placeholder of the permit's own provider is refused.
pub(super) fn examine(context: Context<'_>, permit: &Permit, presented: &Presented<'_>) -> Result<Use, Refusal> {
    let provider = permit.provider();
    let is_presented = |other: &&Arc<Provider>| {
        context.placeholder(other).is_some_and(|placeholder| presented.holds(&other.rules, &placeholder))
    };
    if let Some(other) = permit.neighbours().iter().find(is_presented) {
        return Err(Reason::ForeignCredential.refuse(format!(
            "the request holds the placeholder of `{}`, but this endpoint belongs to `{}`",
            other.name, provider.name
        )));
    }
    // `explain` has no placeholders to compare with.
    if !provider.rules.has_credential() || context.session().is_none() {
        return Ok(Use::Nothing);
    }
    let placeholder =
        context.placeholder(provider).ok_or_else(|| credential_unavailable("it has no placeholder yet"))?;
    inject::examine(permit, &placeholder, presented).map_err(|mut refusal| {
        if let Some(advice) = git::advice_on_own_login(presented.path.as_str()) {
            refusal.message = format!("{}. {advice}", refusal.message);
        }
        refusal
    })
}

/// Finds the secrets of every provider of the host. That is needed also for a request that went without one, since an
/// earlier request may have left it there.
pub(super) fn scrubber(session: &Session, active: &ActiveConfig, permit: &Permit) -> Option<Arc<Scrubber>> {
    let scrubber_of = |provider: &Arc<Provider>| {
        let credential = session.credential(active, &provider.name)?;
        let placeholder = session.placeholder(&provider.name)?;
        Some(session.scrubber(&provider.name, &credential, &placeholder))
    };
    if permit.neighbours().is_empty() {
        return scrubber_of(permit.provider());
    }
    Scrubber::join(permit.providers_of_host().filter_map(scrubber_of).collect())
}
