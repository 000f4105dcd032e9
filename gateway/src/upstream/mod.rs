//! The gateway's side toward origins: checked addresses, verified TLS and pooled connections.

mod database;
mod dial;
mod localhost;
pub mod own_listeners;
mod owners;
mod pool;
mod screen;
mod starttls;
mod upload;
mod verify;

use std::sync::{Arc, LazyLock};

use anyhow::Context;
use bytes::Bytes;
pub use database::database_tls;
pub use dial::{Checked, Dialler, Reach};
use futures_util::future::BoxFuture;
use http::{Request, Response, header::HOST};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keyweir_broker::trust::client_config;
use keyweir_config::{
    Config,
    host::Host,
    policy::Target,
    refusal::{Reason, Refusal},
    values::Url,
};
pub use localhost::Side;
pub use owners::PoolOwner;
pub use pool::{Connection, Pool};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
pub use screen::Screen;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
pub use upload::{CLIENT_WINDOW, Progress, Upload, buffered_at_most};

use self::{
    owners::Pools,
    pool::{IDLE_TIMEOUT, MAX_STREAMS, Sender},
    verify::Verifier,
};
use crate::stream::{Abrupt, Stream, TlsSocket};

/// What a stream whose reader has stalled may hold. The connection's window has room for all, so none starves another.
const STREAM_WINDOW: u32 = 1 << 20;
const READ_BUFFER: usize = 256 << 10;

/// The system's root certificates. The first use reads the disk, so it must not be on a network thread.
pub static SYSTEM_ROOTS: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    // A system's directory of certificates repeats its bundle, and is slow to read.
    let found = openssl_probe::probe();
    let directory = std::env::var_os("SSL_CERT_DIR").is_some() || found.cert_file.is_none();
    match found.cert_file.filter(|_| !directory) {
        Some(bundle) => rustls_native_certs::load_certs_from_paths(Some(&bundle), None).certs,
        None => rustls_native_certs::load_native_certs().certs,
    }
});

pub struct Upstream {
    pub dialler: Dialler,
    /// `[upstream] ca_file`.
    pub extra_roots: Vec<CertificateDer<'static>>,
    /// The TLS settings that all connections start from. They are made for the first one.
    tls: OnceCell<Option<ClientConfig>>,
    pub pools: Pools,
}

/// How a request will reach its origin. The address has been checked either way.
pub enum Route {
    Open(Connection),
    New(Checked),
}

impl Upstream {
    pub fn new(config: &Config, dialler: Dialler) -> anyhow::Result<Arc<Self>> {
        let upstream = Arc::new(Self {
            dialler,
            extra_roots: extra_roots(config)?,
            tls: OnceCell::new(),
            pools: Pools::default(),
        });
        let weak = Arc::downgrade(&upstream);
        tokio::spawn(async move {
            while weak.upgrade().map(|upstream| upstream.pools.close_idle()).is_some() {
                tokio::time::sleep(IDLE_TIMEOUT / 4).await;
            }
        });
        Ok(upstream)
    }

    /// Without a `pool`, the route is a new connection.
    pub async fn route(&self, target: &Target, reach: Reach<'_>, pool: Option<&Pool>) -> Result<Route, Refusal> {
        let permits = |address| self.dialler.permits(address, target.port, reach);
        while let Some(mut connection) = pool.and_then(|pool| pool.take(target, permits)) {
            if connection.is_ready().await {
                return Ok(Route::Open(connection));
            }
        }
        Box::pin(self.dialler.check(&target.host, target.port, reach)).await.map(Route::New)
    }

