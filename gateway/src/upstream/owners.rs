//! Decides which requests may share connections to an origin.
//!
//! A server can bind a login to the connection that carried it, or to its TLS session. A login can be in any header
//! or in a body, so the gateway does not try to recognise one: each session has a pool of its own.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use keyweir_config::{policy::Permit, values::Name};
use parking_lot::Mutex;

use super::Pool;

/// Stands for one session. Its pool is closed once this has been dropped.
#[derive(Default)]
pub struct PoolOwner;

type OwnedPool = (Weak<PoolOwner>, Arc<Pool>);

#[derive(Default)]
pub struct Pools {
    /// By the owner's address, which the `Weak` keeps from being used again. A later session may take its name.
    of_sessions: Mutex<HashMap<usize, OwnedPool>>,
    of_providers: Mutex<HashMap<Name, Arc<Pool>>>,
}

impl Pools {
    /// Sessions share a pool only for a model API, whose requests are read and carry no key but the provider's.
    pub fn for_request(&self, owner: &Arc<PoolOwner>, permit: &Permit) -> Arc<Pool> {
        let provider = permit.provider();
        let has_shared_key = provider.rules.has_credential() && !provider.rules.takes_session_secret();
        if permit.dialect().is_some() && has_shared_key && !permit.allows_own_credentials() {
            return self.of_providers.lock().entry(provider.name.clone()).or_insert_with(Pool::for_models).clone();
        }
        let mut pools = self.of_sessions.lock();
        let entry = pools.entry(Arc::as_ptr(owner).addr());
        let (_, pool) = entry.or_insert_with(|| (Arc::downgrade(owner), Arc::default()));
        pool.clone()
    }

    /// Closes connections that have been idle too long, and those of sessions that have ended.
    pub(super) fn close_idle(&self) {
        self.of_providers.lock().values().for_each(|pool| pool.close_idle());
        self.of_sessions.lock().retain(|_, (owner, pool)| {
            pool.close_idle();
            let is_in_use = Arc::strong_count(pool) > 1 || !pool.is_empty();
            is_in_use && owner.strong_count() > 0
        });
    }
}
