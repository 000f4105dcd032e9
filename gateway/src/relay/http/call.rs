//! An HTTP request as the request path sees it.

use std::sync::Arc;

use http::{
    HeaderMap, Method, Version,
    header::{CONTENT_ENCODING, CONTENT_TYPE, COOKIE, EXPECT, SEC_WEBSOCKET_EXTENSIONS, TE},
    request::Parts,
};
use keyweir_broker::{
    inject::{Outgoing, Presented, Use},
    placeholder::Placeholder,
};
use keyweir_config::{
    path::Path,
    policy::{ApprovedPermit, Permit, Profile, Provider, Target},
    refusal::{Reason, Refusal},
};

use super::{
    ClientConnection, RequestBody, credentials, head, leaks, links, model, protocol, registry, rewrite::Rewrite,
};
use crate::{
    capture::Recording,
    inspect::{
        leaks::Search,
        protocol::{links::HandedLink, registry::named::RegistryPart},
        usage::Demand,
    },
    relay::path::{Call, Context, LeakWatch, Parsed, Permitted, Report, RequestLine},
    session::{ActiveConfig, Session, approvals::Content},
    upstream::{Pool, Reach, Route},
};

/// A body of up to this size is held so that it can be sent again after a 401.
const MAX_REPLAY_SIZE: u64 = 1 << 20;

/// One request. The stages change its headers and its body into what will leave.
pub struct HttpCall<'a> {
    pub head: Parts,
    pub body: RequestBody,
    pub(super) connection: &'a ClientConnection,
    /// The destination, as the request came. Its `Host` header does not leave.
    target: Result<Target, Refusal>,
    /// The link that the request may be following.
    link: Option<Arc<HandedLink>>,
    /// Set if a registry's index has named the request's URL.
    pub(super) download: Option<Arc<RegistryPart>>,
    /// Set if the reply may name downloads.
    pub(super) registry_part: Option<Arc<RegistryPart>>,
    pub(super) is_websocket: bool,
    /// What is to be done to the reply.
    pub(super) rewrite: Option<Rewrite>,
    pub(super) way: Option<Way>,
    /// `None` if it is not captured.
    pub(super) recording: Option<Arc<Recording>>,
    /// Set if the body is to be searched for secrets as it streams.
    pub(super) leak_watch: Option<Box<LeakWatch>>,
    /// Whether it opens a WebSocket that is relayed message by message, and so may agree on no compression.
    pub(super) reads_messages: bool,
}

/// How a request gets to its origin.
pub(super) struct Way {
    /// Where it is sent, which `base_url` may change.
    pub destination: Target,
    /// `None` once it has been used.
    pub route: Option<Route>,
    pub pool: Arc<Pool>,
    pub http1_only: bool,
}

impl<'a> HttpCall<'a> {
    pub fn new(
        connection: &'a ClientConnection,
        head: Parts,
        mut body: RequestBody,
        session: Option<&Session>,
    ) -> Self {
        body.awaits_continue = head.headers.contains_key(EXPECT);
        let target = head::target(connection, &head);
        let find_link = |(session, target): (&Session, &Target)| session.links.find(target, &head.method, &head.uri);
        let link = session.zip(target.as_ref().ok()).and_then(find_link);
        let find_download = |(session, target): (&Session, &Target)| session.links.downloads.find(target, &head.uri);
        let download = session.zip(target.as_ref().ok()).and_then(find_download);
        let is_websocket = head::is_websocket(&head);
        Self {
            head,
            body,
            connection,
            target,
            link,
            download,
            registry_part: None,
            is_websocket,
            rewrite: None,
            way: None,
            recording: None,
            leak_watch: None,
            reads_messages: false,
        }
    }

    /// Whether it is a `GET` or `HEAD` with no body and no upgrade.
    pub(super) fn is_plain_read(&self) -> bool {
        matches!(self.head.method, Method::GET | Method::HEAD) && self.body.length() == Some(0) && !self.is_websocket
    }