    /// An upgrade needs `http1_only`, which also means a tunnel through any proxy.
    ///
    /// It is boxed and never inlined, since its future of 15 KB would otherwise take that much stack in every request.
    #[inline(never)]
    pub fn open<'a>(
        &'a self,
        target: &'a Target,
        checked: Checked,
        pool: &'a Pool,
        http1_only: bool,
    ) -> BoxFuture<'a, Result<Connection, Refusal>> {
        Box::pin(self.connect(target, checked, pool, http1_only))
    }

    async fn connect(
        &self,
        target: &Target,
        checked: Checked,
        pool: &Pool,
        http1_only: bool,
    ) -> Result<Connection, Refusal> {
        let mut forwarding = None;
        let sender = if target.tls {
            let tcp = TlsSocket(self.dialler.connect(&checked).await?);
            let failed = |error: String| {
                Reason::UpstreamTls.refuse(format!("the TLS handshake with {} failed: {error}", target.host))
            };
            let name = match &target.host {
                Host::Name(name) => {
                    ServerName::try_from(name.to_string()).map_err(|error| failed(error.to_string()))?
                }
                Host::Address(address) => (*address).into(),
            };
            let config =
                self.tls_config(pool, http1_only).await.ok_or_else(|| failed("TLS cannot be set up".into()))?;
            let tls = self.dialler.in_time(&target.host, TlsConnector::from(config).connect(name, tcp)).await?;
            let tls = tls.map_err(|error| failed(error.to_string()))?;
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            if is_http2 {
                let (TlsSocket(socket), _) = tls.get_ref();
                self.dialler.watch(socket.get_ref());
            }
            self.dialler.in_time(&target.host, handshake(Abrupt { inner: tls }, is_http2, pool)).await?
        } else if !http1_only && let Some((tcp, settings)) = self.dialler.connect_to_proxy(&checked).await? {
            forwarding = Some(settings);
            handshake(tcp, false, pool).await
        } else {
            handshake(self.dialler.connect(&checked).await?, false, pool).await
        };
        let sender = sender.map_err(|error| Reason::UpstreamConnect.refuse(format!("{}: {error}", target.host)))?;
        let connection = Connection { sender, addresses: checked.addresses.into(), forwarding, reused: false };
        if let Some(shared) = connection.share() {
            pool.put(target, shared);
        }
        Ok(connection)
    }

    /// One request of the broker's, on a connection of its own: a token request must never be sent twice.
    pub async fn fetch(&self, request: Request<Bytes>) -> anyhow::Result<Response<Bytes>> {
        let (mut head, body) = request.into_parts();
        let target = Target::from(&head.uri.to_string().parse::<Url>().map_err(anyhow::Error::msg)?);
        head.uri = head.uri.path_and_query().map_or("/", |path| path.as_str()).parse()?;
        head.headers.insert(HOST, target.authority().parse()?);
        let checked = self.dialler.check(&target.host, target.port, Reach::Broker).await?;
        let mut connection = self.open(&target, checked, &Pool::default(), true).await?;
        let reply = connection.send(Request::from_parts(head, Upload::new(body, Arc::default()))).await;
        let (head, body) = reply.map_err(|error| error.into_error())?.into_parts();
        let body = Limited::new(body, 4 << 20).collect().await.map_err(anyhow::Error::from_boxed)?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    async fn tls_config(&self, pool: &Pool, http1_only: bool) -> Option<Arc<ClientConfig>> {
        let mut config = self.tls.get_or_init(|| self.base_tls_config()).await.clone()?;
        config.resumption = pool.resumption();
        if http1_only {
            config.alpn_protocols.retain(|protocol| protocol != b"h2");
        }
        Some(Arc::new(config))
    }

    async fn base_tls_config(&self) -> Option<ClientConfig> {
        let system_roots = tokio::task::spawn_blocking(|| SYSTEM_ROOTS.as_slice()).await.ok()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(system_roots.iter().chain(&self.extra_roots).cloned());
        let roots = Arc::new(roots);
        let mut config = Arc::unwrap_or_clone(client_config(roots.clone(), &["h2", "http/1.1"]).ok()?);
        let algorithms = config.crypto_provider().signature_verification_algorithms;
        let verifier = Verifier { roots, pinned: self.extra_roots.clone(), algorithms };
        config.dangerous().set_certificate_verifier(Arc::new(verifier));
        Some(config)
    }
}

pub fn extra_roots(config: &Config) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    config.upstream.ca_file.as_deref().map_or(Ok(Vec::new()), read_certificates)
}

pub fn read_certificates(path: &std::path::Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let text = std::fs::read_to_string(path)?;
        let found: Vec<_> =
            CertificateDer::pem_slice_iter(text.trim_start_matches('\u{feff}').as_bytes()).collect::<Result<_, _>>()?;
        anyhow::ensure!(!found.is_empty(), "it holds no certificate in PEM form");
        Ok(found)
    };
    read().with_context(|| format!("cannot read the certificates in {}", path.display()))
}

async fn handshake(stream: impl Stream, is_http2: bool, pool: &Pool) -> hyper::Result<Sender> {
    let stream = TokioIo::new(stream);
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW).max_header_list_size(READ_BUFFER as u32);
        let (sender, connection) =
            builder.initial_connection_window_size(STREAM_WINDOW * 2 * MAX_STREAMS as u32).handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Sender::Http2(sender, Default::default()))
    } else {
        let mut builder = http1::Builder::new();
        // A model's clients cannot rely on the case of its reply's names, since its hosts usually speak HTTP/2.
        builder.preserve_header_case(!pool.is_for_models);
        // A name that came with no case, as over HTTP/2, gets the one that old servers expect.
        builder.title_case_headers(true);
        builder.allow_obsolete_multiline_headers_in_responses(true).allow_spaces_after_header_name_in_responses(true);
        let (sender, connection) = builder.max_buf_size(READ_BUFFER).handshake(stream).await?;
        Ok(Sender::Http1(sender, tokio::spawn(connection.with_upgrades()).abort_handle()))
    }
}
