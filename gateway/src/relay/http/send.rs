//! Sends a request that the request path has cleared. This is the one place where a secret enters a request.

use std::{
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use http::{
    HeaderValue, Method, Request, Response, StatusCode, Uri, Version,
    header::{CONTENT_LENGTH, EXPECT, HOST, IF_RANGE, RANGE, TRANSFER_ENCODING},
};
use hyper::body::{Body, Incoming};
use keyweir_broker::{Lease, inject::Outgoing};
use keyweir_config::{
    policy::ApprovedPermit,
    refusal::{Reason, Refusal},
};

use super::{
    HttpCall, Reply,
    call::Way,
    credentials,
    download::{Download, ReplyReader, range},
    leaks,
    rewrite::Rewrite,
    upgrade,
};
use crate::{
    relay::path::{Cleared, Report, credential_unavailable},
    session::{ActiveConfig, Session},
    upstream::{Connection, Progress, Reach, Route, Upload},
};

/// The head of a reply, and the connection that it came on.
type Answered = (Response<Incoming>, Connection);

/// One request on its way out. It may be sent more than once.
struct Sender<'a, 'c> {
    session: &'a Session,
    active: &'a ActiveConfig,
    permit: &'a ApprovedPermit,
    lease: Option<Lease>,
    call: &'a mut HttpCall<'c>,
    /// The request without its secret.
    outgoing: Outgoing,
    /// Whether the whole body is at hand, so that the request can be sent again.
    is_replayable: bool,
    way: Way,
    progress: Arc<Progress>,
}

/// Sends the request, and returns its reply as that begins.
pub(super) async fn forward(
    active: &ActiveConfig,
    cleared: Cleared,
    call: &mut HttpCall<'_>,
    report: &Report,
) -> Result<Reply, Refusal> {
    let Cleared { permit, lease, mut exchange, .. } = cleared;
    let session = exchange.session.clone();
    let way = call.way.take().ok_or_else(|| Reason::UpstreamConnect.refuse("the request has no route"))?;
    let mut sender = Sender {
        session: &session,
        active,
        permit: &permit,
        lease,
        outgoing: call.take_outgoing(&permit, &way.destination),
        is_replayable: call.body.held().is_some(),
        call,
        way,
        progress: exchange.progress.clone(),
    };
    let ((reply, connection), reader) = sender.fetch().await.inspect_err(|refusal| {
        let Progress { finished, turned_away, .. } = &*sender.progress;
        exchange.ran_before_error = finished.load(Relaxed) && !turned_away.load(Relaxed);
        exchange.fail(refusal);
    })?;
    let Sender { way, .. } = sender;
    exchange.status = Some(reply.status());
    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(upgrade::open_websocket(call, permit, report, (reply, connection), reader, exchange));
    }
    let memory = session.memory.for_buffers(&active.config.limits);
    let (head, body) = reply.into_parts();
    Download::new(body, reader, exchange, memory, (way.pool, way.destination, connection)).into_reply(head).await
}

impl Sender<'_, '_> {
    /// Gets the head of the reply, and works out how its body must be read.
    async fn fetch(&mut self) -> Result<(Answered, ReplyReader), Refusal> {
        let (mut reply, mut connection) = self.send_with_fresh_credential().await?;
        let scrubber = credentials::scrubber(self.session, self.active, self.permit);
        let mut wanted = None;
        if scrubber.is_some() && self.outgoing.method == Method::GET && range::is_compressed_part(&reply) {
            let (part, _) = reply.into_parts();
            (reply, connection) = Box::pin(self.send_without_range()).await?;
            // If the two do not fit, the workload gets the second reply, as from a server that has no ranges.
            wanted = range::within(&part.headers, &reply);
            if wanted.is_some() {
                reply = Response::from_parts(part, reply.into_body());
            }
        }
        if self.lease.is_some() {
            keyweir_broker::reply::screen(self.permit, reply.headers_mut());
        }
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS && !self.call.is_websocket {
            return Err(Reason::UnreadableReply.refuse("the origin switched protocols unasked"));
        }
        let must_decode = self.call.rewrite.as_ref().is_some_and(Rewrite::reads_body);
        let mut reader =
            ReplyReader::new(&reply, &self.outgoing.method, self.permit.provider(), scrubber, must_decode)?;
        reader.wanted = wanted;
        Ok(((reply, connection), reader))
    }

    async fn send_without_range(&mut self) -> Result<Answered, Refusal> {
        let headers = &mut self.outgoing.headers;
        headers.remove(IF_RANGE);
        if headers.remove(RANGE).is_none() || !self.is_replayable {
            let message = "a part of a compressed reply cannot be scrubbed; ask for all of it, or use `Range`";
            return Err(Reason::UnreadableReply.refuse(message));
        }
        self.send().await
    }

    /// After a 401, renews the credential and sends the request once more.
    async fn send_with_fresh_credential(&mut self) -> Result<Answered, Refusal> {
        let mut answered = self.send().await?;
        let is_refused = |(reply, _): &Answered| reply.status() == StatusCode::UNAUTHORIZED;
        if let Some(lease) = self.lease.as_ref().filter(|_| is_refused(&answered)) {
            // It is renewed also where the body is gone, so that the workload's own retry succeeds.
            let renewed = Box::pin(lease.renew()).await.map_err(credential_unavailable)?;
            if renewed.is_some() && self.is_replayable {
                drop(answered);
                self.lease = renewed;
                answered = Box::pin(self.send()).await?;
            }
        }
        if let Some(lease) = self.lease.as_ref().filter(|_| !is_refused(&answered)) {
            lease.accepted();
        }
        Ok(answered)
    }