    /// The headers that came with the link that the request follows. They are the origin's, not the workload's.
    pub(super) fn login_of_link(&self, permit: Option<&Permit>) -> Option<&HeaderMap> {
        Some(&self.link.as_ref().filter(|_| permit.is_some_and(Permit::follows_link))?.link.headers)
    }

    /// The request as it leaves, but for its secret. It takes the headers out of the call.
    pub(super) fn take_outgoing(&mut self, permit: &Permit, destination: &Target) -> Outgoing {
        let prefix = permit.provider().rules.base_url.as_ref().map_or("", |url| url.uri.path().trim_end_matches('/'));
        Outgoing {
            method: self.head.method.clone(),
            authority: destination.authority(),
            path: [prefix, self.head.uri.path()].concat(),
            query: self.head.uri.query().map(Into::into),
            headers: std::mem::take(&mut self.head.headers),
        }
    }

    /// Removes the headers that must not leave, before any check reads the others.
    fn clean_headers(&mut self, permit: &Permit) -> Result<(), Refusal> {
        head::check_framing(&self.head)?;
        let headers = &mut self.head.headers;
        head::remove_hop_headers(headers);
        head::join_cookies(headers);
        if permit.reads_replies() {
            head::accept_readable_encodings(headers, permit.dialect().is_some());
        }
        if self.reads_messages {
            headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        }
        if self.is_websocket {
            head::ask_for_upgrade(headers);
        }
        Ok(())
    }

    fn check_websocket(&self, permit: &Permit, path: &Path<'_>) -> Result<(), Refusal> {
        let is_unknown_to_dialect = || permit.dialect().is_some_and(|dialect| dialect.socket(path).is_none());
        if self.is_websocket && (is_unknown_to_dialect() || permit.provider().rules.protocol().is_some()) {
            return Err(Reason::WebsocketNotInspected.refuse("this WebSocket's messages cannot be inspected; use HTTP"));
        }
        Ok(())
    }

    /// Whether the credential needs the whole body at hand: to sign it, or to send it again after a 401.
    fn must_hold_for(&self, credential: Use, context: Context<'_>) -> Result<bool, Refusal> {
        let headers = &self.head.headers;
        match credential {
            Use::Signature if keyweir_broker::inject::has_signed_chunks(headers) => {
                Err(Reason::UnreadableBody.refuse("a body that is signed chunk by chunk cannot be signed anew"))
            }
            Use::Signature => Ok(keyweir_broker::inject::lacks_payload_hash(headers)),
            Use::Token => {
                let limit = MAX_REPLAY_SIZE.min(context.config.limits.body.0 as u64);
                let is_small = self.body.length().is_some_and(|length| length <= limit);
                let is_untouched = self.body.read.is_empty();
                Ok(is_small && is_untouched && !headers.contains_key(EXPECT) && !headers.contains_key(TE))
            }
            Use::Nothing | Use::Own => Ok(false),
        }
    }

    fn presented<'b>(&'b self, path: &'b Path<'_>) -> Presented<'b> {
        Presented { path, query: self.head.uri.query(), headers: &self.head.headers }
    }
}

