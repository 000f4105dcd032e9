//! Each provider's credential, and the one way to it: a permit.

mod scram;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use keyweir_config::{
    Config,
    policy::{ApprovedPermit, Provider},
    schema::{AwsKeys as AwsKeyRefs, Mode},
    source::{SecretRef, Source},
    values::{Name, Place},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::scram::{ScramAnswered, ScramStarted};
use crate::{
    Context, Error, OwnSecrets, Secret, SessionSecrets, Sources, TokenStore,
    history::{History, Value},
    inject::{self, ACCOUNT_HEADER, Outgoing, Use},
    oauth::Login,
    placeholder::Placeholder,
    private_key, reply,
    scrub::Scrubber,
    secret::sensitive_header,
    sigv4,
    sources::{AwsKeys, Reading, mistakes},
};

pub struct Broker {
    sources: Arc<Sources>,
    credentials: BTreeMap<Name, Arc<Credential>>,
}

pub struct Credential {
    provider: Arc<Provider>,
    sources: Arc<Sources>,
    login: Option<Arc<Login>>,
    history: Arc<Mutex<History>>,
    /// The value that one session has brought, where the provider takes that.
    session_secret: Option<Secret>,
    /// The last value that has passed [`Self::token`], so that each request need not check it again.
    checked_token: Mutex<Option<Secret>>,
}

/// A credential's value, for the request that was permitted.
pub struct Lease {
    credential: Arc<Credential>,
    value: Arc<Value>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Health {
    pub provider: String,
    pub source: String,
    /// `ok`, `login_needed` or `unavailable`.
    pub status: String,
    pub detail: String,
}

impl Broker {
    /// What has not changed since `previous` keeps its cached values and its refresh under way.
    pub fn new(config: &Config, own_secrets: &OwnSecrets, store: Arc<dyn TokenStore>, previous: Option<&Self>) -> Self {
        let sources = own_secrets.sources.clone();
        let kept = previous.filter(|previous| Arc::ptr_eq(&previous.sources, &sources));
        let credential = |provider: &Arc<Provider>| {
            let earlier = previous.and_then(|previous| previous.credential(&provider.name));
            let same = earlier.filter(|earlier| kept.is_some() && earlier.provider.rules.oauth == provider.rules.oauth);
            let new_login = || {
                let rules = provider.rules.oauth.clone()?;
                Some(Login::new(provider.name.clone(), rules, sources.clone(), store.clone()))
            };
            Arc::new(Credential {
                provider: provider.clone(),
                sources: sources.clone(),
                login: same.map_or_else(new_login, |same| same.login.clone()),
                history: earlier.map(|earlier| earlier.history.clone()).unwrap_or_default(),
                session_secret: None,
                checked_token: Mutex::default(),
            })
        };
        let providers = config.providers.iter().filter(|(_, provider)| provider.rules.has_credential());
        let credentials = providers.map(|(name, provider)| (name.clone(), credential(provider))).collect();
        Self { sources, credentials }
    }

    pub fn credential(&self, provider: &Name) -> Option<&Arc<Credential>> {
        self.credentials.get(provider)
    }

    /// The credential that a session with these secrets of its own uses for a provider.
    pub fn credential_of_session(&self, provider: &Name, secrets: &SessionSecrets) -> Option<Arc<Credential>> {
        let shared = self.credential(provider)?;
        let Some(own) = secrets.get(provider).filter(|_| shared.provider.rules.takes_session_secret()) else {
            return Some(shared.clone());
        };
        Some(Arc::new(Credential {
            provider: shared.provider.clone(),
            sources: shared.sources.clone(),
            login: None,
            history: own.history.clone(),
            session_secret: Some(own.value.clone()),
            checked_token: Mutex::default(),
        }))
    }