    /// An origin may close a pooled connection just as it is used. Only what it cannot have acted on is sent again.
    async fn send(&mut self) -> Result<Answered, Refusal> {
        loop {
            let mut connection = self.connect().await?;
            let request = self.build(connection.is_http2())?;
            let host = &self.way.destination.host;
            let Some(sent) = self.unless_silent(pin!(connection.send(request))).await else {
                return Err(
                    Reason::UpstreamTimeout.refuse(format!("{host} sent no reply within `[limits] first_byte`"))
                );
            };
            let is_turned_away = match &sent {
                Ok(reply) => !reply.status().is_success(),
                Err(error) => was_turned_away(error.error()),
            };
            self.progress.turned_away.store(is_turned_away, Relaxed);
            let mut error = match sent {
                Ok(reply)
                    if connection.is_to_proxy() && reply.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED =>
                {
                    let message = format!("the upstream proxy answered {}", reply.status());
                    return Err(Reason::UpstreamConnect.refuse(message));
                }
                Ok(reply) => return Ok((reply, connection)),
                Err(error) => error,
            };
            if let Some(refusal) = self.progress.refusal.get() {
                return Err(refusal.clone());
            }
            let is_harmless_twice = self.outgoing.method.is_safe() || is_turned_away;
            match error.take_message() {
                Some(unsent) if connection.reused => self.call.body.unread = unsent.into_body().into_rest(),
                _ if connection.reused && self.is_replayable && is_harmless_twice => {}
                _ => {
                    return Err(Reason::UpstreamConnect.refuse(format!("{host} gave no reply: {}", error.into_error())));
                }
            }
        }
    }

    async fn connect(&mut self) -> Result<Connection, Refusal> {
        let (upstream, way) = (&self.active.upstream, &mut self.way);
        let route = match way.route.take() {
            Some(route) => route,
            None => {
                let reach = Reach::Workload(self.permit.provider(), &self.session.lookups);
                upstream.route(&way.destination, reach, None).await?
            }
        };
        match route {
            Route::Open(connection) => Ok(connection),
            Route::New(checked) => upstream.open(&way.destination, checked, &way.pool, way.http1_only).await,
        }
    }

    /// `None` if no reply comes in time. The time counts from the last byte sent, so that a long upload is not cut.
    async fn unless_silent<T>(&self, mut reply: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let mut is_sent = self.progress.finished.load(Relaxed);
        loop {
            let before = self.progress.bytes.load(Relaxed);
            match tokio::time::timeout(self.active.config.limits.first_byte.0, &mut reply).await {
                Ok(reply) => return Some(reply),
                Err(_) if is_sent || self.progress.bytes.load(Relaxed) == before => return None,
                Err(_) => is_sent = self.progress.finished.load(Relaxed),
            }
        }
    }

    /// Frames the request anew, and puts its secret in.
    fn build(&mut self, is_http2: bool) -> Result<Request<Upload>, Refusal> {
        let body = &mut self.call.body;
        let mut upload = Upload::new(body.share_read(), self.progress.clone());
        if let Some(rest) = body.take_unread() {
            upload = upload.followed_by(rest, self.session.memory.for_buffers(&self.active.config.limits))?;
            if let Some(watch) = &self.call.leak_watch {
                upload.screen_with(leaks::screen(watch.restarted(), &self.outgoing.headers));
            }
        }
        let mut outgoing = self.outgoing.clone();
        set_framing(&mut outgoing, &upload, is_http2);
        let awaits_continue = body.awaits_continue && !self.is_replayable && !is_http2;
        if !awaits_continue {
            outgoing.headers.remove(EXPECT);
        }
        if let Some((lease, placeholder)) =
            self.lease.as_ref().zip(self.session.placeholder(&self.permit.provider().name))
        {
            let whole_body = self.is_replayable.then_some(&body.read[..]);
            lease.apply(&mut outgoing, whole_body, &placeholder).map_err(credential_unavailable)?;
        }
        let mut request = into_request(outgoing, upload, is_http2)
            .map_err(|_| Reason::BadPath.refuse("the URL is too long or malformed"))?;
        if !is_http2 {
            // hyper keeps the case of header names there, in a type that it does not export.
            *request.extensions_mut() = self.call.head.extensions.clone();
        }
        if awaits_continue {
            Upload::await_continue(&mut request);
        }
        Ok(request)
    }
}

fn set_framing(outgoing: &mut Outgoing, upload: &Upload, is_http2: bool) {
    let headers = &mut outgoing.headers;
    match upload.size_hint().exact() {
        Some(0) if !headers.contains_key(CONTENT_LENGTH) => {}
        Some(size) => drop(headers.insert(CONTENT_LENGTH, size.into())),
        None => {
            headers.remove(CONTENT_LENGTH);
            if !is_http2 {
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
    }
}

fn into_request(mut outgoing: Outgoing, upload: Upload, is_http2: bool) -> http::Result<Request<Upload>> {
    let mut uri = Uri::builder().path_and_query(outgoing.path_and_query());
    if is_http2 {
        uri = uri.scheme("https").authority(outgoing.authority);
    } else {
        outgoing.headers.insert(HOST, outgoing.authority.try_into()?);
    }
    let mut request = Request::new(upload);
    *request.uri_mut() = uri.build()?;
    *request.method_mut() = outgoing.method;
    *request.headers_mut() = outgoing.headers;
    *request.version_mut() = if is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
    Ok(request)
}

/// In these two ways an HTTP/2 server promises that it did nothing with a request (RFC 9113, section 8.7). Servers
/// retire a connection after so many requests, so under load this is routine.
fn was_turned_away(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.filter(|cause| cause.is_remote()).is_some_and(|cause| match cause.reason() {
        Some(h2::Reason::NO_ERROR) => cause.is_go_away(),
        Some(h2::Reason::REFUSED_STREAM) => cause.is_reset(),
        _ => false,
    })
}
