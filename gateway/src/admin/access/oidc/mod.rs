//! People's logins through an OpenID Connect provider, the issuer.
//!
//! The API takes the issuer's ID token as a bearer token. The console gets one by the flow in [`code_flow`], and
//! trades it for a login of [`logins`], which can outlast it and can be ended. Either way the result is a [`Person`]
//! with groups. Their roles are looked up for each request, so a reload takes effect at once.

mod code_flow;
mod error;
mod id_token;
mod issuer;
mod keys;
mod logins;

use std::sync::Arc;

use keyweir_config::schema::Oidc as Settings;
use tokio::sync::Semaphore;

pub use self::{
    code_flow::{Answer, Ticket},
    error::LoginError,
    id_token::Person,
    logins::Logins,
};
use self::{id_token::IdToken, issuer::Issuer};
use crate::{session::ActiveConfig, store::Store};

/// Anybody can hand in a code, so only this many are taken to the issuer at one time.
const MAX_REDEMPTIONS: usize = 4;
/// How the JSON of a JWT's header starts, in base64.
const JWT_START: &str = "eyJ";

pub struct Oidc {
    issuer: Arc<Issuer>,
    redemptions: Semaphore,
    pub logins: Logins,
}

impl Oidc {
    /// It contacts nobody before the first login, so an issuer that is down stops nothing else.
    pub fn new(store: &Store) -> Self {
        let redemptions = Semaphore::new(MAX_REDEMPTIONS);
        Self { issuer: Arc::default(), redemptions, logins: Logins::new(store) }
    }

    /// The person behind a bearer token. `None` if it has the form neither of an ID token nor of a login.
    pub async fn person_with(&self, active: &ActiveConfig, token: &str) -> Option<Result<Person, LoginError>> {
        let settings = active.config.admin.oidc.as_ref()?;
        if Logins::is_token(token) {
            return Some(self.logins.find(settings, token).await);
        }
        match IdToken::parse(token) {
            Some(token) => Some(self.verify(active, settings, &token).await),
            None => token.starts_with(JWT_START).then(|| Err("the ID token is damaged or cut short".into())),
        }
    }

    /// The URL at which a browser asks the issuer for a code.
    pub async fn begin(
        &self,
        active: &ActiveConfig,
        ticket: &Ticket,
        redirect_uri: &str,
    ) -> Result<String, LoginError> {
        let settings = settings_of(active)?;
        let metadata = self.issuer.metadata(&active.upstream, settings).await?;
        Ok(code_flow::authorization_url(settings, &metadata, ticket, redirect_uri)?)
    }

    /// The person for whom the issuer gave a browser this answer.
    pub async fn finish(
        &self,
        active: &ActiveConfig,
        answer: &Answer,
        redirect_uri: &str,
    ) -> Result<Person, LoginError> {
        let settings = settings_of(active)?;
        let code = answer.code(settings)?;
        let metadata = self.issuer.metadata(&active.upstream, settings).await?;
        let turn = tokio::time::timeout(issuer::TIMEOUT, self.redemptions.acquire()).await;
        let _turn = turn.map_err(|_| LoginError::Unavailable("too many logins are under way".into()))?;
        let token = code_flow::redeem(active, settings, &metadata, &answer.ticket, code, redirect_uri).await?;
        let token = IdToken::parse(&token).ok_or("the issuer's ID token is not a signed JWT")?;
        if token.nonce() != Some(answer.ticket.nonce().as_str()) {
            return Err("the ID token is for another login: its `nonce` differs".into());
        }
        self.verify(active, settings, &token).await
    }

    async fn verify(&self, active: &ActiveConfig, settings: &Settings, token: &IdToken) -> Result<Person, LoginError> {
        // This comes first, so that a token which is plainly not for this gateway causes no fetch.
        let person = token.unverified_person(settings)?;
        if token.is_signed_by(&self.issuer.metadata(&active.upstream, settings).await?.keys) {
            return Ok(person);
        }
        // The issuer may have a new key.
        if token.is_signed_by(&self.issuer.refreshed(&active.upstream, settings).await?.keys) {
            return Ok(person);
        }
        Err("no key of the issuer has signed the ID token".into())
    }
}

pub fn settings_of(active: &ActiveConfig) -> Result<&Settings, LoginError> {
    Ok(active.config.admin.oidc.as_ref().ok_or("this gateway has no `[admin.oidc]`")?)
}