impl Call for HttpCall<'_> {
    fn line(&self) -> RequestLine {
        RequestLine { method: self.head.method.clone(), uri: self.head.uri.clone() }
    }

    fn target(&self) -> Result<Target, Refusal> {
        self.target.clone()
    }

    fn overriding_methods(&self) -> Vec<Result<Method, Refusal>> {
        head::overriding_methods(&self.head).collect()
    }

    fn is_meant_for(&self, provider: &Provider, placeholder: Option<&Placeholder>, path: &Path<'_>) -> bool {
        placeholder.is_some_and(|placeholder| self.presented(path).holds(&provider.rules, placeholder))
    }

    fn permit_for_link(&self, profile: &Profile, parsed: &Parsed<'_>) -> Option<Permit> {
        let is_plain = !self.is_websocket && parsed.overrides.is_empty();
        if let Some(download) = self.download.as_ref().filter(|_| is_plain && self.is_plain_read()) {
            return profile.permit_download(&download.provider, &parsed.target, parsed.method, &parsed.path);
        }
        let link = self.link.as_ref().filter(|_| is_plain)?;
        links::permit(link, profile, parsed, self.body.length() != Some(0))
    }

    fn credential(&mut self, context: Context<'_>, permit: &Permit, path: &Path<'_>) -> Result<Use, Refusal> {
        self.check_websocket(permit, path)?;
        if let Some(link) = self.link.as_ref().filter(|_| permit.follows_link()) {
            links::use_its_login(link, &mut self.head.headers);
        }
        registry::remove_clients_login(self, permit);
        self.reads_messages = permit.reads_replies() || context.config.leaks.is_some();
        self.clean_headers(permit)?;
        credentials::examine(context, permit, &self.presented(path))
    }

    async fn inspect(
        &mut self,
        context: Context<'_>,
        request: &Permitted<'_>,
        report: &mut Report,
    ) -> Result<Option<Demand>, Refusal> {
        let (permit, provider) = (&request.permit, request.permit.provider());
        if let Some(link) = self.link.as_ref().filter(|_| permit.follows_link()) {
            links::note(link, &mut report.notes);
        }
        if provider.rules.protocol().is_some() {
            self.rewrite = Box::pin(protocol::inspect(context, request, self, &mut report.notes)).await?;
        }
        registry::prepare(self, permit, &mut report.notes);
        if self.must_hold_for(request.credential, context)? {
            self.body.hold(context).await?;
        }
        let demand = match permit.dialect() {
            Some(dialect) => model::inspect(context, request, dialect, self, &mut report.stripped).await?,
            // An `opaque` endpoint is not read, but what it spends still counts.
            None => Demand { input_bytes: self.body.length().unwrap_or(0), ..Demand::default() },
        };
        self.body.count_unread(context)?;
        // A cookie is a credential too. Clients keep a CDN's without being asked, so it is removed, not refused.
        let bars_cookies = provider.rules.has_credential() && !permit.allows_own_credentials();
        if bars_cookies && self.head.headers.remove(COOKIE).is_some() {
            report.stripped.push("cookie".into());
        }
        let Parsed { method, path, .. } = &request.parsed;
        let spends = provider.dialect.as_ref().is_some_and(|dialect| dialect.spends(method, path));
        Ok(spends.then_some(demand))
    }

    async fn find_leak(
        &mut self,
        context: Context<'_>,
        search: Arc<Search>,
        report: &Report,
    ) -> Result<Option<Refusal>, Refusal> {
        leaks::find(context, search, self, report).await
    }

    async fn hold_content(&mut self, context: Context<'_>) -> Result<Content, Refusal> {
        self.body.hold(context).await?;
        let body = self.body.share_read();
        leaks::check_held(context, self).await?;
        let header = |name| {
            let values = self.head.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
            values.collect::<Vec<_>>().join(", ")
        };
        Ok(Content {
            query: self.head.uri.query().map(Into::into),
            content_type: Some(header(CONTENT_TYPE)).filter(|kind| !kind.is_empty()),
            encoding: header(CONTENT_ENCODING),
            body,
        })
    }

    async fn route(
        &mut self,
        session: &Session,
        active: &ActiveConfig,
        permit: &ApprovedPermit,
    ) -> Result<(), Refusal> {
        let provider = permit.provider();
        let destination = provider.rules.base_url.as_ref().map_or_else(|| permit.target().clone(), Target::from);
        let login_pool = self.connection.pool_for_login(&self.head.headers);
        // Servers take a login that is bound to its connection only over HTTP/1.1.
        let has_bound_login = login_pool.is_some() && destination.tls && self.head.version < Version::HTTP_2;
        let pool = login_pool.unwrap_or_else(|| active.upstream.pools.for_request(&session.pool_owner, permit));
        let reach = Reach::Workload(provider, &session.lookups);
        let route = active.upstream.route(&destination, reach, (!self.is_websocket).then_some(&*pool)).await?;
        self.way =
            Some(Way { destination, route: Some(route), pool, http1_only: self.is_websocket || has_bound_login });
        Ok(())
    }
}