    /// Leases the credential for one request. An unlisted request, which `--warn` or a person let through, gets none.
    ///
    /// This is the only way to a provider's secret, and it takes an approved permit:
    ///
    /// ```
    /// # use keyweir_broker::{Broker, inject::Use};
    /// # use keyweir_config::policy::Permit;
    /// async fn lease(broker: &Broker, permit: Permit) {
    ///     if let Ok(approved) = permit.approve_if_unasked() {
    ///         let _ = broker.release(&approved, Use::Token, &Default::default()).await;
    ///     }
    /// }
    /// ```
    ///
    /// A permit that may still need a person will not do, nor will one that is known to:
    ///
    /// ```compile_fail,E0308
    /// # use keyweir_broker::{Broker, inject::Use};
    /// # use keyweir_config::policy::Permit;
    /// async fn lease(broker: &Broker, permit: Permit) {
    ///     let _ = broker.release(&permit, Use::Token, &Default::default()).await;
    /// }
    /// ```
    ///
    /// ```compile_fail,E0308
    /// # use keyweir_broker::{Broker, inject::Use};
    /// # use keyweir_config::policy::PendingPermit;
    /// async fn lease(broker: &Broker, permit: PendingPermit) {
    ///     let _ = broker.release(&permit, Use::Token, &Default::default()).await;
    /// }
    /// ```
    ///
    /// An approved permit cannot be made up:
    ///
    /// ```compile_fail,E0423
    /// # use keyweir_config::policy::{ApprovedPermit, Permit};
    /// fn forge(permit: Permit) -> ApprovedPermit {
    ///     ApprovedPermit(permit)
    /// }
    /// ```
    ///
    /// There is no way round, through the broker's sources or through a secret at hand:
    ///
    /// ```compile_fail,E0616
    /// fn read(broker: &keyweir_broker::Broker) {
    ///     let _ = &broker.sources;
    /// }
    /// ```
    ///
    /// ```compile_fail,E0624
    /// fn read(secret: &keyweir_broker::Secret) {
    ///     let _ = secret.as_bearer();
    /// }
    /// ```
    pub async fn release(
        &self,
        permit: &ApprovedPermit,
        usage: Use,
        secrets: &SessionSecrets,
    ) -> Result<Option<Lease>, Error> {
        // A login's own protocol keeps its secret off the wire.
        let may_have_one = permit.is_login() || (permit.target().tls && permit.rule().is_some());
        if !may_have_one || !matches!(usage, Use::Token | Use::Signature) {
            return Ok(None);
        }
        match self.credential_of_session(&permit.provider().name, secrets) {
            Some(credential) => credential.lease(usage == Use::Signature).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn health(&self) -> Vec<Health> {
        let mut all = Vec::new();
        for credential in self.credentials.values() {
            all.push(credential.health().await);
        }
        all
    }

    /// Waits for refreshes that are under way, whose new tokens would otherwise be lost.
    pub async fn settle(&self) {
        for login in self.credentials.values().filter_map(|credential| credential.login()) {
            login.settle().await;
        }
    }
}

impl Credential {
    pub fn login(&self) -> Option<&Arc<Login>> {
        self.login.as_ref()
    }

    /// Where the credential comes from, for people to read.
    pub fn source(&self) -> String {
        let rules = &self.provider.rules;
        match (&rules.secret, &rules.oauth) {
            (Some(secret), _) => secret.to_string(),
            (_, Some(_)) => format!("oauth:{}", self.provider.name),
            _ => format!("sigv4:{}", self.provider.name),
        }
    }

    /// Reads the secret if that takes no network and no other program, so that a missing one shows at the start.
    pub async fn preload(self: &Arc<Self>) -> Result<(), Error> {
        self.local_secret().await.map(drop)
    }

    async fn local_secret(self: &Arc<Self>) -> Result<Option<Secret>, Error> {
        if self.session_secret.is_some() {
            return Ok(self.session_secret.clone());
        }
        let secret = self.provider.rules.secret.as_ref();
        match secret.filter(|secret| matches!(secret.source, Source::Env(_) | Source::File(_))) {
            Some(secret) => self.lease(false).await.and(self.sources.get(secret).await).map(Some),
            None => Ok(None),
        }
    }

    pub async fn new_placeholder(self: &Arc<Self>) -> Result<Placeholder, Error> {
        Placeholder::new(&self.provider.rules, self.local_secret().await.ok().flatten().as_ref())
    }

    /// Finds every recent value of this credential. A caller that keeps the result saves the next one the work.
    pub fn scrubber(&self, placeholder: &Placeholder) -> Arc<Scrubber> {
        let mut history = self.history.lock();
        if let Some(scrubber) = history.scrubbers.get(&placeholder.token).and_then(Weak::upgrade) {
            return scrubber;
        }
        let mut pairs = Vec::new();
        for value in &history.values {
            match Value::clone(value) {
                Value::Token { secret, account } => {
                    // Where the secret is a whole Basic login, a server may repeat its password alone.
                    if self.provider.rules.inject.contains(&Place::Basic) {
                        let password = secret.expose().splitn(2, |byte| *byte == b':').nth(1);
                        pairs.extend(password.map(|password| (Secret::new(password), &*placeholder.token)));
                    }
                    pairs.push((secret, &*placeholder.token));
                    pairs.extend(account.map(|account| (account, &*placeholder.account)));
                }
                Value::Aws(AwsKeys { id, secret, session_token }) => {
                    pairs.extend([(id, &*placeholder.aws_key_id), (secret, &*placeholder.aws_secret)]);
                    pairs.extend(session_token.map(|token| (token, &*placeholder.aws_secret)));
                }
            }
        }
        let scrubber = Scrubber::new(&pairs);
        // S3's clients read an object's size from `Content-Length`, which a change of length would cost.
        let only_signs = self.provider.rules.secret.is_none() && self.login.is_none();
        let scrubber = Arc::new(if only_signs { scrubber.fitted() } else { scrubber });
        history.scrubbers.retain(|_, scrubber| scrubber.strong_count() > 0);
        history.scrubbers.insert(placeholder.token.clone(), Arc::downgrade(&scrubber));
        scrubber
    }

    /// The secrets that requests have lately been given, without the ids that go with them.
    pub(crate) fn recent_secrets(&self) -> Vec<Secret> {
        let secrets_of = |value: &Arc<Value>| match Value::clone(value) {
            Value::Token { secret, .. } => [Some(secret), None],
            Value::Aws(AwsKeys { secret, session_token, .. }) => [Some(secret), session_token],
        };
        self.history.lock().values.iter().flat_map(secrets_of).flatten().collect()
    }

    async fn lease(self: &Arc<Self>, signature: bool) -> Result<Lease, Error> {
        let value = match (&self.provider.rules.secret, &self.login) {
            (Some(source), _) if !signature => Value::Token { secret: self.token(source).await?, account: None },
            (_, Some(login)) if !signature => {
                let access = login.access().await?;
                Value::Token { secret: access.token, account: access.account }
            }
            _ => Value::Aws(Box::pin(self.aws_keys()).await?),
        };
        Ok(Lease { credential: self.clone(), value: self.history.lock().remember(value) })
    }

    /// Checked here, so that a value that cannot be sent shows in `health` and before a request is on record.
    async fn token(&self, source: &SecretRef) -> Result<Secret, Error> {
        if let Some(secret) = &self.session_secret {
            return Ok(secret.clone());
        }
        let secret = self.sources.get(source).await?;
        if self.checked_token.lock().as_ref() == Some(&secret) {
            return Ok(secret);
        }
        let secret = self.checked(secret, source)?;
        if self.provider.rules.mode == Mode::Ssh {
            private_key::read(&secret).context(source)?;
        }
        // A query or a Basic login is encoded, so it takes a binary secret.
        let is_raw = |place: &Place| matches!(place, Place::Bearer | Place::Header(_) | Place::Path(_));
        if self.provider.rules.inject.iter().any(is_raw) && secret.expose().iter().any(u8::is_ascii_control) {
            return Err(Error(format!("{source}: the secret has more than one line, or a control character")));
        }
        *self.checked_token.lock() = Some(secret.clone());
        Ok(secret)
    }

    /// Refuses a secret that was saved with something else around it.
    fn checked(&self, secret: Secret, source: &SecretRef) -> Result<Secret, Error> {
        match mistakes::find(&secret, &self.provider.rules.inject) {
            Some(mistake) => Err(Error(format!("{source}: {mistake}"))),
            None => Ok(secret),
        }
    }

    async fn aws_keys(&self) -> Result<AwsKeys, Error> {
        let Some(AwsKeyRefs { access_key_id: Some(id), secret_access_key: Some(secret), session_token }) =
            &self.provider.rules.aws
        else {
            return self.sources.aws_keys().await;
        };
        let mut reading = Reading::of(&self.sources);
        let session_token = match session_token {
            Some(token) => Some(self.checked(reading.get(token).await?, token)?),
            None => None,
        };
        let id = self.checked(reading.get(id).await?, id)?;
        let secret = self.checked(reading.get(secret).await?, secret)?;
        Ok(AwsKeys { id, secret, session_token })
    }

    pub async fn health(self: &Arc<Self>) -> Health {
        let (status, detail) = match &self.login {
            Some(login) => login.health().await,
            None if self.provider.rules.takes_session_secret() => ("ok", "each session brings its own".into()),
            None => match self.lease(self.provider.rules.secret.is_none()).await {
                Ok(_) => match self.provider.rules.secret_refs().find_map(|secret| self.sources.failure(secret)) {
                    Some(error) => ("ok", format!("the last good value is in use: {error}")),
                    None => ("ok", String::new()),
                },
                Err(error) => ("unavailable", error.0),
            },
        };
        Health { provider: self.provider.name.to_string(), source: self.source(), status: status.into(), detail }
    }
}

impl Lease {
    /// `body` is the whole body, where the gateway holds it.
    pub fn apply(&self, request: &mut Outgoing, body: Option<&[u8]>, placeholder: &Placeholder) -> Result<(), Error> {
        reply::ask_for_plain(&mut request.headers);
        let mut apply = || match &*self.value {
            Value::Aws(keys) => sigv4::sign_anew(request, body, keys),
            Value::Token { secret, account } => {
                if let Some(account) = account {
                    request.headers.insert(ACCOUNT_HEADER, sensitive_header(&[account.expose()])?);
                }
                inject::swap(request, &self.credential.provider.rules, &placeholder.token, secret)
            }
        };
        // `context` would have the source spelled out for every request.
        apply().map_err(|error| Error(format!("{}: {error}", self.credential.source())))
    }

    /// The private key of a provider in the mode "ssh".
    pub(crate) fn ssh_key(&self) -> Option<&Secret> {
        let Value::Token { secret, .. } = &*self.value else { return None };
        (self.credential.provider.rules.mode == Mode::Ssh).then_some(secret)
    }

    /// Notes that the provider did not answer 401.
    pub fn accepted(&self) {
        self.credential.history.lock().accepted = true;
    }

    /// After a 401: a newer value, if there is one. All who were refused the same value share one renewal.
    pub async fn renew(&self) -> Result<Option<Self>, Error> {
        let Value::Token { secret, .. } = &*self.value else { return Ok(None) };
        let credential = &self.credential;
        {
            let mut history = credential.history.lock();
            let is_current =
                history.values.iter().find(|value| matches!(***value, Value::Token { .. })) == Some(&self.value);
            if is_current && history.start_renewal() {
                credential.login.iter().for_each(|login| login.reject(secret));
                credential.provider.rules.secret.iter().for_each(|source| credential.sources.expire(source));
            }
        }
        Ok(Some(credential.lease(false).await?).filter(|renewed| renewed.value != self.value))
    }
}
