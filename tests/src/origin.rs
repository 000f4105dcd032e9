//! The stand-in for every remote web server, on ports 443 and 80.
//!
//! It has a certificate for any name. One that starts with `h1.` speaks only HTTP/1.1, and one that starts with
//! `impostor.` shows another name's certificate.

use std::{collections::HashMap, convert::Infallible, io, pin::Pin, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, Version};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, service::service_fn, upgrade::Upgraded};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer, server::Acceptor};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::LazyConfigAcceptor;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::derive_accept_key, protocol::Role},
};

use crate::feed::{Feed, streamed};

pub type Socket = WebSocketStream<TokioIo<Upgraded>>;
pub type Reply = Response<BoxBody<Bytes, io::Error>>;
type Handler = Arc<dyn Fn(Request<Incoming>) -> Pin<Box<dyn Future<Output = Reply> + Send>> + Send + Sync>;

pub struct Origin {
    authority: CertifiedIssuer<'static, KeyPair>,
    routes: Mutex<HashMap<String, Handler>>,
    seen: Mutex<Vec<Seen>>,
    connections: Mutex<usize>,
}

/// A request as it arrived.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: Method,
    pub version: Version,
    pub host: String,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Origin {
    /// Call it inside a runtime. It listens on every address of the namespace.
    pub fn start() -> Arc<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "stand-in CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority =
            CertifiedIssuer::self_signed(params, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
                .unwrap();
        let origin =
            Arc::new(Self { authority, routes: Mutex::default(), seen: Mutex::default(), connections: Mutex::new(0) });
        for port in [443, 80] {
            let listener = std::net::TcpListener::bind(("0.0.0.0", port)).unwrap();
            listener.set_nonblocking(true).unwrap();
            let (listener, origin) = (TcpListener::from_std(listener).unwrap(), origin.clone());
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(origin.clone().connection(stream, port == 443));
                }
            });
        }
        origin
    }

    /// Answers a path once the whole request has come. With no route, the answer is `{"ok":true}`.
    pub fn route<F>(self: &Arc<Self>, path: &str, answer: impl Fn(Seen) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let (origin, answer) = (self.clone(), Arc::new(answer));
        self.route_raw(path, move |request| {
            let (origin, answer) = (origin.clone(), answer.clone());
            async move { answer(origin.take(request).await).await }
        });
    }

    /// For streams and upgrades: the request is not read, and not noted. The path `*` stands for all others.
    pub fn route_raw<F>(&self, path: &str, answer: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        self.routes.lock().insert(path.into(), Arc::new(move |request| Box::pin(answer(request))));
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }

    /// Returns what was seen, and forgets it.
    pub fn drain(&self) -> Vec<Seen> {
        std::mem::take(&mut self.seen.lock())
    }

    pub fn connections(&self) -> usize {
        *self.connections.lock()
    }

    pub fn ca_pem(&self) -> String {
        self.authority.pem()
    }

    /// A certificate and its key in PEM, for a server of someone else's that a test starts.
    pub fn certificate_pem(&self, names: &[&str]) -> (String, String) {
        let (certificate, key) = self.certificate(names);
        (certificate.pem(), key.serialize_pem())
    }

    /// Reads a request and notes it.
    pub async fn take(&self, request: Request<Incoming>) -> Seen {
        let (head, body) = request.into_parts();
        let host = head
            .uri
            .authority()
            .map(|host| host.as_str())
            .or(head.headers.get("host").map(|host| host.to_str().unwrap()));
        let seen = Seen {
            host: host.unwrap_or_default().into(),
            target: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            body: body.collect().await.map(|body| body.to_bytes()).unwrap_or_default(),
            method: head.method,
            version: head.version,
            headers: head.headers,
        };
        self.seen.lock().push(seen.clone());
        seen
    }

    fn certificate(&self, names: &[&str]) -> (rcgen::Certificate, KeyPair) {
        let mut params = CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        (params.signed_by(&key, &self.authority).unwrap(), key)
    }

    async fn connection(self: Arc<Self>, stream: TcpStream, tls: bool) -> io::Result<()> {
        *self.connections.lock() += 1;
        stream.set_nodelay(true)?;
        if !tls {
            return self.serve(stream).await;
        }
        let address = stream.local_addr()?.ip().to_string();
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let name = start.client_hello().server_name().map_or(address, str::to_owned);
        let (certificate, key) = self.certificate(&[name.trim_start_matches("impostor.")]);
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config =
            builder.unwrap().with_no_client_auth().with_single_cert(vec![certificate.into()], key).unwrap();
        config.alpn_protocols =
            if name.starts_with("h1.") { vec![b"http/1.1".into()] } else { vec![b"h2".into(), b"http/1.1".into()] };
        self.serve(start.into_stream(config.into()).await?).await
    }

    async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<()> {
        let service = service_fn(move |request: Request<Incoming>| {
            let routes = self.routes.lock();
            let (origin, handler) = (self.clone(), routes.get(request.uri().path()).or(routes.get("*")).cloned());
            async move {
                Ok::<_, Infallible>(match handler {
                    Some(handler) => handler(request).await,
                    None => {
                        origin.take(request).await;
                        json_reply(200, &json!({ "ok": true }))
                    }
                })
            }
        });
        let builder = auto::Builder::new(TokioExecutor::new());
        builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await.map_err(io::Error::other)
    }
}

impl Seen {
    /// Empty if the request has none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Reply {
    head(status, headers).body(Full::new(body.into()).map_err(|never| match never {}).boxed()).unwrap()
}

pub fn json_reply(status: u16, body: &Value) -> Reply {
    reply(status, &[("content-type", "application/json")], body.to_string())
}

/// A reply whose body is sent through the [`Feed`].
pub fn stream(headers: &[(&str, &str)]) -> (Feed, Reply) {
    let (feed, body) = streamed();
    (feed, head(200, headers).body(body).unwrap())
}

/// Agrees to a request for a WebSocket. `serve` gets the socket.
pub fn accept_websocket<F: Future<Output = ()> + Send>(
    request: &mut Request<Incoming>,
    serve: impl FnOnce(Socket) -> F + Send + 'static,
) -> Reply {
    let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
    let upgraded = hyper::upgrade::on(request);
    tokio::spawn(async move {
        let stream = TokioIo::new(upgraded.await.unwrap());
        serve(WebSocketStream::from_raw_socket(stream, Role::Server, None).await).await;
    });
    reply(101, &[("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept)], "")
}

fn head(status: u16, headers: &[(&str, &str)]) -> http::response::Builder {
    headers.iter().fold(Response::builder().status(status), |head, (name, value)| head.header(*name, value.as_bytes()))
}
